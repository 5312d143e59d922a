"""A player for stepping through an episode, which needs neither a kernel nor a network. It knows nothing of RL."""
