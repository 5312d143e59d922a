"""Runs a student's function through its self-check, and keeps the marks."""

import inspect
import traceback
import warnings
from collections.abc import Callable
from enum import StrEnum
from typing import Any

from IPython.display import Code

from labkit import solutions
from labkit.comparing import Unanswered, Wrong
from labkit.exercises import CHECKS, LABS


class Mark(StrEnum):
    CORRECT = "correct"
    WRONG = "not yet"
    UNANSWERED = "unanswered"


_marks: dict[str, Mark] = {}
_ERROR_HINTS = {
    "truth value of an array": (
        "if, and, or, not, min and max decide once, but this array needs a decision for each entry. Use "
        "np.where(condition, this, that), the operators |, & and ~, or np.minimum. For tensors, use tf.minimum."
    ),
    "boolean subtract": "NumPy doesn't subtract booleans. Write ~flags for their opposite, and a | b for either.",
}


def check(answer: Callable[..., Any]) -> Callable[..., Any]:
    """Says what is wrong with an answer. Gives it back if it is right, and otherwise the worked solution."""
    name = _exercise(getattr(answer, "__name__", repr(answer)))
    worked = getattr(solutions, name)
    if answer is worked:
        print(f"This {name} is the worked solution, standing in for yours. Run the cell that defines yours.")
        return worked
    _marks[name], hint = _judge(name, answer)
    if _marks[name] is Mark.CORRECT:
        print(f"✓ {name}: correct. The cells below use your function.")
        return answer
    print(f"✗ {name}: not yet. {hint}" if hint else f"○ {name}: unanswered.")
    print(f'  The cells below use the worked solution for now. To read it: labkit.solution("{name}")')
    return worked


def solution(name: str) -> Code:
    """The worked solution's source."""
    return Code(inspect.getsource(getattr(solutions, _exercise(getattr(name, "__name__", name)))), language="python")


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


def _exercise(name: str) -> str:
    if name not in CHECKS:
        raise ValueError(f"There is no exercise {name!r}. Keep the function's name, one of: {', '.join(CHECKS)}.")
    return name


def _judge(name: str, answer: Callable[..., Any]) -> tuple[Mark, str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            CHECKS[name](answer)
    except Unanswered:
        return Mark.UNANSWERED, ""
    except Wrong as wrong:
        return Mark.WRONG, str(wrong)
    except Exception as error:
        lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.name == name]
        where = f"\n    {lines[-1]}" if lines and lines[-1] else ""
        known = (hint for words, hint in _ERROR_HINTS.items() if words in str(error))
        return Mark.WRONG, next(known, f"It raised {type(error).__name__}: {error}") + where
    return Mark.CORRECT, ""
