"""What a worker keeps between calls: its envs, where their episodes stand, and the loop that steps them."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from nbrollout.envs import api_checks, seeding
from nbrollout.envs.group import EnvGroup, user_code
from nbrollout.envs.seeding import SeedUse
from nbrollout.task import UserCodeError, WorkerContext
from nbrollout.vector import infos
from nbrollout.vector.buffers import SharedBuffers, pack_rows


class LostStep(Enum):
    """Why an env can't go on with the episode that the caller knows. The value is the flag's key in `info`."""

    WORKER_LOST = "worker_lost"
    STEP_LOST = "step_lost"
    """An episode ended or began in a step whose results never reached the caller."""


class StepResult(NamedTuple):
    """All that a step or reset gave and shared memory doesn't hold. Where that is nothing, None is sent."""

    infos: infos.StepInfos
    finals: dict[int, tuple[Any, dict[Any, Any]]]
    """The last observation and info of each env that was reset within the step."""
    gaps: dict[int, LostStep]
    """These envs were left alone."""
    written: Sequence[int]
    arrays: list[np.ndarray | bytes]
    """The `written` rows of the board's unshared arrays."""


class VectorWorker:
    def __init__(self, context: WorkerContext, seed: int) -> None:
        self.group = EnvGroup(context, seed)
        self.line: Any = None
        """This worker's end of the fast route, if there is one."""
        self._stats = context.stats
        self._ended: set[int] = set()
        self._lengths: dict[int, int] = {}
        self._returns: dict[int, float] = {}
        # By env: the step that the caller must have received for the gap to be closed.
        self._unseen: dict[int, tuple[float, LostStep]] = {}

    def arrange(self, board: SharedBuffers, mode: AutoresetMode) -> None:
        self._board = board
        self._resets_next, self._resets_at_once = mode is AutoresetMode.NEXT_STEP, mode is AutoresetMode.SAME_STEP
        self._indices = indices = list(self.group.entries)
        self._envs = [entry.env for entry in self.group.entries.values()]
        self._actions = [each[indices[0] : indices[-1] + 1] for each in board.actions]
        # Setting one element of a memoryview takes half the time.
        self._outcomes = board.rewards.data, board.terminated.data, board.truncated.data
        leaf = board.flat_space.leaves[0] if board.flat_space.is_single and not board.is_ragged else None
        self._plain_form = leaf and (leaf.shape, leaf.dtype)
        for index in indices:
            self._begin(index)

    def take_over(self) -> None:
        """Stands in for a worker that was lost in the middle of its episodes."""
        with self._stats.slow_section():
            self.group.each("in reset()", api_checks.reset)
        self._unseen = dict.fromkeys(self.group.entries, (math.inf, LostStep.WORKER_LOST))

    def reset(self, arguments: Mapping[int, Mapping[str, Any]], bank: int) -> StepResult | None:
        began, failure = perf_counter(), None
        gathered: dict[int, dict[Any, Any]] = {index: {} for index in self._indices}
        for index, keywords in arguments.items():
            self._stats.heartbeat += 1
            if self._stats.check_in_requested:
                self._stats.check_in()
            entry = self.group.entries[index]
            try:
                with user_code(index, "in reset()"):
                    if isinstance(seed := keywords.get("seed"), int) and seed >= 0:
                        self.group.globals.seed(seeding.sequence(seed, SeedUse.GLOBALS))
                        entry.rngs.reseed(seeding.sequence(seed, SeedUse.ENV_GENERATORS))
                    observation, info = api_checks.reset(entry.env, **keywords)
                    self._begin(index)
                    self._unseen.pop(index, None)
                    self._write(observation, index, bank)
                    gathered[index] = dict(info)
            except UserCodeError as error:
                failure = failure or error
        self._stats.work_seconds += perf_counter() - began
        if failure:
            raise failure
        return self._report(list(gathered.values()), {}, {}, list(arguments), bank)

    def shared_actions(self, kind: int) -> np.ndarray:
        return self._actions[kind].copy()  # An env may keep its action.

    def step(self, number: int, delivered: int, bank: int, actions: Iterable[Any]) -> StepResult | None:
        """Steps every env, even after one has raised, so that what happens doesn't depend on who shares a worker."""
        began, stats, failure = perf_counter(), self._stats, None
        gaps = self._gaps(number, delivered) if self._unseen else {}
        rewards, terminations, truncations = self._outcomes
        ended, lengths, returns, write = self._ended, self._lengths, self._returns, self._write
        gathered: list[dict[Any, Any]] = []
        finals: dict[int, tuple[Any, dict[Any, Any]]] = {}
        for index, env, action in zip(self._indices, self._envs, actions):
            stats.heartbeat += 1
            if stats.check_in_requested:
                stats.check_in()
            if index in gaps:
                gathered.append({})
                continue
            is_resetting = index in ended and self._resets_next
            try:
                if is_resetting:
                    observation, info = self._begin_next(index, env, number)
                    rewards[index], terminations[index], truncations[index] = 0.0, False, False  # type: ignore[call-overload]
                else:
                    observation, reward, terminated, truncated, info = env.step(action)
                    rewards[index] = reward = reward if type(reward) is float else api_checks.as_reward(reward)  # type: ignore[call-overload]
                    terminations[index], truncations[index] = terminated, truncated
                    returns[index] += reward
                    if terminated or truncated:
                        self._end(index, number)
                        if self._resets_at_once:
                            finals[index] = _snapshot(observation), _snapshot(dict(info or {}))
                            is_resetting = True
                            observation, info = self._begin_next(index, env, number)
                write(observation, index, bank)
                gathered.append(dict(info) if info else {})
                lengths[index] += not is_resetting
            except (Exception, SystemExit) as error:
                if failure is None:
                    when = "in reset()" if is_resetting else f"at step {lengths[index]} of its episode"
                    failure = UserCodeError(f"env {index}", when)
                    failure.__cause__ = api_checks.explained(error)
        stats.completed += len(self._indices) - len(gaps)
        stats.work_seconds += perf_counter() - began
        if failure:
            raise failure
        written = [index for index in self._indices if index not in gaps] if gaps else self._indices
        return self._report(gathered, finals, gaps, written, bank)

    def close(self) -> None:
        self.group.close()

    def _gaps(self, number: int, delivered: int) -> dict[int, LostStep]:
        gaps = {index: gap for index, (step, gap) in self._unseen.items() if step > delivered}
        self._unseen = {index: (number, gap) for index, gap in gaps.items()}
        self._ended.update(gaps)
        return gaps

    def _begin(self, index: int) -> None:
        self._ended.discard(index)
        self._lengths[index], self._returns[index] = 0, 0.0

    def _end(self, index: int, number: int) -> None:
        self._ended.add(index)
        self._unseen[index] = number, LostStep.STEP_LOST
        self._board.returns[index] = self._returns[index]

    def _begin_next(self, index: int, env: Any, number: int) -> tuple[Any, Any]:
        self._unseen[index] = number, LostStep.STEP_LOST
        self._stats.heartbeat += 1
        result = api_checks.reset(env)
        self._begin(index)
        return result

    def _write(self, observation: Any, index: int, bank: int) -> None:
        arrays = self._board.banks[bank]
        if type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._plain_form:
            arrays[0][index] = observation
        else:
            for array, part in zip(arrays, self._board.flat_space.fit(observation, "the observation")):
                array[index] = part

    def _report(
        self, gathered: list[dict[Any, Any]], finals: Any, gaps: dict[int, LostStep], written: list[int], bank: int
    ) -> StepResult | None:
        packed, unshared = infos.pack(gathered), self._board.unshared(bank)
        if packed or finals or gaps or unshared:
            return StepResult(packed, finals, gaps, written, [pack_rows(array[written]) for array in unshared])
        return None


def _snapshot(value: Any) -> Any:
    """The reset that follows may write into the arrays and dicts that the last step returned."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    try:
        return value if type(value) is dict and not value else copy.deepcopy(value)
    except Exception:
        return value  # If it can't be sent either, that error will say which part is the trouble.
