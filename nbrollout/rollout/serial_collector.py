"""Collects in a worker from envs or games that are stepped one after another."""

from typing import Any

import numpy as np

from nbrollout.data.fragment import NO_EPISODES, NO_INFOS, EndedEpisodes, Fragment, SerialInfos
from nbrollout.envs import infos, seeding
from nbrollout.envs.factories import split_evenly
from nbrollout.policy.actors import Actor, HeadActor
from nbrollout.rollout import dense_loop, loop
from nbrollout.rollout.buffer import RolloutBuffer, write_leaves
from nbrollout.rollout.collector import Collector
from nbrollout.rollout.multi_agent import GameEpisode, GameStepper
from nbrollout.rollout.serial import MaskedEnvStepper, SerialEnvStepper
from nbrollout.rollout.stepper import EnvEpisode, EpisodeStepper
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.serialization import Payload

_ENVS_IN_CACHE, _MIN_STEPS_TO_SPLIT = 40, 16


def new_episode(worker: PoolWorkerState, env: Any, index: int) -> EnvEpisode:
    return GameEpisode(env, index) if worker.agents else EnvEpisode(env, index)


def stepper_type(worker: PoolWorkerState) -> type[EpisodeStepper]:
    return GameStepper if worker.agents else MaskedEnvStepper if worker.policy.mask else SerialEnvStepper


class SerialCollector(Collector):
    """Collects from ordinary envs, or from multi-agent games."""

    def _reset_envs(self, seeds: list[Any], options: Payload | None) -> None:
        worker = self._worker
        self._episodes = [new_episode(worker, entry.env, index) for index, entry in worker.entries.items()]
        for position, (episode, seed) in enumerate(zip(self._episodes, seeds)):
            self._stats.heartbeat += 1
            if seed is not None:
                seeding.seed_spaces(episode.env, seed)
            rows = episode.reset(self._flat_space, seed, worker.unpack_options(options))
            for column, parts in enumerate(rows, position * worker.columns_per_env):
                write_leaves(self._observations, column, parts)

    def collect(self, steps: int) -> list[Fragment]:
        """Hundreds of envs don't fit in the CPU's cache, so they take all their steps a few dozen at a time."""
        count = len(self._episodes)
        if count <= _ENVS_IN_CACHE or steps < _MIN_STEPS_TO_SPLIT or not self._worker.policy.is_batch_invariant:
            return [self._fragment(steps, range(count))]
        return [self._fragment(steps, group) for group in split_evenly(count, -(-count // _ENVS_IN_CACHE))]

    def _loop(self, envs: loop.EnvStepper, actor: Actor, max_steps: int) -> int:
        if isinstance(actor, HeadActor) and dense_loop.can_run(self._worker, max_steps):
            return dense_loop.run(envs, actor, max_steps, self._stats)
        return super()._loop(envs, actor, max_steps)

    def _fragment(self, steps: int, envs: range) -> Fragment:
        worker, width = self._worker, self._worker.columns_per_env
        columns = slice(envs.start * width, envs.stop * width)
        buffer = RolloutBuffer(self._flat_space, steps, [part[columns] for part in self._observations])
        stepper = stepper_type(worker)(
            worker, self._episodes[envs.start : envs.stop], buffer, infos.copied, autoreset=True
        )
        _, actor, finals, extras = self._run(stepper, steps, columns)
        self._mark_first(buffer.flags, columns, stepper.alive)
        episodes = NO_EPISODES
        if stepper.ended:
            _, _, returns, lengths = zip(*stepper.ended)
            episodes = EndedEpisodes(finals.steps, finals.envs, np.array(returns, float), np.array(lengths, np.int64))
        rewards, packed = stepper.finish(steps), SerialInfos(stepper.infos) if stepper.infos else NO_INFOS
        return Fragment(
            buffer.observations, finals, actor.actions, rewards, buffer.flags, extras, packed, episodes, stepper.alive
        )
