"""`Batch`: what `collect` and `stream` return, put together from the workers' fragments."""

import copy
import itertools
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nbrollout.core import validation
from nbrollout.core.spaces import FlatSpace, leaves_of, map_nested
from nbrollout.data.fragment import EndedEpisodes, Fragment, concatenate_leaves
from nbrollout.data.scores import Scores
from nbrollout.display import summaries
from nbrollout.policy.acting.functions import stacked

_PER_STEP = ("observations", "actions", "rewards", "terminated", "truncated", "next_observations", "first")
"""The attributes that have an entry for each step and env, and that `flatten` returns."""


class Batch:
    """The transitions from `collect` or `stream`, as arrays of shape `[steps, num_envs, ...]`.

    Observations and actions are nested in dicts and tuples like their spaces. The arrays are yours to change.

    >>> with nbr.RolloutPool("CartPole-v1", num_envs=2, seed=0) as pool:
    ...     batch = pool.collect(10)
    >>> batch.observations.shape, batch.rewards.shape
    ((10, 2, 4), (10, 2))
    >>> batch.flatten()["next_observations"].shape
    (20, 4)

    Attributes:
        observations: What the policy saw at each step.
        actions: The actions as they were sampled. The env got a copy that was clipped to its bounds.
        rewards, terminated, truncated: What the env's `step` returned.
        next_observations: The observation that each step led to. At an episode's end, that is its last one.
        first: True where a row doesn't continue its env's row before, because of a new episode or a gap.
        extras: A dict with `log_probs`, `values`, `next_values`, `state`, `mask` and `next_mask`, as far as the
            head has them. For a function as the policy, it has whatever extras that returned.
        infos: `infos[t][n]` is the info dict of env `n` at step `t`.
        episode_returns, episode_lengths: Those of the whole episodes that ended in this batch, by step and then env.
            A return is the sum of the rewards here, also if the env records another score.
        policy_version: A number that goes up whenever the pool finds that the policy has changed.
        agents: With `MultiAgent`, the name of each column's agent. Otherwise None.
        alive: False in rows that are no transitions: those of an agent that is out of its game, and that of a
            `TurnBased` game which was over before the learner's turn. Otherwise true.
    """

    def __init__(
        self,
        fragments: Sequence[Fragment],
        flat_spaces: tuple[FlatSpace, FlatSpace],
        policy_version: int,
        agents: tuple[Any, ...] = (),
    ) -> None:
        self._flat_space, self._action_flat_space = flat_spaces
        observations, finals, actions, rewards, flags, extras, infos, ended, alive, games, *_ = zip(*fragments)
        joined = [np.concatenate([part[:-1] for part in parts], 1) for parts in zip(*observations)]
        self.observations = self._flat_space.nest(joined)
        self.actions = self._action_flat_space.nest(concatenate_leaves(actions, 1))
        self.rewards: np.ndarray = np.concatenate(rewards, 1)
        stack = np.concatenate(flags, 2)
        # Indexing three times is quicker than unpacking the array, which matters for very short batches.
        self.terminated = stack[0]
        self.truncated = stack[1]
        self.first = stack[2]
        self.extras: dict[str, Any] = stacked(extras, partial(np.concatenate, axis=1))
        self.episode_returns, self.episode_lengths = _by_step([each.table for each in ended if len(each.table)])
        self._games = list(zip(games, ended)) if any(games) else None
        """Each fragment's games and episodes. It is None if the games are just the episodes."""
        self.policy_version = policy_version
        self.agents = agents * (self.num_envs // len(agents)) if agents else None
        if any(each is not None for each in alive):
            parts = [np.ones(part.shape, bool) if each is None else each for each, part in zip(alive, rewards)]
            self.alive = np.concatenate(parts, 1)
        # The fragments' own arrays are kept, so that a user who changes `observations` in place before reading
        # `next_observations` doesn't change those too.
        self._successors = list(zip(observations, finals))
        self._infos = [(each, part.shape) for each, part in zip(infos, rewards)]

    @cached_property
    def alive(self) -> np.ndarray:
        """False in the rows of a game in which the agent had no move, which are no transitions. Otherwise true."""
        return np.ones(self.rewards.shape, bool)

    @cached_property
    def next_observations(self) -> Any:
        """The observation that each step led to. It is built when it is first read."""
        parts = concatenate_leaves([[part[1:] for part in observations] for observations, _ in self._successors], 1)
        start = 0
        for observations, finals in self._successors:
            for part, final in zip(parts, finals.observations):
                part[finals.steps, finals.envs + start] = final
            start += observations[0].shape[1]
        self._successors = []
        return self._flat_space.nest([copy.deepcopy(part) if part.dtype.hasobject else part for part in parts])

    @cached_property
    def infos(self) -> list[list[dict[str, Any]]]:
        """`infos[t][n]` is the info dict of env `n` at step `t`. They are built when this is first read."""
        columns = [infos.rows(*shape) for infos, shape in self._infos]
        return [list(itertools.chain(*row)) for row in zip(*columns)]

    @cached_property
    def _scores(self) -> Scores:
        """The scores of the whole games that ended in this batch, by step and then env."""
        if self._games is None:
            successes = np.full(len(self.episode_returns), np.nan)
            return Scores(self.episode_returns.copy(), successes, self.episode_lengths.astype(np.float64))
        by_fragment = [games or ended.as_games() for games, ended in self._games]
        steps, results = map(np.concatenate, zip(*by_fragment))
        return Scores(*results[steps.argsort(kind="stable")].T)

    @property
    def steps(self) -> int:
        """The number of steps, which is the size of each array's first axis."""
        return self.rewards.shape[0]

    @property
    def num_envs(self) -> int:
        """The size of each array's second axis: the number of envs, or with `MultiAgent` that of all their agents."""
        return self.rewards.shape[1]

    def flatten(self, **more: Any) -> dict[str, Any]:
        """Merges the axes of steps and envs, so that row `t * num_envs + n` is step `t` of env `n`.

        Rows in which `alive` is false are left out.

        Args:
            **more: Further arrays of shape `[steps, num_envs, ...]` to include, as in `flatten(advantages=advantages)`.

        Returns:
            A dict with copies of the per-step arrays, of the extras and of `more`, each under its own name.

        Raises:
            ValueError: An array's shape doesn't start with `[steps, num_envs]`.
        """
        fields = {name: getattr(self, name) for name in _PER_STEP}
        # An extra with a field's name is renamed, whereas an array that the caller passes replaces the field.
        extras = {f"extras_{name}" if name in fields else name: value for name, value in self.extras.items()}
        lead = self.rewards.shape
        rows = slice(None) if self.alive.all() else self.alive.ravel()

        def merged(name: str, part: ArrayLike) -> np.ndarray:
            array = np.array(part, order="C")
            if array.shape[:2] != lead:
                raise ValueError(f"{name} has shape {array.shape}, but must start with [steps, num_envs] = {lead}.")
            array = array.reshape(self.rewards.size, *array.shape[2:])[rows]
            return copy.deepcopy(array) if array.dtype.hasobject else array

        more = {name: np.asarray(value) if isinstance(value, list) else value for name, value in more.items()}
        return {name: map_nested(partial(merged, name), value) for name, value in (fields | extras | more).items()}

    def transitions(self) -> list[tuple[Any, Any, float, Any, bool, bool]]:
        """Lists the transitions in the order of `flatten`'s rows, for a loop such as Q-learning's.

        >>> with nbr.RolloutPool("FrozenLake-v1", num_envs=2, seed=0) as pool:
        ...     pool.collect(3).transitions()[0]
        (0, ..., 0.0, ..., False, False)

        Returns:
            Tuples of `(observation, action, reward, next_observation, terminated, truncated)`. A Discrete part is an
            int, and a MultiDiscrete or MultiBinary part a tuple of ints, so that they can index a table or key a dict.
        """
        rows = self.flatten()
        observations = self._flat_space
        actions = self._action_flat_space
        return list(
            zip(
                _plain_rows(observations, rows["observations"]),
                _plain_rows(actions, rows["actions"]),
                rows["rewards"].tolist(),
                _plain_rows(observations, rows["next_observations"]),
                rows["terminated"].tolist(),
                rows["truncated"].tolist(),
            )
        )

    def to_dataset(
        self, batch_size: int | None = None, *, shuffle: bool = False, seed: int | None = None, **more: Any
    ) -> Any:
        """Makes a `tf.data.Dataset` of the rows of `flatten`. Text observations become strings.

        Args:
            batch_size: The size of each minibatch. With None, the elements are single transitions.
            shuffle: Whether each pass over the dataset has a new random order.
            seed: The seed for shuffling.
            **more: Further arrays to include, as in `flatten`.

        Returns:
            A dataset whose elements are dicts with the keys of `flatten`.

        Raises:
            TypeError, ValueError: An argument is wrong, or a space such as Graph or Sequence has no fixed shape.
        """
        import tensorflow as tf

        batch_size = None if batch_size is None else validation.count("batch_size", batch_size)
        seed = None if seed is None else validation.count("seed", seed, least=0)
        rows = self.flatten(**more)
        for name, value in rows.items():
            if any(map(_is_ragged, leaves_of(value))):
                raise ValueError(
                    f"{name} holds objects of no fixed shape, which a tensor can't. Take the arrays from flatten(), "
                    "pad them, and pass them here under the same name."
                )
        dataset = tf.data.Dataset.from_tensor_slices(_without_lists(rows))
        if shuffle:
            dataset = dataset.shuffle(self.rewards.size, seed=seed)
        return dataset if batch_size is None else dataset.batch(batch_size)

    def __repr__(self) -> str:
        return f"<Batch of {self.steps:,} steps × {self.num_envs:,} envs; {summaries.outcome(self.episode_returns)}>"

    def _repr_html_(self) -> str:
        rows = [(name, summaries.shapes(getattr(self, name))) for name in ("observations", "actions", "rewards")]
        rows += [(f"extras[{name!r}]", summaries.shapes(value)) for name, value in self.extras.items()]
        rows += [("ended", summaries.outcome(self.episode_returns)), ("policy_version", str(self.policy_version))]
        return summaries.table(f"Batch of {self.steps:,} steps × {self.num_envs:,} envs", rows)


def _by_step(tables: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The returns and the lengths in several fragments' `EndedEpisodes`, in the order in which they ended."""
    if not tables:
        return np.empty(0), np.empty(0, np.int64)
    ended = EndedEpisodes(np.concatenate(tables))
    order = ended.steps.argsort(kind="stable")
    return ended.returns[order], ended.lengths[order]


def _is_ragged(array: np.ndarray) -> bool:
    """Whether the array holds objects other than strings, which no tensor can hold."""
    return array.dtype.hasobject and not all(isinstance(entry, str) for entry in array.flat)


def _plain_rows(flat_space: FlatSpace, value: Any) -> list[Any]:
    """Splits a nested batch into its rows, in which discrete parts are ints or tuples of ints."""

    def hashable(row: object) -> object:
        return tuple(map(hashable, row)) if isinstance(row, list) else row

    parts = [(leaf, flat_space.part(value, leaf, "the batch")) for leaf in flat_space.leaves]
    columns = [map(hashable, part.tolist()) if leaf.is_discrete else part for leaf, part in parts]
    return list(map(flat_space.nest, zip(*columns)))


def _without_lists(nested: Any) -> Any:
    """Turns lists into tuples, because `tf.data` would stack a list's arrays into one."""
    if isinstance(nested, dict):
        return {key: _without_lists(part) for key, part in nested.items()}
    return tuple(map(_without_lists, nested)) if isinstance(nested, list | tuple) else nested
