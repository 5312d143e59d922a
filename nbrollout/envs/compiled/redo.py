"""Has Python take a step that compiled code stopped at, and compares the results of the two."""

import ctypes
import math
from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbrollout.envs.compiled import storage
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.compiled.interface import BRANCHES, NEW_BRANCH, REWARD, TERMINATED, KernelArguments, context

if TYPE_CHECKING:
    from nbrollout.envs.compiled.compiler import Program

_GeneratorState = Mapping[str, object]
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@lru_cache(256)
def address_of(generator: np.random.Generator) -> int:
    """The address of the generator's `bitgen_t`, through which machine code draws the same numbers as Python."""
    return int(_capsule_pointer(generator.bit_generator.capsule, b"BitGenerator"))


class PythonStep(NamedTuple):
    """The results of a step that Python took. `after_reset` is the observation and info of a reset that followed."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    length: int
    after_reset: tuple[Any, dict[str, Any]] | None


class Rehearsal:
    """A copy of one env's record, on which compiled code can take steps without changing the real one."""

    def __init__(self, program: "Program", record: np.ndarray, generator: np.random.Generator) -> None:
        self._program = program
        self._record = record.copy()
        self._record[storage.GENERATOR] = address_of(generator)
        self._generator = generator
        dtype, shape = program.layout.observation
        self._observation = np.zeros(shape, dtype)
        self._mask = np.zeros(program.layout.mask_width, np.int8)

    def replay(self, actions: np.ndarray) -> None:
        """Takes steps that compiled code has taken before from this state, which is much quicker than Python."""
        actions = np.ascontiguousarray(actions)
        # The kernel reads the address of every array's elements, so even those that it won't use must be arrays.
        unused = KernelArguments._make([id(context())] * len(KernelArguments._fields))
        arguments = unused._replace(
            records=id(self._record),
            actions=id(actions),
            rows=id(self._observation),
            masks=id(self._mask),
            envs=1,
            steps=len(actions),
        )
        words = np.array(arguments)
        self._program.replay(words.ctypes.data)

    def hand_to(self, env: CompiledEnv, *, in_place: bool = True) -> None:
        """Gives the env the state that the record has reached."""
        self._program.storage.write(self._record, env, in_place=in_place)

    def step_both_ways(self, env: CompiledEnv, action: np.ndarray, *, autoreset: bool) -> PythonStep:
        """Steps an env that is in the record's state, and whose `np_random` is the generator.

        Compiled code goes first. If it takes a new branch, its results are compared with Python's. If they agree, the
        branch counts as checked, and otherwise the difference becomes the program's `fault`.
        """
        action = np.array(action)
        status, state = self._try(self._program.move, action)
        reward = float(context().view(float)[REWARD])
        has_ended = bool(context()[TERMINATED])
        found = {"the reward": reward, "the end": has_ended}
        step = self._in_python(status, state, env, lambda: env.step(action), found)
        observation, reward, terminated, truncated, info = step
        length = env._steps
        after_reset = None
        if autoreset and (terminated or truncated):
            if status <= 0:  # After a doubt, the record is in no state to go on from.
                status, state = self._try(self._program.restart)
            after_reset = self._in_python(status, state, env, env.reset, {})
        return PythonStep(
            observation=observation,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            info=info,
            length=length,
            after_reset=after_reset,
        )

    def _try(self, function: Callable[..., int], *action: np.ndarray) -> tuple[int, _GeneratorState]:
        """Runs a compiled function, and returns its status and the state in which it left the generator.

        The generator itself is put back, so that Python will draw the same numbers.
        """
        before = self._generator.bit_generator.state
        context()[BRANCHES:] = 0
        try:
            arrays = (context(), self._record, *action, self._observation, self._mask)
            status = function(*[each.ctypes.data for each in arrays])
            return status, self._generator.bit_generator.state
        finally:
            self._generator.bit_generator.state = before

    def _in_python(
        self, status: int, state: _GeneratorState, env: CompiledEnv, call: Callable[[], Any], found: dict[str, Any]
    ) -> Any:
        """Returns `call()`, which is the env's step or reset. After a new branch, it compares compiled code's results.

        `found` has the reward and the ending that compiled code gave, if this is a step.
        """
        branches = context()[BRANCHES:].copy()
        result = call()
        if status != NEW_BRANCH:
            return result
        pairs = {name: (ours, theirs) for (name, ours), theirs in zip(found.items(), result[1:3])}
        pairs["the observation"] = self._observation.ravel(), np.ravel(result[0]).astype(self._observation.dtype)
        pairs["the mask"] = self._mask, result[-1].get("action_mask", self._mask)
        pairs["the state of rng"] = str(state), str(self._generator.bit_generator.state)
        for field in self._program.storage.changed:
            pairs[f"the field {field.name}"] = (
                self._program.storage.decode(self._record, field),
                storage.value_of(env, field.name),
            )
        for name, (ours, theirs) in pairs.items():
            if not _agree(ours, theirs):
                self._program.fault = f"compiled, it gave {ours!r:.80} for {name} where Python gave {theirs!r:.80}"
                return result
        self._program.checked |= branches
        return result


def _agree(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, np.ndarray):
        return ours.dtype == theirs.dtype and np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f")
    if isinstance(ours, list | tuple | deque):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    return bool(ours == theirs) or (isinstance(ours, float | np.floating) and math.isnan(ours) and math.isnan(theirs))
