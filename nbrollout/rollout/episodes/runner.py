"""Runs whole episodes in a worker, for `episodes` and `evaluate`. A job is one episode of one candidate."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nbrollout.core import shortcuts
from nbrollout.core.spaces import map_nested
from nbrollout.core.task import CallerError
from nbrollout.data.episode import RECORDED_RETURN, Episode, game_episode
from nbrollout.data.fragment import concatenate_leaves
from nbrollout.engines.base import Network
from nbrollout.envs import recorders, seeding
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.group import EnvDescription, EnvEntry, user_code
from nbrollout.envs.seeding import SeedUse
from nbrollout.policy.acting.actors import Actor
from nbrollout.policy.acting.noise import EnvNoises, Noise
from nbrollout.rollout import anomalies, plan, wiring
from nbrollout.rollout.buffer import RolloutBuffer, write_leaves
from nbrollout.rollout.episodes.eval_envs import EvalEnvCache, FrozenStatistics
from nbrollout.rollout.episodes.frames import FrameRecorder
from nbrollout.rollout.episodes.options import EpisodeOptions, NoRoomForFrames
from nbrollout.rollout.episodes.record import EpisodeRecord, InfoCopier, with_last_info
from nbrollout.rollout.episodes.scoring import game_result, joined_rewards
from nbrollout.rollout.steppers.base import EnvEpisode, EpisodeStepper, InfoCopy
from nbrollout.rollout.steppers.game import GameEpisode
from nbrollout.rollout.worker_state import PoolWorkerState

LONGEST_EPISODE = 200_000
"""The most steps of an episode with neither `max_steps` nor a time limit. It is above Atari's 108,000 frames."""
_BLOCK_STEPS = 128
_BLOCK_BYTES = 1 << 24


_CandidateNetworks = Callable[[list[int]], Network]
"""Takes the job of each row, and gives the network that runs each row with its candidate's weights."""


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
        self._worker = worker
        self._stats = worker.stats
        self._eval_envs = eval_envs
        self._shares_a_generator: set[bool] = set()
        """The values of `policy.is_function` for which episodes were seen to draw from a shared generator."""
        self._bytes = 0
        self._copier = InfoCopier(0)
        self._spare_generators: list[np.random.Generator] = []
        self.anomalies: dict[str, str] = {}
        """Warnings about the data of the last `run`, by topic."""
        self.frozen_statistics: FrozenStatistics = {}

    def run(self, options: EpisodeOptions, jobs: range, candidates: np.ndarray | None) -> list[Any]:
        """Gives an `Episode` per job. With `candidates`, which start at the first job's, it gives each job's score."""
        worker = self._worker
        results: dict[int, Any] = {}
        self._bytes = 0
        self._copier = InfoCopier(options.max_info_bytes)
        self.anomalies = {}
        returns = None if candidates is None else self._run_compiled(options, jobs, candidates)
        if returns is not None:
            return returns
        with worker.borrowed_generators(options.first_seed):
            if candidates is None:
                self._run_jobs(options, jobs, None, results)
                return [results[job] for job in jobs]
            network = worker.policy.actor_network
            episodes = options.episodes
            assert network is not None
            for start in range(0, len(candidates), network.max_candidates):
                rows = candidates[start : start + network.max_candidates]
                first = jobs[0] // episodes + start
                their_jobs = range(max(jobs.start, first * episodes), min(jobs.stop, (first + len(rows)) * episodes))
                with network.candidates(rows) as choose:
                    self._run_jobs(options, their_jobs, partial(_network_for, choose, episodes, first), results)
        return [results[job] for job in jobs]

    def describe_envs(self) -> list[EnvDescription]:
        """Makes an env with each factory, and describes it."""
        found = []
        with self._worker.borrowed_generators(0):
            for index in {each: index for index, each in enumerate(self._eval_envs.recipe.factory_ids)}.values():
                entry = self._eval_envs.acquire(index, 0, render=False)
                try:
                    with user_code(index, "as its spaces were read"):
                        found.append(self._worker.describe(entry.env))
                finally:
                    self._eval_envs.release(entry)
        return found

    def _run_compiled(self, options: EpisodeOptions, jobs: range, candidates: np.ndarray) -> list[Any] | None:
        """The jobs' scores, if the envs and the policy allow the quick way to them."""
        worker = self._worker
        if plan.why_not_compiled_evaluate(worker, deterministic=options.deterministic):
            return None
        from nbrollout.rollout.episodes.compiled_evaluate import CompiledEvaluation

        evaluation = CompiledEvaluation(worker, self._eval_envs, options, candidates, self._spare_generators)
        returns = evaluation.run(jobs, lambda episode, steps: self._refuse_endless(episode, steps, options))
        if returns is None:
            return None
        shortcuts.COMPILED_EVALUATE.uses += 1
        self.anomalies = evaluation.anomalies
        if options.gives_details:
            return [(score, math.nan, length) for score, length in zip(returns, evaluation.lengths)]
        return returns

    def _run_jobs(
        self, options: EpisodeOptions, jobs: range, networks: _CandidateNetworks | None, results: dict[int, Any]
    ) -> None:
        """Fills `results`. `networks` gives the network for a list of jobs, and is None if all use the policy's own.

        Episodes that draw from a shared generator would depend on each other. Once that is seen, they start again,
        and from then on run one at a time, with the generators seeded for each.
        """
        worker = self._worker
        waiting = deque(jobs)
        running: list[_RunningJob] = []
        max_parallel = self._eval_envs.max_parallel
        try:
            while waiting or running:
                one_at_a_time = len(jobs) == 1 or worker.policy.is_function in self._shares_a_generator
                # The limit is read each time, because it rises once a copy has proved quick to build.
                while waiting and len(running) < (1 if one_at_a_time else max_parallel(options.is_batch_invariant)):
                    running.append(self._new_job(options, waiting.popleft()))
                rngs = [*worker.shared_rngs(), *[each.entry.rngs for each in running]]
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
                        results[each.job] = self._result(each, options) if networks is None else _score(each, options)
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
        worker = self._worker
        index, seed = self._eval_envs.env_and_seed(options.first_seed, job % options.episodes)
        entry = self._eval_envs.acquire(index, seed, render=options.render)
        if entry.statistics:
            self._eval_envs.freeze_statistics(entry, self.frozen_statistics)
        env = FrameRecorder(entry.env, partial(self._reserve_frame, options, seed)) if options.render else entry.env
        keys: list[tuple[int, ...]] = [(column,) for column in range(len(worker.agents))] or [()]
        noises = [Noise(seeding.sequence(seed, SeedUse.NOISE, *key)) for key in keys]
        episode = wiring.new_episode(worker, env, index)
        return _RunningJob(job, seed, entry, episode, noises, [EpisodeRecord() for _ in keys])

    def _reserve_frame(self, options: EpisodeOptions, seed: int, size: int) -> None:
        self._bytes += 3 * size  # On its way, a frame is in the worker, in the reply and in the notebook.
        if self._bytes > options.max_bytes:
            raise CallerError(
                NoRoomForFrames(
                    f"The frames of the episode with seed {seed} don't fit in memory: each takes {size / 2**10:,.0f} "
                    f"KiB, and {max(0, options.max_bytes) / 2**20:,.0f} MiB is left for them. Render fewer episodes, "
                    "cut them short with max_steps=, or draw smaller frames. Any finished episodes are in pool.partial."
                )
            )

    def _reset(self, job: _RunningJob, options: EpisodeOptions, *, one_at_a_time: bool, keeps_infos: bool) -> None:
        worker = self._worker
        seed = job.seed
        self._stats.heartbeat += 1
        if one_at_a_time:
            worker.global_rngs.seed(seeding.sequence(seed, SeedUse.GLOBALS))
            for rngs in (*worker.shared_rngs(), job.entry.rngs):
                use = SeedUse.POLICY_GENERATORS if rngs is worker.policy_rngs else SeedUse.ENV_GENERATORS
                rngs.reseed(seeding.sequence(seed, use))
        seeding.seed_spaces(job.entry.env, seed)
        rows = job.episode.reset(worker.flat_spaces[0], seed, worker.unpack_options(options.reset_options))
        job.episode.recorder = job.entry.scores.recorders.get(0)
        if job.episode.recorder is not None:
            job.episode.recorder.take()  # Those were the games of earlier episodes.
        job.current = worker.flat_spaces[0].empty(len(rows))
        job.state = worker.policy.initial_state(len(rows))
        for column, (parts, info) in enumerate(zip(rows, job.episode.infos)):
            write_leaves(job.current, column, parts)
            if info and keeps_infos:
                job.records[column].infos[0] = self._copier(info)

    def _run_block(
        self, running: list[_RunningJob], options: EpisodeOptions, networks: _CandidateNetworks | None
    ) -> list[_RunningJob]:
        """Runs one block of steps, and returns the jobs that ended in it."""
        worker = self._worker
        flat_space = worker.flat_spaces[0]
        width = worker.columns_per_env
        episodes = [each.episode for each in running]
        keeps_data = networks is None
        steps_that_fit = max(1, _BLOCK_BYTES // (len(running) * width * flat_space.nbytes or 1))
        block_steps = min(steps_that_fit, 16 if options.render else _BLOCK_STEPS)
        if options.max_steps:
            block_steps = min(block_steps, options.max_steps - max(episode.length for episode in episodes))
        buffer = RolloutBuffer(flat_space, block_steps, concatenate_leaves([each.current for each in running]))
        block_plan, stepper = self._stepper(episodes, buffer, options, keeps_data=keeps_data)
        actor = wiring.new_actor(
            worker,
            block_plan,
            stepper,
            EnvNoises(noise for each in running for noise in each.noises),
            concatenate_leaves([each.state for each in running]),
            deterministic=options.deterministic,
            candidates=networks([each.job for each in running for _ in range(width)]) if networks else None,
        )
        steps = wiring.run_loop(worker, block_plan, stepper, actor, counts_progress=False)
        with user_code("the policy", "during an episode"):
            extras = actor.extras(steps)  # Even where they aren't kept, computing them checks the sampled actions.
        rewards = stepper.finish(steps)
        seen = [array[: steps + 1] for array in buffer.observations]
        indices = [episode.index for episode in episodes for _ in range(width)]
        found = anomalies.in_rewards(rewards, indices) | anomalies.in_observations(flat_space, seen, indices)
        self.anomalies = found | self.anomalies
        ended = []
        if keeps_data:
            self._record(running, stepper, actor, rewards, extras | self._more_extras(stepper, actor, seen))
        for position, job in enumerate(running):
            taken = stepper.finished.get(position, steps)
            columns = slice(position * width, (position + 1) * width)
            job.rewards.append(rewards[:taken, position] if width == 1 else rewards[:taken, columns].sum(1))
            job.current = [array[taken, columns].copy() for array in buffer.observations]
            job.state = [part[columns] for part in actor.state]
            if position in stepper.finished or job.episode.length == options.max_steps:
                ended.append(job)
            else:
                self._refuse_endless(job.episode, job.episode.length, options)
        return ended

    def _stepper(
        self, episodes: list[EnvEpisode], buffer: RolloutBuffer, options: EpisodeOptions, *, keeps_data: bool
    ) -> tuple[plan.Plan, EpisodeStepper]:
        """The plan for one block, and its stepper."""
        worker = self._worker
        records = None
        if plan.tries_to_compile(worker) and not options.render:  # Rendering needs the env objects at every step.
            from nbrollout.rollout.held_records import HeldRecords

            records = HeldRecords(worker, episodes)
        compiled = records.result if records else None
        chosen = plan.for_episodes(worker, buffer.max_steps, compiled, has_candidates=not keeps_data)
        parts = wiring.stepper_parts(worker)
        copy_info: InfoCopy | None = self._copier if keeps_data else None
        if records and chosen.stepper == "compiled":
            return chosen, records.episode_stepper(parts, buffer, copy_info)
        if options.gives_details and chosen.stepper == "serial":
            copy_info = _only_success  # An episode that `max_steps` cuts has a last info too.
        return chosen, wiring.python_stepper(chosen)(parts, episodes, buffer, copy_info, autoreset=False)

    def _more_extras(self, stepper: EpisodeStepper, actor: Actor, seen: list[np.ndarray]) -> dict[str, Any]:
        steps = len(seen[0]) - 1
        extras = stepper.mask_reader.extras(steps) if stepper.mask_reader else {}
        with self._worker.slow_section_if(seen[0].nbytes > 1 << 22), user_code("the policy", "during an episode"):
            return actor.values(seen, stepper.finals(), steps) | extras

    def _record(
        self,
        running: list[_RunningJob],
        stepper: EpisodeStepper,
        actor: Actor,
        rewards: np.ndarray,
        extras: dict[str, Any],
    ) -> None:
        """Adds to each column's record the steps of the block that were its own."""
        buffer = stepper.buffer
        steps, columns = rewards.shape
        step_bytes = sum(space.nbytes for space in self._worker.flat_spaces) + 8
        for column, record in enumerate(record for job in running for record in job.records):
            if stepper.alive is None:
                start = 0
                stop = stepper.finished.get(column) or int(steps)
            else:
                own = np.flatnonzero(stepper.alive[:steps, column])
                start = own[0] if len(own) else steps
                stop = own[-1] + 1 if len(own) else steps
            if not record.length:
                record.first_step += int(start)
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
            limit = f"its worker has reached the limit of {options.max_bytes / 2**20:,.0f} MiB that free memory sets"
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
        worker = self._worker
        rewards = joined_rewards(job.episode, job.rewards)
        records = {name: each for name, each in zip(worker.agents or [None], job.records) if each.length}
        agents = {name: record.episode(worker.flat_spaces, job.seed) for name, record in records.items()}
        if isinstance(job.episode, GameEpisode):
            for agent in job.episode.agents:
                if agent.late_reward:
                    agents[agent.name].rewards[-1] += agent.late_reward
            terminated = all(e.terminated for e in agents.values())
            truncated = any(e.truncated for e in agents.values())
            episode = game_episode(Episode(None, None, rewards, terminated, truncated, job.seed), agents)
        else:
            episode = agents[None]
        episode.truncated |= len(rewards) == options.max_steps
        score = game_result(job.episode, rewards).score
        if score != rewards.sum() and math.isfinite(score):
            episode.infos = with_last_info(episode.infos, {RECORDED_RETURN: score})
        recorder = job.episode.env
        if isinstance(recorder, FrameRecorder):
            episode.frames = recorder.finish()
            episode.fps = recorder.fps
        return episode


def _network_for(
    choose: Callable[[Sequence[int]], Network], episodes: int, first_candidate: int, jobs: list[int]
) -> Network:
    return choose([job // episodes - first_candidate for job in jobs])


def _only_success(info: Mapping[str, Any]) -> dict[str, Any]:
    return {recorders.SUCCESS: info.get(recorders.SUCCESS)}


def _score(job: _RunningJob, options: EpisodeOptions) -> Any:
    result = game_result(job.episode, joined_rewards(job.episode, job.rewards))
    return tuple(result) if options.gives_details else result.score
