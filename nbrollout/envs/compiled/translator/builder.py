"""Emits code for whole values: it joins paths that bring different ones, and keeps values in memory."""

import contextlib
import functools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator import values
from nbrollout.envs.compiled.translator.emitter import Block, DeadEnd, Emitter, Refusal, Word, is_known, is_real
from nbrollout.envs.compiled.translator.values import Array, Choice, Composite, Contents, List, Scalar, Value

Outcome = tuple[Block, Any]
"""A block that isn't ended yet, and the value with which its path goes on."""


class Findings:
    """What one pass of translation learns for the next. The last pass is the one that learns nothing."""

    def __init__(self) -> None:
        self.contents: dict[Hashable, Contents] = {}
        self.edited_fields: set[str] = set()
        """The fields whose arrays may be changed in place."""

    def contents_at(self, key: Hashable) -> Contents:
        return self.contents.setdefault(key, Contents()).root

    def summary(self) -> object:
        """A value that differs after a pass if that pass has learned anything."""
        roots = [each.root for each in self.contents.values()]
        kinds = [None if root.item is None else values.kind_of(root.item) for root in roots]
        uses = [(root.is_edited, root.is_filled_one_by_one) for root in roots]
        return roots, kinds, uses, set(self.edited_fields)


def packed(words: Sequence[Word]) -> bytes:
    return struct.pack("=" + "".join(["d" if is_real(word) else "q" for word in words]), *words)


class Builder(Emitter):
    """An emitter that knows values, and has memory for the arrays and lists that a function makes."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self.findings = findings
        self.generator: Word = 0
        """The address of the `bitgen_t` of the env's generator."""
        self.draws = False
        """Whether the function that is being written uses that generator."""
        self._free = ""
        self._memory_end: Word = 0

    def site(self) -> Hashable:
        """A key for the instruction being translated. All the lists that it makes have one kind of item."""
        raise NotImplementedError

    @property
    def is_in_users_code(self) -> bool:
        raise NotImplementedError

    def use_memory(self, start: Word, end: Word) -> None:
        """Gives the function the memory for its arrays and lists, none of which outlast it."""
        self._free = self.variable(start)
        self._memory_end = end

    def allocate(self, size: Word) -> Word:
        """The address of `size` new bytes, which directly follow those of the previous call."""
        address = self.read(self._free)
        self.guard(self.is_below(size, self.subtract(self._memory_end, address)), "its arrays need a lot of memory")
        self.write(self._free, self.add(address, self.padded(size)))
        return address

    def padded(self, size: Word) -> Word:
        return self.integer("and", self.add(size, 7), -8)

    def keep_bytes(self, data: bytes) -> int:
        """The address of a copy of the data, which lives as long as the machine code."""
        memory = np.zeros(len(data) // 8 + 1, np.int64)
        memory.view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
        self.kept.append(memory)
        return memory.ctypes.data

    def check_keepable(self, value: Value) -> None:
        """Refuses or doubts a value that is right only if it is used at once. Call it before storing any value."""
        for part in values.parts_of(value):
            if isinstance(part, Composite) and isinstance(part.label, values.Iterating):
                raise Refusal(
                    "An iterator or a generator can't be kept. Loop over it directly, or put it in list(...)."
                )
            if isinstance(part, Array):
                is_real_array = self.compare("==", self.integer("and", part.flags, values.STAND_IN), 0)
                self.guard(is_real_array, "it keeps the ravel or reshape of a turned or sliced array. Use flatten")

    def exact_real(self, word: Word) -> Word:
        """The whole number as a double, with a doubt if a double can't hold it exactly."""
        self.guard(self.is_below(self.add(word, 2**53), 2**54), "a whole number is too large for a float to hold")
        return self.to_real(word)

    def words(self, value: Any, kind: Any) -> list[Word]:
        """The value's words as a value of this kind, which must be able to hold it."""
        match kind:
            case Choice():
                ours = {values.family(each): each for each in values.options_of(value)}
                families = [values.family(each) for each in kind.options]
                positions = [families.index(key) for key in ours]
                words = [self.look_up(getattr(value, "which", 0), dict(enumerate(positions)))]
                for option in kind.options:
                    key = values.family(option)
                    words += self.words(ours[key], option) if key in ours else values.blank_words(option)
                return words
            case Scalar():
                word = self.exact_real(value.value) if kind.is_real and not value.is_real else value.value
                return [word, value.tag]
            case Composite():
                return [word for pair in zip(value.items, kind.items) for word in self.words(*pair)]
            case Array():
                return [value.data, value.owner, value.flags, *value.shape, *value.strides]
            case List():
                return [value.address]
        return []

    def look_up(self, key: Word, table: dict[int, Word]) -> Word:
        """`table[key]`, which must exist."""
        *others, (_, result) = table.items()
        for each, word in others:
            if word != result:
                result = self.select(self.compare("==", key, each), word, result)
        return result

    def load_value(self, address: Word, kind: Value) -> Any:
        blanks = values.blank_words(kind)
        words = [self.load(self.add(address, 8 * at), type(blank)) for at, blank in enumerate(blanks)]
        return values.built(kind, iter(words))

    def store_value(self, address: Word, value: Value, kind: Value) -> None:
        for at, word in enumerate(self.words(value, kind)):
            self.store(self.add(address, 8 * at), word)

    def merge(self, outcomes: Sequence[Outcome]) -> Any:
        """Joins paths in a new block, and returns a value that at run time is that of whichever path was taken."""
        if len(outcomes) == 1:
            self.block, value = outcomes[0]
            return value
        kind = values.join_all([value for _, value in outcomes]) if outcomes else values.UNKNOWN
        arrivals = []
        for block, value in outcomes:
            self.block = block
            with contextlib.suppress(DeadEnd):
                words = self.words(value, kind)
                arrivals.append((self.block, words))
        if not arrivals:
            raise DeadEnd
        target = self.new_block()
        columns = list(zip(*[words for _, words in arrivals]))
        variables = {
            at: self.variable(0.0 if is_real(column[0]) else 0, at_entry=True)
            for at, column in enumerate(columns)
            if len(set(map(repr, column))) > 1
        }
        for block, words in arrivals:
            self.block = block
            for at, variable in variables.items():
                self.write(variable, words[at])
            self.jump(target)
        self.block = target
        joined = [self.read(variables[at]) if at in variables else column[0] for at, column in enumerate(columns)]
        return values.built(kind, iter(joined))

    def cases(self, which: Word, count: int) -> Iterator[int]:
        """Yields each number below `count` that `which` may be, with `block` the one that runs in that case."""
        if is_known(which):
            yield which
            return
        for case in range(count - 1):
            self.block, otherwise = self.branch(self.compare("==", which, case))
            yield case
            self.block = otherwise
        yield count - 1

    def switch(self, which: Word, makers: Sequence[Callable[[], Any]]) -> Any:
        """Emits the code of each maker, and returns the result of the one that `which` picks at run time."""
        outcomes = []
        for case in self.cases(which, len(makers)):
            with contextlib.suppress(DeadEnd):
                value = makers[case]()
                outcomes.append((self.block, value))
        return self.merge(outcomes)

    def with_option(self, value: Value, use: Callable[[Any], Any]) -> Any:
        """Returns `use(value)`. For a `Choice`, it emits the code of `use` once for each option."""
        if not isinstance(value, Choice):
            return use(value)
        return self.switch(value.which, [functools.partial(use, option) for option in value.options])
