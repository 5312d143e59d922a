"""Describes an exception or a stuck thread, with only the user's own lines in the traceback."""

import os
import reprlib
import sys
import threading
import traceback

from nbrollout import serialization
from nbrollout.core.task import CallerError, UserCodeError
from nbrollout.display.markup import for_terminal
from nbrollout.serialization import import_hooks
from nbrollout.serialization.introspection import short_name
from nbrollout.worker.protocol import Failure

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# A traceback can quote a huge value, so a longer one loses its middle before it is sent and shown.
_LONGEST_TEXT = 20_000
STACK_FRAMES = 12
"""How many of a stuck worker's innermost frames an error shows. They are the ones that say where it is stuck."""


def is_internal_file(filename: str) -> bool:
    """Returns whether frames from this file are left out of the tracebacks that users see."""
    return filename.startswith((_PACKAGE, "<frozen ")) or filename == threading.__file__


def original_of(error: BaseException) -> BaseException:
    """Returns the exception that a `CallerError` or `UserCodeError` wraps, or else the exception itself."""
    if isinstance(error, CallerError):
        return error.error
    return error.__cause__ if isinstance(error, UserCodeError) and error.__cause__ else error


def describe(error: BaseException) -> Failure:
    who, when = (error.who, error.when) if isinstance(error, UserCodeError) else ("", "")
    original = original_of(error)
    if import_hooks.is_from_hook(original):
        original = import_hooks.not_found(original, "all that the code imports")
    text, summary = _texts(original)
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}\n  ...\n{text[-_LONGEST_TEXT // 2 :]}"
    text = for_terminal(text)
    summary = for_terminal(summary[:_LONGEST_TEXT])
    try:
        encoded = [bytes(frame) for frame in serialization.encode(original, "the exception")]
    except Exception:
        encoded = None
    return Failure(
        who, when, traceback=text, error=encoded, summary=summary, is_caller_error=isinstance(error, CallerError)
    )


def _texts(error: BaseException) -> tuple[str, str]:
    """Returns the formatted traceback, and the exception's own line at its end."""
    try:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = _user_frames(report.stack)
        text = "".join(report.format()).removeprefix("Traceback (most recent call last):\n").rstrip()
        return text, "".join(report.format_exception_only()).strip()
    except Exception:  # Python can't format an exception whose class has no `__module__`.
        frames = _user_frames(traceback.extract_tb(error.__traceback__))
        summary = f"{short_name(type(error))}: {', '.join(map(reprlib.repr, error.args))}"
        return "".join(traceback.format_list(frames)) + summary, summary


def stack_of(thread: int) -> str:
    """Formats the innermost of the user's frames that a thread is running now."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return ""
    frames = _user_frames(traceback.extract_stack(frame))
    return "".join(traceback.format_list(frames[-STACK_FRAMES:])).rstrip()


def _user_frames(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if not is_internal_file(frame.filename)]
