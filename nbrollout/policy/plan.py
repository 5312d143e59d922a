"""Checks that a head, its network and the action space fit each other, and settles how actions will be chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout import checks
from nbrollout.policy import sampling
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


def read_log_std(log_std: Any) -> np.ndarray:
    value = np.array(log_std.numpy() if hasattr(log_std, "numpy") else log_std)
    if value.dtype.kind not in "iuf":
        raise TypeError(f"log_std must be a number, an array or a variable, not {log_std!r:.80}.")
    if not np.isfinite(value).all():
        raise ValueError(f"log_std holds NaN or infinity: {value}. If it is trained, lower the learning rate.")
    return value.astype(np.float64)


def read_epsilon(epsilon: Any) -> float:
    return checks.number("epsilon", epsilon.numpy() if hasattr(epsilon, "numpy") else epsilon, least=0, most=1)


class Fit:
    """A network's outputs beside an action space. Each method gives one head's sampler, or says what doesn't fit."""

    def __init__(self, head_name: str, outputs: Sequence[Shape], ends_in_softmax: bool, layout: Layout) -> None:
        """`outputs` are the shapes of one row of each output, the state's left out."""
        self._name, self._outputs, self._ends_in_softmax = head_name, outputs, ends_in_softmax
        self._layout, self._space = layout, layout.space
        self._widths = list(map(math.prod, outputs))

    def categorical(self, from_logits: bool | None) -> sampling.Sampler:
        is_logits = not self._ends_in_softmax if from_logits is None else bool(from_logits)
        return sampling.CategoricalSampler(self._scored_choices(may_be_several=True), is_logits)

    def epsilon_greedy(self, epsilon: Any) -> sampling.Sampler:
        return sampling.EpsilonSampler(self._scored_choices(may_be_several=False), read_epsilon(epsilon))

    def gaussian(self, own_log_std: Any, *, squashed: bool) -> sampling.Sampler:
        space, log_std, bounds = self._space, None, None
        if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
            raise self._wrong_space("a Box of floats")
        size = math.prod(space.shape)
        if self._widths not in ([size], [2 * size], [size, size]):
            raise self._misfit(f"{(None, *space.shape)} for the mean, or {(None, 2 * size)} for mean and log-std")
        if self._widths == [size]:
            given = read_log_std(own_log_std)
            if given.size not in (1, size):
                raise ValueError(
                    f"log_std has shape {given.shape}, but it must be one number or have shape {space.shape}."
                )
            log_std = np.broadcast_to(given.ravel(), size).copy()
        if squashed:
            low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
            if not space.is_bounded() or (low >= high).any():
                raise ValueError(
                    f"SquashedGaussian needs finite bounds with low < high, unlike {space}. Use nbr.Gaussian."
                )
            bounds = (high + low) / 2, (high - low) / 2
        std = None if log_std is None else np.exp(log_std)
        return sampling.GaussianSampler(space.shape, np.dtype(space.dtype), log_std, std, bounds)

    def deterministic(self) -> sampling.Sampler:
        leaves = self._layout.leaves
        widths = [sum(self._widths)] if self._layout.is_single else self._widths
        if len(widths) != len(leaves) or any(leaf.is_ragged for leaf in leaves):
            raise self._misfit("one output for each part of it, and no ragged part")
        parts, start = [], 0
        for leaf, width in zip(leaves, widths):
            choices, whole = _choices(leaf), (None, *leaf.shape)
            if choices is not None and width != sum(choices.sizes):
                if width != math.prod(leaf.shape):
                    raise self._misfit(f"{(None, sum(choices.sizes))} for scores, or {whole} for the action")
                choices = None
            elif choices is None and width != math.prod(leaf.shape):
                raise self._misfit(str(whole))
            parts.append((slice(start, start + width), leaf, choices))
            start += width
        return sampling.DeterministicSampler(tuple(parts))

    def _scored_choices(self, *, may_be_several: bool) -> sampling.Choices:
        choices = _choices(self._layout.leaves[0]) if self._layout.is_single else None
        if choices is None or (choices.shape and not may_be_several):
            raise self._wrong_space("Discrete actions")
        if tuple(self._widths) not in ((sum(choices.sizes),), choices.sizes):
            raise self._misfit(str((None, sum(choices.sizes))))
        return choices

    def _wrong_space(self, wanted: str) -> ValueError:
        space = self._space
        return ValueError(f"{self._name} is for {wanted}, but the action space is {space}. {_suggestion(space)}")

    def _misfit(self, needed: str) -> ValueError:
        shown = " and ".join(str((None, *shape)) for shape in self._outputs)
        return ValueError(
            f"The network's output has shape {shown}, but {self._name} over {self._space} needs {needed}. "
            "Change the size of its last layer."
        )


def sampler_for(head: Any, outputs: Sequence[Shape], ends_in_softmax: bool, layout: Layout) -> sampling.Sampler:
    return head._sampler(Fit(type(head).__name__, outputs, ends_in_softmax, layout))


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
