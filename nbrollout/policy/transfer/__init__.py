"""Takes a policy from the notebook to the workers, and after that only what has changed."""
