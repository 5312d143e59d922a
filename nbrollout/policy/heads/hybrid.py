"""`Hybrid`, the head that samples Dict, Tuple and MultiBinary actions, each part from an output of its own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import Leaf
from nbrollout.engines.base import ExportOps, NetworkOutput, Tensor
from nbrollout.policy.heads.base import StochasticHead
from nbrollout.policy.heads.categorical import LOWEST_LOG_PROB, CategoricalSampler, are_logits
from nbrollout.policy.heads.distributions import Distribution, LossContext
from nbrollout.policy.heads.gaussian import DEFAULT_LOG_STD, LOG_STD, GaussianSampler
from nbrollout.policy.heads.readings import ActionOutputs, is_float_box
from nbrollout.policy.heads.samplers import Choices, EntryRule, PartChoice, Sampler, spans_of
from nbrollout.policy.normalization import RunningNorm

_ONLY_THE_MEAN = "For a Box, the network gives only the mean, and the head's log_std= sets the spread."


class Hybrid(StochasticHead):
    """A policy that samples Dict, Tuple or MultiBinary actions. Given the observation, their parts are independent.

    Args:
        net: A Keras model or a `tf.Module` with an output for each part: logits for a Discrete, a MultiDiscrete or a
            MultiBinary, and the mean for a Box. It returns a dict with the action's keys, or names its last layers
            after them; a Tuple's outputs come in its order. A softmax, or a MultiBinary's sigmoid, is read as
            probabilities. For a lone MultiBinary, an `nbr.NumpyMLP` or a table will do too.
        log_std: The log of the standard deviation of the Boxes: a number, or an array or a variable with an entry for
            each of their dimensions, in the order of the action space. The env gets the samples clipped to its bounds.
        critic: A network from an observation to one value. With it, a batch has `extras["values"]` and
            `extras["next_values"]`. It may be `net` itself, if that gives the value as its last output.
        state: For a recurrent network, one env's initial state, such as `np.zeros(32)`. The network then maps
            `[observations, state]` to `[outputs, new_state]`.
        normalize: An `nbr.RunningNorm` that scales observations before the network and the critic see them.

    Raises:
        TypeError: `net` or `critic` is no network, or another argument has the wrong type.
        ValueError: `log_std` holds NaN or infinity.

    Example:
        >>> import gymnasium, keras
        >>> actions = gymnasium.spaces.Dict(gear=gymnasium.spaces.Discrete(3), pedal=gymnasium.spaces.Box(-1, 1))
        >>> pendulum = gymnasium.make("Pendulum-v1")
        >>> env = gymnasium.wrappers.TransformAction(pendulum, lambda a: a["gear"] * a["pedal"], actions)
        >>> x = keras.Input((3,))
        >>> net = keras.Model(x, {"gear": keras.layers.Dense(3)(x), "pedal": keras.layers.Dense(1)(x)})
        >>> with nbr.RolloutPool(env, nbr.Hybrid(net), num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> batch.actions["gear"].shape, batch.actions["pedal"].shape
        ((5, 2), (5, 2, 1))
    """

    _SETTINGS = (LOG_STD,)
    _LEARNERS = "ppo or trpo"

    def __init__(
        self,
        net: Any,
        log_std: Any = DEFAULT_LOG_STD,
        *,
        critic: Any = None,
        state: Any = None,
        normalize: RunningNorm | None = None,
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        self.log_std = log_std
        self._read_settings()

    @classmethod
    def _settle(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> dict[str, Any]:
        _check_space(outputs)
        if outputs.actions.is_single:
            outputs.refuse_dict()
            order = [0]
        else:
            order = outputs.order_of_parts(lambda output, leaf: output.width == _width_of(leaf))
        groups = _outputs_by_leaf(outputs, order)
        return {"output_order": order, "from_logits": list(map(_gives_logits, groups, outputs.actions.leaves))}

    @classmethod
    def _sampler(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> Sampler:
        _check_space(outputs)
        order = settings["output_order"]
        _outputs_by_leaf(outputs, order)
        leaves = outputs.actions.leaves
        spans = spans_of([sum(outputs.widths)] if outputs.actions.is_single else outputs.widths)
        box_spans = spans_of([_width_of(leaf) if is_float_box(leaf.space) else 0 for leaf in leaves])
        # The Box-Muller transform makes each normal number from two uniform ones.
        noise_spans = spans_of([_width_of(leaf) * (2 if is_float_box(leaf.space) else 1) for leaf in leaves])
        box_size = box_spans[-1].stop
        log_std = LOG_STD.spread(settings["log_std"], (box_size,)) if box_size else np.zeros(0)
        parts = []
        for number, leaf in enumerate(leaves):
            sampler = _sampler_of(leaf, log_std[box_spans[number]], bool(settings["from_logits"][number]))
            parts.append(HybridPart(leaf, sampler, spans[order[number]], noise_spans[number], box_spans[number]))
        return HybridSampler(tuple(parts), log_std)


def _width_of(leaf: Leaf) -> int:
    """How many numbers the network must give for this part."""
    choices = Choices.of(leaf.space)
    return math.prod(leaf.shape) if choices is None else choices.width


def _check_space(outputs: ActionOutputs) -> None:
    leaves = outputs.actions.leaves
    if not leaves or not all(leaf.is_discrete or is_float_box(leaf.space) for leaf in leaves):
        raise outputs.wrong_space("actions whose parts are Discrete, MultiDiscrete, MultiBinary or a Box of floats")
    if not outputs.actions.is_single and len(outputs.each) != len(leaves):
        needed = ", ".join(f"{(None, _width_of(leaf))} for {leaf.name('action')}" for leaf in leaves)
        advice = "Give it a last layer for each."
        if len(outputs.each) > len(leaves):
            advice = f"Leave the others out. {_ONLY_THE_MEAN}"
        raise outputs.wrong_shape(f"an output for each part: {needed}", advice)


def _outputs_by_leaf(outputs: ActionOutputs, order: Sequence[int]) -> list[list[NetworkOutput]]:
    """Each leaf's outputs, checked for their size. Only a lone leaf may have several, which lie side by side."""
    groups = [outputs.each] if outputs.actions.is_single else [[outputs.each[at]] for at in order]
    for group, leaf in zip(groups, outputs.actions.leaves, strict=True):
        needed = (None, _width_of(leaf))
        choices = Choices.of(leaf.space)
        widths = tuple(output.width for output in group)
        if widths == needed[1:] or (choices is not None and widths == choices.sizes):
            continue
        if outputs.actions.is_single:
            raise outputs.wrong_shape(str(needed))
        message = (
            f"The network's output {group[0].label!r} has shape {(None, *group[0].shape)}, but "
            f"{leaf.name('action')} is {leaf.space}, for which {outputs.head_name} needs {needed}. Change the size of "
            "that layer; or, if it is meant for another part, name it after that or put the outputs in the action's "
            "order."
        )
        raise ValueError(f"{message} {_ONLY_THE_MEAN}" if is_float_box(leaf.space) else message)
    return groups


def _gives_logits(group: list[NetworkOutput], leaf: Leaf) -> bool:
    """False for probabilities, which would be sampled wrongly if they were taken for logits."""
    choices = Choices.of(leaf.space)
    output = group[0]
    if choices is not None:
        reading = are_logits(group, choices)
    elif isinstance(leaf.space, spaces.MultiBinary) and (output.is_bounded or output.is_probability):
        reading = False if output.last_operation == "Sigmoid" else None
    else:
        reading = True
    if reading is None:
        raise ValueError(
            f"The network's output {output.label!r} could be probabilities or logits for {leaf.name('action')}: it "
            f"comes from a sigmoid, a softmax or the like, but may not be the chances of {leaf.space}. Leave that "
            "activation out, so that it gives logits. To forbid a choice, make its logit -inf."
        )
    return reading


def _sampler_of(leaf: Leaf, log_std: np.ndarray, from_logits: bool) -> Sampler:
    if (choices := Choices.of(leaf.space)) is not None:
        return CategoricalSampler(choices, from_logits)
    if isinstance(leaf.space, spaces.MultiBinary):
        return SwitchSampler(leaf.shape, from_logits)
    return GaussianSampler(leaf.shape, leaf.dtype, log_std, np.exp(log_std), is_mean_last=False)


class HybridPart(NamedTuple):
    """One leaf of the action, with its own sampler and its columns in the output, in the noise and in `log_std`."""

    leaf: Leaf
    sampler: Sampler
    output: slice
    drawn: slice
    log_std: slice

    @property
    def noise(self) -> slice:
        """The columns of `drawn` that hold its noise once that is shaped. A Box's are the first half."""
        return slice(self.drawn.start, self.drawn.start + self.sampler.noise_width)


@dataclass(frozen=True)
class HybridSampler(Sampler):
    """Lets each part's sampler choose from its own columns.

    All of the noise is drawn as uniform numbers, in one row for each step. If the parts drew their own kinds, the
    numbers of a step would depend on how many steps were drawn at once.
    """

    parts: tuple[HybridPart, ...]
    log_std: np.ndarray
    has_log_probs = True

    @property
    def noise_width(self) -> int:
        return self.parts[-1].drawn.stop

    @property
    def noise_kind(self) -> tuple[object, ...]:
        return type(self), *[part.sampler.noise_kind for part in self.parts]

    @property
    def trainable_settings(self) -> dict[str, np.ndarray]:
        return {"log_std": self.log_std} if self.log_std.size else {}

    def is_ruled_out(self, output: np.ndarray) -> np.ndarray:
        """It takes no mask, but its network may apply one."""
        found = np.zeros(output.shape, bool)
        for part in self.parts:
            found[:, part.output] = part.sampler.is_ruled_out(output[:, part.output])
        return found

    def has_no_action(self, output: np.ndarray) -> np.ndarray:
        return np.any([part.sampler.has_no_action(output[:, part.output]) for part in self.parts], 0)

    def shaped(self, drawn: np.ndarray) -> np.ndarray:
        noise = np.zeros_like(drawn)
        for part in self.parts:
            uniform = drawn[..., part.drawn]
            if part.leaf.is_discrete:
                noise[..., part.noise] = part.sampler.shaped(uniform)
            else:
                radius, angle = np.split(uniform, 2, -1)
                noise[..., part.noise] = np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * np.pi * angle)
        return noise

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        return [
            part.sampler.choose(output[:, part.output], None if noise is None else noise[:, part.noise])[0]
            for part in self.parts
        ]

    def entry_rule(self, *, is_noisy: bool) -> EntryRule | None:
        (part,) = self.parts
        return part.sampler.entry_rule(is_noisy=is_noisy)

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: list[np.ndarray]) -> np.ndarray:
        total = np.zeros(len(output))
        for part, taken in zip(self.parts, actions):
            total += part.sampler.log_probs(output[:, part.output], noise[:, part.noise], [taken])
        return total

    def describe(self, output: np.ndarray) -> list[PartChoice]:
        return [
            each._replace(path=part.leaf.path)
            for part in self.parts
            for each in part.sampler.describe(output[:, part.output])
        ]

    def likeliest(self, ops: ExportOps, output: Tensor) -> list[Tensor]:
        return [part.sampler.likeliest(ops, output[:, part.output])[0] for part in self.parts]

    def distribution(self, context: LossContext, output: Tensor, settings: Mapping[str, Any]) -> Distribution:
        ops = context.ops
        log_std = ops.tensor(self.log_std)
        if self.log_std.size:  # One number, or a variable that holds one, stands for every dimension.
            log_std = ops.reshape(ops.tensor(settings["log_std"]), [-1]) + ops.zeros_like(log_std)
        parts = [
            part.sampler.distribution(context, output[:, part.output], {"log_std": log_std[part.log_std]})
            for part in self.parts
        ]
        return JointDistribution(context, parts)


class JointDistribution(Distribution):
    """Independent distributions, one for each leaf of the action."""

    def __init__(self, context: LossContext, parts: Sequence[Distribution]) -> None:
        super().__init__(context)
        self._parts = parts

    def _log_prob(self, actions: Any, name: str) -> Tensor:
        space = self._context.actions
        return sum(
            part._log_prob(space.part(actions, leaf, name), leaf.name(name))
            for part, leaf in zip(self._parts, space.leaves)
        )

    def _entropy(self) -> Tensor:
        return sum(part._entropy() for part in self._parts)

    def _kl(self, other: Self) -> Tensor:
        return sum(own._kl(others) for own, others in zip(self._parts, other._parts, strict=True))


@dataclass(frozen=True)
class SwitchSampler(Sampler):
    """Turns each switch of a MultiBinary on if its output is above its noise."""

    shape: tuple[int, ...]
    from_logits: bool

    @property
    def noise_width(self) -> int:
        return math.prod(self.shape)

    @property
    def noise_kind(self) -> tuple[object, ...]:
        return type(self), self.noise_width, self.from_logits

    def is_ruled_out(self, output: np.ndarray) -> np.ndarray:
        return output == -np.inf

    def has_no_action(self, output: np.ndarray) -> np.ndarray:
        """A switch that can't be turned on stays off."""
        return np.zeros(len(output), bool)

    def shaped(self, drawn: np.ndarray) -> np.ndarray:
        uniform = np.maximum(drawn, 2**-53)
        return np.log(uniform / (1 - uniform)) if self.from_logits else uniform

    @property
    def _even_odds(self) -> float:
        return 0.0 if self.from_logits else 0.5

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        is_on = output > (self._even_odds if noise is None else noise)
        return [is_on.astype(np.int8).reshape(-1, *self.shape)]

    def entry_rule(self, *, is_noisy: bool) -> EntryRule:
        even_odds = math.nan if is_noisy else self._even_odds
        return EntryRule(_switch_entry, np.array([(column, even_odds) for column in range(self.noise_width)]))

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: list[np.ndarray]) -> np.ndarray:
        log_off, log_on = self._log_chances(output)
        return np.where(actions[0].reshape(output.shape), log_on, log_off).sum(1)

    def _log_chances(self, output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-probabilities that each switch is off, and that it is on."""
        scores = output.astype(np.float64)
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.from_logits:
                return -np.logaddexp(0, scores), -np.logaddexp(0, -scores)
            return np.log(1 - scores), np.log(scores)

    def describe(self, output: np.ndarray) -> list[PartChoice]:
        chances = np.exp(np.stack(self._log_chances(output), 2))
        return [
            PartChoice(entry=entry, probabilities=chances[:, at]) for at, entry in enumerate(np.ndindex(self.shape))
        ]

    def likeliest(self, ops: ExportOps, output: Tensor) -> list[Tensor]:
        return [output > self._even_odds]

    def distribution(self, context: LossContext, output: Tensor, settings: Mapping[str, Any]) -> Distribution:
        ops = context.ops
        if self.from_logits:
            logits = ops.maximum(output, LOWEST_LOG_PROB)
            return SwitchDistribution(context, self.shape, -ops.softplus(logits), -ops.softplus(-logits))
        # A sigmoid rounds to 0 or 1 at its ends, where the logarithm's gradient would be NaN.
        log_off = ops.log(ops.maximum(1 - output, 1e-37))
        return SwitchDistribution(context, self.shape, log_off, ops.log(ops.maximum(output, 1e-37)))


def _switch_entry(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    column = int(settings[0])
    return 1.0 if output[column] > (noise[column] if math.isnan(settings[1]) else settings[1]) else 0.0


class SwitchDistribution(Distribution):
    """Independent Bernoulli distributions, given by the finite log-probabilities of off and on."""

    def __init__(self, context: LossContext, shape: tuple[int, ...], log_off: Tensor, log_on: Tensor) -> None:
        super().__init__(context)
        self._shape = shape
        self._log_off = log_off
        self._log_on = log_on

    def _log_prob(self, actions: Any, name: str) -> Tensor:
        ops = self._ops
        rows = self._context.rows(actions, self._shape, name, "float32")
        unless_on = ops.where(ops.equal(rows, 0.0), self._log_off, -np.inf)
        return ops.sum(ops.where(ops.equal(rows, 1.0), self._log_on, unless_on), 1)

    def _mean_of(self, if_off: Tensor, if_on: Tensor) -> Tensor:
        ops = self._ops
        return ops.sum(ops.exp(self._log_off) * if_off + ops.exp(self._log_on) * if_on, 1)

    def _entropy(self) -> Tensor:
        return -self._mean_of(self._log_off, self._log_on)

    def _kl(self, other: Self) -> Tensor:
        return self._mean_of(self._log_off - other._log_off, self._log_on - other._log_on)
