"""The Ray backend, on the notebook's side."""
