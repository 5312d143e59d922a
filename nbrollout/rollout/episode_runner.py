"""Runs whole episodes in a worker, for `episodes` and `evaluate`. A job is one episode of one candidate."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nbrollout.data.episode import Episode, game_episode
from nbrollout.data.fragment import concatenate_leaves
from nbrollout.envs import seeding
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.compiled.records import as_record
from nbrollout.envs.group import EnvEntry, user_code
from nbrollout.envs.seeding import SeedUse
from nbrollout.policy.actors import Actor
from nbrollout.policy.engines.base import Network
from nbrollout.policy.noise import Noise
from nbrollout.rollout import anomalies, loop
from nbrollout.rollout.buffer import RolloutBuffer, write_leaves
from nbrollout.rollout.compiled import CompiledEnvStepper, gives_mask, load_records
from nbrollout.rollout.compiled_evaluate import CompiledEvaluation, EpisodeStart
from nbrollout.rollout.dense_candidates import DenseCandidates, dense_layers
from nbrollout.rollout.episode_record import EpisodeRecord, InfoCopier
from nbrollout.rollout.eval_envs import EvalEnvCache
from nbrollout.rollout.frames import FrameRecorder
from nbrollout.rollout.multi_agent import GameEpisode
from nbrollout.rollout.serial_collector import new_episode, stepper_type
from nbrollout.rollout.stepper import EnvEpisode, EpisodeStepper
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.serialization import Payload, RngRegistry
from nbrollout.spaces import map_nested
from nbrollout.task import CallerError

LONGEST_EPISODE = 200_000
"""The most steps of an episode with neither `max_steps` nor a time limit. It is above Atari's 108,000 frames."""
_BLOCK_STEPS, _BLOCK_BYTES = 128, 1 << 24


class NoRoomForFrames(ValueError):
    """Rendered episodes have used up `EpisodeOptions.max_bytes`."""


@dataclass(frozen=True)
class EpisodeOptions:
    """The settings of one call of `episodes` or `evaluate`, which hold for all of its jobs."""

    first_seed: int
    episodes: int
    """Job `j` is episode `j % episodes` of candidate `j // episodes`."""
    max_steps: int | None
    deterministic: bool
    render: bool
    is_batch_invariant: bool
    """Whether an episode is the same however many others run beside it."""
    max_bytes: int
    """How much memory the results of one task may take."""
    max_info_bytes: int
    """How much more their infos may take."""
    reset_options: Payload | None


@dataclass(eq=False)
class _RunningJob:
    """An episode that is under way. The lists and the rows of the arrays have an entry for each of its columns."""

    job: int
    seed: int
    entry: EnvEntry
    episode: EnvEpisode
    noises: list[Noise]
    records: list[EpisodeRecord]
    current: list[np.ndarray] = field(default_factory=list)
    state: list[np.ndarray] = field(default_factory=list)
    rewards: list[np.ndarray] = field(default_factory=list)
    """For each block, the sum over the columns at each step."""


class EpisodeRunner:
    """Runs several episodes side by side in blocks of steps, and starts new ones between the blocks."""

    def __init__(self, worker: PoolWorkerState, eval_envs: EvalEnvCache) -> None:
        self._worker, self._stats, self._eval_envs = worker, worker.stats, eval_envs
        self._shares_a_generator: set[bool] = set()
        """The values of `policy.is_function` for which episodes were seen to draw from a shared generator."""
        self._bytes, self._copier = 0, InfoCopier(0)
        self._spare_generators: list[np.random.Generator] = []
        self.anomalies: dict[str, str] = {}
        """Warnings about the data of the last `run`, by topic."""

    def run(self, options: EpisodeOptions, jobs: range, candidates: np.ndarray | None) -> list[Any]:
        """Gives an `Episode` per job. With `candidates`, which start at the first job's, it gives each job's return."""
        worker, results = self._worker, dict[int, Any]()
        self._bytes, self._copier, self.anomalies = 0, InfoCopier(options.max_info_bytes), {}
        if candidates is not None and (returns := self._run_compiled(options, jobs, candidates)) is not None:
            return returns
        with self._borrowed_generators(options):
            if candidates is None:
                self._run_jobs(options, jobs, None, results)
                self.anomalies |= self._copier.warnings
                return [results[job] for job in jobs]
            network, episodes = worker.policy.actor_network, options.episodes
            assert network is not None
            for start in range(0, len(candidates), network.max_candidates):
                rows, first = candidates[start : start + network.max_candidates], jobs[0] // episodes + start
                their_jobs = range(max(jobs.start, first * episodes), min(jobs.stop, (first + len(rows)) * episodes))
                with network.candidates(rows) as choose:
                    self._run_jobs(options, their_jobs, partial(_network_for, choose, episodes, first), results)
        return [results[job] for job in jobs]

    def _run_compiled(self, options: EpisodeOptions, jobs: range, candidates: np.ndarray) -> list[float] | None:
        """The jobs' returns, if the envs and the policy allow the quick way to them."""
        worker = self._worker
        if (layers := dense_layers(worker, deterministic=options.deterministic)) is None:
            return None

        def start(number: int) -> EpisodeStart:
            index, seed = self._env_and_seed(options, number)
            if (entry := self._eval_envs.take_free(index, render=False)) is None:
                with self._borrowed_generators(options):
                    entry = self._eval_envs.acquire(index, seed, render=False)
            try:
                # An env that compiles draws only from its own generator, so its reset needs no others borrowed.
                program = worker.programs.program_of(entry.env)  # type: ignore[union-attr]
                self._stats.heartbeat += 1
                ((observation,),) = (episode := EnvEpisode(entry.env, index)).reset(worker.flat_spaces[0], seed)
                generator, noise_seed = entry.env.np_random, seeding.sequence(seed, SeedUse.NOISE)
                record = np.array([as_record(program.layout, entry.env, generator)], program.dtype)
                return EpisodeStart(episode, program, record, observation, generator, noise_seed)
            finally:
                self._eval_envs.release(entry)

        dense = DenseCandidates(worker, layers, candidates, deterministic=options.deterministic)
        evaluation = CompiledEvaluation(worker, options, dense, self._spare_generators)
        returns = evaluation.run(jobs, start, lambda episode, steps: self._refuse_endless(episode, steps, options))
        self.anomalies = evaluation.anomalies
        return returns

    @contextlib.contextmanager
    def _borrowed_generators(self, options: EpisodeOptions) -> Iterator[None]:
        """Keeps what the block draws from changing `collect`'s data."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._worker.global_rngs.restoring_with_torch())
            seed = seeding.sequence(options.first_seed, SeedUse.EPISODES)
            for rngs in self._shared_rngs():
                stack.enter_context(rngs.borrowed(seed))
            yield

    def _env_and_seed(self, options: EpisodeOptions, number: int) -> tuple[int, int]:
        """The index of the env on which the episode of this number is played, and the seed of its reset."""
        return number % len(self._worker.setup.factory_ids), seeding.nth_seed(options.first_seed, number)

    def _shared_rngs(self) -> list[RngRegistry]:
        # A class exists once per process, so a copy's methods may use the generators of the env that first loaded it.
        return [self._worker.policy_rngs, *[entry.rngs for entry in self._worker.entries.values()]]

    def _run_jobs(self, options: EpisodeOptions, jobs: range, networks: Any, results: dict[int, Any]) -> None:
        """Fills `results`. `networks` gives the network for a list of jobs, and is None if all use the policy's own.

        Episodes that draw from a shared generator would depend on each other. Once that is seen, they start again,
        and from then on run one at a time, with the generators seeded for each.
        """
        worker, waiting, running = self._worker, deque(jobs), list[_RunningJob]()
        max_parallel = self._eval_envs.max_parallel
        try:
            while waiting or running:
                one_at_a_time = len(jobs) == 1 or worker.policy.is_function in self._shares_a_generator
                # The limit is read each time, because it rises once a copy has proved quick to build.
                while waiting and len(running) < (1 if one_at_a_time else max_parallel(options.is_batch_invariant)):
                    running.append(self._new_job(options, waiting.popleft()))
                rngs = [*self._shared_rngs(), *[each.entry.rngs for each in running]]
                before = None if one_at_a_time else worker.global_rngs.fingerprint(rngs)
                torch_generator = worker.global_rngs.torch_generator()
                for each in running:
                    if not each.current:
                        self._reset(each, options, one_at_a_time=one_at_a_time, keeps_infos=networks is None)
                ended = self._run_block(running, options, networks)
                # If these steps were the first to import PyTorch, they ran before it could be seeded.
                was_unseeded = worker.global_rngs.torch_generator() is not torch_generator
                if was_unseeded or (before is not None and worker.global_rngs.fingerprint(rngs) != before):
                    if not was_unseeded:
                        self._shares_a_generator.add(worker.policy.is_function)
                    waiting.extendleft(each.job for each in reversed(running))
                    ended = list(running)
                else:
                    for each in ended:
                        results[each.job] = (
                            self._result(each, options) if networks is None else float(_rewards(each).sum())
                        )
                        self._stats.done += 1
                for each in ended:
                    self._eval_envs.release(each.entry)
                running = [each for each in running if each not in ended]
        finally:
            for each in running:
                self._eval_envs.release(each.entry)
                if isinstance(each.episode.env, FrameRecorder):
                    each.episode.env.discard()  # The error's traceback would keep the frames in memory.

    def _new_job(self, options: EpisodeOptions, job: int) -> _RunningJob:
        worker, (index, seed) = self._worker, self._env_and_seed(options, job % options.episodes)
        entry = self._eval_envs.acquire(index, seed, render=options.render)
        env = FrameRecorder(entry.env, partial(self._reserve_frame, options, seed)) if options.render else entry.env
        keys: list[tuple[int, ...]] = [(column,) for column in range(len(worker.agents))] or [()]
        noises = [Noise(seeding.sequence(seed, SeedUse.NOISE, *key)) for key in keys]
        return _RunningJob(job, seed, entry, new_episode(worker, env, index), noises, [EpisodeRecord() for _ in keys])

    def _reserve_frame(self, options: EpisodeOptions, seed: int, size: int, compressed_size: int) -> None:
        self._bytes += size + 2 * compressed_size  # Both processes may hold a compressed copy beside the frame.
        if self._bytes > options.max_bytes:
            raise CallerError(
                NoRoomForFrames(
                    f"The frames of the episode with seed {seed} don't fit in memory: each takes {size / 2**10:,.0f} "
                    f"KB, and {max(0, options.max_bytes) / 2**20:,.0f} MB is left for them. Render fewer episodes, cut "
                    "them short with max_steps=, or draw smaller frames. Any finished episodes are in pool.partial."
                )
            )

    def _reset(self, job: _RunningJob, options: EpisodeOptions, *, one_at_a_time: bool, keeps_infos: bool) -> None:
        worker, seed = self._worker, job.seed
        self._stats.heartbeat += 1
        if one_at_a_time:
            worker.global_rngs.seed(seeding.sequence(seed, SeedUse.GLOBALS))
            for rngs in (*self._shared_rngs(), job.entry.rngs):
                use = SeedUse.POLICY_GENERATORS if rngs is worker.policy_rngs else SeedUse.ENV_GENERATORS
                rngs.reseed(seeding.sequence(seed, use))
        seeding.seed_spaces(job.entry.env, seed)
        rows = job.episode.reset(worker.flat_spaces[0], seed, worker.unpack_options(options.reset_options))
        job.current, job.state = worker.flat_spaces[0].empty(len(rows)), worker.policy.initial_state(len(rows))
        for column, (parts, info) in enumerate(zip(rows, job.episode.infos)):
            write_leaves(job.current, column, parts)
            if info and keeps_infos:
                job.records[column].infos[0] = self._copier(info)

    def _run_block(self, running: list[_RunningJob], options: EpisodeOptions, networks: Any) -> list[_RunningJob]:
        """Runs one block of steps, and returns the jobs that ended in it."""
        worker, flat_space, width = self._worker, self._worker.flat_spaces[0], self._worker.columns_per_env
        episodes, keeps_data = [each.episode for each in running], networks is None
        steps_that_fit = max(1, _BLOCK_BYTES // (len(running) * width * flat_space.nbytes or 1))
        block_steps = min(steps_that_fit, 16 if options.render else _BLOCK_STEPS)
        if options.max_steps:
            block_steps = min(block_steps, options.max_steps - max(episode.length for episode in episodes))
        buffer = RolloutBuffer(flat_space, block_steps, concatenate_leaves([each.current for each in running]))
        records = None if options.render else load_records(worker, episodes)
        make: Any = stepper_type(worker)
        if records is not None and gives_mask(records.layout, worker):
            make = partial(CompiledEnvStepper, records=records)
        stepper = make(worker, episodes, buffer, self._copier if keeps_data else None, autoreset=False)
        actor = worker.policy.actor(
            [noise for each in running for noise in each.noises],
            block_steps,
            concatenate_leaves([each.state for each in running]),
            deterministic=options.deterministic,
            network=networks and networks([each.job for each in running for _ in range(width)]),
            with_critic=keeps_data,
        )
        steps = loop.run(stepper, actor, block_steps, self._stats, counts_progress=False)
        with user_code("the policy", "during an episode"):
            extras = actor.extras(steps)  # Even where they aren't kept, computing them checks the sampled actions.
        rewards, seen = stepper.finish(steps), [array[: steps + 1] for array in buffer.observations]
        indices = [episode.index for episode in episodes for _ in range(width)]
        found = anomalies.in_rewards(rewards, indices) | anomalies.in_observations(flat_space, seen, indices)
        self.anomalies, ended = found | self.anomalies, []
        if keeps_data:
            self._record(running, stepper, actor, rewards, extras | self._more_extras(stepper, actor, seen))
        for position, job in enumerate(running):
            taken, columns = stepper.finished.get(position, steps), slice(position * width, (position + 1) * width)
            job.rewards.append(rewards[:taken, position] if width == 1 else rewards[:taken, columns].sum(1))
            job.current = [array[taken, columns].copy() for array in buffer.observations]
            job.state = [part[columns] for part in actor.state]
            if position in stepper.finished or job.episode.length == options.max_steps:
                ended.append(job)
            else:
                self._refuse_endless(job.episode, job.episode.length, options)
        return ended

    def _more_extras(self, stepper: EpisodeStepper, actor: Actor, seen: list[np.ndarray]) -> dict[str, Any]:
        steps = len(seen[0]) - 1
        extras = stepper.mask_reader.extras(steps) if stepper.mask_reader else {}
        try:
            with self._worker.slow_section_if(seen[0].nbytes > 1 << 22):
                return actor.values(seen, stepper.finals(), steps) | extras
        except Exception as error:  # The episodes are right without the critic.
            self._copier.leave_out("extras['values']", f"the critic failed: {error}")
            return extras

    def _record(
        self, running: list[_RunningJob], stepper: EpisodeStepper, actor: Actor, rewards: np.ndarray, extras: Any
    ) -> None:
        """Adds to each column's record the steps of the block that were its own."""
        buffer, (steps, columns) = stepper.buffer, rewards.shape
        step_bytes = sum(space.nbytes for space in self._worker.flat_spaces) + 8
        for column, record in enumerate(record for job in running for record in job.records):
            if stepper.alive is None:
                start, stop = 0, stepper.finished.get(column) or int(steps)
            elif len(own := np.flatnonzero(stepper.alive[:steps, column])):
                start, stop = own[0], own[-1] + 1
            else:
                start = stop = steps
            # The info of the step in which an agent joined takes the place of a reset's.
            for t in range(max(0, start - 1), stop) if stepper.infos else ():
                if info := stepper.infos.get(t * columns + column):
                    record.infos[record.length + t + 1 - start] = info
            if start == stop:
                continue
            rows = slice(start, stop), column
            first = start + 1 if record.length else start
            record.observations.append([array[first : stop + 1, column].copy() for array in buffer.observations])
            record.actions.append([array[rows].copy() for array in actor.actions])
            record.rewards.append(rewards[rows])
            record.extras.append(map_nested(lambda array, rows=rows: array[rows].copy(), extras))
            record.length += stop - start
            record.flags = tuple(buffer.flags[:2, stop - 1, column].tolist())
            self._bytes += (stop - start) * step_bytes

    def _refuse_endless(self, episode: EnvEpisode, steps: int, options: EpisodeOptions) -> None:
        env = episode.env.recorded if isinstance(episode.env, FrameRecorder) else episode.env
        limited = env if isinstance(env, CompiledEnv) else getattr(env, "spec", None)
        has_limit = options.max_steps or getattr(limited, "max_episode_steps", None)
        if self._bytes > options.max_bytes and not options.render:  # When rendering, `_reserve_frame` raises.
            limit = f"its worker has reached the limit of {options.max_bytes / 2**20:,.0f} MB that free memory sets"
        elif steps >= LONGEST_EPISODE and not has_limit:
            limit = f"the limit is {LONGEST_EPISODE:,} steps when none is given"
        else:
            return
        raise CallerError(
            ValueError(
                f"The episode with seed {episode.seed} has not ended after {steps:,} steps, and {limit}. "
                f"Pass {'a lower ' if options.max_steps else ''}max_steps=, or give the env a TimeLimit wrapper."
            )
        )

    def _result(self, job: _RunningJob, options: EpisodeOptions) -> Episode:
        worker, rewards = self._worker, _rewards(job)
        records = {name: each for name, each in zip(worker.agents or [None], job.records) if each.length}
        agents = {name: record.episode(worker.flat_spaces, job.seed, self._copier) for name, record in records.items()}
        if worker.agents:
            terminated, truncated = (
                all(e.terminated for e in agents.values()),
                any(e.truncated for e in agents.values()),
            )
            episode = game_episode(Episode(None, None, rewards, terminated, truncated, job.seed), agents)
        else:
            episode = agents[None]
        episode.truncated |= len(rewards) == options.max_steps
        if isinstance(recorder := job.episode.env, FrameRecorder):
            episode.frames, episode.fps = recorder.finish(), recorder.fps
        return episode


def _network_for(
    choose: Callable[[Sequence[int]], Network], episodes: int, first_candidate: int, jobs: list[int]
) -> Network:
    return choose([job // episodes - first_candidate for job in jobs])


def _rewards(job: _RunningJob) -> np.ndarray:
    """In a game, each step's rewards are summed and divided by the number of agents that took part."""
    rewards, episode = np.concatenate(job.rewards), job.episode
    return rewards / sum(agent.length > 0 for agent in episode.agents) if isinstance(episode, GameEpisode) else rewards
