"""Converts a TensorFlow network to a LiteRT graph, and runs such a graph without TensorFlow."""
