"""The interpreter's records of the calls that it is inlining, and of the paths that it follows through them."""

from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from nbrollout.envs.compiled.translator import values
from nbrollout.envs.compiled.translator.builder import Outcome
from nbrollout.envs.compiled.translator.bytecode import Routine
from nbrollout.envs.compiled.translator.emitter import Block, Word
from nbrollout.envs.compiled.translator.values import Choice, Composite, Iterating, KnownObject, Value, label_of

UNBOUND = KnownObject(object())
"""The value of a variable that hasn't been assigned."""


@dataclass(frozen=True)
class Callee:
    """The label of a function's value.

    For a function that is defined inside another, `parent` is the enclosing one, and `function` is the outermost.
    """

    code: CodeType
    function: FunctionType
    parent: "Callee | None" = None

    @property
    def is_users(self) -> bool:
        return not str(self.function.__module__).startswith(str(__package__))


@dataclass(frozen=True)
class Method:
    """The label of a bound method, whose only item is the object that it is bound to."""

    function: object


class Pause(NamedTuple):
    """The instruction at which a generator goes on."""

    callee: Callee
    at: int


@dataclass
class CodePath:
    """One way through a function, up to the instruction `at`."""

    block: Block
    at: int
    variables: dict[str, Value]
    stack: list[Any]


class LoopVersion(NamedTuple):
    """A loop's code for one kind of state.

    A word of the state that the loop changes has an entry in `variables`. Every other keeps its value in `words`.
    """

    kind: Value
    words: list[Word]
    variables: dict[int, str]
    start: Block


@dataclass
class CallFrame:
    """One call that is being inlined. `path` is the one that is being followed, and `ready` are the next."""

    callee: Callee
    routine: Routine
    path: CodePath
    line: int
    ready: list[CodePath] = field(default_factory=list)
    waiting: dict[int, list[Outcome]] = field(default_factory=dict)
    """The paths that have come to each meeting point."""
    loops: dict[int, list[LoopVersion]] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    """The paths that have returned or yielded, each with its result."""


def state_of(routine: Routine, path: CodePath) -> Composite:
    """All that the rest of the function depends on, as one value: its live variables, and then its stack."""
    variables = [path.variables.get(name, UNBOUND) for name in routine.live[path.at]]
    return Composite("state", (*variables, *path.stack))


def resumed(routine: Routine, block: Block, at: int, state: Composite) -> CodePath:
    """The path that goes on from a state that `state_of` made."""
    names = routine.live[at]
    return CodePath(block, at, dict(zip(names, state.items)), list(state.items[len(names) :]))


def changing_words(kind: Value, is_assigned: bool) -> list[bool]:
    """For each word of a loop's variable or iterator, whether it may differ from one round to the next."""
    if isinstance(kind, Composite) and kind.label == Iterating("items") and not is_assigned:
        # Of such an iterator, only the position changes, which is its second item.
        return [index == 1 for index, item in enumerate(kind.items) for _ in values.blank_words(item)]
    may_change = is_assigned or isinstance(kind, Choice) or isinstance(label_of(kind), Iterating)
    return [may_change for _ in values.blank_words(kind)]
