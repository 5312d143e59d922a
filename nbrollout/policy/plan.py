"""Checks that a head, its network and the action space fit each other, and settles how actions will be chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.policy import heads, sampling
from nbrollout.policy.norm import Scaling
from nbrollout.spaces import Layout, Leaf, map_nested

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """A head's settings at one moment."""

    sampler: sampling.Sampler
    scalings: Sequence[Scaling] | None
    state: Any
    """The initial state of one env, nested as the user gave it."""
    actor_id: int
    """Changes when another network takes over, which can't use the state that this one left."""
    critic_reads_state: bool = False


def initial_state(state: Any) -> Any:
    if state is None:
        return None
    if isinstance(state, list | tuple) and all(np.isscalar(each) for each in state):
        state = np.asarray(state)

    def checked(part: Any) -> np.ndarray:
        array = np.array(part.numpy() if hasattr(part, "numpy") else part)
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise TypeError(f"state must be one env's initial state, such as np.zeros(32); not {state!r:.80}.")
        return array.astype(np.float32)

    return map_nested(checked, state)


def sampler_for(head: heads.Head, outputs: Sequence[Shape], softmax: bool, layout: Layout) -> sampling.Sampler:
    """`outputs` are the shapes of one row of each output, the state's left out."""
    space, name = layout.space, type(head).__name__
    width = sum(map(math.prod, outputs))

    def misfit(needed: str) -> ValueError:
        shown = " and ".join(str((None, *shape)) for shape in outputs)
        return ValueError(
            f"The network's output has shape {shown}, but {name} over {space} needs {needed}. "
            "Change the size of its last layer."
        )

    if isinstance(head, heads.Deterministic):
        return _deterministic(layout, outputs, misfit)
    if isinstance(head, heads.Gaussian | heads.SquashedGaussian):
        if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
            raise ValueError(f"{name} is for a Box of floats, but the action space is {space}. {_suggestion(space)}")
        size = math.prod(space.shape)
        if [math.prod(shape) for shape in outputs] not in ([size], [2 * size], [size, size]):
            raise misfit(f"{(None, *space.shape)} for the mean, or {(None, 2 * size)} for mean and log-std")
        return _gaussian(head, space, gives_log_std=width > size)
    choices = _choices(layout.leaves[0]) if layout.is_single else None
    if choices is None or (choices.shape and isinstance(head, heads.EpsilonGreedy)):
        raise ValueError(f"{name} is for Discrete actions, but the action space is {space}. {_suggestion(space)}")
    if tuple(map(math.prod, outputs)) not in ((sum(choices.sizes),), choices.sizes):
        raise misfit(str((None, sum(choices.sizes))))
    if isinstance(head, heads.EpsilonGreedy):
        return sampling.EpsilonSampler(choices, heads.read_epsilon(head.epsilon))
    assert isinstance(head, heads.Categorical)
    return sampling.CategoricalSampler(choices, not softmax if head.from_logits is None else bool(head.from_logits))


def _suggestion(space: Any) -> str:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "Use nbr.Categorical."
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        return "Use nbr.Gaussian or nbr.SquashedGaussian."
    return "Use nbr.Deterministic, or a function that returns the actions."


def _choices(leaf: Leaf) -> sampling.Choices | None:
    space = leaf.space
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return None
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    return sampling.Choices(tuple(sizes), np.array(space.start, np.int64) if np.any(space.start) else None, leaf.shape)


def _gaussian(head: Any, space: spaces.Box, *, gives_log_std: bool) -> sampling.Sampler:
    log_std = bounds = None
    if not gives_log_std:
        given = heads.read_log_std(head.log_std)
        if given.size not in (1, math.prod(space.shape)):
            raise ValueError(f"log_std has shape {given.shape}, but it must be one number or have shape {space.shape}.")
        log_std = np.broadcast_to(given.ravel(), math.prod(space.shape)).copy()
    if isinstance(head, heads.SquashedGaussian):
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        if not space.is_bounded() or (low >= high).any():
            raise ValueError(f"SquashedGaussian needs finite bounds with low < high, unlike {space}. Use nbr.Gaussian.")
        bounds = (high + low) / 2, (high - low) / 2
    std = None if log_std is None else np.exp(log_std)
    return sampling.GaussianSampler(space.shape, np.dtype(space.dtype), log_std, std, bounds)


def _deterministic(layout: Layout, outputs: Sequence[Shape], misfit: Any) -> sampling.Sampler:
    widths = [sum(map(math.prod, outputs))] if layout.is_single else list(map(math.prod, outputs))
    if len(widths) != len(layout.leaves) or any(leaf.is_ragged for leaf in layout.leaves):
        raise misfit("one output for each part of it, and no ragged part")
    parts, start = [], 0
    for leaf, width in zip(layout.leaves, widths):
        choices = _choices(leaf)
        if choices is not None and width != sum(choices.sizes):
            if width != math.prod(leaf.shape):
                raise misfit(f"{(None, sum(choices.sizes))} for scores, or {(None, *leaf.shape)} for the action")
            choices = None
        elif choices is None and width != math.prod(leaf.shape):
            raise misfit(str((None, *leaf.shape)))
        parts.append((slice(start, start + width), leaf, choices))
        start += width
    return sampling.DeterministicSampler(tuple(parts))
