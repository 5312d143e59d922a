"""The codes, memory and arguments that pass between a worker and the machine code of its compiled envs."""

import threading
from typing import Any, NamedTuple

import numpy as np

# Machine code returns 0 if all went well, the positive number of a doubt (see `translator`), or one of these.
PYTHON_ERROR = -1
"""A Python exception is set, such as a `KeyboardInterrupt`."""
NEW_BRANCH = -2
"""The step took a branch whose results haven't been compared with Python's yet."""
IN_PYTHON = -3
"""The next env has no valid record, so Python must take its step."""
HANDED_BACK = -4
"""The network's output is unusual, so Python must choose this step's actions."""

MEMORY_START, MEMORY_END, REWARD, TERMINATED, NUMBER, BRANCHES = range(6)
"""The indices of the words in the `context`. From `BRANCHES` on, there is a bit for each branch that a call took."""
BRANCH_WORDS = 64
"""How many words hold those bits. That is room for about 4,000 branches, and any further ones share bits."""

ENDS, COLUMN, ROW = range(3)
"""The indices in `progress`: how many episodes have ended, and the env and the row of `actions` to step next."""

_Argument = Any
"""In the worker, a kernel's argument is an integer. Inside the kernel, it is the array or number itself."""

_MEMORY_WORDS = 1 << 23
"""The size of the memory for the arrays and lists that a step makes. Pages that are never written cost nothing."""
_threads = threading.local()


def context() -> np.ndarray:
    """The words through which this thread's calls of machine code get their memory and give their results."""
    if not hasattr(_threads, "context"):
        memory = np.empty(_MEMORY_WORDS, np.int64)
        _threads.memory = memory  # The context holds only its address, which would not keep it alive.
        _threads.context = np.zeros(BRANCHES + BRANCH_WORDS, np.int64)
        _threads.context[MEMORY_START] = memory.ctypes.data
        _threads.context[MEMORY_END] = memory.ctypes.data + memory.nbytes
    return _threads.context


class KernelArguments(NamedTuple):
    """The arguments of a kernel, which gets them as an array of words. A NumPy array is passed as its `id`.

    `StepArrays` describes the arrays from `rows` to `progress`.
    """

    rows: _Argument = 0
    rewards: _Argument = 0
    terminated: _Argument = 0
    truncated: _Argument = 0
    masks: _Argument = 0
    next_masks: _Argument = 0
    numbers: _Argument = 0
    finals: _Argument = 0
    ends: _Argument = 0
    progress: _Argument = 0
    autoreset: _Argument = 0
    envs: _Argument = 0
    records: _Argument = 0
    record_words: _Argument = 0
    actions: _Argument = 0
    steps: _Argument = 0
    first_step: _Argument = 0
    """The step of the arrays to which the first row of `actions` belongs."""
    context: _Argument = 0
    act: _Argument = 0
    """The address of a function that fills in each row of `actions` when it is due, or 0 if they are given."""
    acting: _Argument = 0
    """The array of words that holds the `ActingArguments` for it."""
    most_ends: _Argument = 0
    """With `act`, the kernel stops once so many episodes have ended."""


class ActingArguments(NamedTuple):
    """The arguments of the machine code in `translator/acting.py`, which gets them as `KernelArguments` are given.

    Those before `code` stay the same from one run of steps to the next.
    """

    envs: _Argument
    is_in_place: _Argument
    """Whether `network` reads `inputs`. Otherwise it fetches and scales the observations itself."""
    is_scaled: _Argument
    is_noisy: _Argument
    has_mask: _Argument
    takes_masks: _Argument
    """Whether an output may rule an action out."""
    persists: _Argument
    scaling: _Argument
    numbers: _Argument
    """The output that rules an action out; and the shares of the latest and of the new noise, if that persists."""
    settings: _Argument
    bounds: _Argument
    code: _Argument = 0
    code_argument: _Argument = 0
    """The address of a C function that runs the network and fills `outputs`, and what to call it with."""
    network: _Argument = 0
    """If `code` is 0, the `id` of a Python function that does so."""
    inputs: _Argument = 0
    outputs: _Argument = 0
    rows: _Argument = 0
    terminated: _Argument = 0
    truncated: _Argument = 0
    masks: _Argument = 0
    scores: _Argument = 0
    """The masked outputs: for each step if the actions are sampled, and otherwise for the latest."""
    noise: _Argument = 0
    latest_noise: _Argument = 0
    actions: _Argument = 0
    for_envs: _Argument = 0
    """The actions as the envs get them: clipped to `bounds`, and in 64 bits."""
