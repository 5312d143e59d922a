"""Helpers for the operating system, signals, threads and IPython, used in the notebook and in workers."""
