"""`RolloutPool`: envs and a policy, run by workers."""

import secrets
from collections.abc import Generator
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout import serialization, validation
from nbrollout.data.batch import Batch
from nbrollout.data.episodes import Episodes
from nbrollout.envs.tasks import AttrOperation, one_per_env
from nbrollout.owner import WorkerOwner
from nbrollout.pool.collect import CollectScheduler
from nbrollout.pool.core import PoolCore
from nbrollout.pool.evaluate import EpisodeScheduler
from nbrollout.runtime import backends
from nbrollout.runtime.supervisor import DEFAULT_TIMEOUT

_MAX_ENVS = 65_536


class _DefaultCount(int):
    """A default that can be told from the same number passed on purpose."""


_EIGHT = _DefaultCount(8)


def _check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"An attribute's name must be a string, not {name!r:.80}.")


def _check_method_name(name: Any) -> None:
    _check_name(name)
    if name in ("reset", "step", "close"):
        raise ValueError(f"Calling {name} behind the pool's back would spoil its data. Use the pool's own methods.")


class RolloutPool(WorkerOwner):
    """Runs a policy on envs in worker processes. Each call uses the policy as it is in the notebook at that moment.

        pool = nbr.RolloutPool("CartPole-v1", nbr.Categorical(actor), num_envs=16, seed=0)
        batch = pool.collect(128)

    Args:
        env: an id, an `EnvSpec`, an env class, a factory, an instance, a list of these with one per env, or `Batched`.
        policy: None for random actions, a head, a bare network, a function of a batch of observations, or `Unbatched`.
        num_workers: by default the CPUs that you really have, and at most `num_envs` and 8.
        backend: "auto", "spawn", "forkserver", "thread", "inline" or "ray".
        engine: what runs a Keras network: "auto", "litert" or "tensorflow".
        timeout: seconds that one call of an env or the policy may take before it counts as hung. None for no limit.
        memory_limit: bytes, or text such as "500MB". A worker that grows past it is replaced between calls.
        gpu: whether workers may see the GPU.
        progress: whether a long call shows a progress bar when no dashboard is on show.
    """

    def __init__(
        self,
        env: Any,
        policy: Any = None,
        *,
        num_envs: int = _EIGHT,
        num_workers: int | None = None,
        seed: int | None = None,
        backend: str = "auto",
        engine: str = "auto",
        timeout: float | None = DEFAULT_TIMEOUT,
        memory_limit: float | str | None = None,
        gpu: bool = False,
        progress: bool = True,
    ) -> None:
        num_envs = len(env) if num_envs is _EIGHT and isinstance(env, list | tuple) else num_envs
        num_envs = validation.count("num_envs", num_envs, most=_MAX_ENVS)
        seed = secrets.randbits(31) if seed is None else validation.count("seed", seed, least=0)
        tensorflow_backend = backends.resolve(backend, needs_tensorflow=True)
        self._core = core = PoolCore(env, num_envs, policy, engine, seed)
        settings = {"num_workers": num_workers, "backend": backend, "timeout": timeout, "memory_limit": memory_limit}
        # Whether LiteRT can run the network is known only once the spaces are. If it can't, the workers start again.
        for needs_tensorflow in (core.sender.will_need_tensorflow(core.policy), True):
            with self._starting(core.make_supervisor(needs_tensorflow=needs_tensorflow, gpu=gpu, **settings)):
                self._supervisor.call("start", core.open)
            if not core.version.needs_tensorflow or self.backend == tensorflow_backend:
                break
            self._supervisor.close()
        self._observer.progress = progress
        self._collect_scheduler, self._episode_scheduler = CollectScheduler(core), EpisodeScheduler(core)

    def collect(self, steps: int) -> Batch:
        scheduler = self._collect_scheduler
        steps = scheduler.checked_steps(steps)
        try:
            return self._core.call("collect", lambda: scheduler.collect(steps), steps * self.num_envs)
        except BaseException:
            # An interrupt may have come after the batch was complete, so the envs may be ahead of the caller.
            scheduler.has_lost_batch |= self._core.open_stream is None
            raise

    def stream(self, steps: int) -> Generator[Batch, None, None]:
        self._core.call("stream", lambda: None)  # A closed or busy pool must raise now, and not at the first batch.
        return self._collect_scheduler.stream(self._collect_scheduler.checked_steps(steps), self)

    def reset(self, seed: int | None = None) -> None:
        seed = None if seed is None else validation.count("seed", seed, least=0)

        def reset() -> None:
            if seed is not None:
                self._core.seed, self._episode_scheduler.unseeded_calls = seed, 0
            self._collect_scheduler.reset(seed)

        self._core.call("reset", reset)

    def episodes(
        self,
        n: int,
        *,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool = False,
        render: bool = False,
    ) -> Episodes:
        scheduler = self._episode_scheduler
        return scheduler.episodes(n, seed=seed, max_steps=max_steps, deterministic=deterministic, render=render)

    def evaluate(
        self,
        candidates: Any,
        *,
        episodes: int = 1,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool = False,
    ) -> np.ndarray:
        scheduler = self._episode_scheduler
        return scheduler.evaluate(candidates, episodes, seed=seed, max_steps=max_steps, deterministic=deterministic)

    @property
    def partial(self) -> Any:
        return self._episode_scheduler.partial()

    @property
    def policy(self) -> Any:
        """The policy in use. You can assign another at any time; if it doesn't fit, that raises and the old one stays.

        A bare network reads back as its `Deterministic` head.
        """
        return self._core.policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        self._core.assign_policy(policy)

    @property
    def engine(self) -> str:
        """What runs the policy: "litert", "tensorflow" or "python"."""
        return self._core.version.engine

    @property
    def observation_space(self) -> gym.Space:
        """The observation space of one env."""
        return self._core.flat_spaces[0].space

    @property
    def action_space(self) -> gym.Space:
        """The action space of one env."""
        return self._core.flat_spaces[1].space

    @property
    def num_envs(self) -> int:
        """How many envs `collect` steps."""
        return self._core.envs.count

    @property
    def num_workers(self) -> int:
        """How many workers the envs are spread over."""
        return self._supervisor.size

    @property
    def seed(self) -> int:
        """The seed in use. If you gave none, this is the one that was drawn, with which you can repeat the run."""
        return self._core.seed

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        _check_method_name(name)
        results = self._core.call("call", lambda: self._core.access(AttrOperation.CALL_OR_GET, name, args, kwargs))
        if args or kwargs:
            self._core.warnings.plain_calls.add(name)
        return results

    def call_everywhere(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every env, those of `episodes`, of `evaluate` and of replacement workers included.

            pool.call_everywhere("set_level", 5)

        `collect`'s envs run every call, at once. Any other copy runs only the latest call of each name, before its
        first reset and in the order in which those calls and `set_attr` were given. So the method should set a state,
        as `set_level(5)` does, and not add to one, as `next_level()` would.

        Args:
            name: the method, which is looked for through the env's wrappers.
            *args, **kwargs: its arguments, as they are now. Each env gets a copy of its own.

        Returns:
            A tuple with the result from each of `collect`'s envs.

        Raises:
            AttributeError, TypeError: an env has no such attribute, or it is not a method.
            ValueError: the method is `reset`, `step` or `close`.
            TransferError: an argument or a result can't be sent.
            WorkerError: the method raised. Then, as after an interrupt, no env keeps the call: those that ran it are
                made again, with the earlier calls and values, and begin new episodes.
        """
        _check_method_name(name)

        def call() -> tuple[Any, ...]:
            arguments = serialization.pack((args, kwargs), "arguments")
            return self._core.changer.apply(name, [arguments] * self.num_envs, is_call=True)

        results = self._core.call("call_everywhere", call)
        self._core.warnings.plain_calls.discard(name)
        return results

    def get_attr(self, name: str) -> tuple[Any, ...]:
        _check_name(name)
        return self._core.call("get_attr", lambda: self._core.access(AttrOperation.GET, name, (), {}))

    def set_attr(self, name: str, values: Any) -> None:
        _check_name(name)
        values = one_per_env(values, self.num_envs)

        def set_all() -> None:
            distinct = {id(value): value for value in values}
            payloads = {address: serialization.pack(value, name) for address, value in distinct.items()}
            self._core.changer.apply(name, [payloads[id(value)] for value in values], is_call=False)

        self._core.call("set_attr", set_all)

    def close(self) -> None:
        """Closes the envs and ends the workers. So do the end of `with`, garbage collection and exit."""
        self._supervisor.close()

    def __repr__(self) -> str:
        state = "closed" if self._supervisor.closed else f"{self.backend}, {self.engine}"
        return f"<RolloutPool of {self.num_envs} envs on {self.num_workers} workers: {state}>"
