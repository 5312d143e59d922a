"""What every head's sampler provides, and the layout of discrete choices in a network's output."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from nbrollout.engines.base import ExportOps, Tensor
from nbrollout.engines.matching import Path
from nbrollout.policy.heads.distributions import Distribution, LossContext


class PartChoice(NamedTuple):
    """How one part of an action is chosen, for showing it. Each array has a row for each row of the output.

    A part is a Discrete, one entry of a MultiDiscrete or a MultiBinary, or a whole Box.
    """

    path: Path = ()
    """The way to its leaf in a Dict or Tuple action."""
    entry: tuple[int, ...] = ()
    """Its index in a MultiDiscrete or a MultiBinary."""
    start: int = 0
    """The action that the first column of `probabilities` stands for."""
    probabilities: np.ndarray | None = None
    scores: np.ndarray | None = None
    """What the network gave, if the head takes the highest of it. A masked action has -inf."""
    scores_are_values: bool = False
    mean: np.ndarray | None = None
    """The middle of a Gaussian; or, without `std`, the action itself."""
    std: np.ndarray | None = None
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    """If a sample goes through tanh, the middle and half the width of the range to which it is then stretched."""


class EntryRule(NamedTuple):
    """What `Sampler.choose` does for one entry of one action, in a form that can become machine code."""

    function: Callable[[np.ndarray, np.ndarray, np.ndarray], float]
    """Takes one env's output and noise, and the entry's settings. It gives the entry, or NaN to leave it to `choose`.

    It must round as `choose` does, and may use only what a `CompiledEnv` may, without making arrays.
    """
    settings: np.ndarray
    """A row of float64 for each entry of the action."""


class Sampler:
    """A head's arithmetic, fitted to one network and one action space. It holds only plain data, and goes to workers.

    In each method, `output` has a row per env, with all of the network's outputs side by side. A row's result must not
    depend on the other rows, or the data would depend on the number of workers.
    """

    draw: Any = staticmethod(np.random.Generator.random)
    has_log_probs = False
    persistence = 0.0
    """If `draw` gives standard normal numbers, how strongly an env's noise is correlated from one step to the next."""

    @property
    def noise_width(self) -> int:
        """How many numbers from `draw` one action takes."""
        return 0

    @property
    def noise_kind(self) -> tuple[object, ...]:
        """Noise that was drawn for one sampler, and not used, may go to another only if this is equal."""
        return type(self), self.noise_width, self.ruled_out, self.persistence > 0

    @property
    def ruled_out(self) -> float | None:
        """What a mask puts in the place of a forbidden action's output. None if the sampler can't take a mask."""
        return None

    @property
    def trainable_settings(self) -> dict[str, np.ndarray]:
        """The head's settings that a learner may train beside the network, each in the shape of its variable."""
        return {}

    def argmax_of(self, *, is_noisy: bool) -> Literal["logits", "probabilities"] | None:
        """Says whether compiled code may pick a Discrete action in `choose`'s place, as the highest of some scores.

        The scores are `output + noise` for "logits", and `output * noise` for "probabilities". None means it may not.
        """
        return None

    def entry_rule(self, *, is_noisy: bool) -> EntryRule | None:
        """For the compiled loop, over an action of one leaf. Without a rule, the head runs in the Python loop."""
        return None

    def is_ruled_out(self, output: np.ndarray) -> np.ndarray:
        """Which entries of the output forbid an action. All others must be finite."""
        return np.zeros(output.shape, bool) if self.ruled_out is None else output == self.ruled_out

    def has_no_action(self, output: np.ndarray) -> np.ndarray:
        """Which rows rule out every action, or every choice of one part of it."""
        return np.all(self.is_ruled_out(output), 1)

    def shaped(self, drawn: np.ndarray) -> np.ndarray:
        """Turns numbers from `draw` into the noise that `choose` takes, in an array of the same shape."""
        return drawn

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        """Gives the leaves of the actions as new arrays; the likeliest if `noise` is None. It runs at every step."""
        raise NotImplementedError

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: list[np.ndarray]) -> np.ndarray:
        """Runs once, after the last step, on the rows of all steps. `actions` are the leaves that `choose` gave."""
        raise NotImplementedError

    def describe(self, output: np.ndarray) -> list[PartChoice]:
        """Says what `choose` draws each part of the action from."""
        raise NotImplementedError

    def likeliest(self, ops: ExportOps, output: Tensor) -> list[Tensor]:
        """For an exported model: what `choose` gives without noise. The export sets each leaf's shape and type."""
        raise NotImplementedError

    def distribution(self, context: LossContext, output: Tensor, settings: Mapping[str, Any]) -> Distribution:
        """What `choose` samples from, for a loss. `settings` are the head's own attributes, which may be variables."""
        raise NotImplementedError

    def imitation_loss(self, context: LossContext, output: Tensor, settings: Mapping[str, Any], actions: Any) -> Tensor:
        """A loss for each row, which falls as the head comes to choose these actions."""
        return -self.distribution(context, output, settings).log_prob(actions)


@dataclass(frozen=True)
class Choices:
    """The layout of a Discrete or MultiDiscrete space's scores in a row of output: `sizes` of them for each part."""

    sizes: tuple[int, ...]
    start: np.ndarray | None
    shape: tuple[int, ...]

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "Choices | None":
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return None
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        start = np.array(space.start, np.int64) if np.any(space.start) else None
        return cls(tuple(sizes), start, tuple(map(int, space.shape or ())))

    @property
    def width(self) -> int:
        return sum(self.sizes)

    @property
    def spans(self) -> list[slice]:
        return spans_of(self.sizes)

    @cached_property
    def table(self) -> np.ndarray:
        """Settings for an `EntryRule`: each part's first column, the one after its last, and its first action."""
        return np.array([(span.start, span.stop, part.start) for span, part in self.parts()], float)

    def best(self, scores: np.ndarray) -> np.ndarray:
        if not self.shape:
            return self.actions(scores.argmax(1))
        return self.actions(np.stack([scores[:, span].argmax(1) for span in self.spans], 1))

    def is_near_best(self, scores: np.ndarray, tolerance: float) -> np.ndarray:
        """Which scores are within `tolerance` of the highest of their part."""
        if not self.shape:
            return scores >= np.maximum.reduce(scores, 1, keepdims=True) - tolerance
        parts = [scores[:, span] for span in self.spans]
        return np.concatenate([part >= part.max(1, keepdims=True) - tolerance for part in parts], 1)

    def actions(self, indices: np.ndarray) -> np.ndarray:
        indices = indices.reshape(-1, *self.shape) if self.shape else indices
        return indices if self.start is None else indices + self.start

    def has_empty_part(self, is_ruled_out: np.ndarray) -> np.ndarray:
        """Which rows rule out every choice of some part."""
        return np.any([is_ruled_out[:, span].all(1) for span in self.spans], 0)

    def exported_best(self, ops: ExportOps, scores: Tensor, tolerance: float = 0.0) -> Tensor:
        """`best` for an exported model, where the first score within `tolerance` of the highest counts as that."""
        best = ops.first_best([scores[:, span] for span in self.spans], tolerance)
        return best if self.start is None else best + self.start.ravel().astype(np.int32)

    def parts(self) -> list[tuple[slice, PartChoice]]:
        """Each part's columns, with the beginning of its description."""
        starts = np.zeros(len(self.sizes), int) if self.start is None else self.start.ravel()
        begun = [PartChoice(entry=entry, start=int(start)) for entry, start in zip(np.ndindex(self.shape), starts)]
        return list(zip(self.spans, begun))


def spans_of(widths: tuple[int, ...] | list[int]) -> list[slice]:
    """The columns of each of some arrays of these widths, once they lie side by side."""
    return [slice(end - width, end) for end, width in zip(itertools.accumulate(widths), widths)]


def given_entry(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    """The `EntryRule` that takes the output in the column of its first setting as it is."""
    return float(output[int(settings[0])])


def highest_entry(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    """`Choices.best` as an `EntryRule`."""
    first = int(settings[0])
    best = first
    for column in range(first, int(settings[1])):
        if output[column] > output[best]:
            best = column
    return best - first + settings[2] if output[best] > -math.inf else math.nan


def first_highest(scores: np.ndarray) -> np.ndarray:
    """Probabilities that put all on the first of each row's highest scores. A row that holds NaN gives NaN."""
    is_taken = np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
    return np.where(np.isnan(scores).any(1, keepdims=True), np.nan, is_taken)


def pick_allowed(allowed: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """The index of one of each row's allowed entries, chosen by a column of numbers from 0 to 1."""
    so_far = allowed.cumsum(1)
    return (so_far > uniform * so_far[:, -1:]).argmax(1)
