"""`ParallelVecEnv`: a drop-in for Stable-Baselines3's `SubprocVecEnv`."""

import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import NoAsyncCallError
from gymnasium.vector import AutoresetMode

from nbrollout.envs import infos
from nbrollout.envs.tasks import AttrOperation, freeze
from nbrollout.errors import how_to_install
from nbrollout.runtime.supervisor import DEFAULT_TIMEOUT
from nbrollout.vector import arguments
from nbrollout.vector.base import VectorEnvBase
from nbrollout.vector.core import VectorCore
from nbrollout.vector.stepper import StepBatch

try:
    from stable_baselines3.common.vec_env import VecEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"nbrollout.sb3 needs Stable-Baselines3 ({error}). {how_to_install('sb3')}",
        name=error.name,
    ) from error

__all__ = ["ParallelVecEnv"]

_Indices = int | Iterable[int] | None
_Step = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]
# `make_vec_env` puts `Monitor` around every env. That needs no torch, but these two packages' `__init__` import it.
_DEFERRED = ("stable_baselines3", "stable_baselines3.common.vec_env")


class ParallelVecEnv(VectorEnvBase, VecEnv):
    """A Stable-Baselines3 `VecEnv` with `SubprocVecEnv`'s arguments and values, and several envs per worker.

    If a worker is lost, it is replaced, and its envs come back done, with `TimeLimit.truncated` and `worker_lost` set.

    >>> from stable_baselines3.common.env_util import make_vec_env
    >>> from nbrollout.sb3 import ParallelVecEnv
    >>> with make_vec_env("CartPole-v1", n_envs=4, vec_env_cls=ParallelVecEnv) as env:
    ...     env.reset().shape
    (4, 4)

    Args:
        env_fns: One function for each env, which makes that env.
        start_method: "fork", "forkserver", "spawn" or None. It has no effect: your process is never forked.
        num_workers: How many workers share the envs. The default is the number of CPUs that you were granted, up
            to 8. For envs that mostly wait and don't compute, pass the number of envs.
        backend: Where workers run, as for `RolloutPool`.
        timeout: Seconds that one call of an env may take before it counts as hung. None means no limit.
        memory_limit: Bytes per worker, or text such as "500MB". A worker that grows past it is replaced.
        gpu: Whether workers may see the GPU, which is otherwise hidden from them.

    Raises:
        TypeError, ValueError: An argument is wrong.
        RuntimeError: The envs' spaces don't match.
        TransferError: One of `env_fns` can't be sent to a worker.
        WorkerError: Your code raised as an env was made.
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
        self.waiting = False
        self.closed = False
        self._received_step: StepBatch | None = None
        env_fns = arguments.env_list(env_fns)
        self.num_envs = len(env_fns)
        deferred = {name: frozenset(vars(sys.modules[name])) for name in _DEFERRED}
        core = VectorCore(
            list(map(_with_own_globals, env_fns)),
            deferred,
            backend=backend,
            num_workers=num_workers,
            timeout=timeout,
            memory_limit=memory_limit,
            gpu=gpu,
        )
        with self._building(core) as envs:
            spaces = envs[0].observation_space, envs[0].action_space
            arguments.check_same_shapes(envs, spaces[0])
            core.call("start", partial(core.stepper.attach, *spaces, AutoresetMode.SAME_STEP, shared=True, copies=True))
            VecEnv.__init__(self, self.num_envs, *spaces)

    def reset(self) -> Any:
        """Resets every env, with the seeds and options that `seed` and `set_options` gave.

        Returns:
            The batch of observations. The infos are in `reset_infos`.

        Raises:
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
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
        """Takes a step in every env.

        Args:
            actions: An action for each env.

        Returns:
            The observations, rewards, dones and a list of infos. An env that is done has been reset, and its last
            observation is in its info, as `terminal_observation`.

        Raises:
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        self._abandon_step()
        return self._sb3_step(self._core.call("step", self._stepper.step, actions, iter))

    def step_async(self, actions: np.ndarray) -> None:
        """Starts a step and returns at once. `step_wait` gives its results.

        Args:
            actions: An action for each env.
        """
        self._abandon_step()
        self._core.call("step", self._stepper.begin_step, actions, iter)
        self.waiting = True

    def step_wait(self) -> _Step:
        """Waits for the step that `step_async` started.

        Returns:
            The observations, rewards, dones and a list of infos. An env that is done has been reset, and its last
            observation is in its info, as `terminal_observation`.

        Raises:
            NoAsyncCallError: `step_async` was not called first.
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        self._receive_step()
        outcome = self._received_step
        self._received_step = None
        if outcome is None:
            raise NoAsyncCallError("Calling `step_wait` without any prior call to `step_async`.", "step")
        return self._sb3_step(outcome)

    def close(self) -> None:
        """Closes the envs and ends the workers."""
        self.closed = True
        is_pending = self.waiting
        self.waiting = False
        self._core.close(None, is_pending=is_pending)

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Renders each env.

        Returns:
            An RGB image for each env. If their `render_mode` is not "rgb_array", it warns and gives None for each.
        """
        if self.render_mode == "rgb_array":
            return self.env_method("render")
        text = f"There are no images: the envs' render_mode is {self.render_mode!r}. Make them with 'rgb_array'."
        warnings.warn(text, stacklevel=2)
        return [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        """Looks for an attribute, without sending its value.

        Args:
            attr_name: The attribute, which is looked for through the env's wrappers.

        Returns:
            Whether every env has it.
        """
        return all(self._access_some(AttrOperation.HAS, attr_name, None))

    def get_attr(self, attr_name: str, indices: _Indices = None) -> list[Any]:
        """Reads an attribute of some envs.

        Args:
            attr_name: The attribute, which is looked for through the env's wrappers.
            indices: The index or indices of the envs. None means all.

        Returns:
            A list with a copy of each env's value.

        Raises:
            IndexError: There is no env with such an index.
            AttributeError: An env has no such attribute.
        """
        return self._access_some(AttrOperation.GET, attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: _Indices = None) -> None:
        """Sets an attribute of some envs. If a worker is lost, its new envs get the value too.

        Args:
            attr_name: The attribute. As in Stable-Baselines3, it is set on the outermost wrapper.
            value: The value, of which each env gets a copy.
            indices: The index or indices of the envs. None means all.

        Raises:
            IndexError: There is no env with such an index.
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        self._access_some(AttrOperation.SET_OUTERMOST, attr_name, indices, (value,))

    def env_method(
        self, method_name: str, *method_args: Any, indices: _Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Calls a method of some envs. If a worker is lost, its new envs get the attributes that this changed.

        Args:
            method_name: The method, which is looked for through the env's wrappers.
            *method_args, **method_kwargs: Its arguments. Each env gets a copy of its own.
            indices: The index or indices of the envs. None means all.

        Returns:
            A list with each env's result.

        Raises:
            IndexError: There is no env with such an index.
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        return self._access_some(AttrOperation.CALL, method_name, indices, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: _Indices = None) -> list[bool]:
        """Looks for a wrapper around some envs.

        Args:
            wrapper_class: The class of the wrapper.
            indices: The index or indices of the envs. None means all.

        Returns:
            A list that says for each env whether it has such a wrapper.
        """
        return self._access_some(AttrOperation.IS_WRAPPED, wrapper_class.__name__, indices, (wrapper_class,))

    def _access_some(
        self,
        operation: AttrOperation,
        name: str,
        indices: _Indices,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> list[Any]:
        self._receive_step()
        frozen = freeze((args, kwargs or {}), "the arguments")
        return self._access(operation, name, [(index, frozen) for index in arguments.indices(indices, self.num_envs)])

    def _receive_step(self) -> None:
        """Receives a pending step's results early, so that the workers are free for another call before `step_wait`."""
        self._refuse_if_closed()
        if self.waiting:
            self.waiting = False
            self._received_step = self._core.call("step", self._stepper.finish_step, None)

    def _abandon_step(self) -> None:
        self._refuse_if_closed()
        self.waiting = False
        self._received_step = None

    def _sb3_step(self, outcome: StepBatch) -> _Step:
        rows = infos.unpack(outcome.infos, self.num_envs)
        for index, (observation, info) in outcome.finals.items():
            self.reset_infos[index] = rows[index]
            rows[index] = {**info, "terminal_observation": observation}
        only_truncated = outcome.truncated > outcome.terminated  # This is `truncated & ~terminated` in one operation.
        for info, is_cut_short in zip(rows, only_truncated.tolist()):
            info["TimeLimit.truncated"] = is_cut_short
        return outcome.observations, outcome.rewards, outcome.terminated | outcome.truncated, rows


def _with_own_globals(env_fn: object) -> object:
    """Copies `make_vec_env`'s closure out of its module, so that a worker imports only the names that it uses."""
    if type(env_fn) is not FunctionType or env_fn.__module__ != "stable_baselines3.common.env_util":
        return env_fn
    copy = FunctionType(env_fn.__code__, dict(env_fn.__globals__), None, env_fn.__defaults__, env_fn.__closure__)
    copy.__kwdefaults__ = env_fn.__kwdefaults__
    return copy
