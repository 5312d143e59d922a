"""The operators and methods of tuples, lists, deques, sets and dicts, in a form that the translator can inline.

See `python_library` for how this code is run.
"""

from collections import deque
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator.primitives import (
    container_of,
    holds_scalars,
    is_fixed_tuple,
    is_scalar,
    refuse,
    require,
    require_no_nan,
)
from nbrollout.envs.compiled.translator.python_library import (
    MAX_WRITTEN_OUT,
    UNSET,
    as_iterable,
    in_order,
    is_sequence,
    zipped,
)
from nbrollout.envs.compiled.translator.sequence_primitives import (
    as_container,
    begin_edit,
    fixed_tuple,
    has_fixed_length,
    is_in_string,
    joined_tuples,
    keys_of,
    make_dict,
    new_list,
    note_single_item,
    push,
    put,
    range_of_slice,
    shift,
    shorten,
    values_of,
)

# Making containers


def add_one(item: Any, items: Any) -> None:
    """Adds to a container that is still being made."""
    note_single_item(items)
    _add(item, items)


def _add(item: Any, items: Any) -> None:
    if isinstance(items, set):
        _require_hashable(item)
        if contains(item, items):
            return
    push(items, item)


def add_all(source: Any, items: Any) -> None:
    for item in as_iterable(source) if isinstance(items, set) else source:
        _add(item, items)


def _filled(container: Any, source: Any) -> Any:
    items = new_list(container)
    if source is not UNSET:
        add_all(source, items)
    return items


def to_list(source: Any = UNSET, /) -> Any:
    return _filled(list, source)


def to_deque(iterable: Any = UNSET, maxlen: Any = None) -> Any:
    if maxlen is not None:
        refuse("A deque doesn't compile with maxlen. Leave that out, and call popleft() when it is too long.")
    return _filled(deque, iterable)


def to_set(source: Any = UNSET, /) -> Any:
    return _filled(set, source)


def to_tuple(source: Any = (), /) -> Any:
    return fixed_tuple(source, len(source)) if has_fixed_length(source) else _filled(tuple, source)


def set_of(*items: Any) -> Any:
    return _filled(set, items if len(items) else UNSET)


def dict_of(*keys_and_values: Any) -> Any:
    return make_dict(keys_and_values[::2], keys_and_values[1::2])


def dict_with_keys(*values_then_keys: Any) -> Any:
    return make_dict(values_then_keys[-1], values_then_keys[:-1])


def copy_of(items: Any) -> Any:
    return _filled(container_of(items), items)


# Operators


def _are_alike(a: Any, b: Any) -> bool:
    """Compares two items. A NaN is a doubt, because in a container Python counts it as equal to the same object."""
    require_no_nan(a)
    return bool(a == b)


def are_equal(a: Any, b: Any) -> bool:
    if (is_scalar(a) and is_sequence(b)) or (is_sequence(a) and is_scalar(b)):
        require(not isinstance(a, np.generic) and not isinstance(b, np.generic), "it compares a number with a list")
        return False
    if not (isinstance(a, (list, tuple, deque)) and isinstance(b, (list, tuple, deque))):
        refuse("== compiles for numbers, strings, tuples, lists and arrays.")
    if container_of(a) is not container_of(b) or len(a) != len(b):
        return False
    if is_fixed_tuple(a) and is_fixed_tuple(b) and len(a) <= MAX_WRITTEN_OUT:
        return len(a) == 0 or (_are_alike(a[0], b[0]) and are_equal(a[1:], b[1:]))
    return all(_are_alike(a[at], b[at]) for at in range(len(a)))


def compared(function: Any, a: Any, b: Any) -> Any:
    if not (isinstance(a, (list, tuple)) and container_of(a) is container_of(b)):
        refuse("< and > compile for numbers and arrays, and between two lists or two tuples.")
    for at in range(min(len(a), len(b))):
        if not _are_alike(a[at], b[at]):
            return function(a[at], b[at])
    return function(len(a), len(b))


def concatenated(a: Any, b: Any) -> Any:
    if is_fixed_tuple(a) and is_fixed_tuple(b):
        return joined_tuples(a, b)
    require(container_of(a) is container_of(b), "it adds a list to something else")
    result = copy_of(a)
    add_all(b, result)
    return result


def repeated(items: Any, count: int) -> Any:
    result = new_list(container_of(items))
    for _ in range(count):
        add_all(items, result)
    return result


def _require_hashable(key: Any) -> None:
    require(is_scalar(key) or isinstance(key, tuple), "a list or an array is used as a key")
    if isinstance(key, tuple) and not holds_scalars(key):
        for part in key:
            _require_hashable(part)


def _position(item: Any, items: Any) -> int:
    """The position of the first such item, or -1 if there is none."""
    if isinstance(items, (dict, set)):
        _require_hashable(item)
    at = 0
    for each in as_iterable(items):
        if _are_alike(each, item):
            return at
        at += 1  # noqa: SIM113
    return -1


def contains(item: Any, items: Any) -> bool:
    if is_scalar(items):
        return is_in_string(item, items)
    if isinstance(items, np.ndarray):
        return bool((items == item).any())
    return _position(item, items) >= 0


def item_of(items: Any, index: Any) -> Any:
    if isinstance(items, dict):
        at = _position(index, items)
        require(at >= 0, "a key is not in its dict")
        return values_of(items)[at]
    if not (isinstance(items, (list, tuple)) and isinstance(index, slice)):
        refuse("This kind of index doesn't compile. Use a whole number, or a slice of a list, a tuple or an array.")
    return as_container([items[at] for at in range_of_slice(index, len(items))], container_of(items))


def assign_item(value: Any, items: Any, index: Any) -> None:
    if isinstance(items, dict):
        refuse("A dict can't be changed. Keep what changes in an array or a list.")
    require(isinstance(items, list) and isinstance(index, slice), "it assigns to something that has no such item")
    new = list(value)
    positions = range_of_slice(index, len(items))
    begin_edit(items)
    if len(new) == len(positions):
        for at in range(len(new)):
            put(items, positions[at], new[at])
        return
    require(positions.step == 1, "a slice with a step gets the wrong number of items")
    rest = items[positions.stop :]
    shorten(items, positions.start)
    add_all(new, items)
    add_all(rest, items)


def delete_item(items: Any, index: Any) -> None:
    if isinstance(items, list) and isinstance(index, slice):
        require(range_of_slice(index, len(items)).step == 1, "it deletes a slice with a step")
        items[index] = []
    elif isinstance(items, (list, deque)):
        pop(items, index)
    else:
        refuse("del compiles only for the items of a list.")


# Methods


def append(items: Any, item: Any, /) -> None:
    begin_edit(items)
    add_one(item, items)


def extend(items: Any, source: Any, /) -> None:
    begin_edit(items)
    add_all(list(source) if is_sequence(source) else source, items)


def insert(items: Any, index: int, item: Any, /) -> None:
    at = range_of_slice(slice(0, range(index).stop), len(items)).stop
    append(items, item)
    shift(items, at, at + 1, len(items) - 1 - at)
    put(items, at, item)


def append_left(items: Any, item: Any, /) -> None:
    insert(items, 0, item)


def pop(items: Any, index: int = -1, /) -> Any:
    at = range(len(items))[index]
    item = as_container(items, list)[at]
    begin_edit(items)
    shift(items, at + 1, at, len(items) - 1 - at)
    shorten(items, len(items) - 1)
    return item


def pop_right(items: Any) -> Any:
    return pop(items)


def pop_left(items: Any) -> Any:
    return pop(items, 0)


def index_of(items: Any, item: Any, /) -> int:
    at = _position(item, items)
    require(at >= 0, "an item is not in its list")
    return at


def remove(items: Any, item: Any, /) -> None:
    pop(items, index_of(items, item))


def discard(items: Any, item: Any, /) -> None:
    if item in items:
        remove(items, item)


def count(items: Any, item: Any, /) -> int:
    return len([0 for each in items if _are_alike(each, item)])


def clear(items: Any) -> None:
    begin_edit(items)
    shorten(items, 0)


def reverse_in_place(items: Any) -> None:
    items[:] = items[::-1]


def sort_in_place(items: Any, *, key: Any = None, reverse: bool = False) -> None:
    items[:] = in_order(items, key=key, reverse=reverse)


def get(table: Any, key: Any, default: Any = None, /) -> Any:
    at = _position(key, table)
    return values_of(table)[at] if at >= 0 else default


def keys(table: Any) -> Any:
    return iter(table)


def values(table: Any) -> Any:
    return iter(values_of(table))


def pairs(table: Any) -> Any:
    return zipped(keys_of(table), values_of(table))
