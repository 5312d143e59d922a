"""Stops the workers of pools that only IPython's output history or last traceback still holds.

Showing a pool puts it in `Out`, `_` and `_7`, and interrupting it puts it in the traceback. Running its cell again
would then leave the old processes alive. Such a pool stays usable: its next call starts new workers.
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
from nbrollout.platform import ipython
from nbrollout.runtime import backends
from nbrollout.runtime.resources import show_bytes
from nbrollout.runtime.supervisor import Supervisor

_HISTORY_NAME = re.compile(r"_{1,3}|_\d+")
_MANY_POOLS = 8


@dataclass
class _TrackedOwner:
    """Weak references to a pool, vector env or executor and to its supervisor. It is new until its first cell ends."""

    owner: "weakref.ref[object]"
    supervisor: "weakref.ref[Supervisor]"
    is_new: bool = True

    def open_supervisor(self) -> Supervisor | None:
        supervisor = self.supervisor()
        return supervisor if supervisor and not supervisor.closed and self.owner() is not None else None

    def running(self) -> Supervisor | None:
        supervisor = self.open_supervisor()
        return supervisor if supervisor and supervisor.has_workers_running else None


_tracked: list[_TrackedOwner] = []


def follow(owner: object, supervisor: Supervisor) -> None:
    """Checks after every cell whether anything but IPython still refers to `owner`. Outside IPython it does nothing."""
    shell = ipython.shell()
    if shell is not None:
        _tracked.append(_TrackedOwner(weakref.ref(owner), weakref.ref(supervisor)))
        if _after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _after_cell)


def _after_cell(cell_result: Any = None) -> None:
    for each in [each for each in _tracked if not each.open_supervisor()]:
        _tracked.remove(each)
    if not _tracked:
        return
    shell = ipython.shell()
    has_new = any(each.is_new for each in _tracked)
    _suspend_unreferenced(shell, cell_result)
    if has_new and _has_unnamed_owner(shell):
        # An old pool may be held only by a reference cycle, such as an earlier traceback, and full collections are
        # rare.
        gc.collect()
        _suspend_unreferenced(shell, cell_result)
    for each in _tracked:
        each.is_new = False
    if has_new:
        _warn_of_many_pools()


def _is_history_name(name: object) -> bool:
    return type(name) is str and _HISTORY_NAME.fullmatch(name) is not None


def _has_unnamed_owner(shell: Any) -> bool:
    """Returns whether some running pool is not the value of one of the user's global variables."""
    named = {id(value) for name, value in list(shell.user_ns.items()) if not _is_history_name(name)}
    return any(each.running() and id(each.owner()) not in named for each in _tracked)


def _suspend_unreferenced(shell: Any, cell_result: Any) -> None:
    """Stops the workers of each pool whose reference count is fully explained by IPython's references."""
    by_ipython = Counter(map(id, _in_history(shell))) + Counter(map(id, _in_last_traceback()))
    for each in list(_tracked):
        address = id(each.owner())
        # The newest output is spared, so that `pool = _` finds its workers running.
        is_newest = address == id(getattr(cell_result, "result", None))
        # The argument of `getrefcount` is itself one reference, hence the `- 1`.
        is_unreferenced = sys.getrefcount(each.owner()) - 1 <= by_ipython[address]
        running = each.running()
        if running and is_unreferenced and not is_newest:
            running.suspend("was stopped while only IPython's history held its pool")


def _warn_of_many_pools() -> None:
    supervisors = [each.running() for each in _tracked]
    open_pools = [each for each in supervisors if each and each.backend not in backends.IN_PROCESS]
    if len(open_pools) >= _MANY_POOLS:
        workers = [worker for running in open_pools for worker in running.monitor.workers()]
        warn(
            f"{len(open_pools)} pools are open in this kernel, and their {len(workers)} workers take "
            f"{show_bytes(sum(worker.memory_bytes for worker in workers))}. Call close() on those that you are done "
            "with, or delete the variables and lists that hold them."
        )


def _in_history(shell: Any) -> Iterator[Any]:
    """Yields the objects in IPython's output history, once for each reference to them."""
    yield from list(shell.user_ns.get("_oh", {}).values())
    for namespace in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook), vars(sys.modules["builtins"])):
        yield from [value for name, value in list(namespace.items()) if _is_history_name(name)]


def _in_last_traceback() -> Iterator[Any]:
    """Yields the objects that the frames of the last traceback refer to, once for each reference to them."""
    waiting: list[Any] = []
    for frame, _ in walk_tb(getattr(sys, "last_traceback", None)):
        if frame.f_locals is not frame.f_globals:
            # Before Python 3.13, `f_locals` is a copy that the frame keeps.
            waiting += [frame, frame.f_locals] if type(frame.f_locals) is dict else [frame]
    seen = set()
    while waiting:
        holder = waiting.pop()
        if id(holder) not in seen:
            seen.add(id(holder))
            held = (holder.__closure__ or ()) if type(holder) is FunctionType else gc.get_referents(holder)
            waiting += [each for each in held if issubclass(type(each), CellType | FunctionType | MethodType)]
            yield from held
