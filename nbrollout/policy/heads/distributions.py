"""What every head's differentiable distribution provides. Its formulas use only the operations that an engine gives."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from nbrollout.core.spaces import FlatSpace
from nbrollout.engines.base import Tensor, TensorOps


class LossContext(NamedTuple):
    """What a head's formulas are given, besides the network's output for some observations."""

    ops: TensorOps
    actions: FlatSpace
    lead: list[Any]
    """The sizes of the observations' leading axes. In the output, those are merged into one axis of rows."""
    value: Callable[[], Tensor]
    """Gives the critic's values for the same observations."""

    def rows(self, value: Any, shape: tuple[int, ...], name: str, dtype: str) -> Tensor:
        """Checks an argument that has an array of this shape for each observation, and gives those as flat rows."""
        rows, lead = self.ops.rows_of(value, shape, name, dtype)
        self.ops.check_same_rows(name, lead, self.lead)
        return self.ops.reshape(rows, [-1, math.prod(shape)])

    def shaped(self, rows: Tensor, *shape: int) -> Tensor:
        """Gives rows the observations' leading axes again."""
        return self.ops.reshape(rows, [*self.lead, *shape])


class Distribution:
    """What a head would sample from, for each of some observations. Results have the observations' leading axes."""

    def __init__(self, context: LossContext) -> None:
        self._context = context
        self._ops = context.ops

    def log_prob(self, actions: Any) -> Tensor:
        """The log-probability of each action, summed over its dimensions like `extras["log_probs"]`."""
        return self._context.shaped(self._log_prob(actions, "actions"))

    def entropy(self) -> Tensor:
        """The entropy of the action for each observation, in nats."""
        return self._context.shaped(self._entropy())

    def kl(self, other: Self) -> Tensor:
        """The KL divergence from this distribution to another of the same head, for the same observations."""
        if type(other) is not type(self):
            raise TypeError(f"kl takes another result of the same head's distribution(), not {other!r:.80}.")
        self._ops.check_same_rows("the other distribution", other._context.lead, self._context.lead)
        return self._context.shaped(self._kl(other))

    def value(self) -> Tensor:
        """The critic's values for the same observations. A network that is its own critic isn't run again."""
        return self._context.value()

    # A subclass writes these three. Each gives one number for each row.

    def _log_prob(self, actions: Any, name: str) -> Tensor:
        """`actions` are as the user gave them, and `name` is what errors call them."""
        raise NotImplementedError

    def _entropy(self) -> Tensor:
        raise NotImplementedError

    def _kl(self, other: Self) -> Tensor:
        raise NotImplementedError
