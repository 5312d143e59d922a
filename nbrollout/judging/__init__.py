"""Judging policies that others have trained: a tournament between them, and marks for a folder of their files."""
