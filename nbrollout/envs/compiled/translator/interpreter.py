"""Follows every path through a function's instructions, and emits the code for each as it goes."""

import builtins
import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator import indexing, lists, primitives, python_library, sequence_primitives, values
from nbrollout.envs.compiled.translator.builder import Findings, Outcome
from nbrollout.envs.compiled.translator.bytecode import LOOP_END_POPS, routine_of
from nbrollout.envs.compiled.translator.calls import CallTranslator, has_own_version, signature_of
from nbrollout.envs.compiled.translator.emitter import DeadEnd, Place, Refusal, is_known
from nbrollout.envs.compiled.translator.frames import (
    UNBOUND,
    Callee,
    CallFrame,
    CodePath,
    LoopVersion,
    Pause,
    changing_words,
    resumed,
    state_of,
)
from nbrollout.envs.compiled.translator.values import (
    NOTHING,
    UNKNOWN,
    Array,
    Choice,
    Composite,
    Iterating,
    KnownObject,
    List,
    Value,
)
from nbrollout.serialization.reducers.functions import closure_of

_FILLER = KnownObject(object())
"""Stands for the extra value that Python keeps on the stack beside a function that is about to be called."""
_FINISHED = KnownObject(object())
"""The outcome of an iterator that has no more items."""
_MAX_DEPTH = 70
"""Calls are inlined at most this deep, so that the translator itself stays within Python's limit on recursion."""
_MAX_LOOP_VERSIONS = 40
"""A loop that needs more versions than this has a variable whose kind grows in every round, and is refused."""


class _PathEnds(Exception):
    """The path has returned, or is waiting for others."""


class Interpreter(CallTranslator):
    """Runs the instructions of each function that is called, and so inlines it."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self.refusals: dict[Place | None, list[str]] = {}
        self._frames: list[CallFrame] = []

    def note_branch(self, key: Hashable) -> None:
        """Is called at the start of each branch of the user's code, so that a subclass can record that it ran."""

    def place(self) -> Place | None:
        for frame in reversed(self._frames):
            if frame.callee.is_users:
                code = frame.callee.code
                name = frame.callee.function.__name__ if code.co_name.startswith("<") else code.co_name
                return Place(code.co_filename, frame.line, name)
        return None

    def site(self) -> Hashable:
        return tuple([(frame.callee.code, frame.path.at) for frame in self._frames])

    @property
    def is_in_users_code(self) -> bool:
        return bool(self._frames) and self._frames[-1].callee.is_users

    def attempt(self, work: Callable[..., Any], *operands: Any) -> Any:
        """Returns `work(*operands)`, or `UNKNOWN` if that is refused in the user's code.

        The refusal is noted and not raised, so that translation can go on and report all refusals at once.
        """
        if _has_unknown(operands):
            return UNKNOWN
        block = self.block
        length = len(self.block.lines)
        try:
            result = work(*operands)
        except Refusal as refusal:
            if self._frames and not self.is_in_users_code:
                raise
            noted = self.refusals.setdefault(self.place(), [])
            if str(refusal) not in noted:
                noted.append(str(refusal))
            self.block = block
            del block.lines[length:]
            return UNKNOWN
        return NOTHING if result is None else result

    # Inlining

    def _super(self, arguments: Sequence[Value]) -> Value:
        start = arguments[0] if arguments else self._outer_variable(self._frames[-1].callee, "__class__")
        return Composite(super, (start,))

    def _call_code(
        self, callee: Callee, arguments: Sequence[Value], keywords: dict[str, Value], named: object = None
    ) -> Value:
        code = callee.code
        if code.co_flags & (inspect.CO_VARKEYWORDS | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise Refusal(f"{code.co_name} takes **keywords or is async, which doesn't compile. Name its arguments.")
        variables: dict[str, Any] = dict(zip(code.co_varnames, arguments))
        has_plain_parameters = not (code.co_kwonlyargcount or code.co_flags & inspect.CO_VARARGS)
        if keywords or len(arguments) != code.co_argcount or not has_plain_parameters:
            signature = signature_of(callee.function) if callee.parent is None else _signature_of_code(code)
            variables = self._bound(signature, arguments, keywords, named or callee.function)
            for name, parameter in signature.parameters.items():
                if parameter.kind is parameter.VAR_POSITIONAL:
                    variables[name] = Composite(tuple, variables.get(name, ()))
                elif name not in variables:
                    variables[name] = self.constant(parameter.default)
        if callee.is_users:
            for name, value in variables.items():
                if name != ".0":  # Python passes a comprehension its iterator under this name.
                    self.check_keepable(value)
            # An array that waits on the caller's stack is kept too, since the callee may change what it is a view of.
            if self._frames:
                for value in self._frames[-1].path.stack:
                    if isinstance(value, Array):
                        self.check_keepable(value)
        if routine_of(code).is_generator:
            return self._paused(callee, CodePath(self.block, 0, variables, []))
        return self.merge(self._run(callee, CodePath(self.block, 0, variables, [])))

    def _paused(self, callee: Callee, path: CodePath) -> Composite:
        return Composite(Iterating(Pause(callee, path.at)), state_of(routine_of(callee.code), path).items)

    def _run(self, callee: Callee, first: CodePath) -> list[Outcome]:
        """Follows all paths from this one, and returns their outcomes.

        Waiting paths go on in the order of the code, so that all that lead to a point have arrived before it is passed.
        """
        if callee.is_users and any(frame.callee.code is callee.code for frame in self._frames):
            raise Refusal(f"{callee.code.co_name} calls itself, which doesn't compile. Write it as a loop.")
        if len(self._frames) > _MAX_DEPTH or self.is_too_long:
            raise Refusal("This is too long to compile, as each call is written out in full. Use more loops.")
        frame = CallFrame(callee, routine_of(callee.code), first, callee.code.co_firstlineno, ready=[first])
        self._frames.append(frame)
        try:
            while frame.ready or frame.waiting:
                with contextlib.suppress(DeadEnd, _PathEnds):
                    path = frame.ready.pop() if frame.ready else self._meet(frame, min(frame.waiting))
                    self._follow(frame, path)
        finally:
            self._frames.pop()
        return frame.outcomes

    def _follow(self, frame: CallFrame, path: CodePath) -> None:
        """Runs instructions until the path ends or comes to a point where others may join it."""
        frame.path = path
        self.block = path.block
        while True:
            for depth, value in enumerate(path.stack):
                if isinstance(value, Choice):
                    self._split(frame, value, lambda fork, option, depth=depth: fork.stack.__setitem__(depth, option))
            name, argument, frame.line = frame.routine.instructions[path.at]
            getattr(self, f"_do_{name}")(frame, argument)
            path.at += 1
            if path.at in frame.routine.meeting_points:
                self._wait(frame, path.at)
                return

    def _split(self, frame: CallFrame, choice: Choice, settle: Callable[..., None]) -> None:
        """Ends the path, and starts one for each option, which takes the same instruction again."""
        for case in self.cases(choice.which, len(choice.options)):
            fork = CodePath(self.block, frame.path.at, dict(frame.path.variables), list(frame.path.stack))
            settle(fork, choice.options[case])
            frame.ready.append(fork)
        raise _PathEnds

    def _wait(self, frame: CallFrame, at: int, *pushed: Value) -> None:
        """Leaves the path at the instruction `at`, with `pushed` on its stack, for `_meet` to join with others."""
        path = CodePath(self.block, at, frame.path.variables, [*frame.path.stack, *pushed])
        frame.waiting.setdefault(at, []).append((self.block, state_of(frame.routine, path)))

    def _meet(self, frame: CallFrame, at: int) -> CodePath:
        state = self.merge(frame.waiting.pop(at))
        if at in frame.routine.loops:
            state = self._enter_loop(frame, at, state)
        return resumed(frame.routine, self.block, at, state)

    def _enter_loop(self, frame: CallFrame, at: int, state: Composite) -> Composite:
        """Jumps to a version of the loop that fits the state, or else begins a new one.

        A variable may be an int in the first round and a float from then on, for example. That takes two versions.
        """
        versions = frame.loops.setdefault(at, [])
        for version in versions:
            if values.join(version.kind, state) == values.kind_of(version.kind):
                words = self.words(state, version.kind)
                fixed = [place for place in range(len(words)) if place not in version.variables]
                if all(repr(words[place]) == repr(version.words[place]) for place in fixed):
                    for place, variable in version.variables.items():
                        self.write(variable, words[place])
                    self.jump(version.start)
                    raise _PathEnds
        if len(versions) > _MAX_LOOP_VERSIONS:
            self._note_refusal("A variable changes its type in every round of this loop. Use a list.")
            raise _PathEnds
        kind: Any = values.kind_of(state)
        if versions:
            # If the last version's types fit into the same words, one version can serve for both, and fewer are made.
            wider = values.join(versions[-1].kind, kind)
            if len(values.blank_words(wider)) == len(values.blank_words(kind)):
                kind = wider
        words = self.words(state, kind)
        names = frame.routine.live[at]
        changes: list[bool] = []
        for position, item in enumerate(kind.items):
            is_assigned = position < len(names) and names[position] in frame.routine.loops[at]
            changes += changing_words(item, is_assigned)
        variables = {place: self.variable(words[place]) for place, flag in enumerate(changes) if flag}
        versions.append(LoopVersion(kind, words, variables, self.new_block()))
        self.jump(versions[-1].start)
        self.block = versions[-1].start
        # A `for` loop comes to an end by itself, but a `while` loop may not.
        if frame.callee.is_users and frame.routine.instructions[at].name != "next_or_jump":
            self.poll_for_interrupt()
        current = [self.read(variables[place]) if place in variables else word for place, word in enumerate(words)]
        return values.built(kind, iter(current))

    def _note_refusal(self, advice: str) -> None:
        def refuse() -> None:
            raise Refusal(advice)

        self.attempt(refuse)

    # The instructions

    def _do_constant(self, frame: CallFrame, value: object) -> None:
        frame.path.stack.append(self.attempt(lambda: self.constant(value)))

    def _do_filler(self, frame: CallFrame, _: None) -> None:
        frame.path.stack.append(_FILLER)

    def _do_load_unchecked(self, frame: CallFrame, name: str) -> None:
        value = frame.path.variables.get(name, UNBOUND)
        if isinstance(value, Choice):
            self._split(frame, value, lambda fork, option: fork.variables.__setitem__(name, option))
        frame.path.stack.append(value)

    def _do_load(self, frame: CallFrame, name: str) -> None:
        self._do_load_unchecked(frame, name)
        self._bound_only(frame.path.stack[-1])

    def _bound_only(self, value: Value) -> Value:
        if value == UNBOUND:
            self.doubt("it reads a variable that has no value")
        return value

    def _do_load_outer(self, frame: CallFrame, name: str) -> None:
        value = self.attempt(lambda: self.with_option(self._outer_variable(frame.callee, name), self._bound_only))
        frame.path.stack.append(value)

    def _outer_variable(self, callee: Callee, name: str) -> Value:
        while callee.parent is not None:
            callee = callee.parent
            if name in callee.code.co_cellvars:
                for frame in reversed(self._frames):
                    if frame.callee == callee:
                        return frame.path.variables.get(name, UNBOUND)
                raise Refusal(f"This uses {name} after {callee.code.co_name} has returned. Return a list or a number.")
        cells = closure_of(callee.function)
        return self.constant(cells[name]) if name in cells else UNBOUND

    def _do_load_global(self, frame: CallFrame, name: str) -> None:
        for namespace in (frame.callee.function.__globals__, vars(builtins)):
            if name in namespace:
                return self._do_constant(frame, namespace[name])
        self.doubt(f"it reads {name}, which isn't defined")

    def _do_store(self, frame: CallFrame, name: str) -> None:
        value = frame.path.stack.pop()
        if frame.callee.is_users and self.attempt(self.check_keepable, value) is UNKNOWN:
            value = UNKNOWN
        frame.path.variables[name] = value

    def _do_delete(self, frame: CallFrame, name: str) -> None:
        frame.path.variables.pop(name, None)

    def _do_pop(self, frame: CallFrame, count: int) -> None:
        _take(frame, count)

    def _do_copy(self, frame: CallFrame, depth: int) -> None:
        frame.path.stack.append(frame.path.stack[-depth])

    def _do_swap(self, frame: CallFrame, depth: int) -> None:
        stack = frame.path.stack
        stack[-1], stack[-depth] = stack[-depth], stack[-1]

    def _do_tuple(self, frame: CallFrame, count: int) -> None:
        frame.path.stack.append(Composite(tuple, tuple(_take(frame, count))))

    def _do_unpack(self, frame: CallFrame, count: int) -> None:
        def unpack(items: Value) -> Value:
            is_indexable = values.is_tuple(items) or values.python_type(items) in (np.ndarray, list, tuple)
            if not is_indexable:
                items = self.call(KnownObject(list), [items])
            return Composite(tuple, tuple(indexing.unpacked(self, items, count)))

        result = self.attempt(unpack, frame.path.stack.pop())
        frame.path.stack += [UNKNOWN] * count if result is UNKNOWN else reversed(result.items)

    def _do_attribute(self, frame: CallFrame, name: str) -> None:
        frame.path.stack.append(self.attempt(lambda owner: self.attribute(owner, name), frame.path.stack.pop()))

    def _do_assign_attribute(self, frame: CallFrame, name: str) -> None:
        value, owner = _take(frame, 2)
        # Only the owner is an operand here. If the value was refused, it must still be assigned, so that the field
        # counts as unknown from now on, and not as one that is never set.
        frame.path.stack.append(self.attempt(lambda owner: self.assign_own_attribute(owner, name, value), owner))

    def _do_apply(self, frame: CallFrame, operation: tuple[object, int]) -> None:
        function, count = operation
        operands = _take(frame, count)
        result = self.attempt(lambda *operands: self.call(KnownObject(function), operands), *operands)
        if result is UNKNOWN and function in ("add one", "add all") and isinstance(operands[1], List):
            operands[1].contents.admit(UNKNOWN)
        frame.path.stack.append(result)

    def _do_call(self, frame: CallFrame, shape: tuple[int, tuple[str, ...]]) -> None:
        count, names = shape
        function, *arguments = [each for each in _take(frame, count + 2) if each is not _FILLER]

        def call(function: Value) -> Value:
            # One of the user's functions is followed even with unknown arguments, as it may hold more to refuse.
            if _has_unknown(arguments) and has_own_version(function):
                return UNKNOWN
            split = len(arguments) - len(names)
            return self.call(function, arguments[:split], dict(zip(names, arguments[split:])))

        frame.path.stack.append(self.attempt(call, function))

    def _do_call_unpacked(self, frame: CallFrame, count: int) -> None:
        def call(function: Value, arguments: Value, *keywords: Value) -> Value:
            if values.is_tuple(arguments) and not keywords:
                return self.call(function, arguments.items)
            if function == KnownObject(zip) and not keywords:
                return self.call(KnownObject(python_library.zipped_rows), [arguments])
            raise Refusal("* in a call compiles only for one tuple. Write the arguments out.")

        frame.path.stack.append(self.attempt(call, *[each for each in _take(frame, count) if each is not _FILLER]))

    def _do_function(self, frame: CallFrame, extras: int) -> None:
        code = _take(frame, extras + 1)[-1].value
        frame.path.stack.append(Composite(Callee(code, frame.callee.function, frame.callee)))

    def _do_jump(self, frame: CallFrame, target: int) -> None:
        self._wait(frame, target)
        raise _PathEnds

    def _do_jump_if_true(self, frame: CallFrame, target: int) -> None:
        self._fork(frame, (frame.path.at + 1, target))

    def _do_jump_if_false(self, frame: CallFrame, target: int) -> None:
        self._fork(frame, (target, frame.path.at + 1))

    def _fork(self, frame: CallFrame, targets: tuple[int, int]) -> None:
        truth = self.attempt(functools.partial(primitives.to_bool.emit, self), frame.path.stack.pop())
        # Both branches of a refused condition are followed. The load only gives an unknown word, and is never run.
        word = self.load(0) if truth is UNKNOWN else truth.value
        for case in self.cases(word, 2):
            if frame.callee.is_users and not is_known(word):
                self.note_branch((frame.callee.code, frame.path.at, case))
            self._wait(frame, targets[case])
        raise _PathEnds

    def _do_next_or_jump(self, frame: CallFrame, end: int) -> None:
        iterator = frame.path.stack.pop()
        outcomes = self.attempt(self._advanced, iterator)
        if outcomes is UNKNOWN:
            more, finished = self.branch(self.load(0))
            outcomes = [(more, Composite(tuple, (UNKNOWN, UNKNOWN))), (finished, _FINISHED)]
        for block, outcome in outcomes:
            self.block = block
            if outcome is _FINISHED:
                leftovers = [NOTHING, NOTHING] if LOOP_END_POPS else []
                self._wait(frame, end, *leftovers)
                continue
            if frame.callee.is_users:
                self.note_branch((frame.callee.code, frame.path.at))
            self._wait(frame, frame.path.at + 1, *outcome.items)
        raise _PathEnds

    def _advanced(self, iterator: Any) -> list[Outcome]:
        """For each way in which an iterator may go on: `_FINISHED`, or the iterator's new state and the item."""
        iterator = sequence_primitives.iterator.emit(self, iterator)
        if isinstance(iterator.label.over, Pause):
            callee, at = iterator.label.over
            return self._run(callee, resumed(routine_of(callee.code), self.block, at, iterator))
        items, position, limit = iterator.items
        if values.python_type(items) is deque:
            is_unchanged = self.compare("==", lists.field(self, items, lists.EDITS), limit.value)
            self.guard(is_unchanged, "it changes a deque while looping over it")
        count = lists.length(self, items) if isinstance(items, List) else limit.value
        self.block, finished = self.branch(self.compare("<", position.value, count))
        outcomes: list[Outcome] = [(finished, _FINISHED)]
        with contextlib.suppress(DeadEnd):
            item = indexing.item_at(self, items, position.value)
            moved = replace(iterator, items=(items, values.scalar(int, self.add(position.value, 1)), limit))
            outcomes.append((self.block, Composite(tuple, (moved, item))))
        return outcomes

    def _do_yield(self, frame: CallFrame, _: None) -> None:
        item = frame.path.stack.pop()
        paused = self._paused(frame.callee, replace(frame.path, at=frame.path.at + 1))
        frame.outcomes.append((self.block, Composite(tuple, (paused, item))))
        raise _PathEnds

    def _do_return(self, frame: CallFrame, _: None) -> None:
        frame.outcomes.append((self.block, _FINISHED if frame.routine.is_generator else frame.path.stack.pop()))
        raise _PathEnds

    def _do_raise(self, frame: CallFrame, _: None) -> None:
        self.doubt("it raises an error")

    def _do_refuse(self, frame: CallFrame, details: tuple[str, int | None]) -> None:
        advice, growth = details
        self._note_refusal(advice)
        if growth is None:  # Nothing in this function can be followed.
            outcome = Composite(tuple, (UNKNOWN, UNKNOWN)) if frame.routine.is_generator else UNKNOWN
            frame.outcomes.append((self.block, outcome))
            raise _PathEnds
        # The stack gets the size that the instruction would have left, and whatever that might have made is unknown.
        stack = frame.path.stack
        size = len(stack) + growth
        kept = stack[: max(0, min(len(stack), size) - 1)]
        stack[:] = kept + [UNKNOWN] * (size - len(kept))


def _has_unknown(operands: Sequence[Value]) -> bool:
    return any(part is UNKNOWN for each in operands for part in values.parts_of(each))


def _take(frame: CallFrame, count: int) -> list[Any]:
    """Pops `count` values, and returns them in the order in which they were pushed."""
    stack = frame.path.stack
    taken = stack[len(stack) - count :]
    del stack[len(stack) - count :]
    return taken


def _signature_of_code(code: CodeType) -> inspect.Signature:
    cells = tuple([CellType() for _ in code.co_freevars])
    return inspect.signature(FunctionType(code, {}, closure=cells))
