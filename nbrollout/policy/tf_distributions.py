"""Each stochastic head's arithmetic in TensorFlow, for losses in the notebook. `samplers` has the workers' version."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nbrollout.policy.samplers import Choices

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_NODES = np.linspace(-6, 6, 97)
_NODE_WEIGHTS = np.exp(-0.5 * _NODES**2) / np.exp(-0.5 * _NODES**2).sum()


def rows_of(value: Any, shape: Sequence[int], name: str, dtype: Any) -> tuple[Any, Any]:
    """Merges the leading axes of `value` into one. It returns that tensor, and the sizes that those axes had."""
    # Converted straight to a tensor, a list of Python floats would be rounded to float32.
    tensor = tf.convert_to_tensor(value if tf.is_tensor(value) or hasattr(value, "numpy") else np.asarray(value))
    if tensor.shape.rank is None:
        raise ValueError(f"The rank of {name} is unknown. Give the tf.function an input_signature that has one.")
    lead = tensor.shape.rank - len(shape)
    if lead < 0 or not tensor.shape[lead:].is_compatible_with(shape):
        raise ValueError(f"{name} has shape {tensor.shape}, but must end in {tuple(shape)}, as one from the pool does.")
    sizes = [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape[:lead])]
    return tf.reshape(tf.cast(tensor, dtype), [-1, *shape]), sizes


def check_same_rows(name: str, sizes: Sequence[Any], expected: Sequence[Any]) -> None:
    own, other = ([size if isinstance(size, int) else None for size in each] for each in (sizes, expected))
    if not tf.TensorShape(own).is_compatible_with(other):
        raise ValueError(f"The leading axes of {name} are {tuple(own)}, but the observations' are {tuple(other)}.")


class Distribution:
    """What a head would sample from, for each of some observations. Results have the observations' leading axes."""

    def __init__(self, lead: Sequence[Any], action_shape: tuple[int, ...]) -> None:
        self._lead, self._action_shape = list(lead), action_shape
        self._value: Callable[[], Any]

    def log_prob(self, actions: Any) -> Any:
        """The log-probability of each action, summed over its dimensions like `extras["log_probs"]`."""
        rows, lead = rows_of(actions, self._action_shape, "actions", tf.float64)
        check_same_rows("actions", lead, self._lead)
        return self._shaped(self._log_prob(tf.reshape(rows, [-1, math.prod(self._action_shape)])))

    def entropy(self) -> Any:
        return self._shaped(self._entropy())

    def kl(self, other: "Distribution") -> Any:
        """The KL divergence from this distribution to another of the same head, for the same observations."""
        if type(other) is not type(self):
            raise TypeError(f"kl takes another result of the same head's distribution(), not {other!r:.80}.")
        check_same_rows("the other distribution", other._lead, self._lead)
        return self._shaped(self._kl(other))

    def value(self) -> Any:
        """The critic's values for the same observations. A network that is its own critic isn't run again."""
        return self._value()

    def _kl(self, other: Any) -> Any:
        raise NotImplementedError

    def _shaped(self, rows: Any, *shape: int) -> Any:
        return tf.reshape(rows, [*self._lead, *shape])

    def _log_prob(self, actions: Any) -> Any:
        raise NotImplementedError

    def _entropy(self) -> Any:
        raise NotImplementedError


class Discrete(Distribution):
    """The distribution of `Categorical` and `EpsilonGreedy`."""

    def __init__(self, lead: Sequence[Any], choices: Choices, scores: Any, *, from_logits: bool) -> None:
        super().__init__(lead, choices.shape)
        if not from_logits:
            # Without the inner `where`, the gradient at a probability of zero would be NaN.
            is_zero = tf.abs(scores) < 1e-37
            scores = tf.where(is_zero, -np.inf, tf.math.log(tf.where(is_zero, 1.0, scores)))
        self._parts = [tf.nn.log_softmax(scores[:, span]) for span in choices.spans]
        self._start = 0.0 if choices.start is None else np.ravel(choices.start).astype(np.float64)

    def _log_prob(self, actions: Any) -> Any:
        indices, total = actions - self._start, 0.0
        for number, part in enumerate(self._parts):
            is_taken = tf.equal(indices[:, number, None], np.arange(part.shape[1], dtype=np.float64))
            log_prob = tf.reduce_sum(tf.where(is_taken, part, 0.0), 1)
            total += tf.where(tf.reduce_any(is_taken, 1), log_prob, -np.inf)
        return total

    def _entropy(self) -> Any:
        return -sum(tf.reduce_sum(tf.exp(part) * tf.maximum(part, -1e4), 1) for part in self._parts)

    def _kl(self, other: Any) -> Any:
        pairs = [(p, tf.maximum(p, -1e4) - tf.maximum(q, -1e4)) for p, q in zip(self._parts, other._parts)]
        return sum(tf.reduce_sum(tf.exp(p) * difference, 1) for p, difference in pairs)


class Normal(Distribution):
    """The distribution of `Gaussian`."""

    def __init__(self, lead: Sequence[Any], shape: tuple[int, ...], mean: Any, log_std: Any) -> None:
        super().__init__(lead, shape)
        self._mean, self._log_std = mean, log_std + tf.zeros_like(mean)

    def sample(self, noise: Any) -> tuple[Any, Any]:
        """Actions and their log-probabilities, both differentiable, from standard normal noise shaped like actions."""
        rows, lead = rows_of(noise, self._action_shape, "noise", tf.float32)
        check_same_rows("noise", lead, self._lead)
        rows = tf.reshape(rows, [-1, math.prod(self._action_shape)])
        actions, log_slopes = self._squashed(self._mean + tf.exp(self._log_std) * rows)
        return self._shaped(actions, *self._action_shape), self._shaped(self._density(rows, log_slopes))

    def _squashed(self, unbounded: Any) -> tuple[Any, Any]:
        """Maps a sample to an action, and gives the log of that mapping's slope."""
        return unbounded, 0.0

    def _density(self, noise: Any, log_slopes: Any) -> Any:
        return tf.reduce_sum(-0.5 * tf.square(noise) - self._log_std - _HALF_LOG_TWO_PI - log_slopes, 1)

    def _log_prob(self, actions: Any) -> Any:
        unbounded = tf.cast(actions, tf.float32)
        return self._density((unbounded - self._mean) * tf.exp(-self._log_std), self._squashed(unbounded)[1])

    def _entropy(self) -> Any:
        return tf.reduce_sum(self._log_std + 0.5 + _HALF_LOG_TWO_PI, 1)

    def _kl(self, other: Any) -> Any:
        """Squashing both through the same tanh doesn't change it."""
        log_ratio, distance = self._log_std - other._log_std, (self._mean - other._mean) * tf.exp(-other._log_std)
        return tf.reduce_sum(0.5 * (tf.exp(2 * log_ratio) + tf.square(distance) - 1) - log_ratio, 1)


class SquashedNormal(Normal):
    """The distribution of `SquashedGaussian`."""

    def __init__(
        self, lead: Sequence[Any], shape: tuple[int, ...], mean: Any, log_std: Any, bounds: Sequence[np.ndarray]
    ) -> None:
        super().__init__(lead, shape, mean, log_std)
        self._middle, self._half_width = bounds

    def _squashed(self, unbounded: Any) -> tuple[Any, Any]:
        middle, half_width = self._middle.astype(np.float32), self._half_width.astype(np.float32)
        # log(1 - tanh²) in a form that stays finite where tanh rounds to 1.
        log_slopes = 2 * (math.log(2) - unbounded - tf.nn.softplus(-2 * unbounded)) + np.log(half_width)
        return tf.tanh(unbounded) * half_width + middle, log_slopes

    def _log_prob(self, actions: Any) -> Any:
        # An action that was rounded onto a bound counts as the nearest that float32 can tell from it.
        inside = tf.clip_by_value((actions - self._middle) / self._half_width, -1 + 2.0**-25, 1 - 2.0**-25)
        return super()._log_prob(tf.atanh(inside))

    def _entropy(self) -> Any:
        """There is no closed form for the mean log-slope, so it is integrated on a grid."""
        unbounded = self._mean + tf.exp(self._log_std) * _NODES.astype(np.float32)[:, None, None]
        log_slopes = tf.reduce_sum(self._squashed(unbounded)[1], 2)
        return super()._entropy() + tf.reduce_sum(log_slopes * _NODE_WEIGHTS.astype(np.float32)[:, None], 0)
