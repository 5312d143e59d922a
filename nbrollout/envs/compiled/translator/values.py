"""What the translator knows of a Python value: its possible types, and the machine words that hold it.

A value whose words are all None is a *kind*. It describes what a variable, a field or a list's items may be.
"""

import functools
import itertools
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from nbrollout.envs.compiled.translator.emitter import Word, is_known

ScalarType: TypeAlias = Any
"""One of the classes in `NUMBERS`, or a `Symbol`. Code that has told the two apart calls the one or reads the other."""

DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()]  # noqa: SIM905
NUMPY_NUMBERS = [dtype.type for dtype in DTYPES]
NUMBERS: list[ScalarType] = [bool, int, float, *NUMPY_NUMBERS]
REALS = frozenset({float, np.float32, np.float64})
BOOLS = frozenset({bool, np.bool_})
WHOLE = frozenset(NUMBERS) - REALS - BOOLS
CONTAINERS = (list, deque, set)

# These are the flags of an array.
READ_ONLY = 1
UNKNOWN_ORDER = 2
"""NumPy's array might be laid out in memory in another order than ours, which changes how its sums are rounded."""
STAND_IN = 4
"""Ours is a copy where NumPy might have given a view, so it must not be kept while the original can change."""

# The owner of an array or a list claims it with one of these marks. Two fields may share only what neither edits.
UNSHARED = 0
ONLY_READ = 1
EDITED = 2


@dataclass(frozen=True)
class Symbol:
    """None or a string. It counts as a type of its own, which has one value."""

    value: Any


NONE = Symbol(None)
MISSING = Symbol(...)
"""An attribute that the env doesn't have yet."""
_tags = {kind: tag for tag, kind in enumerate(NUMBERS)}
_types_by_tag = dict(enumerate(NUMBERS))
_unused_tags = itertools.count(len(NUMBERS))


def tag_of(kind: ScalarType) -> int:
    """The number that stands for a type or a `Symbol` in machine code."""
    if kind not in _tags:
        tag = next(_unused_tags)
        _types_by_tag[tag] = kind
        _tags.setdefault(kind, tag)
    return _tags[kind]


def type_with(tag: int) -> ScalarType:
    return _types_by_tag[tag]


def scalar_type(value: object) -> ScalarType:
    """The value's type or `Symbol`, or None if it isn't a number, a string or None."""
    if value is None or type(value) is str:
        return Symbol(value)
    if value is MISSING:
        return MISSING
    return type(value) if type(value) in _tags else None


@dataclass(frozen=True)
class Scalar:
    """A number, None or a string.

    `tag` says which of `types` it has at run time. `value` is a double if any of the types is a float.
    """

    types: frozenset[ScalarType]
    value: Word = None
    tag: Word = None

    @property
    def is_real(self) -> bool:
        return not REALS.isdisjoint(self.types)

    @property
    def is_known(self) -> bool:
        return is_known(self.value) and is_known(self.tag)

    @property
    def in_python(self) -> Any:
        """The value, if it `is_known`."""
        kind = type_with(self.tag)
        return kind.value if isinstance(kind, Symbol) else kind(self.value)


def scalar(kind: ScalarType, value: Word = 0) -> Scalar:
    return Scalar(frozenset({kind}), value, tag_of(kind))


@dataclass(frozen=True)
class Composite:
    """A fixed number of values. `label` says what they are, such as a tuple, a slice or a paused generator."""

    label: Any
    items: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Iterating:
    """The label of an iterator. `over` is "items", or where a generator is paused."""

    over: Any


@dataclass(frozen=True)
class Array:
    """A view of memory, like NumPy's. `owner` is the address of that memory's mark."""

    dtype: np.dtype
    fields: frozenset[str]
    """The fields whose memory it may be."""
    data: Word
    owner: Word
    flags: Word
    shape: tuple[Word, ...]
    strides: tuple[Word, ...]


def array_kind(dtype: np.dtype, dimensions: int) -> Array:
    """The kind of all arrays with this dtype and number of dimensions."""
    unknown = (None,) * dimensions
    return Array(dtype, frozenset(), data=None, owner=None, flags=None, shape=unknown, strides=unknown)


class Contents:
    """What is known of the lists that are made at one place. Lists that can meet in a variable share one `root`."""

    def __init__(self) -> None:
        self._parent: Contents | None = None
        self.item: Value | None = None
        """The kind of the items, or None if nothing is ever put in."""
        self.is_edited = False
        self.is_filled_one_by_one = False
        """Whether items are added singly, as by `append`. Such a list is often empty, unlike `[x, y]`."""

    @property
    def root(self) -> "Contents":
        return self if self._parent is None else self._parent.root

    def admit(self, item: "Value") -> None:
        root = self.root
        root.item = kind_of(item) if root.item is None else join(root.item, item)

    def unite(self, other: "Contents") -> None:
        ours = self.root
        theirs = other.root
        if ours is not theirs:
            theirs._parent = ours
            ours.is_edited |= theirs.is_edited
            ours.is_filled_one_by_one |= theirs.is_filled_one_by_one
            if theirs.item is not None:
                ours.admit(theirs.item)


@dataclass(frozen=True)
class List:
    """Any number of items. `container` is list, deque, set, or tuple for one whose length isn't known in advance."""

    container: type
    contents: Contents
    address: Word = None

    @property
    def item(self) -> "Value | None":
        return self.contents.root.item


@dataclass(frozen=True, eq=False)
class KnownObject:
    """Any other object that is known as the code is translated, such as a function or a module."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KnownObject) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@dataclass(frozen=True)
class Choice:
    """One of several values that are too different to join, such as None or a tuple. `which` is its position."""

    options: tuple["Value", ...]
    which: Word = None


Value: TypeAlias = Scalar | Composite | Array | List | KnownObject | Choice
NOTHING = scalar(NONE)
UNKNOWN = KnownObject(object())
"""Stands for the result of code that was refused, so that translation can go on and find the other refusals."""


def label_of(value: Value) -> Any:
    """The label of a `Composite`, and None for any other value."""
    return value.label if isinstance(value, Composite) else None


def python_type(value: Value) -> type | None:
    """The class that the value has in Python. It is None for a `Scalar`, and wherever the class isn't known."""
    match value:
        case Array():
            return np.ndarray
        case List():
            return value.container
        case Composite():
            return value.label if isinstance(value.label, type) else None
        case KnownObject():
            return type(value.value)
    return None


def is_tuple(value: object) -> TypeGuard[Composite]:
    """Whether it is a tuple of known length."""
    return isinstance(value, Composite) and isinstance(value.label, type) and issubclass(value.label, tuple)


def is_named_tuple(cls: object) -> bool:
    """Whether it is a class that `namedtuple` or `NamedTuple` made, with no operators of its own."""
    if not (isinstance(cls, type) and cls.__bases__ == (tuple,) and hasattr(cls, "_fields")):
        return False
    own = {name for name, member in vars(cls).items() if name.startswith("__") and isinstance(member, FunctionType)}
    return own <= {"__repr__", "__getnewargs__", "__replace__", "__annotate_func__"}


def family(value: Value) -> Hashable:
    """Values of one family can be joined without a `Choice`."""
    match value:
        case Scalar():
            return Scalar
        case Composite():
            return Composite, value.label, len(value.items)
        case Array():
            return Array, value.dtype, len(value.shape)
        case List():
            return value.container
    return value


def options_of(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Choice) else (value,)


def parts_of(value: Value) -> Iterator[Value]:
    """The value, and all that it holds apart from the items of lists."""
    yield value
    parts = value.options if isinstance(value, Choice) else getattr(value, "items", ())
    for part in parts:
        yield from parts_of(part)


def kind_of(value: Value) -> Value:
    return built(value, itertools.repeat(None))


def join(first: Value, second: Value) -> Value:
    """The kind that can hold both."""
    options = {family(each): kind_of(each) for each in options_of(first)}
    for each in options_of(second):
        key = family(each)
        options[key] = _joined(options[key], each) if key in options else kind_of(each)
    return Choice(tuple(options.values())) if len(options) > 1 else options.popitem()[1]


def _joined(kind: Any, other: Any) -> Value:
    match kind:
        case Scalar():
            return Scalar(kind.types | other.types)
        case Composite():
            return Composite(kind.label, tuple(map(join, kind.items, other.items)))
        case Array():
            return replace(kind, fields=kind.fields | other.fields)
        case List():
            kind.contents.unite(other.contents)
    return kind_of(kind)


def join_all(values: list[Value]) -> Value:
    return functools.reduce(join, values, kind_of(values[0]))


def blank_words(kind: Value | None) -> list[Word]:
    """A zero for each word of such a value: 0.0 for a double and 0 for an integer."""
    match kind:
        case Scalar():
            return [0.0 if kind.is_real else 0, 0]
        case Composite():
            return [word for item in kind.items for word in blank_words(item)]
        case Array():
            return [0] * (3 + 2 * len(kind.shape))  # Its data, owner and flags come before its shape and strides.
        case List():
            return [0]
        case Choice():
            return [0, *[word for option in kind.options for word in blank_words(option)]]
    return []


def built(kind: Value, words: Iterator[Word]) -> Any:
    """A value of this kind, made of the next words."""
    match kind:
        case Scalar():
            value = next(words)
            tag = next(words)
            if tag is not None and len(kind.types) == 1:
                tag = tag_of(*kind.types)
            return Scalar(kind.types, value, tag)
        case Composite():
            return Composite(kind.label, tuple([built(item, words) for item in kind.items]))
        case Array():
            data, owner, flags = itertools.islice(words, 3)
            shape = tuple(itertools.islice(words, len(kind.shape)))
            strides = tuple(itertools.islice(words, len(shape)))
            return Array(kind.dtype, kind.fields, data=data, owner=owner, flags=flags, shape=shape, strides=strides)
        case List():
            return List(kind.container, kind.contents.root, next(words))
        case Choice():
            which = next(words)
            return Choice(tuple([built(option, words) for option in kind.options]), which)
    return kind


def describe(value: Value) -> str:
    """What an error message calls the value, such as "a list"."""
    match value:
        case Scalar():
            if value.types & set(NUMBERS):
                return "a number"
            return "None" if NONE in value.types else "a string"
        case Array():
            return f"a {len(value.shape)}-D array"
        case List():
            return f"a {value.container.__name__}"
        case Composite():
            return f"a {value.label.__name__}" if isinstance(value.label, type) else "an iterator or a function"
        case Choice():
            return " or ".join(map(describe, value.options))
    return getattr(value.value, "__name__", None) or f"a {type(value.value).__name__}"
