"""Brings a reward for an agent that has left its game to that agent's last step.

A batch may end between the two, and can't be changed once it is sent. So in a game that pays agents after they have
left, a last step waits for the game's end. If that comes in a later batch, the step is that batch's first row: the
agent's column is empty there.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbrollout.core.spaces import leaves_of
from nbrollout.envs import api_checks
from nbrollout.envs.multi_agent import ParallelGame
from nbrollout.policy.acting import masks
from nbrollout.rollout.buffer import write_leaves

_MAX_TRIAL_STEPS = 1000


@dataclass(eq=False)
class LastStep:
    """The step with which an agent left its game."""

    terminated: bool
    truncated: bool
    reward: float
    """That of the step and all since, less what a batch has had already."""
    total: float
    length: int
    observation: list[Any]
    final_observation: list[Any]
    info: dict[str, Any] | None
    is_from_earlier_batch: bool = False
    was_sent: bool = False
    action: list[Any] = field(default_factory=list)
    extras: dict[str, list[np.ndarray]] = field(default_factory=dict)

    def keep_choice(self, actions: list[np.ndarray], extras: dict[str, Any], at: tuple[int, int]) -> None:
        """Copies what the policy gave for this step out of its batch."""
        self.is_from_earlier_batch = True
        self.action = copy_row(actions, at)
        self.extras = {name: copy_row(leaves_of(value), at) for name, value in extras.items()}

    def put_choice(self, actions: list[np.ndarray], extras: dict[str, Any], at: tuple[int, int]) -> None:
        """Writes that into a later batch. If the pool has another policy by then, its extras may be other ones."""
        write_leaves(actions, at, self.action)
        for name in extras.keys() & self.extras.keys():
            arrays = leaves_of(extras[name])
            own = self.extras[name]
            if [array.shape[2:] for array in arrays] == [np.shape(part) for part in own]:
                write_leaves(arrays, at, own)


def copy_row(arrays: list[np.ndarray], at: tuple[int, int]) -> list[Any]:
    t, column = at
    return [array[t, column : column + 1].copy()[0] for array in arrays]


def seems_to_pay_late(game: ParallelGame, spec: masks.MaskSpec | None, heartbeat: Callable[[], None]) -> bool:
    """Plays one game of random moves, and tells whether an agent that had left was still among the rewards."""
    env = game.env
    rng = np.random.default_rng(0)
    mask_name = spec.name if spec else masks.USUAL_NAME
    observations, infos = api_checks.reset_with_seed(game, 0)
    have_left: set[Any] = set()
    for _ in range(_MAX_TRIAL_STEPS):
        heartbeat()
        moves = {}
        for name in game.present:
            if name not in have_left:
                mask = masks.find_mask(mask_name, env, name, observations[name], infos.get(name) or {})
                moves[name] = masks.random_action(game.action_space, mask, rng, name)
        if not moves:
            break
        observations, rewards, terminations, truncations, infos = game.step(moves)
        if have_left & rewards.keys():
            return True
        have_left.update(name for name in moves if terminations.get(name) or truncations.get(name))
    return False
