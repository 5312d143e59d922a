"""The public methods that all heads share.

A worker imports this file with its head's sampler. What only the notebook needs is therefore imported where it is used.
"""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from nbrollout.engines.registry import engine_for
from nbrollout.engines.weights import assign_flat, flat_size, read_flat
from nbrollout.errors import warn
from nbrollout.policy import turns
from nbrollout.policy.heads.definition import HeadDefinition
from nbrollout.policy.heads.distributions import Distribution
from nbrollout.policy.normalization import RunningNorm, refuse_env_normalizer

if TYPE_CHECKING:
    from nbrollout.policy.keeping.frozen import FrozenPolicy


class Head(HeadDefinition):
    """What all heads share. Every attribute may be changed between the calls of a pool, and the workers follow."""

    def __init__(
        self, net: Any, *, critic: Any = None, state: Any = None, normalize: RunningNorm | None = None
    ) -> None:
        engine_for(net)
        if critic is not None:
            engine_for(critic, "critic")
        self.net = net
        self.critic = critic
        self.state = state
        if normalize is not None and not isinstance(normalize, RunningNorm):
            raise TypeError(f"normalize must be an nbr.RunningNorm(), not {normalize!r:.80}.")
        self.normalize = normalize
        self.observation_space = None
        self.action_space = None

    @turns.reads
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
        from nbrollout.policy.acting.local_head import LocalHead

        local = LocalHead.of(self)
        return local.caller(*local.actor(self), observation, deterministic, mask, state)

    @turns.reads
    def probabilities(self, observation: Any, *, mask: Any = None, state: Any = None) -> np.ndarray:
        """Gives the chance of each Discrete action, as a pool's workers sample them.

        Args:
            observation: One raw observation, or a batch of them with leading axes.
            mask: An array with 1 for each legal action and 0 for the others. A policy whose `mask=` is a key of the
                observation finds it there; any other with `mask=` must be given it.
            state: For a recurrent policy, its state before this observation. None is that of an episode's start.

        Returns:
            An array with the observation's leading axes and an entry for each action, from the space's `start` on.

        Raises:
            ValueError: The actions are not Discrete; or the observation, the mask or the state has the wrong shape.
            FloatingPointError: The network gave NaN, or ruled out every action.

        Example:
            >>> policy = nbr.EpsilonGreedy(nbr.NumpyMLP([4, 2], seed=0), epsilon=0.5)
            >>> nbr.RolloutPool("CartPole-v1", policy).close()  # A pool tells the head its spaces.
            >>> policy.probabilities([0.0, 0.0, 0.1, 0.0]).tolist()
            [0.25, 0.75]
        """
        from nbrollout.policy.acting.local_head import LocalHead

        local = LocalHead.of(self)
        return local.caller.probabilities(*local.actor(self), observation, mask, state)

    @turns.reads
    def frozen(self) -> "FrozenPolicy":
        """Copies the head as it is now. Later training doesn't change the copy.

        Returns:
            A `FrozenPolicy`, which is called like the head but is faster and needs no TensorFlow or PyTorch.

        Raises:
            ValueError: LiteRT or ONNX Runtime can't run the network, or the head doesn't know its spaces yet.
            FloatingPointError: The weights hold NaN.
        """
        from nbrollout.policy.keeping import snapshots
        from nbrollout.policy.keeping.frozen import FrozenPolicy

        saved = snapshots.capture(self)
        if saved.actor.graph is None:
            raise ValueError(
                f"This head can't be frozen. {saved.actor.graph_fault}. The head itself can still be called, and its "
                "save and load work."
            )
        return FrozenPolicy(saved)

    @turns.reads
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file with the network's graph and weights, the critic, the normaliser, settings and spaces.

        `nbr.load_policy` opens it anywhere, and `load` puts it back into a head. It holds no pickle, and all later
        releases can read it.

        Args:
            path: The file to write, such as "policy.zip". After an error, it is as it was.

        Raises:
            ValueError: The head doesn't know its spaces yet, or a wrapper of its env normalises observations.
            FloatingPointError: The weights hold NaN.
            OSError: The file can't be written.
        """
        from nbrollout.policy.keeping import saved as policy_file
        from nbrollout.policy.keeping import snapshots

        saved = snapshots.capture(self)
        policy_file.write(path, saved)
        if saved.actor.graph is None:
            warn(
                f"{saved.actor.graph_fault}. The file holds its weights for policy.load, but nbr.load_policy can't "
                "open it."
            )

    @turns.writes
    def load(self, path: str | os.PathLike[str]) -> None:
        """Puts a saved policy into this head, to train it further. After an error, the head is as it was.

        The head gets the weights, `log_std` or its other setting, the normaliser's statistics, and the spaces if it
        has none. If the file holds a default critic and the head has no critic, it gets that too.

        Args:
            path: A file that `save` wrote, from the same kind of head with networks of the same shape.

        Raises:
            ValueError: The file is damaged, of another kind or from a newer release; or it doesn't fit this head,
                whose networks must compute with the file's weights what the saved ones did.

        Example:
            >>> trained = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
            >>> with nbr.RolloutPool("CartPole-v1", trained):
            ...     trained.save("cartpole.zip")
            >>> policy = nbr.Categorical(nbr.NumpyMLP([4, 2]))
            >>> policy.load("cartpole.zip")
            >>> bool((policy.get_flat() == trained.get_flat()).all())
            True
        """
        from nbrollout.policy.keeping import saved as policy_file
        from nbrollout.policy.keeping import snapshots

        snapshots.load(self, policy_file.read(path), repr(os.fspath(path)))

    @turns.reads
    def to_keras(self) -> Any:
        """Makes a Keras model from raw observations to the likeliest action, for `model.export`.

        Returns:
            A model with its own copy of the weights, which normalises and clips as the workers do. It takes a batch,
            nested like the observation space but without parts of no fixed shape. For a recurrent head, it maps
            `[observations, *state]` to `[actions, *new_state]`, with an entry for each part of the state, and for each
            part of a Dict or Tuple action in the space's order.
            A `mask=` that isn't part of the observation is a further input, which comes last.

        Raises:
            ValueError: The head doesn't know its spaces yet, or a wrapper of its env normalises observations.
        """
        from nbrollout.engines.tensorflow import export
        from nbrollout.policy.acting.local_head import LocalHead
        from nbrollout.policy.acting.masks import observed_leaves
        from nbrollout.policy.heads.overrides import refuse_overrides

        refuse_overrides(self)
        refuse_env_normalizer(self._env_normalizer)
        local = LocalHead.of(self)
        config, _ = local.actor(self)
        policy = export.ExportedPolicy(
            net=self.net,
            architecture=local.architecture(self),
            observations=local.caller.observations,
            actions=local.caller.actions,
            scalings=config.scalings,
            state=config.state,
            value_at=config.value_at,
            mask_width=None if config.mask is None else config.mask.width,
            mask_leaves=observed_leaves(self.mask, local.caller.observations),
            likeliest=config.sampler.likeliest,
        )
        return export.to_keras(policy)

    @turns.reads
    def value(self, observations: Any, state: Any = None, *, first: Any = None) -> Any:
        """Runs the critic with gradients, as the workers do for `extras["values"]`.

        Args:
            observations: Raw observations with any leading axes, such as `batch.observations`, before `normalize=`.
            state: For a recurrent head, each row's state before its step, which is `batch.extras["state"]`.
            first: For a recurrent head, `batch.first`. The observations must then be `[steps, num_envs, ...]`. The
                state starts as the first step's and is carried along, so that gradients reach back in time.

        Returns:
            A differentiable tensor with the observations' leading axes.

        Raises:
            TypeError: The network is a table or a `NumpyMLP`, which gives no gradients.
            ValueError: There is no critic, a shape doesn't fit, or the head has not been in a pool yet.
        """
        from nbrollout.policy.heads import losses

        return losses.value(self, observations, state, first)

    @turns.reads
    def get_flat(self) -> np.ndarray:
        """Copies the network's trainable weights into one vector. The critic and `log_std` are not in it.

        Returns:
            The weights, raveled in the network's order. This is the form of one row of `pool.evaluate`'s candidates.

        Raises:
            ValueError: The network has not been built, and so has no weights yet.
        """
        return read_flat(self._built_weights())

    @turns.writes
    def set_flat(self, vector: Any) -> None:
        """Sets the network's trainable weights from one vector. After an error, they are as they were.

        Args:
            vector: Weights in the form that `get_flat` gives.

        Raises:
            ValueError: The vector has the wrong length, or holds NaN or infinity.
        """
        weights = self._built_weights()
        vector = np.asarray(vector)
        size = flat_size(weights)
        if vector.shape != (size,):
            raise ValueError(f"This network takes a vector of shape ({size},), not {vector.shape}.")
        if not np.isfinite(vector).all():
            raise ValueError("The vector holds NaN or infinity. The network was left as it was.")
        try:
            assign_flat(weights, vector)
        except KeyboardInterrupt:  # Finish first, so that the network isn't left with half of each set of weights.
            assign_flat(weights, vector)
            raise

    def _flat_size(self) -> int:
        """The length of one of `evaluate`'s candidates."""
        weights = self._built_weights()
        for name, variable in self._trainable_variables().items():
            if any(variable is each for each in weights):
                raise ValueError(
                    f"{name}= is one of the network's own weights, and a candidate's value for it would not be used. "
                    f"Have the network return it as an output, and leave {name}= out."
                )
        return flat_size(weights)

    def _built_weights(self) -> list[Any]:
        engine = engine_for(self.net)
        weights = engine.trainable_weights(self.net)
        if not weights and not engine.is_built(self.net):
            raise ValueError("This network has no weights yet. Give it a keras.Input, or make a pool with it first.")
        return weights

    def __repr__(self) -> str:
        net = f"a table of shape {self.net.shape}" if isinstance(self.net, np.ndarray) else repr(self.net)
        return f"{type(self).__name__}({net})"


class StochasticHead(Head):
    """A head that samples its actions. Its methods work in a `GradientTape`, a `tf.function` and PyTorch's autograd."""

    @turns.reads
    def distribution(
        self, observations: Any, state: Any = None, *, mask: Any = None, first: Any = None
    ) -> Distribution:
        """Runs the network once with gradients, for a loss that needs more than one figure from it.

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
            TypeError: The network is a table or a `NumpyMLP`, which gives no gradients.
            ValueError: A shape doesn't fit, or the head has not been in a pool and so doesn't know its spaces.
        """
        from nbrollout.policy.heads import losses

        return losses.distribution(self, observations, state, mask, first)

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
            TypeError: The network is a table or a `NumpyMLP`, which gives no gradients.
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
            TypeError: The network is a table or a `NumpyMLP`, which gives no gradients.
            ValueError: A shape doesn't fit, or the head has not been in a pool and so doesn't know its spaces.
        """
        return self.distribution(observations, state, mask=mask, first=first).entropy()
