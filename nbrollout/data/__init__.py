"""The results that a pool gives, and what can be done with them in the notebook."""
