"""Turns results and the workers' status into text, HTML and pictures, in the notebook."""
