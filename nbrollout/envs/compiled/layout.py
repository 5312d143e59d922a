"""Works out, in a worker, how a `CompiledEnv` is stored as a record, and which code and constants it is made of."""

import dis
import inspect
import sys
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.envs.compiled.base import CompiledEnv, annotations_of, mask_width, wide_dtype
from nbrollout.serialization import modules
from nbrollout.serialization.reducers.functions import closure_of

OWN_FIELDS = [("_steps", "i8"), ("_limit", "i8"), ("_generator", "uintp"), ("_return", "f8"), ("_is_idle", "?")]
"""What every record has besides the user's fields."""
_KINDS = {"int": "i8", "float": "f8", "bool": "?"}
_FIXED_SHAPE = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_MAX_RECORD_BYTES = 1 << 26


class NotCompilable(Exception):
    """Says why an env must run in Python, in words that complete "It runs in Python, because ..."."""


@dataclass(frozen=True)
class ClassCode:
    """The functions that an env's steps may run, and all that those read from outside the env."""

    methods: dict[str, Any]
    """The class's functions, static methods and properties that the code names."""
    names: frozenset[str]
    """Every name in that code. Any attribute of `self` that it reads is among them."""
    inputs: tuple[Any, ...]
    """The code objects, defaults, globals and closures. Numba fixes their values as it compiles."""

    @property
    def may_draw_in_steps(self) -> bool:
        """False only if `advance` never touches its `rng`, and nothing reaches that as `self.np_random`."""
        advance = self.methods["advance"]
        is_plain = isinstance(advance, FunctionType) and advance.__code__.co_argcount == 3
        if self.names & {"np_random", "getattr"} or not is_plain:
            return True
        # From Python 3.13, one instruction can load two variables.
        used = [each.argval if type(each.argval) is tuple else [each.argval] for each in dis.get_instructions(advance)]
        return any(advance.__code__.co_varnames[2] in names for names in used)


@dataclass(frozen=True)
class Layout:
    """All about one env that its compiled code depends on, apart from its class's code."""

    cls: type
    fields: tuple[tuple[str, str, tuple[int, ...]], ...]
    """The name, dtype and shape of each attribute that is stored in the record."""
    constants: tuple[tuple[str, "FixedValue"], ...]
    """The attributes that are compiled in: tuples, strings, and arrays that are read-only."""
    observation: tuple[str, tuple[int, ...]]
    action: tuple[str, tuple[int, ...] | None]
    """Its shape is None for a Discrete."""
    mask_width: int
    """0 if the env has no `legal`."""

    @property
    def state(self) -> list[str]:
        """The fields that compiled code may assign."""
        return [name for name, _, _ in self.fields if name in annotations_of(self.cls)]


class FixedValue:
    """A value that is compared by its contents, even if it is an array."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value or self._contents() == other._contents()

    def __hash__(self) -> int:
        return hash(type(self.value))

    def _contents(self) -> Any:
        value = self.value
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)


def is_own_function(value: Any) -> bool:
    """Whether it is a Python function of the user's. Numba has its own versions of NumPy's and Python's."""
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return isinstance(value, FunctionType) and package not in ("numpy", "numba", *sys.stdlib_module_names)


def is_own_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and modules.is_user_module(value.__name__)


def names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *[name for each in code.co_consts if isinstance(each, CodeType) for name in names_in(each)]]


def function_of(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def code_of(cls: type) -> ClassCode:
    """Follows names from `start`, `advance`, `observe` and `legal` to every function that they may call."""
    for name in ("reset", "step"):
        if getattr(cls, name) is not getattr(CompiledEnv, name):
            raise NotCompilable(f"it has a {name} method of its own. Write only start, advance and observe")
    methods, names, inputs, seen = dict[str, Any](), set[str](), list[Any](), set[int]()

    def visit_name(name: str) -> None:
        if name not in names:
            names.add(name)
            member = inspect.getattr_static(cls, name, None)
            if name not in vars(CompiledEnv.__base__) and isinstance(function_of(member), FunctionType):
                methods[name] = member
                visit(function_of(member), [])

    def visit(value: Any, attributes: list[str]) -> None:
        if is_own_module(value):
            for name in set(attributes) & vars(value).keys():
                visit(vars(value)[name], [each for each in attributes if each != name])
        elif not is_own_function(value):
            inputs.append(value.__name__ if isinstance(value, ModuleType) else value)
        elif id(value) not in seen:
            seen.add(id(value))
            own = names_in(value.__code__)
            inputs.extend([value.__code__, value.__defaults__])
            read = [value.__globals__[name] for name in own if name in value.__globals__]
            for each in (*read, *closure_of(value).values()):
                visit(each, own)
            for name in own:
                visit_name(name)

    for name in ("start", "advance", "observe", "legal"):
        visit_name(name)
    return ClassCode(methods, frozenset(names), tuple(inputs))


def layout_of(env: CompiledEnv, code: ClassCode) -> Layout:
    annotations, fields, constants = annotations_of(type(env)), [], []
    # Unlike `getattr`, this runs no property.
    members: dict[str, Any] = {}
    for holder in (*reversed(type(env).__mro__), env):
        members |= vars(holder)
    for name in code.methods.keys() & vars(env).keys():
        raise NotCompilable(f"its method {name} was replaced on the env itself")
    for name in sorted(annotations.keys() | code.names - code.methods.keys() - {"np_random", "_steps"}):
        value, is_annotated = members.get(name), name in annotations
        is_read_only = isinstance(value, np.ndarray) and not value.flags.writeable
        if not is_annotated and (is_read_only or isinstance(value, tuple | str)):
            constants.append((name, FixedValue(value)))
        elif is_annotated and name in code.names:
            fields.append(_field(name, value, annotations[name]))
        elif isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
            fields.append(_field(name, value, None))
    for role in ("observation", "action"):
        if not isinstance(space := getattr(env, f"{role}_space"), _FIXED_SHAPE):
            raise NotCompilable(
                f"its {role} space is a {type(space).__name__}. Only Box, Discrete, MultiDiscrete and MultiBinary "
                "spaces compile"
            )
    observations, actions = env.observation_space, env.action_space
    return Layout(
        type(env),
        tuple(fields),
        tuple(constants),
        (np.dtype(observations.dtype).str, observations.shape or (1,)),
        (wide_dtype(actions).str, None if isinstance(actions, spaces.Discrete) else actions.shape),
        mask_width(actions) if "legal" in code.methods else 0,
    )


def _field(name: str, value: Any, annotation: Any) -> tuple[str, str, tuple[int, ...]]:
    kind = getattr(annotation, "__name__", str(annotation))
    if kind == "float" and type(value) is float:
        return name, np.dtype(float).str, ()
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf" and kind not in _KINDS:
        if not 0 < value.nbytes <= _MAX_RECORD_BYTES:
            raise NotCompilable(f"its field {name} has {value.nbytes:,} bytes, and must have from 1 to 64 MB")
        return name, value.dtype.str, value.shape
    if not (isinstance(value, int | float | np.generic) and np.asarray(value).dtype.kind in "biuf"):
        raise NotCompilable(
            f"its field {name} is {value!r:.40}. Give it an int, a float, a bool or a NumPy array, as it is made"
        )
    dtype = np.dtype(
        _KINDS.get(kind) or (np.asarray(value).dtype if annotation is None else _declared(annotation, value))
    )
    with np.errstate(invalid="ignore"):
        if dtype.kind != "f" and np.asarray(value).astype(dtype) != value:
            raise NotCompilable(f"its field {name} is declared as {kind}, and holds {value!r}")
    return name, dtype.str, ()


def _declared(annotation: Any, value: Any) -> Any:
    """The type of a number that is annotated with a NumPy type, or with something else, such as `float | None`."""
    is_numpy = isinstance(annotation, type) and issubclass(annotation, np.number | np.bool_)
    return annotation if is_numpy else "f8" if "float" in str(annotation) else np.asarray(value).dtype
