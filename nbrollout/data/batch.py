"""What `collect` and `stream` give."""

import copy
import itertools
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from nbrollout import validation
from nbrollout.data.fragment import Fragment, concatenate_leaves
from nbrollout.display import summaries
from nbrollout.policy.callables import stacked
from nbrollout.spaces import FlatSpace, leaves_of, map_nested

_PER_STEP = ("observations", "actions", "rewards", "terminated", "truncated", "next_observations", "first")


class Batch:
    """Transitions, as arrays of shape `[steps, num_envs, ...]` that are nested like the space. It is yours to change.

    Attributes:
        observations, rewards, terminated, truncated: what the env gave.
        next_observations: the true successors, also at an episode's end.
        actions: as sampled. The env got a copy clipped to its bounds.
        first: true where a row doesn't continue its env's row before: a new episode, or a gap.
        extras: `log_probs`, `values`, `next_values` and `state`, as far as the head has them; or a function's own.
        infos: `infos[t][n]` is that step's dict.
        episode_returns, episode_lengths: of the whole episodes that ended in this batch, by step and then by env.
        policy_version: goes up whenever the pool finds the policy changed.
    """

    def __init__(
        self, fragments: Sequence[Fragment], flat_spaces: tuple[FlatSpace, FlatSpace], policy_version: int
    ) -> None:
        flat_space, action_flat_space = flat_spaces
        observations = [[part[:-1] for part in fragment.observations] for fragment in fragments]
        self.observations = flat_space.nest(concatenate_leaves(observations, 1))
        self.actions = action_flat_space.nest(concatenate_leaves([fragment.actions for fragment in fragments], 1))
        self.rewards: np.ndarray = np.concatenate([fragment.rewards for fragment in fragments], 1)
        self.terminated, self.truncated, self.first = np.concatenate([fragment.flags for fragment in fragments], 2)
        self.extras: dict[str, Any] = stacked(
            [fragment.extras for fragment in fragments], lambda parts: np.concatenate(parts, 1)
        )
        steps, _, returns, lengths = map(np.concatenate, zip(*[fragment.ended_episodes for fragment in fragments]))
        order = np.argsort(steps, kind="stable")
        self.episode_returns: np.ndarray = returns[order]
        self.episode_lengths: np.ndarray = lengths[order]
        self.policy_version = policy_version
        self._flat_space = flat_space
        # Kept apart from `observations`, so that changing those first doesn't change their successors.
        self._successors = [(fragment.observations, fragment.finals) for fragment in fragments]
        self._infos = [(fragment.infos, fragment.rewards.shape) for fragment in fragments]

    @cached_property
    def next_observations(self) -> Any:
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
        columns = [infos.rows(*shape) for infos, shape in self._infos]
        return [list(itertools.chain(*row)) for row in zip(*columns)]

    @property
    def steps(self) -> int:
        return self.rewards.shape[0]

    @property
    def num_envs(self) -> int:
        return self.rewards.shape[1]

    def flatten(self, **more: Any) -> dict[str, Any]:
        """A dict of copies with one row per transition: row `t * num_envs + n` is step `t` of env `n`.

        It holds the per-step fields, the extras under their own names, and any further `[steps, num_envs, ...]` arrays:

            rows = batch.flatten(advantages=advantages)
        """
        fields = {name: getattr(self, name) for name in _PER_STEP}
        # An extra can't take a field's place, but what the caller passes can.
        extras = {f"extras_{name}" if name in fields else name: value for name, value in self.extras.items()}
        lead = self.rewards.shape

        def merged(name: str, part: Any) -> np.ndarray:
            array = np.array(part, order="C")
            if array.shape[:2] != lead:
                raise ValueError(f"{name} has shape {array.shape}, but must start with [steps, num_envs] = {lead}.")
            array = array.reshape(self.rewards.size, *array.shape[2:])
            return copy.deepcopy(array) if array.dtype.hasobject else array

        more = {name: np.asarray(value) if isinstance(value, list) else value for name, value in more.items()}
        return {name: map_nested(partial(merged, name), value) for name, value in (fields | extras | more).items()}

    def to_dataset(
        self, batch_size: int | None = None, *, shuffle: bool = False, seed: int | None = None, **more: Any
    ) -> Any:
        """`flatten(**more)` as a `tf.data.Dataset`: of single transitions, or of minibatches of `batch_size`.

        With `shuffle`, each pass has a new order. Text becomes strings; other ragged spaces are refused.
        """
        import tensorflow as tf

        batch_size = None if batch_size is None else validation.count("batch_size", batch_size)
        seed = None if seed is None else validation.count("seed", seed, least=0)
        rows = self.flatten(**more)
        for name, value in rows.items():
            if any(
                part.dtype.hasobject and not all(isinstance(e, str) for e in part.flat) for part in leaves_of(value)
            ):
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


def _without_lists(nested: Any) -> Any:
    """`tf.data` would stack a list's arrays into one."""
    if isinstance(nested, dict):
        return {key: _without_lists(part) for key, part in nested.items()}
    return tuple(map(_without_lists, nested)) if isinstance(nested, list | tuple) else nested
