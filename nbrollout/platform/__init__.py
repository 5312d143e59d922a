"""Helpers for the operating system, signals, threads and IPython."""
