"""The tasks that an `Executor`'s workers run: its initializer, and calls of the user's functions.

Each payload is unpickled with its own copy of the notebook's globals, so a function would never see the globals that
the initializer set in another copy. To find each copy, every payload includes an anchor: an empty function whose
`__globals__` is the notebook's namespace. The initializer's globals are then written into that copy before each call.
"""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from types import FunctionType, ModuleType
from typing import Any

from nbrollout import serialization
from nbrollout.core.task import Cancelled, UserCodeError, WorkerContext
from nbrollout.serialization.introspection import attribute, namespace_of
from nbrollout.serialization.payload import unpack
from nbrollout.serialization.reducers.rng import CopiedGenerators

INITIALIZER = "the initializer"
_EMPTY_CODE = compile("None", "<string>", "eval")
Namespace = dict[str, Any]
running_in: ContextVar[WorkerContext] = ContextVar("running_in")
"""During a call of a task's function, the worker that makes it."""


def tell(news: bytes) -> None:
    """From inside a task's function, sets its future's `news`. It raises `Cancelled` if the task is to stop."""
    stats = running_in.get().stats
    stats.news = news
    if stats.check_in_requested:
        stats.check_in()


def anchor_for(initializer: Any) -> FunctionType:
    """Returns an empty function with the same globals as `initializer`, or else those of `__main__`."""
    while issubclass(type(initializer), functools.partial):
        initializer = initializer.func
    namespace = attribute(initializer, "__globals__")
    return FunctionType(_EMPTY_CODE, namespace if type(namespace) is dict else vars(sys.modules["__main__"]))


@dataclass
class ExecutorState:
    """What an `Executor`'s worker keeps between tasks."""

    overrides: Namespace = field(default_factory=dict)
    """The globals that the initializer assigned or changed. Tasks see these instead of the notebook's values."""
    initializer_globals: Namespace = field(default_factory=dict)
    map_function: tuple[CopiedGenerators, Namespace, Callable[..., object]] | None = None

    @contextmanager
    def applied_to(self, *namespaces: Namespace) -> Iterator[None]:
        """Writes the overrides into the namespaces, and afterwards keeps any new values that they were given."""
        for namespace in (self.initializer_globals, *namespaces):
            namespace.update(self.overrides)
        try:
            yield
        finally:
            self.overrides |= {
                name: namespace[name]
                for namespace in (self.initializer_globals, *namespaces)
                for name, value in self.overrides.items()
                if namespace.get(name, value) is not value
            }


@dataclass(frozen=True)
class _PayloadTask:
    """A task that carries the user's objects, pickled with an anchor in front."""

    payload: serialization.Payload
    earlier_uses: Mapping[int, int] = field(default_factory=dict)
    """For each random generator in the payload, how many calls have had it before."""

    def load(self, context: WorkerContext) -> Any:
        """Unpickles the payload. Returns its random generators, its copy of the notebook's globals, then its objects.

        If those globals are an imported module's, all tasks already share them, and an empty dict takes their place.
        """
        began = perf_counter()
        modules = len(sys.modules)
        with context.stats.slow_section():
            (anchor, *rest), _, loaded = unpack(self.payload, None, refill=True)
        if len(sys.modules) == modules:  # Imports happen only once, and would swamp the time of short tasks.
            context.stats.transfer_seconds += perf_counter() - began
        namespace = anchor.__globals__ if anchor else {}
        is_shared_already = namespace_of(sys.modules.get(namespace.get("__name__", ""))) is namespace
        generators = CopiedGenerators(self.payload.generators, loaded.generators)
        return generators, {} if is_shared_already else namespace, *rest


class Initialize(_PayloadTask):
    """A task that runs the initializer, and records which globals it assigned or changed.

    Its payload holds the anchor, the initializer and its arguments.
    """

    def run(self, context: WorkerContext) -> None:
        try:
            with context.stats.slow_section():
                generators, namespace, initializer, arguments = self.load(context)
                before = {name: (value, _digest(value)) for name, value in namespace.items()}
                initializer(*arguments["initargs"])
                overrides = {
                    name: value
                    for name, value in namespace.items()
                    if name not in before or value is not before[name][0] or _digest(value) != before[name][1]
                }
        except Cancelled:
            raise
        except BaseException as error:
            raise UserCodeError(INITIALIZER) from error
        # The initializer draws the same numbers in every worker. A generator that it has kept is reseeded now, or the
        # tasks of all workers would go on drawing the same.
        generators.start_call(dict.fromkeys(self.payload.generators, _worker_number(context)))
        context.state = ExecutorState(overrides, namespace)


class Invoke(_PayloadTask):
    """A task that makes one call, for `Executor.submit`.

    Its payload holds the anchor, a function and its arguments, packed together so that what they share stays shared.
    """

    def run(self, context: WorkerContext) -> object:
        generators, namespace, function, arguments = self.load(context)
        generators.start_call(self.earlier_uses)
        with _state(context).applied_to(namespace):
            return _timed_call(context, functools.partial(function, *arguments["args"], **arguments["kwargs"]))


class LoadMapFunction(_PayloadTask):
    """A task that loads the function of an `Executor.map`, once in each worker.

    Its payload holds the anchor and the function that the following chunks are for.
    """

    def run(self, context: WorkerContext) -> None:
        state = _state(context)
        state.map_function = None
        state.map_function = self.load(context)


@dataclass(frozen=True)
class Chunk(_PayloadTask):
    """A task that calls the function of an `Executor.map` on several items.

    Its payload holds the anchor and the arguments of several calls.
    """

    function_uses: Mapping[int, int] = field(default_factory=dict)
    """As `earlier_uses`, for the function's generators and the first item."""

    def run(self, context: WorkerContext) -> Sequence[object]:
        state = _state(context)
        assert state.map_function is not None
        function_generators, function_globals, function = state.map_function
        generators, namespace, arguments = self.load(context)
        generators.start_call(self.earlier_uses)
        results = []
        for offset, item in enumerate(arguments["items"]):
            function_generators.start_call(self.function_uses, offset)
            with state.applied_to(function_globals, namespace):
                results.append(_timed_call(context, functools.partial(function, *item)))
        return results


def _worker_number(context: WorkerContext) -> int:
    """Returns the number of this worker's random stream.

    It is 0 for the first worker, which so keeps the generator's own state. For any other it is far above the numbers
    that count a task's calls, so that no task draws the same stream.
    """
    return (context.restarts << 64) + (context.index << 40)


def _state(context: WorkerContext) -> ExecutorState:
    context.state = context.state or ExecutorState()
    return context.state


def _timed_call(context: WorkerContext, call: Callable[[], object]) -> object:
    stats = context.stats
    if stats.check_in_requested:
        stats.check_in()
    stats.heartbeat += 1
    began = perf_counter()
    before = running_in.set(context)
    try:
        return call()
    finally:
        running_in.reset(before)
        stats.news = b""
        stats.work_seconds += perf_counter() - began
        stats.completed += 1
        stats.done += 1


def _digest(value: object) -> bytes | None:
    """Returns a hash that reveals a change made in place.

    Functions, classes and modules get None. Their hash would cover the globals that they read, so a change to one of
    those would look like a change to the code.
    """
    if issubclass(type(value), FunctionType | ModuleType | type):
        return None
    digest = hashlib.sha256()
    try:
        for frame in serialization.encode(value, "a global"):
            digest.update(frame)
    except Exception:
        # The value was pickled to get here, so something unpicklable was put in it since. None shows that change.
        return None
    return digest.digest()
