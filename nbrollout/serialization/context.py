"""What reducers share while an object is pickled or hashed.

A reducer takes a `DumpContext` and an object, and returns what `__reduce__` would. The helpers here build such values.
"""

from __future__ import annotations

from collections.abc import Callable
from types import NotImplementedType
from typing import Any, NamedTuple

from nbrollout.serialization.bytecode import References
from nbrollout.serialization.identity import token
from nbrollout.serialization.introspection import module_name, qualified_name
from nbrollout.serialization.modules import is_user_module

# What `__reduce__` returns, or NotImplemented to leave the object to pickle.
Reduction = tuple[Any, ...] | NotImplementedType


class NotSerializable(Exception):
    """Raised by a reducer for an object that must not be sent. The pickler adds the path that leads to the object."""

    def __init__(self, what: str, advice: str) -> None:
        super().__init__(what, advice)
        self.what = what
        self.advice = advice


class Call:
    """An object that unpickles as `function(*args)`. If one pickle holds it twice, the function is called once."""

    __slots__ = ("args", "function")

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self.function = function
        self.args = args

    def __reduce__(self) -> Reduction:
        return self.function, self.args


def noop(*args: object) -> None:
    """Do nothing. A fingerprint is never loaded, so reducers return `noop, args` to have just `args` hashed."""


def build_then(function: Callable[..., object], args: tuple[object, ...], *steps: Call) -> Reduction:
    """Reduce to `function(*args)`, followed by `steps` in order. The steps may refer to the object; `args` may not."""
    return function, args, steps, None, None, noop


def call_by_name(name: str, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None) -> Any:
    """Import and call "module:function". This lets a reducer name a library that nbrollout must not import itself."""
    import pkgutil  # Few workers need it.

    return pkgutil.resolve_name(name)(*args, **kwargs or {})


class Pickled(NamedTuple):
    """A separate pickle of one object, with what its dump collected. The fields are those of `DumpContext`."""

    data: bytes
    blobs: dict[bytes, bytes]
    sources: dict[str, list[str]]
    strings: set[str]


class DumpContext(References):
    """What one pass over an object has found so far, whether the pass makes a pickle or a fingerprint.

    The inherited sets describe all the code that the pass has reached.
    """

    # The pickler supplies these two, because reducers can't import it without a cycle. A hashing pass has neither.
    try_pickle: Callable[[object, DumpContext], Pickled | Exception]
    reusable_fingerprint: Callable[[object], bytes | None]

    def __init__(self, *, hashing: bool = False, incremental: bool = False, keep_views: bool = False) -> None:
        super().__init__()
        self.hashing = hashing  # The pass makes a fingerprint, which is never loaded.
        # The pass is for a `Sender`, which sends the values of TensorFlow variables apart and omits training state.
        self.incremental = incremental
        self.keep_views = keep_views  # A NumPy view should arrive as a view of its base.
        self.imports_user_modules = False  # A closure from a user module takes its globals from the worker's import.
        self.token: Callable[[object], int] = token  # A digest for another process replaces this with a constant.

        self.blobs: dict[bytes, bytes] = {}  # The contents of large arrays, which are kept outside the pickle.
        self.sources: dict[str, list[str]] = {}  # The lines of cells, by file name.
        # The results of `replacement_for`, by id. Each object is held too, so that no other can get its id.
        self.replacements: dict[int, tuple[object, Call]] = {}
        self.omitted: set[int] = set()  # The ids of objects that load as None.

        self.codes: set[int] = set()  # The ids of the code objects that the inherited sets cover.
        self.methods: set[int] = set()  # The ids of functions whose globals are sent by their class.
        # The user modules that only a worker will import. The names in their code are added to `names`.
        self.unloaded_modules: set[str] = set()
        self.module_objects: list[object] = []  # The modules sent by name, whose submodules the code may need.
        self.followed: dict[int, object] = {}  # The values in user modules whose code has been recorded, by id.
        self.module_variables: set[tuple[str, str]] = set()  # The variables of user modules that have been handled.
        self.env_ids: set[str] = set()  # The Gymnasium ids that have been handled.
        self.env_modules: set[str] = set()  # The modules of installed envs that have been searched for patches.
        self.makes_envs = False  # Some code names `gym.make` or the like, so a string may be part of an env id.

        self.generators: dict[int, bytes] = {}  # A digest of each random generator's state, by its token.
        self.has_tf_function = False
        self.has_mutable_state = False  # There is a TensorFlow variable, a Keras metric, or code that assigns a global.
        self.variables: list[Any] = []  # The TensorFlow variables whose values are sent apart.
        self.keras_variables: dict[int, Any] = {}  # By the id of the TensorFlow variable that each one wraps.
        self.inline_variables: set[int] = set()  # The ids of variables whose values always go inside the pickle.

    def replacement_for(self, obj: object, function: Callable[..., object], *args: object) -> Call:
        """The one `Call` that takes the place of `obj` throughout this pickle, so that what was shared stays shared."""
        if id(obj) not in self.replacements:
            self.replacements[id(obj)] = obj, Call(function, *args)
        return self.replacements[id(obj)][1]

    def record_name(self, obj: object) -> bool:
        """Record that this class or function is pickled by name. Return whether it is in a user module."""
        module = module_name(obj)
        self.modules.add(module)
        is_users = is_user_module(module)
        if is_users:
            self.names.update(qualified_name(obj).split("."))
        return is_users

    def pickling_error(self, obj: object, owner: object = None) -> Exception | None:
        """What pickling `obj` would raise if its references to `owner` were omitted. Always None while hashing."""
        if self.hashing:
            return None
        trial = DumpContext()
        trial.omitted = self.omitted | {id(owner)}
        result = self.try_pickle(obj, trial)
        return result if isinstance(result, Exception) else None
