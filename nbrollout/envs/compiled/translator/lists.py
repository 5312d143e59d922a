"""Emits code for lists. Deques, sets, and tuples of unknown length are stored in the same way."""

from collections.abc import Hashable, Sequence
from typing import Any

from nbrollout.envs.compiled.translator import scalars, values
from nbrollout.envs.compiled.translator.builder import Builder, packed
from nbrollout.envs.compiled.translator.emitter import Refusal, Word, is_known
from nbrollout.envs.compiled.translator.values import NONE, ONLY_READ, UNSHARED, Composite, List, Value

LENGTH, CAPACITY, DATA, MARK, IS_CONSTANT, EDITS = range(0, 48, 8)
"""The offsets of the words at a list's address."""
CONSTANT_ADVICE = (
    "This changes a global or an attribute of the class, which all envs share. Give each env its own, in an annotated "
    "field or with .copy()."
)


def item_size(items: List) -> int:
    return 8 * len(values.blank_words(items.item))


def _header_words(count: Word, data: Word, mark: int, *, is_constant: bool) -> dict[int, Word]:
    return {LENGTH: count, CAPACITY: count, DATA: data, MARK: mark, IS_CONSTANT: int(is_constant), EDITS: 0}


def header(code: Builder, count: Word, data: Word, mark: int = UNSHARED) -> Word:
    """Makes the words that describe a list of `count` items at `data`, and returns their address."""
    address = code.allocate(EDITS + 8)
    for offset, word in _header_words(count, data, mark, is_constant=False).items():
        code.store(code.add(address, offset), word)
    return address


def new(code: Builder, container: type, items: Sequence[Value] = ()) -> List:
    contents = code.findings.contents_at(code.site())
    for item in items:
        contents.admit(item)
    size = item_size(List(container, contents))
    result = List(container, contents, header(code, len(items), code.allocate(len(items) * size)))
    for position, item in enumerate(items):
        put(code, result, position, item)
    return result


def constant(code: Builder, container: type, items: Sequence[Value], key: Hashable) -> List:
    """A list that is part of the machine code, if all of its items are known."""
    if not all(is_known(word) for item in items for word in code.words(item, item)):
        return new(code, container, items)
    contents = code.findings.contents_at(key)
    for item in dict.fromkeys(map(values.kind_of, items)):
        contents.admit(item)
    data = code.keep_bytes(packed([word for item in items for word in code.words(item, contents.root.item)]))
    words = _header_words(len(items), data, ONLY_READ, is_constant=True)
    return List(container, contents, code.keep_bytes(packed(list(words.values()))))


def of_tuple(code: Builder, items: Composite) -> List:
    """A tuple in the form that can be indexed with any number."""
    return constant(code, tuple, items.items, code.site())


def field(code: Builder, items: List, offset: int) -> Word:
    return code.load(code.add(items.address, offset))


def length(code: Builder, items: List) -> Word:
    return field(code, items, LENGTH)


def _address(code: Builder, items: List, position: Word) -> Word:
    return code.add(field(code, items, DATA), code.multiply(position, item_size(items)))


def get(code: Builder, items: List, position: Word) -> Value:
    if items.item is None:
        code.doubt("it takes an item from an empty list")
    return code.load_value(_address(code, items, position), items.item)


def put(code: Builder, items: List, position: Word, item: Value) -> None:
    code.check_keepable(item)
    items.contents.admit(item)
    assert items.item is not None
    code.store_value(_address(code, items, position), item, items.item)


def push(code: Builder, items: List, item: Value) -> None:
    items.contents.admit(item)
    count = length(code, items)
    with code.when(code.compare("==", count, field(code, items, CAPACITY))):
        capacity = code.add(code.multiply(count, 2), 8)
        data = code.allocate(code.multiply(capacity, item_size(items)))
        code.copy_bytes(data, field(code, items, DATA), code.multiply(count, item_size(items)))
        code.store(code.add(items.address, DATA), data)
        code.store(code.add(items.address, CAPACITY), capacity)
    code.store(code.add(items.address, LENGTH), code.add(count, 1))
    put(code, items, count, item)


def shift(code: Builder, items: List, source: Word, target: Word, count: Word) -> None:
    size = code.multiply(count, item_size(items))
    code.copy_bytes(_address(code, items, target), _address(code, items, source), size)


def begin_edit(code: Builder, items: List) -> None:
    """Call this before any change that the user's code makes to a list that already exists."""
    if is_known(items.address):
        raise Refusal(CONSTANT_ADVICE)
    items.contents.root.is_edited = True
    code.guard(code.negate(field(code, items, IS_CONSTANT)), "it changes a list that all envs share")
    code.store(code.add(items.address, EDITS), code.add(field(code, items, EDITS), 1))


def position(code: Builder, index: Word, count: Word) -> Word:
    """Turns an index that may be negative into one from 0 up to `count`, with a doubt if it is out of range."""
    if code.is_trusted:
        return index
    wrapped = code.select(code.compare("<", index, 0), code.add(index, count), index)
    code.guard(code.is_below(wrapped, count), "an index is out of range")
    return wrapped


def slice_of(code: Builder, part: Composite, count: Word) -> tuple[Word, Word, Word]:
    """The first position, the step and the number of items that a slice takes from so many."""
    start, stop, step = part.items
    stride = _or_default(code, step, 1)
    # A huge step is left to Python too, since multiplying by it could overflow.
    is_modest_step = code.both(code.compare("!=", stride, 0), code.is_below(code.add(stride, 2**31), 2**32))
    code.guard(is_modest_step, "a step is 0")
    is_backward = code.compare("<", stride, 0)
    # `is_backward` is the word 0 or 1. A backward slice runs from `count - 1` down to -1, and any other from 0 up.
    lowest = code.subtract(0, is_backward)
    highest = code.subtract(count, is_backward)

    def clamped(bound: Any, default: Word) -> Word:
        if bound == values.NOTHING:
            return default
        word = _or_default(code, bound, 0)
        word = code.select(code.compare("<", word, 0), code.add(word, count), word)
        return code.select(
            scalars.has_type(code, bound, [NONE]), default, code.smaller(code.larger(word, lowest), highest)
        )

    first = clamped(start, code.select(is_backward, highest, lowest))
    end = clamped(stop, code.select(is_backward, lowest, highest))
    return first, stride, steps_between(code, first, end, stride)


def steps_between(code: Builder, start: Word, stop: Word, step: Word) -> Word:
    """`len(range(start, stop, step))`."""
    if all(map(is_known, (start, stop, step))):
        return len(range(start, stop, step))
    is_backward = code.compare("<", step, 0)
    span = code.checked("mul", code.checked("sub", stop, start), code.select(is_backward, -1, 1))
    size = code.select(is_backward, code.checked("sub", 0, step), step)
    count = code.add(code.integer("sdiv", code.subtract(span, 1), size), 1)
    return code.select(code.compare(">", span, 0), count, 0)


def _or_default(code: Builder, bound: Value, default: int) -> Word:
    number = scalars.expect(code, bound, {*values.WHOLE, bool, NONE})
    return code.select(scalars.has_type(code, number, [NONE]), default, number.value)
