"""`Deterministic`, the head that takes the best-scoring action, or the network's output itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import Leaf
from nbrollout.engines.base import ExportOps, NetworkOutput, Tensor
from nbrollout.policy.heads.base import Head
from nbrollout.policy.heads.categorical import ChoiceDistribution
from nbrollout.policy.heads.distributions import LossContext
from nbrollout.policy.heads.readings import ActionOutputs
from nbrollout.policy.heads.samplers import (
    Choices,
    EntryRule,
    PartChoice,
    Sampler,
    first_highest,
    given_entry,
    highest_entry,
    spans_of,
)
from nbrollout.policy.heads.settings import MASK
from nbrollout.policy.normalization import RunningNorm


class Deterministic(Head):
    """A policy that takes the best-scoring discrete action, or takes a network's output as the action itself.

    A pool puts a bare network in this head.

    Args:
        net: A Keras, TensorFlow or PyTorch model, an `nbr.NumpyMLP` or a table. For a Dict or Tuple action, it has an
            output per part.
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
        >>> policy = nbr.Deterministic(nbr.NumpyMLP([3, 32, 1], seed=0))
        >>> with nbr.RolloutPool("Pendulum-v1", policy, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> bool((batch.actions[0] == policy.net(batch.observations[0])).all())
        True
    """

    _SETTINGS = (MASK,)

    def __init__(
        self,
        net: Any,
        *,
        critic: Any = None,
        state: Any = None,
        normalize: RunningNorm | None = None,
        mask: str | None = None,
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        self.mask = MASK.read(mask)

    @classmethod
    def _settle(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> dict[str, Any]:
        if outputs.actions.is_single:
            outputs.refuse_dict()
            return {}
        return {"output_order": outputs.order_of_parts(_fits)}

    @classmethod
    def _sampler(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> Sampler:
        leaves = outputs.actions.leaves
        widths = [sum(outputs.widths)] if outputs.actions.is_single else outputs.widths
        if len(widths) != len(leaves) or any(leaf.is_ragged for leaf in leaves):
            raise outputs.wrong_shape("one output for each part of it, and no ragged part")
        order = [0] if outputs.actions.is_single else settings.get("output_order") or _order_in_format_1(outputs)
        spans = spans_of(widths)
        parts = []
        for leaf, at in zip(leaves, order, strict=True):
            choices = Choices.of(leaf.space)
            whole = (None, *leaf.shape)
            if choices is not None and widths[at] == choices.width:
                parts.append(LeafOutput(spans[at], leaf, choices, outputs.each[at].is_probability))
            elif widths[at] == math.prod(leaf.shape):
                parts.append(LeafOutput(spans[at], leaf, None, False))
            elif choices is not None:
                raise outputs.wrong_shape(f"{(None, choices.width)} for scores, or {whole} for the action")
            else:
                raise outputs.wrong_shape(str(whole))
        return DeterministicSampler(tuple(parts))


def _fits(output: NetworkOutput, leaf: Leaf) -> bool:
    choices = Choices.of(leaf.space)
    return output.width == math.prod(leaf.shape) or (choices is not None and output.width == choices.width)


def _order_in_format_1(outputs: ActionOutputs) -> list[int]:
    """Those files hold no `output_order`. A part has the output that is named after its key, or else the next."""
    names: list[str | int] = [output.name for output in outputs.each]
    keys = [leaf.path[-1] for leaf in outputs.actions.leaves]
    named = [names.index(key) if names.count(key) == keys.count(key) == 1 else None for key in keys]
    others = (at for at in range(len(names)) if at not in named)
    return [next(others) if at is None else at for at in named]


class LeafOutput(NamedTuple):
    """The columns of the output that give one leaf of the action."""

    span: slice
    leaf: Leaf
    choices: Choices | None
    """None if they hold the action itself, and not a score for each choice."""
    is_softmax: bool


@dataclass(frozen=True)
class DeterministicSampler(Sampler):
    """Takes each leaf of the action from its own columns of the output."""

    parts: tuple[LeafOutput, ...]

    @property
    def ruled_out(self) -> float | None:
        return -np.inf if all(part.choices is not None for part in self.parts) else None

    def argmax_of(self, *, is_noisy: bool) -> Literal["logits"] | None:
        return None if self.ruled_out is None else "logits"

    def has_no_action(self, output: np.ndarray) -> np.ndarray:
        is_ruled_out = self.is_ruled_out(output)
        empty = [part.choices.has_empty_part(is_ruled_out[:, part.span]) for part in self.parts if part.choices]
        return np.any([np.zeros(len(output), bool), *empty], 0)

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        actions = []
        for span, leaf, choices, _ in self.parts:
            part = output[:, span]
            if choices is not None:
                actions.append(choices.best(part))
            elif leaf.dtype.kind == "f":
                actions.append(part.astype(leaf.dtype).reshape(-1, *leaf.shape))
            else:
                actions.append(leaf.fit_action(part.reshape(-1, *leaf.shape), "The network's output", len(part)))
        return actions

    def entry_rule(self, *, is_noisy: bool) -> EntryRule | None:
        ((span, leaf, choices, _),) = self.parts
        if choices is not None:
            return EntryRule(highest_entry, choices.table)
        # A whole number that the network gives itself is checked against its space, which only `choose` does.
        return EntryRule(given_entry, np.arange(float(span.stop))[:, None]) if leaf.dtype.kind == "f" else None

    def describe(self, output: np.ndarray) -> list[PartChoice]:
        found = []
        for span, leaf, choices, _ in self.parts:
            if choices is None:
                found.append(PartChoice(leaf.path, mean=output[:, span].astype(np.float64)))
                continue
            for columns, part in choices.parts():
                scores = output[:, span][:, columns]
                found.append(part._replace(path=leaf.path, probabilities=first_highest(scores), scores=scores))
        return found

    def likeliest(self, ops: ExportOps, output: Tensor) -> list[Tensor]:
        return [
            output[:, span] if choices is None else choices.exported_best(ops, output[:, span])
            for span, _, choices, _ in self.parts
        ]

    def imitation_loss(self, context: LossContext, output: Tensor, settings: Mapping[str, Any], actions: Any) -> Tensor:
        """The squared error of an action that the network gives itself, and the cross-entropy of scores."""
        ops = context.ops
        total = 0.0
        for span, leaf, choices, is_softmax in self.parts:
            wanted = context.actions.part(actions, leaf, "actions")
            if choices is not None:
                # A mask has put -inf in the place of a forbidden action's score, where a probability needs 0.
                scores = ops.maximum(output[:, span], 0.0) if is_softmax else output[:, span]
                total -= ChoiceDistribution(context, choices, scores, from_logits=not is_softmax).log_prob(wanted)
                continue
            rows = context.rows(wanted, leaf.shape, leaf.name("actions"), "float32")
            if isinstance(leaf.space, spaces.Box):  # What the env got of a sampled action was clipped like this.
                rows = ops.clip(rows, ops.tensor(leaf.space.low.ravel()), ops.tensor(leaf.space.high.ravel()))
            total += context.shaped(ops.sum(ops.square(output[:, span] - rows), 1))
        return total
