"""The pickler behind `pack`, and behind every message that plain pickle can't handle.

This module is imported on first use, so that a worker which only loads payloads need not import dill.
"""

import collections
import hashlib
import io
import itertools
import operator
import pickle
import reprlib
import sys
import types
import weakref
from collections.abc import Collection
from typing import Any

import dill
import numpy as np

from nbrollout.errors import TransferError, WorkerWarning
from nbrollout.serialization.context import Call, DumpContext, NotSerializable, Pickled, Reduction, noop
from nbrollout.serialization.fingerprints import reusable_fingerprint
from nbrollout.serialization.introspection import class_attribute, module_name, short_name
from nbrollout.serialization.modules import TENSORFLOW, package_of
from nbrollout.serialization.reducers import arrays, functions, gymnasium_objects, native_handles, pettingzoo_ids
from nbrollout.serialization.reducers.registry import reducer_for
from nbrollout.serialization.user_modules import installed_envs, variables

# An object over this size causes a warning, since every worker gets a copy of it.
LARGE_BYTES = 100 * 10**6
# An array of at least this size is kept outside the pickle, so that an update can leave it out if it is unchanged.
_BLOB_BYTES = 2**16
# A view is sent together with a base of up to this size. A larger base goes along only if the pickle needs it.
_SMALL_BASE_BYTES = 2**18
# Strings shorter than this are collected, because any of them may name an env that the worker must register.
_LONGEST_ENV_ID = 200

# dill is built on the pickler that is written in Python, whose methods the type stubs leave out.
_PythonPickler: Any = pickle._Pickler
_SCALARS = frozenset({type(None), bool, int, float})
# The types that skip our reducers. For the scalars and containers, dill's table holds pickle's own functions.
_LEFT_TO_DILL = _SCALARS.union(
    (bytes, str, tuple, list, set, frozenset),
    (super, types.CellType, weakref.ProxyType, weakref.CallableProxyType, types.ClassMethodDescriptorType),
    (kind for kind in dill.Pickler.dispatch if module_name(kind) == "dataclasses"),  # Markers such as `MISSING`.
)


class _Trailer:
    """Marks the end of a pickle, where the pickler writes what it only knows once it has been through the object."""


class Pickler(dill.Pickler):
    """A dill pickler that applies our reducers, and tracks the path to the current object for its error messages."""

    dispatch = {kind: dill.Pickler.dispatch[kind] for kind in _LEFT_TO_DILL if kind in dill.Pickler.dispatch}  # noqa: RUF012
    dispatch[dict] = _PythonPickler.save_dict  # dill would send a module's namespace as a reference to that module.
    dispatch[types.FunctionType] = lambda self, obj: self.save_global(obj)  # Reached only by those sent by name.

    def __init__(self, context: DumpContext, bases: Collection[int] = ()) -> None:
        """`bases` has the ids of large arrays whose views must stay views."""
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=4)
        self.context = context
        context.try_pickle = _try_pickle
        context.reusable_fingerprint = reusable_fingerprint
        self.large: list[tuple[list[object], int]] = []  # The ancestors and size of each object over `LARGE_BYTES`.
        self.ancestors: list[object] = []  # From the root to the current object. After an error it ends at the culprit.
        self._blob_bytes = 0
        self._bases = bases
        self._copied_views: dict[int, list[np.ndarray]] = {}  # By the id of their base.
        self._main = getattr(sys.modules.get("__main__"), "__dict__", object())

    def pack(self, obj: object, name: str) -> bytes:
        """A pickle of `(obj, self.variables())`. A failure is a `TransferError` whose path starts at `name`."""
        try:
            self.dump((obj, _Trailer()))
        except (RecursionError, MemoryError, WorkerWarning):
            raise
        except NotSerializable as error:
            advice = error.advice + ("" if error.advice == native_handles.FACTORY_ADVICE else self._env_advice())
            raise TransferError(
                f"Can't send {format_path(name, self.ancestors)}: it is {error.what}. {advice}"
            ) from None
        except Exception as error:
            kind = short_name(type(self.ancestors[-1])) if self.ancestors else "object"
            raise TransferError(
                f"Can't send {format_path(name, self.ancestors)}: this {kind} can't be copied to another process "
                f"({error}). Create it inside the code that runs in the worker, in a @functools.cache function if once "
                "is enough, or leave it out with __getstate__." + self._env_advice()
            ) from error
        return self.file.getvalue()

    def unshared_bases(self) -> set[int]:
        """The ids of arrays with a view that was copied, although it shares memory with another array in the pickle."""
        return {base for base, views in self._copied_views.items() if base in self.memo or arrays.any_overlap(views)}

    def _env_advice(self) -> str:
        """One more sentence of advice if the object that failed is held by an env instance."""
        kinds = map(type, self.ancestors)
        is_in_env = any(class_attribute(kind, "step") and class_attribute(kind, "reset") for kind in kinds)
        return " Or pass a factory in place of the env instance, as in `lambda: MyEnv()`." if is_in_env else ""

    def variables(self) -> tuple[Any, ...]:
        """The variables whose values are sent apart. A Keras variable takes the place of the one that it wraps."""
        return tuple(self.context.keras_variables.get(id(each), each) for each in self.context.variables)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        # This bypasses dill's `save`, which refuses generators before our reducer can explain what to do, and which
        # adds reducers for NumPy's types to tables that the whole process shares.
        kind = type(obj)
        if kind in _SCALARS or (kind is str and len(obj) < _LONGEST_ENV_ID):
            if kind is str:
                self.context.strings.add(obj)
            _PythonPickler.save(self, obj)
            return
        size_before = self.file.tell() + self._blob_bytes
        large_before = len(self.large)
        self.ancestors.append(obj)
        if obj is self._main:
            raise NotSerializable("the notebook's whole namespace", "Name the variables that you need instead.")
        if kind is not list and issubclass(kind, list | collections.deque) and id(kind) not in self.memo:
            # The class is saved first. If its methods named this object, saving the class as a part of the object would
            # reach the object a second time, and its items would be appended twice.
            self.save(kind)
            self.write(pickle.POP)
        _PythonPickler.save(self, obj)
        size = self.file.tell() + self._blob_bytes - size_before
        if size > LARGE_BYTES and len(self.large) == large_before:
            self.large.append((list(self.ancestors), size))
        self.ancestors.pop()

    def reducer_override(self, obj: Any) -> Reduction:
        kind = type(obj)
        if kind is dict or kind in _LEFT_TO_DILL:
            return NotImplemented
        if id(obj) in self.context.omitted:
            return noop, ()
        if kind is _Trailer:
            return self._reduce_trailer()
        if arrays.is_plain_array(obj):
            base = arrays.writable_base(obj) if self.context.keep_views else None
            if base is not None:
                if base.nbytes <= _SMALL_BASE_BYTES or id(base) in self.memo or id(base) in self._bases:
                    return arrays.reduce_view(obj, base)
                self._copied_views.setdefault(id(base), []).append(obj)
            return arrays.reduce_array(obj, self._inline_or_blob(obj.tobytes("A")))
        # A reducer may rebuild the object without naming its class, so the class's module is recorded here.
        if package_of(module_name(kind)) in TENSORFLOW:
            self.context.modules.add(module_name(kind))
        return reducer_for(kind)(self.context, obj)

    def save_global(self, obj: Any, name: str | None = None) -> None:
        module = pickle.whichmodule(obj, name or obj.__qualname__)  # type: ignore[attr-defined]
        if module == "__main__":
            raise pickle.PicklingError("it can only be found by its name in the notebook")
        self.context.modules.add(module)
        _PythonPickler.save_global(self, obj, name)

    def _inline_or_blob(self, data: bytes) -> bytes | Call:
        if len(data) < _BLOB_BYTES:
            return data
        # An update leaves out the blobs that the receiver already has, so there the key must depend on the contents.
        key = hashlib.sha256(data).digest() if self.context.incremental else b"%d" % len(self.context.blobs)
        self.context.blobs[key] = data
        self._blob_bytes += len(data)
        return Call(arrays.blob, key)

    def _reduce_trailer(self) -> Reduction:
        # These steps can bring in more code, which can name more variables and env ids, so another trailer follows.
        context = self.context
        steps = variables.variable_steps(context) or gymnasium_objects.registration_steps(context)
        steps = steps or pettingzoo_ids.registration_steps(context) or installed_envs.patch_steps(context)
        if steps:
            return operator.getitem, ((*steps, _Trailer()), -1)
        steps = functions.import_submodules(context.module_objects, context.names)
        return operator.getitem, ((*steps, self.variables()), -1)


def _try_pickle(obj: object, context: DumpContext) -> Pickled | Exception:
    """Pickle `obj` by itself. An error is returned without its traceback, so that keeping it keeps no objects alive."""
    pickler = Pickler(context)
    try:
        pickler.dump(obj)
    except Exception as error:
        return error.with_traceback(None)
    return Pickled(pickler.file.getvalue(), context.blobs, context.sources, context.strings)


def format_path(name: str, ancestors: list[object]) -> str:
    """The path to the last of `ancestors` in the user's own names, such as `policy → act → logger`.

    Only dict keys, list indices and the names of classes and of a first function show. Reducers therefore put what the
    user wouldn't recognise in tuples.
    """
    steps = [name]
    for parent, child in itertools.pairwise(ancestors):
        if type(parent) is dict:
            key = next((key for key, value in parent.items() if value is child), None)
            if key is not None:
                steps.append(key if type(key) is str else f"[{reprlib.repr(key)}]")
        elif type(parent) is list:
            steps[-1] += f"[{next(index for index, value in enumerate(parent) if value is child)}]"
        elif issubclass(type(parent), type) and steps[-1] != short_name(parent):
            steps.append(short_name(parent))
        elif type(parent) is types.FunctionType and len(steps) == 1 and parent.__name__ not in (name, "<lambda>"):
            steps.append(parent.__name__)
    if len(steps) > 12:  # A long path keeps only its two ends, so that the message stays readable.
        steps[6:-5] = ["…"]
    return " → ".join(steps)
