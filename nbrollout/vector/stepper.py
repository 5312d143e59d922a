"""A vector env's `reset` and `step`: sends the actions, and reads the results from the buffers."""

import copy
import math
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from nbrollout.envs import infos
from nbrollout.envs.infos import PackedInfos
from nbrollout.envs.tasks import Encoded, EnvTask, freeze
from nbrollout.runtime import resources
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.vector import tasks
from nbrollout.vector.buffers import ACTION_TYPES, BufferSpec, SharedBuffers, unpack_rows
from nbrollout.vector.channel import ChannelAddress, ShmChannel, close_all, make_channels
from nbrollout.vector.client import StepClient
from nbrollout.vector.step_session import SharedStep
from nbrollout.vector.sync import VectorSync
from nbrollout.vector.worker import Finals, LostStep, StepResult

_ACTION_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(ACTION_TYPES)}
_NO_KEYWORDS = freeze({}, "")


class StepBatch(NamedTuple):
    """The results of one step of all envs, before they are put in Gymnasium's or Stable-Baselines3's form."""

    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: PackedInfos
    """For an env in `finals`, this is the info of the reset that followed the step."""
    finals: Finals
    """The last observation and info of each env that was reset within the step."""


class VectorStepper:
    """Resets and steps all envs together. Call its methods through `VectorCore.call`.

    Each `begin_` method sends the work, and its `finish_` method waits for the results. A caller may also abandon work
    that it began. Observations alternate between two slots, so that those which the caller saw last survive that.
    """

    def __init__(self, supervisor: Supervisor, client: StepClient, sync: VectorSync) -> None:
        self._supervisor = supervisor
        self._client = client
        self._sync = sync
        self._shares = sync.shares
        self._count = sync.shares[-1].stop
        self._sizes = [*map(len, sync.shares)]
        self._workers = range(supervisor.size)
        self._channels: list[ShmChannel] = []
        weakref.finalize(self, close_all, self._channels)
        self._slot = 0
        self._next_slot = 0
        self._number = 0
        self._delivered = 0
        self._ended: np.ndarray | None = None
        """Which envs the caller was last told had ended, if any."""

    def reset(self, keywords: Mapping[int, Mapping[str, Any]]) -> tuple[Any, PackedInfos]:
        self.begin_reset(keywords)
        return self.finish_reset(None)

    def step(self, actions: Any, split: Callable[[Any], Iterable[Any]]) -> StepBatch:
        self.begin_step(actions, split)
        return self.finish_step(None)

    def attach(
        self, observation_space: gym.Space, action_space: gym.Space, mode: AutoresetMode, *, shared: bool, copies: bool
    ) -> None:
        """Makes the buffers, in shared memory if possible. `copies` is whether the caller gets copies of them."""
        self._space = observation_space
        self._mode = mode
        self._copies = copies
        spec = BufferSpec(observation_space, action_space, self._count, slots=2 if copies else 1)
        self._buffers = SharedBuffers(spec)
        if shared and self._supervisor.backend in ("spawn", "forkserver"):
            self._channels += make_channels(self._buffers.nbytes, len(self._workers))
        # Either all workers use shared memory or none does, so first they all try to open it.
        trials = {n: tasks.AttachBuffers(spec, mode, channel.address) for n, channel in enumerate(self._channels)}
        if trials and not all(self._client.run(trials)):
            close_all(self._channels)
        addresses: list[ChannelAddress | None] = [channel.address for channel in self._channels]
        if not addresses:
            addresses = [None] * len(self._workers)
        self._sync.attach_tasks = [tasks.AttachBuffers(spec, mode, each, must_connect=True) for each in addresses]
        # This task does nothing itself. Sending it makes each worker run the set-up tasks that it lacks.
        self._client.run(dict.fromkeys(self._workers, EnvTask()))
        if self._channels:
            self._buffers = SharedBuffers(spec, self._channels[0].memory)
            # Under a CPU quota, spinning would use up time that the envs need, whichever CPU it is on.
            cpus = resources.cpus()
            self._client.connect(self._channels, cpus=cpus if cpus == len(os.sched_getaffinity(0)) else 0)  # type: ignore[attr-defined]

    def begin_reset(self, keywords: Mapping[int, Mapping[str, Any]]) -> None:
        """`keywords` has the arguments of `reset` for each env that is to be reset, by index."""
        frozen = {index: freeze(each, "options") for index, each in keywords.items()}
        self._next_slot = (self._slot + 1) % len(self._buffers.slots)
        self._send_reset(frozen)

    def finish_reset(self, seconds: float | None) -> tuple[Any, PackedInfos]:
        packed = self._receive_reset(seconds)
        self._keep_observations([index for index in range(self._count) if index not in self._resetting])
        self._slot = self._next_slot
        self._sync.has_started = True
        return self.observations(), packed

    def begin_step(self, actions: Any, split: Callable[[Any], Iterable[Any]]) -> None:
        """`split` makes one action per env of `actions`. It is used only if they can't go through shared memory."""
        if type(actions) is not np.ndarray and hasattr(actions, "__array__"):
            actions = np.asarray(actions)  # Rows of a tensor would make every worker import that tensor's library.
        client = self._client
        buffers = self._buffers
        client.drain()
        self._number += 1
        slot = (self._slot + 1) % len(buffers.slots)
        self._next_slot = slot
        views = buffers.actions if self._channels else None
        is_shareable = views and type(actions) is np.ndarray and actions.shape == views[0].shape
        action_type = _ACTION_TYPE_NUMBERS.get(actions.dtype) if is_shareable else None
        if action_type is not None:
            buffers.actions[action_type][...] = actions
            client.send(dict.fromkeys(self._workers, SharedStep(self._number, self._delivered, slot, action_type)))
            return
        each = copy.deepcopy(list(split(actions)))  # They may be sent after the caller has changed them.
        if len(each) != self._count:
            raise ValueError(f"step() needs one action for each of {self._count} envs, and got {len(each)}.")
        step = partial(tasks.Step, self._number, self._delivered, slot)
        client.send({worker: step(each[share.start : share.stop]) for worker, share in enumerate(self._shares)})

    def finish_step(self, seconds: float | None) -> StepBatch:
        results = self._client.receive(seconds)
        buffers = self._buffers
        packed, finals, lost = self._merge(results) if any(results) else (None, {}, {})
        rewards = buffers.rewards.copy()
        flags = buffers.flags.copy()
        terminated = flags[0]
        truncated = flags[1]
        if lost:
            rewards[list(lost)] = 0.0
            flags[:, list(lost)] = False
        ended = None
        if 1 in flags.tobytes():  # This is much quicker than `flags.any()`.
            ended = terminated | truncated
            scores = buffers.returns[ended].tolist()
            self._supervisor.monitor.add_scores([score for score in scores if not math.isnan(score)])
        if lost:
            packed = self._truncate_lost(lost, truncated, finals, packed)
            ended = terminated | truncated
        self._slot = self._next_slot
        self._delivered = self._number
        self._ended = ended
        return StepBatch(self.observations(), rewards, terminated, truncated, packed, finals)

    def observations(self) -> Any:
        """The batch that the caller was given last."""
        buffers = self._buffers
        arrays = buffers.slots[self._slot]
        if buffers.is_ragged:
            each = copy.deepcopy(list(arrays[0])) if self._copies else list(arrays[0])
            return concatenate(self._space, each, create_empty_array(self._space, self._count))  # type: ignore[arg-type]
        return buffers.flat_space.nest([array.copy() for array in arrays] if self._copies else arrays)

    def close(self) -> None:
        vars(self).pop("_buffers", None)  # Shared memory can't be unmapped while arrays point into it.
        close_all(self._channels)

    def _send_reset(self, keywords: Mapping[int, Encoded]) -> None:
        self._resetting = set(keywords)
        parts = [{index: keywords[index] for index in share if index in keywords} for share in self._shares]
        self._client.send({worker: tasks.Reset(part, self._next_slot) for worker, part in enumerate(parts)})

    def _receive_reset(self, seconds: float | None) -> PackedInfos:
        if self._ended is not None:
            self._ended[list(self._resetting)] = False
        return self._merge(self._client.receive(seconds))[0]

    def _merge(self, results: list[StepResult | None]) -> tuple[PackedInfos, Finals, dict[int, LostStep]]:
        """Copies what came in messages into the buffers, and returns all workers' infos, finals and lost steps."""
        finals = {}
        lost = {}
        for result in results:
            if result is not None:
                finals.update(result.finals)
                lost.update(result.lost)
                if result.arrays:
                    for array, rows in zip(self._buffers.unshared(self._next_slot), result.arrays):
                        array[result.written] = unpack_rows(rows, array)
        return infos.join([None if result is None else result.infos for result in results], self._sizes), finals, lost

    def _keep_observations(self, indices: list[int]) -> None:
        """Copies these envs' observations into the next slot, since their workers wrote none there."""
        for old, new in zip(self._buffers.slots[self._slot], self._buffers.slots[self._next_slot]):
            new[indices] = old[indices]

    def _truncate_lost(
        self,
        lost: dict[int, LostStep],
        truncated: np.ndarray,
        finals: Finals,
        packed: PackedInfos,
    ) -> PackedInfos:
        """Truncates each lost episode at the last observation that the caller saw, and applies the autoreset mode."""
        buffers = self._buffers
        rows = infos.unpack(packed, self._count)
        resets = {}
        self._keep_observations(list(lost))
        for index, reason in lost.items():
            if self._mode is AutoresetMode.NEXT_STEP and self._ended is not None and self._ended[index]:
                resets[index] = _NO_KEYWORDS  # Its episode had ended, so it is due for a reset anyway.
                continue
            truncated[index] = True
            if self._mode is AutoresetMode.SAME_STEP:
                last = buffers.flat_space.nest([copy.deepcopy(array[index]) for array in buffers.slots[self._slot]])
                finals[index] = (last, {reason.value: True})
                resets[index] = _NO_KEYWORDS
        if resets:
            self._send_reset(resets)
            fresh = infos.unpack(self._receive_reset(None), self._count)
            rows = [fresh[index] if index in resets else row for index, row in enumerate(rows)]
        for index, reason in lost.items():
            rows[index][reason.value] = True
        return rows
