"""`Categorical`, the head that samples discrete actions from logits or probabilities."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from nbrollout.engines.base import ExportOps, NetworkOutput, Tensor, sums_to_one
from nbrollout.policy.heads.base import StochasticHead
from nbrollout.policy.heads.distributions import Distribution, LossContext
from nbrollout.policy.heads.readings import ActionOutputs
from nbrollout.policy.heads.samplers import Choices, EntryRule, PartChoice, Sampler, highest_entry, spans_of
from nbrollout.policy.heads.settings import MASK, Setting
from nbrollout.policy.normalization import RunningNorm

LOGIT_RESOLUTION = 2.0**-25
"""Logits this close have the same probability in float32. The likeliest action is then the first of them, as it is for
the same network with a softmax, and doesn't hang on noise in a bias that has hardly left zero."""
LOWEST_LOG_PROB = -1e4
"""Stands in for -inf where a log-probability is multiplied by its probability, since 0 times -inf is NaN."""


class FromLogits(Setting):
    """Whether the network gives logits. None leaves it to be read from the network."""

    name = "from_logits"
    is_users_choice = True

    def read(self, value: Any) -> bool | None:
        return None if value is None else bool(value)


class Categorical(StochasticHead):
    """A policy that samples Discrete or MultiDiscrete actions from a network's scores.

    An action whose logit is -inf, or whose probability is 0, is never taken.

    Args:
        net: A Keras, TensorFlow or PyTorch model, an `nbr.NumpyMLP` or a NumPy table, with one output per action. For
            MultiDiscrete, it gives the outputs of each part in turn.
        from_logits: True if the outputs are logits, and False if they are probabilities. By default they count as
            probabilities if the network ends in a softmax, or if they always add up to 1.
        critic: A network from an observation to one value. With it, a batch has `extras["values"]` and
            `extras["next_values"]`. It may be `net` itself, if that gives the value as its last output.
        state: For a recurrent network, one env's initial state, such as `np.zeros(32)`. The network then maps
            `[observations, state]` to `[output, new_state]`.
        normalize: An `nbr.RunningNorm` that scales observations before the network and the critic see them.
        mask: The name under which the env says which actions are legal, such as "action_mask": a key of a Dict
            observation, or else a key of `info`, or else a method of the env. No other action is then taken.

    Raises:
        TypeError: `net` or `critic` is no network, or another argument has the wrong type.

    Example:
        >>> policy = nbr.Categorical(nbr.NumpyMLP([4, 32, 2], seed=0))
        >>> with nbr.RolloutPool("CartPole-v1", policy, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> batch.actions.shape, batch.extras["log_probs"].shape
        ((5, 2), (5, 2))
    """

    _SETTINGS = (FromLogits(), MASK)
    _LEARNERS = "ppo or trpo"

    def __init__(
        self,
        net: Any,
        from_logits: bool | None = None,
        *,
        critic: Any = None,
        state: Any = None,
        normalize: RunningNorm | None = None,
        mask: str | None = None,
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        if from_logits not in (None, True, False):
            raise TypeError(f"from_logits must be True, False or None, not {from_logits!r:.80}.")
        self.from_logits = from_logits
        self.mask = MASK.read(mask)

    @classmethod
    def _settle(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> dict[str, Any]:
        choices = Choices.of(outputs.space)
        if choices is None:
            return {}
        outputs.refuse_dict()
        if settings["from_logits"] is not None or sum(outputs.widths) != choices.width:
            return {}
        from_logits = are_logits(outputs.each, choices)
        if from_logits is None:
            raise ValueError(
                "The network's output could be probabilities or logits: it comes from a sigmoid, a softmax or the "
                "like, but isn't a set of chances that add up to 1. Say which: pass from_logits=False for chances, "
                "which are then scaled to add up to 1, or from_logits=True."
            )
        return {"from_logits": from_logits}

    @classmethod
    def _sampler(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> Sampler:
        return CategoricalSampler(outputs.choices(may_be_several=True), settings["from_logits"])


def are_logits(outputs: Sequence[NetworkOutput], choices: Choices) -> bool | None:
    """Whether the outputs that score these choices are logits, and not probabilities. None if they could be either."""
    spans = choices.spans if len(outputs) == 1 else [slice(None)]
    readings = {_is_probabilities(output, spans) for output in outputs}
    if readings not in ({True}, {False}):
        return None
    return readings == {False}


def _is_probabilities(output: NetworkOutput, spans: list[slice]) -> bool | None:
    """None if it could be either."""
    if output.is_probability or output.sample is None:
        return output.is_probability
    rows = output.sample.reshape(len(output.sample), -1).astype(np.float64)
    rows = rows[np.isfinite(rows).all(1) & rows.any(1)]  # A sampled mask may rule out every action.
    if not len(rows) or rows.min() < 0:
        return False
    if not (sums_to_one(rows) or all(sums_to_one(rows[:, span]) for span in spans)):
        return None if output.is_bounded else False
    if output.has_ties or (rows != rows[0]).any():
        return True
    # A layer that starts with a kernel of zeros gives the same row for every observation, which may add up by chance.
    if output.last_operation == "Sigmoid":
        return None
    return output.is_bounded


@dataclass(frozen=True)
class CategoricalSampler(Sampler):
    """Samples by the Gumbel-max trick: the action whose logit plus Gumbel noise is highest."""

    choices: Choices
    from_logits: bool
    has_log_probs = True

    @property
    def noise_width(self) -> int:
        return self.choices.width

    @property
    def ruled_out(self) -> float:
        return -np.inf if self.from_logits else 0.0

    def argmax_of(self, *, is_noisy: bool) -> Literal["logits", "probabilities"]:
        return "logits" if self.from_logits else "probabilities"

    def has_no_action(self, output: np.ndarray) -> np.ndarray:
        return self.choices.has_empty_part(self.is_ruled_out(output))

    def shaped(self, drawn: np.ndarray) -> np.ndarray:
        """For probabilities, multiplying by the noise's exponential picks the same action as adding it to logits."""
        # This is the formula of `Generator.gumbel`, for all envs at once. A draw of 0 would give infinite noise.
        noise = np.subtract(1.0, drawn)
        np.minimum(noise, 1 - 2**-53, out=noise)
        np.negative(np.log(noise, out=noise), out=noise)
        return np.negative(np.log(noise, out=noise), out=noise) if self.from_logits else 1 / noise

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        if noise is not None:
            output = output + noise if self.from_logits else output * noise
        elif self.from_logits:
            output = self.choices.is_near_best(output, LOGIT_RESOLUTION)
        return [self.choices.best(output)]

    def entry_rule(self, *, is_noisy: bool) -> EntryRule:
        if is_noisy:
            return EntryRule(_entry_from_logits if self.from_logits else _entry_from_probabilities, self.choices.table)
        return EntryRule(_likeliest_of_logits if self.from_logits else _likeliest_of_probabilities, self.choices.table)

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: list[np.ndarray]) -> np.ndarray:
        choices = self.choices
        rows = np.arange(len(output))
        taken = actions[0] if choices.start is None else actions[0] - choices.start
        if not choices.shape:
            return self._log_probs_of_part(output, rows, taken)
        parts = zip(choices.spans, taken.reshape(len(output), -1).T)
        return sum([self._log_probs_of_part(output[:, span], rows, each) for span, each in parts], np.zeros(len(rows)))

    def _log_probs_of_part(self, output: np.ndarray, rows: np.ndarray, taken: np.ndarray) -> np.ndarray:
        # NumPy sums many short rows faster when they are stored column by column. From 8 columns on, it would then
        # round a batch's sums otherwise than a single row's, and the data would depend on the number of workers.
        scores = output.astype(np.float64, "F" if output.shape[1] < 8 else "C")
        if self.from_logits:
            scores -= np.maximum.reduce(scores, 1, keepdims=True)
            chosen = scores[rows, taken]
            totals = np.add.reduce(np.exp(scores, out=scores), 1)
            chosen -= np.log(totals, out=totals)
            return chosen
        _refuse_negative(scores)
        return np.log(scores[rows, taken] / scores.sum(1))

    def describe(self, output: np.ndarray) -> list[PartChoice]:
        parts = self.choices.parts()
        return [part._replace(probabilities=self._probabilities(output[:, span])) for span, part in parts]

    def _probabilities(self, output: np.ndarray) -> np.ndarray:
        weights = output.astype(np.float64)
        with np.errstate(invalid="ignore"):
            if self.from_logits:
                weights = np.exp(weights - weights.max(1, keepdims=True))
            _refuse_negative(weights)
            return weights / weights.sum(1, keepdims=True)

    def likeliest(self, ops: ExportOps, output: Tensor) -> list[Tensor]:
        return [self.choices.exported_best(ops, output, LOGIT_RESOLUTION if self.from_logits else 0.0)]

    def distribution(self, context: LossContext, output: Tensor, settings: Mapping[str, Any]) -> Distribution:
        return ChoiceDistribution(context, self.choices, output, from_logits=self.from_logits)


def _entry_from_logits(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    best = -math.inf
    chosen = math.nan
    for column in range(int(settings[0]), int(settings[1])):
        if output[column] + noise[column] > best:
            best = float(output[column] + noise[column])
            chosen = float(column - settings[0] + settings[2])
    return chosen


def _entry_from_probabilities(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    best = 0.0
    chosen = math.nan
    for column in range(int(settings[0]), int(settings[1])):
        if output[column] * noise[column] > best:
            best = float(output[column] * noise[column])
            chosen = float(column - settings[0] + settings[2])
    return chosen


def _likeliest_of_logits(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    highest = highest_entry(output, noise, settings)
    if math.isnan(highest):
        return highest
    near_best = output[int(highest - settings[2] + settings[0])] - LOGIT_RESOLUTION
    for column in range(int(settings[0]), int(settings[1])):
        if output[column] >= near_best:
            return column - settings[0] + settings[2]
    return highest


def _likeliest_of_probabilities(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    highest = highest_entry(output, noise, settings)
    return highest if output[int(highest - settings[2] + settings[0])] > 0 else math.nan


def _refuse_negative(probabilities: np.ndarray) -> None:
    if probabilities.min() < 0:
        raise ValueError("The network gave a negative probability. If these are logits, set from_logits=True.")


class ChoiceDistribution(Distribution):
    """A distribution over Discrete or MultiDiscrete actions, whose parts are independent."""

    def __init__(self, context: LossContext, choices: Choices, scores: Tensor, *, from_logits: bool) -> None:
        super().__init__(context)
        ops = context.ops
        if not from_logits:
            # Without the inner `where`, the gradient at a probability of zero would be NaN.
            is_zero = ops.abs(scores) < 1e-37
            scores = ops.where(is_zero, -np.inf, ops.log(ops.where(is_zero, 1.0, scores)))
        self._choices = choices
        self._parts = [ops.log_softmax(part) for part in _columns(scores, choices.spans)]

    def _log_prob(self, actions: Any, name: str) -> Tensor:
        ops = self._ops
        indices = self._context.rows(actions, self._choices.shape, name, "float64")
        if self._choices.start is not None:
            indices = indices - ops.tensor(np.ravel(self._choices.start), "float64")
        total = 0.0
        taken = _columns(indices, spans_of([1] * len(self._parts)))
        for part, index, size in zip(self._parts, taken, self._choices.sizes):
            is_taken = ops.equal(index, ops.tensor(np.arange(size), "float64"))
            log_prob = ops.sum(ops.where(is_taken, part, 0.0), 1)
            total += ops.where(ops.any(is_taken, 1), log_prob, -np.inf)
        return total

    def _entropy(self) -> Tensor:
        ops = self._ops
        return -sum(ops.sum(ops.exp(part) * ops.maximum(part, LOWEST_LOG_PROB), 1) for part in self._parts)

    def _kl(self, other: Self) -> Tensor:
        ops = self._ops
        total = 0.0
        for own, others in zip(self._parts, other._parts):
            log_ratio = ops.maximum(own, LOWEST_LOG_PROB) - ops.maximum(others, LOWEST_LOG_PROB)
            total += ops.sum(ops.exp(own) * log_ratio, 1)
        return total


def _columns(rows: Tensor, spans: Sequence[slice]) -> list[Tensor]:
    """Cuts rows into parts. A single one is left whole, since a slice and its gradient take a while to trace."""
    return [rows] if len(spans) == 1 else [rows[:, span] for span in spans]
