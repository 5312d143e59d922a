"""`RolloutPool`: envs and a policy, run by workers."""

import secrets
from collections.abc import Callable, Generator
from typing import Any, Self, TypeVar

import gymnasium as gym
import numpy as np

from nbrollout import serialization, validation
from nbrollout.data.batch import Batch
from nbrollout.data.episodes import Episodes
from nbrollout.domain import ENV_TERMS
from nbrollout.envs import factories, group, seeding
from nbrollout.envs.instances import InstanceAdvice
from nbrollout.errors import WorkerError, warn
from nbrollout.owner import WorkerOwner
from nbrollout.policy.engines.numpy_mlp import NumpyMLP
from nbrollout.policy.heads import Head
from nbrollout.policy.sender import PolicySender, PolicyVersion, as_policy
from nbrollout.pool.collect import CollectScheduler
from nbrollout.pool.env_changes import EnvChanger
from nbrollout.pool.evaluate import EpisodeScheduler, checked_candidates
from nbrollout.pool.notices import PoolWarnings
from nbrollout.pool.sync import PoolSync
from nbrollout.rollout import tasks
from nbrollout.rollout.episode_runner import EpisodeOptions
from nbrollout.runtime import backends, resources
from nbrollout.runtime.supervisor import DEFAULT_TIMEOUT, Supervisor
from nbrollout.spaces import FlatSpace

T = TypeVar("T")

_MOST_ENVS, _MOST_EPISODES = 65_536, 10_000_000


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

    _version: PolicyVersion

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
        self._num_envs = validation.count("num_envs", num_envs, most=_MOST_ENVS)
        self._seed = secrets.randbits(31) if seed is None else validation.count("seed", seed, least=0)
        backends.resolve(backend, needs_tensorflow=False)
        self._policy, self._assignment, self._sender = as_policy(policy), object(), PolicySender(engine)
        self._partial: Callable[[], Any] = lambda: None
        self._unseeded_calls = 0
        env_factories = factories.env_factories(env, self._num_envs)
        self._instances = InstanceAdvice(env if isinstance(env, list | tuple) else [env] * self._num_envs)
        self._envs_need_tensorflow = any(env_factory.needs_tensorflow for env_factory in env_factories)
        is_keras = isinstance(self._policy, Head) and not isinstance(self._policy.net, NumpyMLP)
        imports = ("ai_edge_litert.interpreter",) if is_keras and engine != "tensorflow" else ()

        def start(needs_tensorflow: bool) -> None:
            chosen = backends.resolve(backend, needs_tensorflow=needs_tensorflow)
            count = backends.count_workers(
                num_workers, backend=chosen, most=self._num_envs, needs_tensorflow=needs_tensorflow
            )
            shares = group.shares(self._num_envs, count)
            self._sync = PoolSync(
                env_factories, shares, self._seed, is_batched=isinstance(env, factories.Batched), imports=imports
            )
            supervisor = Supervisor(
                [len(share) for share in shares],
                self._sync,
                backend=chosen,
                title=factories.title(env),
                terms=ENV_TERMS,
                timeout=timeout,
                memory_limit=memory_limit,
                gpu=gpu,
            )
            try:
                self._start(supervisor, progress=False)
                supervisor.call("start", self._open)
            except BaseException:
                supervisor.close(grace=0.2)
                raise

        start(self._sender.will_need_tensorflow(self._policy) or self._envs_need_tensorflow)
        if self._version.needs_tensorflow and self.backend != backends.resolve(backend, needs_tensorflow=True):
            self._supervisor.close()  # Only now has it shown that LiteRT can't run the network.
            start(True)
        self._watch.progress = progress
        self._collecting = CollectScheduler(
            self._supervisor, self._flat_spaces, self._num_envs, self._seed, self._notices, self._sender
        )
        self._playing = EpisodeScheduler(self._supervisor, self._num_envs, self._notices)
        self._changing = EnvChanger(self._supervisor, self._sync)

    def _open(self) -> None:
        supervisor = self._supervisor
        requests = [supervisor.submit(index, tasks.DescribePoolEnvs()) for index in range(supervisor.size)]
        self._sender.begin_converting(self._policy)
        with self._instances.advising(is_sending_envs=True):
            answers = supervisor.gather(requests)
        observations, actions = group.common_spaces([pair for pairs, _, _ in answers for pair in pairs])
        self._notices = PoolWarnings({keeper for _, keepers, _ in answers for keeper in keepers})
        if not all(is_seeded for _, _, is_seeded in answers):
            warn(
                "EnvPool can only be seeded as it is made, so all workers will start from the same states. Let make "
                "take a seed: nbr.Batched(lambda n, seed: envpool.make_gymnasium(..., num_envs=n, seed=seed))."
            )
        self._flat_spaces = FlatSpace(observations), FlatSpace(actions)
        self._snapshot()

    def collect(self, steps: int) -> Batch:
        """`steps` transitions from every env. The envs carry on from where the last `collect` left them."""
        steps = self._collecting.checked_steps(steps, self._version)
        collecting = self._collecting
        try:
            return self._call("collect", lambda: collecting.collect(steps, self._snapshot()), steps * self._num_envs)
        except BaseException:
            collecting.has_lost_batch |= collecting.stream is None
            raise

    def stream(self, steps: int) -> Generator[Batch, None, None]:
        """Batches without end. The next is collected while you train on this one, so it is one version behind.

        Other calls raise from the first batch until you leave the loop, or close the iterator.
        """
        self._call("stream", lambda: None)
        steps = self._collecting.checked_steps(steps, self._version)
        return self._collecting.batches(steps, self._snapshot, self._instances)

    def reset(self, seed: int | None = None) -> None:
        """Starts new episodes in `collect`'s envs. With a seed, the pool goes on as a new one with that seed would."""
        seed = None if seed is None else validation.count("seed", seed, least=0)

        def reset() -> None:
            if seed is not None:
                self._seed, self._unseeded_calls = seed, 0
            self._collecting.reset(seed)

        self._call("reset", reset)

    def episodes(
        self,
        n: int,
        *,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool = False,
        render: bool = False,
    ) -> Episodes:
        """Exactly `n` whole episodes, on copies of the envs. Episode `i` depends only on the seed and `i`."""
        n = validation.count("n", n, most=_MOST_EPISODES)

        def gathered(results: dict[int, Any]) -> Episodes:
            return Episodes(results[job] for job in sorted(results))

        return self._call_keeping_partial(
            "episodes", lambda: self._play(n, None, seed, max_steps, deterministic, render, gathered), n
        )

    def evaluate(
        self,
        candidates: Any,
        *,
        episodes: int = 1,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool = False,
    ) -> np.ndarray:
        """The mean return of each row of weights, laid out like `policy.get_flat()`. All meet the same episodes."""
        if not isinstance(self._policy, Head):
            raise TypeError(
                f"evaluate tries other weights in the policy's network, and the policy is {self._policy!r:.80}. "
                "Set pool.policy to a head, such as nbr.Categorical(net) or nbr.Gaussian(net)."
            )
        rows = checked_candidates(candidates, len(self._policy.get_flat()))
        episodes = validation.count("episodes", episodes, most=max(1, _MOST_EPISODES // len(rows)))
        shape = len(rows), episodes

        def means(results: dict[int, Any]) -> np.ndarray:
            returns = np.full(shape, np.nan)
            returns.flat[list(results)] = list(results.values())
            return returns.mean(1)

        def play() -> np.ndarray:
            return self._play(episodes, rows, seed, max_steps, deterministic, False, means)

        return self._call_keeping_partial("evaluate", play, len(rows) * episodes)

    @property
    def partial(self) -> Any:
        """What an interrupted `episodes` had finished, or an interrupted `evaluate`'s returns with NaN for the rest."""
        return self._partial()

    @property
    def policy(self) -> Any:
        """The policy in use. Assign another at any time; one that doesn't fit is refused, and the old one stays."""
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        def assign() -> Exception | None:
            try:
                version = self._sender.snapshot(checked, *self._flat_spaces)
            except Exception as error:  # Raised in here, it would call off an open stream's work.
                return error
            self._version, self._policy, self._assignment = version, checked, object()
            return None

        checked = as_policy(policy)
        if refusal := self._supervisor.call("policy", assign):
            raise refusal

    @property
    def engine(self) -> str:
        """What runs the policy: "litert", "tensorflow" or "python"."""
        return self._version.engine

    @property
    def observation_space(self) -> gym.Space:
        return self._flat_spaces[0].space

    @property
    def action_space(self) -> gym.Space:
        return self._flat_spaces[1].space

    @property
    def num_envs(self) -> int:
        return self._num_envs

    @property
    def num_workers(self) -> int:
        return self._supervisor.size

    @property
    def seed(self) -> int:
        """The seed in use, also when none was given."""
        return self._seed

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each of `collect`'s envs, through its wrappers, and gives the results.

        What it changes doesn't reach `episodes`, `evaluate` or a replacement worker. `call_everywhere` does.
        """
        _check_method_name(name)
        results = self._call(
            "call", lambda: self._reach(tasks.GetOrCall(name, serialization.pack((args, kwargs), "arguments")))
        )
        if args or kwargs:
            self._notices.plain_calls.add(name)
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
            return self._changing.make(name, [arguments] * self._num_envs, is_call=True)

        results = self._call("call_everywhere", call)
        self._notices.plain_calls.discard(name)
        return results

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """A copy of an attribute of each of `collect`'s envs."""
        _check_name(name)
        return self._call("get_attr", lambda: self._reach(tasks.GetOrCall(name)))

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an existing attribute on every env, those of `episodes` and of replacement workers included.

        As in Gymnasium, a list or tuple holds one value per env; anything else goes to all. If one env's setter
        raises, so does this, with a `WorkerError`, and every env has its old value.
        """
        _check_name(name)
        if not isinstance(values, list | tuple):
            values = [values] * self._num_envs
        if len(values) != self._num_envs:
            raise ValueError(
                f"A list or tuple gives one value per env, and this one has {len(values)} for {self._num_envs} envs. "
                "To give it to every env, pass [value] * pool.num_envs."
            )

        def set_all() -> None:
            payloads = {
                address: serialization.pack(value, name) for address, value in {id(v): v for v in values}.items()
            }
            self._changing.make(name, [payloads[id(value)] for value in values], is_call=False)

        self._call("set_attr", set_all)

    def close(self) -> None:
        """Ends the workers. It also happens when the pool is dropped, at the end of `with`, and at exit."""
        self._supervisor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._supervisor.closed else f"{self.backend}, {self.engine}"
        return f"<RolloutPool of {self._num_envs} envs on {self.num_workers} workers: {state}>"

    def _call(self, name: str, body: Callable[[], T], total: int | None = None, unit: str = "steps") -> T:
        def guarded() -> T:
            self._collecting.refuse_if_streaming()
            self._sync.set_policy(None, None)
            self._changing.finish_interrupted()
            return body()

        # Also outside, because a call that fails calls off whatever the workers are doing.
        if not self._supervisor.closed:
            self._collecting.refuse_if_streaming()
        try:
            return self._supervisor.call(name, guarded, total=total, unit=unit)
        except WorkerError as error:
            self._instances.advise(error)
            raise

    def _call_keeping_partial(self, name: str, body: Callable[[], T], total: int) -> T:
        self._partial = lambda: None
        result = self._call(name, body, total, "episodes")
        self._partial = lambda: None  # Last of all, so that no interrupt can lose both.
        return result

    def _snapshot(self) -> PolicyVersion:
        self._version = self._sender.snapshot(self._policy, *self._flat_spaces)
        self._sync.set_policy(self._version, self._assignment)
        self._supervisor.monitor.engine = self._version.engine
        return self._version

    def _reach(self, task: tasks.GetOrCall) -> tuple[Any, ...]:
        answers = self._supervisor.run(dict.fromkeys(range(self.num_workers), task))
        return tuple(value for answer in answers for value in answer)

    def _play(
        self,
        episodes: int,
        rows: np.ndarray | None,
        seed: int | None,
        max_steps: int | None,
        deterministic: bool,
        render: bool,
        assemble: Callable[[dict[int, Any]], T],
    ) -> T:
        max_steps = None if max_steps is None else validation.count("max_steps", max_steps)
        if seed is None:
            first_seed = seeding.first_seed(self._seed, seeding.SeedUse.UNSEEDED_CALL, self._unseeded_calls)
            self._unseeded_calls += 1
        else:
            first_seed = seeding.first_seed(validation.count("seed", seed, least=0), seeding.SeedUse.EPISODES)
        self._notices.before_episodes(ignores_deterministic=bool(deterministic) and not isinstance(self._policy, Head))
        results: dict[int, Any] = {}
        self._partial = lambda: assemble(results)
        is_batch_invariant = self._snapshot().is_batch_invariant and not self._envs_need_tensorflow
        most_bytes = resources.memory().free // (4 * self.num_workers)
        rules = EpisodeOptions(
            first_seed, episodes, max_steps, bool(deterministic), bool(render), is_batch_invariant, most_bytes
        )
        self._sync.episodes_ahead = episodes
        try:
            self._playing.play(rules, episodes * (1 if rows is None else len(rows)), rows, results)
        finally:
            self._sync.episodes_ahead = 0
        return assemble(results)
