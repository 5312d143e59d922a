"""Converts a traced network to LiteRT in the notebook, and runs it in a worker that has no TensorFlow."""
