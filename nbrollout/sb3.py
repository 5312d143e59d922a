"""A drop-in for Stable-Baselines3's `SubprocVecEnv`."""

import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import NoAsyncCallError
from gymnasium.vector import AutoresetMode

from nbrollout.envs import infos
from nbrollout.envs.tasks import AttrOperation, freeze
from nbrollout.runtime.supervisor import DEFAULT_TIMEOUT
from nbrollout.vector import arguments
from nbrollout.vector.base import VectorEnvBase
from nbrollout.vector.core import VectorCore
from nbrollout.vector.stepper import StepBatch

try:
    from stable_baselines3.common.vec_env import VecEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'nbrollout.sb3 needs Stable-Baselines3 ({error}). Install it with: pip install "nbrollout[sb3]"',
        name=error.name,
    ) from error

__all__ = ["ParallelVecEnv"]

_Indices = int | Iterable[int] | None
_Step = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]
# `make_vec_env` puts `Monitor` around every env. That needs no torch, but these two packages' `__init__` import it.
_DEFERRED = ("stable_baselines3", "stable_baselines3.common.vec_env")


class ParallelVecEnv(VectorEnvBase, VecEnv):
    """Takes `SubprocVecEnv`'s arguments and gives its values, with several envs to a worker.

        env = make_vec_env("CartPole-v1", n_envs=8, vec_env_cls=ParallelVecEnv)

    Every `start_method` is served by workers that are never forked from the caller. `timeout` is how long one call of
    an env may take. If a worker is lost, its envs come back done, with `TimeLimit.truncated` and `worker_lost` set.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gym.Env]],
        start_method: str | None = None,
        *,
        num_workers: int | None = None,
        backend: str = "auto",
        timeout: float | None = DEFAULT_TIMEOUT,
        memory_limit: float | str | None = None,
        gpu: bool = False,
    ) -> None:
        arguments.check_start_method("start_method", start_method)
        self.waiting = self.closed = False
        self._received_step: StepBatch | None = None
        self.num_envs = len(env_fns := arguments.env_list(env_fns))
        deferred = {name: frozenset(vars(sys.modules[name])) for name in _DEFERRED}
        settings = {"num_workers": num_workers, "backend": backend, "timeout": timeout, "memory_limit": memory_limit}
        with self._building(VectorCore(list(map(_with_own_globals, env_fns)), deferred, gpu=gpu, **settings)) as envs:
            spaces = envs[0].observation_space, envs[0].action_space
            arguments.check_same_shapes(envs, spaces[0])
            self._core.call("start", self._stepper.attach, *spaces, AutoresetMode.SAME_STEP, True, True)
            VecEnv.__init__(self, self.num_envs, *spaces)

    def reset(self) -> Any:
        self._abandon_step()
        keywords = [
            {"seed": arguments.one_seed(seed), **({"options": options} if options else {})}
            for seed, options in zip(self._seeds, self._options, strict=True)
        ]
        observations, packed = self._core.call("reset", self._stepper.reset, dict(enumerate(keywords)))
        self.reset_infos = infos.unpack(packed, self.num_envs)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step(self, actions: np.ndarray) -> _Step:
        self._abandon_step()
        return self._sb3_step(self._core.call("step", self._stepper.step, actions, iter))

    def step_async(self, actions: np.ndarray) -> None:
        self._abandon_step()
        self._core.call("step", self._stepper.begin_step, actions, iter)
        self.waiting = True

    def step_wait(self) -> _Step:
        self._receive_step()
        outcome, self._received_step = self._received_step, None
        if outcome is None:
            raise NoAsyncCallError("Calling `step_wait` without any prior call to `step_async`.", "step")
        return self._sb3_step(outcome)

    def close(self) -> None:
        self.closed, is_pending, self.waiting = True, self.waiting, False
        self._core.close(None, is_pending=is_pending)

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode == "rgb_array":
            return self.env_method("render")
        text = f"There are no images: the envs' render_mode is {self.render_mode!r}. Make them with 'rgb_array'."
        warnings.warn(text, stacklevel=2)
        return [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        return all(self._access_some(AttrOperation.HAS, attr_name, None))

    def get_attr(self, attr_name: str, indices: _Indices = None) -> list[Any]:
        return self._access_some(AttrOperation.GET, attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: _Indices = None) -> None:
        """Sets it on the outermost wrapper, as Stable-Baselines3 does. It outlasts the loss of a worker."""
        self._access_some(AttrOperation.SET_OUTERMOST, attr_name, indices, (value,))

    def env_method(
        self, method_name: str, *method_args: Any, indices: _Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._access_some(AttrOperation.CALL, method_name, indices, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: _Indices = None) -> list[bool]:
        return self._access_some(AttrOperation.IS_WRAPPED, wrapper_class.__name__, indices, (wrapper_class,))

    def _access_some(
        self, operation: AttrOperation, name: str, indices: _Indices, args: Any = (), kwargs: Any = None
    ) -> list[Any]:
        self._receive_step()
        frozen = freeze((args, kwargs or {}), "the arguments")
        return self._access(operation, name, [(index, frozen) for index in arguments.indices(indices, self.num_envs)])

    def _receive_step(self) -> None:
        """Takes in a pending step's results, so that the workers are free for another call before `step_wait`."""
        self._refuse_if_closed()
        if self.waiting:
            self.waiting = False
            self._received_step = self._core.call("step", self._stepper.finish_step, None)

    def _abandon_step(self) -> None:
        self._refuse_if_closed()
        self.waiting, self._received_step = False, None

    def _sb3_step(self, outcome: StepBatch) -> _Step:
        rows = infos.unpack(outcome.infos, self.num_envs)
        for index, (observation, info) in outcome.finals.items():
            self.reset_infos[index], rows[index] = rows[index], {**info, "terminal_observation": observation}
        for info, is_cut_short in zip(rows, (outcome.truncated > outcome.terminated).tolist()):
            info["TimeLimit.truncated"] = is_cut_short
        return outcome.observations, outcome.rewards, outcome.terminated | outcome.truncated, rows


def _with_own_globals(env_fn: Any) -> Any:
    """`make_vec_env`'s closure with a namespace of its own, so that a worker imports only the names that it uses."""
    if type(env_fn) is not FunctionType or env_fn.__module__ != "stable_baselines3.common.env_util":
        return env_fn
    copy = FunctionType(env_fn.__code__, dict(env_fn.__globals__), None, env_fn.__defaults__, env_fn.__closure__)
    copy.__kwdefaults__ = env_fn.__kwdefaults__
    return copy
