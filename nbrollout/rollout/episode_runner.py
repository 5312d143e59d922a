"""Whole episodes, as one worker plays them for `episodes` and `evaluate`."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nbrollout.data.episodes import Episode
from nbrollout.data.fragment import concatenate_leaves
from nbrollout.envs import seeding
from nbrollout.envs.group import EnvEntry, user_code
from nbrollout.envs.seeding import SeedUse
from nbrollout.policy.engines.base import Network
from nbrollout.policy.noise import Noise
from nbrollout.rollout import anomalies, loop
from nbrollout.rollout.buffer import RolloutBuffer, write_leaves
from nbrollout.rollout.eval_envs import EvalEnvCache
from nbrollout.rollout.frames import FrameRecorder
from nbrollout.rollout.serial import EnvEpisode, SerialEnvStepper
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.serialization import RngRegistry
from nbrollout.task import CallerError

LONGEST_EPISODE = 200_000
"""Without `max_steps` or a time limit of the env's own. Above Atari's 108,000 frames."""
_BLOCK_STEPS, _BLOCK_BYTES = 128, 1 << 24


class NoRoomForFrames(ValueError):
    """Rendered episodes have used up `EpisodeOptions.most_bytes`."""


@dataclass(frozen=True)
class EpisodeOptions:
    first_seed: int
    episodes: int
    """Job `j` is episode `j % episodes` of candidate `j // episodes`."""
    max_steps: int | None
    deterministic: bool
    render: bool
    is_batch_invariant: bool
    """If so, how many episodes run side by side can't change any of them."""
    max_bytes: int


@dataclass(eq=False)
class _RunningEpisode:
    job: int
    entry: EnvEntry
    progress: EnvEpisode
    noise: Noise
    current: list[Any] = field(default_factory=list)
    state: list[np.ndarray] = field(default_factory=list)
    rewards: list[np.ndarray] = field(default_factory=list)
    observations: list[list[np.ndarray]] = field(default_factory=list)
    actions: list[list[np.ndarray]] = field(default_factory=list)


class EpisodeRunner:
    def __init__(self, worker: PoolWorkerState, eval_envs: EvalEnvCache) -> None:
        self._worker, self._stats, self._eval_envs = worker, worker.stats, eval_envs
        self._shares_a_generator: set[bool] = set()
        self._bytes = 0
        self.anomalies: dict[str, str] = {}
        """What the last `play` found wrong with the data."""

    def run(self, options: EpisodeOptions, jobs: range, candidates: np.ndarray | None) -> list[Any]:
        """An `Episode` per job; or, with `candidates` (the rows from the first job's on), its return."""
        worker, results = self._worker, dict[int, Any]()
        self._bytes, self.anomalies = 0, {}
        with contextlib.ExitStack() as stack:
            stack.enter_context(worker.global_rngs.restoring_with_torch())
            for rngs in self._shared_rngs():
                stack.enter_context(rngs.borrowed(seeding.sequence(options.first_seed, SeedUse.EPISODES)))
            if candidates is None:
                self._run_jobs(options, jobs, None, results)
                return [results[job] for job in jobs]
            slot, each, first = worker.policy.slot, options.episodes, jobs[0] // options.episodes
            assert slot is not None
            for start in range(0, len(candidates), slot.most_candidates):
                rows, lowest = candidates[start : start + slot.most_candidates], first + start
                taken = range(max(jobs.start, lowest * each), min(jobs.stop, (lowest + len(rows)) * each))
                with slot.candidates(rows) as choose:
                    self._run_jobs(options, taken, partial(_network_for, choose, each, lowest), results)
        return [results[job] for job in jobs]

    def _shared_rngs(self) -> list[RngRegistry]:
        # A class exists once per process, so its methods' generators belong to whichever env brought it.
        return [self._worker.policy_rngs, *[entry.rngs for entry in self._worker.entries.values()]]

    def _run_jobs(self, options: EpisodeOptions, jobs: range, networks: Any, results: dict[int, Any]) -> None:
        """Side by side; but one at a time, each with its own seeds, once it shows that they share a generator."""
        worker, waiting, running = self._worker, deque(jobs), list[_RunningEpisode]()
        try:
            while waiting or running:
                one_at_a_time = len(jobs) == 1 or worker.policy.is_function in self._shares_a_generator
                while waiting and len(running) < (
                    1 if one_at_a_time else self._eval_envs.max_parallel(options.is_batch_invariant)
                ):
                    running.append(self._new_episode(options, waiting.popleft()))
                rngs = [*self._shared_rngs(), *[episode.entry.rngs for episode in running]]
                before = None if one_at_a_time else worker.global_rngs.fingerprint(rngs)
                torch_generator = worker.global_rngs.torch_generator()
                for episode in running:
                    if not episode.current:
                        self._reset(episode, options, one_at_a_time=one_at_a_time)
                ended = self._run_block(running, options, networks)
                # If these steps were the first to import PyTorch, they ran before it could be seeded.
                was_unseeded = worker.global_rngs.torch_generator() is not torch_generator
                if was_unseeded or (before is not None and worker.global_rngs.fingerprint(rngs) != before):
                    if not was_unseeded:
                        self._shares_a_generator.add(worker.policy.is_function)
                    waiting.extendleft(episode.job for episode in reversed(running))
                    ended = dict.fromkeys(running)
                for episode, flags in ended.items():
                    if flags is not None:
                        results[episode.job] = self._result(episode, *flags) if networks is None else _total(episode)
                        self._stats.done += 1
                    self._eval_envs.release(episode.entry)
                running = [episode for episode in running if episode not in ended]
        finally:
            for episode in running:
                self._eval_envs.release(episode.entry)
                if isinstance(episode.progress.env, FrameRecorder):
                    episode.progress.env.discard()  # The error's traceback may outlive this call.

    def _new_episode(self, options: EpisodeOptions, job: int) -> _RunningEpisode:
        number = job % options.episodes
        index, seed = number % len(self._worker.setup.factory_ids), seeding.nth_seed(options.first_seed, number)
        entry = self._eval_envs.acquire(index, seed, render=options.render)
        env = FrameRecorder(entry.env, partial(self._reserve_frame, options, seed)) if options.render else entry.env
        return _RunningEpisode(job, entry, EnvEpisode(env, index, seed), Noise(seeding.sequence(seed, SeedUse.NOISE)))

    def _reserve_frame(self, options: EpisodeOptions, seed: int, size: int, compressed_size: int) -> None:
        self._bytes += size + 2 * compressed_size  # As it arrives, both processes may still hold it compressed.
        if self._bytes > options.max_bytes:
            raise CallerError(
                NoRoomForFrames(
                    f"The frames of the episode with seed {seed} don't fit in memory: each takes {size / 2**10:,.0f} "
                    f"KB, and {max(0, options.max_bytes) / 2**20:,.0f} MB is left for them. Render fewer episodes, cut "
                    "them short with max_steps=, or draw smaller frames. Any finished episodes are in pool.partial."
                )
            )

    def _reset(self, episode: _RunningEpisode, options: EpisodeOptions, *, one_at_a_time: bool) -> None:
        worker, seed = self._worker, episode.progress.seed
        assert seed is not None
        self._stats.heartbeat += 1
        if one_at_a_time:
            worker.global_rngs.seed(seeding.sequence(seed, SeedUse.GLOBALS))
            for rngs in (*self._shared_rngs(), episode.entry.rngs):
                use = SeedUse.POLICY_GENERATORS if rngs is worker.policy_rngs else SeedUse.ENV_GENERATORS
                rngs.reseed(seeding.sequence(seed, use))
        seeding.seed_spaces(episode.entry.env, seed)
        episode.current = worker.flat_spaces[0].empty(1)
        write_leaves(episode.current, 0, episode.progress.reset(worker.flat_spaces[0], seed))
        episode.state = worker.policy.initial_state(1)
        episode.observations.append(episode.current)

    def _run_block(
        self, running: list[_RunningEpisode], options: EpisodeOptions, networks: Any
    ) -> dict[_RunningEpisode, Any]:
        """Runs one block of steps, and gives the games that ended in it, with `terminated` and `truncated`."""
        observation_space, action_space = self._worker.flat_spaces
        worker, longest = self._worker, max(episode.progress.length for episode in running)
        block_steps = max(1, min(_BLOCK_STEPS, _BLOCK_BYTES // (len(running) * observation_space.nbytes or 1)))
        block_steps = min(
            block_steps, (options.max_steps or longest + block_steps) - longest, 16 if options.render else block_steps
        )
        buffer = RolloutBuffer(
            observation_space, block_steps, concatenate_leaves([episode.current for episode in running])
        )
        stepper = SerialEnvStepper(
            [episode.progress for episode in running], buffer, worker.flat_spaces, self._stats, autoreset=False
        )
        actor = worker.policy.actor(
            [episode.noise for episode in running],
            block_steps,
            concatenate_leaves([episode.state for episode in running]),
            deterministic=options.deterministic,
            network=networks and networks([episode.job for episode in running]),
        )
        steps = loop.run(stepper, actor, block_steps, self._stats, counts_progress=False)
        with user_code("the policy", "during an episode"):
            actor.extras(steps)  # The result is not needed, but computing it checks the sampled actions.
        rewards, endings = stepper.finish(steps), {column: (t + 1, length) for t, column, _, length in stepper.ended}
        indices, seen = (
            [episode.progress.index for episode in running],
            [array[: steps + 1] for array in buffer.observations],
        )
        found = anomalies.in_rewards(rewards, indices) | anomalies.in_observations(observation_space, seen, indices)
        self.anomalies, ended = found | self.anomalies, {}
        for column, episode in enumerate(running):
            taken, length = endings.get(column, (steps, episode.progress.length))
            episode.rewards.append(rewards[:taken, column])
            episode.current = [array[taken, column : column + 1].copy() for array in buffer.observations]
            episode.state = [part[column : column + 1] for part in actor.state]
            if networks is None:
                episode.observations.append([array[1 : taken + 1, column].copy() for array in buffer.observations])
                episode.actions.append([array[:taken, column].copy() for array in actor.actions])
                self._bytes += taken * (observation_space.nbytes + action_space.nbytes + 8)
            if column in endings or length == options.max_steps:
                terminated, truncated = buffer.flags[:2, taken - 1, column].tolist()
                ended[episode] = terminated, truncated or length == options.max_steps
            else:
                self._refuse_endless(episode, options)
        return ended

    def _refuse_endless(self, episode: _RunningEpisode, options: EpisodeOptions) -> None:
        progress = episode.progress
        has_limit = options.max_steps or getattr(getattr(episode.entry.env, "spec", None), "max_episode_steps", None)
        if self._bytes > options.max_bytes and not options.render:  # There, the next frame is refused.
            limit = f"its worker has reached the limit of {options.max_bytes / 2**20:,.0f} MB that free memory sets"
        elif progress.length >= LONGEST_EPISODE and not has_limit:
            limit = f"the limit is {LONGEST_EPISODE:,} steps when none is given"
        else:
            return
        raise CallerError(
            ValueError(
                f"The episode with seed {progress.seed} has not ended after {progress.length:,} steps, and {limit}. "
                f"Pass {'a lower ' if options.max_steps else ''}max_steps=, or give the env a TimeLimit wrapper."
            )
        )

    def _result(self, episode: _RunningEpisode, terminated: bool, truncated: bool) -> Episode:
        observations, actions = self._worker.flat_spaces
        recorder = episode.progress.env if isinstance(episode.progress.env, FrameRecorder) else None
        assert episode.progress.seed is not None
        return Episode(
            observations.nest(concatenate_leaves(episode.observations)),
            actions.nest(concatenate_leaves(episode.actions)),
            np.concatenate(episode.rewards),
            terminated,
            truncated,
            episode.progress.seed,
            recorder.finish() if recorder else None,
            recorder.fps if recorder else None,
        )


def _network_for(choose: Callable[[Sequence[int]], Network], episodes: int, lowest: int, jobs: list[int]) -> Network:
    return choose([job // episodes - lowest for job in jobs])


def _total(episode: _RunningEpisode) -> float:
    return float(np.concatenate(episode.rewards).sum())
