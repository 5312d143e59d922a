"""A pool's worker side: the act/step loop, and the tasks that run it. It is the same on every backend."""
