"""The worker that holds a played env, and the tasks that the notebook sends to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.core.task import CallerError
from nbrollout.envs import api_checks, env_state, factories, monitor_files, seeding, titles
from nbrollout.envs.action_names import action_names
from nbrollout.envs.group import EnvEntry, EnvGroup, user_code
from nbrollout.envs.monitor_files import LogUse
from nbrollout.envs.multi_agent import ParallelGame
from nbrollout.envs.seeding import SeedUse
from nbrollout.envs.tasks import EnvTask
from nbrollout.playing.recording import PlayedEpisode, Position, turn_based_in
from nbrollout.rollout.episodes.reuse import seed_generators
from nbrollout.rollout.episodes.scene import build_to_render

MANY_AGENTS = (
    "play gives you one seat, and a MultiAgent game has no player for the others. If the game also comes with "
    "turns, pass nbr.TurnBased(make, opponent)."
)


@dataclass(frozen=True)
class EnvFacts:
    """What the notebook needs to know of the env to lay out its controls."""

    name: str
    observation_space: gym.Space
    action_space: gym.Space
    action_names: list[str] | None
    fps: float | None
    game: str
    """The name of a `TurnBased` env's game, or empty for any other env."""


class PlayWorker(EnvGroup):
    """One env that renders, and the game that is under way in it."""

    episode: PlayedEpisode | None = None
    is_env_new = True

    def build(self, index: int, make: Callable[[Any], Any] = factories.build) -> EnvEntry:
        return super().build(index, partial(monitor_files.build, _build_for_one_player, LogUse.DISCARD))


class DescribePlay(EnvTask):
    """Returns the `EnvFacts`."""

    def run_on(self, worker: PlayWorker) -> EnvFacts:
        env = worker.entries[0].env
        with user_code(0, "as it was described"):
            fps = (getattr(env, "metadata", None) or {}).get("render_fps")
            turn_based = turn_based_in(env)
            return EnvFacts(
                titles.name_of(env),
                *api_checks.spaces_of(env),
                action_names=action_names(env),
                fps=float(fps) if fps and fps > 0 else None,
                game="" if turn_based is None else titles.name_of(turn_based),
            )


@dataclass(frozen=True)
class StartGame(EnvTask):
    """Starts a game, with all generators seeded as for an episode of a pool."""

    seed: int
    max_bytes: int
    may_render: bool

    def run_on(self, worker: PlayWorker) -> Position:
        worker.episode = None
        if not worker.is_env_new:
            # An env may remember its earlier games, or be broken by an error. Only a new one replays from its seed.
            worker.close_envs()
            worker.make_envs()
        worker.is_env_new = False
        entry = worker.entries[0]
        with user_code(0, "as it was seeded"):
            seed_generators(env_state.generators_in(entry.env), self.seed)
            seeding.seed_np_random(entry.env, self.seed, None)
            seeding.seed_spaces(entry.env, self.seed)
            worker.global_rngs.seed(seeding.sequence(self.seed, SeedUse.GLOBALS))
            entry.rngs.reseed(seeding.sequence(self.seed, SeedUse.ENV_GENERATORS))
        with user_code(0, f"in reset with seed {self.seed}"):
            worker.episode = PlayedEpisode(entry.env, self.max_bytes, may_render=self.may_render)
            return worker.episode.reset(self.seed)


@dataclass(frozen=True)
class MakeMove(EnvTask):
    """Takes one step. It returns None from a worker that has replaced the one with the game."""

    parts: list[np.ndarray]
    """The action's leaves, each as a batch of one."""

    def run_on(self, worker: PlayWorker) -> Position | None:
        return None if worker.episode is None else worker.episode.step(self.parts)


def _build_for_one_player(source: Any) -> Any:
    env = build_to_render(source)
    if isinstance(env, ParallelGame):
        raise CallerError(TypeError(MANY_AGENTS))
    return env
