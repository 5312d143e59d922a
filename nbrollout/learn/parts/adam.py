"""Adam for small networks, with the moments of all weights in two vectors.

Keras has two variables for each weight, and XLA then compiles and runs a few kernels for each of those. Keras also
traces its step anew for every optimizer, whereas this one is traced once for all networks of one shape.
"""

import itertools
import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from nbrollout.core import shortcuts
from nbrollout.engines.weights import flat_size
from nbrollout.learn.parts.gradients import clipped
from nbrollout.learn.parts.kernels import joined
from nbrollout.policy.heads.samplers import spans_of

_NUMBERS = ("beta_1", "beta_2", "epsilon")
_WITHOUT_EFFECT = ("name", "learning_rate", "ema_momentum")
_MAX_SIZE = 1 << 16
"""With more numbers, joining the gradients costs a step more than it saves."""


def fits(optimizer: Any, weights: Sequence[Any]) -> bool:
    """Whether a `FlatAdam` can take the place of this Keras optimizer."""
    config = optimizer.get_config()
    has_options = any(value for name, value in config.items() if name not in (*_NUMBERS, *_WITHOUT_EFFECT))
    if type(optimizer) is not keras.optimizers.Adam or has_options or tf.distribute.has_strategy():
        return False
    return all(map(_is_plain, weights)) and 0 < flat_size(weights) <= _MAX_SIZE


class FlatAdam:
    """Takes the place of a Keras Adam that was built for these weights, also in a checkpoint."""

    built = True
    stands_for = keras.optimizers.Adam

    def __init__(self, unbuilt: Any, weights: Sequence[Any]) -> None:
        self.iterations = unbuilt.iterations
        self.learning_rate = unbuilt.learning_rate
        self.get_config = unbuilt.get_config
        self._numbers = {name: float(getattr(unbuilt, name)) for name in _NUMBERS}
        self._weights = list(weights)
        # As in Keras, a weight that is listed twice uses the last of its places.
        self._places = {id(weight): place for place, weight in enumerate(weights)}
        sizes = [math.prod(each.shape) for each in weights]
        self._moments = [tf.Variable(np.zeros(sum(sizes), np.float32), trainable=False) for _ in range(2)]
        self.variables = list(unbuilt.variables)
        for weight, span in zip(weights, spans_of(sizes)):
            for name, moment in zip(("momentum", "velocity"), self._moments):
                self.variables.append(_Share(f"adam/{weight.name}_{name}", moment, span, tuple(weight.shape)))

    def form(self) -> tuple[tuple[float, ...], list[Any]]:
        """The numbers that are constants in a step's graph, and its own variables there."""
        return tuple(self._numbers.values()), [*self._moments, self.iterations, self.learning_rate]

    def apply_gradients(self, pairs: Sequence[tuple[Any, Any]], max_norm: Any = None) -> None:
        """Takes pairs of a dense gradient and its weight. `max_norm` is a variable that limits their global norm."""
        given = {self._places[id(weight)]: gradient for gradient, weight in pairs if gradient is not None}
        if not given:
            raise ValueError("No weight has a gradient. The loss must be computed from them, inside the tape.")
        if missing := [weight.name for gradient, weight in pairs if gradient is None]:
            warnings.warn(f"The loss doesn't depend on the weights {missing}, so they stay as they are.", stacklevel=3)
        gradient = _flat([given.get(place) for place in range(len(self._weights))], self._weights)
        if max_norm is not None:
            (gradient,) = clipped([gradient], max_norm)
        arguments = {
            "gradient": gradient,
            "moves": [place in given for place in range(len(self._weights))],
            "weights": list(map(_variable, self._weights)),
            "moments": self._moments,
            "steps": self.iterations.value,
            "rate": self.learning_rate.value,
            **self._numbers,
        }
        step = _step
        if shortcuts.REUSED_TRACES.is_on:
            shortcuts.REUSED_TRACES.uses += 1
            # Calling `_traced_step` itself would log a warning after a few networks of different shapes.
            step = _traced_step.get_concrete_function(**arguments)
        joined(partial(step, **arguments), gradient.shape[0])
        for gradient, weight in pairs:
            if gradient is not None and weight.constraint is not None:
                weight.assign(weight.constraint(weight))


class _Share:
    """One weight's part of a vector of moments. It is read and assigned like an array."""

    def __init__(self, path: str, moment: Any, span: slice, shape: tuple[int, ...]) -> None:
        self.name = path
        self.path = path
        self.shape = shape
        self._moment = moment
        self._span = span

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._moment.numpy()[self._span].reshape(self.shape), dtype)

    def __setitem__(self, where: Any, value: np.ndarray) -> None:
        whole = self._moment.numpy()
        whole[self._span].reshape(self.shape)[where] = value
        self._moment.assign(whole)


def _variable(weight: Any) -> Any:
    return weight.value if isinstance(weight, keras.Variable) else weight


def _is_plain(weight: Any) -> bool:
    variable = _variable(weight)
    if not isinstance(variable, tf.Variable) or isinstance(variable, tf.distribute.DistributedValues):
        return False
    return variable.dtype == tf.float32 and not getattr(weight, "overwrite_with_gradient", False)


def _flat(gradients: Sequence[Any], weights: Sequence[Any]) -> Any:
    """All gradients in one vector, with zeros for any that is None."""
    sizes = [math.prod(weight.shape) for weight in weights]
    parts = [tf.zeros(size) if each is None else tf.reshape(each, [size]) for each, size in zip(gradients, sizes)]
    return tf.concat([tf.cast(each, tf.float32) for each in parts], 0)


def _step(
    *,
    gradient: Any,
    moves: list[bool],
    weights: list[Any],
    moments: list[Any],
    steps: Any,
    rate: Any,
    beta_1: float,
    beta_2: float,
    epsilon: float,
) -> None:
    """Section 2 of Kingma and Ba (2015), in the form that corrects the rate for the moments' bias.

    A weight for which `moves` is False stays as it is, and so do its moments.
    """
    sizes = [math.prod(weight.shape) for weight in weights]
    shares: Any = 1.0 if all(moves) else np.repeat(moves, sizes).astype(np.float32)
    momentum, velocity = moments
    momentum.assign_add((gradient - momentum) * (shares * (1 - beta_1)), read_value=False)
    velocity.assign_add((tf.square(gradient) - velocity) * (shares * (1 - beta_2)), read_value=False)
    count = tf.cast(steps + 1, tf.float32)
    corrected = rate * tf.sqrt(1 - tf.pow(beta_2, count)) / (1 - tf.pow(beta_1, count))
    changes = tf.split(momentum * corrected / (tf.sqrt(velocity) + epsilon), sizes)
    for weight, change in itertools.compress(zip(weights, changes), moves):
        weight.assign_sub(tf.reshape(change, weight.shape), read_value=False)
    steps.assign_add(1, read_value=False)


# Variables that are arguments count only by their shapes and types, so a new network's need no new trace.
_traced_step = tf.function(_step, autograph=False)
