"""Runs whole episodes in a worker, for `episodes` and `evaluate`. A job is one episode of one candidate."""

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


@dataclass(eq=False, kw_only=True)
class _RunningEpisode(EnvEpisode):
    """An episode that is under way. `rewards`, `observations` and `actions` get an entry per block of steps."""

    job: int
    entry: EnvEntry
    noise: Noise
    current: list[Any] = field(default_factory=list)
    state: list[np.ndarray] = field(default_factory=list)
    rewards: list[np.ndarray] = field(default_factory=list)
    observations: list[list[np.ndarray]] = field(default_factory=list)
    actions: list[list[np.ndarray]] = field(default_factory=list)


class EpisodeRunner:
    """Runs several episodes side by side in blocks of steps, and starts new ones between the blocks."""

    def __init__(self, worker: PoolWorkerState, eval_envs: EvalEnvCache) -> None:
        self._worker, self._stats, self._eval_envs = worker, worker.stats, eval_envs
        self._shares_a_generator: set[bool] = set()
        """The values of `policy.is_function` for which episodes were seen to draw from a shared generator."""
        self._bytes = 0
        self.anomalies: dict[str, str] = {}
        """Warnings about the data of the last `run`, by topic."""

    def run(self, options: EpisodeOptions, jobs: range, candidates: np.ndarray | None) -> list[Any]:
        """Gives an `Episode` per job. With `candidates`, which start at the first job's, it gives each job's return."""
        worker, results = self._worker, dict[int, Any]()
        self._bytes, self.anomalies = 0, {}
        with contextlib.ExitStack() as stack:
            stack.enter_context(worker.global_rngs.restoring_with_torch())
            for rngs in self._shared_rngs():
                stack.enter_context(rngs.borrowed(seeding.sequence(options.first_seed, SeedUse.EPISODES)))
            if candidates is None:
                self._run_jobs(options, jobs, None, results)
                return [results[job] for job in jobs]
            network, episodes = worker.policy.actor_network, options.episodes
            assert network is not None
            for start in range(0, len(candidates), network.max_candidates):
                rows, first = candidates[start : start + network.max_candidates], jobs[0] // episodes + start
                their_jobs = range(max(jobs.start, first * episodes), min(jobs.stop, (first + len(rows)) * episodes))
                with network.candidates(rows) as choose:
                    self._run_jobs(options, their_jobs, partial(_network_for, choose, episodes, first), results)
        return [results[job] for job in jobs]

    def _shared_rngs(self) -> list[RngRegistry]:
        # A class exists once per process, so a copy's methods may use the generators of the env that first loaded it.
        return [self._worker.policy_rngs, *[entry.rngs for entry in self._worker.entries.values()]]

    def _run_jobs(self, options: EpisodeOptions, jobs: range, networks: Any, results: dict[int, Any]) -> None:
        """Fills `results`. `networks` gives the network for a list of jobs, and is None if all use the policy's own.

        Episodes that draw from a shared generator would depend on each other. Once that is seen, they start again,
        and from then on run one at a time, with the generators seeded for each.
        """
        worker, waiting, running = self._worker, deque(jobs), list[_RunningEpisode]()
        max_parallel = self._eval_envs.max_parallel
        try:
            while waiting or running:
                one_at_a_time = len(jobs) == 1 or worker.policy.is_function in self._shares_a_generator
                # The limit is read each time, because it rises once a copy has proved quick to build.
                while waiting and len(running) < (1 if one_at_a_time else max_parallel(options.is_batch_invariant)):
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
                if isinstance(episode.env, FrameRecorder):
                    episode.env.discard()  # The error's traceback would keep the frames in memory.

    def _new_episode(self, options: EpisodeOptions, job: int) -> _RunningEpisode:
        number = job % options.episodes
        index, seed = number % len(self._worker.setup.factory_ids), seeding.nth_seed(options.first_seed, number)
        entry = self._eval_envs.acquire(index, seed, render=options.render)
        env = FrameRecorder(entry.env, partial(self._reserve_frame, options, seed)) if options.render else entry.env
        return _RunningEpisode(
            env, index, seed, job=job, entry=entry, noise=Noise(seeding.sequence(seed, SeedUse.NOISE))
        )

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

    def _reset(self, episode: _RunningEpisode, options: EpisodeOptions, *, one_at_a_time: bool) -> None:
        worker, seed = self._worker, episode.seed
        assert seed is not None
        self._stats.heartbeat += 1
        if one_at_a_time:
            worker.global_rngs.seed(seeding.sequence(seed, SeedUse.GLOBALS))
            for rngs in (*self._shared_rngs(), episode.entry.rngs):
                use = SeedUse.POLICY_GENERATORS if rngs is worker.policy_rngs else SeedUse.ENV_GENERATORS
                rngs.reseed(seeding.sequence(seed, use))
        seeding.seed_spaces(episode.entry.env, seed)
        episode.current = worker.flat_spaces[0].empty(1)
        write_leaves(episode.current, 0, episode.reset(worker.flat_spaces[0], seed))
        episode.state = worker.policy.initial_state(1)
        episode.observations.append(episode.current)

    def _run_block(
        self, running: list[_RunningEpisode], options: EpisodeOptions, networks: Any
    ) -> dict[_RunningEpisode, Any]:
        """Runs one block of steps, and returns `terminated` and `truncated` for each episode that ended in it."""
        worker, (observation_space, action_space) = self._worker, self._worker.flat_spaces
        steps_that_fit = max(1, _BLOCK_BYTES // (len(running) * observation_space.nbytes or 1))
        block_steps = min(steps_that_fit, 16 if options.render else _BLOCK_STEPS)
        if options.max_steps:
            block_steps = min(block_steps, options.max_steps - max(episode.length for episode in running))
        buffer = RolloutBuffer(observation_space, block_steps, concatenate_leaves([each.current for each in running]))
        stepper = SerialEnvStepper(running, buffer, worker.flat_spaces, self._stats, autoreset=False)
        noises, state = [each.noise for each in running], concatenate_leaves([each.state for each in running])
        network = networks and networks([each.job for each in running])
        actor = worker.policy.actor(noises, block_steps, state, deterministic=options.deterministic, network=network)
        steps = loop.run(stepper, actor, block_steps, self._stats, counts_progress=False)
        with user_code("the policy", "during an episode"):
            actor.extras(steps)  # The result is not needed, but computing it checks the sampled actions.
        rewards, endings = stepper.finish(steps), {column: (t + 1, length) for t, column, _, length in stepper.ended}
        indices, seen = [each.index for each in running], [array[: steps + 1] for array in buffer.observations]
        found = anomalies.in_rewards(rewards, indices) | anomalies.in_observations(observation_space, seen, indices)
        self.anomalies, ended = found | self.anomalies, {}
        for column, episode in enumerate(running):
            taken, length = endings.get(column, (steps, episode.length))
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
        has_limit = options.max_steps or getattr(getattr(episode.entry.env, "spec", None), "max_episode_steps", None)
        if self._bytes > options.max_bytes and not options.render:  # When rendering, `_reserve_frame` raises.
            limit = f"its worker has reached the limit of {options.max_bytes / 2**20:,.0f} MB that free memory sets"
        elif episode.length >= LONGEST_EPISODE and not has_limit:
            limit = f"the limit is {LONGEST_EPISODE:,} steps when none is given"
        else:
            return
        raise CallerError(
            ValueError(
                f"The episode with seed {episode.seed} has not ended after {episode.length:,} steps, and {limit}. "
                f"Pass {'a lower ' if options.max_steps else ''}max_steps=, or give the env a TimeLimit wrapper."
            )
        )

    def _result(self, episode: _RunningEpisode, terminated: bool, truncated: bool) -> Episode:
        observations, actions = self._worker.flat_spaces
        recorder = episode.env if isinstance(episode.env, FrameRecorder) else None
        assert episode.seed is not None
        return Episode(
            observations.nest(concatenate_leaves(episode.observations)),
            actions.nest(concatenate_leaves(episode.actions)),
            np.concatenate(episode.rewards),
            terminated,
            truncated,
            episode.seed,
            recorder.finish() if recorder else None,
            recorder.fps if recorder else None,
        )


def _network_for(
    choose: Callable[[Sequence[int]], Network], episodes: int, first_candidate: int, jobs: list[int]
) -> Network:
    return choose([job // episodes - first_candidate for job in jobs])


def _total(episode: _RunningEpisode) -> float:
    return float(np.concatenate(episode.rewards).sum())
