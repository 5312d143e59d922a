"""What a worker's steppers of ordinary envs and of multi-agent games share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbrollout.data.fragment import FinalObservations
from nbrollout.envs import api_checks
from nbrollout.envs.group import user_code
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.rollout.masks import MaskReader
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.spaces import FlatSpace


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

    def reset(self, flat_space: FlatSpace, seed: int | None = None, options: Any = None) -> list[list[Any]]:
        """Resets the env, and returns the observation's leaves for each of its columns."""
        self.seed, self.length, self.total = seed, 0, 0.0
        with user_code(self.index, "in reset" if seed is None else f"in reset with seed {seed}"):
            observation, info = api_checks.reset_with_seed(self.env, seed, options)
            self.infos = [info]
            return [flat_space.fit(observation, "The observation from reset()")]

    def locate(self, t: int) -> tuple[str, str]:
        """Says, for an error, which env this is and where it is at step `t` of the current buffer."""
        which = "an episode" if self.seed is None else f"the episode with seed {self.seed}"
        return f"env {self.index}", f"at step {self.length + t} of {which}"


class EpisodeStepper:
    """Steps some envs in turn. When an episode ends, its env is reset if `autoreset` is set, and stays idle if not.

    `copy_info` makes the copy of an info that is kept. With None, no info is.
    """

    def __init__(
        self,
        worker: PoolWorkerState,
        episodes: Sequence[EnvEpisode],
        buffer: RolloutBuffer,
        copy_info: Callable[[Any], dict[str, Any]] | None,
        *,
        autoreset: bool,
    ) -> None:
        self.episodes, self.buffer = episodes, buffer
        self.running, self.is_finished = len(episodes), False
        self.ended: list[tuple[int, int, float, int]] = []
        """The step, column, return and length of each episode that ended."""
        self.finished: dict[int, int] = {}
        """Without `autoreset`, the steps after which each env's episode was over, by its position in `episodes`."""
        self.infos: dict[int, dict[str, Any]] = {}
        """The infos that are not empty, by `step * columns + column`."""
        self.alive: np.ndarray | None = None
        """In games, whether each column's agent took each step."""
        spec = worker.policy.mask
        self.mask_reader = None if spec is None else MaskReader(spec, buffer.flags.shape[1], buffer.envs)
        self._flat_space, self._action_flat_space = worker.flat_spaces
        self._stats, self._autoreset, self._copy_info = worker.stats, autoreset, copy_info
        self._clip = worker.clip
        self.start()

    def start(self) -> None:
        """Finishes the set-up, which includes the masks for the first step."""
        if self.mask_reader:
            self._read_masks(0, range(self.buffer.envs))
            self._check_masks(0)

    def step(self, actions: list[np.ndarray], t: int) -> list[int] | None:
        raise NotImplementedError

    def finals(self) -> FinalObservations:
        return self.buffer.finals()

    def idle(self) -> list[int]:
        return list(self.finished)

    def finish(self, steps: int) -> np.ndarray:
        """Brings the episodes up to date after the last step, and returns the rewards."""
        raise NotImplementedError

    def locate(self, column: int, t: int) -> tuple[str, str]:
        return self.episodes[column].locate(t)

    def _agent_name(self, column: int) -> Any:
        return None

    def _record_end(self, t: int, column: int, terminated: Any, truncated: Any, total: float, length: int) -> None:
        self.buffer.flags[0, t, column], self.buffer.flags[1, t, column] = bool(terminated), bool(truncated)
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
        if not (reader := self.mask_reader):
            return
        width, idle = self.buffer.envs // len(self.episodes), self.idle()
        for column in columns:
            if column not in idle:
                episode = self.episodes[column // width]
                observation = self._flat_space.nest([array[t, column] for array in self.buffer.observations])
                with user_code(*self.locate(column, t)):
                    info, agent = episode.infos[column % width], self._agent_name(column)
                    reader.masks[t, column] = reader.read(episode.env, observation, info, agent=agent)

    def _check_masks(self, t: int) -> None:
        assert self.mask_reader is not None
        self.mask_reader.check(t, lambda column: self.locate(column, t), self.idle())
