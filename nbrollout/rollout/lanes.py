"""Ordinary envs, stepped one after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.place import Blame, Meter, Refusal
from nbrollout.rollout import contract, infos, loop
from nbrollout.rollout.group import blamed
from nbrollout.rollout.tape import Tape
from nbrollout.spaces import Layout


@dataclass(eq=False)
class Lane:
    """An env and the episode that it is in."""

    env: Any
    index: int
    seed: int | None = None
    length: int = 0
    """The episode's steps before the tape's first."""
    total: float = 0.0

    def begin(self, layout: Layout, seed: int | None = None) -> list[Any]:
        """Resets the env, and gives the observation's leaves."""
        self.seed, self.length, self.total = seed, 0, 0.0
        with blamed(self.index, "in reset" if seed is None else f"in reset with seed {seed}"):
            observation, _ = contract.reset(self.env) if seed is None else contract.reset(self.env, seed=seed)
            return layout.fit(observation, "The observation from reset()")


class Lanes:
    """With `carries_on`, an env whose episode ends starts another. Without, it stands still from then on."""

    def __init__(
        self, lanes: Sequence[Lane], tape: Tape, layouts: tuple[Layout, Layout], meter: Meter, *, carries_on: bool
    ) -> None:
        self.lanes, self.tape = lanes, tape
        self.running, self.has_enough = len(lanes), False
        self.rewards: list[float] = []
        self.outcomes: list[tuple[int, int, float, int]] = []
        self.info_positions: list[int] = []
        self.infos: list[dict[str, Any]] = []
        self.totals = [lane.total for lane in lanes]
        self._layout, self._action_layout = layouts
        self._meter, self._carries_on = meter, carries_on
        self._steps = [lane.env.step for lane in lanes]
        self._for_the_env = loop.for_the_env(self._action_layout)
        leaf = self._layout.leaves[0]
        is_array = self._layout.is_single and not leaf.is_ragged
        self._shape, self._dtype = leaf.shape, leaf.dtype if is_array else None

    def step(self, actions: list[np.ndarray], t: int) -> list[int] | None:
        layout, actions = self._action_layout, self._for_the_env(actions)
        each_action: Any = actions[0] if layout.is_single else map(layout.nest, zip(*actions))
        meter, shape, dtype, ndarray = self._meter, self._shape, self._dtype, np.ndarray
        row, keep_reward, totals = self.tape.observations[0][t + 1], self.rewards.append, self.totals
        ended = None
        at = -1
        try:
            for step, action in zip(self._steps, each_action):
                at += 1
                meter.beat += 1
                if meter.attention:
                    meter.attend()
                observation, reward, terminated, truncated, info = step(action)
                if type(observation) is ndarray and observation.dtype is dtype and observation.shape == shape:
                    row[at] = observation
                else:
                    self._write(self._layout.fit(observation, "The observation from step()"), t + 1, at)
                if type(reward) is not float:
                    reward = contract.as_reward(reward)
                keep_reward(reward)
                totals[at] += reward
                if info and self._carries_on:
                    self.info_positions.append(len(self.rewards) - 1)
                    self.infos.append(infos.copied(info))
                if terminated or truncated:
                    self._end(t, at, terminated, truncated)
                    ended = [at] if ended is None else [*ended, at]
        except (Blame, Refusal):
            raise
        except (Exception, SystemExit) as error:
            lane = self.lanes[at]
            episode = "an episode" if lane.seed is None else f"the episode with seed {lane.seed}"
            raise Blame(f"env {lane.index}", f"at step {lane.length + t} of {episode}") from contract.explained(error)
        return ended

    def idle(self) -> list[int]:
        return [] if self._carries_on else [at for _, at, _, _ in self.outcomes]

    def finish(self, steps: int) -> np.ndarray:
        """Brings the lanes up to date after the last step, and gives the rewards."""
        for lane, total in zip(self.lanes, self.totals):
            lane.length, lane.total = lane.length + steps, total
        return np.array(self.rewards, np.float64).reshape(steps, len(self.lanes))

    def _write(self, parts: list[Any], t: int, at: int) -> None:
        for record, part in zip(self.tape.observations, parts):
            record[t, at] = part

    def _end(self, t: int, at: int, terminated: Any, truncated: Any) -> None:
        tape, lane = self.tape, self.lanes[at]
        tape.flags[0, t, at], tape.flags[1, t, at] = bool(terminated), bool(truncated)
        self.outcomes.append((t, at, self.totals[at], lane.length + t + 1))
        if self._carries_on:
            tape.keep_final(t, at)
            self._meter.beat += 1
            self._write(lane.begin(self._layout), t + 1, at)
            self.totals[at], lane.length = 0.0, -(t + 1)
        else:
            last = self._layout.nest([record[t + 1, at] for record in tape.observations])
            self._steps[at] = lambda action: (last, 0.0, False, False, None)
            self.running -= 1
            self.has_enough = 2 * self.running <= len(self.lanes)
