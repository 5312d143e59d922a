"""What every engine gives the worker, and what is sent to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

Network = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
"""From a batch of the observation's leaves, then the state's, to new arrays: the outputs, then the new state's."""

WeightLayout = tuple[tuple[int | None, int], ...]
"""For each stretch of a flat vector, the weight that it is (None if inference doesn't read it) and its size."""


def by_rows(network: Network, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs a network on each row of a batch by itself."""
    rows = [network([leaf[row : row + 1] for leaf in leaves]) for row in range(len(leaves[0]))]
    return [np.concatenate(parts) for parts in zip(*rows)]


class NetworkInput(NamedTuple):
    """One input of a network, and the leaf that it is made from."""

    source: int
    shape: tuple[int, ...]
    dtype: str

    def take(self, leaves: Sequence[np.ndarray]) -> np.ndarray:
        leaf = leaves[self.source]
        return np.asarray(leaf, self.dtype).reshape(len(leaf), *self.shape)


class CompiledGraph(Protocol):
    """A network without its weights."""

    def load(self, weights: Sequence[np.ndarray]) -> Network: ...

    def load_many(self, weights: Sequence[Sequence[np.ndarray]]) -> Callable[[Sequence[int]], Network]:
        """A function from which set of weights each row uses to the network for such a batch. They come sorted."""


class LoadedNetwork(Protocol):
    """A worker's copy of one network."""

    most_candidates: int
    """How many sets of weights it can run side by side."""

    @property
    def network(self) -> Network: ...

    def candidates(self, rows: np.ndarray) -> Any:
        """A context manager that gives what `CompiledGraph.load_many` does, for rows of flat trainable weights."""


@dataclass(frozen=True)
class WeightsUpdate:
    program: CompiledGraph | None
    """None if the worker has it."""
    changed: Mapping[int, np.ndarray]
    trainable: WeightLayout


@dataclass(frozen=True)
class ModelUpdate:
    """For the TensorFlow engine: a `transfer.Update` of the model itself."""

    update: Any
    signature: Any
    is_first: bool
