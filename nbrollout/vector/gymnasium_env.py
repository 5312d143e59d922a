"""A drop-in for Gymnasium's `AsyncVectorEnv`."""

import copy as copying
import multiprocessing
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.vector.utils import batch_space, iterate

from nbrollout import validation
from nbrollout.envs import factories, infos, vector_infos
from nbrollout.envs.tasks import AttrOperation, freeze, one_per_env
from nbrollout.runtime.supervisor import DEFAULT_TIMEOUT
from nbrollout.vector import arguments
from nbrollout.vector.base import VectorEnvBase
from nbrollout.vector.client import ReplyTimeout
from nbrollout.vector.core import VectorCore
from nbrollout.vector.tasks import make_env

__all__ = ["ParallelVectorEnv", "make_vec"]

_Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class ParallelVectorEnv(VectorEnvBase, VectorEnv):
    """Takes `AsyncVectorEnv`'s arguments and gives `SyncVectorEnv`'s values, with several envs to a worker.

        envs = nbr.ParallelVectorEnv([lambda: gym.make("CartPole-v1")] * 8)
        observations, infos = envs.reset(seed=0)

    Every `context` is served by workers that are never forked from the caller. `timeout` is how long one call of an
    env may take. If a worker is lost, its envs come back `truncated`, with `infos["worker_lost"]` set.
    """

    _state = AsyncState.DEFAULT

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gym.Env]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[gym.Space, gym.Space] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: int | None = None,
        backend: str = "auto",
        timeout: float | None = DEFAULT_TIMEOUT,
        memory_limit: float | str | None = None,
        gpu: bool = False,
    ) -> None:
        if worker is not None:
            raise ValueError(
                "A custom worker= is refused: it speaks AsyncVectorEnv's protocol of one env and one pipe to a "
                "process, and these workers each hold several envs. Put its logic in a gym.Wrapper, or choose an "
                "autoreset_mode."
            )
        arguments.check_start_method("context", context)
        arguments.check_observation_mode(observation_mode)
        self.env_fns = arguments.env_list(env_fns)
        self.shared_memory, self.copy, self.context, self.daemon = shared_memory, copy, context, daemon
        self.worker, self.observation_mode = worker, observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.max_concurrency = arguments.concurrency(max_concurrency)
        self.num_envs = len(self.env_fns)
        settings = {"num_workers": num_workers, "backend": backend, "timeout": timeout, "memory_limit": memory_limit}
        core = VectorCore(self.env_fns, {}, most_workers=self.max_concurrency, gpu=gpu, **settings)
        with self._building(core) as envs:
            self.metadata = {**envs[0].metadata, "autoreset_mode": self.autoreset_mode}
            self.render_mode = envs[0].render_mode
            self.observation_space, self.single_observation_space = arguments.observation_spaces(envs, observation_mode)
            self.single_action_space = arguments.action_space(envs)
            self.action_space = batch_space(self.single_action_space, self.num_envs)
            spaces = self.single_observation_space, self.single_action_space
            core.call("start", core.stepper.attach, *spaces, self.autoreset_mode, shared_memory, copy)

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def observations(self) -> Any:
        """The batch that `reset` or `step` gave last."""
        self._refuse_if_closed()
        return self._stepper.observations()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`seed` is one number, counted up from, or one per env. `options["reset_mask"]` picks the envs to reset."""
        self._refuse_if_pending("reset_async")
        observations, packed = self._core.call("reset", self._stepper.reset, self._reset_keywords(seed, options))
        return observations, vector_infos.batch(packed, self.num_envs)

    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        self._refuse_if_pending("reset_async")
        self._core.call("reset", self._stepper.begin_reset, self._reset_keywords(seed, options))
        self._state = AsyncState.WAITING_RESET

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        observations, packed = self._wait(AsyncState.WAITING_RESET, self._stepper.finish_reset, timeout)
        return observations, vector_infos.batch(packed, self.num_envs)

    def step(self, actions: Any) -> _Step:
        self._refuse_if_pending("step_async")
        return self._batched(*self._core.call("step", self._stepper.step, actions, self._split))

    def step_async(self, actions: Any) -> None:
        self._refuse_if_pending("step_async")
        self._core.call("step", self._stepper.begin_step, actions, self._split)
        self._state = AsyncState.WAITING_STEP

    def step_wait(self, timeout: float | None = None) -> _Step:
        return self._batched(*self._wait(AsyncState.WAITING_STEP, self._stepper.finish_step, timeout))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute, or what it returns if it is callable."""
        self._refuse_if_pending("call_async")
        return tuple(self._access(AttrOperation.CALL_OR_GET, name, self._call_arguments(name, args, kwargs)))

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._refuse_if_pending("call_async")
        each = self._call_arguments(name, args, kwargs)
        self._core.call(name, self._core.begin_access, AttrOperation.CALL_OR_GET, name, each)
        self._state = AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(self._wait(AsyncState.WAITING_CALL, self._core.finish_access, timeout))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple holds one value per env; anything else is given to all. It outlasts the loss of a worker."""
        self._refuse_if_pending("set_attr")
        if isinstance(values, list | tuple):
            each = [freeze(((v,), {}), f"values[{n}]") for n, v in enumerate(one_per_env(values, self.num_envs))]
        else:
            each = [freeze(((values,), {}), "values")] * self.num_envs
        self._access(AttrOperation.SET_THROUGH, name, list(enumerate(each)))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Waits up to `timeout` for a pending call and then for the envs to close; with `terminate`, for neither."""
        if "_core" not in vars(self):
            return
        state, self._state = self._state, AsyncState.DEFAULT
        if state is not AsyncState.DEFAULT:
            gym.logger.warn(f"Calling `close` while waiting for a pending call to `{state.value}` to complete.")
        self._core.close(0.0 if terminate else timeout, is_pending=state is not AsyncState.DEFAULT)

    def _refuse_if_pending(self, name: str) -> None:
        self._refuse_if_closed()
        if self._state is not AsyncState.DEFAULT:
            pending = self._state.value
            text = f"Calling `{name}` while waiting for a pending call to `{pending}` to complete."
            raise AlreadyPendingCallError(f"{text} Call `{pending}_wait` first.", pending)

    def _wait(self, expected: AsyncState, finish: Callable[[float | None], Any], timeout: float | None) -> Any:
        self._refuse_if_closed()
        name = expected.value
        if self._state is not expected:
            raise NoAsyncCallError(f"Calling `{name}_wait` without any prior call to `{name}_async`.", name)
        seconds = None if timeout is None or timeout == np.inf else max(0.0, validation.number("timeout", timeout))
        self._state = AsyncState.DEFAULT
        try:
            return self._core.call(name, finish, seconds)
        except ReplyTimeout:
            raise multiprocessing.TimeoutError(
                f"The call to `{name}_wait` has timed out after {timeout} second(s). Its results will be dropped."
            ) from None

    def _split(self, actions: Any) -> Iterable[Any]:
        return iterate(self.action_space, actions)

    def _batched(
        self, observations: Any, rewards: Any, terminated: Any, truncated: Any, packed: infos.PackedInfos, finals: Any
    ) -> _Step:
        if finals:
            packed = infos.unpack(packed, self.num_envs)
            for index, (observation, info) in finals.items():
                packed[index] = {"final_obs": observation, "final_info": info, **packed[index]}
        return observations, rewards, terminated, truncated, vector_infos.batch(packed, self.num_envs)

    def _reset_keywords(self, seed: Any, options: Mapping[str, Any] | None) -> dict[int, dict[str, Any]]:
        seeds, chosen = arguments.seeds(seed, self.num_envs), list(range(self.num_envs))
        if options is not None and "reset_mask" in options:
            options = dict(options)
            chosen = arguments.masked(options.pop("reset_mask"), self.num_envs)
        return {index: {"seed": seeds[index], "options": options} for index in chosen}

    def _call_arguments(self, name: str, args: Any, kwargs: Any) -> list[tuple[int, Any]]:
        if name in ("reset", "step", "close"):
            raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        frozen = freeze((args, kwargs), "the arguments")
        return [(index, frozen) for index in range(self.num_envs)]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: Any = None,
    vector_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Callable[[gym.Env], gym.Env]] | None = None,
    *,
    num_workers: int | None = None,
    **kwargs: Any,
) -> ParallelVectorEnv:
    """`gym.make_vec`, giving a `ParallelVectorEnv`. `vector_kwargs` are that class's, and `kwargs` are the env's.

    envs = nbr.make_vec("CartPole-v1", 8)
    """
    if not isinstance(id, str | EnvSpec):
        raise TypeError(f"id must be an env's id or spec, not {id!r:.80}. Pass functions to ParallelVectorEnv.")
    mode = getattr(vectorization_mode, "value", vectorization_mode)
    if mode not in (None, "async", "sync"):
        raise ValueError(
            f'vectorization_mode={mode!r} is not served: leave it out, or pass "async". An env\'s own '
            "vector_entry_point runs through gym.make_vec, or in a RolloutPool as nbr.Batched."
        )
    spec = copying.copy(factories.find_spec(id) if isinstance(id, str) else id)
    # A vector env's own spec records how it was made.
    spec.kwargs = {**spec.kwargs, **kwargs}
    spec.kwargs.pop("vectorization_mode", None)
    count = validation.count("num_envs", spec.kwargs.pop("num_envs", num_envs), most=arguments.MAX_ENVS)
    settings = dict(spec.kwargs.pop("vector_kwargs", vector_kwargs) or {})
    wrappers = list(spec.kwargs.pop("wrappers", wrappers) or ())
    if spec.entry_point is None:
        raise ValueError(f"{spec.id} has no entry_point, so there is no single env of it to make.")
    bare = copying.copy(spec)
    bare.kwargs = {}
    env_factory = partial(make_env, bare, dict(spec.kwargs), wrappers)
    env_factory.__name__ = spec.id  # type: ignore[attr-defined]
    envs = ParallelVectorEnv([env_factory] * count, **{"num_workers": num_workers, **settings})
    recorded = {"num_envs": count != 1 and count, "vector_kwargs": settings, "wrappers": wrappers}
    spec.kwargs |= {"vectorization_mode": "async", **{key: value for key, value in recorded.items() if value}}
    envs.spec = spec
    return envs
