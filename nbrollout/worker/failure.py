"""Turns an exception, or a thread that stands still, into text that shows the user's own lines."""

import os
import sys
import threading
import traceback

from nbrollout import transfer
from nbrollout.place import Blame, Refusal
from nbrollout.worker.messages import Failure

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_TEXT = 20_000


def is_plumbing(filename: str) -> bool:
    return filename.startswith((_PACKAGE, "<frozen ")) or filename == threading.__file__


def original_of(error: BaseException) -> BaseException:
    if isinstance(error, Refusal):
        return error.error
    return error.__cause__ if isinstance(error, Blame) and error.__cause__ else error


def describe(error: BaseException) -> Failure:
    who, when = (error.who, error.when) if isinstance(error, Blame) else ("", "")
    original = original_of(error)
    report = traceback.TracebackException.from_exception(original)
    report.stack[:] = [frame for frame in report.stack if not is_plumbing(frame.filename)]
    text = "".join(report.format()).removeprefix("Traceback (most recent call last):\n").rstrip()
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}\n  ...\n{text[-_LONGEST_TEXT // 2 :]}"
    try:
        encoded = [bytes(frame) for frame in transfer.encode(original, "the exception")]
    except Exception:
        encoded = None
    summary = "".join(report.format_exception_only()).strip()[:_LONGEST_TEXT]
    return Failure(who, when, text, encoded, summary, isinstance(error, Refusal))


def stack_of(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    frames = traceback.extract_stack(frame) if frame else []
    return "".join(traceback.format_list([each for each in frames if not is_plumbing(each.filename)][-12:])).rstrip()
