"""The notebook's side of a pool: what its workers must know, and how each call is cut into tasks."""
