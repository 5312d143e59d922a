"""Reads what Python's `faulthandler` prints when a worker crashes or hangs in native code."""

import linecache
import re

from nbrollout.worker.failure import STACK_FRAMES, is_internal_file

_DUMP_LINE = re.compile(r'Timeout \(|Thread 0x|  File ".*", line \S+ in |  <no Python frame>|  \.\.\.|$')
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class StackDump:
    """The stacks that a worker prints shortly before its timeout, when native code holds the GIL."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._is_reading = False

    def take(self, line: str) -> bool:
        """Keeps a line of the worker's output if it is part of a dump, and returns whether it was."""
        if line.startswith("Timeout (") and line.endswith(")!"):
            self._is_reading = True
            self.lines = []
        self._is_reading = self._is_reading and _DUMP_LINE.match(line) is not None
        if self._is_reading:
            self.lines.append(line)
        return self._is_reading

    def user_frames(self) -> str:
        """Formats the user's frames in the thread that runs `WorkerServer.answer`, as a traceback would."""
        threads = "\n".join(list(self.lines)).split("Thread 0x")
        serving = next((thread for thread in threads if " in answer" in thread), "")
        frames = [frame for frame in _DUMPED_FRAME.findall(serving) if not is_internal_file(frame[0])]
        return "\n".join(
            f'  File "{file}", line {line}, in {name}\n    {linecache.getline(file, int(line)).strip()}'.rstrip()
            for file, line, name in reversed(frames[:STACK_FRAMES])
        )


def is_crash_noise(line: str) -> bool:
    """Returns whether this is a line of a crash report that would only push the user's own frames out of view."""
    frame = _DUMPED_FRAME.match(line)
    return is_internal_file(frame[1]) if frame else line.startswith("Extension modules: ")
