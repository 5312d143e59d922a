"""Builds the exception for a worker that raised, died or timed out."""

import re
from typing import Any

from nbrollout import serialization
from nbrollout.errors import TransferError, WorkerDied, WorkerError, WorkerTimeout
from nbrollout.platform import ipython
from nbrollout.runtime.worker_handle import WorkerHandle
from nbrollout.worker.protocol import Failure


def with_cell_names(text: str) -> str:
    """Replaces the temporary file names of cells in a traceback with labels such as "Cell In[4]"."""

    def rename(match: re.Match[str]) -> str:
        return ipython.cell_label(match[1]) or match[0]

    return re.sub(r'File "([^"\n]+)"(?=, line \d)', rename, text)


def original_error(failure: Failure) -> BaseException:
    """Returns the exception that the worker caught, or a `RuntimeError` with its text if it can't be unpickled."""
    try:
        error: Any = serialization.decode(failure.error) if failure.error else None
    except Exception:
        error = None
    return error if isinstance(error, BaseException) else RuntimeError(failure.summary)


def raised(failure: Failure, worker: int, live: BaseException | None) -> BaseException:
    """Returns the exception to raise for a task that failed.

    `live` is the original exception, with its frames, if the worker ran inline.
    """
    original = live or original_error(failure)
    if failure.is_caller_error or isinstance(original, TransferError):
        return original
    who = f"{failure.who} (worker {worker})" if failure.who else f"worker {worker}"
    hint = "run %debug" if live else 'make the pool with backend="inline" and run %debug'
    heading = f"{who} raised {failure.when}".rstrip()
    error = WorkerError(f"{heading}.\n{with_cell_names(failure.traceback)}\nTo step through it, {hint}.")
    error.__cause__ = original
    return error.with_traceback(live.__traceback__) if live else error


def without_pool_advice(text: str) -> str:
    """Removes from an error's text the advice about a pool's arguments, for a worker that the user didn't set up."""
    return re.sub(r"(\nTo step through it|\nIf one call really takes| Ask for fewer, close other pools).*", "", text)


def died(worker: WorkerHandle, tries: int) -> WorkerDied:
    times = f", and each of {tries} tries ended in a death" if tries > 1 else ""
    lines = with_cell_names("\n".join(f"  {line}" for line in list(worker.last_lines)))
    advice = "A SIGKILL is often the system running out of memory. " if "SIGKILL" in (worker.how_ended or "") else ""
    return WorkerDied(
        f"worker {worker.index} {worker.how_ended}{times}. "
        + (f"Its last output:\n{lines}\n" if lines else "It printed nothing.\n")
        + f"{advice}Look for a crash in native code, or a call of os._exit, in the code that it ran."
    )


def timed_out(worker: WorkerHandle, seconds: float) -> WorkerTimeout:
    stack = with_cell_names(worker.dump.user_frames() or worker.stack)
    return WorkerTimeout(
        f"worker {worker.index} made no progress for {seconds:g} s and was replaced. "
        + (f"It stood at:\n{stack}\n" if stack else "It did not say where it stood.\n")
        + "If one call really takes that long, raise timeout=, or pass timeout=None."
    )
