"""The public heads, in the notebook. A head says how a network's output becomes an action."""

import math
import os
from typing import Any

import numpy as np

from nbrollout.errors import warn
from nbrollout.policy import head_config, snapshots
from nbrollout.policy import saved as policy_file
from nbrollout.policy.engines.base import assign_flat
from nbrollout.policy.engines.registry import engine_for
from nbrollout.policy.frozen import FrozenPolicy
from nbrollout.policy.local_head import LocalHead
from nbrollout.policy.masks import checked_name
from nbrollout.policy.normalization import RunningNorm


class Head:
    """What all heads share. Every attribute may be changed between the calls of a pool, and the workers follow."""

    _KIND: str
    """The name of the built-in head, also in a subclass of it."""
    _SETTINGS: tuple[str, ...]
    """The attributes that only this kind of head has."""
    mask: str | None = None

    def __init__(
        self, net: Any, *, critic: Any = None, state: Any = None, normalize: RunningNorm | None = None
    ) -> None:
        engine_for(net)
        if critic is not None:
            engine_for(critic, "critic")
        self.net, self.critic, self.state = net, critic, state
        if normalize is not None and not isinstance(normalize, RunningNorm):
            raise TypeError(f"normalize must be an nbr.RunningNorm(), not {normalize!r:.80}.")
        self.normalize = normalize
        self.observation_space: Any = None
        self.action_space: Any = None
        """Both spaces are set by the pool that last used this head. `log_prob` and `value` need them."""

    def __call__(self, observation: Any, *, deterministic: bool = False, mask: Any = None, state: Any = None) -> Any:
        """Chooses an action as a pool's worker would. Samples come from NumPy's global generator.

        Args:
            observation: One raw observation, or a batch of them with leading axes.
            deterministic: Take the likeliest action, without sampling.
            mask: For discrete actions, an array with 1 for each legal action and 0 for the others. A policy
                whose `mask=` is a key of the observation finds it there; any other with `mask=` must be given it.
            state: For a recurrent policy, the state that the last call returned. None starts an episode.

        Returns:
            An action that is ready for `env.step`, or a batch of them. A recurrent policy returns `(action, state)`.

        Raises:
            ValueError: The observation, the mask or the state has the wrong shape; or the head has not been in a
                pool, and so doesn't know its spaces.
            FloatingPointError: The network gave NaN, or ruled out every action.

        Example:
            >>> import gymnasium
            >>> policy = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
            >>> nbr.RolloutPool("CartPole-v1", policy).close()  # A pool tells the head its spaces.
            >>> env = gymnasium.make("CartPole-v1")
            >>> observation, info = env.reset(seed=0)
            >>> observation, reward, *rest = env.step(policy(observation, deterministic=True))
        """
        local = LocalHead.of(self)
        return local.caller(*local.actor(self), observation, deterministic, mask, state)

    def frozen(self) -> FrozenPolicy:
        """Copies the head as it is now. Later training doesn't change the copy.

        Returns:
            A `FrozenPolicy`, which is called like the head but is faster and needs no TensorFlow.

        Raises:
            ValueError: LiteRT can't run the network, or the head doesn't know its spaces yet.
            FloatingPointError: The weights hold NaN.
        """
        saved = snapshots.capture(self)
        if saved.actor.graph is None:
            raise ValueError(
                f"LiteRT can't run the network, so it can't be frozen: {saved.actor.litert_fault}. The head itself "
                "can still be called, and its save and load work."
            )
        return FrozenPolicy(saved)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file with the network's graph and weights, the critic, the normaliser, settings and spaces.

        `nbr.load_policy` opens it anywhere, and `load` puts it back into a head. It holds no pickle, and all later
        releases can read it.

        Args:
            path: The file to write, such as "policy.zip". After an error, it is as it was.

        Raises:
            ValueError: The head doesn't know its spaces yet.
            FloatingPointError: The weights hold NaN.
            OSError: The file can't be written.
        """
        saved = snapshots.capture(self)
        policy_file.write(path, saved)
        if saved.actor.graph is None:
            warn(
                f"LiteRT can't run the network: {saved.actor.litert_fault}. The file holds its weights for "
                "policy.load, but nbr.load_policy can't open it."
            )

    def load(self, path: str | os.PathLike[str]) -> None:
        """Puts a saved policy into this head, to train it further. After an error, the head is as it was.

        The head gets the weights, `log_std` or its other setting, the normaliser's statistics, and the spaces if it
        has none. If the file holds a default critic and the head has no critic, it gets that too.

        Args:
            path: A file that `save` wrote, from the same kind of head with networks of the same shape.

        Raises:
            ValueError: The file is damaged, of another kind or from a newer release; or it doesn't fit this head.

        Example:
            >>> trained = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
            >>> with nbr.RolloutPool("CartPole-v1", trained):
            ...     trained.save("cartpole.zip")
            >>> policy = nbr.Categorical(nbr.NumpyMLP([4, 2]))
            >>> policy.load("cartpole.zip")
            >>> bool((policy.get_flat() == trained.get_flat()).all())
            True
        """
        snapshots.restore(self, policy_file.read(path), repr(os.fspath(path)))

    def to_keras(self) -> Any:
        """Makes a Keras model from raw observations to the likeliest action, for `model.export`.

        Returns:
            A model with its own copy of the weights, which normalises and clips as the workers do. It takes a batch,
            nested like the observation space but without parts of no fixed shape. For a recurrent head, it maps
            `[observations, *state]` to `[actions, *new_state]`, with an entry for each part of the state.
            A `mask=` that isn't part of the observation is a further input, which comes last.

        Raises:
            ValueError: The head doesn't know its spaces yet.
        """
        from nbrollout.policy import keras_export

        return keras_export.to_keras(self)

    def value(self, observations: Any, state: Any = None, *, first: Any = None) -> Any:
        """Runs the critic in TensorFlow, as the workers do for `extras["values"]`.

        Args:
            observations: Raw observations with any leading axes, such as `batch.observations`, before `normalize=`.
            state: For a recurrent head, each row's state before its step, which is `batch.extras["state"]`.
            first: For a recurrent head, `batch.first`. The observations must then be `[steps, num_envs, ...]`. The
                state starts as the first step's and is carried along, so that gradients reach back in time.

        Returns:
            A differentiable tensor with the observations' leading axes.

        Raises:
            TypeError: The network is not one that TensorFlow can differentiate.
            ValueError: There is no critic, a shape doesn't fit, or the head has not been in a pool yet.
        """
        from nbrollout.policy import tf_heads

        return tf_heads.value(self, observations, state, first)

    def get_flat(self) -> np.ndarray:
        """Copies the network's trainable weights into one vector. The critic and `log_std` are not in it.

        Returns:
            The weights, raveled in the network's order. This is the form of one row of `pool.evaluate`'s candidates.

        Raises:
            ValueError: The network has not been built, and so has no weights yet.
        """
        parts = [np.ravel(each if isinstance(each, np.ndarray) else each.numpy()) for each in self._built_weights()]
        return np.concatenate(parts) if parts else np.zeros(0, np.float32)

    def set_flat(self, vector: Any) -> None:
        """Sets the network's trainable weights from one vector. After an error, they are as they were.

        Args:
            vector: Weights in the form that `get_flat` gives.

        Raises:
            ValueError: The vector has the wrong length, or holds NaN or infinity.
        """
        weights, vector = self._built_weights(), np.asarray(vector)
        if vector.shape != (size := self._flat_size(),):
            raise ValueError(f"This network takes a vector of shape ({size},), not {vector.shape}.")
        if not np.isfinite(vector).all():
            raise ValueError("The vector holds NaN or infinity. The network was left as it was.")
        try:
            assign_flat(weights, vector)
        except KeyboardInterrupt:  # Finish first, so that the network isn't left with half of each set of weights.
            assign_flat(weights, vector)
            raise

    def _flat_size(self) -> int:
        # A Keras variable's `shape` makes a new `TensorShape` each time, from the tuple in `_shape`.
        return sum(math.prod(getattr(weight, "_shape", None) or weight.shape) for weight in self._built_weights())

    def _built_weights(self) -> list[Any]:
        weights = engine_for(self.net).trainable_weights(self.net)
        if not weights and not getattr(self.net, "built", True):
            raise ValueError("This network has no weights yet. Give it a keras.Input, or make a pool with it first.")
        return weights

    def __repr__(self) -> str:
        net = f"a table of shape {self.net.shape}" if isinstance(self.net, np.ndarray) else repr(self.net)
        return f"{type(self).__name__}({net})"


class _StochasticHead(Head):
    """A head that samples its actions. Its methods work in a `GradientTape` and in a `tf.function`."""

    def distribution(self, observations: Any, state: Any = None, *, mask: Any = None, first: Any = None) -> Any:
        """Runs the network once in TensorFlow, for a loss that needs more than one figure from it.

        Args:
            observations: Raw observations with any leading axes, such as `batch.observations`, before `normalize=`.
            state: For a recurrent head, each row's state before its step, which is `batch.extras["state"]`.
            mask: Each row's legal actions, `batch.extras["mask"]`. A head with `mask=` needs it, unless it is a key of
                the observation.
            first: For a recurrent head, `batch.first`. The observations must then be `[steps, num_envs, ...]`. The
                state starts as the first step's and is carried along, so that gradients reach back in time.

        Returns:
            An object with `log_prob(actions)`, `entropy()`, `kl(other)` and the critic's `value()`. A Gaussian's also
            has `sample(noise)`, which gives differentiable actions and their log-probabilities.

        Raises:
            TypeError: The network is not one that TensorFlow can differentiate.
            ValueError: A shape doesn't fit, or the head has not been in a pool and so doesn't know its spaces.
        """
        from nbrollout.policy import tf_heads

        return tf_heads.distribution(self, observations, state, mask, first)

    def log_prob(
        self, observations: Any, actions: Any, state: Any = None, *, mask: Any = None, first: Any = None
    ) -> Any:
        """Computes what `extras["log_probs"]` would be under the present weights.

        Args:
            observations: Raw observations with any leading axes, such as `batch.observations`, before `normalize=`.
            actions: Actions with the same leading axes, such as `batch.actions`.
            state: For a recurrent head, each row's state before its step, which is `batch.extras["state"]`.
            mask: Each row's legal actions, `batch.extras["mask"]`. A head with `mask=` needs it, unless it is a key of
                the observation.
            first: For a recurrent head, `batch.first`. The observations must then be `[steps, num_envs, ...]`. The
                state starts as the first step's and is carried along, so that gradients reach back in time.

        Returns:
            A differentiable tensor with those leading axes, summed over the dimensions of an action.

        Raises:
            TypeError: The network is not one that TensorFlow can differentiate.
            ValueError: A shape doesn't fit, or the head has not been in a pool and so doesn't know its spaces.
        """
        return self.distribution(observations, state, mask=mask, first=first).log_prob(actions)

    def entropy(self, observations: Any, state: Any = None, *, mask: Any = None, first: Any = None) -> Any:
        """Computes the entropy of the action for each observation, in nats.

        Args:
            observations: Raw observations with any leading axes, such as `batch.observations`, before `normalize=`.
            state: For a recurrent head, each row's state before its step, which is `batch.extras["state"]`.
            mask: Each row's legal actions, `batch.extras["mask"]`. A head with `mask=` needs it, unless it is a key of
                the observation.
            first: For a recurrent head, `batch.first`. The observations must then be `[steps, num_envs, ...]`. The
                state starts as the first step's and is carried along, so that gradients reach back in time.

        Returns:
            A differentiable tensor with the observations' leading axes.

        Raises:
            TypeError: The network is not one that TensorFlow can differentiate.
            ValueError: A shape doesn't fit, or the head has not been in a pool and so doesn't know its spaces.
        """
        return self.distribution(observations, state, mask=mask, first=first).entropy()


class Categorical(_StochasticHead):
    """A policy that samples Discrete or MultiDiscrete actions from a network's scores.

    An action whose logit is -inf, or whose probability is 0, is never taken.

    Args:
        net: A Keras model, a `tf.Module`, an `nbr.NumpyMLP` or a NumPy table, with one output per action. For
            MultiDiscrete, it gives the outputs of each part in turn.
        from_logits: True if the outputs are logits, and False if they are probabilities. By default they count as
            probabilities only if the network ends in a softmax.
        critic: A network from an observation to one value. With it, a batch has `extras["values"]` and
            `extras["next_values"]`. It may be `net` itself, if that gives the value as its last output.
        state: For a recurrent network, one env's initial state, such as `np.zeros(32)`. The network then maps
            `[observations, state]` to `[output, new_state]`.
        normalize: An `nbr.RunningNorm` that scales observations before the network and the critic see them.
        mask: The name under which the env says which actions are legal, such as "action_mask": a key of a Dict
            observation, or else a key of `info`, or else a method of the env. No other action is then taken.

    Raises:
        TypeError: `net` or `critic` is no network, or another argument has the wrong type.

    Example:
        >>> policy = nbr.Categorical(nbr.NumpyMLP([4, 32, 2], seed=0))
        >>> with nbr.RolloutPool("CartPole-v1", policy, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> batch.actions.shape, batch.extras["log_probs"].shape
        ((5, 2), (5, 2))
    """

    _KIND, _SETTINGS = "Categorical", ("from_logits", "mask")

    def __init__(
        self,
        net: Any,
        from_logits: bool | None = None,
        *,
        critic: Any = None,
        state: Any = None,
        normalize: RunningNorm | None = None,
        mask: str | None = None,
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        if from_logits not in (None, True, False):
            raise TypeError(f"from_logits must be True, False or None, not {from_logits!r:.80}.")
        self.from_logits, self.mask = from_logits, checked_name(mask)


class _GaussianHead(_StochasticHead):
    """The constructor that the two Gaussian heads share."""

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
    """A policy that samples Box actions around a network's output. The env gets them clipped to its bounds.

    Args:
        net: A Keras model, a `tf.Module` or an `nbr.NumpyMLP` that gives the mean.
        log_std: The log of the standard deviation: a number, an array or a variable. Leave it out if the network gives
            its own, either as a second output or as the second half of an output that is twice as wide as the action.
        critic: A network from an observation to one value. With it, a batch has `extras["values"]` and
            `extras["next_values"]`. It may be `net` itself, if that gives the value as its last output.
        state: For a recurrent network, one env's initial state, such as `np.zeros(32)`. The network then maps
            `[observations, state]` to `[output, new_state]`.
        normalize: An `nbr.RunningNorm` that scales observations before the network and the critic see them.

    Raises:
        TypeError: `net` or `critic` is no network, or another argument has the wrong type.
        ValueError: `log_std` holds NaN or infinity.

    Example:
        >>> policy = nbr.Gaussian(nbr.NumpyMLP([3, 32, 1], seed=0), log_std=-0.5)
        >>> with nbr.RolloutPool("Pendulum-v1", policy, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> batch.actions.shape
        (5, 2, 1)
    """

    _KIND, _SETTINGS = "Gaussian", ("log_std",)


class SquashedGaussian(_GaussianHead):
    """A Gaussian policy whose samples go through tanh, and are then stretched to the Box's bounds. SAC uses it.

    Args:
        net: A Keras model, a `tf.Module` or an `nbr.NumpyMLP` that gives the mean, before tanh.
        log_std: The log of the standard deviation: a number, an array or a variable. Leave it out if the network gives
            its own, either as a second output or as the second half of an output that is twice as wide as the action.
        critic: A network from an observation to one value. With it, a batch has `extras["values"]` and
            `extras["next_values"]`. It may be `net` itself, if that gives the value as its last output.
        state: For a recurrent network, one env's initial state, such as `np.zeros(32)`. The network then maps
            `[observations, state]` to `[output, new_state]`.
        normalize: An `nbr.RunningNorm` that scales observations before the network and the critic see them.

    Raises:
        TypeError: `net` or `critic` is no network, or another argument has the wrong type.
        ValueError: `log_std` holds NaN or infinity.

    Example:
        >>> policy = nbr.SquashedGaussian(nbr.NumpyMLP([3, 32, 1], seed=0), log_std=2.0)
        >>> with nbr.RolloutPool("Pendulum-v1", policy, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> bool(abs(batch.actions).max() <= 2)
        True
    """

    _KIND, _SETTINGS = "SquashedGaussian", ("log_std",)


class EpsilonGreedy(_StochasticHead):
    """A policy that takes the Discrete action with the highest value, but now and then a random one.

    Args:
        net: A Keras model, a `tf.Module` or an `nbr.NumpyMLP` with one value per action. It may also be a NumPy array
            of shape `[*observation sizes, actions]`, which you edit in place. Its ties are broken at random.
        epsilon: The probability, from 0 to 1, of a random action. One whose value is -inf is never drawn.
        critic: A network from an observation to one value. With it, a batch has `extras["values"]` and
            `extras["next_values"]`. It may be `net` itself, if that gives the value as its last output.
        state: For a recurrent network, one env's initial state, such as `np.zeros(32)`. The network then maps
            `[observations, state]` to `[output, new_state]`.
        normalize: An `nbr.RunningNorm` that scales observations before the network and the critic see them.
        mask: The name under which the env says which actions are legal, such as "action_mask": a key of a Dict
            observation, or else a key of `info`, or else a method of the env. No other action is then taken.

    Raises:
        TypeError: `net` or `critic` is no network, or another argument has the wrong type.
        ValueError: `epsilon` is not between 0 and 1.

    Example:
        >>> policy = nbr.EpsilonGreedy(nbr.NumpyMLP([4, 32, 2], seed=0), epsilon=1.0)
        >>> with nbr.RolloutPool("CartPole-v1", policy, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> policy.epsilon = 0.1  # The pool's next call would explore less.
    """

    _KIND, _SETTINGS = "EpsilonGreedy", ("epsilon", "mask")

    def __init__(
        self,
        net: Any,
        epsilon: float,
        *,
        critic: Any = None,
        state: Any = None,
        normalize: RunningNorm | None = None,
        mask: str | None = None,
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        self.epsilon, self.mask = epsilon, checked_name(mask)
        head_config.read_epsilon(epsilon)

    def action_values(self, observations: Any, state: Any = None, *, mask: Any = None, first: Any = None) -> Any:
        """Runs the network in TensorFlow, on observations as the workers would give them to it.

        Args:
            observations: Raw observations with any leading axes, such as `batch.observations`, before `normalize=`.
            state: For a recurrent head, each row's state before its step, which is `batch.extras["state"]`.
            mask: Each row's legal actions, `batch.extras["mask"]`. A head with `mask=` needs it, unless it is a key of
                the observation.
            first: For a recurrent head, `batch.first`. The observations must then be `[steps, num_envs, ...]`. The
                state starts as the first step's and is carried along, so that gradients reach back in time.

        Returns:
            A differentiable tensor with the observations' leading axes and a value per action, or -inf if it is masked.

        Raises:
            TypeError: The network is not one that TensorFlow can differentiate.
            ValueError: A shape doesn't fit, or the head has not been in a pool and so doesn't know its spaces.
        """
        from nbrollout.policy import tf_heads

        return tf_heads.action_values(self, observations, state, mask, first)


class Deterministic(Head):
    """A policy that takes the best-scoring discrete action, or takes a network's output as the action itself.

    A pool puts a bare network in this head.

    Args:
        net: A Keras model, a `tf.Module`, an `nbr.NumpyMLP` or a NumPy table. For a Dict or Tuple action, it has an
            output per part.
        critic: A network from an observation to one value. With it, a batch has `extras["values"]` and
            `extras["next_values"]`. It may be `net` itself, if that gives the value as its last output.
        state: For a recurrent network, one env's initial state, such as `np.zeros(32)`. The network then maps
            `[observations, state]` to `[output, new_state]`.
        normalize: An `nbr.RunningNorm` that scales observations before the network and the critic see them.
        mask: The name under which the env says which actions are legal, such as "action_mask": a key of a Dict
            observation, or else a key of `info`, or else a method of the env. No other action is then taken.

    Raises:
        TypeError: `net` or `critic` is no network, or another argument has the wrong type.

    Example:
        >>> policy = nbr.Deterministic(nbr.NumpyMLP([3, 32, 1], seed=0))
        >>> with nbr.RolloutPool("Pendulum-v1", policy, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> bool((batch.actions[0] == policy.net(batch.observations[0])).all())
        True
    """

    _KIND, _SETTINGS = "Deterministic", ("mask",)

    def __init__(
        self,
        net: Any,
        *,
        critic: Any = None,
        state: Any = None,
        normalize: RunningNorm | None = None,
        mask: str | None = None,
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        self.mask = checked_name(mask)
