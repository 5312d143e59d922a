"""The Ray backend, whose workers are actors on a cluster."""
