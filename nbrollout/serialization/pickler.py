"""Our dill pickler: it applies the rules, and knows at every moment the way from the root to where it is."""

import collections
import hashlib
import io
import itertools
import pickle
import reprlib
import sys
import types
import weakref
from typing import Any

import dill

from nbrollout.errors import TransferError, WorkerWarning
from nbrollout.serialization import fingerprints
from nbrollout.serialization.context import Call, DumpContext, NotSerializable, Reduction, last, nothing
from nbrollout.serialization.introspection import class_attribute, module_name, short_name
from nbrollout.serialization.modules import TENSORFLOW, package_of
from nbrollout.serialization.reducers import functions, gymnasium_objects, native_handles, stdlib
from nbrollout.serialization.reducers.registry import rule_for
from nbrollout.serialization.user_modules import variables

LARGE_BYTES = 100 * 10**6
_BLOB_BYTES = 2**16
_SMALL_BASE_BYTES = 2**18  # A view brings along a base up to this size, in case the base is met later.
_LONGEST_ID = 200

_Stock: Any = pickle._Pickler
_ATOMS = frozenset({type(None), bool, int, float})

# Importing dill rewrites the stock table too, so pickle's own savers are named one by one.
_PLAIN = {
    type(None): _Stock.save_none,
    bool: _Stock.save_bool,
    int: _Stock.save_long,
    float: _Stock.save_float,
    bytes: _Stock.save_bytes,
    str: _Stock.save_str,
    tuple: _Stock.save_tuple,
    list: _Stock.save_list,
    dict: _Stock.save_dict,
    set: _Stock.save_set,
    frozenset: _Stock.save_frozenset,
}
_LEFT_TO_DILL = {
    kind: dill.Pickler.dispatch[kind]
    for kind in (super, types.CellType, weakref.ProxyType, weakref.CallableProxyType, types.ClassMethodDescriptorType)
    if kind in dill.Pickler.dispatch
}


class _Packing(DumpContext):
    def __init__(self, *, watching: bool, blobs: dict[bytes, bytes]) -> None:
        super().__init__(watching=watching)
        self._blobs = blobs

    def packed_apart(self, obj: object) -> Any:
        apart = Pickler(watching=True, keep_views=True)  # Watching names blobs by content, so that none collide.
        apart.walk.shares_modules = True
        try:
            apart.dump(obj)
        except Exception as error:
            return error.with_traceback(None)
        return apart.file.getvalue(), apart.blobs, apart.walk.sources, apart.walk.strings

    def digest_when_packed(self, obj: object) -> bytes | Exception | None:
        trial = Pickler(watching=self.watching)
        try:
            trial.dump(obj)
        except Exception as error:
            return error
        return (
            None if self.watching else hashlib.sha256(b"".join([trial.file.getvalue(), *trial.blobs.values()])).digest()
        )

    def attach(self, packed: Any) -> bytes:
        data, blobs, sources, strings = packed
        self._blobs |= blobs
        self.sources |= sources
        self.strings |= strings
        return data

    def trouble_with(self, obj: object, owner: object) -> Exception | None:
        trial = Pickler(watching=False)
        trial.walk.left_out = self.left_out | {id(owner)}
        try:
            trial.dump(obj)
        except Exception as error:
            return error
        return None

    def lasting_fingerprint(self, obj: object) -> bytes | None:
        return fingerprints.lasting_fingerprint(obj)


class _Rest:
    """What is only known once the object itself has been walked."""


class Pickler(dill.Pickler):
    dispatch = _PLAIN | _LEFT_TO_DILL | {types.FunctionType: lambda self, obj: self.save_global(obj)}

    def __init__(self, *, watching: bool, keep_views: bool = False) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=4)
        self.blobs: dict[bytes, bytes] = {}
        self.walk = _Packing(watching=watching, blobs=self.blobs)
        self.large: list[tuple[list[object], int]] = []
        self.trail: list[object] = []  # Left as it stands when something fails.
        self._keep_views = keep_views
        self._blob_bytes = 0
        self._registered: set[str] = set()
        self._applied: set[tuple[str, str]] = set()
        self._main = getattr(sys.modules.get("__main__"), "__dict__", object())

    def pack(self, obj: object, name: str) -> bytes:
        """Bytes that load as `(obj, variables)`."""
        try:
            self.dump((obj, _Rest()))
        except (RecursionError, MemoryError, WorkerWarning):
            raise
        except NotSerializable as refusal:
            way = way_through(name, self.trail)
            advice = (
                refusal.advice if refusal.advice == native_handles.FACTORY else refusal.advice + self._for_instance()
            )
            raise TransferError(f"Can't send {way}: it is {refusal.what}. {advice}") from None
        except Exception as error:
            kind = short_name(type(self.trail[-1])) if self.trail else "object"
            raise TransferError(
                f"Can't send {way_through(name, self.trail)}: this {kind} can't be copied to another process "
                f"({error}). Create it inside the code that runs in the worker, in a @functools.cache function if once "
                "is enough, or leave it out with __getstate__." + self._for_instance()
            ) from error
        return self.file.getvalue()

    def _for_instance(self) -> str:
        """More advice, where the way to the trouble leads through an env that was made in the notebook."""
        kinds = map(type, self.trail)
        is_in_env = any(class_attribute(kind, "step") and class_attribute(kind, "reset") for kind in kinds)
        return " Or pass a factory in place of the env instance, as in `lambda: MyEnv()`." if is_in_env else ""

    def variables(self) -> tuple[Any, ...]:
        return tuple(self.walk.owners.get(id(variable), variable) for variable in self.walk.variables)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        # Not dill's `save`: it registers, for the whole process, reducers that lose parts of NumPy's dtypes and arrays.
        kind = type(obj)
        if kind in _ATOMS or (kind is str and len(obj) < _LONGEST_ID):
            if kind is str:
                self.walk.strings.add(obj)
            _Stock.save(self, obj)
            return
        before, found = self.file.tell() + self._blob_bytes, len(self.large)
        self.trail.append(obj)
        if obj is self._main:
            raise NotSerializable("the notebook's whole namespace", "Name the variables that you need instead.")
        if kind is not list and issubclass(kind, list | collections.deque) and id(kind) not in self.memo:
            # If the class led back to this object while it was being built, its items would be appended twice.
            self.save(kind)
            self.write(pickle.POP)
        _Stock.save(self, obj)
        size = self.file.tell() + self._blob_bytes - before
        if size > LARGE_BYTES and len(self.large) == found:
            self.large.append((list(self.trail), size))
        self.trail.pop()

    def reducer_override(self, obj: Any) -> Reduction:
        kind = type(obj)
        if kind in _PLAIN or kind in _LEFT_TO_DILL:
            return NotImplemented
        if id(obj) in self.walk.left_out:
            return nothing, ()
        if kind is _Rest:
            return self._rest()
        if stdlib.is_plain_array(obj):
            base = stdlib.owner_of(obj) if self._keep_views else None
            if base is not None and (base.nbytes <= _SMALL_BASE_BYTES or id(base) in self.memo):
                return stdlib.reduce_view(obj, base)
            return stdlib.reduce_array(obj, self._stored(obj.tobytes("A")))
        if package_of(module_name(kind)) in TENSORFLOW:  # A rule may rebuild it without naming its class.
            self.walk.modules.add(module_name(kind))
        return rule_for(kind)(self.walk, obj)

    def save_global(self, obj: Any, name: str | None = None) -> None:
        module = pickle.whichmodule(obj, name or obj.__qualname__)  # type: ignore[attr-defined]
        if module == "__main__":
            raise pickle.PicklingError("it can only be found by its name in the notebook")
        self.walk.modules.add(module)
        _Stock.save_global(self, obj, name)

    def _stored(self, data: bytes) -> bytes | Call:
        if len(data) < _BLOB_BYTES:
            return data
        # Named by content where a later parcel may leave out what the receiver has.
        key = hashlib.sha256(data).digest() if self.walk.watching else b"%d" % len(self.blobs)
        self.blobs[key] = data
        self._blob_bytes += len(data)
        return Call(stdlib.blob, key)

    def _rest(self) -> Reduction:
        # A registered env's own code may name further ids, and further variables.
        walk = self.walk
        if steps := variables.steps(walk, self._applied) or gymnasium_objects.registrations(walk, self._registered):
            return last, (*steps, _Rest())
        return last, (*functions.import_submodules(walk.module_objects, walk.names), self.variables())


def way_through(name: str, trail: list[object]) -> str:
    """`policy → act → logger`. Rules keep their own plumbing in tuples, so only dicts, lists and classes show."""
    steps = [name]
    for parent, child in itertools.pairwise(trail):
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
    if len(steps) > 12:
        steps[6:-5] = ["…"]
    return " → ".join(steps)
