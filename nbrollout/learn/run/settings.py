"""The allowed values of each of the learners' settings, which `Run.check` looks up."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from nbrollout.core import validation
from nbrollout.learn.parts.replay_buffer import ReplayBuffer


class Default(float):
    """A number that is a setting's default, so that it can be told from the same number given on purpose.

    As `learning_rate`, it gives way to the rate of the optimizer that `make_optimizer` gets as `like`.

    Args:
        x: The number.
    """


def _positive(name: str, value: Any, most: float = float("inf")) -> None:
    if validation.number(name, value, least=0, most=most) == 0:
        raise ValueError(f"{name} must be more than 0.")


def _critics(name: str, value: Any) -> None:
    def fits(model: Any) -> bool:
        takes_one_input = hasattr(model, "inputs") and len(model.inputs) < 2
        return hasattr(model, "stateless_call") and model.built and not takes_one_input

    if not (isinstance(value, list | tuple) and value and all(map(fits, value))):
        raise TypeError(
            f"{name} must be a list of built Keras models from [observations, actions] to a value, such as "
            f"make_critic(pool, with_actions=True) gives; not {value!r:.80}."
        )


def _buffer(name: str, value: Any) -> None:
    if not isinstance(value, ReplayBuffer):
        raise TypeError(
            f"{name} must be an nbr.learn.ReplayBuffer, not {value!r:.80}. To start from episodes, make one and call "
            "its add(episodes)."
        )


def keras_optimizer(name: str, value: Any) -> Any:
    """The optimizer itself, also if it is given by its name, as to Keras's `compile`."""
    import keras

    try:
        optimizer = keras.optimizers.get(value.lower() if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a Keras optimizer, such as keras.optimizers.RMSprop(1e-3); not {value!r:.80}."
        ) from None
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor:
        raise ValueError(
            f"{name} expects a scaled loss, and the learners don't scale theirs. Leave out LossScaleOptimizer and "
            "loss_scale_factor."
        )
    return optimizer


def check(name: str, value: Any) -> None:
    if name in CHECKS and not (name in SCHEDULED and callable(value)):
        CHECKS[name](name, value)


def is_keras_schedule(value: object) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(value, keras.optimizers.schedules.LearningRateSchedule)


def read_schedule(name: str, schedule: Callable[[Any], Any], left: float, gradient_steps: int | None) -> float:
    """Calls a schedule, and checks what it gives. That may be 0, where a schedule ends."""
    if not is_keras_schedule(schedule):
        call = f"{name}({left:.4g})"
        argument: float = left
    elif gradient_steps is None:
        raise TypeError(
            f"A Keras schedule counts an optimizer's steps, and so can't be {name}. Give a function of the share of "
            "the run that is left, such as lambda left: 0.2 * left."
        )
    else:
        call = f"{name} at gradient step {gradient_steps:,}"
        argument = gradient_steps
    try:
        value = schedule(argument)
    except Exception as error:
        error.add_note(f"This happened in {call}.")
        raise
    return validation.number(call, value, least=0 if name in SCHEDULED else -math.inf)


def _optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: value is None or check(name, value)


_COUNTS = (
    "generations",
    "total_steps",
    "episodes",
    "epochs",
    "batch_size",
    "minibatch_size",
    "buffer_size",
    "n_step",
    "cg_steps",
    "line_search_steps",
    "sequence_length",
    "min_steps_per_epoch",
)
_POSITIVE = ("init_std", "learning_rate", "clip_range", "max_grad_norm", "updates_per_step", "max_kl")
_NOT_NEGATIVE = ("extra_std", "entropy_coef", "value_coef", "damping")
_POSITIVE_SHARES = ("elite_fraction", "tau", "exploration_fraction")
_SHARES = ("gamma", "lam", "initial_epsilon", "final_epsilon", "held_out")

SCHEDULED = ("learning_rate", "clip_range", "entropy_coef")
"""The settings that may be functions."""

CHECKS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(_COUNTS, validation.count),
    **dict.fromkeys(_POSITIVE, _positive),
    **dict.fromkeys(_NOT_NEGATIVE, partial(validation.number, least=0)),
    **dict.fromkeys(_POSITIVE_SHARES, partial(_positive, most=1)),
    **dict.fromkeys(_SHARES, partial(validation.number, least=0, most=1)),
    "population": partial(validation.count, least=2, most=100_000),
    "learning_starts": _optional(partial(validation.count, least=0)),
    "max_steps": _optional(validation.count),
    "target_entropy": _optional(validation.number),
    "target_kl": _optional(_positive),
    "critics": _optional(_critics),
    "buffer": _optional(_buffer),
    "optimizer": _optional(keras_optimizer),
}
