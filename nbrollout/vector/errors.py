"""Lets the notebook catch an env's exception by its own type, as with Gymnasium, and also as a `WorkerError`."""

import functools

from nbrollout.errors import WorkerError


def with_original_type(error: WorkerError) -> WorkerError:
    """A copy of `error` that is also an instance of its cause's class, where that is possible."""
    cause = error.__cause__
    if type(error) is not WorkerError or not isinstance(cause, Exception):
        return error
    return _rebuild(str(error), cause).with_traceback(error.__traceback__)


def _rebuild(text: str, cause: Exception) -> WorkerError:
    try:
        cls = _combined_type(type(cause))  # type: ignore[arg-type]
        both = cls.__new__(cls)
        Exception.__init__(both, text)
        vars(both).update(vars(cause))
    except Exception:  # Not every class can be derived from, or made without its arguments.
        both = WorkerError(text)
    both.__cause__ = cause
    return both


@functools.lru_cache(64)
def _combined_type(original: type) -> type[WorkerError]:
    if issubclass(WorkerError, original):
        return WorkerError
    entries = {
        "__module__": WorkerError.__module__,
        "__str__": BaseException.__str__,
        "__repr__": BaseException.__repr__,
        "__reduce__": lambda self: (_rebuild, (str(self), self.__cause__)),
    }
    # Python prints a SyntaxError from its fields and not from its text.
    return WorkerError if issubclass(original, SyntaxError) else type("WorkerError", (original, WorkerError), entries)
