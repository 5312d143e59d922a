"""Calls a learner's `callback=`, and checks that what it has left in the pool can still be trained."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbrollout.data.batch import Batch
from nbrollout.engines.weights import assign, is_variable
from nbrollout.learn.run.history import History
from nbrollout.policy.heads.base import Head


def asks_to_stop(callback: Callable[[History], object], history: History, batch: Batch | None) -> bool:
    """Only True stops a run, because a callback written as a lambda returns whatever its last call does."""
    history.batch = batch
    try:
        answer = callback(history)
    finally:
        history.batch = None  # A history is kept for long, and a batch of images is large.
    return isinstance(answer, bool | np.bool_) and bool(answer)


def refuse_another_policy(name: str, head: Head, policy: object) -> None:
    if policy is not head:
        raise RuntimeError(
            f"The callback left another policy in the pool, so {name} would train one policy on the "
            "other's batches. Put the first one back before the callback returns; or change its attributes, such "
            "as policy.net; or return True and start a second run."
        )


def keep_settings_in(variables: dict[str, Any], head: Head) -> None:
    """A number that a callback gives a setting such as `log_std` goes into the variable that the step trains."""
    for setting in head._SETTINGS:
        variable = variables.get(setting.name)
        given = getattr(head, setting.name)
        if variable is None or is_variable(given):
            continue
        setting.read(given)  # This raises for a value that the setting can't have.
        if np.size(given) in (1, math.prod(variable.shape)):
            assign(variable, np.resize(given, variable.shape))
            setattr(head, setting.name, variable)
