"""The records that `episode_kernel` and `dense_kernel` are given. Unlike those two, this can be had without Numba."""

from typing import NamedTuple

import numpy as np

UNSURE = -1
"""Stands for the position of an action where the scores are too close to call, so that the engine must decide."""


class KernelNetwork(NamedTuple):
    """The dense network of the candidate that is playing."""

    weights: np.ndarray
    """A flat float32 vector, into which `dense_kernel.load` copies the candidate's."""
    layers: np.ndarray
    """The table from `LoadedNetwork.dense_layers`."""
    scales: np.ndarray
    """For each layer, the length of its kernel's longest column, and its largest bias. These bound the rounding."""
    scratch: np.ndarray
    """Two rows, each with 16 entries more than the widest layer. The network's input is at the start of the first."""


class KernelPolicy(NamedTuple):
    """All of a task's candidates, and the settings of their head."""

    candidates: np.ndarray
    """A flat vector of weights for each."""
    scaling: np.ndarray
    """The offset, mean, factor and limit of each entry of an observation, as four rows."""
    first_action: int
    is_masked: bool


class RunningJobs(NamedTuple):
    """Arrays with a row for each job whose episode is not over."""

    positions: np.ndarray
    """Its place among the jobs that were started together."""
    owners: np.ndarray
    """Its candidate."""
    starts: np.ndarray
    """Its `EpisodeStart`, and so its noise."""
    records: np.ndarray
    record_floats: np.ndarray
    """The same memory as `records`, for the words that hold floats."""
    observations: np.ndarray
    """Flattened."""
    masks: np.ndarray


class PlayedBlock(NamedTuple):
    """What the kernel writes in one block of steps. Each array has a row for each of the block's jobs."""

    positions: np.ndarray
    rewards: np.ndarray
    """They are 0 after an episode's end."""
    lengths: np.ndarray
    """The steps that each job has taken in this block."""
    actions: np.ndarray


class EnvCall(NamedTuple):
    """How the kernel steps an env."""

    move: int
    """The address of a `Program`'s `move`."""
    context: np.ndarray
    context_floats: np.ndarray
    """The same memory as `context`, for the words that hold floats."""


class Stretch(NamedTuple):
    """Where one call of the kernel starts, and how far it may go."""

    job: int
    choice: int
    """The position of the first step's action, or `UNSURE` if the kernel is to pick it."""
    budget: int
    """The most steps."""
