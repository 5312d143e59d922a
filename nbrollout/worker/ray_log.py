"""Keeps a Ray worker's output in a file on its node, so that its last lines can be fetched after it has died."""

import contextlib
import json
import os
import shutil
from typing import NamedTuple

from nbrollout.worker.output import last_redraw
from nbrollout.worker.protocol import Packet, PacketKind

# One read takes only the last so many bytes, so that an env that prints at every step can't flood the notebook.
_MAX_BYTES = 1 << 17
# This begins each line that was printed through `sys.stdout`, to tell it from what native code wrote.
_MARK = b"\0nbrollout"


class OutputLines(NamedTuple):
    """Lines read from a worker's output file, and the offset at which they end."""

    lines: list[Packet | str]
    """A line printed through `sys.stdout` is a packet, and one that native code wrote is plain text."""
    end: int


class OutputFile:
    """The file that receives all of this process's output. It is emptied when it has grown large."""

    def __init__(self, folder: str) -> None:
        """Redirects the process's standard output and standard error to a file in `folder`."""
        self._folder = folder
        self._end = 0
        self._fd = os.open(_path(folder), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for stream in (1, 2):
            os.dup2(self._fd, stream)

    def write(self, packet: Packet) -> None:
        with contextlib.suppress(OSError):  # A full disk must not fail the user's `print`.
            os.write(self._fd, _MARK + json.dumps([packet.number, packet.text]).encode() + b"\n")

    def read_new(self) -> OutputLines:
        if os.fstat(self._fd).st_size == self._end:
            return OutputLines([], self._end)
        lines, self._end = read(self._folder, self._end)
        if self._end > 8 * _MAX_BYTES:
            os.ftruncate(self._fd, 0)
            self._end = 0
        return OutputLines(lines, self._end)


def read(folder: str, start: int, *, is_last: bool = False) -> OutputLines:
    """Returns the complete lines after the offset `start`, or only the latest if there are very many."""
    try:
        with open(_path(folder), "rb") as file:
            size = file.seek(0, os.SEEK_END)
            first = file.seek(max(start if start <= size else 0, size - _MAX_BYTES))
            data = file.read(size - first)
    except OSError:
        return OutputLines([], start)
    *whole, unfinished = (data + b"\n" if is_last else data).split(b"\n")
    if first > start:  # Some output was skipped, so the first line may lack its beginning.
        whole = whole[1:]
    lines: list[Packet | str] = []
    for line in whole:
        native, is_marked, marked = line.partition(_MARK)
        if native or not is_marked:
            lines.append(last_redraw(native))
        with contextlib.suppress(ValueError):
            skipped, text = json.loads(marked)
            lines.append(Packet(PacketKind.OUTPUT, skipped, text=text))
    return OutputLines(lines, size - len(unfinished))


def final_output(folder: str, start: int) -> OutputLines:
    """Returns a dead worker's last lines and deletes its folder. It runs as a Ray task on that worker's node."""
    entries = read(folder, start, is_last=True)
    shutil.rmtree(folder, ignore_errors=True)
    return entries


def _path(folder: str) -> str:
    return os.path.join(folder, "output")
