"""Follows the score of whole games beneath wrappers that clip or scale rewards, or that end episodes early.

An env's own record, `info["episode"]`, is not enough. It is lost if the game ends inside a wrapper's `reset`, it is
never written if a game is cut short, and until the first one arrives nothing tells a lost life from a game's end.
"""

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from nbrollout.core.task import CallerError
from nbrollout.envs import api_checks, running_statistics
from nbrollout.envs.batched import BatchedSimulator, SingleEnvAdapter, is_envpool
from nbrollout.envs.instances import is_env

RECORD = "episode"
"""The key of an info under which a wrapper such as `RecordEpisodeStatistics` records a game's score and length."""
SUCCESS = "is_success"
"""The key of an info that tells whether the agent reached its goal."""


class GameResult(NamedTuple):
    """How one game went."""

    score: float
    success: float
    length: float


def result_from(info: Mapping[str, Any] | None, score: float, length: float) -> GameResult:
    """The result that a game's last info states. If it has no record, `score` and `length` are used."""
    if not info:
        return GameResult(score, math.nan, length)
    if has_record(info):
        score = _number(info[RECORD]["r"])
        recorded_length = _number(info[RECORD].get("l"))
        if not math.isnan(recorded_length):
            length = recorded_length
    success = _number(info.get(SUCCESS))
    if not math.isnan(success):
        success = 1.0 if success else 0.0
    return GameResult(score, success, length)


def has_record(info: Mapping[str, Any] | None) -> bool:
    record = info.get(RECORD) if info else None
    return isinstance(record, Mapping) and not math.isnan(_number(record.get("r")))


def _number(value: object) -> float:
    """The value as a float, or NaN if it isn't one number, since an env may use these keys for something else."""
    if isinstance(value, numbers.Real | np.bool_):
        return float(value)
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    return math.nan


class GameRecorder:
    """Watches the steps of an env, `outer`, and those of the layer inside it whose rewards are the score, `inner`.

    It shadows their methods instead of adding a wrapper, so that the env's wrappers and its spec stay the same.
    """

    def __init__(self, outer: Any, inner: Any) -> None:
        self.ended: list[tuple[int, GameResult]] = []
        """The games that have ended since `take`, each with the number of the outer step that it ended in or after."""
        self._step_number = -1
        self._score = 0.0
        self._length = 0
        self._is_under_way = False
        self._last_info: Mapping[str, Any] | None = None
        """The info of the outer step that has just ended an episode. It is None once the game has gone on."""
        self._inner_step = inner.step
        self._inner_reset = inner.reset
        inner.step = self._step_inner
        inner.reset = self._reset_inner
        self._outer_step = outer.step
        outer.step = self._step_outer

    def take(self) -> list[tuple[int, GameResult]]:
        """Returns `ended`, and starts it and the count of steps anew."""
        ended = self.ended
        self.ended = []
        self._step_number = -1
        return ended

    def result(self, info: Mapping[str, Any] | None) -> GameResult:
        """The result of the first game since `take`. If that hasn't ended, it is the score so far."""
        if self.ended:
            return self.ended[0][1]
        return GameResult(self._score, result_from(info, 0, 0).success, self._length)

    def _step_outer(self, action: Any) -> Any:
        self._step_number += 1
        ended_before = len(self.ended)
        result = self._outer_step(action)
        _, _, terminated, truncated, info = result
        if len(self.ended) > ended_before:
            # `is_success` may have been added by a wrapper outside the scoring layer.
            success = result_from(info, 0, 0).success
            if not math.isnan(success):
                _, game = self.ended[-1]
                self.ended[-1] = (self._step_number, game._replace(success=success))
        elif terminated or truncated:
            self._last_info = {SUCCESS: (info or {}).get(SUCCESS)}
        return result

    def _step_inner(self, action: Any) -> Any:
        result = self._inner_step(action)
        self._last_info = None
        # Some wrappers miss a game's end in their `reset` and step once more, which would record the game twice.
        if self._is_under_way:
            self._count(*result[1:])
        return result

    def _count(self, reward: object, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> None:
        self._score += api_checks.as_reward(reward)
        self._length += 1
        if terminated or truncated:
            self._end(info)

    def _reset_inner(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_under_way and self._last_info is not None:  # A wrapper, such as a time limit, has cut the game.
            self._end(self._last_info)
        self._begin()
        return self._inner_reset(*args, **kwargs)

    def _begin(self) -> None:
        self._score = 0.0
        self._length = 0
        self._is_under_way = True
        self._last_info = None

    def _end(self, info: Mapping[str, Any]) -> None:
        self.ended.append((self._step_number, result_from(info, self._score, self._length)))
        self._is_under_way = False


class RewardTap:
    """Keeps the `latest` rewards of one layer of a vector env, before the wrappers around it change them."""

    def __init__(self, layer: Any) -> None:
        self.latest = np.zeros(0)
        self.lost_lives: np.ndarray | None = None
        """If the layer ends an episode at each lost life, this marks the envs whose latest step only lost a life."""
        self._layer_step = layer.step
        layer.step = self._step

    def _step(self, actions: Any) -> Any:
        result = self._layer_step(actions)
        self.latest = np.array(result[1], np.float64)
        return result


class _EnvPoolAtariTap(RewardTap):
    """With `reward_clip` or `episodic_life`, EnvPool's Atari games give the true reward and ending in their info."""

    def _step(self, actions: Any) -> Any:
        result = self._layer_step(actions)
        _, _, terminated, _, info = result
        self.latest = np.array(info["reward"], np.float64)
        self.lost_lives = terminated & (info["terminated"] == 0)
        return result


class _SimulatorRecorder(GameRecorder):
    """Records the games of a simulator of one env, whose score is known to a vector wrapper or to another process."""

    def __init__(self, env: SingleEnvAdapter, tap: RewardTap | None, has_hidden_recorder: bool) -> None:
        super().__init__(env, env)
        self._tap = tap
        self._has_hidden_recorder = has_hidden_recorder

    def _count(self, reward: object, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> None:
        is_lost_life = self._has_lost_life() or (self._has_hidden_recorder and not has_record(info))
        if self._tap:
            reward = self._tap.latest[0]
        super()._count(reward, terminated and not is_lost_life, truncated, info)

    def _reset_inner(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("seed") is not None:  # The reset after a lost life has no seed, and the game goes on.
            self._begin()
        elif self._has_lost_life():  # EnvPool's `reset` would begin a new game. Its next step begins the next life.
            observation, _, _, _, info = self._inner_step(0)
            return observation, info
        return self._inner_reset(*args, **kwargs)

    def _has_lost_life(self) -> bool:
        return self._tap is not None and self._tap.lost_lives is not None and bool(self._tap.lost_lives[0])


class ScoreSources(NamedTuple):
    """Where to read the scores of an env, or of a simulator's envs, if rewards and last infos don't give them."""

    recorders: Mapping[int, GameRecorder] = {}
    """The recorders, by the env's position in its simulator. That is 0 for an ordinary env."""
    tap: RewardTap | None = None
    has_hidden_recorder: bool = False
    """Whether envs in other processes record their scores, so that an end without a record is only a lost life."""


def attach(env: Any) -> ScoreSources:
    """Starts to follow the scores of an env that has just been made."""
    simulator = env.simulator if isinstance(env, SingleEnvAdapter) else env
    if not isinstance(simulator, BatchedSimulator):
        inner = _scoring_layer(env)
        return ScoreSources() if inner is None or inner is env else ScoreSources({0: GameRecorder(env, inner)})
    innermost: Any = getattr(simulator.env, "unwrapped", None)
    recorders = {}
    if isinstance(innermost, gym.vector.SyncVectorEnv):
        for position, each in enumerate(innermost.envs):
            layer = _scoring_layer(each)
            if layer is not None:
                recorders[position] = GameRecorder(each, layer)
    if recorders:
        return ScoreSources(recorders)
    layer = _scoring_layer(simulator.env)
    tap = None if layer is None else RewardTap(layer)
    if is_envpool(innermost) and (innermost.config.get("episodic_life") or innermost.config.get("reward_clip")):
        tap = _EnvPoolAtariTap(innermost)
    is_hidden = isinstance(innermost, gym.vector.AsyncVectorEnv) and _has_hidden_recorder(innermost)
    if env is not simulator and (tap or is_hidden):
        return ScoreSources({0: _SimulatorRecorder(env, tap, is_hidden)})
    return ScoreSources({}, tap, is_hidden)


def _has_hidden_recorder(env: gym.vector.AsyncVectorEnv) -> bool:
    if all(env.call("has_wrapper_attr", "episode_returns")):
        return True
    if running_statistics.scales_rewards(env):
        raise CallerError(
            ValueError(
                "NormalizeReward inside an AsyncVectorEnv hides the envs' scores, so no return could be reported. "
                "Put RecordEpisodeStatistics beneath it, or use a SyncVectorEnv: workers are processes already."
            )
        )
    return False


def _scoring_layer(env: Any) -> Any:
    """The innermost layer that records a score, or whose rewards a wrapper normalises. None if there is neither."""
    layers = [env]
    while True:
        inner = getattr(layers[-1], "__dict__", {}).get("env")
        if not is_env(inner) or any(inner is each for each in layers):
            break
        layers.append(inner)
    for depth in reversed(range(len(layers))):
        if depth + 1 < len(layers) and running_statistics.scales_rewards(layers[depth]):
            return layers[depth + 1] if hasattr(layers[depth + 1], "__dict__") else None
        cls: type = type(layers[depth])
        if _records_scores(cls) and hasattr(layers[depth], "__dict__"):
            return layers[depth]
    return None


@functools.lru_cache(256)
def _records_scores(cls: type) -> bool:
    """Whether it is one of Gymnasium's recorders, or its `step` names both keys of `info["episode"]["r"]`."""
    if issubclass(cls, gym.wrappers.RecordEpisodeStatistics | gym.wrappers.vector.RecordEpisodeStatistics):
        return True
    names: set[object] = set()
    for base in cls.__mro__:
        code = getattr(vars(base).get("step"), "__code__", None)
        for constant in getattr(code, "co_consts", ()):
            # Python keeps the keys of a dict that is written out in the code as one tuple.
            names.update(constant if isinstance(constant, tuple) else [constant])
    return RECORD in names and "r" in names
