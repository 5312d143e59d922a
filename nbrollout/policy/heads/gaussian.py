"""`Gaussian`, the head that samples Box actions around a mean."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from nbrollout.core import validation
from nbrollout.engines import matching
from nbrollout.engines.base import ExportOps, NetworkOutput, Tensor
from nbrollout.engines.weights import is_trainable, value_of
from nbrollout.policy.heads.base import StochasticHead
from nbrollout.policy.heads.distributions import Distribution, LossContext
from nbrollout.policy.heads.readings import ActionOutputs, is_float_box
from nbrollout.policy.heads.samplers import EntryRule, PartChoice, Sampler, given_entry
from nbrollout.policy.heads.settings import Setting, plain
from nbrollout.policy.normalization import RunningNorm

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_HINTS_AT_VALUE = r"(?i)value|critic|baseline|^v[f_]?$"
_LOG_STD_NAME = r"(?i)log_?(std|sigma|scale)"
_DEVIATION_NAME = r"(?i)std|sigma|scale|variance|(^|_|log)var($|_)"


class _DefaultLogStd(float):
    """The default `log_std`. Its own type tells it apart from a 0.0 that the user passed on purpose."""


DEFAULT_LOG_STD = _DefaultLogStd(0.0)


class LogStd(Setting):
    """The log of the standard deviation. As plain data, it is None if the user didn't give it."""

    name = "log_std"
    is_trainable = True

    def read(self, value: Any) -> np.ndarray | None:
        if isinstance(value, _DefaultLogStd):
            return None
        array = value_of(value)
        if array.dtype.kind not in "iuf":
            raise TypeError(f"log_std must be a number, an array or a variable, not {value!r:.80}.")
        if not np.isfinite(array).all():
            raise ValueError(f"log_std holds NaN or infinity: {array}. If it is trained, lower the learning rate.")
        return array.astype(np.float64)

    def loaded(self, saved: Any, own: Any, *, is_trained: bool | None) -> Any:
        array = None if saved is None else self.read(saved)
        # A file of format 1 may hold a log_std that was never used, because its network gave one.
        return DEFAULT_LOG_STD if array is None or is_trained is False else array[()]

    def described(self, value: Any) -> dict[str, Any]:
        """A number has the same text as the variable that a learner makes from it."""
        flat = np.ravel(value_of(value)).astype(np.float32)
        return {
            "log_std": flat[0] if (flat == flat[0]).all() else list(flat),
            "log_std.trainable": is_trainable(value),
        }

    def spread(self, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        """The setting, as plain data, with an entry for each dimension of an action of this shape."""
        given = None if value is None else self.read(value)
        if given is None:
            return np.zeros(math.prod(shape))
        if given.size not in (1, math.prod(shape)):
            raise ValueError(f"log_std has shape {given.shape}, but it must be one number or have shape {shape}.")
        return np.broadcast_to(given.ravel(), math.prod(shape)).copy()


LOG_STD = LogStd()


class Persistence(Setting):
    """The correlation of an env's noise from one step to the next."""

    name = "persistence"
    is_users_choice = True
    default = 0.0
    is_in_losses = False

    def read(self, value: Any) -> float:
        return validation.number("persistence", plain(value), least=0, most=1)

    def loaded(self, saved: Any, own: Any, *, is_trained: bool | None) -> Any:
        """A file of format 1 has none."""
        return self.read(own if saved is None else saved)


_PERSISTENCE = Persistence()


class GaussianHead(StochasticHead):
    """What `Gaussian` and `SquashedGaussian` share."""

    _SETTINGS = (LOG_STD, _PERSISTENCE)

    def __init__(
        self,
        net: Any,
        log_std: Any = DEFAULT_LOG_STD,
        *,
        critic: Any = None,
        state: Any = None,
        normalize: RunningNorm | None = None,
        persistence: float = 0.0,
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        self.log_std = log_std
        self.persistence = persistence
        self._read_settings()

    @classmethod
    def _settle(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> dict[str, Any]:
        return {"output_order": _order_of_mean_and_log_std(settings["log_std"], outputs)}


class Gaussian(GaussianHead):
    """A policy that samples Box actions around a network's output. The env gets them clipped to its bounds.

    Args:
        net: A Keras model, a `tf.Module`, a `torch.nn.Module` or an `nbr.NumpyMLP` that gives the mean.
        log_std: The log of the standard deviation: a number, an array or a variable. Leave it out if the network gives
            its own, either as a second output or as the second half of an output that is twice as wide as the action.
        critic: A network from an observation to one value. With it, a batch has `extras["values"]` and
            `extras["next_values"]`. It may be `net` itself, if that gives the value as its last output.
        state: For a recurrent network, one env's initial state, such as `np.zeros(32)`. The network then maps
            `[observations, state]` to `[output, new_state]`.
        normalize: An `nbr.RunningNorm` that scales observations before the network and the critic see them.
        persistence: The correlation, from 0 to 1, of an env's noise from one step to the next. With 0.9, exploration
            keeps one direction for about ten steps. Each sample stays standard normal, and an episode starts afresh.

    Raises:
        TypeError: `net` or `critic` is no network, or another argument has the wrong type.
        ValueError: `log_std` holds NaN or infinity, or `persistence` is out of range.

    Example:
        >>> policy = nbr.Gaussian(nbr.NumpyMLP([3, 32, 1], seed=0), log_std=-0.5)
        >>> with nbr.RolloutPool("Pendulum-v1", policy, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> batch.actions.shape
        (5, 2, 1)
    """

    _LEARNERS = "ppo or trpo"

    @classmethod
    def _sampler(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> Sampler:
        return GaussianSampler.fitted(settings, outputs)


def _order_of_mean_and_log_std(log_std: np.ndarray | None, outputs: ActionOutputs) -> list[int] | None:
    """The indices of the two, if the network gives them as two outputs."""
    if not isinstance(outputs.space, spaces.Box):
        return None
    size = math.prod(outputs.space.shape)
    labels = [output.label for output in outputs.each]
    if outputs.widths == [size] and re.search(_LOG_STD_NAME, labels[0]):
        raise ValueError(f"The network's output {labels[0]!r} would be read as the mean. Return the mean too.")
    if outputs.widths not in ([2 * size], [size, size]):
        return None
    order = None
    if len(labels) == 2:
        is_reversed = re.search(_DEVIATION_NAME, labels[0]) and not re.search(_DEVIATION_NAME, labels[1])
        order = [1, 0] if is_reversed else [0, 1]
        _check_log_std(outputs.each[order[1]])
    # A log_std of 0 is the default, so it tells against the network's own only if that may be something else.
    may_be_a_value = order is not None and not re.search(_LOG_STD_NAME, labels[order[1]])
    if log_std is not None and (log_std.any() or may_be_a_value):
        part = "its second output" if len(labels) == 2 else "the second half of its output"
        raise ValueError(
            f"The head was given log_std, but the network gives one too: {part}. Leave log_std out; or, to use "
            "it, make the network give only the mean. If that output is a value, pass the same network as critic= too."
        )
    return order


def _check_log_std(output: NetworkOutput) -> None:
    if re.search(_LOG_STD_NAME, output.label):
        return
    if re.search(_HINTS_AT_VALUE, output.label):
        doubt = "its name suggests a value. For that, give it one unit and pass the same network as critic= too"
    elif re.search(_DEVIATION_NAME, output.label):
        doubt = "its name suggests the deviation itself. Return the logarithm"
    elif output.made_positive_by:
        doubt = f"it ends in {output.made_positive_by}, as the deviation itself would. Return the logarithm"
    elif matching.keys_of(output.path):
        doubt = "a dict has no order that would say so. Return [mean, log_std]"
    else:
        return
    name = f"output {output.label!r}" if output.label else "second output"
    raise ValueError(
        f"The network's {name} would be read as the log of the standard deviation, but {doubt}. If it is the log-std, "
        "name it log_std, or return a dict with the keys mean and log_std."
    )


@dataclass(frozen=True)
class GaussianSampler(Sampler):
    """Samples around the network's output."""

    shape: tuple[int, ...]
    dtype: np.dtype
    log_std: np.ndarray | None
    """None where the network gives it."""
    std: np.ndarray | None
    is_mean_last: bool
    """Whether the network gives its log-std before the mean."""
    persistence: float = 0.0
    draw = staticmethod(np.random.Generator.standard_normal)
    has_log_probs = True

    @classmethod
    def fitted(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> "GaussianSampler":
        space = outputs.space
        if not is_float_box(space):
            raise outputs.wrong_space("a Box of floats")
        size = math.prod(space.shape)
        dtype = np.dtype(space.dtype)
        persistence = _PERSISTENCE.read(settings.get("persistence", 0.0))
        if outputs.widths == [size]:
            log_std = LOG_STD.spread(settings["log_std"], space.shape)
            return cls(space.shape, dtype, log_std, np.exp(log_std), is_mean_last=False, persistence=persistence)
        if outputs.widths not in ([2 * size], [size, size]):
            raise outputs.wrong_shape(
                f"{(None, *space.shape)} for the mean, or {(None, 2 * size)} for mean and log-std"
            )
        is_mean_last = settings.get("output_order") == [1, 0]
        return cls(space.shape, dtype, None, None, is_mean_last=is_mean_last, persistence=persistence)

    @property
    def noise_width(self) -> int:
        return math.prod(self.shape)

    @property
    def trainable_settings(self) -> dict[str, np.ndarray]:
        return {} if self.log_std is None else {"log_std": self.log_std.reshape(self.shape)}

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        return [self._sample(output, noise).astype(self.dtype).reshape(-1, *self.shape)]

    def _sample(self, output: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        if self.std is not None:
            return output if noise is None else noise * self.std + output
        mean, log_std = self._halves(output)
        return mean if noise is None else noise * np.exp(log_std.astype(np.float64)) + mean

    def entry_rule(self, *, is_noisy: bool) -> EntryRule:
        return EntryRule(sampled_entry if is_noisy else given_entry, self._entries)

    @cached_property
    def _entries(self) -> np.ndarray:
        """For each entry: the columns of its mean, its noise and its log-std; and its deviation, if that is known."""
        own = np.arange(self.noise_width)
        if self.std is not None:
            return np.stack([own, own, own, self.std], 1)
        (mean,), (log_std,) = self._halves(np.arange(2 * len(own))[None])
        return np.stack([mean, own, log_std, np.full(len(own), np.nan)], 1)

    def _halves(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log-std in an output that holds both. It may be an array or a tensor."""
        first = output[:, : self.noise_width]
        second = output[:, self.noise_width :]
        return (second, first) if self.is_mean_last else (first, second)

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: list[np.ndarray]) -> np.ndarray:
        return self._log_densities(output, noise).sum(1)

    def _log_densities(self, output: np.ndarray, noise: np.ndarray) -> np.ndarray:
        log_std = self._halves(output)[1].astype(np.float64) if self.log_std is None else self.log_std
        return -0.5 * noise**2 - log_std - _HALF_LOG_TWO_PI

    def describe(self, output: np.ndarray) -> list[PartChoice]:
        output = output.astype(np.float64)
        mean, log_std = self._halves(output) if self.log_std is None else (output, self.log_std)
        return [PartChoice(mean=mean, std=np.broadcast_to(np.exp(log_std), mean.shape))]

    def likeliest(self, ops: ExportOps, output: Tensor) -> list[Tensor]:
        return [self._halves(output)[0] if self.log_std is None else output]

    def distribution(self, context: LossContext, output: Tensor, settings: Mapping[str, Any]) -> Distribution:
        return Normal(context, self.shape, *self._mean_and_log_std(context, output, settings))

    def _mean_and_log_std(
        self, context: LossContext, output: Tensor, settings: Mapping[str, Any]
    ) -> tuple[Tensor, Tensor]:
        if self.log_std is None:
            return self._halves(output)
        return output, context.ops.reshape(context.ops.tensor(settings["log_std"]), [-1])


def sampled_entry(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    std = np.exp(output[int(settings[2])]) if math.isnan(settings[3]) else settings[3]
    return noise[int(settings[1])] * std + output[int(settings[0])]


class Normal(Distribution):
    """A Gaussian whose dimensions are independent."""

    def __init__(self, context: LossContext, shape: tuple[int, ...], mean: Tensor, log_std: Tensor) -> None:
        super().__init__(context)
        self._shape = shape
        self._mean = mean
        self._log_std = log_std + context.ops.zeros_like(mean)

    def sample(self, noise: Any) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities, both differentiable, from standard normal noise shaped like actions."""
        context = self._context
        rows = context.rows(noise, self._shape, "noise", "float32")
        actions, log_slopes = self._as_action(self._mean + self._ops.exp(self._log_std) * rows)
        return context.shaped(actions, *self._shape), context.shaped(self._density(rows, log_slopes))

    def _as_action(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """Maps a sample to an action, and gives the log of that mapping's slope."""
        return sample, 0.0

    def _as_sample(self, actions: Tensor) -> Tensor:
        """The reverse of `_as_action`, in float64."""
        return actions

    def _density(self, noise: Tensor, log_slopes: Tensor) -> Tensor:
        return self._ops.sum(-0.5 * self._ops.square(noise) - self._log_std - _HALF_LOG_TWO_PI - log_slopes, 1)

    def _log_prob(self, actions: Any, name: str) -> Tensor:
        sample = self._ops.tensor(self._as_sample(self._context.rows(actions, self._shape, name, "float64")))
        return self._density((sample - self._mean) * self._ops.exp(-self._log_std), self._as_action(sample)[1])

    def _entropy(self) -> Tensor:
        return self._ops.sum(self._log_std + 0.5 + _HALF_LOG_TWO_PI, 1)

    def _kl(self, other: Self) -> Tensor:
        """It holds for any `_as_action`, because mapping both distributions alike doesn't change their divergence."""
        ops = self._ops
        log_ratio = self._log_std - other._log_std
        distance = (self._mean - other._mean) * ops.exp(-other._log_std)
        return ops.sum(0.5 * (ops.exp(2 * log_ratio) + ops.square(distance) - 1) - log_ratio, 1)
