"""`NumpyMLP`, a small network that needs no TensorFlow in the notebook or in a worker, and its engine."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from nbrollout.core import validation
from nbrollout.engines.base import (
    PYTHON,
    Architecture,
    CompiledGraph,
    DenseLayer,
    Engine,
    Network,
    NetworkChooser,
    NetworkInput,
    NetworkOutput,
    NetworkUse,
    Runtime,
)


class NumpyMLP:
    """A network of dense layers in NumPy alone. `cem` and `cma_es` can train it without TensorFlow.

    Its attribute `weights` is a list laid out as in Keras: each layer's kernel, and then its bias.

    Args:
        sizes: The width of each layer, from the input to the output, such as `[4, 32, 2]`.
        seed: Seeds the initial weights.
        activation: "tanh" or "relu". It comes after every layer but the last.

    Raises:
        ValueError: There are fewer than two sizes, a size is below 1, or the activation is another.

    Example:
        >>> net = nbr.NumpyMLP([4, 32, 2], seed=0)
        >>> net([[0.0, 0.1, 0.0, -0.1]]).shape
        (1, 2)
    """

    def __init__(self, sizes: Sequence[int], seed: int | None = None, *, activation: str = "tanh") -> None:
        if not hasattr(sizes, "__len__") or len(sizes) < 2:
            raise ValueError(f"sizes runs from input to output, such as [4, 32, 2]; {sizes!r} has fewer than two.")
        self.sizes = tuple(validation.count("Each of sizes", size) for size in sizes)
        self.activation = validation.choice("activation", activation, ("tanh", "relu"))
        rng = np.random.default_rng(seed)
        self.weights: list[np.ndarray] = []
        for inputs, outputs in itertools.pairwise(self.sizes):
            glorot = np.sqrt(6 / (inputs + outputs))
            self.weights.append(rng.uniform(-glorot, glorot, (inputs, outputs)).astype("f4"))
            self.weights.append(np.zeros(outputs, "f4"))

    def __call__(self, observations: Any) -> np.ndarray:
        """Runs the network.

        Args:
            observations: A batch with `sizes[0]` numbers in each row.

        Returns:
            A float32 array of shape `(rows, sizes[-1])`.

        Raises:
            ValueError: The input has another shape.
        """
        rows = np.asarray(observations, np.float32)
        if rows.ndim < 2 or np.prod(rows.shape[1:]) != self.sizes[0]:
            raise ValueError(f"This network takes a batch of shape (n, {self.sizes[0]}), not {rows.shape}.")
        return MlpGraph(self.sizes[0], self.activation).load(self.get_weights())([rows])[0]

    def get_weights(self) -> list[np.ndarray]:
        """Copies the weights.

        Returns:
            Each layer's kernel and then its bias, as Keras's `get_weights` gives them for Dense layers.
        """
        return [np.array(weight, np.float32, order="C") for weight in self.weights]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Overwrites the weights.

        Args:
            weights: Arrays in the form that `get_weights` gives.

        Raises:
            ValueError: Their shapes aren't this network's. Nothing is changed.
        """
        given = [np.shape(weight) for weight in weights]
        own = [weight.shape for weight in self.weights]
        if given != own:
            raise ValueError(f"This network's weights have the shapes {own}, not {given}.")
        for weight, value in zip(self.weights, weights):
            weight[...] = value

    def __repr__(self) -> str:
        return f"NumpyMLP({list(self.sizes)})"


@dataclass(frozen=True)
class MlpGraph(CompiledGraph):
    """The `CompiledGraph` of a `NumpyMLP` whose input has `width` numbers."""

    runtime: ClassVar[Runtime] = PYTHON
    width: int
    activation: str
    source: int = 0
    """The leaf of the observation that it takes."""
    one_hot_start: int | None = None
    """If that is a Discrete which it takes one-hot, its first value."""
    depth: int = 0
    """How many layers it has, if that is known before its weights are."""

    def as_dense(self) -> list[DenseLayer]:
        activations = [self.activation if at < self.depth - 1 else "linear" for at in range(self.depth)]
        return [DenseLayer(2 * at, 2 * at + 1, each) for at, each in enumerate(activations)]

    def load(self, weights: Sequence[np.ndarray]) -> Network:
        feed = NetworkInput(self.source, (1, self.width), "float32")
        return partial(self._run, feed, list(zip(weights[::2], weights[1::2])))

    def load_many(self, weights: Sequence[Sequence[np.ndarray]]) -> NetworkChooser:
        stacks = [np.stack([np.atleast_2d(each) for each in matching]) for matching in zip(*weights)]
        return lambda owners: self.load([stack[list(owners)] for stack in stacks])

    def check_fit(self, weights: Sequence[np.ndarray], row: Sequence[np.ndarray], widths: Sequence[int]) -> None:
        if self.width != len(weights[0]):
            raise ValueError("its network's input is not the one that it describes")
        super().check_fit(weights, row, widths)

    def to_record(self) -> dict[str, Any]:
        return {"engine": "numpy"} | {name: value for name, value in vars(self).items() if name != "depth"}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "MlpGraph":
        activation = validation.choice("activation", record["activation"], ("tanh", "relu"))
        validation.check_fits_in_memory(8 * record["width"], "its network's input")
        return cls(int(record["width"]), activation, int(record["source"]), record["one_hot_start"])

    def _run(
        self, feed: NetworkInput, layers: list[tuple[np.ndarray, np.ndarray]], leaves: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        # Each row is multiplied as a matrix of its own, because BLAS rounds a row differently in a larger batch.
        if self.one_hot_start is None:
            rows = feed.take(leaves)
        else:
            rows = (leaves[self.source][:, None, None] - self.one_hot_start == np.arange(self.width)).astype(np.float32)
        for number, (kernel, bias) in enumerate(layers, 1):
            rows = rows @ kernel
            rows += bias
            if number == len(layers):
                break
            if self.activation == "tanh":
                np.tanh(rows, out=rows)
            else:
                np.maximum(rows, 0, out=rows)
        return [rows[:, 0]]


class NumpyEngine(Engine):
    """The engine for `NumpyMLP`."""

    subject = "NumpyMLP"
    runtimes = (PYTHON,)
    graph_types: ClassVar[Mapping[str, type[CompiledGraph]]] = {"numpy": MlpGraph}

    def accepts(self, net: Any) -> bool:
        return isinstance(net, NumpyMLP)

    def trainable_weights(self, net: NumpyMLP) -> list[np.ndarray]:
        return net.weights

    def named_weights(self, net: NumpyMLP) -> list[tuple[str, np.ndarray]]:
        return [(f"layer_{at // 2}/{'bias' if at % 2 else 'kernel'}", each) for at, each in enumerate(net.weights)]

    def structure(self, net: NumpyMLP, earlier: object) -> object:
        return [np.shape(weight) for weight in net.weights], net.activation

    def compile(self, net: NumpyMLP, use: NetworkUse, prepared: None) -> Architecture:
        if type(net).__call__ is not NumpyMLP.__call__:
            raise TypeError("Workers run NumpyMLP's own arithmetic, not a subclass's. Make the policy a function.")
        if use.state is not None and not use.is_critic:
            raise ValueError(
                "NumpyMLP isn't recurrent, so it can't take state=. Use a Keras model with a recurrent cell."
            )
        source, *others = use.needed_leaves or (0,)
        width = net.weights[0].shape[0]
        space = use.observations.space
        leaf = use.observations.leaves[source]
        start = leaf.one_hot_start((width,))
        if others or leaf.is_ragged or (start is None and math.prod(leaf.shape) != width):
            raise ValueError(
                f"{use.name}'s input has shape {(None, width)}, but an observation from {space} has shape "
                f"{space.shape or leaf.shape}. Change sizes[0], or wrap the env in "
                "gymnasium.wrappers.FlattenObservation."
            )
        outputs = [NetworkOutput(net.weights[-1].shape)]
        graph = MlpGraph(width, net.activation, source, start, len(net.weights) // 2)
        trainable = tuple((at, np.size(weight)) for at, weight in enumerate(net.weights))
        return Architecture(outputs, graph, read_weights=lambda net: net.get_weights(), trainable=trainable)
