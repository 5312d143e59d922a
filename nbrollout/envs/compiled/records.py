"""Holds compiled envs in a worker as the records of one array, and steps them with one call."""

import copy
import ctypes
import itertools
import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.compiled.layout import Layout

_STEPS_BETWEEN_SAVES = 1024

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@lru_cache(256)
def address_of(generator: np.random.Generator) -> int:
    return int(_capsule_pointer(generator.bit_generator.capsule, b"BitGenerator"))


def as_record(layout: Layout, env: CompiledEnv, generator: np.random.Generator) -> tuple[Any, ...]:
    """The values of `OWN_FIELDS`, and then those of the env's fields."""
    own = env._steps, math.ceil(env.max_episode_steps or 0), address_of(generator), 0.0, False
    return *own, *[getattr(env, name) for name, _, _ in layout.fields]


class StepArrays(NamedTuple):
    """What a run of steps writes. Most have the shape `[steps, envs, ...]`, and those about states one row more."""

    observations: np.ndarray
    rows: np.ndarray
    """The same memory as `observations`, with each observation flattened."""
    rewards: np.ndarray
    flags: np.ndarray
    """`terminated` and `truncated`, stacked."""
    masks: np.ndarray
    next_masks: np.ndarray
    numbers: np.ndarray
    """The number that a built-in env has in its infos."""
    finals: np.ndarray
    """The last observation of each episode that was followed by a reset, flattened."""
    ends: np.ndarray
    """The step, env, return and length of each episode that ended."""
    counts: np.ndarray
    """The episodes that have ended; the env being stepped; and the latest call's finished steps."""


class EnvRecords:
    """Copies envs' fields into records, which are then ahead of the envs until `store`. Their generators are shared."""

    def __init__(self, program: Any, envs: Sequence[CompiledEnv], generators: Sequence[Any] | None = None) -> None:
        """`generators` take the place of the envs' own."""
        self.layout, self._step, self.envs = program.layout, program.step, envs
        self.generators = [env.np_random for env in envs] if generators is None else generators
        self.records: Any = np.array(list(map(partial(as_record, self.layout), envs, self.generators)), program.dtype)
        self._action_dtype = np.dtype(self.layout.action[0])
        self._steps_since_save = math.inf

    def store(self) -> None:
        """Writes the state back into the envs."""
        for env, record in zip(self.envs, self.records):
            self._write(record, env)

    def begin(self, observations: np.ndarray, flags: np.ndarray, *, autoreset: bool) -> StepArrays:
        """Sets up a run of steps into these arrays. Memory that is never written costs nothing."""
        (_, steps, count), layout = flags.shape, self.layout
        rows, most_ends = observations.reshape(steps + 1, count, -1), count * (steps if autoreset else 1)
        self.arrays = StepArrays(
            observations.reshape(steps + 1, count, *layout.observation[1]),
            rows,
            np.zeros((steps, count)),
            flags,
            np.zeros((steps + 1, count, layout.mask_width), np.int8),
            np.zeros((steps, count, layout.mask_width), np.int8),
            np.empty((steps, count)),
            np.empty((most_ends * autoreset, rows.shape[2]), rows.dtype),
            np.empty((most_ends, 4)),
            np.zeros(3, np.int64),
        )
        self._arguments = (autoreset, self.records, *self.arrays)
        if self._steps_since_save >= _STEPS_BETWEEN_SAVES:
            # `explained` starts from this state.
            self._saved = self.records.copy(), [each.bit_generator.state for each in self.generators]
            self._actions, self._steps_since_save = list[np.ndarray](), 0
        self._steps_since_save += steps
        return self.arrays

    def step(self, actions: np.ndarray, t: int, sampling: Any = None) -> int:
        """Takes a step from `t` on for each row of `actions`, and returns how many episodes have ended since `begin`.

        It keeps `actions`. With `sampling`, which `kernels.sample` describes, it fills them in as it goes.
        """
        actions = np.ascontiguousarray(actions, self._action_dtype)
        self._actions.append(actions)
        ends = self._step(t, actions, sampling, *self._arguments)
        if sampling is not None:
            self._actions[-1] = actions[: self.arrays.counts[2]]
        return ends

    def explained(self, error: BaseException) -> tuple[int, int, BaseException]:
        """For an error from `step`, gives the env's position, the step of its episode, and a better error if it can.

        Compiled code has no traceback, so that env's steps since the last save are taken again in Python.
        """
        at, (records, states) = int(self.arrays.counts[1]), self._saved
        env = self.copy_of(at, records[at], states[at])
        try:
            for actions in itertools.chain(*self._actions[:-1], self._actions[-1][: self.arrays.counts[2] + 1]):
                if any(env.step(actions[at])[2:4]):
                    env.reset()
        except Exception as in_python:
            return at, env._steps, in_python
        return at, int(self.records[at]["_steps"]), error

    def copy_of(self, at: int, record: Any, generator_state: Any) -> CompiledEnv:
        """A Python env like the one at this position, in the given state."""
        env = copy.copy(self.envs[at])
        self._write(record, env)
        env.np_random = copy.deepcopy(self.generators[at])
        env.np_random.bit_generator.state = generator_state
        return env

    def _write(self, record: Any, env: CompiledEnv) -> None:
        for name in ("_steps", *self.layout.state):
            value = record[name]
            vars(env)[name] = value.copy() if value.ndim else value.item()
