"""Makes, seeds and changes envs, for the pool and the vector envs alike. It knows nothing of policies."""
