"""Plays one game in a worker, a move at a time, and records it as the `Episode` that a pool would give."""

import copy
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.core.spaces import FlatSpace
from nbrollout.core.task import CallerError, UserCodeError
from nbrollout.data.episode import RECORDED_RETURN, Episode, score_of
from nbrollout.data.fragment import concatenate_leaves
from nbrollout.envs import api_checks, recorders
from nbrollout.envs.group import wrapper_chain
from nbrollout.errors import TransferError
from nbrollout.policy.acting.masks import USUAL_NAME, mask_spec
from nbrollout.policy.heads.samplers import Choices
from nbrollout.rollout.buffer import write_leaves
from nbrollout.rollout.episodes.record import InfoCopier
from nbrollout.rollout.episodes.scene import Camera, Scene
from nbrollout.rollout.episodes.scoring import game_result
from nbrollout.rollout.steppers.base import EnvEpisode
from nbrollout.rollout.steppers.masks import MaskReader

_MASK_NAMES = (USUAL_NAME, "action_masks")
"""The second is that of the method which Stable-Baselines3's MaskablePPO calls."""
_BYTES_PER_STEP = 1000
"""A rough size of the Python objects that each step adds, besides its arrays' data."""


@dataclass(frozen=True)
class Position:
    """The state of a game after its reset or a move."""

    observation: Any
    reward: float
    info: dict[str, Any]
    mask: np.ndarray | None
    steps: int
    score: float
    scene: Scene
    seat: str
    """The player's seat in a `TurnBased` game."""
    outcome: str
    """Once the game is over, a few words on how it ended."""
    episode: Episode | None
    """Once the game is over, all of it."""


def turn_based_in(env: Any) -> Any:
    """The `TurnBased` among an env and those that it wraps, or None."""
    return next((layer for layer in wrapper_chain(env) if hasattr(type(layer), "_render_to_arrays")), None)


class _SeatTotals:
    """Adds up every seat's rewards, since one seat's own don't tell who won a game that isn't zero-sum."""

    def __init__(self, turn_based: Any) -> None:
        self._turn_based = turn_based
        self._totals: dict[Any, float] = defaultdict(float)
        self._game = turn_based.game
        self._game_step = self._game.step
        self._game.step = self._step
        self.seat: Any = None

    def take_seat(self) -> None:
        self.seat = self._turn_based._learner

    def _step(self, action: Any) -> None:
        self._game_step(action)
        if action is not None:  # A step with None only removes a player who is out.
            for agent, reward in self._game.rewards.items():
                self._totals[agent] += float(reward)

    def outcome(self) -> str:
        own = self._totals[self.seat]
        others = [self._totals[agent] for agent in self._game.possible_agents if agent != self.seat]
        if not others or (own != 0 and all(other == own for other in others)):
            return "Game over"  # The seats are one team.
        if own == max(others):
            return "A draw" if own == min(others) else "You tied for first"
        return "You won" if own > max(others) else "You lost"


class PlayedEpisode:
    """One game in an env that has never been reset. It may hold `max_bytes`, and its frames are the first to go."""

    def __init__(self, env: Any, max_bytes: int, *, may_render: bool) -> None:
        self._env = env
        self._max_bytes = max_bytes
        self._observation_space, self._action_space = map(FlatSpace, api_checks.spaces_of(env))
        self._progress = EnvEpisode(env, 0, recorder=recorders.attach(env).recorders.get(0))
        self._camera = Camera(env, may_render=may_render)
        turn_based = turn_based_in(env)
        self._seats = None if turn_based is None else _SeatTotals(turn_based)
        self._copy_info = InfoCopier(sys.maxsize)
        self._mask_reader: MaskReader | None = None
        self._observations: list[list[np.ndarray]] = []
        self._actions: list[list[np.ndarray]] = []
        self._rewards: list[float] = []
        self._infos: list[dict[str, Any]] = []
        self._masks: list[np.ndarray] = []
        self._bytes = 0

    def reset(self, seed: int) -> Position:
        (parts,) = self._progress.reset(self._observation_space, seed)
        (info,) = self._progress.infos
        if self._seats is not None:
            self._seats.take_seat()
        self._mask_reader = self._find_masks(info)
        return self._arrive(parts, 0.0, info, terminated=False, truncated=False)

    def step(self, parts: list[np.ndarray]) -> Position:
        try:
            return self._step(parts)
        except (CallerError, TransferError):
            raise
        except (Exception, SystemExit) as error:
            raise UserCodeError(*self._progress.locate(0)) from api_checks.explained(error)

    def _step(self, parts: list[np.ndarray]) -> Position:
        # The env gets a copy, since it may write to its action.
        action = copy.deepcopy(self._action_space.nest([part[0] for part in parts]))
        observation, reward, terminated, truncated, info = self._env.step(action)
        reward = api_checks.as_reward(reward)
        recorder = self._progress.recorder
        if terminated and not truncated and recorder is not None and not recorder.ended:
            # Only a life was lost. As in a pool's episodes, the game goes on.
            info = self._copy_info(info)
            next_observation, next_info = api_checks.reset(self._env)
            if not recorder.ended:
                observation = next_observation
                info |= {name: next_info[name] for name in _MASK_NAMES if name in next_info}
                terminated = False
        self._actions.append(parts)
        self._rewards.append(reward)
        observed = self._observation_space.fit(observation, "The observation from step()")
        return self._arrive(observed, reward, info or {}, terminated=bool(terminated), truncated=bool(truncated))

    def _arrive(self, parts: list[Any], reward: float, info: Any, *, terminated: bool, truncated: bool) -> Position:
        """Records the state that a reset or a step has led to."""
        kept = self._observation_space.empty(1)
        write_leaves(kept, 0, parts)
        self._observations.append(kept)
        observation = self._observation_space.nest([part[0] for part in kept])
        info = self._copy_info(info)
        self._infos.append(info)
        mask = self._read_mask(observation, info, has_ended=terminated or truncated)
        is_full = self._make_room(info)
        scene = self._camera.scene(observation, info)
        progress = self._progress
        progress.length = len(self._rewards)
        progress.total += reward
        progress.infos = [info]
        score = progress.total if progress.recorder is None else progress.recorder.result(None).score
        episode = None
        outcome = ""
        if terminated or truncated or (is_full and self._rewards):
            episode = self._episode(terminated=terminated, truncated=truncated or not terminated)
            score = float(score_of(episode))
            outcome = self._outcome(terminated=terminated, truncated=truncated)
        seat = "" if self._seats is None or self._seats.seat is None else str(self._seats.seat)
        return Position(
            observation=observation,
            reward=reward,
            info=info,
            mask=mask,
            steps=progress.length,
            score=score,
            scene=scene,
            seat=seat,
            outcome=outcome,
            episode=episode,
        )

    def _find_masks(self, info: dict[str, Any]) -> MaskReader | None:
        if Choices.of(self._action_space.space) is None:
            return None
        for name in _MASK_NAMES:
            spec = mask_spec(name, self._observation_space, self._action_space)
            assert spec is not None
            reader = MaskReader(spec, 0, 1)
            if spec.is_observed or info.get(name) is not None or reader.ask(self._env, info=info) is not None:
                return reader
        return None

    def _read_mask(self, observation: Any, info: dict[str, Any], *, has_ended: bool) -> np.ndarray | None:
        reader = self._mask_reader
        if reader is None:
            return None
        reader.masks[0, 0] = reader.read(self._env, observation, info, has_ended=has_ended)
        if not has_ended:
            reader.check(0, self._progress.locate)
        self._masks.append(reader.masks[0, 0] != 0)
        return self._masks[-1]

    def _make_room(self, info: dict[str, Any]) -> bool:
        """Returns whether the game must end for lack of memory, as one with no time limit would if left running."""
        in_info = sum(value.nbytes for value in info.values() if isinstance(value, np.ndarray))
        self._bytes += self._observation_space.nbytes + in_info + _BYTES_PER_STEP
        if self._bytes + self._camera.kept_bytes > self._max_bytes:
            self._camera.drop_frames()
        return self._bytes > self._max_bytes

    def _outcome(self, *, terminated: bool, truncated: bool) -> str:
        if terminated:
            return "Game over" if self._seats is None else self._seats.outcome()
        return "Time is up" if truncated else "Out of memory"

    def _episode(self, *, terminated: bool, truncated: bool) -> Episode:
        progress = self._progress
        rewards = np.array(self._rewards, np.float64)
        score = game_result(progress, rewards).score
        if score != rewards.sum() and np.isfinite(score):
            self._infos[-1] = self._infos[-1] | {RECORDED_RETURN: score}
        frames, fps = self._camera.finish()
        extras = {"mask": np.array(self._masks[:-1]), "next_mask": np.array(self._masks[1:])} if self._masks else {}
        assert progress.seed is not None
        return Episode(
            observations=self._observation_space.nest(concatenate_leaves(self._observations)),
            actions=self._action_space.nest(concatenate_leaves(self._actions)),
            rewards=rewards,
            terminated=terminated,
            truncated=truncated,
            seed=progress.seed,
            frames=frames,
            fps=fps,
            infos=self._infos,
            extras=extras,
        )
