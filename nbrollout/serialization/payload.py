"""Packs an object into a `Payload`, and makes copies from one."""

import contextlib
import functools
import pickle
import types
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbrollout.errors import TransferError, warn
from nbrollout.serialization import cell_source, import_hooks, modules
from nbrollout.serialization.context import DumpContext
from nbrollout.serialization.identity import is_notebook, this_process
from nbrollout.serialization.loading import LoadContext, load_context
from nbrollout.serialization.recursion import retry_on_large_stack
from nbrollout.serialization.reducers.cached_functions import FunctionCaches
from nbrollout.serialization.reducers.rng import RngRegistry

_warned: set[str] = set()  # The paths of the large objects that have had their one warning.


@dataclass(frozen=True, eq=False)
class Payload:
    """An object as it was when it was packed, with all that loading it needs. Plain pickle can send a payload."""

    name: str
    needs_tensorflow: bool
    sender: str = field(repr=False)  # The `this_process()` of the process that packed it.
    data: bytes = field(repr=False)
    blobs: Mapping[bytes, bytes] = field(repr=False)  # The contents of large arrays, which are kept outside the pickle.
    sources: Mapping[str, list[str]] = field(repr=False)  # The lines of cells, for tracebacks and AutoGraph.
    reloads: tuple[tuple[str, int], ...] = field(repr=False)  # The user modules that the sender has reloaded.
    finders: Mapping[str, "Payload | None"] = field(default_factory=dict, repr=False)  # Import hooks, by package.
    generators: Mapping[int, bytes] = field(default_factory=dict, repr=False)  # As in `DumpContext`.

    @property
    def nbytes(self) -> int:
        return len(self.data) + sum(map(len, self.blobs.values()))

    def open(self, rngs: RngRegistry | None = None, *, refill: bool = True) -> Any:
        """Make a new, independent copy of the object.

        The random generators that it holds are replaced by those of `rngs`, or keep their state if that is None.
        A class from a cell exists once per process. With `refill=False`, one that is already here keeps its attributes
        and the globals that its methods read.
        """
        return unpack(self, rngs, refill=refill)[0]


def unpack(
    payload: Payload,
    rngs: RngRegistry | None,
    *,
    refill: bool,
    values: Sequence[np.ndarray] | None = None,
    caches: FunctionCaches | None = None,
) -> tuple[Any, tuple[Any, ...], LoadContext]:
    """Load `payload`. Return the copy, its variables whose first values are `values`, and the context of the load."""
    is_notebook(sending=False)
    same_process = payload.sender == this_process()
    if not same_process:
        import_hooks.install({package: each.open if each else None for package, each in payload.finders.items()})
        modules.repeat_reloads(payload.sender, payload.reloads)
        cell_source.install(payload.sources)
    context = LoadContext(
        same_process=same_process,
        rngs=rngs,
        refill=refill,
        incremental=values is not None,
        blobs=payload.blobs,
        values=values or (),
        caches=caches,
    )
    previous = load_context.set(context)
    try:
        with caches.loading() if caches else contextlib.nullcontext():
            copy, variables = pickle.loads(payload.data)
            for step in context.after_load:
                step()
    except ModuleNotFoundError as error:
        raise import_hooks.not_found(error, payload.name) from error
    finally:
        load_context.reset(previous)
    context.values = ()
    context.after_load = []
    return copy, variables, context


def pack(obj: object, name: str) -> Payload:
    """Pack `obj` with everything that it needs from the notebook. An error message calls the object `name`."""
    return pack_with_variables(obj, name)[0]


def pack_with_variables(
    obj: object, name: str, *, incremental: bool = False, large_data_expected: bool = False, with_finders: bool = True
) -> tuple[Payload, tuple[Any, ...]]:
    """Like `pack`, but also return the TensorFlow variables whose values were left out because of `incremental`.

    With `large_data_expected`, NumPy views are sent as copies, and only large objects that code names cause a warning.
    """
    from nbrollout.serialization.pickler import Pickler, format_path

    is_notebook(sending=True)

    def attempt(bases: Collection[int] = ()) -> tuple[Pickler, bytes]:
        pickler = Pickler(DumpContext(incremental=incremental, keep_views=not large_data_expected), bases)
        return pickler, pickler.pack(obj, name)

    try:
        pickler, data = retry_on_large_stack(attempt)
        # Only the end of the pickle shows whether a write through a copied view should have changed something else.
        if unshared := pickler.unshared_bases():
            pickler, data = retry_on_large_stack(functools.partial(attempt, unshared))
    except RecursionError:
        raise TransferError(
            f"Can't send {name}: it is nested too deeply. Keep long chains of objects in a list."
        ) from None
    for ancestors, size in pickler.large:
        is_named_by_code = any(type(each) is types.FunctionType or issubclass(type(each), type) for each in ancestors)
        if is_named_by_code or not large_data_expected:
            _warn_of_size(format_path(name, ancestors), size)
    context = pickler.context
    needs_tensorflow = modules.would_import_tensorflow(context.modules)
    hooks = import_hooks.finders_needed(context.modules) if with_finders else {}
    # A finder that serves several packages is packed only once.
    packed = {key: _pack_finder(finder) for key, finder in {id(each): each for each in hooks.values()}.items()}
    finders = {package: packed[id(finder)] for package, finder in hooks.items()}
    payload = Payload(
        name,
        needs_tensorflow,
        sender=this_process(),
        data=data,
        blobs=context.blobs,
        sources=context.sources,
        reloads=modules.reloads(),
        finders=finders,
        generators=context.generators,
    )
    return payload, pickler.variables()


def _pack_finder(finder: object) -> Payload | None:
    try:
        return pack_with_variables(finder, "an import hook", with_finders=False)[0]
    except TransferError:  # This becomes an error only if the worker needs a module from this finder.
        return None


def _warn_of_size(path: str, size: int) -> None:
    if path not in _warned:
        _warned.add(path)
        warn(
            f"{path} takes {size / 2**20:,.0f} MiB, and every worker gets a copy. If the code needs only a part of it, "
            "put that part in a variable of its own; or load it in the worker with np.load(path, mmap_mode='r')."
        )
