"""The loops that step all of a worker's compiled envs.

Python never runs them. They are translated like the libraries, but with no guards.
"""

import math
from typing import Any

import numpy as np

from nbrollout.envs.compiled.interface import (
    COLUMN,
    ENDS,
    HANDED_BACK,
    IN_PYTHON,
    NUMBER,
    PYTHON_ERROR,
    REWARD,
    ROW,
    TERMINATED,
    KernelArguments,
)
from nbrollout.envs.compiled.storage import IS_IDLE, IS_IN_PYTHON, LIMIT, RETURN, STEPS
from nbrollout.envs.compiled.translator import arrays
from nbrollout.envs.compiled.translator.builder import Builder
from nbrollout.envs.compiled.translator.calls import CallTranslator
from nbrollout.envs.compiled.translator.emitter import Word
from nbrollout.envs.compiled.translator.fields import EnvTranslator
from nbrollout.envs.compiled.translator.primitives import primitive
from nbrollout.envs.compiled.translator.values import Array, Composite, KnownObject, Scalar, Value, scalar

_DATA_OFFSET = object.__basicsize__
"""The offset at which a NumPy array keeps the address of its elements.

The kernel reads it from there, because `array.ctypes.data` would cost Python a microsecond for each array.
"""


@primitive
def _call(code: Builder, name: Scalar, *places: Array) -> Scalar:
    return scalar(int, code.call_own(name.in_python, *[each.data for each in places]))


@primitive
def _as_floats(code: Builder, words: Array) -> Array:
    return arrays.at_address(code, words.data, np.dtype(float), words.shape)


@primitive
def _copy(code: Builder, target: Array, source: Array) -> None:
    code.copy_bytes(target.data, source.data, code.multiply(arrays.size(code, source), source.dtype.itemsize))


@primitive
def _act(code: Builder, address: Scalar, arguments: Array, t: Scalar) -> Scalar:
    return scalar(int, code.call_c(address.value, arguments.data, t.value))


def _step_one(run: KernelArguments, row: int, t: int, at: int) -> int:
    record = run.records[at]
    if record[IS_IDLE]:
        _copy(run.rows[t + 1, at], run.rows[t, at])
        run.masks[t + 1, at] = 1  # Its action won't be used, but the policy must have one to choose.
        return 0
    if record[IS_IN_PYTHON]:
        return IN_PYTHON
    status = _call("move", run.context, record, run.actions[row, at], run.rows[t + 1, at], run.next_masks[t, at])
    if status:
        return status
    reward = _as_floats(run.context)[REWARD]
    total = _as_floats(record)[RETURN] + reward
    terminated = run.context[TERMINATED] != 0
    length = record[STEPS]
    truncated = length >= record[LIMIT]
    run.rewards[t, at] = reward
    if run.numbers is not None:
        run.numbers[t, at] = _as_floats(run.context)[NUMBER]
    if not (terminated or truncated):
        _as_floats(record)[RETURN] = total
        _copy(run.masks[t + 1, at], run.next_masks[t, at])
        return 0
    end = run.progress[ENDS]
    if run.autoreset:
        _copy(run.finals[end], run.rows[t + 1, at])
        status = _call("restart", run.context, record, run.rows[t + 1, at], run.masks[t + 1, at])
        if status:
            return status
    else:
        run.masks[t + 1, at] = 1
    _as_floats(record)[RETURN] = 0.0 if run.autoreset else total
    record[IS_IDLE] = not run.autoreset
    run.terminated[t, at] = terminated
    run.truncated[t, at] = truncated
    run.ends[end, 0] = t
    run.ends[end, 1] = at
    run.ends[end, 2] = length
    _as_floats(run.ends[end])[3] = total
    run.progress[ENDS] = end + 1
    return 0


def step_all(run: KernelArguments) -> int:
    """Takes steps from where `progress` says. If the result isn't 0, `progress` has the step that Python must take."""
    for row in range(run.progress[ROW], run.steps):
        t = run.first_step + row
        if run.act and run.progress[COLUMN] == 0:
            if run.progress[ENDS] >= run.most_ends:
                return 0
            status = _act(run.act, run.acting, t)
            if status:
                return 0 if status == HANDED_BACK else status
        for at in range(run.progress[COLUMN], run.envs):
            status = _step_one(run, row, t, at)
            if status:
                run.progress[COLUMN] = at
                return status
        run.progress[COLUMN] = 0
        run.progress[ROW] = row + 1
    return 0


def replay(run: KernelArguments) -> int:
    """Takes steps again that one env has taken without a doubt, and keeps nothing but its state."""
    record = run.records[0]
    for row in range(run.steps):
        if _call("move", run.context, record, run.actions[row, 0], run.rows[0, 0], run.masks[0, 0]) == PYTHON_ERROR:
            return PYTHON_ERROR
        has_ended = run.context[TERMINATED] or record[STEPS] >= record[LIMIT]
        if has_ended and _call("restart", run.context, record, run.rows[0, 0], run.masks[0, 0]) == PYTHON_ERROR:
            return PYTHON_ERROR
    return 0


def _arguments(code: EnvTranslator, address: Word) -> Composite:
    """The `KernelArguments` at `address`, with arrays that can be indexed."""
    layout = code.layout
    words = load_words(code, KernelArguments, address)
    observed, shape = layout.observation
    entries = math.prod(shape)
    # Each array's dtype and shape. With no guards, the first length is mostly not needed, and is then given as 0.
    forms: dict[str, Any] = {
        "rows": (observed, 0, words.envs, entries),
        "rewards": ("f8", 0, words.envs),
        "terminated": ("?", 0, words.envs),
        "truncated": ("?", 0, words.envs),
        "masks": ("i1", 0, words.envs, layout.mask_width),
        "next_masks": ("i1", 0, words.envs, layout.mask_width),
        "numbers": ("f8", 0, words.envs) if layout.cls._number_in_info else None,
        "finals": (observed, 0, entries),
        "ends": ("i8", 0, 4),
        "progress": ("i8", 0),
        "context": ("i8", 0),
        "records": ("i8", 0, words.record_words),
        "actions": (layout.action[0], 0, words.envs, math.prod(layout.action[1] or ())),
        "acting": ("i8", 0),
    }
    return as_arguments(code, words, forms)


def load_words(code: Builder, kind: Any, address: Word) -> Any:
    """The named tuple of this kind whose words are at `address`."""
    return kind(*[code.load(code.add(address, 8 * at)) for at in range(len(kind._fields))])


def as_arguments(code: CallTranslator, words: Any, forms: dict[str, Any]) -> Composite:
    """Makes arrays of the words that `forms` gives a dtype and a shape for, and whole numbers of the others."""
    items: list[Value] = []
    for position, (name, word) in enumerate(words._asdict().items()):
        if name not in forms:
            items.append(scalar(int, word))
        elif forms[name] is None:
            items.append(code.constant(None))
        else:
            dtype, *lengths = forms[name]
            data = code.load(code.add(word, _DATA_OFFSET))
            # Each array gets another owner, which tells an assignment that no two of them overlap.
            items.append(arrays.at_address(code, data, arrays.supported(dtype), lengths, owner=position))
    return Composite(type(words), tuple(items))


def emit_kernels(code: EnvTranslator) -> None:
    """Emits `step_all` and `replay`. Each releases Python's lock, so that the worker's other threads can answer."""
    code.is_trusted = True
    for kernel in (step_all, replay):
        with code.function(kernel.__name__, 1) as (address,):
            thread = code.call_python_api("PyEval_SaveThread")
            status = code.call(KnownObject(kernel), [_arguments(code, address)])
            code.call_python_api("PyEval_RestoreThread", thread)
            assert isinstance(status, Scalar)
            code.leave(status.value)
