"""The notebook's side of `pool.watch`. The worker's side is `rollout/watched_envs.py`."""
