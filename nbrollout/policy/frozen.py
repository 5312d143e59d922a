"""A policy that no longer changes and needs no TensorFlow, in the notebook or in a worker."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from nbrollout.policy import saved as policy_file
from nbrollout.policy.caller import PolicyCaller
from nbrollout.policy.engines.base import Network
from nbrollout.policy.head_config import HeadConfig
from nbrollout.policy.saved import SavedPolicy
from nbrollout.spaces import FlatSpace


class FrozenPolicy:
    """A head as it was at one moment. `policy.frozen()`, `nbr.load_policy` and `history.best` give one.

    It is called like a head, and can be a pool's policy. It runs in LiteRT or NumPy, so a worker whose env holds one,
    say as an opponent, imports no TensorFlow.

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
    def observation_space(self) -> Any:
        """The space of one observation."""
        return self._saved.observation_space

    @property
    def action_space(self) -> Any:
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the same file as the head's `save` would have when this was frozen.

        Args:
            path: The file to write, such as "policy.zip". After an error, it is as it was.

        Raises:
            OSError: The file can't be written.
        """
        policy_file.write(path, self._saved)

    def _sample(self, observation: Any, mask: Any, state: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        """An action and the new state, for an env that has a generator of its own and may offer a needless mask."""
        caller, config, network = self._loaded
        result = caller(
            config, network, observation, False, None if config.sampler.ruled_out is None else mask, state, rng
        )
        return (result, None) if config.state is None else result

    @cached_property
    def _loaded(self) -> tuple[PolicyCaller, HeadConfig, Network]:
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
        ValueError: The file is damaged, of another kind or from a newer release; or LiteRT couldn't run its network.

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
            f"{os.fspath(path)!r} holds weights but no graph, because LiteRT can't run its network "
            f"({saved.actor.litert_fault!r:.300}). Build the same network in an nbr.{saved.kind}, and call "
            "policy.load(path)."
        )
    return FrozenPolicy(saved)
