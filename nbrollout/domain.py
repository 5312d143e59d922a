"""All that the runtime is told about reinforcement learning, in the notebook and in workers: words and libraries."""

from typing import NamedTuple


class Terms(NamedTuple):
    """How an owner describes its work to the runtime, for reports and messages."""

    unit: str
    """What a worker's `completed` counter counts."""
    has_long_tasks: bool = False
    """Whether one call of the user's code may take hours, so that a quiet worker is not shown as stalled."""
    held: str = "envs"
    """What a worker closes when it stops."""
    written_at_close: str = "What an env's close() writes, such as a video,"
    """What may be incomplete if a worker is killed while it closes."""
    user_code: str = "the env or policy"
    """Where to look if a worker's memory keeps growing."""


ENV_TERMS, TASK_TERMS = Terms("steps"), Terms("tasks", has_long_tasks=True)

PRELOADED_MODULES = ("numpy.random", "gymnasium", "tensorflow", "keras", "nbrollout.rollout.tasks")
"""The fork server imports these, so that its workers spend no time or memory on them."""

VERSIONED = ("ai-edge-litert", "ale-py", "cloudpickle", "dill", "gymnasium", "keras", "mujoco", "numpy", "tensorflow")
"""A Ray node must have the notebook's version of each, or objects may not unpickle and seeds may give other data."""

SIMULATOR_BANNERS = r"A\.L\.E: Arcade|\[Powered by Stella\]"
"""Matches the lines that simulators print as they load, which are not shown."""
