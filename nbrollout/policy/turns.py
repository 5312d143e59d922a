"""Lets other threads use a policy and its pool while a background job trains them, and see only whole updates.

    the job     ──collect──▐███ update ███▌─callback─▐▌──collect──▐███ update ███▌─callback─
    a cell          ▐█▌       waits ······▐█ get_flat █▌  ▐█▌

The job has the policy to itself, except where it is known to be whole: while the workers play it, in a callback, and
during a pause. A call of the pool takes the policy first and the workers second, and gives the policy back once it has
read it. Nobody takes them in the other order, so there is no deadlock.
"""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Concatenate, ParamSpec, TypeVar

from nbrollout.platform import interrupts

T = TypeVar("T")
Owner = TypeVar("Owner")
Arguments = ParamSpec("Arguments")

_SECONDS_PER_WAIT = 0.1
"""On Windows, no interrupt ends a wait that has no time limit."""
_LINGER_SECONDS = 0.005
"""After another thread's turn, the job waits this long for its next. A loop of calls would else get one per update."""

_active: list["Turns"] = []


class _Line:
    """A lock that threads get in the order in which they asked. Python's own would let a busy job keep it for good.

    It takes no other lock, which an interrupt could leave held: each use of the deque is one step for the interpreter.
    """

    def __init__(self) -> None:
        self._threads: collections.deque[threading.Thread] = collections.deque()
        self._wakeups: dict[threading.Thread, SimpleQueue[None]] = {}

    def __contains__(self, thread: threading.Thread) -> bool:
        return thread in self._threads

    def __len__(self) -> int:
        return len(self._threads)

    def join(self, thread: threading.Thread) -> None:
        """Waits until the thread is first. After an interrupt it is still in the line, so always call `leave`."""
        wakeups: SimpleQueue[None] = SimpleQueue()
        self._wakeups[thread] = wakeups
        self._threads.append(thread)
        while self._threads[0] is not thread:
            with contextlib.suppress(Empty):
                wakeups.get(timeout=_SECONDS_PER_WAIT)

    def leave(self, thread: threading.Thread) -> None:
        if thread in self._threads:
            self._threads.remove(thread)
        self._wakeups.pop(thread, None)
        for wakeups in self._wakeups.copy().values():
            wakeups.put(None)


class Turns:
    """Whose turn it is at one job's policy and workers. `policy` gives whichever policy the pool has at the moment."""

    def __init__(
        self,
        name: str,
        thread: threading.Thread,
        policy: Callable[[], object],
        *,
        rest: Callable[[], None],
        stop: Callable[[], None],
    ) -> None:
        self.name = name
        self.thread = thread
        self.stop = stop
        """Ends the job, and waits for that."""
        self.has_run = False
        """Whether a `Run` says when the policy is whole. Without one, it counts as whole in each call of the pool."""
        self._policy = policy
        self._rest = rest
        self._policy_line = _Line()
        self._workers_line = _Line()
        self._borrowers: set[threading.Thread] = set()
        """The threads that took the policy only so that their call of the pool can read it."""
        self._job_took_it_at = time.monotonic()
        self._guest_left_at = 0.0

    def begin(self) -> None:
        """Gives the job the first turn. This comes before its thread starts, so that no cell can get in between."""
        self._policy_line.join(self.thread)
        _active.append(self)

    def end(self) -> None:
        if self in _active:
            _active.remove(self)
        self._policy_line.leave(self.thread)
        self._policy = lambda: None  # A job that is kept for its history mustn't keep the pool's contents.

    @property
    def is_guest(self) -> bool:
        """Whether the calling thread is not the job's."""
        return threading.current_thread() is not self.thread

    def trains(self, policy: object) -> bool:
        """Another head over the same network changes with the job's, so it counts too."""
        own = self._policy()
        return own is not None and getattr(policy, "net", policy) is getattr(own, "net", own)

    def refusal(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"{what} would spoil {self.name}, which is training in the background. End that job first, with its "
            "stop() or its Stop button, or wait for its result(). To change something during a run, use callback=."
        )

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """The job says that the policy is whole during this block, so that other threads may have it."""
        if self.is_guest or self.thread not in self._policy_line:
            yield
            return
        now = time.monotonic()
        # Others get at most as long as the job has just had, so a cell that never stops calling halves its speed.
        deadline = now + (now - self._job_took_it_at)
        self._policy_line.leave(self.thread)
        try:
            yield
        finally:
            while time.monotonic() < deadline and self._is_wanted():
                time.sleep(_LINGER_SECONDS)
            self._policy_line.join(self.thread)
            self._job_took_it_at = time.monotonic()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """The job keeps the policy to itself during the block. Other threads, which may be interrupted, use `hold`."""
        if self.thread in self._policy_line:
            yield
            return
        try:
            self._policy_line.join(self.thread)
            yield
        finally:
            self._policy_line.leave(self.thread)

    def hold(self, body: Callable[[], T]) -> T:
        """Waits until the policy is whole, and keeps it so while `body` runs."""
        thread = threading.current_thread()
        if thread in self._policy_line:
            return body()

        def wait_and_run() -> T:
            self._policy_line.join(thread)
            return body()

        return interrupts.call_then_leave(wait_and_run, functools.partial(self._give_back, thread))

    def call(self, body: Callable[[], T]) -> T:
        """Runs a call of the pool, once the policy is whole and the workers are free."""
        thread = threading.current_thread()
        if thread is self.thread and not self.has_run and thread in self._policy_line:
            with self.whole():
                self._rest()
                return self.call(body)

        def leave() -> None:
            self.policy_was_read()
            self._workers_line.leave(thread)

        def wait_and_run() -> T:
            if thread not in self._policy_line:
                self._borrowers.add(thread)
                self._policy_line.join(thread)
            self._workers_line.join(thread)
            return body()

        return interrupts.call_then_leave(wait_and_run, leave)

    def policy_was_read(self) -> None:
        """The rest of this thread's call of the pool needs only the workers."""
        thread = threading.current_thread()
        if thread in self._borrowers:
            self._give_back(thread)
            self._borrowers.discard(thread)

    def _give_back(self, thread: threading.Thread) -> None:
        if thread is not self.thread:
            self._guest_left_at = time.monotonic()
        self._policy_line.leave(thread)

    def _is_wanted(self) -> bool:
        return len(self._policy_line) > 0 or time.monotonic() - self._guest_left_at < _LINGER_SECONDS


def of(policy: object) -> Turns | None:
    """The turns of the job that trains this policy, if one does."""
    return next((each for each in list(_active) if each.trains(policy)), None)


def steady(policy: object, body: Callable[[], T]) -> T:
    """Calls `body`, and keeps a background job from changing this policy meanwhile."""
    turns = of(policy) if _active else None
    return body() if turns is None else turns.hold(body)


def refuse_if_trained(policy: object, what: str) -> None:
    turns = of(policy) if _active else None
    if turns is not None and turns.is_guest:
        raise turns.refusal(what)


def reads(method: Callable[Concatenate[Owner, Arguments], T]) -> Callable[Concatenate[Owner, Arguments], T]:
    """Makes a head's method wait for a background job's update to be whole."""

    @functools.wraps(method)
    def read(head: Any, /, *args: Any, **kwargs: Any) -> T:
        if not _active:
            return method(head, *args, **kwargs)
        return steady(head, functools.partial(method, head, *args, **kwargs))

    return read


def writes(method: Callable[Concatenate[Owner, Arguments], T]) -> Callable[Concatenate[Owner, Arguments], T]:
    """Makes a head's method raise while a background job trains the head, unless the job itself calls it."""

    @functools.wraps(method)
    def write(head: Any, /, *args: Any, **kwargs: Any) -> T:
        refuse_if_trained(head, f"policy.{method.__name__}")
        return steady(head, functools.partial(method, head, *args, **kwargs))

    return write
