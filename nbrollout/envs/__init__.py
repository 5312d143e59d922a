"""Makes, seeds and changes envs in a worker, for the pool and the vector envs alike. It knows nothing of policies."""
