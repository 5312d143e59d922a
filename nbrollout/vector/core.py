"""A vector env's work, in neither Gymnasium's nor Stable-Baselines3's words."""

import copy
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from nbrollout.domain import ENV_TERMS
from nbrollout.envs import factories
from nbrollout.envs.group import shares
from nbrollout.envs.instances import InstanceAdvice
from nbrollout.errors import TransferError, WorkerError
from nbrollout.runtime import backends, resources
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.vector import errors, infos, tasks
from nbrollout.vector.buffers import ACTION_TYPES, BufferSpec, SharedBuffers, unpack_rows
from nbrollout.vector.channel import ShmChannel, make_lines
from nbrollout.vector.client import ReplyTimeout, StepClient
from nbrollout.vector.step_session import SharedStep
from nbrollout.vector.sync import VectorSync
from nbrollout.vector.worker import LostStep, StepResult

T = TypeVar("T")
_ACTION_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(ACTION_TYPES)}
_CLOSING_SECONDS = 60.0  # An env may still have a video to write.
_NO_KEYWORDS = tasks.freeze({}, "")


class StepBatch(NamedTuple):
    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: infos.StepInfos
    """For an env in `finals`, the reset's."""
    finals: dict[int, tuple[Any, dict[Any, Any]]]


class VectorCore:
    """Each `begin_` method is followed by its `finish_`, or else given up on; both run inside `call`."""

    def __init__(
        self,
        env_fns: Sequence[Any],
        *,
        num_workers: int | None,
        most_workers: int | None = None,
        backend: str,
        timeout: float | None,
        memory_limit: float | str | None,
        gpu: bool,
        deferred: Mapping[str, frozenset[str]] | None = None,
    ) -> None:
        backends.resolve(backend, needs_tensorflow=False)
        self.count = len(env_fns)
        env_factories = factories.env_factories(env_fns, self.count)
        self._instances = InstanceAdvice(env_fns)
        heavy = any(env_factory.needs_tensorflow for env_factory in env_factories)
        backend = backends.resolve(backend, needs_tensorflow=heavy)
        most = min(self.count, most_workers or self.count)
        self._shares = shares(
            self.count, backends.count_workers(num_workers, backend=backend, most=most, needs_tensorflow=heavy)
        )
        self._sizes = [len(share) for share in self._shares]
        self._plan = VectorSync(env_factories, self._shares, deferred or {})
        self.supervisor = Supervisor(
            self._sizes,
            self._plan.sync,
            backend=backend,
            title=factories.title(env_fns),
            terms=ENV_TERMS,
            timeout=timeout,
            memory_limit=memory_limit,
            gpu=gpu,
        )
        self._crew = StepClient(self.supervisor)
        self._lines: list[ShmChannel] = []
        weakref.finalize(self, _close_all, self._lines)
        self._owner, self._caller = os.getpid(), 0
        self._workers = range(len(self._shares))
        self._bank = self._next_bank = self._number = self._delivered = 0
        self._ended: np.ndarray | None = None
        """Which envs the caller was last told had ended, if any."""

    def call(self, name: str, body: Callable[[], T]) -> T:
        self._caller = threading.get_ident()
        try:
            result: Any = self.supervisor.call(name, partial(_unless_overdue, body))
        except WorkerError as error:
            self._instances.advise(error)
            raise errors.as_both(error) from error.__cause__
        except TransferError as error:
            self._instances.advise(error, is_sending_envs=name == "start")
            raise
        except (ValueError, AttributeError):
            if self.supervisor.closed:  # By another thread, and the pipes and the board with it.
                raise RuntimeError("The workers were closed during this call.") from None
            raise
        if result is ReplyTimeout:
            raise ReplyTimeout
        return result

    def reset(self, keywords: Mapping[int, Mapping[str, Any]]) -> tuple[Any, infos.StepInfos]:
        return self.call("reset", lambda: self.begin_reset(keywords) or self.finish_reset(None))  # type: ignore[func-returns-value]

    def step(self, actions: Any, split: Callable[[Any], Iterable[Any]]) -> StepBatch:
        return self.call("step", lambda: self.begin_step(actions, split) or self.finish_step(None))  # type: ignore[func-returns-value]

    def ask(self, verb: tasks.AttrOperation, name: str, arguments: Sequence[tuple[int, tasks.Encoded]]) -> list[Any]:
        return self.call(name, lambda: self.begin_ask(verb, name, arguments) or self.finish_ask(None))  # type: ignore[func-returns-value]

    def describe(self) -> list[tasks.EnvDescription]:
        self._crew.send(dict.fromkeys(self._workers, tasks.DescribeEnvs()))
        return [each for group in self._crew.receive() for each in group]

    def arrange(
        self, observation_space: gym.Space, action_space: gym.Space, mode: AutoresetMode, shared: bool, copies: bool
    ) -> None:
        self._space, self._mode, self._copies = observation_space, mode, copies
        blueprint = BufferSpec(observation_space, action_space, self.count, banks=2 if copies else 1)
        self._board = SharedBuffers(blueprint)
        if shared and self.supervisor.backend in ("spawn", "forkserver"):
            self._lines += make_lines(self._board.nbytes, len(self._workers))
        if self._lines:
            self._crew.send(
                {at: tasks.AttachBuffers(blueprint, mode, line.address) for at, line in enumerate(self._lines)}
            )
            if not all(self._crew.receive()):
                _close_all(self._lines)
        addresses: list[Any] = [line.address for line in self._lines] or [None] * len(self._workers)
        self._plan.arrangements = [tasks.AttachBuffers(blueprint, mode, each, must_connect=True) for each in addresses]
        self._crew.send(dict.fromkeys(self._workers, tasks.VectorSyncOnly()))
        self._crew.receive()
        if self._lines:
            self._board = SharedBuffers(blueprint, self._lines[0].memory)
            # Under a quota, watching would use up time that the envs need, whichever CPU it is on.
            cpus = resources.cpus()
            self._crew.connect(self._lines, cpus=cpus if cpus == len(os.sched_getaffinity(0)) else 0)  # type: ignore[attr-defined]

    def begin_reset(self, keywords: Mapping[int, Mapping[str, Any]]) -> None:
        frozen = {index: tasks.freeze(each, "options") for index, each in keywords.items()}
        self._next_bank = (self._bank + 1) % len(self._board.banks)
        self._send_reset(frozen)

    def finish_reset(self, seconds: float | None) -> tuple[Any, infos.StepInfos]:
        gathered = self._receive_reset(seconds)
        self._carry_over([index for index in range(self.count) if index not in self._resetting])
        self._bank, self._plan.is_under_way = self._next_bank, True
        return self.observations(), gathered

    def begin_step(self, actions: Any, split: Callable[[Any], Iterable[Any]]) -> None:
        """`split` gives one action per env."""
        if type(actions) is not np.ndarray and hasattr(actions, "__array__"):
            actions = np.asarray(actions)  # Rows of a tensor would make every worker import its library.
        crew, board = self._crew, self._board
        crew.settle()
        self._number += 1
        self._next_bank = bank = (self._bank + 1) % len(board.banks)
        if self._lines and board.actions and type(actions) is np.ndarray and actions.shape == board.actions[0].shape:
            kind = _ACTION_TYPE_NUMBERS.get(actions.dtype)
            if kind is not None:
                board.actions[kind][...] = actions
                crew.send(dict.fromkeys(self._workers, SharedStep(self._number, self._delivered, bank, kind)))
                return
        each = copy.deepcopy(list(split(actions)))  # They may leave after the caller has moved on.
        if len(each) != self.count:
            raise ValueError(f"step() needs one action for each of {self.count} envs, and got {len(each)}.")
        step = partial(tasks.Step, self._number, self._delivered, bank)
        crew.send({at: step(each[share.start : share.stop]) for at, share in enumerate(self._shares)})

    def finish_step(self, seconds: float | None) -> StepBatch:
        reports, board = self._crew.receive(seconds), self._board
        gathered, finals, gaps = self._merge(reports) if any(reports) else (None, {}, {})
        rewards, flags = board.rewards.copy(), board.flags.copy()
        terminated, truncated = flags[0], flags[1]
        if gaps:
            rewards[list(gaps)], flags[:, list(gaps)] = 0.0, False
        ended = None
        if 1 in flags.tobytes():
            ended = terminated | truncated
            self.supervisor.monitor.add_scores(board.returns[ended].tolist())
        if gaps:
            gathered = self._bridge(gaps, truncated, finals, gathered)
            ended = terminated | truncated
        self._bank, self._delivered, self._ended = self._next_bank, self._number, ended
        return StepBatch(self.observations(), rewards, terminated, truncated, gathered, finals)

    def begin_ask(self, verb: tasks.AttrOperation, name: str, arguments: Sequence[tuple[int, tasks.Encoded]]) -> None:
        self._asked_of = [next(at for at in self._workers if index in self._shares[at]) for index, _ in arguments]
        self._asks = {
            worker: tasks.EnvAttr(verb, name, [pair for pair, at in zip(arguments, self._asked_of) if at == worker])
            for worker in sorted(set(self._asked_of))
        }
        self._crew.send(self._asks)

    def finish_ask(self, seconds: float | None) -> list[Any]:
        results = dict(zip(self._asks, map(iter, self._crew.receive(seconds))))
        for worker, ask in self._asks.items():
            if ask.verb in (tasks.AttrOperation.SET_THROUGH, tasks.AttrOperation.SET_OUTERMOST):
                self._plan.remember(worker, ask)
        return [next(results[worker]) for worker in self._asked_of]

    def observations(self) -> Any:
        """The batch that the caller was given last."""
        board = self._board
        arrays = board.banks[self._bank]
        if board.is_ragged:
            each = copy.deepcopy(list(arrays[0])) if self._copies else list(arrays[0])
            return concatenate(self._space, each, create_empty_array(self._space, self.count))  # type: ignore[arg-type]
        return board.flat_space.nest([array.copy() for array in arrays] if self._copies else arrays)

    def rest(self) -> None:
        """Between calls, has the workers report back now, so that their figures are up to date."""
        if self._caller == threading.get_ident() and self._is_open and self.supervisor.monitor.progress is None:
            self._crew.rest_if_free()

    def close(self, seconds: float | None, *, is_pending: bool) -> None:
        """Gives a pending call that long to end, and then the envs that long to close."""
        grace = _CLOSING_SECONDS if seconds is None else seconds
        try:
            if grace and self._is_open:
                self._crew.rest(seconds if is_pending else min(grace, 1.0))
        finally:
            self.supervisor.close(grace=grace)
            vars(self).pop("_board", None)
            _close_all(self._lines)

    @property
    def _is_open(self) -> bool:
        return not self.supervisor.closed and self._owner == os.getpid()

    def _send_reset(self, keywords: Mapping[int, tasks.Encoded]) -> None:
        self._resetting = set(keywords)
        parts = [{index: keywords[index] for index in share if index in keywords} for share in self._shares]
        self._crew.send({at: tasks.Reset(part, self._next_bank) for at, part in enumerate(parts)})

    def _receive_reset(self, seconds: float | None) -> infos.StepInfos:
        if self._ended is not None:
            self._ended[list(self._resetting)] = False
        return self._merge(self._crew.receive(seconds))[0]

    def _merge(self, reports: list[StepResult | None]) -> tuple[infos.StepInfos, dict[int, Any], dict[int, LostStep]]:
        finals, gaps = {}, {}
        for report in reports:
            if report is not None:
                finals.update(report.finals)
                gaps.update(report.gaps)
                if report.arrays:
                    for array, rows in zip(self._board.unshared(self._next_bank), report.arrays):
                        array[report.written] = unpack_rows(rows, array)
        return infos.join([report and report.infos for report in reports], self._sizes), finals, gaps

    def _carry_over(self, indices: list[int]) -> None:
        for old, new in zip(self._board.banks[self._bank], self._board.banks[self._next_bank]):
            new[indices] = old[indices]

    def _bridge(
        self, gaps: dict[int, LostStep], truncated: np.ndarray, finals: Any, gathered: infos.StepInfos
    ) -> infos.StepInfos:
        """Ends each broken episode on the last observation that the caller saw, and resets where the mode would."""
        board, rows, resets = self._board, infos.rows(gathered, self.count), {}
        self._carry_over(list(gaps))
        for index, gap in gaps.items():
            if self._mode is AutoresetMode.NEXT_STEP and self._ended is not None and self._ended[index]:
                resets[index] = _NO_KEYWORDS  # Its episode had ended anyway.
                continue
            truncated[index] = True
            if self._mode is AutoresetMode.SAME_STEP:
                last = board.flat_space.nest([copy.deepcopy(array[index]) for array in board.banks[self._bank]])
                finals[index], resets[index] = (last, {gap.value: True}), _NO_KEYWORDS
        if resets:
            self._send_reset(resets)
            fresh = infos.rows(self._receive_reset(None), self.count)
            rows = [fresh[index] if index in resets else row for index, row in enumerate(rows)]
        for index, gap in gaps.items():
            rows[index][gap.value] = True
        return rows


def _unless_overdue(body: Callable[[], Any]) -> Any:
    """An exception would make the supervisor call off the work, and a slow env would then cost its worker."""
    try:
        return body()
    except ReplyTimeout:
        return ReplyTimeout


def _close_all(lines: list[ShmChannel]) -> None:
    while lines:
        lines.pop().close()
