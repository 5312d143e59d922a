"""Stops the workers of pools that only IPython still holds: in its output history (`Out`, `_`, `_7`) or last traceback.

Showing a pool or interrupting it puts it there, so running its cell again would otherwise leave the old processes.
The pool itself stays usable: its next call starts new workers.
"""

import gc
import re
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from traceback import walk_tb
from types import CellType, FunctionType, MethodType
from typing import Any

from nbrollout.errors import warn
from nbrollout.runtime import backends
from nbrollout.runtime.resources import show_bytes
from nbrollout.runtime.supervisor import Supervisor

_HISTORY_NAME = re.compile(r"_{1,3}|_\d+")
_PILE = 8


@dataclass
class _TrackedOwner:
    front: "weakref.ref[Any]"
    supervisor: "weakref.ref[Supervisor]"
    is_new: bool = True

    def running(self) -> Supervisor | None:
        supervisor = self.supervisor()
        return supervisor if supervisor and supervisor.has_workers_running and self.front() is not None else None

    def is_over(self) -> bool:
        supervisor = self.supervisor()
        return supervisor is None or supervisor.closed or self.front() is None


_followed: list[_TrackedOwner] = []


def follow(front: object, supervisor: Supervisor) -> None:
    if (shell := _shell()) is not None:
        _followed.append(_TrackedOwner(weakref.ref(front), weakref.ref(supervisor)))
        if _sweep not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _sweep)


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def _sweep(latest: Any = None) -> None:
    for each in [each for each in _followed if each.is_over()]:
        _followed.remove(each)
    if not _followed:
        return
    shell, has_new = _shell(), any(each.is_new for each in _followed)
    _park_forgotten(shell, latest)
    if has_new and _nameless(shell):
        gc.collect()  # An earlier traceback, or a cycle of the user's, can hold a pool until the rare full collection.
        _park_forgotten(shell, latest)
    for each in _followed:
        each.is_new = False
    if has_new:
        _warn_of_a_pile()


def _is_history_name(name: object) -> bool:
    return type(name) is str and _HISTORY_NAME.fullmatch(name) is not None


def _nameless(shell: Any) -> bool:
    named = {id(value) for name, value in list(shell.user_ns.items()) if not _is_history_name(name)}
    return any(each.running() and id(each.front()) not in named for each in _followed)


def _park_forgotten(shell: Any, latest: Any) -> None:
    by_ipython = Counter(map(id, _in_history(shell))) + Counter(map(id, _in_last_traceback()))
    for each in list(_followed):
        address = id(each.front())
        # The newest output is spared, so that `pool = _` finds its workers running.
        is_newest = address == id(getattr(latest, "result", None))
        # One more reference is the argument of `getrefcount` itself.
        if not is_newest and sys.getrefcount(each.front()) - 1 <= by_ipython[address] and (running := each.running()):
            running.suspend("was stopped while only IPython's history held its pool")


def _warn_of_a_pile() -> None:
    pile = [running for each in _followed if (running := each.running()) and running.backend not in backends.IN_PROCESS]
    if len(pile) >= _PILE:
        workers = [worker for running in pile for worker in running.monitor.workers()]
        warn(
            f"{len(pile)} pools are open in this kernel, and their {len(workers)} workers take "
            f"{show_bytes(sum(worker.memory_bytes for worker in workers))}. Call close() on those that you are done "
            "with, or delete the variables and lists that hold them."
        )


def _in_history(shell: Any) -> Iterator[Any]:
    yield from list(shell.user_ns.get("_oh", {}).values())
    for namespace in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook), vars(sys.modules["builtins"])):
        yield from [value for name, value in list(namespace.items()) if _is_history_name(name)]


def _in_last_traceback() -> Iterator[Any]:
    """What the finished frames that `%debug` would show refer to, once for each reference."""
    waiting: list[Any] = []
    for frame, _ in walk_tb(getattr(sys, "last_traceback", None)):
        if frame.f_locals is not frame.f_globals:
            # Before Python 3.13, `f_locals` is a copy that the frame keeps.
            waiting += [frame, frame.f_locals] if type(frame.f_locals) is dict else [frame]
    seen = set()
    while waiting:
        if id(holder := waiting.pop()) not in seen:
            seen.add(id(holder))
            held = (holder.__closure__ or ()) if type(holder) is FunctionType else gc.get_referents(holder)
            waiting += [each for each in held if issubclass(type(each), CellType | FunctionType | MethodType)]
            yield from held
