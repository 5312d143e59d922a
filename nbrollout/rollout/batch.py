"""What `collect` and `stream` give."""

import copy
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nbrollout.policy.callables import stacked
from nbrollout.rollout import showing
from nbrollout.rollout.tape import Piece
from nbrollout.spaces import Layout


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

    __module__ = "nbrollout"

    def __init__(self, pieces: Sequence[Piece], layouts: tuple[Layout, Layout], policy_version: int) -> None:
        layout, action_layout = layouts
        self.observations = layout.nest(_side_by_side([[part[:-1] for part in p.observations] for p in pieces]))
        self.actions = action_layout.nest(_side_by_side([piece.actions for piece in pieces]))
        self.rewards: np.ndarray = np.concatenate([piece.rewards for piece in pieces], 1)
        self.terminated, self.truncated, self.first = np.concatenate([piece.flags for piece in pieces], 2)
        self.extras: dict[str, Any] = stacked(
            [piece.extras for piece in pieces], lambda parts: np.concatenate(parts, 1)
        )
        steps, _, returns, lengths = map(np.concatenate, zip(*[piece.outcomes for piece in pieces]))
        order = np.argsort(steps, kind="stable")
        self.episode_returns: np.ndarray = returns[order]
        self.episode_lengths: np.ndarray = lengths[order]
        self.policy_version = policy_version
        self._layout = layout
        # Kept apart from `observations`, so that changing those first doesn't change their successors.
        self._successors = [(piece.observations, piece.finals) for piece in pieces]
        self._infos = [(piece.infos, piece.rewards.shape) for piece in pieces]

    @cached_property
    def next_observations(self) -> Any:
        parts = _side_by_side([[part[1:] for part in observations] for observations, _ in self._successors])
        start = 0
        for observations, finals in self._successors:
            for part, final in zip(parts, finals.observations):
                part[finals.steps, finals.envs + start] = final
            start += observations[0].shape[1]
        self._successors = []
        return self._layout.nest([copy.deepcopy(part) if part.dtype.hasobject else part for part in parts])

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

    def __repr__(self) -> str:
        return f"<Batch of {self.steps:,} steps × {self.num_envs:,} envs; {showing.outcome(self.episode_returns)}>"

    def _repr_html_(self) -> str:
        rows = [(name, showing.shapes(getattr(self, name))) for name in ("observations", "actions", "rewards")]
        rows += [(f"extras[{name!r}]", showing.shapes(value)) for name, value in self.extras.items()]
        rows += [("ended", showing.outcome(self.episode_returns)), ("policy_version", str(self.policy_version))]
        return showing.table(f"Batch of {self.steps:,} steps × {self.num_envs:,} envs", rows)


def _side_by_side(pieces: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(matching, 1) for matching in zip(*pieces)]
