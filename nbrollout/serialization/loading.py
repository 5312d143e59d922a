"""Holds the state of one load of a payload, which the functions that rebuild its objects share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from nbrollout.serialization.context import noop
from nbrollout.serialization.identity import is_notebook


class GeneratorSource(Protocol):
    """What a load needs of a `RngRegistry`. Importing that class here would make a cycle."""

    def replacement(self, original: tuple[str, int], kind: str, options: object) -> Any: ...


class CacheSource(Protocol):
    """What a load needs of `FunctionCaches`. Importing that class here would make a cycle."""

    def get_or_add(self, name: str, sent_fingerprint: bytes, function: object) -> object: ...


@dataclass
class LoadContext:
    """The options and the state of one load of a payload. Loading functions get it from `load_context`."""

    same_process: bool  # The payload was packed in this process, as it is under the thread and inline backends.
    rngs: GeneratorSource | None  # This is None if random generators keep the state that they were sent with.
    refill: bool  # See `Payload.open`.
    incremental: bool  # The load is for a `Receiver`, which keeps this context for as long as it keeps the copy.
    blobs: Mapping[bytes, bytes]
    values: Sequence[np.ndarray]  # The first value of each TensorFlow variable whose value was sent apart.
    caches: CacheSource | None = None  # This is set if cached functions may keep their results from earlier loads.
    # Each write of this load to process-wide state, so that `redo_overwritten` can repeat it.
    writes: list[tuple[LastWriter, Callable[[], None]]] = field(default_factory=list)
    # The random generators that kept their state: for the sender's token of each, its kind and the copy.
    generators: dict[int, tuple[str, Any]] = field(default_factory=dict)
    after_load: list[Callable[[], None]] = field(default_factory=list)  # Run at the end, when no object is half built.

    def redo_overwritten(self) -> None:
        """Repeat this load's writes to process-wide state, wherever another load has written there since."""
        previous = load_context.set(self)
        try:
            for last_writer, action in self.writes:
                if last_writer.context() is not self and last_writer.claim(self):
                    action()
        finally:
            load_context.reset(previous)


class LastWriter:
    """Which load last wrote to something that exists once per process: a class from a cell, or a module's variable."""

    def __init__(self) -> None:
        self.context: Callable[[], LoadContext | None] = noop  # The first write puts a weak reference here.

    def write(self, action: Callable[[], None]) -> None:
        """Do `action` for the current load, unless that load must leave the present value alone."""
        context = load_context.get()
        if self.claim(context):
            action()
            context.writes.append((self, action))

    def claim(self, context: LoadContext) -> bool:
        """Make `context` the last writer if it is allowed to write, and return whether it is."""
        # What a receiver wrote refers to the variables that it updates and to the generators that the pool seeds.
        # A load without such variables or generators would replace them with copies that nothing keeps up to date.
        last = self.context()
        if last and last.incremental and (not context.incremental or (last.rngs and not context.rngs)):
            return False
        if self.context is not noop and not context.refill:
            return False
        self.context = weakref.ref(context)
        return True


load_context: ContextVar[LoadContext] = ContextVar("load_context")


def is_loading_in_worker() -> bool:
    """Whether the current load may change modules, which it must never do in the notebook's process."""
    return not (load_context.get().same_process or is_notebook(sending=False))
