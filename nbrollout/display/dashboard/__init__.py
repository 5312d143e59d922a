"""The live dashboard of a set of workers, drawn in the notebook."""
