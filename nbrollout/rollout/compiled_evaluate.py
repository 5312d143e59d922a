"""`evaluate` in a worker, for compiled envs and a plain dense network that picks one of a few actions.

It gives the same returns as `EpisodeRunner`'s usual way, without Python between steps or a reset per job.
"""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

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


class EpisodeStart(NamedTuple):
    """An env as it is just after an episode's reset, from which every candidate's job for that episode begins."""

    episode: EnvEpisode
    observation: np.ndarray
    records: EnvRecords
    generator_state: Any
    noise_seed: np.random.SeedSequence


class CompiledEvaluation:
    """Plays one task's jobs. `options` is its `EpisodeOptions`."""

    def __init__(self, worker: PoolWorkerState, options: Any, candidates: DenseCandidates, spare: list[Any]) -> None:
        """`spare` holds generators to reuse, since a new one takes ten times as long as setting one's state."""
        self._worker, self._options, self._candidates, self._spare_generators = worker, options, candidates, spare
        self.anomalies: dict[str, str] = {}

    def run(self, jobs: range, start: Callable[[int], EpisodeStart], refuse_endless: Any) -> list[float] | None:
        """Each job's return, or None if the envs don't compile. `start` resets an env for the episode of a number."""
        episodes, returns = self._options.episodes, list[float]()
        side_by_side = min(_MAX_JOBS, max(16, episodes * _CACHE_BYTES // self._candidates.weights[0].nbytes))
        if len(jobs) > side_by_side:
            start = functools.lru_cache(2 * _MAX_JOBS)(start)
        for part in split_evenly(len(jobs), -(-len(jobs) // side_by_side)):
            group = jobs[part.start : part.stop]
            try:
                starts = [start(job % episodes) for job in group[:episodes]]
            except NotCompilable:
                return None
            if any(each.records.layout is not starts[0].records.layout for each in starts):
                return None
            which = np.arange(len(group)) % episodes
            states = [starts[at].generator_state for at in which.tolist()]
            records = EnvRecords.copies([each.records for each in starts], len(group))
            if records.may_draw_in_steps:
                records.draw_from(self._generators_with(states))
            records.save(states)
            if not gives_mask(records, self._worker):
                return None
            owners = np.arange(group.start, group.stop) // episodes - jobs[0] // episodes
            returns += self._play(records, starts, which, owners, refuse_endless)
        return returns

    def _generators_with(self, states: list[Any]) -> list[np.random.Generator]:
        spare = self._spare_generators
        spare += [np.random.default_rng(0) for _ in range(len(states) - len(spare))]
        for generator, state in zip(spare, states):
            generator.bit_generator.state = state
        return spare[: len(states)]

    def _play(
        self, records: EnvRecords, starts: list[EpisodeStart], which: Any, owners: Any, refuse_endless: Any
    ) -> list[float]:
        """Runs blocks of steps, each with the jobs that are still running. `which` is each job's entry of `starts`."""
        worker, flat_space, max_steps = self._worker, self._worker.flat_spaces[0], self._options.max_steps
        noises, blocks = [Noise(each.noise_seed) for each in starts], list[_Block]()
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
            blocks.append(_Block(running, found, envs.finished))
            if not envs.running or taken == max_steps:
                break
            actor.extras(steps)
            goes_on = np.flatnonzero(~envs.is_idle)
            current, masks = buffer.observations[0][steps, goes_on], envs.arrays.masks[steps, goes_on]
            records, running = records.only(goes_on), running[goes_on]
        worker.stats.done += len(which)
        return _returns(blocks)

    def _run_block(self, envs: CompiledEnvStepper, actor: DenseActor, most: int) -> int:
        """Returns how many steps it took. Python takes only those in which the kernel is unsure of an action."""
        stats = self._worker.stats
        if actor.needs_python:
            return loop.run(envs, actor, most, stats, counts_progress=False)
        t, size = 0, compiled_loop.FIRST_STRETCH
        actions = np.empty((most, len(actor.chosen)), np.int64)
        # The kernel has added the noise already, and its marks need not be kept.
        noise, kept = np.zeros((1, *actor.chosen.shape)), np.empty((1, *actor.chosen.shape), np.float32)
        addresses = actor.inputs.ctypes.data, actor.chosen.ctypes.data
        while t < most and envs.running:
            stop, began = min(most, t + size), perf_counter()
            call = actor.native_call(t, envs.arrays.counts[2:])
            taken = envs.sample_and_step(actions[t:stop], t, (id(call), *addresses, noise, kept))
            stats.model_seconds += (seconds := perf_counter() - began)  # Nearly all of it is the network's.
            stats.heartbeat += 1
            stats.completed += int(envs.arrays.counts[3])
            t, size = t + taken, compiled_loop.next_stretch(size, max(1, taken), seconds)
            if t < stop and envs.running:
                t = loop.run(envs, actor, t + 1, stats, counts_progress=False, start=t)
        return t


class _Block(NamedTuple):
    """A block's jobs; their rewards, which are 0 after an episode's end; and the steps of those that ended."""

    jobs: np.ndarray
    rewards: np.ndarray
    finished: dict[int, int]


def _returns(blocks: list[_Block]) -> list[float]:
    """Adds up each job's rewards as `EpisodeRunner` does, since the order of a sum decides how it is rounded."""
    totals = np.zeros(len(blocks[0].jobs))
    if all((each.rewards.clip(-1e6, 1e6).round() == each.rewards).all() for each in blocks):
        for jobs, rewards, _ in blocks:  # A sum of whole numbers isn't rounded at all.
            totals[jobs] += rewards.sum(0)
        return totals.tolist()
    parts = [list[np.ndarray]() for _ in totals]
    for jobs, rewards, finished in blocks:
        for position, job in enumerate(jobs.tolist()):
            parts[job].append(rewards[: finished.get(position), position])
    return [float(np.concatenate(each).sum()) for each in parts]
