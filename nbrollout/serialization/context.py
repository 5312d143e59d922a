"""What the rules share while an object is taken apart (`DumpContext`) and while it is put together again (`LoadContext`)."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

Reduction = Any  # What `__reduce__` returns, or NotImplemented to leave the object to pickle.


class NotSerializable(Exception):
    """Raised by a rule for what must not travel. The pickler adds the way to it."""

    def __init__(self, what: str, advice: str) -> None:
        super().__init__(what, advice)
        self.what, self.advice = what, advice


class Call:
    """Loads as `function(*args)`. Used twice in a message, it is called once and its result is shared."""

    __slots__ = ("args", "function")

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> Reduction:
        return self.function, self.args


def nothing(*args: Any) -> None:
    """Loads as None; in a fingerprint, which is never loaded, it holds whatever should count."""


def last(*args: Any) -> Any:
    return args[-1]


def staged(function: Callable[..., Any], args: tuple[Any, ...], *steps: Call) -> Reduction:
    """Build an object, then take `steps` in order. They may refer to the object, which `args` may not."""
    return function, args, steps, None, None, nothing


class DumpContext:
    """One pass over an object, to pack it or to take its fingerprint."""

    def __init__(self, *, hashing: bool = False, watching: bool = False) -> None:
        self.hashing = hashing
        self.watching = watching  # For a `Sender`: variables' values travel apart, and training state stays behind.
        self.shared: dict[int, tuple[object, Call]] = {}
        self.methods: set[int] = set()  # Functions whose class sends their globals.
        self.modules: set[str] = set()
        self.module_objects: list[object] = []
        self.names: set[str] = set()  # Every global and attribute that the code met so far names.
        self.strings: set[str] = set()
        self.codes: set[int] = set()  # The ids of that code.
        self.followed: dict[int, object] = {}  # The values in the user's modules whose code has been recorded.
        self.rebinds: set[str] = set()  # The globals, and attributes of modules and classes, that it assigns.
        self.mutates: set[str] = set()  # Those that it changes in place.
        self.shares_modules = False  # Functions from the user's modules use the worker's import for their globals.
        self.has_tf_function = False
        self.has_moving_parts = False  # Variables, or code that assigns globals.
        self.makes_envs = False
        self.sources: dict[str, list[str]] = {}
        self.variables: list[Any] = []
        self.owners: dict[int, Any] = {}  # The Keras variable around a TensorFlow one.
        self.unwatched: set[int] = set()
        self.left_out: set[int] = set()

    def stand_in(self, obj: object, function: Callable[..., Any], *args: Any) -> Call:
        """The one new object that takes the place of `obj` everywhere in this message."""
        if id(obj) not in self.shared:
            self.shared[id(obj)] = obj, Call(function, *args)
        return self.shared[id(obj)][1]

    def include(self, other: DumpContext) -> None:
        """Counts the code that another walk has met as met here."""
        self.modules |= other.modules
        self.names |= other.names
        self.strings |= other.strings
        self.codes |= other.codes
        self.rebinds |= other.rebinds
        self.mutates |= other.mutates
        self.makes_envs |= other.makes_envs

    def packed_apart(self, obj: object) -> Any:
        """`obj` as a pickle of its own for `attach`, which a worker need not load; or what packing it raised."""
        raise NotImplementedError

    def digest_when_packed(self, obj: object) -> bytes | Exception | None:
        """A digest that counts variables' values, or None if those travel apart; or what packing `obj` raised."""
        raise NotImplementedError

    def attach(self, packed: Any) -> bytes:
        """Adds to this message what such a pickle needs, and gives the pickle."""
        raise NotImplementedError

    def trouble_with(self, obj: object, owner: object) -> Exception | None:
        """What packing `obj` would raise, leaving aside its references to `owner`."""
        return None

    def lasting_fingerprint(self, obj: object) -> bytes | None:
        """The fingerprint of `obj`, if an earlier copy with the same one could stand in for a new copy."""
        return None


@dataclass
class LoadContext:
    """One load of a parcel."""

    at_home: bool
    rngs: Any  # A `RngRegistry`, if carried generators are to be replaced.
    refill: bool
    watched: bool  # By a `Receiver`, which keeps this object for as long as it keeps the copy.
    blobs: Mapping[bytes, bytes]
    values: Sequence[Any]
    caches: Any = None
    fills: list[tuple[LastWriter, Callable[[], None]]] = field(default_factory=list)
    last_steps: list[Callable[[], None]] = field(default_factory=list)  # Run once every cycle is complete.

    def fill(self, filling: LastWriter, action: Callable[[], None]) -> None:
        if filling.claim(self):
            action()
            self.fills.append((filling, action))

    def take_back(self) -> None:
        """Fill again whatever another receiver has filled since."""
        previous = load_context.set(self)
        try:
            for filling, action in self.fills:
                if not filling.is_from(self) and filling.claim(self):
                    action()
        finally:
            load_context.reset(previous)


class LastWriter:
    """Who last set something that exists once in a process: a class from a cell, or a module's variable."""

    def __init__(self) -> None:
        self._by: weakref.ref[LoadContext] | None = None

    def is_from(self, this: LoadContext) -> bool:
        return self._by is not None and self._by() is this

    def claim(self, this: LoadContext) -> bool:
        # What a receiver has filled leads to its variables and streams. Other copies of those would go stale.
        holder = self._by() if self._by else None
        if holder and holder.watched and (not this.watched or (holder.rngs and not this.rngs)):
            return False
        if self._by and not this.refill:
            return False
        self._by = weakref.ref(this)
        return True


load_context: ContextVar[LoadContext] = ContextVar("opening")
