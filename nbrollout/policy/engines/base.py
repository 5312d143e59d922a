"""What an engine must provide: `Engine` in the notebook, and `CompiledGraph` and `LoadedNetwork` in a worker."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from nbrollout.spaces import FlatSpace

Network = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
"""A network ready to run. It takes a batch of each part of the observation and then of the recurrent state, and
returns new arrays: its outputs, and then each part of the new state."""

NetworkChooser = Callable[[Sequence[int]], Network]
"""For several sets of weights. It is told which set each row of a batch uses, in ascending order, and returns the
network for such a batch."""

WeightLayout = tuple[tuple[int | None, int], ...]
"""How a flat vector of trainable weights is cut up. Each pair is a weight's index in the graph and its size. The index
is None for a weight that the network doesn't read at inference."""


def is_whole(layout: WeightLayout, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether a flat vector holds all of a graph's weights, which have these shapes, in their own order."""
    return [index for index, _ in layout] == list(range(len(shapes)))


def by_rows(network: Network, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs a network on each row of a batch by itself."""
    rows = [network([leaf[row : row + 1] for leaf in leaves]) for row in range(len(leaves[0]))]
    return [np.concatenate(parts) for parts in zip(*rows)]


class NetworkInput(NamedTuple):
    """One input of a network: which of the arrays given to a `Network` feeds it, and in what shape and type."""

    source: int
    shape: tuple[int, ...]
    dtype: str

    def take(self, leaves: Sequence[np.ndarray]) -> np.ndarray:
        leaf = leaves[self.source]
        return np.asarray(leaf, self.dtype).reshape(len(leaf), *self.shape)


@dataclass(frozen=True, eq=False)
class NetworkOutput:
    """One output of a network, with what its graph shows about its meaning."""

    shape: tuple[int, ...]
    """The shape of one row."""
    name: str = ""
    is_probability: bool = False
    """Whether it is a softmax, at most masked afterwards."""
    is_bounded: bool = False
    """Whether it is a sigmoid, or a softmax or the like after other arithmetic."""
    last_operation: str = ""
    sample: np.ndarray | None = field(default=None, repr=False)
    """Its values for some samples of the observation space."""
    has_ties: bool = False
    """Whether equal values are to be expected, as in a table that starts as zeros."""


class DenseLayer(NamedTuple):
    """One layer of a plain dense network. The first two are indices into the graph's weights."""

    kernel: int
    bias: int
    activation: str
    """"linear", "tanh", "relu" or "softmax"."""
    adds_bias_last: bool = False
    """Whether the engine adds the bias after the products and not before them, which rounds differently."""


class ReusableNetwork(Protocol):
    """A loaded graph that takes other weights at once, but takes a little longer for each call.

    Weights are given as flat float32 vectors, each with all of the graph's weights in their order.
    """

    def load(self, weights: np.ndarray) -> Network:
        """A network that holds until this or `load_many` is called again."""

    def load_many(self, weights: np.ndarray) -> NetworkChooser: ...


class CompiledGraph(Protocol):
    """A network's arithmetic without its weights. It is made in the notebook and sent to each worker once."""

    engine: ClassVar[str]
    """What `pool.engine` reports while it runs."""

    @property
    def dense_layers(self) -> Sequence[DenseLayer]:
        """All of the network, if it is just dense layers in a row over one vector. Otherwise it is empty."""

    def load(self, weights: Sequence[np.ndarray]) -> Network: ...

    def load_many(self, weights: Sequence[Sequence[np.ndarray]]) -> NetworkChooser: ...

    def reusable(self, shapes: Sequence[tuple[int, ...]]) -> ReusableNetwork | None:
        """For weights of these shapes. None if the graph has no such form, or none that gives the very same bits."""

    def frozen(self, weights: Sequence[np.ndarray]) -> "CompiledGraph":
        """The graph for these weights alone. Its `load` is given all of the network's weights, in their own order."""

    def to_record(self) -> dict[str, Any]:
        """A frozen graph as plain data, from which `registry.graph_from_record` makes it again."""


class LoadedNetwork(Protocol):
    """A worker's copy of one network, which updates from the notebook keep current."""

    is_batch_invariant: bool
    """Whether a row's result is sure to be the same, to the bit, in a batch of any size."""

    @property
    def max_candidates(self) -> int:
        """How many sets of weights it can run side by side in `evaluate`."""

    def network(self, calls: int, rows: int) -> Network:
        """The network with the latest weights, for about so many calls on so many rows each."""

    def apply(self, update: Any) -> None: ...

    def candidates(self, rows: np.ndarray) -> AbstractContextManager[NetworkChooser]:
        """Tries other weights for the length of a block. Each row is a flat vector of the trainable ones."""


@dataclass(frozen=True)
class NetworkUse:
    """What a network is to be used for, which an engine must know to compile it."""

    name: str
    """How errors refer to it: "The network" or "The critic"."""
    choice: str
    """The pool's `engine=` argument."""
    observations: FlatSpace
    state: Any
    """One env's initial recurrent state, or None."""
    is_critic: bool
    mask_leaves: tuple[int, ...] = ()
    """The leaves of the observation that are the head's mask. The network may take them, but need not."""

    @property
    def needed_leaves(self) -> tuple[int, ...]:
        return tuple(at for at in range(len(self.observations.leaves)) if at not in self.mask_leaves)


@dataclass(frozen=True, eq=False)
class Architecture:
    """An engine's result for one network, in the notebook. It holds for as long as only weights change."""

    engine: str
    """What `pool.engine` reports: "python", "litert" or "tensorflow"."""
    outputs: Sequence[NetworkOutput]
    graph: CompiledGraph | None = None
    """None if the workers must get the network itself, and run it in TensorFlow."""
    read_weights: Callable[[Any], Sequence[np.ndarray]] = lambda net: ()
    """Takes the network, and gives its present weights in the graph's order."""
    read_joined: Callable[[], bytes] | None = None
    """For a small float32 network, gives all of those as one run of bytes, which is quicker to compare and to send."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of the weights in `read_joined`."""
    trainable: WeightLayout = ()
    traced: Any = None
    """TensorFlow's trace of the network, if it has one."""
    reads_state: bool = False
    assumption: str | None = None
    """A warning about how the inputs were matched to the observation."""
    litert_fault: str | None = None
    """Why LiteRT can't run the network, if it was asked to."""
    find_fault: Callable[[list[np.ndarray]], str | None] = lambda inputs: None
    """Says how the graph's result for these inputs differs from the network's own, if it does."""

    @property
    def is_all_trainable(self) -> bool:
        """Whether the weights in `read_joined` are the trainable ones, and in the order of a flat vector."""
        return self.graph is not None and self.read_joined is not None and is_whole(self.trainable, self.shapes)


class Engine(Protocol):
    """Handles one kind of network in the notebook. To support a new kind, write one and list it in `registry`."""

    is_differentiable: bool
    worker_imports: tuple[str, ...]
    """The modules that workers will need if they get a graph, and so may import while they wait for it."""

    def accepts(self, net: Any) -> bool: ...

    def check_choice(self, choice: str) -> None:
        """Raises `ValueError` if the pool's `engine=` argument rules out this kind of network."""

    def trainable_weights(self, net: Any) -> list[Any]:
        """The arrays or variables themselves, in the order of a flat vector."""

    def named_weights(self, net: Any) -> list[tuple[str, Any]]:
        """All of the arrays or variables that a saved network must keep, in an order that freezing doesn't change."""

    def structure(self, net: Any, earlier: Any) -> Any:
        """A value that stays equal until the network must be compiled again. The last one may make this quicker."""

    def prepare(self, net: Any, name: str, choice: str) -> Any:
        """Does what it can before the spaces are known, and never raises. `compile` gets the result."""

    def compile(self, net: Any, use: NetworkUse, prepared: Any) -> Architecture: ...


def split_flat(vector: np.ndarray, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Cuts a flat vector up into views of these shapes."""
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    return [vector[start:end].reshape(shape) for start, end, shape in zip([0, *ends], ends, shapes)]


def assign_flat(weights: Sequence[Any], vector: np.ndarray) -> None:
    """Cuts a flat vector up, and writes the parts into these arrays or variables."""
    for weight, part in zip(weights, split_flat(vector, [each.shape for each in weights])):
        assign(weight, part)


def assign(weight: Any, value: np.ndarray) -> None:
    """Overwrites an array or a variable."""
    if isinstance(weight, np.ndarray):
        weight[...] = value
    else:
        weight.assign(value.astype(getattr(weight.dtype, "name", weight.dtype)))


def value_of(weight: Any) -> np.ndarray:
    """A copy of an array's or a variable's numbers. NumPy's files have no bfloat16, so that is widened."""
    value = np.array(weight.numpy() if hasattr(weight, "numpy") else weight)
    return value.astype(np.float32) if value.dtype.kind == "V" else value


def has_same_bits(old: np.ndarray, new: np.ndarray) -> bool:
    """Unlike `==`, this finds NaN equal to itself. A trained weight nearly always differs within its first bytes."""
    if np.may_share_memory(old, new):  # TensorFlow gives the same memory again until a variable changes.
        return True
    if old.nbytes <= 1 << 14:
        return old.tobytes() == new.tobytes()
    a, b = old.reshape(-1).view(np.uint8), new.reshape(-1).view(np.uint8)
    return a[:4096].tobytes() == b[:4096].tobytes() and bool(np.array_equal(a, b))
