"""`evaluate` in a worker, for compiled envs and a plain dense network that picks one of a few actions.

It gives the same returns as `EpisodeRunner`'s usual way, without an interpreter per candidate or a reset per job.
"""

import copy
import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from nbrollout.envs.compiled.layout import NotCompilable
from nbrollout.envs.compiled.records import EnvRecords
from nbrollout.envs.factories import split_evenly
from nbrollout.policy.noise import Noise
from nbrollout.rollout import anomalies, compiled_loop, loop
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.rollout.compiled import CompiledEnvStepper, gives_mask
from nbrollout.rollout.dense_actor import DenseActor, DenseCandidates
from nbrollout.rollout.stepper import EnvEpisode
from nbrollout.rollout.worker_state import PoolWorkerState

_FIRST_BLOCK_STEPS, _BLOCK_STEPS, _BLOCK_BYTES = 256, 512, 1 << 24
_MAX_JOBS, _CACHE_BYTES = 128, 1 << 20
"""Jobs run side by side as far as their candidates' weights stay in the CPU's cache."""


class CompiledEvaluation:
    """Plays one task's jobs. `options` is its `EpisodeOptions`."""

    def __init__(self, worker: PoolWorkerState, options: Any, candidates: DenseCandidates) -> None:
        self._worker, self._options, self._candidates = worker, options, candidates
        self.anomalies: dict[str, str] = {}

    def run(self, jobs: range, start: Callable[[int], "EpisodeStart"], refuse_endless: Any) -> list[float] | None:
        """Each job's return, or None if the envs don't compile. `start` resets an env for the episode of a number."""
        episodes, returns = self._options.episodes, list[float]()
        side_by_side = min(_MAX_JOBS, max(16, episodes * _CACHE_BYTES // self._candidates.weights[0].nbytes))
        start = functools.lru_cache(2 * _MAX_JOBS)(start)
        for part in split_evenly(len(jobs), -(-len(jobs) // side_by_side)):
            group = jobs[part.start : part.stop]
            try:
                starts = [start(job % episodes) for job in group[:episodes]]
            except NotCompilable:
                return None
            if any(each.program is not starts[0].program for each in starts):
                return None
            which = np.arange(len(group)) % episodes
            own = [starts[at] for at in which.tolist()]
            generators = [each.generator(position) for position, each in enumerate(own)]
            records = EnvRecords(starts[0].program, [each.episode.env for each in own], generators)
            records.save([each.generator_state for each in own])
            if not gives_mask(records, self._worker):
                return None
            owners = np.arange(group.start, group.stop) // episodes - jobs[0] // episodes
            returns += self._play(records, starts, which, owners, refuse_endless)
        return returns

    def _play(
        self, records: EnvRecords, starts: list["EpisodeStart"], which: Any, owners: Any, refuse_endless: Any
    ) -> list[float]:
        """Runs blocks of steps, each with the jobs that are still running. `which` is each job's entry of `starts`."""
        worker, flat_space, max_steps = self._worker, self._worker.flat_spaces[0], self._options.max_steps
        noises, rewards = [Noise(each.noise_seed) for each in starts], [list[np.ndarray]() for _ in range(len(which))]
        running, taken = np.arange(len(which)), 0
        current = np.array([each.observation for each in starts])[which]
        masks = np.array([each.episode.infos[0].get("action_mask", ()) for each in starts])[which]
        while True:
            episodes = [starts[at].episode for at in which[running].tolist()]
            refuse_endless(episodes[0], taken)
            most = min(_BLOCK_STEPS, _FIRST_BLOCK_STEPS + taken, max(1, _BLOCK_BYTES // current.nbytes))
            most = min(most, max_steps - taken) if max_steps else most
            buffer = RolloutBuffer(flat_space, most, [current])
            envs = CompiledEnvStepper(worker, episodes, buffer, None, autoreset=False, records=records, masks=masks)
            actor = DenseActor(self._candidates, envs, noises, owners[running], which[running])
            steps = self._run_block(envs, actor, most)
            found, taken = envs.arrays.rewards[:steps], taken + steps
            self.anomalies = anomalies.in_rewards(found, [each.index for each in episodes]) | self.anomalies
            for position, (job, column) in enumerate(zip(running.tolist(), found.T)):
                rewards[job].append(column[: envs.finished.get(position, steps)])
            if not envs.running or taken == max_steps:
                break
            actor.extras(steps)
            goes_on = np.flatnonzero(~envs.is_idle)
            current, masks = buffer.observations[0][steps, goes_on], envs.arrays.masks[steps, goes_on]
            records, running = records.only(goes_on), running[goes_on]
        worker.stats.done += len(rewards)
        return [float(np.add.reduce(np.concatenate(each) if len(each) > 1 else each[0])) for each in rewards]

    def _run_block(self, envs: CompiledEnvStepper, actor: DenseActor, most: int) -> int:
        """Returns how many steps it took. Python takes only those in which the kernel is unsure of an action."""
        stats = self._worker.stats
        if actor.needs_python:
            return loop.run(envs, actor, most, stats, counts_progress=False)
        t, size = 0, compiled_loop.FIRST_STRETCH
        actions = np.empty((most, len(actor.chosen)), np.int64)
        # The kernel has added the noise already, and its marks need not be kept.
        noise, kept = np.zeros((most, *actor.chosen.shape)), np.empty((most, *actor.chosen.shape), np.float32)
        addresses = actor.inputs.ctypes.data, actor.chosen.ctypes.data
        while t < most and envs.running:
            stop, began, before = min(most, t + size), perf_counter(), envs.steps_taken
            call = actor.native_call(t, envs.arrays.counts[2:])
            taken = envs.sample_and_step(actions[t:stop], t, (id(call), *addresses, noise, kept))
            stats.model_seconds += (seconds := perf_counter() - began)  # Nearly all of it is the network's.
            stats.heartbeat += 1
            stats.completed += envs.steps_taken - before
            t, size = t + taken, compiled_loop.next_stretch(size, max(1, taken), seconds)
            if t < stop and envs.running:
                t = loop.run(envs, actor, t + 1, stats, counts_progress=False, start=t)
        return t


class EpisodeStart:
    """An env as it is just after an episode's reset, from which every candidate's job for that episode begins."""

    def __init__(self, program: Any, episode: EnvEpisode, observation: Any, noise_seed: Any, spare: list[Any]) -> None:
        """`spare` holds generators to reuse, since a new one takes ten times as long as setting one's state."""
        self.program, self.episode, self.observation, self.noise_seed = program, episode, observation, noise_seed
        episode.env = env = copy.copy(episode.env)
        arrays = {
            name: each for name, each in vars(env).items() if isinstance(each, np.ndarray) and each.flags.writeable
        }
        vars(env).update({name: each.copy() for name, each in arrays.items()})
        self.generator_state, self._spare = env.np_random.bit_generator.state, spare

    def generator(self, position: int) -> np.random.Generator:
        if position == len(self._spare):
            self._spare.append(np.random.default_rng(0))
        self._spare[position].bit_generator.state = self.generator_state
        return self._spare[position]
