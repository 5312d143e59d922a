"""Shortens the tracebacks that IPython shows for a worker's error and for Stop to the lines that the user wrote.

IPython shows what an exception's `_render_traceback_` returns in place of its own traceback. `%debug` still has every
frame, and so has the traceback of a script.
"""

import functools
import os
import sys
import sysconfig
import traceback

from nbrollout.platform import ipython

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def users_lines_first(error: BaseException) -> list[str]:
    """Returns the error's own text, and then the user's lines that led to the call which raised it."""
    text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    # An inline worker's frames are in the traceback as well as in the text.
    lines = [line for line in _users_lines(error) if line not in text]
    return [text, "It was raised in this call:", *lines] if lines else [text]


def shorten_interrupt(error: KeyboardInterrupt) -> None:
    # A function that referred to the error would make a cycle, which would keep the pool in its frames alive.
    vars(error).setdefault("_render_traceback_", _render_interrupt)


def show_as_one_line(error: KeyboardInterrupt, line: str) -> None:
    """Says what Stop has done, in place of a traceback that would be all about where it happened to land."""
    error.args = (line,)
    vars(error)["_render_traceback_"] = functools.partial(list, [f"KeyboardInterrupt: {line}"])


def _render_interrupt() -> list[str]:
    error = sys.exception() or sys.last_value
    return ["KeyboardInterrupt: stopped at", *_users_lines(error)] if error else []


def _users_lines(error: BaseException) -> list[str]:
    libraries = (
        _PACKAGE,
        "<frozen ",
        *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    )
    lines = []
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(libraries) and not frame.filename.endswith("interactiveshell.py"):
            place = ipython.cell_label(frame.filename) or f'File "{frame.filename}"'
            lines.append(f"  {place}, line {frame.lineno}, in {frame.name}\n    {frame.line}")
    return lines
