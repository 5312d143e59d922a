"""`PoolCore`: what all of a pool's calls share, namely the workers, the spaces and the policy."""

import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from nbrollout import serialization
from nbrollout.core.spaces import FlatSpace
from nbrollout.envs.api_checks import first_different
from nbrollout.envs.factories import PackedEnvs
from nbrollout.envs.tasks import AttrOperation, DescribeEnvs, EnvAttr
from nbrollout.errors import WorkerError
from nbrollout.lifetime.owner import supervise_envs
from nbrollout.platform import tracebacks
from nbrollout.policy import turns
from nbrollout.policy.heads.base import Head
from nbrollout.policy.keeping.frozen import FrozenPolicy
from nbrollout.policy.transfer.sender import PolicySender, PolicyVersion, as_policy
from nbrollout.pool.compilation import Compilation
from nbrollout.pool.env_changes import EnvChanger
from nbrollout.pool.feed import PolicyFeed
from nbrollout.pool.statistics import PoolStatistics
from nbrollout.pool.sync import PoolSync, run_on_all
from nbrollout.pool.warnings import PoolWarnings
from nbrollout.rollout.anomalies import UNKNOWN_STATE
from nbrollout.runtime.supervisor import Supervisor

T = TypeVar("T")

_HARMLESS_CALLS = frozenset({"episodes", "evaluate", "get_attr"})
"""These leave `collect`'s envs and the policy as they are, so any thread may make them while a job trains."""


class PoolCore:
    """Sets up a pool's workers, keeps the policy that they should have, and runs each call of the user's."""

    def __init__(self, envs: PackedEnvs, policy: Any, engine: str, seed: int | None) -> None:
        self.policy = as_policy(policy)
        self.sender = PolicySender(engine)
        self.given_seed = seed
        self.seed = secrets.randbits(31) if seed is None else seed
        self.envs = envs
        self.open_stream: object | None = None
        """Identifies the stream for which the workers are collecting, if there is one."""
        self.turns: turns.Turns | None = None
        """It is set while a background job trains on this pool."""
        self._assignment = object()

    def make_supervisor(self, **settings: Any) -> Supervisor:
        """`settings` are those of `supervise_envs`. Start the supervisor, and then call `open`."""
        self.settings = settings
        make_sync = partial(PoolSync, self.envs, self.seed, self.sender.worker_imports(self.policy))
        self.supervisor, self.sync = supervise_envs(self.envs, make_sync, **settings)
        self.changer = EnvChanger(self.supervisor, self.sync)
        return self.supervisor

    def open(self) -> None:
        """Has the workers build their envs, and checks those and the policy against each other."""
        requests = self.supervisor.submit_to_all(DescribeEnvs(), is_awaited=False)
        # This overlaps with the start of the workers.
        turns.steady(self.policy, partial(self.sender.begin_converting, self.policy))
        with self.envs.advice.added_to_errors(is_sending_envs=True):
            envs = [env for reply in self.supervisor.gather(requests) for env in reply]
        self.supervisor.monitor.title = self.envs.title_from([env.name for env in envs])
        for name, spaces in zip(("observation", "action"), zip(*envs)):
            index = first_different(spaces)
            if index is not None:
                raise ValueError(
                    f"All envs must have the same {name} space. Env 0 has {spaces[0]}; env {index} has {spaces[index]}."
                )
        self.agents = envs[0].agents
        """The names of each game's agents. It is empty unless the env is `MultiAgent`."""
        if any(env.agents != self.agents for env in envs):
            raise ValueError(
                f"All envs must have the same agents, unlike {list(dict.fromkeys(env.agents for env in envs))}."
            )
        self.columns = len(envs) * (len(self.agents) or 1)
        self.env_of_column: Any = np.arange(self.columns) // (len(self.agents) or 1)
        self.warnings = PoolWarnings()
        wrappers = {wrapper for env in envs for wrapper in env.statistics_wrappers}
        self.statistics = PoolStatistics(self.supervisor, self.sync, wrappers)
        self.flat_spaces = FlatSpace(envs[0].observation_space), FlatSpace(envs[0].action_space)
        self.feed = PolicyFeed(self.sender, *self.flat_spaces)
        self.compilation = Compilation(self.supervisor, self.warnings, any(env.may_compile for env in envs))
        self.compilation.refresh(meanwhile=self.snapshot_policy)

    def call(self, name: str, body: Callable[[], T], total: int | None = None, unit: str = "steps") -> T:
        """Runs `body` as one call of the user's, whose progress bar counts up to `total`."""

        def guarded() -> T:
            self.refuse_if_streaming()
            self.sync.set_policy(None, None)
            self.changer.finish_interrupted()
            return body()

        if name not in _HARMLESS_CALLS:
            self.refuse_if_trained(f"pool.{name}")
        # This is checked outside too, because a call that fails would cancel the stream's next batch.
        if not self.supervisor.closed:
            self.refuse_if_streaming()
        return self.call_unguarded(name, guarded, total, unit)

    def call_unguarded(self, name: str, body: Callable[[], T], total: int | None, unit: str = "steps") -> T:
        """Like `call`, for a stream's own use of the workers."""
        job = self.turns
        try:
            if job is None:
                return self.supervisor.call(name, body, total=total, unit=unit)
            if name == "stream":  # One that was made before the job began would else start now.
                self.refuse_if_trained("pool.stream")
            return job.call(partial(self.supervisor.call, name, body, total=total, unit=unit))
        except WorkerError as error:
            self.envs.advice.add_to(error)
            raise
        except KeyboardInterrupt as error:  # It may have come while this call waited for its turn.
            tracebacks.shorten_interrupt(error)
            raise

    @property
    def is_guest(self) -> bool:
        """Whether a background job has the pool, and the calling thread is not its own."""
        job = self.turns
        return job is not None and job.is_guest

    def with_steady_policy(self, body: Callable[[], T]) -> T:
        """Waits for a job that trains the same network on another pool. A call has waited for one on this pool."""
        return turns.steady(None if self.turns else self.policy, body)

    def refuse_if_trained(self, what: str) -> None:
        job = self.turns
        if job is not None and job.is_guest:
            raise job.refusal(what)

    def refuse_if_streaming(self) -> None:
        if self.open_stream is not None:
            raise RuntimeError(
                "A stream is open on this pool, and its workers are busy with the next batch. Leave its loop first; "
                "or, if you keep the stream in a variable, call its close()."
            )

    def snapshot_policy(self, *, for_candidates: bool = False) -> PolicyVersion:
        """Reads the policy as it is now. Each worker gets what it lacks of it with its next task."""
        job = self.turns
        self._note_normalizer()
        snapshot = partial(self.sender.snapshot, self.policy, *self.flat_spaces, for_candidates=for_candidates)
        self.version = self.with_steady_policy(snapshot)
        self.sync.set_policy(self.version, self._assignment)
        self.feed.publish(self.version, for_candidates=for_candidates)
        if for_candidates:  # That version may have old weights, and a search of the user's own makes no other call.
            self.publish_policy()
        self.supervisor.monitor.engine = self.version.engine
        self.compilation.note_mask(self.version.mask)
        if job is not None:
            job.policy_was_read()
        return self.version

    def publish_policy(self) -> None:
        """Tells whoever watches the pool that an update is whole. It costs nothing if nobody does."""
        job = turns.of(self.policy)
        if job is None or not job.is_guest:  # Otherwise an update may be under way, and the job publishes its own.
            self.feed.refresh(self.policy)

    def _note_normalizer(self) -> None:
        """Tells the head if its envs normalise observations, since a file of it would lack those statistics.

        A head keeps the mark in another pool, as its weights still expect normalised observations.
        """
        if self.statistics.observation_wrapper and isinstance(self.policy, Head):
            self.policy._env_normalizer = self.statistics.observation_wrapper

    def assign_policy(self, policy: Any) -> None:
        def assign() -> Exception | None:
            try:
                version = turns.steady(checked, partial(self.sender.snapshot, checked, *self.flat_spaces))
            except Exception as error:  # If it were raised in here, it would cancel an open stream's next batch.
                return error
            self.version = version
            self.feed.publish(version)
            self.policy = checked
            self._assignment = object()
            self._note_normalizer()
            self.compilation.note_mask(version.mask)
            return None

        self.refuse_if_trained("Assigning pool.policy")
        checked = as_policy(policy)
        error = self.call_unguarded("policy", assign, None)
        if error is not None:
            raise error

    def get_attribute(self, name: str) -> tuple[Any, ...]:
        """Reads an attribute of each of `collect`'s envs."""
        arguments = serialization.pack(((), {}), "arguments")
        task = EnvAttr(AttrOperation.GET, name, list(enumerate([arguments] * self.envs.count)))
        return run_on_all(self.supervisor, task)

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Calls a method of each of `collect`'s envs. If that changes them, all other copies get the call too."""
        payloads = [serialization.pack((args, kwargs), "arguments")] * self.envs.count
        has_arguments = bool(args or kwargs)
        results, has_changed = self.changer.call(name, payloads, has_arguments=has_arguments)
        if has_changed and self.changer.is_lasting[name]:
            self.warnings.local_calls.discard(name)
        elif has_arguments and (has_changed or all(result is None for result in results)):
            self.warnings.local_calls.add(name)
        self.compilation.refresh()
        return results

    def report(self, anomalies: Mapping[str, str]) -> None:
        """Warns of an env's data that can't be right, and raises if it has made the policy's network act wrongly."""
        if UNKNOWN_STATE in anomalies and isinstance(self.policy, Head | FrozenPolicy):
            raise ValueError(anomalies[UNKNOWN_STATE])
        self.warnings.warn_once(anomalies)

    def change(self, name: str, payloads: list[serialization.Payload], *, is_call: bool) -> tuple[Any, ...]:
        """Sets or calls an attribute of every copy of the envs."""
        results = self.changer.apply(name, payloads, is_call=is_call)
        self.compilation.refresh()
        return results
