"""A replay buffer for hindsight experience replay (Andrychowicz et al., 2017), with the strategy "future"."""

import inspect
from array import array
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbrollout.core import validation
from nbrollout.core.spaces import leaves_of, map_nested
from nbrollout.learn.parts.demonstrations import rows_at
from nbrollout.learn.parts.replay_buffer import ReplayBuffer, refuse_nan

_ACHIEVED = "achieved_goal"
_DESIRED = "desired_goal"
_TOLERANCE = 1e-4
"""An env may compute a reward from numbers that are more exact than those in its observation."""


class HindsightBuffer(ReplayBuffer):
    """A `ReplayBuffer` that pretends, for most transitions, that the goal was one which their episode reached later.

    The observation must be a Dict with `achieved_goal` and `desired_goal`. Transitions are relabelled as they are
    drawn, so they take no more memory.

    A goal counts as reached where the reward is that of standing exactly on it. If that has always ended the episode in
    the env, it ends a relabelled transition too, and reaching the old goal no longer does. Until the env has reached
    a goal, its `compute_terminated` is asked, if `compute_reward` is the method of an env that has one.

    Args:
        capacity: How many transitions it keeps. After that, each new one replaces the oldest.
        compute_reward: The env's reward as a function of `(achieved_goal, desired_goal, info)`, such as
            `env.unwrapped.compute_reward`. It gets a row for each transition, and empty infos. It may leave `info` out.
        goals: How many relabelled transitions are drawn for each real one, on average.

    Raises:
        TypeError, ValueError: `compute_reward` is no such function, or a number is out of range.

    Example:
        >>> import gymnasium as gym, numpy as np
        >>> states = gym.spaces.Discrete(16)
        >>> space = gym.spaces.Dict(achieved_goal=states, desired_goal=states)
        >>> with_goal = lambda state: {"achieved_goal": state, "desired_goal": 15}
        >>> env = gym.wrappers.TransformObservation(gym.make("FrozenLake-v1"), with_goal, space)
        >>> buffer = nbr.learn.HindsightBuffer(1000, lambda achieved, desired: achieved == desired)
        >>> with nbr.RolloutPool(env, seed=0) as pool:
        ...     buffer.add(pool.episodes(5))
        >>> bool(buffer.sample(100, 0)["rewards"].mean() > 0.2)  # Though no episode found the real goal.
        True
    """

    def __init__(self, capacity: int, compute_reward: Callable[..., Any], goals: float = 4) -> None:
        super().__init__(capacity)
        self.compute_reward = compute_reward
        self.goals = validation.number("goals", goals, least=0)
        _takes_infos(compute_reward)  # This raises for anything but such a function.
        self._episodes = np.empty(0, object)
        """For each row, the numbers of its episode's transitions, in one array that all of those rows share."""
        self._steps = np.empty(0, np.int64)
        """For each row, its place in that array."""
        self._arrivals = 0
        """How many of the transitions that were added have reached their goal."""
        self._ending_arrivals = 0
        """How many of those were terminated."""

    def _transitions(self, first: np.ndarray, rng: np.random.Generator, n_step: int, gamma: float) -> dict[str, Any]:
        found = super()._transitions(first, rng, n_step, gamma)
        is_relabelled = rng.random(len(first)) < self.goals / (self.goals + 1)
        if is_relabelled.any():
            rows = first[is_relabelled]
            relabelled = self._relabelled(rows, self._achieved_by(self._later_rows(rows, rng)), n_step, gamma)
            map_nested(lambda whole, part: whole.__setitem__(is_relabelled, part), found, relabelled)
        return found

    def _later_rows(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each row, a random one of its episode: itself or a later one. Those are newer, and so still stored."""
        episodes = self._episodes[rows].tolist()
        steps = rng.integers(self._steps[rows], list(map(len, episodes)))
        return np.array([episode[step] for episode, step in zip(episodes, steps.tolist())]) % self.capacity

    def _relabelled(self, first: np.ndarray, goals: Any, n_step: int, gamma: float) -> dict[str, Any]:
        """The transitions that begin in these rows, as they would have been with these goals."""
        best = self._rewards(goals, goals)
        rewards, is_over = self._outcome(first, goals, best)
        last = first.copy()
        discounts = np.full(len(first), gamma)
        for _ in range(n_step - 1):
            going = np.flatnonzero((self._links[last] >= 0) & ~is_over)
            if not len(going):
                break
            last[going] = self._links[last[going]] % self.capacity
            later_rewards, is_over[going] = self._outcome(last[going], rows_at(goals, going), best[going])
            rewards[going] += discounts[going] * later_rewards
            discounts[going] *= gamma
        found = self._spanning(first, last)
        found["observations"][_DESIRED] = goals
        found["next_observations"][_DESIRED] = goals
        # An episode that only its old goal had ended is now one that was cut off, so its last state has a value.
        truncated = found["truncated"] | (found["terminated"] & ~is_over)
        return found | {"rewards": rewards, "discounts": discounts, "terminated": is_over, "truncated": truncated}

    def _outcome(self, rows: np.ndarray, goals: Any, best: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards of single steps under other goals, and whether they would have been terminated."""
        rewards = self._rewards(self._achieved_by(rows), goals)
        terminated = self._fields["terminated"][rows]
        if not self._do_goals_end_episodes(goals):
            return rewards, terminated
        if terminated.any():
            ended = rows[terminated]
            old_goals = rows_at(self._fields["observations"][_DESIRED], ended)
            terminated[terminated.nonzero()] = ~self._has_arrived(self._achieved_by(ended), old_goals)
        return rewards, terminated | (rewards == best)

    def _do_goals_end_episodes(self, goals: Any) -> bool:
        if self._arrivals:
            return self._arrivals == self._ending_arrivals
        # Those of Gymnasium-Robotics take only one goal at a time.
        compute_terminated = getattr(getattr(self.compute_reward, "__self__", None), "compute_terminated", None)
        goal = map_nested(lambda part: part[0], goals)
        return compute_terminated is not None and bool(compute_terminated(goal, goal, {}))

    def _achieved_by(self, rows: np.ndarray) -> Any:
        return self._successors(rows, self._fields["observations"][_ACHIEVED], self._spare[_ACHIEVED])

    def _has_arrived(self, achieved: Any, desired: Any) -> np.ndarray:
        return self._rewards(achieved, desired) == self._rewards(desired, desired)

    def _rewards(self, achieved: Any, desired: Any) -> np.ndarray:
        count = len(leaves_of(desired)[0])
        infos = [np.full(count, {})] if _takes_infos(self.compute_reward) else []
        try:
            # It gets copies, since it may compute in place.
            given = self.compute_reward(map_nested(np.copy, achieved), map_nested(np.copy, desired), *infos)
            rewards = np.array(given, np.float64)
        except Exception as error:
            error.add_note(f"This happened in compute_reward, which gets {count:,} goals at once, and empty infos.")
            raise
        if rewards.shape != (count,):
            raise ValueError(
                f"compute_reward got {count:,} goals at once, and must give a reward for each, but gave shape "
                f"{rewards.shape}. Compare along the last axis, as in np.linalg.norm(achieved - desired, axis=-1)."
            )
        if not np.isfinite(rewards).all():
            raise FloatingPointError("compute_reward gave NaN or infinity, so nothing was trained on this batch.")
        return rewards

    def _prepare(self, rows: dict[str, Any]) -> None:
        _check_goals(rows["observations"])
        refuse_nan(rows)  # Or it would be blamed on compute_reward.
        if not len(rows["rewards"]):
            return super()._prepare(rows)
        self._check_rewards(rows)
        has_arrived = self._has_arrived(rows["next_observations"][_ACHIEVED], rows["observations"][_DESIRED])
        super()._prepare(rows)
        self._arrivals += int(has_arrived.sum())
        self._ending_arrivals += int(rows["terminated"][has_arrived].sum())

    def _check_rewards(self, rows: dict[str, Any]) -> None:
        """Real and relabelled transitions are learnt from together, so their rewards must follow one rule."""
        computed = self._rewards(rows["next_observations"][_ACHIEVED], rows["observations"][_DESIRED])
        differs = np.flatnonzero(~np.isclose(computed, rows["rewards"], _TOLERANCE, _TOLERANCE))
        # Rounding can put a rare transition on the other side of a threshold.
        if len(differs) > max(1, len(computed) // 100):
            at = differs[0]
            raise ValueError(
                f"compute_reward differs from the env's reward in {len(differs):,} of {len(computed):,} transitions: "
                f"it gives {computed[at]:g} where the env gave {rows['rewards'][at]:g}. Make the two agree, and "
                "leave out wrappers that change rewards or goals."
            )

    def _allocate(self, rows: dict[str, Any]) -> None:
        super()._allocate(rows)
        self._episodes = np.empty(self.capacity, object)
        self._steps = np.zeros(self.capacity, np.int64)

    def _store(self, rows: dict[str, Any], links: np.ndarray) -> None:
        first_new = self._added
        super()._store(rows, links)
        self._find_episodes(self._unfinished[self._unfinished >= self._oldest], max(first_new, self._oldest))

    def _find_episodes(self, unfinished: np.ndarray, first_new: int) -> None:
        """Puts each transition from `first_new` on into its episode. Those that are `unfinished` may lead to one."""
        new = np.arange(first_new, self._added)
        self._episodes[new % self.capacity] = None
        numbers = np.concatenate([unfinished, new])
        for number, link in zip(numbers.tolist(), self._links[numbers % self.capacity].tolist()):
            row = number % self.capacity
            if self._episodes[row] is None:
                self._episodes[row] = array("q", [number])
                self._steps[row] = 0
            if link >= first_new:
                episode = self._episodes[row]
                self._episodes[link % self.capacity] = episode
                self._steps[link % self.capacity] = len(episode)
                episode.append(link)

    def _to_record(self) -> dict[str, Any]:
        return super()._to_record() | {"arrivals": [self._arrivals, self._ending_arrivals]}

    def _restore(self, record: dict[str, Any]) -> None:
        """The record may be that of a plain `ReplayBuffer`."""
        if not record["fields"]:
            return
        _check_goals(record["fields"]["observations"])
        super()._restore(record)
        self._find_episodes(np.empty(0, np.int64), self._oldest)
        self._arrivals, self._ending_arrivals = record.get("arrivals", (0, 0))

    def _nbrollout_parts(self) -> dict[str, Any]:
        """`compute_reward` is left out. It agrees with the env, which is part of the experiment already."""
        return super()._nbrollout_parts() | {"goals": self.goals}


def _takes_infos(compute_reward: Callable[..., Any]) -> bool:
    for count in (3, 2):
        try:
            inspect.signature(compute_reward).bind(*range(count))
        except (TypeError, ValueError):
            continue
        return count == 3
    raise TypeError(
        "compute_reward must be a function of (achieved_goal, desired_goal, info), such as "
        f"env.unwrapped.compute_reward; not {compute_reward!r:.80}."
    )


def _check_goals(observations: Any) -> None:
    if not (isinstance(observations, Mapping) and {_ACHIEVED, _DESIRED} <= observations.keys()):
        found = f"has the keys {list(observations)}" if isinstance(observations, Mapping) else "is no Dict"
        raise ValueError(
            f"A HindsightBuffer needs observations with the keys {_ACHIEVED!r} and {_DESIRED!r}, and this one {found}."
        )
    achieved = leaves_of(observations[_ACHIEVED])
    desired = leaves_of(observations[_DESIRED])
    if [part.shape for part in achieved] != [part.shape for part in desired] or not all(
        np.can_cast(one.dtype, other.dtype, "same_kind") for one, other in zip(achieved, desired)
    ):
        raise ValueError(f"An {_ACHIEVED} takes the place of the {_DESIRED}, so give the two the same space.")
