"""The vector envs: workers step all envs together, for a policy that runs in the notebook."""

from importlib import import_module
from typing import Any

_PUBLIC = ("ParallelVectorEnv", "make_vec")


def __getattr__(name: str) -> Any:
    # Workers import this package for their own half of it, and must not pay for the notebook's half.
    if name in _PUBLIC:
        return getattr(import_module(f"{__name__}.gymnasium_env"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
