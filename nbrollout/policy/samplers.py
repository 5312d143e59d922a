"""Each head's arithmetic in NumPy, as a worker runs it.

A row's result never depends on the other rows of its batch, so the data doesn't depend on the number of workers.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Sampler:
    """Turns a network's output into actions.

    In each method, `output` has a row per env, with all of the network's outputs side by side.
    """

    noise_width = 0
    draw: Any = staticmethod(np.random.Generator.random)
    has_log_probs = False
    ruled_out: float | None = None
    """The output that marks an action as forbidden, if the head has such a thing."""

    def has_no_action(self, output: np.ndarray) -> np.ndarray:
        """Which rows rule out every action, or every choice of one part of it."""
        return np.any([(output[:, span] == self.ruled_out).all(1) for span in self._choice_spans()], 0)

    def _choice_spans(self) -> list[slice]:
        return [slice(None)]

    def shaped(self, drawn: np.ndarray) -> np.ndarray:
        """Turns numbers from `draw` into the noise that `choose` takes."""
        return drawn

    def choose(self, output: Any, noise: np.ndarray | None) -> list[np.ndarray]:
        """Gives the leaves of the actions; the likeliest if `noise` is None. It runs at every step."""
        raise NotImplementedError

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Runs once, after the last step, on the rows of all steps."""
        raise NotImplementedError


@dataclass(frozen=True)
class Choices:
    """The layout of a Discrete or MultiDiscrete space's scores in a row of output: `sizes` of them for each part."""

    sizes: tuple[int, ...]
    start: np.ndarray | None
    shape: tuple[int, ...]

    @classmethod
    def of(cls, space: Any) -> "Choices | None":
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return None
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        start = np.array(space.start, np.int64) if np.any(space.start) else None
        return cls(tuple(sizes), start, tuple(map(int, space.shape or ())))

    @property
    def spans(self) -> list[slice]:
        return [slice(end - size, end) for end, size in zip(itertools.accumulate(self.sizes), self.sizes)]

    def best(self, scores: np.ndarray) -> np.ndarray:
        if not self.shape:
            return self.actions(scores.argmax(1))
        return self.actions(np.stack([scores[:, span].argmax(1) for span in self.spans], 1))

    def actions(self, indices: np.ndarray) -> np.ndarray:
        indices = indices.reshape(-1, *self.shape) if self.shape else indices
        return indices if self.start is None else indices + self.start


@dataclass(frozen=True)
class CategoricalSampler(Sampler):
    """Samples by the Gumbel-max trick: the action whose logit plus Gumbel noise is highest."""

    choices: Choices
    from_logits: bool
    has_log_probs = True

    @property
    def ruled_out(self) -> float:  # type: ignore[override]
        return -np.inf if self.from_logits else 0.0

    def _choice_spans(self) -> list[slice]:
        return self.choices.spans

    @property
    def noise_width(self) -> int:  # type: ignore[override]
        return sum(self.choices.sizes)

    def shaped(self, drawn: np.ndarray) -> np.ndarray:
        """For probabilities, multiplying by the noise's exponential picks the same action as adding it to logits."""
        # This is `Generator.gumbel`'s own formula, for all envs at once. Its generator never gives exactly 0 either.
        noise = np.subtract(1.0, drawn)
        np.minimum(noise, 1 - 2**-53, out=noise)
        np.negative(np.log(noise, out=noise), out=noise)
        return np.negative(np.log(noise, out=noise), out=noise) if self.from_logits else 1 / noise

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        if noise is not None:
            output = output + noise if self.from_logits else output * noise
        return [self.choices.best(output)]

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: np.ndarray) -> np.ndarray:
        choices, rows = self.choices, np.arange(len(output))
        taken = actions if choices.start is None else actions - choices.start
        if not choices.shape:
            return self._log_probs_of_part(output, rows, taken)
        parts = zip(choices.spans, taken.reshape(len(output), -1).T)
        return sum([self._log_probs_of_part(output[:, span], rows, each) for span, each in parts], np.zeros(len(rows)))

    def _log_probs_of_part(self, output: np.ndarray, rows: np.ndarray, taken: np.ndarray) -> np.ndarray:
        # NumPy is slow to reduce many short rows, unless it can go column by column. Below 8, sums round alike.
        scores = output.astype(np.float64, "F" if output.shape[1] < 8 else "C")
        if self.from_logits:
            scores -= np.maximum.reduce(scores, 1, keepdims=True)
            return scores[rows, taken] - np.log(np.add.reduce(np.exp(scores), 1))
        if scores.min() < 0:
            raise ValueError("The network gave a negative probability. If these are logits, set from_logits=True.")
        return np.log(scores[rows, taken] / scores.sum(1))


@dataclass(frozen=True)
class GaussianSampler(Sampler):
    """Samples around a mean, and squashes the sample with tanh if it has `bounds`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    log_std: np.ndarray | None
    """None where the network gives it, after the mean."""
    std: np.ndarray | None
    bounds: tuple[np.ndarray, np.ndarray] | None
    """The middle and half the width of the Box, where tanh is stretched to it."""
    draw = staticmethod(np.random.Generator.standard_normal)
    has_log_probs = True

    @property
    def noise_width(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        sample = self._sample(output, noise)
        if self.bounds is not None:
            sample = np.tanh(sample, dtype=np.float64) * self.bounds[1] + self.bounds[0]
        return [sample.astype(self.dtype).reshape(-1, *self.shape)]

    def _sample(self, output: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        if self.std is not None:
            return output if noise is None else noise * self.std + output
        mean, log_std = output[:, : output.shape[1] // 2], output[:, output.shape[1] // 2 :]
        return mean if noise is None else noise * np.exp(log_std.astype(np.float64)) + mean

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: np.ndarray) -> np.ndarray:
        log_std = output[:, self.noise_width :].astype(np.float64) if self.log_std is None else self.log_std
        terms = -0.5 * noise**2 - log_std - _HALF_LOG_TWO_PI
        if self.bounds is not None:
            # log(1 - tanh²) in a form that stays finite where tanh rounds to 1.
            size = np.abs(self._sample(output, noise))
            terms -= 2 * (math.log(2) - size - np.log1p(np.exp(-2 * size))) + np.log(self.bounds[1])
        return terms.sum(1)


@dataclass(frozen=True)
class EpsilonSampler(Sampler):
    """Explores if a step's first uniform number is below `epsilon`, and lets its second pick the action."""

    choices: Choices
    epsilon: float
    breaks_ties: bool = False
    """Whether the greedy action is drawn from all that have the highest value, and is not always the first of them."""
    has_log_probs = True
    ruled_out = -np.inf
    noise_width = 2

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        if noise is None:
            return [self.choices.best(output)]
        explores = noise[:, 0] < self.epsilon
        if self.breaks_ties:
            allowed = np.where(explores[:, None], output > -np.inf, output == output.max(1, keepdims=True))
            return [self.choices.actions(pick_allowed(allowed, noise[:, 1:]))]
        if output.item(output.argmin()) > -np.inf:
            drawn = (noise[:, 1] * output.shape[1]).astype(np.int64)
        else:
            drawn = pick_allowed(output > -np.inf, noise[:, 1:])
        return [self.choices.actions(np.where(explores, drawn, output.argmax(1)))]

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: np.ndarray) -> np.ndarray:
        if self.breaks_ties:
            is_best, taken = output == output.max(1, keepdims=True), actions - self.choices.actions(np.zeros(1, int))
            greedy_chance = is_best[np.arange(len(output)), taken] / is_best.sum(1)
        else:
            greedy_chance = actions == self.choices.best(output)
        return np.log(self.epsilon / (output > -np.inf).sum(1) + greedy_chance * (1 - self.epsilon))


def pick_allowed(allowed: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """The index of one of each row's allowed entries, chosen by a column of numbers from 0 to 1."""
    so_far = allowed.cumsum(1)
    return (so_far > uniform * so_far[:, -1:]).argmax(1)


@dataclass(frozen=True)
class DeterministicSampler(Sampler):
    """Gives each leaf of the action space a span of the output, which holds either scores or the action itself."""

    parts: Sequence[tuple[slice, Any, Choices | None]]

    @property
    def ruled_out(self) -> float | None:  # type: ignore[override]
        return -np.inf if all(choices is not None for _, _, choices in self.parts) else None

    def _choice_spans(self) -> list[slice]:
        spans = [(part.start, span) for part, _, choices in self.parts if choices for span in choices.spans]
        return [slice(start + span.start, start + span.stop) for start, span in spans]

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        actions = []
        for span, leaf, choices in self.parts:
            part = output[:, span]
            if choices is not None:
                actions.append(choices.best(part))
            elif leaf.dtype.kind == "f":
                actions.append(part.astype(leaf.dtype).reshape(-1, *leaf.shape))
            else:
                actions.append(leaf.fit_action(part.reshape(-1, *leaf.shape), "The network's output", len(part)))
        return actions
