"""Takes a plain Keras Adam's step in a function that is traced once for all networks of one shape.

This is a shortcut. Keras traces its step anew for every optimizer, which takes as long as tracing the loss and its
gradient. `python -m benchmarks shortcuts` measures what it gains.
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from nbrollout.core import shortcuts
from nbrollout.learn.parts.gradients import clipped

_NUMBERS = ("beta_1", "beta_2", "epsilon")
_WITHOUT_EFFECT = ("name", "learning_rate", "ema_momentum")


class PlainAdam:
    """Works on the variables of a built Keras optimizer, and gives the same bits as its `apply`."""

    def __init__(self, optimizer: Any, weights: Sequence[Any]) -> None:
        """`weights` are those that the optimizer was built for."""
        self._optimizer = optimizer
        self._slots: dict[int, tuple[Any, Any]] = {}
        """Each weight's momentum and velocity. It is empty if the optimizer does more than Adam's own step."""
        config = optimizer.get_config()
        has_options = any(value for name, value in config.items() if name not in (*_NUMBERS, *_WITHOUT_EFFECT))
        if type(optimizer) is not keras.optimizers.Adam or has_options:
            return
        momentums = [each.value for each in optimizer.variables if each.name.endswith("_momentum")]
        velocities = [each.value for each in optimizer.variables if each.name.endswith("_velocity")]
        if len(momentums) == len(velocities) == len(weights):
            self._slots = dict(zip(map(id, weights), zip(momentums, velocities)))

    def takes(self, gradients: Sequence[Any], weights: Sequence[Any]) -> bool:
        """Whether `apply` can do what Keras would. An embedding's gradient is sparse, and so is left to Keras."""
        if not (shortcuts.REUSED_TRACES.is_on and self._slots) or tf.distribute.has_strategy():
            return False
        are_dense = all(isinstance(each, tf.Tensor) for each in gradients)
        return are_dense and len(gradients) == len(weights) > 0 and all(map(_is_plain, weights))

    def apply(self, gradients: Sequence[Any], weights: Sequence[Any], max_norm: Any) -> None:
        """`max_norm` is a variable with the limit of the gradients' global norm, or None."""
        shortcuts.REUSED_TRACES.uses += 1
        optimizer = self._optimizer
        arguments = {
            "gradients": list(gradients),
            "variables": [(_variable(each), *self._slots[id(each)]) for each in weights],
            "steps": optimizer.iterations.value,
            "rate": optimizer.learning_rate.value,
            "max_norm": max_norm,
            **{name: float(getattr(optimizer, name)) for name in _NUMBERS},
        }
        # Calling `_step` itself would log a warning after a few networks of different shapes.
        _step.get_concrete_function(**arguments)(**arguments)


def _variable(weight: Any) -> Any:
    return weight.value if isinstance(weight, keras.Variable) else weight


def _is_plain(weight: Any) -> bool:
    variable = _variable(weight)
    if not isinstance(variable, tf.Variable) or isinstance(variable, tf.distribute.DistributedValues):
        return False
    has_rule = weight.constraint is not None or getattr(weight, "overwrite_with_gradient", False)
    return variable.dtype == tf.float32 and not has_rule


# Variables that are arguments count only by their shapes and types, so a new network's need no new trace.
@tf.function(autograph=False)
def _step(
    *,
    gradients: list[Any],
    variables: list[tuple[Any, Any, Any]],
    steps: Any,
    rate: Any,
    max_norm: Any,
    beta_1: float,
    beta_2: float,
    epsilon: float,
) -> None:
    """Section 2 of Kingma and Ba (2015), in the form that corrects the rate for the moments' bias."""
    if max_norm is not None:
        gradients = clipped(gradients, max_norm)
    count = tf.cast(steps + 1, tf.float32)
    corrected = rate * tf.sqrt(1 - tf.pow(beta_2, count)) / (1 - tf.pow(beta_1, count))
    for given, (weight, momentum, velocity) in zip(gradients, variables):
        gradient = tf.cast(given, tf.float32)
        momentum.assign_add((gradient - momentum) * (1 - beta_1), read_value=False)
        velocity.assign_add((tf.square(gradient) - velocity) * (1 - beta_2), read_value=False)
        weight.assign_sub(momentum * corrected / (tf.sqrt(velocity) + epsilon), read_value=False)
    steps.assign_add(1, read_value=False)
