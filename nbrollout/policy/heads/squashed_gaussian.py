"""`SquashedGaussian`, the head whose Gaussian samples go through tanh to a Box's bounds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.engines.base import ExportOps, Tensor
from nbrollout.policy.heads.distributions import Distribution, LossContext
from nbrollout.policy.heads.gaussian import GaussianHead, GaussianSampler, Normal, sampled_entry
from nbrollout.policy.heads.readings import ActionOutputs
from nbrollout.policy.heads.samplers import EntryRule, PartChoice, Sampler, given_entry

_NODES = np.linspace(-6, 6, 97)
_NODE_WEIGHTS = np.exp(-0.5 * _NODES**2) / np.exp(-0.5 * _NODES**2).sum()
_FARTHEST_IMITATED = 0.995
"""How far toward a bound an imitated action may lie. Before tanh, the bound itself is infinitely far away, so actions
on it would outweigh all others, and leave the network where tanh has no slope for later training."""


class SquashedGaussian(GaussianHead):
    """A Gaussian policy whose samples go through tanh, and are then stretched to the Box's bounds. SAC uses it.

    Args:
        net: A Keras model, a `tf.Module`, a `torch.nn.Module` or an `nbr.NumpyMLP` that gives the mean, before tanh.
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
        >>> policy = nbr.SquashedGaussian(nbr.NumpyMLP([3, 32, 1], seed=0), log_std=2.0)
        >>> with nbr.RolloutPool("Pendulum-v1", policy, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> bool(abs(batch.actions).max() <= 2)
        True
    """

    _LEARNERS = "sac, ppo or trpo"

    @classmethod
    def _sampler(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> Sampler:
        unsquashed = GaussianSampler.fitted(settings, outputs)
        space = outputs.space
        low = space.low.astype(np.float64).ravel()
        high = space.high.astype(np.float64).ravel()
        if not space.is_bounded() or (low >= high).any():
            raise ValueError(f"SquashedGaussian needs finite bounds with low < high, unlike {space}. Use nbr.Gaussian.")
        return SquashedSampler(**vars(unsquashed), middle=(high + low) / 2, half_width=(high - low) / 2)


@dataclass(frozen=True, kw_only=True)
class SquashedSampler(GaussianSampler):
    """Puts a Gaussian sample through tanh, and stretches that over the Box."""

    middle: np.ndarray
    half_width: np.ndarray

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        actions = np.tanh(self._sample(output, noise), dtype=np.float64) * self.half_width + self.middle
        return [actions.astype(self.dtype).reshape(-1, *self.shape)]

    def entry_rule(self, *, is_noisy: bool) -> EntryRule:
        settings = np.column_stack([self._entries, self.half_width, self.middle])
        return EntryRule(_squashed_sample if is_noisy else _squashed_mean, settings)

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: list[np.ndarray]) -> np.ndarray:
        # This is log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
        size = np.abs(self._sample(output, noise))
        log_slopes = 2 * (math.log(2) - size - np.log1p(np.exp(-2 * size))) + np.log(self.half_width)
        return (self._log_densities(output, noise) - log_slopes).sum(1)

    def describe(self, output: np.ndarray) -> list[PartChoice]:
        return [part._replace(bounds=(self.middle, self.half_width)) for part in super().describe(output)]

    def likeliest(self, ops: ExportOps, output: Tensor) -> list[Tensor]:
        (mean,) = super().likeliest(ops, output)
        return [ops.tanh(mean) * self.half_width.astype(np.float32) + self.middle.astype(np.float32)]

    def distribution(self, context: LossContext, output: Tensor, settings: Mapping[str, Any]) -> Distribution:
        return SquashedNormal(context, self, *self._mean_and_log_std(context, output, settings))

    def imitation_loss(self, context: LossContext, output: Tensor, settings: Mapping[str, Any], actions: Any) -> Tensor:
        ops = context.ops
        low = ops.tensor(self.middle - _FARTHEST_IMITATED * self.half_width, "float64")
        high = ops.tensor(self.middle + _FARTHEST_IMITATED * self.half_width, "float64")
        inside = ops.clip(context.rows(actions, self.shape, "actions", "float64"), low, high)
        return super().imitation_loss(context, output, settings, context.shaped(inside, *self.shape))


class SquashedNormal(Normal):
    """The distribution of a Gaussian's samples after tanh and the stretch to a Box."""

    def __init__(self, context: LossContext, sampler: SquashedSampler, mean: Tensor, log_std: Tensor) -> None:
        super().__init__(context, sampler.shape, mean, log_std)
        self._middle = sampler.middle
        self._half_width = sampler.half_width

    def _as_action(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        ops = self._ops
        log_half_width = ops.tensor(np.log(self._half_width.astype(np.float32)))
        # This is log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
        log_slopes = 2 * (math.log(2) - sample - ops.softplus(-2 * sample)) + log_half_width
        return ops.tanh(sample) * ops.tensor(self._half_width) + ops.tensor(self._middle), log_slopes

    def _as_sample(self, actions: Tensor) -> Tensor:
        ops = self._ops
        shares = (actions - ops.tensor(self._middle, "float64")) / ops.tensor(self._half_width, "float64")
        # An action that was rounded onto a bound counts as the nearest that float32 can tell from it.
        return ops.atanh(ops.clip(shares, -1 + 2.0**-25, 1 - 2.0**-25))

    def _entropy(self) -> Tensor:
        """There is no closed form for the mean log-slope, so it is integrated on a grid."""
        ops = self._ops
        samples = self._mean + ops.exp(self._log_std) * ops.tensor(_NODES[:, None, None])
        log_slopes = ops.sum(self._as_action(samples)[1], 2)
        return super()._entropy() + ops.sum(log_slopes * ops.tensor(_NODE_WEIGHTS[:, None]), 0)


def _squashed_sample(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    return np.tanh(sampled_entry(output, noise, settings)) * settings[4] + settings[5]


def _squashed_mean(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    return np.tanh(given_entry(output, noise, settings)) * settings[4] + settings[5]
