"""The tasks that both a pool and a vector env send to their workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import gymnasium as gym

from nbrollout import serialization
from nbrollout.core.task import WorkerContext
from nbrollout.envs.factories import EnvSetup
from nbrollout.envs.group import EnvDescription, EnvGroup, user_code, wrapper_chain
from nbrollout.envs.titles import name_of

Encoded = tuple[bytes, ...]


def freeze(value: object, name: str) -> Encoded:
    """Encodes `value` as it is now. Every env decodes a copy of its own, as it would have in a process of its own."""
    return tuple(map(bytes, serialization.encode(value, name)))


class EnvTask:
    """The base of tasks that use a worker's envs. By itself it does nothing, and only brings a worker up to date."""

    def run(self, context: WorkerContext) -> Any:
        with context.state.running_task():
            return self.run_on(context.state)

    def run_on(self, worker: Any) -> Any:
        """Does the task's work. `worker` is the `EnvGroup` that `CreateEnvs` made."""


@dataclass(frozen=True)
class CreateEnvs:
    """The first task of every worker: makes the state that later tasks use, and builds its envs."""

    group_type: type[EnvGroup]
    setup: EnvSetup

    def run(self, context: WorkerContext) -> None:
        if context.state is not None:  # An earlier try failed half way.
            context.state.close()
        worker = self.group_type(context, self.setup)
        context.state = worker
        with worker.running_task(), context.stats.slow_section():
            worker.open()


class DescribeEnvs(EnvTask):
    """Returns a description of each env. The envs of a batched simulator all have the simulator's."""

    def run_on(self, worker: EnvGroup) -> list[EnvDescription]:
        descriptions = worker.each("as it was described", lambda env: worker.describe(env)._replace(name=name_of(env)))
        return descriptions * len(worker.setup.indices) if worker.setup.is_batched else descriptions


class AttrOperation(Enum):
    """What `EnvAttr` does with an attribute. In an error, the value completes the sentence "env 3 raised ..."."""

    GET = "as {} was read"
    CALL = "as {} was called"
    CALL_OR_GET = "in {}"
    HAS = "as {} was looked for"
    SET_THROUGH = "as {} was set"
    SET_OUTERMOST = "as {} was set on its outermost wrapper"
    IS_WRAPPED = "as its wrappers were searched for {}"


@dataclass(frozen=True)
class EnvAttr(EnvTask):
    """Reads, calls or sets an attribute of some envs, and returns a result for each that this worker has."""

    operation: AttrOperation
    name: str
    arguments: Sequence[tuple[int, Encoded | serialization.Payload]]
    """Pairs of an env's index and its `(args, kwargs)`. A value to set is the only one in `args`."""

    def run_on(self, worker: EnvGroup) -> list[Any]:
        envs = worker.live_envs()
        results = []
        latest: dict[int, Any] = {}
        for index, packed in self.arguments:
            if (env := envs.get(index)) is None:
                continue
            worker.heartbeat()
            # The envs of a batched simulator may be one object, whose method must run only once.
            if id(env) not in latest or not worker.setup.is_batched:
                with user_code(index, self.operation.value.format(self.name)):
                    latest[id(env)] = self._apply(worker, env, *_unpacked(worker, packed))
            results.append(latest[id(env)])
        return results

    def _apply(self, worker: EnvGroup, env: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operation = self.operation
        if operation is AttrOperation.IS_WRAPPED:
            return any(isinstance(layer, args[0]) for layer in wrapper_chain(env)[:-1])
        if operation is AttrOperation.SET_THROUGH and isinstance(env, gym.Env):
            env.set_wrapper_attr(self.name, args[0])
            return None
        if operation in (AttrOperation.SET_THROUGH, AttrOperation.SET_OUTERMOST):
            setattr(env, self.name, args[0])
            return None
        try:
            found = worker.get_attribute(env, self.name)
        except AttributeError:
            if operation is AttrOperation.HAS:
                return False
            raise
        if operation is AttrOperation.CALL or (operation is AttrOperation.CALL_OR_GET and callable(found)):
            return found(*args, **kwargs)
        return True if operation is AttrOperation.HAS else found


def _unpacked(worker: EnvGroup, packed: Encoded | serialization.Payload) -> Any:
    if not isinstance(packed, serialization.Payload):
        return serialization.decode(packed)
    with worker.slow_section_if(packed.needs_tensorflow):
        return packed.open(refill=False)


def one_per_env(values: Any, count: int) -> Sequence[Any]:
    """Applies Gymnasium's rule for `set_attr`: a list or tuple has a value per env, and anything else goes to all."""
    if not isinstance(values, list | tuple):
        return [values] * count
    if len(values) != count:
        raise ValueError(
            "Values must be a list or tuple with length equal to the number of environments, and this one has "
            f"{len(values)} for {count} envs. To give it to every env, pass [value] * num_envs."
        )
    return values
