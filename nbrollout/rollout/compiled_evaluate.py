"""`evaluate` in a worker, for compiled envs and a plain dense network that picks one of a few actions.

It gives the same returns as `EpisodeRunner`'s usual way, without Python between steps or a reset per job. If the env
or the network goes wrong, it gives up, and the usual way then meets the same fault and says where it is.
"""

import functools
import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from nbrollout.envs.compiled.layout import NotCompilable
from nbrollout.envs.compiled.records import address_of
from nbrollout.policy.noise import Noise
from nbrollout.rollout import anomalies, compiled_loop
from nbrollout.rollout.compiled import gives_mask
from nbrollout.rollout.dense_candidates import DenseCandidates
from nbrollout.rollout.stepper import EnvEpisode
from nbrollout.rollout.worker_state import PoolWorkerState

_FIRST_BLOCK_STEPS, _BLOCK_STEPS, _MAX_JOBS = 256, 512, 128
_UNSURE = -1
"""As in `dense_kernel`, which can't be imported without Numba."""

_kernels: dict[Any, Any] = {}


class _Fault(Exception):
    """The env or the network went wrong."""


class EpisodeStart(NamedTuple):
    """An env as it is just after an episode's reset, from which every candidate's job for that episode begins."""

    episode: EnvEpisode
    program: Any
    record: np.ndarray
    """The env's record, in an array of one."""
    observation: np.ndarray
    generator: np.random.Generator
    noise_seed: np.random.SeedSequence


class RunningJobs(NamedTuple):
    """Arrays with a row for each job whose episode is not over."""

    positions: np.ndarray
    """Its place among the jobs that were started together."""
    owners: np.ndarray
    """Its candidate."""
    starts: np.ndarray
    """Its `EpisodeStart`, and so its noise."""
    records: np.ndarray
    observations: np.ndarray
    masks: np.ndarray


class PlayedBlock(NamedTuple):
    """The positions of a block's jobs; their rewards, which are 0 after an episode's end; and the steps each took."""

    positions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray


class CompiledEvaluation:
    """Plays one task's jobs. `options` is its `EpisodeOptions`."""

    def __init__(self, worker: PoolWorkerState, options: Any, candidates: DenseCandidates, spare: list[Any]) -> None:
        """`spare` holds generators to reuse, since a new one takes ten times as long as setting one's state."""
        self._worker, self._options, self._candidates, self._spare_generators = worker, options, candidates, spare
        self.anomalies: dict[str, str] = {}

    def run(self, jobs: range, start: Callable[[int], EpisodeStart], refuse_endless: Any) -> list[float] | None:
        """Each job's return, or None if it gave up. `start` resets an env for the episode of a number."""
        episodes, returns = self._options.episodes, list[float]()
        if len(jobs) > _MAX_JOBS:
            start = functools.lru_cache(2 * _MAX_JOBS)(start)
        for first in range(0, len(jobs), _MAX_JOBS):
            group = jobs[first : first + _MAX_JOBS]
            try:
                starts = [start(job % episodes) for job in group[:episodes]]
                program = starts[0].program
                if any(each.program is not program for each in starts) or not gives_mask(program.layout, self._worker):
                    return None
                owners = np.arange(group.start, group.stop) // episodes - jobs[0] // episodes
                returns += self._play(self._kernel(program), starts, self._started(starts, owners), refuse_endless)
            except (NotCompilable, _Fault):
                return None
        return returns

    def _kernel(self, program: Any) -> Any:
        if program not in _kernels:
            with self._worker.stats.slow_section():
                from nbrollout.rollout import episode_kernel

                _kernels[program] = episode_kernel.compile_for(program)
        return _kernels[program]

    def _started(self, starts: list[EpisodeStart], owners: np.ndarray) -> RunningJobs:
        """Jobs that begin from the `starts` in turn. They share a generator unless their steps may draw from it."""
        positions, program = np.arange(len(owners)), starts[0].program
        which, rounds = positions % len(starts), -(-len(owners) // len(starts))
        # `concatenate` would be slow to compare the fields of the types.
        copies = bytearray().join([each.record.tobytes() for each in starts] * rounds)
        records = np.frombuffer(copies, program.dtype, len(owners))
        if program.may_draw_in_steps:
            spare, states = self._spare_generators, [each.generator.bit_generator.state for each in starts]
            spare += [np.random.default_rng(0) for _ in range(len(owners) - len(spare))]
            for generator, at in zip(spare, which.tolist()):
                generator.bit_generator.state = states[at]
            records["_generator"] = list(map(address_of, spare[: len(owners)]))
        observations = np.array([each.observation for each in starts]).reshape(-1, *program.layout.observation[1])
        masks = np.array([each.episode.infos[0].get("action_mask", ()) for each in starts], np.int8)
        return RunningJobs(positions, owners, which, records, observations[which], masks[which])

    def _play(self, kernel: Any, starts: list[EpisodeStart], jobs: RunningJobs, refuse_endless: Any) -> list[float]:
        """Runs blocks of steps, each with the jobs that are still running, and returns each job's return."""
        noises, max_steps = [Noise(each.noise_seed) for each in starts], self._options.max_steps
        blocks, totals, taken = list[PlayedBlock](), np.empty(len(jobs.positions)), 0
        while True:
            steps = min(_BLOCK_STEPS, _FIRST_BLOCK_STEPS + taken, max_steps - taken if max_steps else _BLOCK_STEPS)
            blocks.append(self._run_block(kernel, jobs, noises, steps))
            totals[jobs.positions], taken = jobs.records["_return"], taken + steps
            if taken == max_steps or (has_ended := jobs.records["_is_idle"]).all():
                break
            jobs = RunningJobs(*[array[~has_ended] for array in jobs])
            refuse_endless(starts[jobs.starts[0]].episode, taken)
        returns = totals.tolist()
        if math.isnan(sum(returns)):
            returns = _added_up(blocks)
            for positions, rewards, _ in blocks:
                envs = [starts[at % len(starts)].episode.index for at in positions]
                self.anomalies = anomalies.in_rewards(rewards.T, envs) | self.anomalies
        self._worker.stats.done += len(returns)
        return returns

    def _run_block(self, kernel: Any, jobs: RunningJobs, noises: list[Noise], steps: int) -> PlayedBlock:
        """Takes up to so many steps of each job. Python runs only now and then, and for actions too close to call."""
        stats, candidates, count = self._worker.stats, self._candidates, len(jobs.records)
        rewards, lengths = np.zeros((count, steps)), np.zeros(count, np.int64)
        noise, added = candidates.draw_noise(noises, steps)
        arguments = *jobs[1:], jobs.observations.reshape(count, -1), rewards, lengths, added, *candidates.arguments
        job, choice, budget = 0, _UNSURE, compiled_loop.FIRST_STRETCH * count
        while job < count:
            if stats.check_in_requested:
                stats.check_in()
            began = perf_counter()
            try:
                job, taken = kernel(job, choice, budget, *arguments)
                choice = _UNSURE
                if job < count and taken < budget:
                    row = noise[lengths[job], jobs.starts[job]]
                    observation = jobs.observations[job].reshape(self._worker.flat_spaces[0].space.shape)
                    choice = candidates.ask_engine(jobs.owners[job], observation, jobs.masks[job], row)
            except Exception as error:
                raise _Fault from error
            stats.model_seconds += (seconds := perf_counter() - began)  # Nearly all of it is the network's.
            stats.heartbeat += 1
            stats.completed += taken
            budget = compiled_loop.next_stretch(budget, max(1, taken), seconds)
        return PlayedBlock(jobs.positions, rewards, lengths)


def _added_up(blocks: list[PlayedBlock]) -> list[float]:
    """Adds up each job's rewards as `EpisodeRunner` does, since the order of a sum decides how it is rounded."""
    parts = [list[np.ndarray]() for _ in blocks[0].positions]
    for positions, rewards, lengths in blocks:
        for position, row, length in zip(positions.tolist(), rewards, lengths.tolist()):
            parts[position].append(row[:length])
    return [float(np.concatenate(each).sum()) for each in parts]
