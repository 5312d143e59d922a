"""Keeps what a job's thread prints, warnings included, which a kernel would show under whichever cell is running."""

import collections
import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

_MAX_LINES = 200
_MAX_LINE_LENGTH = 2000

_by_thread: dict[int, "Printed"] = {}
_lock = threading.Lock()


class Printed:
    """The latest lines that one thread has written to `sys.stdout` and `sys.stderr`."""

    def __init__(self) -> None:
        # Each stream has its own lines, so that a callback which prints at every update can't push a warning out.
        self._lines = {name: collections.deque([""], maxlen=_MAX_LINES) for name in ("stdout", "stderr")}
        self._lock = threading.RLock()

    def add(self, stream: str, text: str) -> None:
        first, *others = text.replace("\r\n", "\n").split("\n")
        with self._lock:
            lines = self._lines[stream]
            for line in [lines.pop() + first, *others]:
                # After a carriage return, as from a progress bar, a terminal shows only what follows.
                lines.append(line.rpartition("\r")[2][:_MAX_LINE_LENGTH])

    def text(self, stream: str) -> str:
        with self._lock:
            return "\n".join(self._lines[stream]).strip("\n")

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Captures the calling thread's output during the block."""
        with _lock:
            _by_thread[threading.get_ident()] = self
            for name in self._lines:
                if not isinstance(getattr(sys, name), _Switch):
                    setattr(sys, name, _Switch(name, getattr(sys, name)))
        try:
            yield
        finally:
            with _lock:
                del _by_thread[threading.get_ident()]
                for name in self._lines:
                    # If a cell has put its own stream on top, the switch stays beneath that, and passes everything on.
                    stream = getattr(sys, name)
                    if isinstance(stream, _Switch) and not _by_thread:
                        _retired.append(stream)
                        setattr(sys, name, stream.target)


class _Switch:
    """Stands in for one of the kernel's streams, and passes on all but what a job writes."""

    def __init__(self, name: str, target: Any) -> None:
        self._name = name
        self.target = target

    def write(self, text: str) -> int:
        printed = _by_thread.get(threading.get_ident())
        if printed is None:
            return self.target.write(text)
        printed.add(self._name, text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        if threading.get_ident() not in _by_thread:
            self.target.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)


_retired: collections.deque[_Switch] = collections.deque(maxlen=8)
"""`print` holds no reference of its own to `sys.stdout`, so freeing a switch could crash a thread that is printing."""
