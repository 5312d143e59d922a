"""`Stepper`, which the loop steps; and what the steppers of ordinary envs, games and compiled envs share."""

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nbrollout.core.spaces import FlatSpace
from nbrollout.core.task import WorkerStats
from nbrollout.data.fragment import FinalObservations
from nbrollout.envs import api_checks
from nbrollout.envs.group import user_code
from nbrollout.envs.multi_agent import NO_TURN
from nbrollout.envs.recorders import GameRecorder, GameResult
from nbrollout.policy.acting.actors import EnvPositions
from nbrollout.policy.acting.masks import MaskSpec
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.rollout.steppers.masks import MaskReader

InfoCopy = Callable[[Any], dict[str, Any]]
"""Makes the copy of an info that is kept."""


class StepperParts(NamedTuple):
    """All that a stepper needs of its worker and of the policy."""

    observations: FlatSpace
    actions: FlatSpace
    clip: Callable[[Sequence[np.ndarray]], list[np.ndarray]]
    """Brings the leaves of actions within their space's bounds."""
    stats: WorkerStats
    mask: MaskSpec | None
    has_memory: bool
    """Whether the policy carries something from step to step, and so must hear of each new episode."""


class Stepper(abc.ABC):
    """Envs that are stepped together, and write what they return into a buffer.

    If the policy has a mask, a stepper fills `mask_reader` for each state, and checks it before the policy sees it.
    """

    def __init__(self, parts: StepperParts, buffer: RolloutBuffer, envs: int) -> None:
        self.buffer = buffer
        self.running = envs
        """How many envs the next step will move."""
        self.is_finished = False
        self.mask_reader = None if parts.mask is None else MaskReader(parts.mask, buffer.max_steps, buffer.envs)
        self._flat_space = parts.observations
        self._action_flat_space = parts.actions
        self._clip = parts.clip
        self._stats = parts.stats

    @abc.abstractmethod
    def step(self, actions: list[np.ndarray], t: int) -> EnvPositions | None:
        """Steps with one array per leaf of the action space. It returns the columns that were reset, or None."""

    @abc.abstractmethod
    def idle(self) -> list[int]:
        """The columns that still show their episode's last observation, and won't use the next action."""

    @abc.abstractmethod
    def locate(self, column: int, t: int) -> tuple[str, str]:
        """Says, for an error, which env has this column and where it is at step `t` of the buffer."""

    def finals(self) -> FinalObservations:
        """The last observations of the episodes that were followed by a reset."""
        return self.buffer.finals()

    def _check_masks(self, t: int) -> None:
        if self.mask_reader:
            self.mask_reader.check(t, lambda column: self.locate(column, t), self.idle())


@dataclass(eq=False)
class EnvEpisode:
    """An env and the episode that it is in."""

    env: Any
    index: int
    seed: int | None = None
    length: int = 0
    """The steps that the episode took before the first step of the current buffer."""
    total: float = 0.0
    infos: list[Any] = field(default_factory=list)
    """The latest info of each of the env's columns, in which the next step may have to find a mask."""
    recorder: GameRecorder | None = None
    """If this is set, the episode is a whole game, which goes on after a lost life."""
    result: GameResult | None = None
    """What the last info told, if the episode has ended and its env is not reset."""

    def reset(self, flat_space: FlatSpace, seed: int | None = None, options: Any = None) -> list[list[Any]]:
        """Resets the env, and returns the observation's leaves for each of its columns."""
        self.seed = seed
        self.length = 0
        self.total = 0.0
        with user_code(self.index, "in reset" if seed is None else f"in reset with seed {seed}"):
            observation, info = api_checks.reset_with_seed(self.env, seed, options)
            self.infos = [info]
            return [flat_space.fit(observation, "The observation from reset()")]

    def locate(self, t: int) -> tuple[str, str]:
        """Says, for an error, which env this is and where it is at step `t` of the current buffer."""
        which = "an episode" if self.seed is None else f"the episode with seed {self.seed}"
        return f"env {self.index}", f"at step {self.length + t} of {which}"


class EpisodeStepper(Stepper):
    """Steps some envs in turn. When an episode ends, its env is reset if `autoreset` is set, and stays idle if not.

    If `copy_info` is None, no info is kept.
    """

    def __init__(
        self,
        parts: StepperParts,
        episodes: Sequence[EnvEpisode],
        buffer: RolloutBuffer,
        copy_info: InfoCopy | None,
        *,
        autoreset: bool,
    ) -> None:
        super().__init__(parts, buffer, len(episodes))
        self.episodes = episodes
        self.ended: list[tuple[int, int, float, int]] = []
        """The step, column, return and length of each episode that ended."""
        self.finished: dict[int, int] = {}
        """Without `autoreset`, the steps after which each env's episode was over, by its position in `episodes`."""
        self.infos: dict[int, dict[str, Any]] = {}
        """The infos that are not empty, by `step * columns + column`."""
        self.alive: np.ndarray | None = None
        """In games, whether each column's agent took each step."""
        self._autoreset = autoreset
        self._copy_info = copy_info
        self._set_up()
        if self.mask_reader:
            self._read_first_masks()
            self._check_masks(0)

    def _set_up(self) -> None:
        """A subclass makes here what it needs for its steps, before the first masks are read."""

    def _read_first_masks(self) -> None:
        self._read_masks(0, range(self.buffer.envs))

    def idle(self) -> list[int]:
        return list(self.finished)

    @abc.abstractmethod
    def finish(self, steps: int) -> np.ndarray:
        """Brings the episodes up to date after the last step, and returns the rewards."""

    def complete(self, actions: list[np.ndarray], extras: dict[str, Any]) -> np.ndarray | None:
        """Finishes a batch once the policy has done its part. It returns `alive`, or None if all rows are."""
        alive = None
        for t, column, _, length in self.ended if self.infos else ():
            if length == 1 and NO_TURN in self.infos.get(t * self.buffer.envs + column, ()):
                if alive is None:
                    alive = np.ones(self.buffer.flags.shape[1:], bool)
                alive[t, column] = False
        return alive

    def locate(self, column: int, t: int) -> tuple[str, str]:
        return self.episodes[column].locate(t)

    def last_step(self, t: int, column: int) -> tuple[Any, bool]:
        """The info and `truncated` of a step that ended an episode."""
        return self.infos.get(t * self.buffer.envs + column), self.buffer.flags[1, t, column]

    def _agent_name(self, column: int) -> Any:
        return None

    def _record_end(self, t: int, column: int, terminated: Any, truncated: Any, total: float, length: int) -> None:
        self.buffer.flags[0, t, column] = bool(terminated)
        self.buffer.flags[1, t, column] = bool(truncated)
        self.ended.append((t, column, total, length))
        if self._autoreset:
            self.buffer.keep_final(t, column)

    def _finish(self, steps_by_position: dict[int, int]) -> None:
        self.finished |= steps_by_position
        self.running -= len(steps_by_position)
        # Once half the envs are idle, it pays to stop and give their columns to new episodes.
        self.is_finished = 2 * self.running <= len(self.episodes)

    def _read_masks(self, t: int, columns: Iterable[int]) -> None:
        """Reads the masks of states that no step of this buffer led to: those of its start, and of resets."""
        reader = self.mask_reader
        if reader is None:
            return
        width = self.buffer.envs // len(self.episodes)
        idle = self.idle()
        for column in columns:
            if column not in idle:
                episode = self.episodes[column // width]
                observation = self._flat_space.nest([array[t, column] for array in self.buffer.observations])
                with user_code(*self.locate(column, t)):
                    info = episode.infos[column % width]
                    agent = self._agent_name(column)
                    reader.masks[t, column] = reader.read(episode.env, observation, info, agent=agent)
