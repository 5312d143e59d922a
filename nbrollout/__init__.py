"""Parallel reinforcement-learning rollouts from a notebook."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from nbrollout.errors import TransferError, WorkerDied, WorkerError, WorkerTimeout, WorkerWarning
    from nbrollout.executor import Executor

__all__ = [
    "Executor",
    "TransferError",
    "WorkerDied",
    "WorkerError",
    "WorkerTimeout",
    "WorkerWarning",
]

# Every worker imports this file on its way to the entry point, so a name is loaded only when it is asked for.
_HOMES = {
    "errors": ["TransferError", "WorkerDied", "WorkerError", "WorkerTimeout", "WorkerWarning"],
    "executor": ["Executor"],
}


def __getattr__(name: str) -> Any:
    if name in ("learn", "sb3"):
        return import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(import_module(f"{__name__}.{home}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
