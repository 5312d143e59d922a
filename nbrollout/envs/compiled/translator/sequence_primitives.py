"""The operations on tuples, lists, ranges and dicts that the translator emits directly. See `primitives`."""

from collections import deque
from dataclasses import replace
from typing import Any

from nbrollout.envs.compiled.translator import indexing, lists, scalars
from nbrollout.envs.compiled.translator.builder import Builder
from nbrollout.envs.compiled.translator.emitter import Refusal, is_known
from nbrollout.envs.compiled.translator.primitives import bool_scalar, primitive, whole_numbers
from nbrollout.envs.compiled.translator.values import (
    NOTHING,
    Array,
    Composite,
    Iterating,
    KnownObject,
    List,
    Scalar,
    Value,
    is_tuple,
    label_of,
    python_type,
    scalar,
)

_MAX_FIXED_LENGTH = 16
"""`tuple(array)` has a word for each item only up to this length. A longer one is kept in memory like a list."""


@primitive
def is_in_string(code: Builder, part: Value, text: Scalar) -> Scalar:
    if not isinstance(part, Scalar):
        code.doubt("it looks for something else than a string in a string")
    both = [scalars.narrowed(code, each, indexing.possible_strings(code, each)) for each in (part, text)]
    return bool_scalar(scalars.by_type(code, both, lambda a, b: int(a.value in b.value)))


@primitive
def length(code: Builder, value: Value, /) -> Scalar:
    return scalar(int, indexing.length_of(code, value))


@primitive
def fixed_tuple(code: Builder, items: Value, count: Scalar) -> Composite:
    return Composite(tuple, tuple(indexing.unpacked(code, items, count.value)))


@primitive
def has_fixed_length(code: Builder, items: Value) -> Scalar:
    if isinstance(items, Array) and items.shape:
        return bool_scalar(is_known(items.shape[0]) and items.shape[0] <= _MAX_FIXED_LENGTH)
    return bool_scalar(is_tuple(items))


@primitive
def joined_tuples(code: Builder, first: Composite, second: Composite) -> Composite:
    return Composite(tuple, first.items + second.items)


@primitive
def make_range(code: Builder, *bounds: Value) -> Composite:
    words = [scalars.index(code, each) for each in bounds]
    if not 1 <= len(words) <= 3:
        code.doubt("range gets the wrong number of arguments")
    start = words[0] if len(words) > 1 else 0
    stop = words[1] if len(words) > 1 else words[0]
    step = words[2] if len(words) > 2 else 1
    code.guard(code.compare("!=", step, 0), "a step is 0")
    return Composite(range, whole_numbers([start, stop, step]).items)


@primitive
def make_slice(code: Builder, start: Value, stop: Value, step: Value = NOTHING, /) -> Composite:
    return Composite(slice, (start, stop, step))


@primitive
def range_of_slice(code: Builder, part: Composite, count: Scalar) -> Composite:
    first, step, taken = lists.slice_of(code, part, count.value)
    return Composite(range, whole_numbers([first, code.add(first, code.multiply(taken, step)), step]).items)


@primitive
def iterator(code: Builder, items: Any, /) -> Composite:
    """`iter(items)`. It holds the sequence, the position, and the length (for a deque, its count of edits) at first."""
    if isinstance(label_of(items), Iterating):
        return items
    items = indexing.as_sequence(code, items)
    if label_of(items) is dict:
        items = items.items[0]
    if is_tuple(items):
        items = lists.of_tuple(code, items)
    if python_type(items) is set:
        raise Refusal("A loop over a set doesn't compile, as its order is arbitrary. Use a list, or sorted(...).")
    if isinstance(items, List):
        limit = lists.field(code, items, lists.EDITS) if items.container is deque else 0
    else:
        limit = indexing.length_of(code, items)
    if code.is_in_users_code:
        code.check_keepable(items)
    return Composite(Iterating("items"), (items, scalar(int, 0), scalar(int, limit)))


@primitive
def new_list(code: Builder, container: KnownObject) -> List:
    return lists.new(code, container.value)


@primitive
def list_of(code: Builder, *items: Value) -> List:
    return lists.new(code, list, items)


@primitive
def as_container(code: Builder, items: List, container: KnownObject) -> List:
    """The same list, seen as another container. Keep the result only if nothing else refers to the list."""
    return replace(items, container=container.value)


@primitive
def begin_edit(code: Builder, items: List) -> None:
    lists.begin_edit(code, items)


@primitive
def note_single_item(code: Builder, items: List) -> None:
    items.contents.root.is_filled_one_by_one = True


@primitive
def is_often_empty(code: Builder, items: Value) -> Scalar:
    return bool_scalar(isinstance(items, List) and items.contents.root.is_filled_one_by_one)


@primitive
def push(code: Builder, items: List, item: Value) -> None:
    lists.push(code, items, item)


@primitive
def put(code: Builder, items: List, position: Scalar, item: Value) -> None:
    lists.put(code, items, position.value, item)


@primitive
def shift(code: Builder, items: List, source: Scalar, target: Scalar, count: Scalar) -> None:
    lists.shift(code, items, source.value, target.value, count.value)


@primitive
def shorten(code: Builder, items: List, count: Scalar) -> None:
    code.store(code.add(items.address, lists.LENGTH), count.value)


@primitive
def make_dict(code: Builder, keys: Composite, items: Composite) -> Composite:
    distinct = {_known_key(key) for key in keys.items}
    if len(distinct) < len(keys.items):
        raise Refusal("A dict's keys must all differ.")
    return Composite(dict, (keys, items))


def _known_key(key: Value) -> object:
    if is_tuple(key):
        return tuple(map(_known_key, key.items))
    if not (isinstance(key, Scalar) and key.is_known):
        raise Refusal("A dict compiles only with constant keys. Use an array or a list.")
    return key.in_python


@primitive
def keys_of(code: Builder, table: Composite) -> Value:
    return table.items[0]


@primitive
def values_of(code: Builder, table: Composite) -> Value:
    return table.items[1]
