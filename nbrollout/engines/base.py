"""The whole protocol between an engine and the rest of the package.

    read and assign   `Engine`
    send              `Engine.compile` gives an `Architecture`, which has a `CompiledGraph`, a `ModelLoader` or both
    load              either of those gives a `Network`, which a worker holds as a `LoadedNetwork`
    differentiate     `Differentiator` and its `TensorOps`

In the signatures, `Any` is a user's network or one of its library's variables or tensors.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from nbrollout.core.spaces import FlatSpace, leaves_of
from nbrollout.core.task import WorkerStats
from nbrollout.engines.matching import Path, label_of
from nbrollout.engines.scaling import ScalingSource

_Result = TypeVar("_Result")

Network = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
"""A network ready to run. It takes a batch of each part of the observation and then of the recurrent state, and
returns new arrays: its outputs, and then each part of the new state."""

NetworkChooser = Callable[[Sequence[int]], Network]
"""For several sets of weights. It is told which set each row of a batch uses, in ascending order, and returns the
network for such a batch."""

WeightLayout = tuple[tuple[int | None, int], ...]
"""How a flat vector of trainable weights is cut up. Each pair is a weight's index in the graph and its size. The index
is None for a weight that the network doesn't read at inference."""


@dataclass(frozen=True)
class Runtime:
    """What runs a network in a worker."""

    name: str
    """What `pool.engine` reports, and what `engine=` asks for."""
    title: str
    """How messages refer to it."""
    runs_graphs: bool
    """Whether workers get a `CompiledGraph` and its weights. Otherwise they get the network itself."""
    imports: tuple[str, ...] = ()
    """The modules that workers may import while they wait for the network."""
    needs_tensorflow: bool = False
    """TensorFlow is so slow to import that the workers are then forked from a server which has done that."""

    def refusal(self, network_name: str, reason: str) -> str:
        """The form of an architecture's `graph_fault`."""
        return f"{self.title} can't run {network_name.lower()}: {reason}"


PYTHON = Runtime("python", "NumPy", runs_graphs=True)


class NetworkInput(NamedTuple):
    """One input of a network: which of the arrays given to a `Network` feeds it, and in what shape and type."""

    source: int
    shape: tuple[int, ...]
    dtype: str

    def take(self, leaves: Sequence[np.ndarray]) -> np.ndarray:
        leaf = leaves[self.source]
        return np.asarray(leaf, self.dtype).reshape(len(leaf), *self.shape)

    @classmethod
    def from_records(cls, records: Sequence[Mapping[str, Any]]) -> tuple["NetworkInput", ...]:
        return tuple(cls(int(each["source"]), tuple(map(int, each["shape"])), str(each["dtype"])) for each in records)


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
    made_positive_by: str = ""
    """An operation such as "Softplus", if it ends in one or in simple arithmetic on one, and stays above zero."""
    sample: np.ndarray | None = field(default=None, repr=False)
    """Its values for some samples of the observation space."""
    has_ties: bool = False
    """Whether equal values are to be expected, as in a table that starts as zeros."""
    path: Path = ()
    """Where it is in what the network returns."""

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        return label_of(self.path, self.name)


class DenseLayer(NamedTuple):
    """One layer of a plain dense network. The first two are indices into the graph's weights."""

    kernel: int
    bias: int
    activation: str
    """"linear", "tanh", "relu" or "softmax"."""
    adds_bias_last: bool = False
    """Whether the engine adds the bias after the products and not before them, which rounds differently."""


class MachineCall(NamedTuple):
    """The address of a C function, and the one argument to call it with."""

    address: int
    argument: int
    seconds: float
    """About how long that takes. Timing it from Python would mostly measure the way there."""


class InPlaceCall(NamedTuple):
    """Runs a network on its runtime's own float32 memory. It holds until the network is used in another way."""

    invoke: Callable[[], None]
    inputs: np.ndarray
    """Write the observations here, with a row for each."""
    outputs: np.ndarray
    """Each `invoke` overwrites these `[rows, width]`."""
    in_machine_code: MachineCall | None = None
    """How machine code can do `invoke` without Python, if it can."""


class ReusableNetwork(Protocol):
    """A loaded graph that takes other weights at once, but takes a little longer for each call.

    Weights are given as flat float32 vectors, each with all of the graph's weights in their order.
    """

    def load(self, weights: np.ndarray) -> Network:
        """A network that holds until this or `load_many` is called again."""

    def load_many(self, weights: np.ndarray) -> NetworkChooser: ...


class CompiledGraph(ABC):
    """A network's arithmetic without its weights. It is made in the notebook, and pickled for each worker once.

    A row's result must be the same, to the bit, in a batch of any size. The methods that have a body are optional.
    """

    runtime: ClassVar[Runtime]

    @abstractmethod
    def load(self, weights: Sequence[np.ndarray]) -> Network: ...

    @abstractmethod
    def to_record(self) -> dict[str, Any]:
        """A frozen graph as plain data. Its key "engine" is the graph's name in `Engine.graph_types`."""

    @classmethod
    @abstractmethod
    def from_record(cls, record: dict[str, Any]) -> "CompiledGraph":
        """The record may be a stranger's, so this must check it, and must not run the graph."""

    def frozen(self, weights: Sequence[np.ndarray]) -> "CompiledGraph":
        """The graph for these weights alone. Its `load` is given the values of all of `Engine.named_weights`."""
        return self

    def check_fit(self, weights: Sequence[np.ndarray], row: Sequence[np.ndarray], widths: Sequence[int]) -> None:
        """Raises unless a graph from a file takes this batch of one row, and gives outputs of these widths.

        This tries it, which suits only a graph that can't take more time or memory than its weights do.
        """
        if [output.size for output in self.load(weights)(row)] != list(widths):
            raise ValueError("its graph's outputs are not those that it describes")

    def check_that_it_ends(self, leaves: Sequence[np.ndarray], source: str) -> None:
        """Raises a `ValueError` if a graph from the file `source` would loop for ever on these inputs."""
        return

    def load_many(self, weights: Sequence[Sequence[np.ndarray]]) -> NetworkChooser:
        networks = [self.load(each) for each in weights]

        def choose(owners: Sequence[int]) -> Network:
            spans = [(networks[owners[span.start]], span) for span in spans_of(owners)]
            return lambda leaves: _joined([network([leaf[span] for leaf in leaves]) for network, span in spans])

        return choose

    def as_dense(self) -> Sequence[DenseLayer]:
        """All of the network, if it is just dense layers in a row over one vector. Otherwise it is empty."""
        return ()

    def reusable(self, shapes: Sequence[tuple[int, ...]]) -> ReusableNetwork | None:
        """For weights of these shapes. None if the graph has no such form, or none that gives the very same bits."""
        return None

    def as_machine_code(self, shapes: Sequence[tuple[int, ...]]) -> Callable[[np.ndarray], Network] | None:
        """Like `reusable(shapes).load`, for networks whose `in_place` has a function for the compiled loop to call."""
        return None

    @property
    def runs_in_place(self) -> bool:
        """Whether `in_place` is worth asking."""
        return bool(self.as_dense())

    def in_place(self, network: Network, rows: int) -> InPlaceCall | None:
        """Readies a network from this graph for so many rows. The result is the same object for as long as it holds."""
        return None


class ModelLoader(Protocol):
    """Runs a network itself, without a graph. It is pickled, and a worker loads again when it gets an unequal one."""

    runtime: ClassVar[Runtime]

    def load(self, net: Any) -> Network:
        """The result must follow later assignments to the network's weights."""


class LoadedNetwork(Protocol):
    """A worker's copy of one network. `LoadedGraph` and `LoadedModel` are the two kinds, and serve every engine."""

    is_batch_invariant: bool
    """Whether a row's result is sure to be the same, to the bit, in a batch of any size."""

    @property
    def max_candidates(self) -> int:
        """How many sets of weights it can run side by side in `evaluate`."""

    @property
    def runs_in_place(self) -> bool:
        """Whether `in_place` is worth asking."""

    @property
    def dense_layers(self) -> tuple[np.ndarray, bool] | None:
        """If it is dense and all trainable: its layers, and whether a softmax follows the last.

        Each has the offsets of its kernel and its bias in a flat vector, the kernel's shape, and 0, 1 or 2 for no
        activation, tanh or ReLU.
        """

    def network(self, calls: int, rows: int, *, for_machine_code: bool = False) -> Network:
        """The network with the latest weights, for about so many calls on so many rows each.

        `for_machine_code` says that the compiled loop will make those calls, in place.
        """

    def in_place(self, network: Network, shape: tuple[int, ...]) -> InPlaceCall | None:
        """For a result of `network`, and observations of this shape. If this is None, call that."""

    def candidates(self, rows: np.ndarray) -> AbstractContextManager[NetworkChooser]:
        """Tries other weights for the length of a block. Each row is a flat vector of the trainable ones."""

    def with_flat(self, row: np.ndarray) -> Network:
        """The network for one flat vector of trainable weights. It holds until another network is asked for."""


@dataclass(frozen=True)
class NetworkUse:
    """What a network is to be used for, which an engine must know to compile it."""

    name: str
    """How errors refer to it: "The network" or "The critic"."""
    wants_graph: bool
    """False if the network itself will run, because `engine=` says so or because it is for a loss."""
    observations: FlatSpace
    state: Any
    """One env's initial recurrent state as nested arrays, or None."""
    is_critic: bool
    mask_leaves: tuple[int, ...] = ()
    """The leaves of the observation that are the head's mask. The network may take them, but need not."""
    quantities: tuple[int, ...] = ()
    """The leaves that `normalize=` is to scale, unless the network needs their exact values."""

    @property
    def needed_leaves(self) -> tuple[int, ...]:
        return tuple(at for at in range(len(self.observations.leaves)) if at not in self.mask_leaves)


@dataclass(frozen=True, eq=False)
class Architecture:
    """An engine's result for one network, in the notebook. It holds for as long as only weights change.

    An engine that needs to keep more, such as a trace for losses, returns a subclass.
    """

    outputs: Sequence[NetworkOutput]
    graph: CompiledGraph | None = None
    loader: ModelLoader | None = None
    """If there is no graph, or once `find_fault` has found one, workers get the network itself and run it by this."""
    graph_fault: str | None = None
    """Why there is no graph although one was wanted, as `Runtime.refusal` words it."""
    find_fault: Callable[[list[np.ndarray]], str | None] | None = None
    """Says how the graph's result for these inputs differs from the network's own, if it does."""
    read_weights: Callable[[Any], Sequence[np.ndarray]] = lambda net: ()
    """Takes the network, and gives its present weights in the graph's order, in memory that training won't change."""
    read_joined: Callable[[], bytes] | None = None
    """For a small float32 network, gives all of those as one run of bytes, which is quicker to compare and to send."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of the weights in `read_joined`."""
    trainable: WeightLayout = ()
    found_weights: Sequence[tuple[str, Any]] = ()
    """Stands in for `Engine.named_weights` for a network that doesn't list its own."""
    reads_state: bool = False
    indices: tuple[int, ...] = ()
    """The leaves whose exact values the network needs, which `normalize=` must leave as they are."""
    mixed: tuple[int, ...] = ()
    """Those of `indices` in which it takes other columns as quantities."""

    @property
    def runtime(self) -> Runtime:
        route = self.graph or self.loader
        assert route is not None, "An architecture needs a graph or a loader."
        return route.runtime

    @property
    def is_all_trainable(self) -> bool:
        """Whether the weights in `read_joined` are the trainable ones, and in the order of a flat vector."""
        return self.graph is not None and self.read_joined is not None and is_whole(self.trainable, self.shapes)


@dataclass(frozen=True, eq=False)
class NetworkCall:
    """What a loss gives to a head's network or critic."""

    space: FlatSpace
    observations: Any
    """Raw arrays or tensors, nested like `space`, with any leading axes."""
    normalize: ScalingSource | None = None
    initial_state: Sequence[np.ndarray] = ()
    state: Any = None
    """Each row's recurrent state."""
    first: Any = None
    """If this is given, the observations are `[steps, num_envs]`, and the state is carried from step to step."""
    value_at: int | None = None
    """Which output is the value, if the network is its own critic."""
    is_critic: bool = False

    def positions(self, count: int) -> tuple[list[int], list[int]]:
        """Which of so many outputs are neither the value nor the new state, and which are the new state."""
        kept = [at for at in range(count) if at != self.value_at]
        end = len(kept) if self.is_critic else len(kept) - len(self.initial_state)
        return kept[:end], kept[end:]

    def state_parts(self, architecture: Architecture) -> list[Any]:
        """The parts of `state`, if the network reads it."""
        parts = [] if self.state is None or not architecture.reads_state else leaves_of(self.state)
        if architecture.reads_state and len(parts) != len(self.initial_state):
            raise ValueError('This head is recurrent, so it needs each row\'s state: state=batch.extras["state"].')
        return parts

    def sequence_start(
        self, ops: "TensorOps", lead: list[Any], states: Sequence[tuple[Any, list[Any]]]
    ) -> tuple[Any, list[Any]]:
        """`first` as `[steps, num_envs]`, and the first step's state. `states` are results of `rows_of`."""
        if len(lead) != 2:
            raise ValueError(
                f"With first=, the observations must be [steps, num_envs, ...], and not have {len(lead)} leading axes."
            )
        flags, first_lead = ops.rows_of(self.first, (), "first", "bool")
        ops.check_same_rows("first", first_lead, lead)
        for _, state_lead in states:
            ops.check_same_rows("state", state_lead, lead[-max(1, len(state_lead)) :])
        return ops.reshape(flags, lead), [rows[: lead[1]] for rows, _ in states]


class NetworkRun(NamedTuple):
    """What a network gave. Its tensors have the observations' leading axes, whose sizes are `lead`, merged into one."""

    action_outputs: list[tuple[Any, tuple[int, ...]]]
    """Each output that is neither the value nor the state, with the shape of one row of it."""
    value: Any
    """None unless the network gives a value."""
    states: Any
    """The recurrent state that each row started from. These keep their leading axes."""
    lead: list[Any]


Tensor = Any
"""A tensor of some engine's library."""


class ExportOps(Protocol):
    """What heads need for an exported model. Arithmetic with arrays, comparisons and slicing are the tensors' own."""

    def tanh(self, x: Tensor) -> Tensor: ...

    def first_best(self, parts: Sequence[Tensor], tolerance: float) -> Tensor:
        """For each row and each part, the index of the first score that is within `tolerance` of the highest."""


class TensorOps(Protocol):
    """The operations that heads need for their losses. Arithmetic, comparisons and slicing are the tensors' own."""

    def tensor(self, value: Any, dtype: str = "float32") -> Any:
        """Converts a number, an array, a variable or a tensor. Gradients pass through it."""

    def rows_of(self, value: Any, shape: Sequence[int], name: str, dtype: str) -> tuple[Any, list[Any]]:
        """Merges the axes of `value` in front of `shape` into one. It returns that, and the sizes that they had."""

    def check_same_rows(self, name: str, sizes: Sequence[Any], expected: Sequence[Any]) -> None:
        """Raises a `ValueError` if two lists of sizes from `rows_of` are known to differ."""

    def reshape(self, x: Any, shape: Sequence[Any]) -> Any: ...
    def concat(self, parts: Sequence[Any], axis: int) -> Any: ...
    def where(self, condition: Any, x: Any, y: Any) -> Any: ...
    def equal(self, x: Any, y: Any) -> Any: ...
    def exp(self, x: Any) -> Any: ...
    def log(self, x: Any) -> Any: ...
    def abs(self, x: Any) -> Any: ...
    def square(self, x: Any) -> Any: ...
    def tanh(self, x: Any) -> Any: ...
    def atanh(self, x: Any) -> Any: ...
    def softplus(self, x: Any) -> Any: ...
    def log_softmax(self, x: Any) -> Any: ...
    def maximum(self, x: Any, y: Any) -> Any: ...
    def clip(self, x: Any, low: Any, high: Any) -> Any: ...
    def sum(self, x: Any, axis: int, keepdims: bool = False) -> Any: ...
    def any(self, x: Any, axis: int, keepdims: bool = False) -> Any: ...
    def all(self, x: Any, axis: int, keepdims: bool = False) -> Any: ...
    def argmax(self, x: Any, axis: int) -> Any: ...
    def one_hot(self, indices: Any, count: int) -> Any: ...
    def zeros_like(self, x: Any) -> Any: ...


class Differentiator(ABC):
    """Runs networks for losses. Only a library that traces functions into graphs needs the methods that have a body."""

    ops: TensorOps

    @abstractmethod
    def run(self, architecture: Architecture, call: NetworkCall) -> NetworkRun:
        """Runs the network that was compiled, on exactly the inputs that a worker would give it."""

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls one of our own functions, which the library must not rewrite as it may the user's."""
        return function(*arguments)

    def untraced(self) -> AbstractContextManager[Any]:
        """A block that runs at once, even while the user's function is being traced."""
        return nullcontext()

    def follow(self, normalize: ScalingSource, space: FlatSpace) -> None:
        """Brings traced functions up to date with statistics that may have been edited in place."""
        return


class Engine(ABC):
    """Handles one kind of network. It holds no state, and the methods that have a body are optional."""

    subject: ClassVar[str]
    """How a message begins that is about such networks."""
    runtimes: ClassVar[tuple[Runtime, ...]]
    """What can run them. The first is tried unless `engine=` names another."""
    graph_types: ClassVar[Mapping[str, type[CompiledGraph]]] = {}
    """Its graphs, by the names that they have in policy files."""

    @abstractmethod
    def accepts(self, net: Any) -> bool:
        """This is asked about any object, and must not import the engine's library."""

    @abstractmethod
    def trainable_weights(self, net: Any) -> list[Any]:
        """The arrays or variables themselves, in the order of a flat vector."""

    @abstractmethod
    def named_weights(self, net: Any) -> list[tuple[str, Any]]:
        """All of the arrays or variables that a saved network must keep, in an order that freezing doesn't change."""

    @abstractmethod
    def structure(self, net: Any, earlier: Any) -> object:
        """A value that stays equal until the network must be compiled again. The last one may make this quicker."""

    @abstractmethod
    def compile(self, net: Any, use: NetworkUse, prepared: Any) -> Architecture: ...

    def prepare(self, net: Any, name: str) -> object:
        """Starts on a graph before the spaces are known, and never raises. `compile` gets the result, or None."""
        return None

    def is_built(self, net: Any) -> bool:
        """False for a network that makes its weights only when it is first called."""
        return True

    def layers(self, net: Any) -> list[Any]:
        """The objects whose attributes are the network's settings, which a checkpoint keeps. Outer ones come first."""
        return []

    def is_variable(self, candidate: Any) -> bool:
        """Whether it is one of the library's variables. Weights that are NumPy arrays need none of these three."""
        return False

    def read(self, variable: Any) -> np.ndarray:
        return np.array(variable)

    def write(self, variable: Any, value: np.ndarray) -> None:
        variable[...] = value

    def differentiator(self, net: Any) -> Differentiator | None:
        return None

    def is_function(self, net: Any) -> bool:
        """Whether, given as the policy without a head, it chooses the actions itself."""
        return False

    def on_arrays(self, function: Any, space: FlatSpace, stats: WorkerStats, *, batched: bool) -> Callable[[Any], Any]:
        """Readies such a function, in a worker, to take and return NumPy arrays."""
        return function

    def default_critic_arguments(self, net: Any) -> dict[str, Any] | None:
        """If the engine built this network as a default critic, the plain data from which it can do so again."""
        return None

    def rebuild_default_critic(
        self, arguments: dict[str, Any], weights: Sequence[np.ndarray], space: FlatSpace, state: Any
    ) -> Any:
        """A new critic that fits these saved weights, or None if the arguments are another engine's."""
        return None


def is_whole(layout: WeightLayout, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether a flat vector holds all of a graph's weights, which have these shapes, in their own order."""
    return [index for index, _ in layout] == list(range(len(shapes)))


def split_flat(vector: np.ndarray, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Cuts a flat vector up into views of these shapes."""
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    return [vector[start:end].reshape(shape) for start, end, shape in zip([0, *ends], ends, shapes)]


def spans_of(owners: Sequence[int]) -> list[slice]:
    """The runs of rows that use the same set of weights."""
    starts = [row for row, owner in enumerate(owners) if row == 0 or owner != owners[row - 1]]
    return list(itertools.starmap(slice, itertools.pairwise([*starts, len(owners)])))


def by_rows(network: Network, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs a network on each row of a batch by itself."""
    return _joined([network([leaf[row : row + 1] for leaf in leaves]) for row in range(len(leaves[0]))])


def _joined(results: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip(*results)]


def sums_to_one(rows: np.ndarray) -> bool:
    return bool((np.abs(rows.sum(-1) - 1) <= 2e-3).all())


def has_same_bits(old: np.ndarray, new: np.ndarray) -> bool:
    """Unlike `==`, this finds NaN equal to itself. A trained weight nearly always differs within its first bytes."""
    if np.may_share_memory(old, new):  # An engine may give the same memory again until a variable changes.
        return True
    if old.nbytes <= 1 << 14:
        return old.tobytes() == new.tobytes()
    a = old.reshape(-1).view(np.uint8)
    b = new.reshape(-1).view(np.uint8)
    return a[:4096].tobytes() == b[:4096].tobytes() and bool(np.array_equal(a, b))
