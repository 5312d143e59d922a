"""Sends what a cell has changed in the user's own modules, which a worker imports from their files."""
