"""The worker behind `pool.watch`: envs of its own, which play the pool's policy a few steps at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter, process_time
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.envs import factories, seeding
from nbrollout.envs.batched import BatchedSimulator, SingleEnvAdapter, sub_envs
from nbrollout.envs.group import EnvEntry, close_quietly, user_code, wrapper_chain
from nbrollout.envs.monitor_files import LogUse
from nbrollout.envs.seeding import SeedUse
from nbrollout.envs.tasks import EnvTask
from nbrollout.platform import scheduling
from nbrollout.policy.acting.noise import EnvNoises, Noise
from nbrollout.rollout import loop, plan, wiring
from nbrollout.rollout.buffer import RolloutBuffer, write_leaves
from nbrollout.rollout.episodes.scene import Camera, Scene, build_to_render, set_render_mode
from nbrollout.rollout.episodes.scoring import game_result, joined_rewards
from nbrollout.rollout.tasks import PoolWorker

_PICTURE_FPS = 30.0
_TEXT_FPS = 5.0
"""These two are for an env that states no `render_fps`."""
_LONGEST_SIDE = 640
_LONGEST_SIDE_OF_MANY = 400
_END_SECONDS = 0.6
"""How long an episode's last picture stays, if that is longer than a step."""
_MOST_STEPPING_SECONDS = 0.1
"""Envs that need longer than this to catch up with the clock play in slow motion."""


@dataclass(frozen=True)
class Glimpse:
    """What one watched env shows at one moment."""

    scene: Scene
    number: int
    """The episode's number among all that were watched, from 0."""
    steps: int
    score: float
    has_ended: bool


@dataclass(frozen=True)
class Glimpses:
    """The reply to `PlayOn`."""

    envs: list[Glimpse]
    seconds_to_next: float
    """After so much of the envs' time, one of them will have something new to show."""
    is_slow: bool
    is_first: bool
    """Whether it is this worker's first reply."""
    cpu_seconds: float
    """All that the worker's process has used so far."""


class WatchWorker(PoolWorker):
    """A pool's worker whose envs render and write no logs. It never collects, so its `entries` are the watched envs."""

    def open(self) -> None:
        self.episodes: dict[int, LiveEpisode] = {}
        self.has_shown_a_frame = False
        super().open()

    @property
    def has_compiled_envs(self) -> bool:
        """Python is quick enough for real time, and the compiler would take seconds and much memory."""
        return False

    def make_envs(self) -> None:
        self.make_env(0)

    def make_env(self, place: int) -> None:
        if place in self.entries:
            close_quietly(self.entries.pop(place).env)
        index = place % len(self.setup.factory_ids)
        make: Callable[[Any], Any] = build_to_render
        if self.setup.is_batched:
            make = partial(_simulator_to_render, seed=seeding.env_seed(self.setup.seed, place, 0))
        entry = self.build_by(self.recipe, index, make, LogUse.DISCARD)
        for env in sub_envs(entry.env):
            for layer in wrapper_chain(env):
                if isinstance(layer, gym.wrappers.RecordVideo):  # It would overwrite the videos of training.
                    layer.episode_trigger = None
                    layer.step_trigger = None
        self.entries[place] = entry

    def freeze_statistics(self, entry: EnvEntry) -> None:
        self._eval_envs.freeze_statistics(entry, self.frozen_statistics)


def _simulator_to_render(source: factories.Batched, seed: int) -> SingleEnvAdapter:
    adapter = SingleEnvAdapter(BatchedSimulator(source, 1, seed))
    (env,) = sub_envs(adapter)
    set_render_mode(env)
    adapter.render_mode = getattr(env, "render_mode", None)
    return adapter


class LiveEpisode:
    """An episode that keeps nothing of its past, and so may go on for ever. It is seeded as in `pool.episodes`."""

    def __init__(self, worker: WatchWorker, entry: EnvEntry, number: int, camera: Camera) -> None:
        self.entry = entry
        self.number = number
        self.has_ended = False
        self._worker = worker
        self._camera = camera
        self._policy_kind = _kind_of_policy(worker)
        self._glimpse: Glimpse | None = None
        self._reward = 0.0
        seed = seeding.nth_seed(seeding.first_seed(worker.setup.seed, SeedUse.EPISODES), number)
        keys: list[tuple[int, ...]] = [(column,) for column in range(len(worker.agents))] or [()]
        self._noises = [Noise(seeding.sequence(seed, SeedUse.NOISE, *key)) for key in keys]
        self._state = worker.policy.initial_state(len(keys))
        self._episode = wiring.new_episode(worker, entry.env, entry.index)
        seeding.seed_spaces(entry.env, seed)
        rows = self._episode.reset(worker.flat_spaces[0], seed)
        self._episode.recorder = entry.scores.recorders.get(0)
        if self._episode.recorder is not None:
            self._episode.recorder.take()  # Those were the games of earlier episodes.
        self._current = worker.flat_spaces[0].empty(len(rows))
        for column, parts in enumerate(rows):
            write_leaves(self._current, column, parts)
        fps = (getattr(entry.env, "metadata", None) or {}).get("render_fps")
        if not (fps and 0 < fps < math.inf):
            fps = _PICTURE_FPS if self.glimpse().scene.picture else _TEXT_FPS
        self._step_seconds = 1 / float(fps)
        self.due_in = self._step_seconds
        """The seconds until the next step or, after the last one, until the next episode."""

    @property
    def fits_policy(self) -> bool:
        """New weights take over in the middle of an episode. Another mask or recurrent network can't."""
        return self._policy_kind == _kind_of_policy(self._worker)

    def step(self, *, deterministic: bool) -> None:
        worker = self._worker
        chosen = plan.for_episodes(worker, 1, None, has_candidates=False)
        buffer = RolloutBuffer(worker.flat_spaces[0], 1, self._current)
        make_stepper = wiring.python_stepper(chosen)
        stepper = make_stepper(wiring.stepper_parts(worker), [self._episode], buffer, None, autoreset=False)
        noises = EnvNoises(self._noises)
        actor = wiring.new_actor(worker, chosen, stepper, noises, self._state, deterministic=deterministic)
        loop.run(stepper, actor, 1, worker.stats, counts_progress=False)
        with user_code("the policy", "during an episode"):
            actor.extras(1)  # Computing them checks the sampled actions.
        self._reward += float(stepper.finish(1).sum())
        self._current = buffer.row(1)
        self._state = actor.state
        self._glimpse = None
        self.has_ended = stepper.is_finished
        self.due_in = max(_END_SECONDS, self._step_seconds) if self.has_ended else self.due_in + self._step_seconds

    def glimpse(self) -> Glimpse:
        if self._glimpse is None:
            flat_space = self._worker.flat_spaces[0]
            seen = [flat_space.nest(list(parts)) for parts in zip(*self._current)]
            observation = dict(zip(self._worker.agents, seen)) or seen[0]
            self._worker.heartbeat()
            scene = self._camera.scene(observation, {})
            self._glimpse = Glimpse(scene, self.number, self._episode.length, self._score(), self.has_ended)
        return self._glimpse

    def _score(self) -> float:
        if not self._episode.length:
            return 0.0
        return game_result(self._episode, joined_rewards(self._episode, [np.array([self._reward])])).score


def _kind_of_policy(worker: WatchWorker) -> object:
    policy = worker.policy
    shapes = [part.shape for part in policy.initial_state(1)]
    return policy.mask and policy.mask.name, shapes, policy.config.actor_id if policy.config else 0


@dataclass(frozen=True)
class PlayOn(EnvTask):
    """Lets `seconds` of the envs' time pass, and returns their `Glimpses`."""

    seconds: float
    envs: int
    next_number: int
    """The number of the next episode to begin. The notebook counts, so that a new worker repeats no episode."""
    starts_anew: bool
    deterministic: bool
    may_render: bool

    def run_on(self, worker: WatchWorker) -> Glimpses:
        number = self.next_number
        is_slow = False
        for place in range(self.envs):
            episode = worker.episodes.get(place)
            if episode is not None:
                episode.due_in -= self.seconds
            if episode is None or self._is_over(worker, place, episode):
                self._begin(worker, place, number)
                number += 1
            else:
                is_slow |= not self._catch_up(worker, episode)
        episodes = worker.episodes.values()
        glimpses = [each.glimpse() for each in episodes]
        is_first = not worker.has_shown_a_frame
        if is_first:
            # Until now there were imports to get through, which would take very long behind a learner on one CPU.
            worker.has_shown_a_frame = True
            scheduling.lower_priority()
        return Glimpses(glimpses, min(each.due_in for each in episodes), is_slow, is_first, process_time())

    def _is_over(self, worker: WatchWorker, place: int, episode: LiveEpisode) -> bool:
        is_outdated = episode.entry is not worker.entries.get(place) or not episode.fits_policy
        return self.starts_anew or is_outdated or (episode.has_ended and episode.due_in <= 0)

    def _begin(self, worker: WatchWorker, place: int, number: int) -> None:
        earlier = worker.episodes.get(place)
        # In the middle of a game, some wrappers take a reset to mean that only a life was lost.
        if place not in worker.entries or (earlier is not None and not earlier.has_ended):
            worker.make_env(place)
        entry = worker.entries[place]
        worker.freeze_statistics(entry)
        side = _LONGEST_SIDE if self.envs == 1 else _LONGEST_SIDE_OF_MANY
        camera = Camera(entry.env, may_render=self.may_render, keeps_frames=False, longest_side=side)
        worker.episodes[place] = LiveEpisode(worker, entry, number, camera)

    def _catch_up(self, worker: WatchWorker, episode: LiveEpisode) -> bool:
        """Takes the steps that are due, and returns whether there was time for all."""
        deadline = perf_counter() + _MOST_STEPPING_SECONDS / self.envs
        worker.freeze_statistics(episode.entry)
        deterministic = self.deterministic and worker.policy.config is not None
        while episode.due_in <= 0:
            episode.step(deterministic=deterministic)
            if episode.due_in < 0 and perf_counter() > deadline:
                episode.due_in = 0.0
                return False
        return True
