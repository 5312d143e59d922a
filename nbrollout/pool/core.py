"""`PoolCore`: what all of a pool's calls share in the notebook, namely the workers, the spaces and the policy."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from nbrollout import serialization
from nbrollout.envs.api_checks import first_different
from nbrollout.envs.factories import PackedEnvs
from nbrollout.envs.tasks import AttrOperation, DescribeEnvs, EnvAttr
from nbrollout.errors import WorkerError, warn
from nbrollout.owner import supervise_envs
from nbrollout.policy.sender import PolicySender, PolicyVersion, as_policy
from nbrollout.pool.compilation import Compilation
from nbrollout.pool.env_changes import EnvChanger
from nbrollout.pool.sync import PoolSync, run_on_all
from nbrollout.pool.warnings import PoolWarnings
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.spaces import FlatSpace

T = TypeVar("T")


class PoolCore:
    """Sets up a pool's workers, keeps the policy that they should have, and runs each call of the user's."""

    def __init__(self, envs: PackedEnvs, policy: Any, engine: str, seed: int) -> None:
        self.policy, self.sender, self.seed = as_policy(policy), PolicySender(engine), seed
        self.envs = envs
        self.open_stream: object | None = None
        """Identifies the stream for which the workers are collecting, if there is one."""
        self._assignment = object()

    def make_supervisor(self, **settings: Any) -> Supervisor:
        """`settings` are those of `supervise_envs`. Start the supervisor, and then call `open`."""
        make_sync = partial(PoolSync, self.envs, self.seed, self.sender.worker_imports(self.policy))
        self.supervisor, self.sync = supervise_envs(self.envs, make_sync, **settings)
        self.changer = EnvChanger(self.supervisor, self.sync)
        return self.supervisor

    def open(self) -> None:
        """Has the workers build their envs, and checks those and the policy against each other."""
        requests = [self.supervisor.submit(index, DescribeEnvs()) for index in range(self.supervisor.size)]
        self.sender.begin_converting(self.policy)  # This overlaps with the start of the workers.
        with self.envs.advice.added_to_errors(is_sending_envs=True):
            envs = [env for reply in self.supervisor.gather(requests) for env in reply]
        self.supervisor.monitor.title = self.envs.title_from([env.name for env in envs])
        for name, spaces in zip(("observation", "action"), zip(*envs)):
            if (index := first_different(spaces)) is not None:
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
        self.warnings = PoolWarnings({wrapper for env in envs for wrapper in env.statistics_wrappers})
        if not all(env.is_seedable for env in envs):
            warn(
                "EnvPool can only be seeded as it is made, so all workers will start from the same states. Let make "
                "take a seed: nbr.Batched(lambda n, seed: envpool.make_gymnasium(..., num_envs=n, seed=seed))."
            )
        self.flat_spaces = FlatSpace(envs[0].observation_space), FlatSpace(envs[0].action_space)
        self.compilation = Compilation(self.supervisor, self.warnings, any(env.may_compile for env in envs))
        self.compilation.refresh(meanwhile=self.snapshot_policy)

    def call(self, name: str, body: Callable[[], T], total: int | None = None, unit: str = "steps") -> T:
        """Runs `body` as one call of the user's, whose progress bar counts up to `total`."""

        def guarded() -> T:
            self.refuse_if_streaming()
            self.sync.set_policy(None, None)
            self.changer.finish_interrupted()
            return body()

        # This is checked outside too, because a call that fails would cancel the stream's next batch.
        if not self.supervisor.closed:
            self.refuse_if_streaming()
        return self.call_unguarded(name, guarded, total, unit)

    def call_unguarded(self, name: str, body: Callable[[], T], total: int | None, unit: str = "steps") -> T:
        """Like `call`, for a stream's own use of the workers."""
        try:
            return self.supervisor.call(name, body, total=total, unit=unit)
        except WorkerError as error:
            self.envs.advice.add_to(error)
            raise

    def refuse_if_streaming(self) -> None:
        if self.open_stream is not None:
            raise RuntimeError(
                "A stream is open on this pool, and its workers are busy with the next batch. Leave its loop first; "
                "or, if you keep the stream in a variable, call its close()."
            )

    def snapshot_policy(self, *, for_candidates: bool = False) -> PolicyVersion:
        """Reads the policy as it is now. Each worker gets what it lacks of it with its next task."""
        self.version = self.sender.snapshot(self.policy, *self.flat_spaces, for_candidates=for_candidates)
        self.sync.set_policy(self.version, self._assignment)
        self.supervisor.monitor.engine = self.version.engine
        self.compilation.note_mask(self.version.mask)
        return self.version

    def assign_policy(self, policy: Any) -> None:
        def assign() -> Exception | None:
            try:
                version = self.sender.snapshot(checked, *self.flat_spaces)
            except Exception as error:  # If it were raised in here, it would cancel an open stream's next batch.
                return error
            self.version, self.policy, self._assignment = version, checked, object()
            self.compilation.note_mask(version.mask)
            return None

        checked = as_policy(policy)
        if error := self.supervisor.call("policy", assign):
            raise error

    def access(self, operation: AttrOperation, name: str, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """Reads or calls an attribute of each of `collect`'s envs."""
        arguments = serialization.pack((args, kwargs), "arguments")
        results = run_on_all(self.supervisor, EnvAttr(operation, name, list(enumerate([arguments] * self.envs.count))))
        if operation is not AttrOperation.GET:
            self.compilation.refresh()
        return results

    def change(self, name: str, payloads: list[serialization.Payload], *, is_call: bool) -> tuple[Any, ...]:
        """Sets or calls an attribute of every copy of the envs."""
        results = self.changer.apply(name, payloads, is_call=is_call)
        self.compilation.refresh()
        return results
