"""`ParallelVectorEnv`: a drop-in for Gymnasium's `AsyncVectorEnv`."""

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

from nbrollout.core import validation
from nbrollout.envs import factories, infos, vector_infos
from nbrollout.envs.tasks import AttrOperation, Encoded, freeze, one_per_env
from nbrollout.runtime.supervisor import DEFAULT_TIMEOUT
from nbrollout.vector import arguments
from nbrollout.vector.base import VectorEnvBase
from nbrollout.vector.client import ReplyTimeout
from nbrollout.vector.core import VectorCore
from nbrollout.vector.tasks import make_env
from nbrollout.vector.worker import Finals

__all__ = ["ParallelVectorEnv", "make_vec"]

_Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class ParallelVectorEnv(VectorEnvBase, VectorEnv):
    """A vector env with `AsyncVectorEnv`'s arguments and `SyncVectorEnv`'s values, and several envs per worker.

    If a worker is lost, it is replaced, and its envs come back `truncated` with `infos["worker_lost"]` set.

    >>> import gymnasium as gym
    >>> with nbr.ParallelVectorEnv([lambda: gym.make("CartPole-v1")] * 4) as envs:
    ...     observations, infos = envs.reset(seed=0)
    ...     observations, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())
    >>> observations.shape
    (4, 4)

    Args:
        env_fns: One function for each env, which makes that env.
        shared_memory: Whether steps go through shared memory where possible. It is safe with any space, and faster.
        copy: Whether `reset` and `step` return copies of the observations. If not, the next call overwrites them.
        context: "fork", "forkserver", "spawn" or None. It has no effect: workers are never forked from your process.
        daemon: It has no effect: an env may start processes, and those end with your process.
        worker: It must be None. Put the logic of a custom worker in a wrapper.
        observation_mode: "same" if all observation spaces are equal, "different" if they only share a shape and
            dtype, or a pair of the batch's space and one env's.
        autoreset_mode: When an env whose episode has ended is reset, as a `gymnasium.vector.AutoresetMode`.
        max_concurrency: An upper limit on the number of workers.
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
        self.shared_memory = shared_memory
        self.copy = copy
        self.context = context
        self.daemon = daemon
        self.worker = worker
        self.observation_mode = observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.max_concurrency = arguments.concurrency(max_concurrency)
        self.num_envs = len(self.env_fns)
        core = VectorCore(
            self.env_fns,
            {},
            backend=backend,
            num_workers=num_workers,
            most_workers=self.max_concurrency,
            timeout=timeout,
            memory_limit=memory_limit,
            gpu=gpu,
        )
        with self._building(core) as envs:
            self.metadata = {**envs[0].metadata, "autoreset_mode": self.autoreset_mode}
            self.render_mode = envs[0].render_mode
            self.observation_space, self.single_observation_space = arguments.observation_spaces(envs, observation_mode)
            self.single_action_space = arguments.action_space(envs)
            self.action_space = batch_space(self.single_action_space, self.num_envs)
            spaces = self.single_observation_space, self.single_action_space
            attach = partial(core.stepper.attach, *spaces, self.autoreset_mode, shared=shared_memory, copies=copy)
            core.call("start", attach)

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's generator."""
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
        """Resets the envs.

        Args:
            seed: One number, from which the envs' seeds count up, or a list with a seed or None for each env.
            options: Passed to each env's `reset`. Its "reset_mask", a bool array, picks the envs to reset.

        Returns:
            The batch of observations, and the batched infos.

        Raises:
            TypeError, ValueError: The seeds or the mask are wrong.
            AlreadyPendingCallError: An earlier `_async` call has not been waited for.
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        self._refuse_if_pending("reset_async")
        observations, packed = self._core.call("reset", self._stepper.reset, self._reset_keywords(seed, options))
        return observations, vector_infos.batch(packed, self.num_envs)

    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        """Starts a reset and returns at once. `reset_wait` gives its results.

        Args:
            seed: One number, from which the envs' seeds count up, or a list with a seed or None for each env.
            options: Passed to each env's `reset`. Its "reset_mask", a bool array, picks the envs to reset.

        Raises:
            AlreadyPendingCallError: An earlier `_async` call has not been waited for.
        """
        self._refuse_if_pending("reset_async")
        self._core.call("reset", self._stepper.begin_reset, self._reset_keywords(seed, options))
        self._state = AsyncState.WAITING_RESET

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Waits for the reset that `reset_async` started.

        Args:
            timeout: The most seconds to wait. None means no limit.

        Returns:
            The batch of observations, and the batched infos.

        Raises:
            NoAsyncCallError: `reset_async` was not called first.
            multiprocessing.TimeoutError: The time ran out. The late results will be dropped.
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        observations, packed = self._wait(AsyncState.WAITING_RESET, self._stepper.finish_reset, timeout)
        return observations, vector_infos.batch(packed, self.num_envs)

    def step(self, actions: Any) -> _Step:
        """Takes a step in every env, and resets those that `autoreset_mode` says are due.

        Args:
            actions: A batch with an action for each env, as in `action_space`.

        Returns:
            The batched observations, rewards, terminations, truncations and infos.

        Raises:
            ValueError: There is not one action for each env.
            AlreadyPendingCallError: An earlier `_async` call has not been waited for.
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        self._refuse_if_pending("step_async")
        return self._batched(*self._core.call("step", self._stepper.step, actions, self._split))

    def step_async(self, actions: Any) -> None:
        """Starts a step and returns at once. `step_wait` gives its results.

        Args:
            actions: A batch with an action for each env, as in `action_space`.

        Raises:
            AlreadyPendingCallError: An earlier `_async` call has not been waited for.
        """
        self._refuse_if_pending("step_async")
        self._core.call("step", self._stepper.begin_step, actions, self._split)
        self._state = AsyncState.WAITING_STEP

    def step_wait(self, timeout: float | None = None) -> _Step:
        """Waits for the step that `step_async` started.

        Args:
            timeout: The most seconds to wait. None means no limit.

        Returns:
            The batched observations, rewards, terminations, truncations and infos.

        Raises:
            NoAsyncCallError: `step_async` was not called first.
            multiprocessing.TimeoutError: The time ran out. The late results will be dropped.
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        return self._batched(*self._wait(AsyncState.WAITING_STEP, self._stepper.finish_step, timeout))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each env. If a worker is lost, its new envs get the attributes that this changed.

        Args:
            name: The method, which is looked for through the env's wrappers. Any other attribute is just read.
            *args, **kwargs: Its arguments. Each env gets a copy of its own.

        Returns:
            A tuple with each env's result.

        Raises:
            ValueError: The method is `reset`, `step` or `close`.
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        self._refuse_if_pending("call_async")
        return tuple(self._access(AttrOperation.CALL_OR_GET, name, self._call_arguments(name, args, kwargs)))

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Starts a `call` and returns at once. `call_wait` gives its results.

        Args:
            name: The method, which is looked for through the env's wrappers. Any other attribute is just read.
            *args, **kwargs: Its arguments. Each env gets a copy of its own.

        Raises:
            ValueError: The method is `reset`, `step` or `close`.
            AlreadyPendingCallError: An earlier `_async` call has not been waited for.
        """
        self._refuse_if_pending("call_async")
        each = self._call_arguments(name, args, kwargs)
        self._core.call(name, self._core.begin_access, AttrOperation.CALL_OR_GET, name, each)
        self._state = AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Waits for the call that `call_async` started.

        Args:
            timeout: The most seconds to wait. None means no limit.

        Returns:
            A tuple with each env's result.

        Raises:
            NoAsyncCallError: `call_async` was not called first.
            multiprocessing.TimeoutError: The time ran out. The late results will be dropped.
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        return tuple(self._wait(AsyncState.WAITING_CALL, self._core.finish_access, timeout))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Reads an attribute of each env. As in Gymnasium, a method is called and not returned.

        Args:
            name: The attribute, which is looked for through the env's wrappers.

        Returns:
            A tuple with a copy of each env's value.

        Raises:
            AttributeError: An env has no such attribute.
        """
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each env. If a worker is lost, its new envs get the values too.

        Args:
            name: The attribute, which is set with `set_wrapper_attr`.
            values: A list or tuple holds one value per env, and anything else goes to all.

        Raises:
            ValueError: A list or tuple doesn't have `num_envs` values.
            WorkerError: An env raised. The error is also an instance of the original exception's class.
        """
        self._refuse_if_pending("set_attr")
        if isinstance(values, list | tuple):
            each = [freeze(((v,), {}), f"values[{n}]") for n, v in enumerate(one_per_env(values, self.num_envs))]
        else:
            each = [freeze(((values,), {}), "values")] * self.num_envs
        self._access(AttrOperation.SET_THROUGH, name, list(enumerate(each)))

    def render(self) -> tuple[Any, ...]:
        """Renders each env.

        Returns:
            A tuple with what each env's `render` returned.
        """
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Closes the envs and ends the workers. Call `close`, which passes its arguments on to this.

        Args:
            timeout: Seconds to wait for a pending call, and then again for the envs to close. With None, a pending
                call may run to its end, and the envs get a minute.
            terminate: Whether to end the workers at once, without waiting for either.
        """
        if "_core" not in vars(self):
            return
        state = self._state
        self._state = AsyncState.DEFAULT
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
        self,
        observations: Any,
        rewards: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        packed: infos.PackedInfos,
        finals: Finals,
    ) -> _Step:
        if finals:
            packed = infos.unpack(packed, self.num_envs)
            for index, (observation, info) in finals.items():
                packed[index] = {"final_obs": observation, "final_info": info, **packed[index]}
        return observations, rewards, terminated, truncated, vector_infos.batch(packed, self.num_envs)

    def _reset_keywords(self, seed: object, options: Mapping[str, Any] | None) -> dict[int, dict[str, Any]]:
        seeds = arguments.seeds(seed, self.num_envs)
        chosen = list(range(self.num_envs))
        if options is not None and "reset_mask" in options:
            options = dict(options)
            chosen = arguments.masked(options.pop("reset_mask"), self.num_envs)
        return {index: {"seed": seeds[index], "options": options} for index in chosen}

    def _call_arguments(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[int, Encoded]]:
        if name in ("reset", "step", "close"):
            raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        frozen = freeze((args, kwargs), "the arguments")
        return [(index, frozen) for index in range(self.num_envs)]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: str | gym.VectorizeMode | None = None,
    vector_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Callable[[gym.Env], gym.Env]] | None = None,
    *,
    num_workers: int | None = None,
    **kwargs: Any,
) -> ParallelVectorEnv:
    """Makes a `ParallelVectorEnv` from an id, with the arguments of `gym.make_vec`.

    >>> with nbr.make_vec("CartPole-v1", 4) as envs:
    ...     envs.reset(seed=0)[0].shape
    (4, 4)

    Args:
        id: An id such as "CartPole-v1", or an `EnvSpec`.
        num_envs: How many envs to make.
        vectorization_mode: None, "async" or "sync", which all give the same here.
        vector_kwargs: Further arguments for `ParallelVectorEnv`.
        wrappers: Functions or wrapper classes that are applied to each env, in order.
        num_workers: How many workers share the envs, as for `ParallelVectorEnv`.
        **kwargs: Arguments for `gym.make`, and so for each env's constructor.

    Returns:
        A `ParallelVectorEnv`, whose `spec` records these arguments.

    Raises:
        TypeError: `id` is neither an id nor a spec.
        ValueError: No env has this id, or `vectorization_mode` is "vector_entry_point".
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
    # `id` may be the spec of an earlier vector env, whose kwargs also hold the arguments that it was made with.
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
    recorded = {"num_envs": count if count != 1 else None, "vector_kwargs": settings, "wrappers": wrappers}
    spec.kwargs |= {"vectorization_mode": "async", **{key: value for key, value in recorded.items() if value}}
    envs.spec = spec
    return envs
