"""An object packed for another process."""

import contextlib
import pickle
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbrollout.errors import TransferError, warn
from nbrollout.serialization import cell_source, import_hooks, modules
from nbrollout.serialization.context import LoadContext, load_context
from nbrollout.serialization.identity import is_origin, this_process
from nbrollout.serialization.recursion import with_room
from nbrollout.serialization.reducers.cached_functions import Caches
from nbrollout.serialization.reducers.rng import RngRegistry

_warned: set[str] = set()


@dataclass(frozen=True, eq=False)
class Payload:
    """An object as it was when it was packed. Plain pickle can carry this."""

    name: str
    needs_tensorflow: bool
    sender: str = field(repr=False)
    data: bytes = field(repr=False)
    blobs: Mapping[bytes, bytes] = field(repr=False)  # The contents of large arrays.
    sources: Mapping[str, list[str]] = field(repr=False)
    reloads: tuple[tuple[str, int], ...] = field(repr=False)
    finders: Mapping[str, "Payload | None"] = field(default_factory=dict, repr=False)  # Import hooks, by package.

    @property
    def nbytes(self) -> int:
        return len(self.data) + sum(map(len, self.blobs.values()))

    def open(self, rngs: RngRegistry | None = None, *, refill: bool = True) -> Any:
        """Make a new, independent copy.

        Carried generators come from `rngs`, or keep their state without it. A class from a cell exists once per
        process: `refill=False` leaves one that is already here as it is, along with the globals its methods read.
        """
        return unpack(self, rngs, refill=refill)[0]


def unpack(
    payload: Payload,
    rngs: RngRegistry | None,
    *,
    refill: bool,
    values: Sequence[Any] | None = None,
    caches: Caches | None = None,
) -> tuple[Any, tuple[Any, ...], LoadContext]:
    """The copy; its watched variables, which start from `values`; and what a receiver must keep."""
    is_origin(sending=False)
    at_home = payload.sender == this_process()
    if not at_home:
        import_hooks.install({package: each.open if each else None for package, each in payload.finders.items()})
        modules.follow_reloads(payload.sender, payload.reloads)
        cell_source.install(payload.sources)
    this = LoadContext(at_home, rngs, refill, values is not None, payload.blobs, values or (), caches)
    previous = load_context.set(this)
    try:
        with caches.loading() if caches else contextlib.nullcontext():
            copy, variables = pickle.loads(payload.data)
            for step in this.last_steps:
                step()
    except ModuleNotFoundError as error:
        raise import_hooks.not_found(error, payload.name) from error
    finally:
        load_context.reset(previous)
    this.values, this.last_steps = (), []
    return copy, variables, this


def pack(obj: object, name: str) -> Payload:
    """Pack `obj` with everything it needs from the notebook. `name` starts the way that an error shows."""
    return pack_with_variables(obj, name)[0]


def pack_with_variables(
    obj: object, name: str, *, watching: bool = False, large_data_expected: bool = False, with_finders: bool = True
) -> tuple[Payload, tuple[Any, ...]]:
    from nbrollout.serialization.pickler import Pickler, way_through

    is_origin(sending=True)

    def attempt() -> tuple[Pickler, bytes]:
        pickler = Pickler(watching=watching, keep_views=not large_data_expected)
        return pickler, pickler.pack(obj, name)

    try:
        pickler, data = with_room(attempt)
    except RecursionError:
        raise TransferError(
            f"Can't send {name}: it is nested too deeply. Keep long chains of objects in a list."
        ) from None
    for trail, size in pickler.large:
        is_named_by_code = any(type(each) is types.FunctionType or issubclass(type(each), type) for each in trail)
        if is_named_by_code or not large_data_expected:
            _warn_of_size(way_through(name, trail), size)
    walk = pickler.walk
    needs_tensorflow = modules.lead_to_tensorflow(walk.modules)
    hooks = import_hooks.needed(walk.modules) if with_finders else {}
    packed = {address: _packed_finder(each) for address, each in {id(each): each for each in hooks.values()}.items()}
    hooks = {package: packed[id(finder)] for package, finder in hooks.items()}
    payload = Payload(
        name, needs_tensorflow, this_process(), data, pickler.blobs, walk.sources, modules.reloads(), hooks
    )
    return payload, pickler.variables()


def _packed_finder(finder: object) -> Payload | None:
    try:
        return pack_with_variables(finder, "an import hook", with_finders=False)[0]
    except TransferError:  # The worker may never import what it finds.
        return None


def _warn_of_size(way: str, size: int) -> None:
    if way not in _warned:
        _warned.add(way)
        warn(
            f"{way} takes {size / 1e6:,.0f} MB, and every worker gets a copy. If the code needs only a part of it, "
            "put that part in a variable of its own; or load it in the worker with np.load(path, mmap_mode='r')."
        )
