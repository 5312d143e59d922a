"""Heads: how a network's output becomes an action."""

import math
from typing import Any

import numpy as np

from nbrollout.policy import head_config
from nbrollout.policy.networks import assign, checked_network, trainable_weights
from nbrollout.policy.normalization import RunningNorm
from nbrollout.policy.samplers import Sampler


class Head:
    """What all heads share. Every attribute may be changed between calls of a pool."""

    def __init__(
        self, net: Any, *, critic: Any = None, state: Any = None, normalize: RunningNorm | None = None
    ) -> None:
        self.net = checked_network("net", net)
        self.critic = None if critic is None else checked_network("critic", critic)
        self.state = state
        if normalize is not None and not isinstance(normalize, RunningNorm):
            raise TypeError(f"normalize must be an nbr.RunningNorm(), not {normalize!r:.80}.")
        self.normalize = normalize
        self.observation_space: Any = None
        self.action_space: Any = None
        """Both are set by the pool that last used this head."""

    def value(self, observations: Any, state: Any = None) -> Any:
        """The critic's values as a differentiable tensor, for raw observations with any leading axes."""
        from nbrollout.policy import tf_heads

        return tf_heads.value(self, observations, state)

    def get_flat(self) -> np.ndarray:
        """The network's trainable weights, raveled in order: one row of `evaluate`'s candidates."""
        parts = [np.ravel(each if isinstance(each, np.ndarray) else each.numpy()) for each in self._built_weights()]
        return np.concatenate(parts) if parts else np.zeros(0, np.float32)

    def set_flat(self, vector: Any) -> None:
        """The reverse of `get_flat`."""
        weights, vector = self._built_weights(), np.asarray(vector)
        sizes = [math.prod(weight.shape) for weight in weights]
        if vector.shape != (sum(sizes),):
            raise ValueError(f"This network takes a vector of shape ({sum(sizes)},), not {vector.shape}.")
        if not np.isfinite(vector).all():
            raise ValueError("The vector holds NaN or infinity. The network was left as it was.")
        parts = np.split(vector, np.cumsum(sizes)[:-1])
        try:
            assign(weights, parts)
        except KeyboardInterrupt:  # Half of one network and half of another would be neither.
            assign(weights, parts)
            raise

    def _sampler(self, fit: head_config.SamplerFactory) -> Sampler:
        """The arithmetic that workers are to run, with the head's settings as they are now."""
        raise NotImplementedError

    def _built_weights(self) -> list[Any]:
        weights = trainable_weights(self.net)
        if not weights and not getattr(self.net, "built", True):
            raise ValueError("This network has no weights yet. Give it a keras.Input, or make a pool with it first.")
        return weights

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.net!r})"


class _StochasticHead(Head):
    """These methods take raw observations with any leading axes, and work in a `GradientTape` and a `tf.function`.

    A recurrent head also takes each row's `state`, which is `batch.extras["state"]`.
    """

    def distribution(self, observations: Any, state: Any = None) -> Any:
        """One pass of the network, with `log_prob(actions)`, `entropy()` and, for Gaussians, `sample(noise)`."""
        from nbrollout.policy import tf_heads

        return tf_heads.distribution(self, observations, state)

    def log_prob(self, observations: Any, actions: Any, state: Any = None) -> Any:
        """What `extras["log_probs"]` would be under the present weights, as a differentiable tensor."""
        return self.distribution(observations, state).log_prob(actions)

    def entropy(self, observations: Any, state: Any = None) -> Any:
        """The entropy of the action for each observation, as a differentiable tensor."""
        return self.distribution(observations, state).entropy()


class Categorical(_StochasticHead):
    """Samples Discrete actions from logits. For MultiDiscrete, the network gives each part's logits in turn.

    The output counts as probabilities if the network ends in softmax, masked or not, or if `from_logits` is False.
    An action whose logit is -inf, or whose probability is 0, is never taken.
    """

    def __init__(
        self,
        net: Any,
        from_logits: bool | None = None,
        *,
        critic: Any = None,
        state: Any = None,
        normalize: RunningNorm | None = None,
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        if from_logits not in (None, True, False):
            raise TypeError(f"from_logits must be True, False or None, not {from_logits!r:.80}.")
        self.from_logits = from_logits

    def _sampler(self, fit: head_config.SamplerFactory) -> Sampler:
        return fit.categorical(self.from_logits)


class _GaussianHead(_StochasticHead):
    def __init__(
        self,
        net: Any,
        log_std: Any = head_config.DEFAULT_LOG_STD,
        *,
        critic: Any = None,
        state: Any = None,
        normalize: RunningNorm | None = None,
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        self.log_std = log_std
        head_config.read_log_std(log_std)


class Gaussian(_GaussianHead):
    """Samples Box actions around the network's mean. The env gets them clipped to its bounds.

    `log_std` is a number, an array or a variable. The network may give its own instead: as a second output, or as
    the second half of one that is twice as wide as the action.
    """

    def _sampler(self, fit: head_config.SamplerFactory) -> Sampler:
        return fit.gaussian(self.log_std, squashed=False)


class SquashedGaussian(_GaussianHead):
    """A `Gaussian` whose samples go through tanh and are then stretched to the Box's bounds."""

    def _sampler(self, fit: head_config.SamplerFactory) -> Sampler:
        return fit.gaussian(self.log_std, squashed=True)


class EpsilonGreedy(_StochasticHead):
    """Takes the action with the highest value; or, with probability `epsilon`, any whose value isn't -inf."""

    def __init__(
        self, net: Any, epsilon: float, *, critic: Any = None, state: Any = None, normalize: RunningNorm | None = None
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        self.epsilon = epsilon
        head_config.read_epsilon(epsilon)

    def _sampler(self, fit: head_config.SamplerFactory) -> Sampler:
        return fit.epsilon_greedy(self.epsilon)


class Deterministic(Head):
    """Takes the best-scoring discrete action, or takes the network's output as the action."""

    def _sampler(self, fit: head_config.SamplerFactory) -> Sampler:
        return fit.deterministic()
