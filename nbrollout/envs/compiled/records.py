"""Holds a worker's compiled envs as the records of one array, and steps them all with one call."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nbrollout.core.task import WorkerStats
from nbrollout.envs.compiled import storage
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.compiled.interface import COLUMN, ENDS, IN_PYTHON, NEW_BRANCH, ROW, KernelArguments, context
from nbrollout.envs.compiled.layout import NotCompilable
from nbrollout.envs.compiled.redo import PythonStep, Rehearsal, address_of
from nbrollout.envs.compiled.storage import IS_IDLE, IS_IN_PYTHON, RETURN

if TYPE_CHECKING:
    from nbrollout.envs.compiled.compiler import Program

_STEPS_BETWEEN_SAVES = 1024
"""The records are saved this often, which bounds the steps that must be replayed to undo a half-finished one."""
_FREE_REDOS = 200
"""Python may take this many steps before their rate counts, so that a few early doubts don't end compiled stepping."""
_STEPS_PER_REDO = 50
"""If Python has to take more than one step in this many, an env is hardly faster than if it weren't compiled."""
# The `KernelArguments` before `actions` are written once for a run of steps, and the others at every call.
_PER_RUN = struct.Struct(f"={KernelArguments._fields.index('actions')}q")
_PER_CALL = struct.Struct(f"={len(KernelArguments._fields) - KernelArguments._fields.index('actions')}q")


@dataclass
class Redos:
    """How often Python has had to take one of a worker's steps."""

    stats: WorkerStats
    allowance: float = _FREE_REDOS
    """How many more steps Python may take. Each compiled step earns a fraction of one."""
    fallback: str = ""
    """Why the worker has given up on compiled code, if it has."""


def as_records(encoded: Sequence[bytes]) -> np.ndarray:
    """An array with a row of words for each encoded env. Shorter ones are padded with zeros."""
    size = max(map(len, encoded))
    data = bytearray().join([each.ljust(size, b"\0") for each in encoded])
    return np.frombuffer(data, np.int64).reshape(len(encoded), -1)


class StepArrays(NamedTuple):
    """The arrays that a run of steps fills. Most are `[steps, envs, ...]`; `rows` and `masks` have one more row."""

    rows: np.ndarray
    """The observations, each flattened."""
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    masks: np.ndarray
    next_masks: np.ndarray
    numbers: np.ndarray
    """The number that a built-in env has in its infos."""
    finals: np.ndarray
    """The last observation of each episode that was followed by a reset, flattened."""
    ends: np.ndarray
    """The step, env and length of each episode that ended, and the bits of its return."""
    progress: np.ndarray
    """How many episodes have ended, the env that is being stepped, and how many steps the latest call has finished."""


class EnvRecords:
    """A copy of some envs' fields as records, which compiled code steps.

    The envs themselves are out of date until `store` is called, except for their generators, which the records share.

    Compiled code that stops with a doubt has left its env halfway through a step. To undo that, each record is saved
    now and then, and the actions since are kept, so that the env can be stepped up to that point again.
    """

    def __init__(self, program: "Program", envs: Sequence[CompiledEnv], redos: Redos) -> None:
        self.program = program
        self.layout = program.layout
        self.envs = envs
        self._redos = redos
        claims = program.claims()
        self.records = as_records([program.storage.encode(env, address_of(env.np_random), claims) for env in envs])
        self._action_dtype = np.dtype(self.layout.action[0])
        self._words = np.zeros(len(KernelArguments._fields), np.int64)
        self._words_address = self._words.ctypes.data
        self._causes: dict[int, str] = {}
        """For each env whose state fits no record, why not."""
        self.steps_before_redo = 0
        """When Python last took an env's step, this many steps of that env's episode had gone before."""
        self._save()

    @property
    def returns(self) -> np.ndarray:
        return self.records.view(float)[:, RETURN]

    @property
    def are_all_valid(self) -> bool:
        return not (self._causes or self._redos.fallback)

    def store(self) -> None:
        """Writes the state back into the envs."""
        for env, record in zip(self.envs, self.records):
            if not record[IS_IN_PYTHON]:
                self.program.storage.write(record, env)

    def _save(self) -> None:
        self._saved = self.records.copy()
        self._saved_generators = [env.np_random.bit_generator.state for env in self.envs]
        self._saved_at = [0] * len(self.envs)
        """For each env, how many of the kept actions its saved state has seen."""
        self._actions: list[np.ndarray] = []
        self._kept_steps = 0

    def begin(self, observations: np.ndarray, flags: np.ndarray, *, autoreset: bool) -> StepArrays:
        """Sets up a run of steps into these arrays.

        It makes room for an episode to end at every step. That is cheap, as pages that are never written cost nothing.
        """
        _, steps, count = flags.shape
        rows = observations.reshape(steps + 1, count, -1)
        most_ends = count * steps if autoreset else count
        self.arrays = StepArrays(
            rows=rows,
            rewards=np.zeros((steps, count)),
            terminated=flags[0],
            truncated=flags[1],
            masks=np.zeros((steps + 1, count, self.layout.mask_width), np.int8),
            next_masks=np.zeros((steps, count, self.layout.mask_width), np.int8),
            numbers=np.empty((steps, count)),
            finals=np.empty((most_ends if autoreset else 0, rows.shape[2]), rows.dtype),
            ends=np.empty((most_ends, 4), np.int64),
            progress=np.zeros(3, np.int64),
        )
        self._autoreset = autoreset
        self._point_at_arrays()
        return self.arrays

    def begin_again(self) -> None:
        """Sets up another run into the same arrays, whose last row becomes their first."""
        arrays = self.arrays
        arrays.rows[0] = arrays.rows[-1]
        arrays.progress.fill(0)
        if self.layout.mask_width:
            arrays.masks[0] = arrays.masks[-1]
            arrays.masks[1:] = 0
            arrays.next_masks.fill(0)

    def _point_at_arrays(self) -> None:
        """Writes the `KernelArguments` from `rows` to `record_words`, in their order."""
        arguments = *map(id, self.arrays), self._autoreset, len(self.envs), id(self.records), self.records.shape[1]
        _PER_RUN.pack_into(self._words.data, 0, *arguments)

    def step(self, actions: np.ndarray, t: int, acting: Sequence[int] | None = None) -> int:
        """Takes a step from `t` on for each row of `actions`, and returns how many episodes have ended since `begin`.

        It keeps `actions` for replaying, so the caller must not change them. If `acting` gives the last three of the
        `KernelArguments`, the kernel runs the policy and fills `actions` in as it goes. Any error is one that Python
        raised, for the env at `arrays.progress[COLUMN]`.
        """
        if self._kept_steps >= _STEPS_BETWEEN_SAVES:
            self._save()
        actions = np.ascontiguousarray(actions, self._action_dtype)
        progress = self.arrays.progress
        progress[ROW] = 0
        acting = acting or (0, id(self._words), 0)  # The kernel looks into every array, so it needs some array here.
        _PER_CALL.pack_into(self._words.data, _PER_RUN.size, id(actions), len(actions), t, id(context()), *acting)
        while status := self.program.step_all(self._words_address):
            self._redo(status, actions, t)
        ends, _, taken = progress.tolist()
        self._actions.append(actions if taken == len(actions) else actions[:taken])
        self._kept_steps += taken
        self._redos.allowance += taken * len(self.envs) / _STEPS_PER_REDO
        return ends

    def _redo(self, status: int, actions: np.ndarray, first_step: int) -> None:
        """Has Python take the step at which compiled code has stopped, and moves `progress` past it."""
        progress = self.arrays.progress
        _, at, row = progress.tolist()
        env = self.envs[at]
        stats = self._redos.stats
        stats.heartbeat += 1
        if stats.check_in_requested:
            stats.check_in()
        if status == IN_PYTHON:
            self.steps_before_redo = env._steps
            observation, reward, terminated, truncated, info = env.step(actions[row, at])
            length = env._steps
            after_reset = env.reset() if self._autoreset and (terminated or truncated) else None
            step = PythonStep(
                observation=observation,
                reward=reward,
                terminated=terminated,
                truncated=truncated,
                info=info,
                length=length,
                after_reset=after_reset,
            )
        else:
            env.np_random.bit_generator.state = self._saved_generators[at]
            rehearsal = Rehearsal(self.program, self._saved[at], env.np_random)
            own_actions = np.concatenate([each[:, at] for each in (*self._actions, actions[:row])])
            rehearsal.replay(own_actions[self._saved_at[at] :])
            rehearsal.hand_to(env)
            self.records[at, IS_IN_PYTHON] = True
            self.steps_before_redo = env._steps
            step = rehearsal.step_both_ways(env, actions[row, at], autoreset=self._autoreset)
        self._write_results(step, first_step + row, at)
        if status != NEW_BRANCH and not self._redos.fallback:
            self._redos.allowance -= 1
            if self._redos.allowance + row * len(self.envs) / _STEPS_PER_REDO < 0:
                self._redos.fallback = self.program.explain(status) if status > 0 else self._causes[at]
            if self.program.has_edited_constants():
                self._redos.fallback = "it changes a global list or array, which all envs share. Change a .copy() of it"
        self._redos.fallback = self._redos.fallback or self.program.fault
        self._load(at)
        self._saved_at[at] = self._kept_steps + row + 1
        if at + 1 < len(self.envs):
            progress[COLUMN] = at + 1
        else:
            progress[ROW] = row + 1
            progress[COLUMN] = 0

    def _write_results(self, step: PythonStep, t: int, at: int) -> None:
        """Writes the results of a step that Python took into the arrays, just as the kernel would have."""
        arrays = self.arrays
        arrays.rewards[t, at] = step.reward
        self.returns[at] += step.reward
        arrays.next_masks[t, at] = step.info.get("action_mask", 0)
        if name := self.layout.cls._number_in_info:
            arrays.numbers[t, at] = step.info[name]
        observation, info = step.after_reset or (step.observation, step.info)
        arrays.rows[t + 1, at] = np.ravel(observation)
        arrays.masks[t + 1, at] = info.get("action_mask", 0)
        if not (step.terminated or step.truncated):
            return
        arrays.terminated[t, at] = step.terminated
        arrays.truncated[t, at] = step.truncated
        end = arrays.progress[ENDS]
        arrays.ends[end] = t, at, step.length, self.records[at, RETURN]
        arrays.progress[ENDS] += 1
        if step.after_reset:
            arrays.finals[end] = np.ravel(step.observation)
            self.returns[at] = 0.0
        else:
            self.records[at, IS_IDLE] = True
            arrays.masks[t + 1, at] = 1

    def _load(self, at: int) -> None:
        """Makes a record of the env that Python has just stepped. If it fits none, Python takes its next step too."""
        env = self.envs[at]
        self.records[at, storage.STEPS] = env._steps
        if self._redos.fallback:
            self.store()
            self.records[:, IS_IN_PYTHON] = True
            return
        try:
            encoded = self.program.storage.encode(env, address_of(env.np_random), self.program.claims())
        except NotCompilable as error:
            self._causes[at] = str(error)
            return
        self._causes.pop(at, None)
        record = np.frombuffer(encoded, np.int64)
        more = len(record) - self.records.shape[1]
        if more > 0:
            self.records = np.pad(self.records, [(0, 0), (0, more)])
            self._saved = np.pad(self._saved, [(0, 0), (0, more)])
            self._point_at_arrays()
        kept = self.records[at, [RETURN, IS_IDLE]]
        self.records[at, : len(record)] = record
        self.records[at, [RETURN, IS_IDLE]] = kept
        self._saved[at] = self.records[at]
        self._saved_generators[at] = env.np_random.bit_generator.state
