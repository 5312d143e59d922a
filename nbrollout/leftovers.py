"""Stops the workers of pools that only IPython's output history (`Out`, `_`, `_7`) still holds.

Showing a pool puts it in that history, so running its cell again would otherwise leave the old processes for good.
The pool itself stays usable: its next call starts new workers.
"""

import re
import sys
import weakref
from collections import Counter
from typing import Any

from nbrollout.runtime.supervisor import Supervisor

_HISTORY_NAME = re.compile(r"_{1,3}|_\d+")
_followed: list[tuple["weakref.ref[Any]", "weakref.ref[Supervisor]"]] = []


def follow(front: object, supervisor: Supervisor) -> None:
    if (shell := _shell()) is not None:
        _followed.append((weakref.ref(front), weakref.ref(supervisor)))
        if _sweep not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _sweep)


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def _sweep(latest: Any = None) -> None:
    _followed[:] = [(front, each) for front, each in _followed if front() is not None and not _is_closed(each())]
    if not _followed:
        return
    in_history = _history_references(_shell())
    for front, supervisor in list(_followed):
        address = id(front())
        # The newest output is spared, so that `pool = _` finds its workers running.
        is_newest = address == id(getattr(latest, "result", None))
        # One more reference is the argument of `getrefcount` itself.
        if not is_newest and sys.getrefcount(front()) - 1 <= in_history[address] and (running := supervisor()):
            running.park("was stopped while only the output history held its pool")


def _is_closed(supervisor: Supervisor | None) -> bool:
    return supervisor is None or supervisor.closed


def _history_references(shell: Any) -> Counter[int]:
    held = list(shell.user_ns.get("_oh", {}).values())
    for namespace in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook), vars(sys.modules["builtins"])):
        held += [value for name, value in namespace.items() if _HISTORY_NAME.fullmatch(str(name))]
    return Counter(map(id, held))
