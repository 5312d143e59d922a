"""`RolloutPool`: what its workers must have, and how each call is cut into tasks."""

from nbrollout.pool.pool import RolloutPool

__all__ = ["RolloutPool"]
