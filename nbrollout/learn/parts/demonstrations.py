"""Turns recorded episodes into rows of steps that a head can be fitted to."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.core.spaces import FlatSpace, leaves_of, map_nested
from nbrollout.data.episode import Episode, origin_of
from nbrollout.envs.multi_agent import NO_TURN
from nbrollout.files import saved_spaces
from nbrollout.policy.acting import masks
from nbrollout.policy.heads.base import Head
from nbrollout.policy.heads.config import initial_state, spaces_of


@dataclass(frozen=True)
class Demonstrations:
    """The steps of some episodes, one after the other. In a game, each agent's steps come in turn."""

    steps: dict[str, Any]
    """`observations`, `actions` and, for a head that takes one, `mask`. Each has a row for each step."""
    lengths: np.ndarray
    """How many rows each episode has, or in a game, each agent's part of it."""
    episode_numbers: np.ndarray
    """Which of the given episodes each row is from."""

    @classmethod
    def of(cls, episodes: Episode | Iterable[Episode], head: Head) -> "Demonstrations":
        """Checks the episodes against the head's spaces and mask."""
        if head._env_normalizer is not None:
            raise ValueError(
                f"The env's {head._env_normalizer} scales observations by running statistics, and the episodes were "
                "recorded under other ones, so the clone would act wrongly. Leave that wrapper out, and give the head "
                "normalize=nbr.RunningNorm()."
            )
        listed = list(episodes) if isinstance(episodes, Iterable) else [episodes]
        if not all(isinstance(each, Episode) for each in listed):
            raise TypeError(
                "episodes must be an nbr.Episodes, such as pool.episodes(10), game.episodes or "
                f"nbr.Episodes.load(path); not {episodes!r:.80}."
            )
        parts = []
        lengths = []
        numbers = []
        for number, episode in enumerate(listed):
            for own in played_parts(episode):
                parts.append(_steps_of(own, head, f"episodes[{number}]"))
                lengths.append(len(own))
                numbers.append(number)
        if not parts:
            raise ValueError("There is no step to learn from. Play at least one episode to its end first.")
        steps = map_nested(lambda *arrays: np.concatenate(arrays), *parts)
        return cls(steps, np.array(lengths), np.repeat(numbers, lengths))

    def __len__(self) -> int:
        return len(self.episode_numbers)

    def summary(self) -> str:
        """A text that tells these steps from any others, for the record of an experiment."""
        checksum = zlib.crc32(self.lengths.astype(np.int64).tobytes())
        for array in leaves_of([self.steps["observations"], self.steps["actions"]]):
            if not array.dtype.hasobject:
                checksum = zlib.crc32(array.tobytes(), checksum)
        return f"{len(self):,} steps with the checksum {checksum:08x}"

    def held_out(self, share: float, rng: np.random.Generator) -> np.ndarray:
        """Marks about this share of the rows, and leaves some unmarked.

        The steps of one episode are much alike, so that a loss on some says little about a fit to the others. Whole
        episodes are therefore marked, unless there is only one.
        """
        groups = self.episode_numbers if len(set(self.episode_numbers)) > 1 else np.arange(len(self))
        distinct = np.unique(groups)
        count = min(max(1, round(share * len(distinct))), len(distinct) - 1) if share else 0
        return np.isin(groups, rng.permutation(distinct)[:count])

    def sequences(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Cuts each episode up. It gives the rows, as `[sequences, length]`, and which of those are not padding."""
        ends = np.cumsum(self.lengths)
        starts = [np.arange(end - count, end, length) for end, count in zip(ends, self.lengths)]
        lasts = np.repeat(ends - 1, list(map(len, starts)))[:, None]
        rows = np.concatenate(starts)[:, None] + np.arange(length)
        return np.minimum(rows, lasts), rows <= lasts

    def with_states(self, head: Head) -> dict[str, Any]:
        """The steps, and for a recurrent head also `state`: what it would remember before each, as it is now."""
        if head.state is None:
            return self.steps
        states = map_nested(lambda part: np.repeat(part[None], len(self), 0), initial_state(head.state))
        starts = np.cumsum(self.lengths) - self.lengths
        for step in range(self.lengths.max() - 1):
            rows = starts[self.lengths > step + 1] + step
            now = rows_at(self.steps | {"state": states}, rows)
            _, after = head(now["observations"], deterministic=True, mask=now.get("mask"), state=now["state"])
            for whole, part in zip(leaves_of(states), leaves_of(after)):
                whole[rows + 1] = part
        return self.steps | {"state": states}


def played_parts(episode: Episode) -> list[Episode]:
    """The episode itself, or in a game each agent's own, as far as they have steps."""
    parts = list(episode.agents.values()) or [episode]
    # If a game ended before the player's turn, its one step holds an action that was never played.
    return [own for own in parts if len(own) and not any(NO_TURN in info for info in own.infos[:2])]


def rows_at(steps: Any, rows: np.ndarray) -> Any:
    return map_nested(lambda part: part[rows], steps)


def _steps_of(episode: Episode, head: Head, name: str) -> dict[str, Any]:
    observation_space, action_space = map(FlatSpace, spaces_of(head))
    origin = origin_of(episode)
    if origin is not None:
        saved_spaces.check_fit(origin, observation_space.space, action_space.space, name, "the pool's env")
    parts = observation_space.fit(episode.observations, f"{name}.observations", (len(episode) + 1,))
    observations = observation_space.nest([part[:-1] for part in parts])
    actions = action_space.nest(action_space.fit_actions(episode.actions, f"{name}.actions", len(episode)))
    steps = {"observations": observations, "actions": actions}
    spec = masks.mask_spec(head.mask, observation_space, action_space)
    if spec is not None:
        steps["mask"] = _masks_of(episode, observations, spec, name)
        _refuse_illegal(steps["mask"], actions, spec, name)
    return steps


def _masks_of(episode: Episode, observations: Any, spec: masks.MaskSpec, name: str) -> np.ndarray:
    what = f"The mask in {name}"
    if spec.is_observed:
        return masks.as_flat_mask(observations[spec.name], (len(episode), spec.width), what) != 0
    if "mask" in episode.extras:
        return masks.as_flat_mask(episode.extras["mask"], (len(episode), spec.width), what) != 0
    # A mask that the env gives by a method may not have been recorded. The head is then fitted over all actions, which
    # teaches it the same odds among the legal ones.
    found = np.ones((len(episode), spec.width), bool)
    for row, info in zip(found, episode.infos):
        mask = info.get(spec.name, info.get(masks.USUAL_NAME))
        if mask is not None:
            row[:] = masks.as_flat_mask(mask, (spec.width,), what)
    return found


def _refuse_illegal(legal: np.ndarray, actions: np.ndarray, spec: masks.MaskSpec, name: str) -> None:
    choices = spec.choices
    indices = (actions if choices.start is None else actions - choices.start).reshape(len(legal), -1)
    columns = indices.astype(np.int64) + [span.start for span in choices.spans]
    is_legal = np.take_along_axis(legal, columns, 1).all(1)
    if not is_legal.all():
        step = int(is_legal.argmin())
        raise ValueError(
            f"At step {step}, {name} takes the action {actions[step]}, which the mask {spec.name!r} forbids, so the "
            "head can't learn to take it. Leave that episode out, or set policy.mask = None while it is cloned."
        )
