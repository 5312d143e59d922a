"""Runs a student's function through its self-check, and keeps the marks."""

import contextlib
import functools
import inspect
import io
import os
import traceback
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from IPython.display import Code

from labkit import solutions
from labkit.comparing import Answer, Unanswered, Wrong
from labkit.exercises import CHECKS, LABS

_HAS_SOLUTIONS = Path(solutions.__file__).parent == Path(__file__).parent
"""False in a course from `nbrollout lab --no-solutions`."""


class Mark(StrEnum):
    CORRECT = "correct"
    WRONG = "not yet"
    UNANSWERED = "unanswered"


class _Verdict(NamedTuple):
    mark: Mark
    hint: str
    answer: Answer
    """The function in the form in which it was judged."""


_marks: dict[str, Mark] = {}
_ERROR_HINTS = {
    "truth value of an array": (
        "if, and, or, not, min and max decide once, but this array needs a decision for each entry. Use "
        "np.where(condition, this, that), the operators |, & and ~, np.minimum or np.clip. For tensors, use tf.minimum."
    ),
    "boolean subtract": "NumPy doesn't subtract booleans. Write ~flags for their opposite, and a | b for either.",
}


def check(answer: Answer) -> Answer:
    """Says what is wrong with an answer. Gives it back if it is right, and otherwise the worked solution.

    Under nbgrader, a wrong answer raises instead.
    """
    name = _exercise(answer)
    worked = getattr(solutions, name)
    if answer is worked:
        _refuse(f"This {name} is the worked solution, standing in for yours. Run the cell that defines yours.")
        return worked
    _marks[name] = Mark.WRONG  # It stays so if the answer never returns, and you press Stop.
    _marks[name], hint, answer = _judge(name, answer)
    if _marks[name] is Mark.CORRECT:
        print(f"✓ {name}: correct. The cells below use your function.")
        return answer
    _refuse(f"✗ {name}: not yet. {hint}" if hint else f"○ {name}: unanswered.")
    if not _HAS_SOLUTIONS:
        print("  The cells below need it.")
        return answer
    print(f'  The cells below use the worked solution for now. To read it: labkit.solution("{name}")')
    return worked


def grade(answer: Answer) -> None:
    """Under nbgrader, raises unless the answer is right. Otherwise it does nothing."""
    if _is_being_marked():
        with contextlib.redirect_stderr(io.StringIO()):  # nbgrader gives no marks to a cell that writes there.
            check(answer)


def solution(name: str) -> Code:
    """The worked solution's source."""
    if not _HAS_SOLUTIONS:
        raise ValueError("This course was handed out without its solutions.")
    return Code(inspect.getsource(getattr(solutions, _exercise(name))), language="python")


def marks(lab: int | None = None) -> dict[str, str]:
    """The latest mark of each of a lab's exercises, which is "unanswered" until its cell has run.

    Without a number, it covers the labs that this kernel has checked an exercise of, or else the whole course.
    """
    if lab is not None and lab not in LABS:
        raise ValueError(f"There is no lab {lab!r}. The labs are {', '.join(map(str, LABS))}.")
    names = {number: [check.__name__ for check in checks] for number, checks in LABS.items()}
    begun = [number for number in names if _marks.keys() & names[number]]
    chosen = (begun or names) if lab is None else [lab]
    return {name: _marks.get(name, Mark.UNANSWERED).value for number in chosen for name in names[number]}


def _is_being_marked() -> bool:
    return "NBGRADER_EXECUTION" in os.environ


def _refuse(message: str) -> None:
    if _is_being_marked():
        raise AssertionError(message)
    print(message)


def _exercise(function_or_name: Any) -> str:
    name = str(getattr(function_or_name, "__name__", function_or_name))
    if name not in CHECKS:
        raise ValueError(f"There is no exercise {name!r}. Keep the function's name, one of: {', '.join(CHECKS)}.")
    return name


def _judge(name: str, answer: Answer) -> _Verdict:
    """TensorFlow doesn't mix float32 and float64 as NumPy does. So an answer that raises may have all in one dtype."""
    errors = []
    for form in (answer, _with_floats_as(np.float32, answer), _with_floats_as(np.float64, answer)):
        try:
            with warnings.catch_warnings(action="ignore"):
                CHECKS[name](form)
        except (Unanswered, NotImplementedError):  # nbgrader's blank answer raises the latter.
            return _Verdict(Mark.UNANSWERED, "", answer)
        except Wrong as wrong:
            return _Verdict(Mark.WRONG, str(wrong), answer)
        except Exception as error:
            errors.append(error)
        else:
            return _Verdict(Mark.CORRECT, "", form)
    return _Verdict(Mark.WRONG, _hint_for(errors[0], name), answer)


def _with_floats_as(dtype: type, answer: Answer) -> Answer:
    def converted(value: Any) -> Any:
        return value.astype(dtype) if isinstance(value, np.ndarray) and value.dtype.kind == "f" else value

    @functools.wraps(answer)
    def in_one_dtype(*arguments: Any, **named: Any) -> Any:
        return answer(*map(converted, arguments), **{name: converted(value) for name, value in named.items()})

    return in_one_dtype


def _hint_for(error: Exception, name: str) -> str:
    """What went wrong, and the line of the answer at which it did."""
    lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.name == name]
    where = f"\n    {lines[-1]}" if lines and lines[-1] else ""
    known = (hint for words, hint in _ERROR_HINTS.items() if words in str(error))
    return next(known, f"It raised {type(error).__name__}: {error}") + where
