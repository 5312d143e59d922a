"""Explains why a Ray worker could not start or has ended."""

import re
import signal

import nbrollout
from nbrollout.errors import WorkerError
from nbrollout.platform import system

_CRASHES = {
    "Fatal Python error: Segmentation fault": "SIGSEGV",
    "Fatal Python error: Aborted": "SIGABRT",
    "Fatal Python error: Bus error": "SIGBUS",
    "Fatal Python error: Illegal instruction": "SIGILL",
}


class WorkerEnded(Exception):
    """Ends a Ray link's thread, and carries the arguments for `Listener.ended`."""

    def __init__(self, how: str, error: Exception | None = None) -> None:
        self.how = how
        self.error = error


def crash_in(line: str) -> int | None:
    """Returns the signal's number if this line begins a crash report from `faulthandler`, or else None."""
    return getattr(signal, _CRASHES.get(line, ""), None)


def refuse_other_versions(host: str, theirs: dict[str, str], ours: dict[str, str]) -> None:
    if unlike := [name for name, version in theirs.items() if ours.get(name, version) != version]:
        there, here = (", ".join(f"{name} {side[name]}" for name in unlike) for side in (theirs, ours))
        raise _installation_error(f"The Ray node {host} has {there}, and the notebook has {here}.")


def failed(
    error: Exception, host: str | None, crash: int | None, *, is_death: bool, is_node_alive: bool
) -> WorkerEnded:
    """Translates an error from Ray into how the worker ended. `host` is None if the actor never answered."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    missing = re.search(r"(ModuleNotFound|Import)Error: .*", text)
    if host is None and missing:
        return _installation_error(f"A Ray node could not import nbrollout ({missing[0]}).")
    if crash:
        return WorkerEnded(f"on {host} {system.describe_exit(-crash)}")
    if not is_node_alive:
        return WorkerEnded(f"was lost with its node, {host}")
    if "running low on memory" in text:
        return WorkerEnded(f"was killed by Ray, because its node, {host}, ran low on memory")
    if host and is_death:
        return WorkerEnded(f"on {host} was killed or exited (Ray doesn't report the signal or the code)")
    return WorkerEnded(f"could not be started or reached ({' '.join(text.split())[:600]})")


def _installation_error(what: str) -> WorkerEnded:
    advice = f"Install the notebook's versions, with nbrollout=={nbrollout.__version__}, on every node."
    return WorkerEnded("could not start", WorkerError(f"{what} {advice}"))
