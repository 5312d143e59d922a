"""Turns results and the workers' status into text, HTML, pictures and widgets."""
