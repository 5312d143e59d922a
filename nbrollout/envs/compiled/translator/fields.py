"""Emits an env's two functions, `move` for a step and `restart` for a reset, in which `self` is a record.

A number is read and written in the record. A tuple, a list or an array that may be assigned is unpacked as the function
begins and packed as it ends, so that in between, names refer to it as they do in Python.
"""

import contextlib
import functools
import inspect
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nbrollout.envs.compiled import storage
from nbrollout.envs.compiled.interface import (
    BRANCH_WORDS,
    BRANCHES,
    MEMORY_END,
    MEMORY_START,
    NEW_BRANCH,
    NUMBER,
    REWARD,
    TERMINATED,
)
from nbrollout.envs.compiled.layout import Layout, function_of
from nbrollout.envs.compiled.translator import arrays, lists, primitives, scalars, values
from nbrollout.envs.compiled.translator.builder import Findings
from nbrollout.envs.compiled.translator.calls import RNG
from nbrollout.envs.compiled.translator.emitter import Refusal, Word
from nbrollout.envs.compiled.translator.frames import Method
from nbrollout.envs.compiled.translator.interpreter import Interpreter
from nbrollout.envs.compiled.translator.values import (
    EDITED,
    MISSING,
    NOTHING,
    ONLY_READ,
    UNKNOWN,
    UNSHARED,
    Array,
    Choice,
    Composite,
    KnownObject,
    List,
    Scalar,
    Value,
)

_SELF = KnownObject(object())
_SHARES = "two fields, or a field and a global, come to share what is changed in place. Assign a .copy()"
_BRANCHES_PER_WORD = 63
"""The top bit is left unused, so that every mask is a positive 64-bit number."""


class EnvFindings(Findings):
    """The findings of a pass over an env's methods, which include what each of its fields may hold."""

    def __init__(self) -> None:
        super().__init__()
        self.kinds: dict[str, Value] = {}
        self.assigned: set[tuple[str, str]] = set()
        """The fields that each function assigns."""

    def admit(self, name: str, value: Value) -> None:
        self.kinds[name] = storage.owned_by(values.join(self.kinds.get(name, value), value), name)

    def summary(self) -> object:
        return super().summary(), {name: values.kind_of(kind) for name, kind in self.kinds.items()}, set(self.assigned)

    def has_edited_lists(self, name: str) -> bool:
        return any(each.contents.root.is_edited for each in _lists_in(self.kinds.get(name)))


def _lists_in(kind: Value | None) -> Iterator[List]:
    if kind is None:
        return
    for part in values.parts_of(kind):
        if isinstance(part, List):
            yield part
            yield from _lists_in(part.item)


def _is_flat(kind: Value | None) -> bool:
    """Whether a list of such items has the same bytes in a record's region as in memory, and so needs no unpacking."""
    return kind is None or all(isinstance(part, Scalar | Composite) for part in values.parts_of(kind))


class EnvTranslator(Interpreter):
    """One pass over an env's methods. `checked` has the bits of the branches that Python has agreed with."""

    findings: EnvFindings

    def __init__(self, layout: Layout, findings: EnvFindings, checked: np.ndarray) -> None:
        super().__init__(findings)
        self.layout = layout
        self._checked = checked
        self._fields = {field.name: field for field in layout.fields}
        self._offsets, _ = storage.offsets_of(layout)
        self._branches: dict[Hashable, int] = {}
        self.draws_in_steps = False

    def translate(self) -> None:
        with self._env_function("move", 3) as (action, observation, mask):
            result = self._call_method("advance", self._action(action), RNG)
            self.attempt(lambda result: self.with_option(result, self._keep_result), result)
            steps = self._word(storage.STEPS)
            self.store(steps, self.add(self.load(steps), 1))
            self._observe(observation, mask)
            if name := self.layout.cls._number_in_info:
                self.store(self.add(self._context, 8 * NUMBER), scalars.real(self, self.attribute(_SELF, name)))
        self.draws_in_steps = self.draws
        with self._env_function("restart", 2) as (observation, mask):
            self.store(self._word(storage.STEPS), 0)
            self._call_method("start", RNG)
            self._observe(observation, mask)

    @contextlib.contextmanager
    def _env_function(self, name: str, parameters: int) -> Iterator[list[Word]]:
        """A function that takes the context, the record and so many addresses."""
        with self.function(name, 2 + parameters) as (context, record, *others):
            self._context = context
            self._record = record
            self._function = name
            self._taken: dict[int, str] = {}
            self.use_memory(*[self.load(self.add(self._context, 8 * at)) for at in (MEMORY_START, MEMORY_END)])
            self.generator = self.load(self._word(storage.GENERATOR))
            self.note_branch("start")
            self._unpack_fields()
            yield others
            self.attempt(self._pack_fields)
            self._leave_checked()

    def _word(self, position: int) -> Word:
        return self.add(self._record, 8 * position)

    def _call_method(self, name: str, *arguments: Value) -> Value:
        return self.attempt(lambda: self.call(self.attribute(_SELF, name), arguments))

    def _action(self, address: Word) -> Value:
        dtype, shape = self.layout.action
        if shape is not None:
            return arrays.copied(self, arrays.at_address(self, address, np.dtype(dtype), shape))
        action = self.load(address)
        choices = self.layout.choices
        self.guard(self.is_below(self.subtract(action, choices.start), len(choices)), "an action is not in its space")
        return values.scalar(int, action)

    def _keep_result(self, result: Value) -> Value:
        if not (values.is_tuple(result) and len(result.items) == 2):
            self.doubt("advance doesn't return two things")
        if not any(isinstance(each, Scalar) or each is UNKNOWN for each in values.options_of(result.items[0])):
            raise Refusal(f"advance returns {values.describe(result.items[0])} as the reward. Return a single number.")
        reward = self.with_option(result.items[0], functools.partial(primitives.to_float.emit, self))
        has_ended = self.with_option(result.items[1], functools.partial(primitives.to_bool.emit, self))
        self.store(self.add(self._context, 8 * REWARD), reward.value)
        self.store(self.add(self._context, 8 * TERMINATED), has_ended.value)
        return NOTHING

    def _observe(self, observation: Word, mask: Word) -> None:
        dtype, shape = self.layout.observation
        self.attempt(lambda: self._fill("observe", observation, arrays.supported(dtype), shape))
        if self.layout.mask_width:
            self.attempt(lambda: self._fill("legal", mask, np.dtype(np.int8), (self.layout.mask_width,)))

    def _fill(self, method: str, address: Word, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        out = arrays.at_address(self, address, dtype, shape, arrays.lasting_mark(self, EDITED))
        self.clear_bytes(address, arrays.size(self, out) * dtype.itemsize)

        def check(returned: Value) -> Value:
            if returned not in (NOTHING, out, UNKNOWN):
                self.doubt(f"{method} returns something")
            return NOTHING

        self.with_option(self._call_method(method, out), check)

    # Branches

    def note_branch(self, key: Hashable) -> None:
        if not self.layout.cls._needs_checks:
            return
        number = self._branches.setdefault((self._function, key), len(self._branches))
        word, bit = divmod(number, _BRANCHES_PER_WORD)
        word %= BRANCH_WORDS
        if word not in self._taken:
            self._taken[word] = self.variable(0, at_entry=True)
        self.write(self._taken[word], self.integer("or", self.read(self._taken[word]), 1 << bit))

    def _leave_checked(self) -> None:
        """Ends the function. It returns `NEW_BRANCH` if it took a branch that isn't checked yet, and otherwise 0."""
        taken = {word: self.read(variable) for word, variable in self._taken.items()}
        news: Word = 0
        for word, bits in taken.items():
            unchecked = self.integer("xor", self.load(self._checked.ctypes.data + 8 * word), -1)
            news = self.integer("or", news, self.integer("and", bits, unchecked))
        with self.when(self.compare("!=", news, 0)):
            for word, bits in taken.items():
                self.store(self.add(self._context, 8 * (BRANCHES + word)), bits)
            self.leave(NEW_BRANCH)
        self.leave(0)

    # Attributes

    def own_attribute(self, owner: Any, name: str) -> Value | None:
        constants = dict(self.layout.constants)
        classes = self.layout.cls.__mro__
        if values.label_of(owner) is super:
            classes = classes[classes.index(owner.items[0].value) + 1 :]
        elif owner is not _SELF:
            return None
        elif name == "np_random":
            return RNG
        elif name == "_steps":
            return values.scalar(int, self.load(self._word(storage.STEPS)))
        elif name in self._fields:
            return self._read_field(name)
        elif name in constants:
            if isinstance(constants[name].value, np.random.Generator):
                raise Refusal(f"self.{name} is a generator of its own. Use the rng that start and advance are given.")
            return self.constant(constants[name].value)
        member = next((vars(each)[name] for each in classes if name in vars(each)), None)
        if member is None:
            raise Refusal(f"The env has no attribute {name}. Give it one in the class, as in `{name}: float = 0.0`.")
        if isinstance(member, property):
            return self.call(KnownObject(member.fget), [_SELF])
        if isinstance(member, staticmethod):
            return KnownObject(member.__func__)
        if not inspect.isfunction(function_of(member)):
            raise Refusal(f"self.{name} doesn't compile. Make it a plain method, or a field.")
        first_argument = KnownObject(self.layout.cls) if isinstance(member, classmethod) else _SELF
        return Composite(Method(function_of(member)), (first_argument,))

    def _place(self, name: str) -> Word:
        return self.add(self._record, self._offsets[name])

    def _read_field(self, name: str) -> Value:
        _, dtype, shape = self._fields[name]
        if dtype is not None:
            mark = self._marks.setdefault(name, arrays.lasting_mark(self, self._mark_of(name)))
            array = arrays.at_address(self, self._place(name), arrays.supported(dtype.str), shape, mark)
            return replace(array, fields=frozenset({name}))
        kind = self.findings.kinds.get(name)
        if kind is None:
            self.doubt(f"it reads self.{name} before that is assigned")
        return self.with_option(self.load_value(self._unpacked.get(name, self._place(name)), kind), self._present)

    def _present(self, value: Value) -> Value:
        """The field's value, with a doubt if the attribute doesn't exist yet."""
        if isinstance(value, Scalar) and MISSING in value.types:
            types = value.types - {MISSING}
            self.guard(scalars.has_type(self, value, types), "it reads an attribute before that is assigned")
            return scalars.narrowed(self, value, types)
        return value

    def assign_own_attribute(self, owner: Value, name: str, value: Value) -> None:
        if owner is not _SELF:
            return super().assign_own_attribute(owner, name, value)
        member = inspect.getattr_static(self.layout.cls, name, None)
        if isinstance(member, property) and member.fset and name != "np_random":
            self.call(KnownObject(member.fset), [_SELF, value])
            return
        if name not in self._fields or name == "max_episode_steps" or self._fields[name].dtype is not None:
            raise Refusal(f"self.{name} can't be assigned in compiled code. Use a field of another name.")
        try:
            self._check_storable(value, name)
            self.check_keepable(value)
        except Refusal:
            self.findings.admit(name, UNKNOWN)
            raise
        self.findings.admit(name, value)
        self.findings.assigned.add((self._function, name))
        # If the field's kind has just changed, this code is wrong, and the next pass replaces it.
        self.store_value(self._unpacked.get(name, self._place(name)), value, self.findings.kinds[name])

    def _check_storable(self, value: Value, name: str) -> None:
        for holder in (value, *[each.item for each in _lists_in(value) if each.item is not None]):
            for part in values.parts_of(holder):
                is_plain = isinstance(part, Scalar | List | Choice) or values.is_tuple(part) or part is UNKNOWN
                if not (is_plain or (isinstance(part, Array) and part.shape)):
                    raise Refusal(
                        f"self.{name} is given {values.describe(part)}. A field can hold numbers, strings, None and "
                        "arrays, and tuples, lists, deques and sets of those."
                    )

    # Regions

    def _mark_of(self, name: str) -> int:
        return EDITED if name in self.findings.edited_fields else ONLY_READ

    def _is_packed(self, name: str) -> bool:
        """Whether the function may change the field, and so must write it back to its region as it ends."""
        return (self._function, name) in self.findings.assigned or self.findings.has_edited_lists(name)

    def _unpack_fields(self) -> None:
        self._marks: dict[str, int] = {}
        self._unpacked: dict[str, Word] = {}
        for name, kind in list(self.findings.kinds.items()):
            if not isinstance(kind, Scalar):
                cursor = self.variable(self.add(self._record, self.load(self._place(name))))
                self._unpacked[name] = self.on_stack(*self.words(self._unpack(kind, cursor, name), kind))

    def _next(self, cursor: str, size: Word = 8) -> Word:
        """Returns the address at the cursor, and moves the cursor on by `size`."""
        address = self.read(cursor)
        self.write(cursor, self.add(address, size))
        return address

    def _unpack(self, kind: Any, cursor: str, name: str) -> Value:
        """Reads a value from a region.

        An array that won't be packed again is marked as the field's own here, since nothing later would mark it, and
        another field could then come to share it unnoticed.
        """
        match kind:
            case Scalar():
                return self.load_value(self._next(cursor, 16), kind)
            case Composite():
                return Composite(kind.label, tuple([self._unpack(item, cursor, name) for item in kind.items]))
            case Choice():
                makers = [functools.partial(self._unpack, option, cursor, name) for option in kind.options]
                return self.switch(self.load(self._next(cursor)), makers)
            case Array():
                flags, *shape = [self.load(self._next(cursor)) for _ in range(1 + len(kind.shape))]
                owner = self._next(cursor)
                self.store(owner, UNSHARED if self._is_packed(name) else self._mark_of(name))
                array = arrays.at_address(self, self.read(cursor), kind.dtype, shape, owner)
                self._next(cursor, self.padded(self.multiply(arrays.size(self, array), kind.dtype.itemsize)))
                return replace(array, flags=flags, fields=kind.fields)
            case List():
                count = self.load(self._next(cursor))
                size = self.multiply(count, lists.item_size(kind))
                data = self._next(cursor, size) if _is_flat(kind.item) else self.allocate(size)
                items = replace(kind, address=lists.header(self, count, data))
                if not _is_flat(kind.item):
                    with self.loop(count) as position:
                        lists.put(self, items, position, self._unpack(kind.item, cursor, name))
                return items
        return kind

    def _pack_fields(self) -> None:
        """Writes the changed fields back to their regions.

        One field may still refer to another's region, so all are packed elsewhere before any region is overwritten.
        """
        spans = {}
        for name, address in self._unpacked.items():
            if self._is_packed(name):
                start = self.allocate(0)
                kind = self.findings.kinds[name]
                self._pack(self.load_value(address, kind), name)
                spans[name] = start, self.subtract(self.allocate(0), start)
        for name, (start, size) in spans.items():
            has_room = self.compare("<=", size, self.load(self.add(self._place(name), 8)))
            self.guard(has_room, f"self.{name} has grown. Keep it short, or make it an array of its full size")
            self.copy_bytes(self.add(self._record, self.load(self._place(name))), start, size)

    def _append(self, *words: Word) -> None:
        for word in words:
            self.store(self.allocate(8), word)

    def _claim(self, address: Word, mark: int) -> None:
        """Marks an array or a list as a field's own, with a doubt if it would be both shared and edited."""
        earlier = self.load(address)
        is_free = self.compare("==", earlier, UNSHARED) if mark == EDITED else self.compare("!=", earlier, EDITED)
        self.guard(is_free, _SHARES)
        self.store(address, mark)

    def _pack(self, value: Value, name: str) -> Value:
        match value:
            case Scalar():
                self._append(value.value, value.tag)
            case Composite():
                for item in value.items:
                    self._pack(item, name)
            case Choice():
                self._append(value.which)
                self.with_option(value, functools.partial(self._pack, name=name))
            case Array():
                self._claim(value.owner, self._mark_of(name))
                if self._mark_of(name) == EDITED:
                    self.guard(self.negate(arrays.has_flag(self, value, values.READ_ONLY)), _SHARES)
                self._append(self.select(arrays.is_contiguous(self, value), 0, values.UNKNOWN_ORDER), *value.shape, 0)
                data = self.allocate(self.multiply(arrays.size(self, value), value.dtype.itemsize))
                arrays.copy_into(self, arrays.at_address(self, data, value.dtype, value.shape), value)
            case List():
                if value.container is not tuple:
                    mark = EDITED if value.contents.root.is_edited else ONLY_READ
                    self._claim(self.add(value.address, lists.MARK), mark)
                count = lists.length(self, value)
                self._append(count)
                if _is_flat(value.item):
                    size = self.multiply(count, lists.item_size(value))
                    self.copy_bytes(self.allocate(size), lists.field(self, value, lists.DATA), size)
                else:
                    with self.loop(count) as position:
                        self._pack(lists.get(self, value, position), name)
        return NOTHING
