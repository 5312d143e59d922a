"""What a vector env's worker keeps between calls: its envs, the state of their episodes, and the step loop."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from nbrollout.core.task import Isolation, UserCodeError
from nbrollout.envs import api_checks, factories, infos, monitor_files, recorders, seeding
from nbrollout.envs.group import EnvDescription, EnvEntry, EnvGroup, user_code, wrapper_chain
from nbrollout.envs.monitor_files import LogUse
from nbrollout.envs.multi_agent import ParallelGame
from nbrollout.envs.seeding import SeedUse
from nbrollout.vector.buffers import SharedBuffers, pack_rows
from nbrollout.vector.channel import ShmChannel
from nbrollout.vector.lazy_import import defer

Finals = dict[int, tuple[Any, dict[Any, Any]]]
"""The last observation and info of some envs' episodes, by the index of the env."""


class LostStep(Enum):
    """Why an env can't go on with the episode that the caller knows. The value is the flag's key in `info`."""

    WORKER_LOST = "worker_lost"
    STEP_LOST = "step_lost"
    """An episode ended or began in a step whose results never reached the caller."""


class StepResult(NamedTuple):
    """The results of a step or reset that shared memory doesn't hold. If there are none, None is sent instead."""

    infos: infos.PackedInfos
    finals: Finals
    """The last observation and info of each env that was reset within the step."""
    lost: dict[int, LostStep]
    """The envs that were not stepped, with the reason."""
    written: Sequence[int]
    arrays: list[np.ndarray | bytes]
    """The `written` rows of each of `SharedBuffers.unshared`."""


class VectorWorker(EnvGroup):
    """Resets and steps a worker's envs, and writes what they return into the buffers.

    The caller may never get a step's results, for example after an interrupt. That matters only if an episode ended or
    began in that step. So each request says which step the caller received last, and an env whose episode the caller
    has lost track of is reported as a `LostStep` and not stepped.
    """

    def open(self) -> None:
        self.channel: ShmChannel | None = None
        """This worker's end of the shared memory channel, if there is one."""
        self._ended: set[int] = set()
        self._lengths: dict[int, int] = {}
        self._returns: dict[int, float] = {}
        self._unconfirmed: dict[int, tuple[float, LostStep]] = {}
        """By env, a step that the caller must have received for that env to go on, and what to report if it hasn't."""
        if self.context.isolation is Isolation.OWN_PROCESS:
            for package, names in self.setup.imports.items():
                defer(package, names)
        super().open()

    def build(self, index: int, make: Callable[[Any], Any] = factories.build) -> EnvEntry:
        log_use = LogUse.CONTINUE if self.context.restarts else LogUse.BEGIN
        return super().build(index, partial(monitor_files.build, make, log_use))

    def describe(self, env: Any) -> EnvDescription:
        if isinstance(env, ParallelGame):
            raise TypeError("A vector env has one agent per env. nbr.MultiAgent is for nbr.RolloutPool.")
        metadata = dict(getattr(env, "metadata", {}))
        render_mode = getattr(env, "render_mode", None)
        return EnvDescription(env.observation_space, env.action_space, metadata, render_mode)

    def attach(self, buffers: SharedBuffers, mode: AutoresetMode) -> None:
        self._buffers = buffers
        self._resets_next = mode is AutoresetMode.NEXT_STEP
        self._resets_at_once = mode is AutoresetMode.SAME_STEP
        indices = list(self.entries)
        self._indices = indices
        self._envs = [entry.env for entry in self.entries.values()]
        self._recorded = {index for index, env in zip(indices, self._envs) if _records_scores(env)}
        self._actions = [each[indices[0] : indices[-1] + 1] for each in buffers.actions]
        # Setting one element of a memoryview takes half as long as with an array.
        self._outcomes = buffers.rewards.data, buffers.terminated.data, buffers.truncated.data
        leaf = buffers.flat_space.leaves[0] if buffers.flat_space.is_single and not buffers.is_ragged else None
        self._shape_and_dtype = None if leaf is None else (leaf.shape, leaf.dtype)
        for index in indices:
            self._start_episode(index)

    def replace_lost_worker(self) -> None:
        """Resets the new envs, and arranges for the next step to report the old ones' episodes as lost."""
        with self.stats.slow_section():
            self.each("in reset()", api_checks.reset)
        self._unconfirmed = dict.fromkeys(self.entries, (math.inf, LostStep.WORKER_LOST))

    def reset(self, arguments: Mapping[int, Mapping[str, Any]], slot: int) -> StepResult | None:
        began = perf_counter()
        failure = None
        step_infos: dict[int, dict[Any, Any]] = {index: {} for index in self._indices}
        for index, keywords in arguments.items():
            self.heartbeat()
            entry = self.entries[index]
            try:
                with user_code(index, "in reset()"):
                    seed = keywords.get("seed")
                    if isinstance(seed, int) and seed >= 0:
                        self.global_rngs.seed(seeding.sequence(seed, SeedUse.GLOBALS))
                        entry.rngs.reseed(seeding.sequence(seed, SeedUse.ENV_GENERATORS))
                    observation, info = api_checks.reset(entry.env, **keywords)
                    self._start_episode(index)
                    self._unconfirmed.pop(index, None)
                    self._write(observation, index, slot)
                    step_infos[index] = dict(info)
            except UserCodeError as error:
                failure = failure or error
        self.stats.work_seconds += perf_counter() - began
        if failure:
            raise failure
        return self._result(list(step_infos.values()), {}, {}, list(arguments), slot)

    def shared_actions(self, action_type: int) -> np.ndarray:
        return self._actions[action_type].copy()  # An env may keep its action, which the next step would overwrite.

    def step(self, number: int, delivered: int, slot: int, actions: Iterable[Any]) -> StepResult | None:
        """Steps every env, even after one has raised, so that what happens doesn't depend on who shares a worker."""
        began = perf_counter()
        stats = self.stats
        failure = None
        lost = self._lost_steps(number, delivered) if self._unconfirmed else {}
        rewards, terminations, truncations = self._outcomes
        ended = self._ended
        lengths = self._lengths
        returns = self._returns
        write = self._write
        step_infos: list[dict[Any, Any]] = []
        finals: Finals = {}
        for index, env, action in zip(self._indices, self._envs, actions):
            stats.heartbeat += 1
            if stats.check_in_requested:
                stats.check_in()
            if index in lost:
                step_infos.append({})
                continue
            is_resetting = index in ended and self._resets_next
            try:
                if is_resetting:
                    observation, info = self._autoreset(index, env, number)
                    rewards[index] = 0.0  # type: ignore[call-overload]
                    terminations[index] = False  # type: ignore[call-overload]
                    truncations[index] = False  # type: ignore[call-overload]
                else:
                    observation, reward, terminated, truncated, info = env.step(action)
                    if type(reward) is not float:
                        reward = api_checks.as_reward(reward)
                    rewards[index] = reward  # type: ignore[call-overload]
                    terminations[index] = terminated
                    truncations[index] = truncated
                    returns[index] += reward
                    if terminated or truncated:
                        self._end_episode(index, number, info, truncated)
                        if self._resets_at_once:
                            finals[index] = _snapshot(observation), _snapshot(dict(info or {}))
                            is_resetting = True
                            observation, info = self._autoreset(index, env, number)
                write(observation, index, slot)
                step_infos.append(dict(info) if info else {})
                if not is_resetting:
                    lengths[index] += 1
            except (Exception, SystemExit) as error:
                if failure is None:
                    when = "in reset()" if is_resetting else f"at step {lengths[index]} of its episode"
                    failure = UserCodeError(f"env {index}", when)
                    failure.__cause__ = api_checks.explained(error)
        stats.completed += len(self._indices) - len(lost)
        stats.work_seconds += perf_counter() - began
        if failure:
            raise failure
        written = [index for index in self._indices if index not in lost] if lost else self._indices
        return self._result(step_infos, finals, lost, written, slot)

    def _lost_steps(self, number: int, delivered: int) -> dict[int, LostStep]:
        """The envs to report as lost in step `number`. They stay lost until the caller has received such a report."""
        lost = {index: reason for index, (step, reason) in self._unconfirmed.items() if step > delivered}
        self._unconfirmed = {index: (number, reason) for index, reason in lost.items()}
        self._ended.update(lost)
        return lost

    def _start_episode(self, index: int) -> None:
        self._ended.discard(index)
        self._lengths[index] = 0
        self._returns[index] = 0.0

    def _end_episode(self, index: int, number: int, info: Any, truncated: bool) -> None:
        self._ended.add(index)
        self._unconfirmed[index] = number, LostStep.STEP_LOST
        # In Atari, an outer wrapper may end the episode at each lost life while an inner one records whole games. Such
        # an end comes with no record, and must not be counted as a score.
        is_lost_life = index in self._recorded and not truncated
        total = math.nan if is_lost_life else self._returns[index]
        self._buffers.returns[index] = recorders.result_from(info, total, 0).score if info else total

    def _autoreset(self, index: int, env: Any, number: int) -> tuple[Any, Any]:
        self._unconfirmed[index] = number, LostStep.STEP_LOST
        self.stats.heartbeat += 1
        result = api_checks.reset(env)
        self._start_episode(index)
        return result

    def _write(self, observation: Any, index: int, slot: int) -> None:
        arrays = self._buffers.slots[slot]
        if type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._shape_and_dtype:
            arrays[0][index] = observation
        else:
            for array, part in zip(arrays, self._buffers.flat_space.fit(observation, "the observation")):
                array[index] = part

    def _result(
        self, step_infos: list[dict[Any, Any]], finals: Finals, lost: dict[int, LostStep], written: list[int], slot: int
    ) -> StepResult | None:
        packed = infos.pack(step_infos)
        unshared = self._buffers.unshared(slot)
        if packed or finals or lost or unshared:
            return StepResult(packed, finals, lost, written, [pack_rows(array[written]) for array in unshared])
        return None


def _records_scores(env: object) -> bool:
    """Whether the env is wrapped in Gymnasium's `RecordEpisodeStatistics` or Stable-Baselines3's `Monitor`."""
    return any("episode_returns" in getattr(layer, "__dict__", ()) for layer in wrapper_chain(env))


def _snapshot(value: Any) -> Any:
    """Copies a value, because the reset that follows may write into the arrays and dicts that a step returned."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    try:
        return value if type(value) is dict and not value else copy.deepcopy(value)
    except Exception:
        return value  # If it can't be sent either, that error will say which part is the trouble.
