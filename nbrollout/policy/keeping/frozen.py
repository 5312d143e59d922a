"""A policy that no longer changes and needs no TensorFlow."""

import os
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace
from nbrollout.engines.base import Network
from nbrollout.policy.acting.caller import PolicyCaller
from nbrollout.policy.heads.config import HeadConfig
from nbrollout.policy.keeping import saved as policy_file
from nbrollout.policy.keeping.saved import SavedPolicy


class FrozenPolicy:
    """A head as it was at one moment. `policy.frozen()`, `nbr.load_policy` and `history.best` give one.

    It is called like a head, and can be a pool's policy. It runs in LiteRT, ONNX Runtime or NumPy, so a worker whose
    env holds one, say as an opponent, imports no TensorFlow or PyTorch.

    Example:
        >>> policy = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
        >>> with nbr.RolloutPool("CartPole-v1", policy) as pool:
        ...     pool.policy = policy.frozen()
        ...     pool.policy
        <FrozenPolicy: Categorical over Discrete(2), 10 weights>
    """

    def __init__(self, saved: SavedPolicy) -> None:
        if not isinstance(saved, SavedPolicy):
            raise TypeError("Get a FrozenPolicy from policy.frozen() or nbr.load_policy(path).")
        self._saved = saved

    @property
    def observation_space(self) -> spaces.Space[Any]:
        """The space of one observation."""
        return self._saved.observation_space

    @property
    def action_space(self) -> spaces.Space[Any]:
        """The space of one action."""
        return self._saved.action_space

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
            ValueError: The observation, the mask or the state has the wrong shape.
            FloatingPointError: The network gave NaN, or ruled out every action.
        """
        caller, config, network = self._loaded
        return caller(config, network, observation, deterministic, mask, state)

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
        """
        caller, config, network = self._loaded
        return caller.probabilities(config, network, observation, mask, state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the same file as the head's `save` would have when this was frozen.

        Args:
            path: The file to write, such as "policy.zip". After an error, it is as it was.

        Raises:
            ValueError: The head was trained behind an env wrapper that normalises observations.
            OSError: The file can't be written.
        """
        policy_file.write(path, self._saved)

    def _check_runnable(self) -> None:
        """A run's best policy is kept even if it has no graph."""
        if self._saved.actor.graph is None:
            raise ValueError(
                f"{self._saved.actor.graph_fault}. To use this policy, write it to a "
                "file with save(path), and put that into a head with the same network: policy.load(path)."
            )

    @cached_property
    def _loaded(self) -> tuple[PolicyCaller, HeadConfig, Network]:
        self._check_runnable()
        saved = self._saved
        assert saved.actor.graph is not None
        caller = PolicyCaller(FlatSpace(saved.observation_space), FlatSpace(saved.action_space))
        return caller, saved.config(), saved.actor.graph.load(saved.actor.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        # A loaded interpreter can't be pickled, and is quick to make again.
        return FrozenPolicy, (self._saved,)

    def __repr__(self) -> str:
        count = sum(weight.size for weight in self._saved.actor.weights)
        return f"<FrozenPolicy: {self._saved.kind} over {self.action_space}, {count:,} weights>"


def load_policy(path: str | os.PathLike[str]) -> FrozenPolicy:
    """Opens a file that `policy.save` wrote. It needs neither TensorFlow nor the code that made the network.

    Args:
        path: The file to read.

    Returns:
        The policy, ready to be called or given to a pool. To train it further, use a head's `load`.

    Raises:
        ValueError: The file is damaged, of another kind or from a newer release; or its network had no graph.

    Example:
        >>> with nbr.RolloutPool("CartPole-v1", nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))) as pool:
        ...     pool.policy.save("cartpole.zip")
        >>> agent = nbr.load_policy("cartpole.zip")
        >>> int(agent([0.0, 0.0, 0.1, 0.0], deterministic=True))
        1
    """
    saved = policy_file.read(path)
    if saved.actor.graph is None:
        raise ValueError(
            f"{os.fspath(path)!r} holds weights but no graph "
            f"({saved.actor.graph_fault!r:.300}). Build the same network in an nbr.{saved.kind}, and call "
            "policy.load(path)."
        )
    return FrozenPolicy(saved)
