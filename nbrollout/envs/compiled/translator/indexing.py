"""Emits code for the length and the items of any kind of sequence: a tuple, list, array, range or string."""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator import arrays, lists, scalars, values
from nbrollout.envs.compiled.translator.builder import Builder
from nbrollout.envs.compiled.translator.emitter import Refusal, Word, is_known
from nbrollout.envs.compiled.translator.values import (
    Array,
    Composite,
    KnownObject,
    List,
    Scalar,
    Symbol,
    Value,
    describe,
    is_tuple,
    label_of,
    python_type,
    scalar,
)


def possible_strings(code: Builder, value: Scalar) -> list[Symbol]:
    """The strings that it may be, with a doubt if it is anything else."""
    strings = [each for each in value.types if isinstance(each, Symbol) and isinstance(each.value, str)]
    code.guard(scalars.has_type(code, value, strings), "a number or None is used as a sequence")
    return sorted(strings, key=values.tag_of)


def as_sequence(code: Builder, value: Value) -> Any:
    """A string as a tuple of its characters, and anything else as it is."""
    if not isinstance(value, Scalar):
        return value
    options = {
        values.tag_of(each): lists.constant(code, tuple, list(map(scalars.known, each.value)), code.site())
        for each in possible_strings(code, value)
    }
    *_, last = options.values()
    return replace(last, address=code.look_up(value.tag, {tag: each.address for tag, each in options.items()}))


def length_of(code: Builder, value: Any) -> Word:
    value = as_sequence(code, value)
    label = label_of(value)
    if is_tuple(value):
        return len(value.items)
    if isinstance(value, List):
        return lists.length(code, value)
    if isinstance(value, Array) and value.shape:
        return value.shape[0]
    if label is dict:
        return length_of(code, value.items[0])
    if label is np.flatiter:
        return arrays.size(code, value.items[0])
    if label is range:
        return lists.steps_between(code, *[each.value for each in value.items])
    raise Refusal(f"The length or the truth of {describe(value)} doesn't compile.")


def item_at(code: Builder, items: Any, position: Word) -> Value:
    """An item of a list, an array, a range or `.flat`, at a position that is known to be in range."""
    if isinstance(items, List):
        return lists.get(code, items, position)
    if isinstance(items, Array):
        return arrays.row(code, items, position)
    if items.label is range:
        return scalar(int, code.add(items.items[0].value, code.multiply(position, items.items[2].value)))
    array = items.items[0]
    return arrays.read(code, array.dtype, arrays.flat_address(code, array, position))


def plain_item(code: Builder, items: Any, index: Any) -> Value | None:
    """Returns `items[index]`, or None if this kind of index is left to the libraries."""
    items = as_sequence(code, items)
    if isinstance(items, Array):
        if not arrays.is_basic(index):
            return None
        view = arrays.view(code, items, index)
        is_element = not view.shape and KnownObject(...) not in values.parts_of(index)
        return arrays.read(code, view.dtype, view.data) if is_element else view
    if is_tuple(items) and label_of(index) is slice and all(getattr(each, "is_known", False) for each in index.items):
        lists.slice_of(code, index, len(items.items))  # This is called only for its guards, such as for a step of 0.
        return Composite(tuple, items.items[slice(*[each.in_python for each in index.items])])
    is_indexable = is_tuple(items) or python_type(items) in (list, deque, tuple, range, np.flatiter)
    if not (is_indexable and isinstance(index, Scalar)):
        return None
    index_types = values.WHOLE if label_of(items) is np.flatiter else values.WHOLE | {bool}
    whole = scalars.expect(code, index, index_types).value
    position = lists.position(code, whole, length_of(code, items))
    if is_tuple(items):
        return items.items[position] if is_known(position) else lists.get(code, lists.of_tuple(code, items), position)
    return item_at(code, items, position)


def assign_plain_item(code: Builder, items: Any, index: Any, value: Any) -> bool:
    """Does `items[index] = value` and returns True, unless this kind of index is left to the libraries."""
    if isinstance(items, Array) and arrays.is_basic(index) and isinstance(value, Scalar | Array):
        view = arrays.view(code, items, index)
        arrays.assign(code, view, value if view.shape else scalars.expect(code, value))
    elif label_of(items) is np.flatiter and isinstance(index, Scalar):
        array = items.items[0]
        position = lists.position(code, scalars.expect(code, index, values.WHOLE).value, arrays.size(code, array))
        arrays.begin_edit(code, array)
        arrays.write(code, array.dtype, arrays.flat_address(code, array, position), value)
    elif python_type(items) in (list, deque) and isinstance(index, Scalar):
        lists.begin_edit(code, items)
        lists.put(code, items, lists.position(code, scalars.index(code, index), lists.length(code, items)), value)
    else:
        return False
    return True


def unpacked(code: Builder, items: Value, count: int) -> list[Value]:
    code.guard(code.compare("==", length_of(code, items), count), "it unpacks the wrong number of values")
    return list(items.items) if is_tuple(items) else [item_at(code, items, at) for at in range(count)]
