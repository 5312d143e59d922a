"""Snapshots in; text, HTML and pictures out."""
