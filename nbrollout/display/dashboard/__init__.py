"""The live dashboard of a set of workers."""
