"""The tasks that only a vector env sends to its workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from nbrollout import serialization
from nbrollout.envs.tasks import Encoded, EnvTask
from nbrollout.vector.buffers import BufferSpec, SharedBuffers
from nbrollout.vector.channel import ChannelAddress, ShmChannel
from nbrollout.vector.worker import StepResult, VectorWorker


def make_env(spec: EnvSpec, keywords: Mapping[str, Any], wrappers: Sequence[Callable[[gym.Env], gym.Env]]) -> gym.Env:
    """The factory that `make_vec` sends. It is here so that workers need not import the notebook's side."""
    env = gym.make(spec, **keywords)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


@dataclass(frozen=True)
class AttachBuffers(EnvTask):
    """Sets up the worker's buffers, and returns whether they are in shared memory. If not, messages carry the data."""

    spec: BufferSpec
    mode: AutoresetMode
    address: ChannelAddress | None
    must_connect: bool = False

    def run_on(self, worker: VectorWorker) -> bool:
        if worker.channel is not None:
            worker.channel.close()
        try:
            worker.channel = None if self.address is None else ShmChannel(self.address)
        except OSError:
            worker.channel = None
            if self.must_connect:
                raise
        memory = None if worker.channel is None else worker.channel.memory
        worker.attach(SharedBuffers(self.spec, memory), self.mode)
        return worker.channel is not None


@dataclass(frozen=True)
class FinishSetup(EnvTask):
    """A new worker's last set-up task. If the caller is in the middle of episodes, it marks those as lost."""

    has_started: bool

    def run_on(self, worker: VectorWorker) -> None:
        if self.has_started:
            worker.replace_lost_worker()


@dataclass(frozen=True)
class Reset(EnvTask):
    """Resets the envs whose indices are in `keywords`, and writes their observations into `slot`."""

    keywords: Mapping[int, Encoded]
    slot: int

    def run_on(self, worker: VectorWorker) -> StepResult | None:
        return worker.reset({index: serialization.decode(each) for index, each in self.keywords.items()}, self.slot)


@dataclass(frozen=True)
class Step(EnvTask):
    """A step whose actions travel in the message, because they can't go through shared memory."""

    number: int
    delivered: int
    """The number of the last step whose results the caller got."""
    slot: int
    actions: Sequence[Any]

    def run_on(self, worker: VectorWorker) -> StepResult | None:
        return worker.step(self.number, self.delivered, self.slot, self.actions)
