"""Saved and frozen policies."""
