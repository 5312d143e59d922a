"""Works out how a `CompiledEnv` is stored as a record, and which code and constants it is made of."""

import dis
import enum
import functools
import sys
from collections import deque
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from nbrollout.envs.compiled.base import CompiledEnv, annotations_of, mask_width, wide_dtype
from nbrollout.envs.compiled.translator.values import is_named_tuple
from nbrollout.serialization import modules
from nbrollout.serialization.reducers.functions import closure_of

_FIXED_SHAPE = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_MAX_ARRAY_BYTES = 64 << 20
"""A larger array is not stored in a record, since records are copied whenever they are saved."""
_MAX_NESTING = 8
"""Containers are followed only this deep, which also ends the search in one that holds itself."""
_NOT_TO_OVERRIDE = ("reset", "step", "_plain", "_observation", "_filled_by_observe", "_info", "np_random")
"""Compiled code does the work of these itself, and so would ignore a subclass's own version."""
_SCALARS = frozenset({bool, int, float, str, type(None), *[np.dtype(code).type for code in "?bhilqBHILQfd"]})


class NotCompilable(Exception):
    """Says why an env must run in Python, in words that complete "It runs in Python, because ..."."""


@dataclass(frozen=True)
class ClassCode:
    """The functions that an env's steps may run, and all that those read from outside the env."""

    methods: dict[str, Any]
    """The class's functions, static methods and properties that the code names."""
    names: frozenset[str]
    """Every name in that code. Any attribute of `self` that it reads is among them."""
    assigned: frozenset[str]
    """The attributes that the code assigns."""
    inputs: tuple[Any, ...]
    """The code objects, defaults, globals and closures. Their values are fixed as the code is compiled."""

    @property
    def placeholders(self) -> set[str]:
        """The attributes that `start` assigns before it reads them. What they hold before a reset doesn't matter."""
        first_uses: dict[str, str] = {}
        for each in dis.get_instructions(function_of(self.methods["start"])):
            if each.opname.endswith("_ATTR"):
                first_uses.setdefault(each.argval, each.opname)
        return {name for name, use in first_uses.items() if use == "STORE_ATTR"}


class StoredField(NamedTuple):
    """An attribute that is stored in the record. It has a dtype and a shape if it is always the same array."""

    name: str
    dtype: np.dtype | None = None
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Layout:
    """Everything about one env that its compiled code depends on, apart from its class's code and its fields' types."""

    cls: type[CompiledEnv]
    fields: tuple[StoredField, ...]
    constants: tuple[tuple[str, "FixedValue"], ...]
    """The attributes that are compiled in, such as tuples, dicts, and the class's own lists and arrays."""
    observation: tuple[str, tuple[int, ...]]
    """The dtype and the shape of an observation."""
    action: tuple[str, tuple[int, ...] | None]
    """The dtype and the shape of an action. The shape is None for a Discrete."""
    choices: range
    """The actions of a Discrete. It is empty for any other space."""
    mask_width: int
    """The length of the action mask, which is 0 if the env has no `legal`."""


class FixedValue:
    """Wraps a constant, even an array or a list, so that it is compared by its contents.

    The contents are read once, at the first comparison that needs them. A later edit of the value then shows as a
    difference from a new `FixedValue`.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        are_both_new = "contents" not in vars(self) and "contents" not in vars(other)
        if self.value is other.value and (are_both_new or _is_immutable(self.value)):
            return True
        return self.contents == other.contents

    def __hash__(self) -> int:
        return hash(type(self.value))

    @functools.cached_property
    def contents(self) -> object:
        return _contents(self.value, 0)


def _is_immutable(value: object) -> bool:
    return not value.flags.writeable if isinstance(value, np.ndarray) else type(value) in _SCALARS


def _contents(value: Any, depth: int) -> object:
    """A copy of what the value holds, in a form that `==` compares exactly."""
    if type(value) in _SCALARS:
        return type(value), repr(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.c_contiguous, value.tobytes()
    if depth > _MAX_NESTING or isinstance(value, type | ModuleType | enum.Enum):
        return id(value)
    if isinstance(value, FunctionType):
        return value.__code__, _contents([value.__defaults__, closure_of(value)], depth + 1)
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        items = value.items() if isinstance(value, dict) else value
        return type(value), [_contents(each, depth + 1) for each in items]
    if hasattr(value, "__dict__"):
        return type(value), _contents(vars(value) | {"_np_random": None}, depth + 1)
    return type(value), repr(value)


def python_function_of(value: Any) -> Any:
    """The Python function behind one that the user has given to Numba. Any other value is returned as it is."""
    return value.py_func if type(value).__module__.startswith("numba.") and hasattr(value, "py_func") else value


def is_own_function(value: object) -> bool:
    """Whether it is a Python function of the user's. The translator has its own versions of NumPy's and Python's."""
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return isinstance(value, FunctionType) and package not in ("numpy", "numba", *sys.stdlib_module_names)


def is_own_module(value: object) -> bool:
    return isinstance(value, ModuleType) and modules.is_user_module(value.__name__)


def names_in(code: CodeType) -> list[str]:
    """The names of the globals and attributes that the code uses, also in the functions defined inside it."""
    names = list(code.co_names)
    for each in code.co_consts:
        if isinstance(each, CodeType):
            names += names_in(each)
    return names


def _assigned_in(code: CodeType) -> set[str]:
    inner = [_assigned_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}.union(*inner)


def function_of(member: Any) -> Any:
    """The function behind a method, a static or class method, or a property."""
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def code_of(cls: type) -> ClassCode:
    """Follows names from `start`, `advance`, `observe` and `legal` to every function that they may call."""
    for name in (*_NOT_TO_OVERRIDE, "__setattr__", "__getattribute__"):
        if getattr(cls, name) is not getattr(CompiledEnv, name):
            raise NotCompilable(f"it has a {name} method of its own. Write only start, advance and observe")
    methods: dict[str, Any] = {}
    names: set[str] = set()
    assigned: set[str] = set()
    inputs: list[Any] = []
    seen: set[int] = set()

    def visit_name(name: str) -> None:
        if name in names:
            return
        names.add(name)
        members = [vars(each)[name] for each in cls.__mro__ if name in vars(each) and each not in gym.Env.__mro__]
        if members and isinstance(function_of(members[0]), FunctionType):
            methods[name] = members[0]
            for member in members:  # `super()` reaches the later ones.
                visit(function_of(member), [])
                visit(getattr(member, "fset", None), [])

    def visit(value: Any, attributes: list[str]) -> None:
        value = python_function_of(value)
        if is_own_module(value):
            for name in set(attributes) & vars(value).keys():
                visit(vars(value)[name], [each for each in attributes if each != name])
        elif not is_own_function(value):
            if not (isinstance(value, type) and issubclass(cls, value)):
                inputs.append(value.__name__ if isinstance(value, ModuleType) else value)
        elif id(value) not in seen:
            seen.add(id(value))
            own = names_in(value.__code__)
            inputs.extend([value.__code__, value.__defaults__, value.__kwdefaults__])
            assigned.update(_assigned_in(value.__code__))
            read = [value.__globals__[name] for name in own if name in value.__globals__]
            for each in (*read, *closure_of(value).values()):
                visit(each, own)
            for name in own:
                visit_name(name)

    for name in ("start", "advance", "observe", "legal"):
        visit_name(name)
    number_in_info = getattr(cls, "_number_in_info", None)
    if number_in_info:
        visit_name(number_in_info)
    return ClassCode(methods, frozenset(names), frozenset(assigned - methods.keys()), tuple(inputs))


def layout_of(env: CompiledEnv, code: ClassCode) -> Layout:
    """Sorts the attributes that the code uses into fields, which a record stores, and constants."""
    own = vars(env)
    replaced = code.methods.keys() & own.keys()
    if replaced:
        raise NotCompilable(f"its method {next(iter(replaced))} was replaced on the env itself")
    members: dict[str, Any] = {}
    for holder in (*reversed(type(env).__mro__[:-1]), env):  # Unlike `getattr`, this runs no property.
        members |= vars(holder)
    fields = []
    constants = []
    used = (code.names & members.keys()) | code.assigned
    for name in sorted(used - code.methods.keys() - {"np_random", "_steps"}):
        value = members.get(name)
        is_state = name in own and (type(value) is not tuple or name in annotations_of(type(env)))
        if name in code.assigned or type(value) in _SCALARS:
            fields.append(StoredField(name))
        elif not (is_state and is_storable(value)) or _is_immutable(value):
            constants.append((name, FixedValue(value)))
        elif isinstance(value, np.ndarray) and value.flags.c_contiguous:
            fields.append(StoredField(name, value.dtype, value.shape))
        else:
            fields.append(StoredField(name))
    for role in ("observation", "action"):
        space = getattr(env, f"{role}_space")
        if not isinstance(space, _FIXED_SHAPE):
            raise NotCompilable(
                f"its {role} space is a {type(space).__name__}. Only Box, Discrete, MultiDiscrete and MultiBinary "
                "spaces compile"
            )
    observations = env.observation_space
    actions: Any = env.action_space
    is_discrete = isinstance(actions, spaces.Discrete)
    return Layout(
        cls=type(env),
        fields=tuple(fields),
        constants=tuple(constants),
        observation=(np.dtype(observations.dtype).str, observations.shape or (1,)),
        action=(wide_dtype(actions).str, None if is_discrete else actions.shape),
        choices=range(actions.start, actions.start + actions.n) if is_discrete else range(0),
        mask_width=mask_width(actions) if "legal" in code.methods else 0,
    )


def is_storable(value: Any, depth: int = 0) -> bool:
    """Whether a record can hold the value."""
    if type(value) in _SCALARS:
        return not isinstance(value, int | np.uint64) or -(2**63) <= int(value) < 2**63
    if type(value) is np.ndarray:
        is_plain = value.dtype.type in _SCALARS and value.dtype.isnative
        return is_plain and value.ndim > 0 and value.nbytes <= _MAX_ARRAY_BYTES
    is_container = type(value) in (list, tuple, set) or is_named_tuple(type(value))
    is_container = is_container or (type(value) is deque and value.maxlen is None)
    return is_container and depth < _MAX_NESTING and all(is_storable(each, depth + 1) for each in value)
