"""`evaluate` in a worker, for compiled envs and a plain dense network that picks one of a few actions.

It gives the same returns as `EpisodeRunner`'s usual way, without Python between steps or a reset per job. If the
compiled env has a doubt, the network goes wrong or the kernel can't be compiled, it gives up, and the usual way then
plays the task's jobs. For 100 candidates on CartPole, it is 13 times as fast as that way if they are trained, and 24
times if they aren't (`python -m benchmarks shortcuts`).
"""

import copy
import functools
import math
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbrollout.envs import seeding
from nbrollout.envs.compiled.episode_arrays import UNSURE, EnvCall, PlayedBlock, RunningJobs, Stretch
from nbrollout.envs.compiled.interface import NEW_BRANCH, context
from nbrollout.envs.compiled.layout import NotCompilable
from nbrollout.envs.compiled.records import as_records
from nbrollout.envs.compiled.redo import Rehearsal, address_of
from nbrollout.envs.compiled.storage import GENERATOR, IS_IDLE, RETURN, STEPS
from nbrollout.policy.acting.noise import EnvNoises, Noise
from nbrollout.rollout import anomalies, compiled_loop
from nbrollout.rollout.episodes.dense_candidates import DenseCandidates
from nbrollout.rollout.episodes.eval_envs import EvalEnvCache
from nbrollout.rollout.episodes.options import EpisodeOptions
from nbrollout.rollout.plan import CompileResult, why_in_python
from nbrollout.rollout.steppers.base import EnvEpisode
from nbrollout.rollout.worker_state import PoolWorkerState

if TYPE_CHECKING:
    from nbrollout.envs.compiled.compiler import Program
_FIRST_BLOCK_STEPS = 256
_BLOCK_STEPS = 512
_MAX_JOBS = 128

_kernels: dict[tuple[str, tuple[int, ...]], Callable[..., tuple[int, int, int]]] = {}
"""By the dtype and the shape of an observation."""


class _Fault(Exception):
    """The jobs must be played the usual way."""


class EpisodeStart(NamedTuple):
    """An env as it is just after an episode's reset, from which every candidate's job for that episode begins."""

    episode: EnvEpisode
    program: "Program"
    record: bytes
    observation: np.ndarray
    generator: np.random.Generator
    noise_seed: np.random.SeedSequence


class CompiledEvaluation:
    """Plays one task's jobs."""

    def __init__(
        self,
        worker: PoolWorkerState,
        eval_envs: EvalEnvCache,
        options: EpisodeOptions,
        candidates: np.ndarray,
        spare: list[np.random.Generator],
    ) -> None:
        """`spare` holds generators to reuse, since a new one takes ten times as long as setting one's state."""
        assert worker.programs is not None
        self._worker = worker
        self._programs = worker.programs
        self._eval_envs = eval_envs
        self._options = options
        self._candidates = DenseCandidates(worker, candidates, deterministic=options.deterministic)
        self._spare_generators = spare
        self.anomalies: dict[str, str] = {}
        self.lengths: list[int] = []
        """The steps of each job that `run` has played."""

    def run(self, jobs: range, refuse_endless: Callable[[EnvEpisode, int], None]) -> list[float] | None:
        """Each job's return, or None if it gave up. `refuse_endless` is told the steps of an unfinished episode."""
        episodes = self._options.episodes
        returns: list[float] = []
        start = functools.lru_cache(2 * _MAX_JOBS)(self._start) if len(jobs) > _MAX_JOBS else self._start
        stats = self._worker.stats
        completed_before = stats.completed
        done_before = stats.done
        for first in range(0, len(jobs), _MAX_JOBS):
            group = jobs[first : first + _MAX_JOBS]
            try:
                starts = [start(job % episodes) for job in group[:episodes]]
                program = starts[0].program
                compiled = CompileResult("", program.layout.mask_width > 0)
                if why_in_python(compiled, self._worker.policy.mask):
                    raise _Fault
                if any(each.program is not program for each in starts):
                    raise _Fault
                owners = np.arange(group.start, group.stop) // episodes - jobs[0] // episodes
                returns += self._play(starts, self._started(starts, owners), refuse_endless)
            except (NotCompilable, _Fault):
                stats.completed = completed_before
                stats.done = done_before
                return None
        return returns

    def _start(self, number: int) -> EpisodeStart:
        """Resets an env for the episode of this number. It raises `NotCompilable` if that env has no program."""
        worker = self._worker
        index, seed = self._eval_envs.env_and_seed(self._options.first_seed, number)
        entry = self._eval_envs.take_free(index, render=False)
        if entry is None:
            with worker.borrowed_generators(self._options.first_seed):
                entry = self._eval_envs.acquire(index, seed, render=False)
        try:
            # An env that compiles draws only from its own generator, so its reset needs no others borrowed.
            program = self._programs.program_of(entry.env)
            worker.stats.heartbeat += 1
            episode = EnvEpisode(entry.env, index)
            ((observation,),) = episode.reset(worker.flat_spaces[0], seed)
            generator = entry.env.np_random
            record = program.storage.encode(entry.env, address_of(generator), program.claims())
            noise_seed = seeding.sequence(seed, seeding.SeedUse.NOISE)
            return EpisodeStart(episode, program, record, observation, generator, noise_seed)
        finally:
            self._eval_envs.release(entry)

    def _kernel(self, program: "Program", arguments: tuple[Any, ...]) -> Callable[..., tuple[int, int, int]]:
        """Compiles the kernel at its first use, for arguments like these."""
        form = program.layout.observation
        if form not in _kernels:
            try:
                with self._worker.stats.slow_section():
                    from nbrollout.envs.compiled import episode_kernel

                    _kernels[form] = episode_kernel.compile_for(math.prod(form[1]), arguments)
            except Exception as error:  # The kernel leans on parts of Numba that any release may change.
                self._programs.kernel_fault = f"compiling its loop failed with {error!r:.200}"
                raise _Fault from error
        return _kernels[form]

    def _started(self, starts: list[EpisodeStart], owners: np.ndarray) -> RunningJobs:
        """Jobs that begin from the `starts` in turn. They share a generator unless their steps may draw from it."""
        positions = np.arange(len(owners))
        program = starts[0].program
        which = positions % len(starts)
        records = as_records([each.record for each in starts])[which]
        if program.may_draw_in_steps:
            spare = self._spare_generators
            states = [each.generator.bit_generator.state for each in starts]
            spare += [np.random.default_rng(0) for _ in range(len(owners) - len(spare))]
            for generator, at in zip(spare, which.tolist()):
                generator.bit_generator.state = states[at]
            records[:, GENERATOR] = list(map(address_of, spare[: len(owners)]))
        dtype, _ = program.layout.observation
        observations = np.array([each.observation for each in starts], dtype).reshape(len(starts), -1)
        masks = np.array([each.episode.infos[0].get("action_mask", ()) for each in starts], np.int8)
        return RunningJobs(positions, owners, which, records, records.view(float), observations[which], masks[which])

    def _play(
        self, starts: list[EpisodeStart], jobs: RunningJobs, refuse_endless: Callable[[EnvEpisode, int], None]
    ) -> list[float]:
        """Runs blocks of steps, each with the jobs that are still running, and returns each job's return."""
        noises = EnvNoises(Noise(each.noise_seed) for each in starts)
        max_steps = self._options.max_steps
        blocks: list[PlayedBlock] = []
        totals = np.empty(len(jobs.positions))
        taken = 0
        lengths = np.empty(len(totals), np.int64)
        while True:
            steps = min(_BLOCK_STEPS, _FIRST_BLOCK_STEPS + taken, max_steps - taken if max_steps else _BLOCK_STEPS)
            self._run_block(starts, jobs, noises, steps, blocks)
            totals[jobs.positions] = jobs.record_floats[:, RETURN]
            lengths[jobs.positions] = jobs.records[:, STEPS]
            taken += steps
            has_ended = jobs.records[:, IS_IDLE] != 0
            if taken == max_steps or has_ended.all():
                break
            jobs = RunningJobs(*[array[~has_ended] for array in jobs])
            jobs = jobs._replace(record_floats=jobs.records.view(float))
            refuse_endless(starts[jobs.starts[0]].episode, taken)
        self.lengths += lengths.tolist()
        returns = totals.tolist()
        if math.isnan(sum(returns)):  # The kernel has left the sums to NumPy.
            returns = _added_up(blocks)
            for positions, rewards, _, _ in blocks:
                envs = [starts[at % len(starts)].episode.index for at in positions]
                self.anomalies = anomalies.in_rewards(rewards.T, envs) | self.anomalies
        self._worker.stats.done += len(returns)
        return returns

    def _run_block(
        self,
        starts: list[EpisodeStart],
        jobs: RunningJobs,
        noises: EnvNoises,
        steps: int,
        blocks: list[PlayedBlock],
    ) -> None:
        """Takes up to so many steps of each job, and adds them to `blocks`.

        Python runs only now and then, for actions too close to call, and for steps that take a new branch.
        """
        stats = self._worker.stats
        candidates = self._candidates
        count = len(jobs.records)
        program = starts[0].program
        lengths = np.zeros(count, np.int64)
        block = PlayedBlock(jobs.positions, np.zeros((count, steps)), lengths, np.empty((count, steps, 1), np.int64))
        blocks.append(block)
        noise, added = candidates.draw_noise(noises, steps)
        env = EnvCall(program.move_address, context(), context().view(float))
        arguments = env, jobs, block, added, candidates.policy, candidates.network
        job = 0
        choice = UNSURE
        budget = compiled_loop.FIRST_STRETCH * count
        kernel = self._kernel(program, (Stretch(job, choice, budget), *arguments))
        while job < count:
            if stats.check_in_requested:
                stats.check_in()
            began = perf_counter()
            try:
                job, taken, status = program.call(kernel, Stretch(job, choice, budget), *arguments)
                choice = UNSURE
                if status == NEW_BRANCH:
                    _check_last_step(starts[jobs.starts[job]], _actions_of(jobs.positions[job], blocks))
                elif job < count and taken < budget and not status:
                    row = noise[lengths[job], jobs.starts[job]]
                    observation = jobs.observations[job].reshape(self._worker.flat_spaces[0].space.shape)
                    choice = candidates.ask_engine(jobs.owners[job], observation, jobs.masks[job], row)
            except Exception as error:
                raise _Fault from error
            if status > 0 or program.fault:
                raise _Fault
            seconds = perf_counter() - began
            stats.model_seconds += seconds  # Nearly all of it is the network's.
            stats.heartbeat += 1
            stats.completed += taken
            budget = compiled_loop.next_stretch(budget, max(1, taken), seconds)


def _actions_of(position: int, blocks: list[PlayedBlock]) -> np.ndarray:
    rows = [np.searchsorted(block.positions, position) for block in blocks]
    return np.concatenate([block.actions[row, : block.lengths[row], 0] for block, row in zip(blocks, rows)])


def _check_last_step(start: EpisodeStart, actions: np.ndarray) -> None:
    """Plays a job again, on a copy of its env, and compares its last step with Python's."""
    env = copy.copy(start.episode.env)
    env.np_random = copy.deepcopy(start.generator)
    rehearsal = Rehearsal(start.program, np.frombuffer(start.record, np.int64), env.np_random)
    rehearsal.replay(actions[:-1])
    rehearsal.hand_to(env, in_place=False)
    rehearsal.step_both_ways(env, actions[-1], autoreset=False)


def _added_up(blocks: list[PlayedBlock]) -> list[float]:
    """Adds up each job's rewards as `EpisodeRunner` does, since the order of a sum decides how it is rounded."""
    parts: list[list[np.ndarray]] = [[] for _ in blocks[0].positions]
    for positions, rewards, lengths, _ in blocks:
        for position, row, length in zip(positions.tolist(), rewards, lengths.tolist()):
            parts[position].append(row[:length])
    return [float(np.concatenate(each).sum()) for each in parts]
