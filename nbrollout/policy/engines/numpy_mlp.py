"""A small network in NumPy alone, for when TensorFlow isn't wanted."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nbrollout import validation
from nbrollout.policy.engines.base import Network, NetworkInput


class NumpyMLP:
    """Dense layers whose `sizes` run from input to output, with `activation` ("tanh" or "relu") between them.

    `weights` is laid out as Keras does it: each layer's kernel, then its bias.

        NumpyMLP([4, 32, 2], seed=0)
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
            self.weights += [rng.uniform(-glorot, glorot, (inputs, outputs)).astype("f4"), np.zeros(outputs, "f4")]

    def __call__(self, observations: Any) -> np.ndarray:
        rows = np.asarray(observations, np.float32)
        if rows.ndim < 2 or np.prod(rows.shape[1:]) != self.sizes[0]:
            raise ValueError(f"This network takes a batch of shape (n, {self.sizes[0]}), not {rows.shape}.")
        return MlpGraph(self.sizes[0], self.activation).load(self.get_weights())([rows])[0]

    def get_weights(self) -> list[np.ndarray]:
        return [np.array(weight, np.float32, order="C") for weight in self.weights]

    def set_weights(self, weights: Sequence[Any]) -> None:
        given, own = [np.shape(weight) for weight in weights], [weight.shape for weight in self.weights]
        if given != own:
            raise ValueError(f"This network's weights have the shapes {own}, not {given}.")
        for weight, value in zip(self.weights, weights):
            weight[...] = value

    def __repr__(self) -> str:
        return f"NumpyMLP({list(self.sizes)})"


@dataclass(frozen=True)
class MlpGraph:
    width: int
    activation: str

    def load(self, weights: Sequence[np.ndarray]) -> Network:
        return partial(self._run, NetworkInput(0, (1, self.width), "float32"), list(zip(weights[::2], weights[1::2])))

    def load_many(self, weights: Sequence[Sequence[np.ndarray]]) -> Callable[[Sequence[int]], Network]:
        stacks = [np.stack([np.atleast_2d(each) for each in matching]) for matching in zip(*weights)]
        return lambda owners: self.load([stack[list(owners)] for stack in stacks])

    def _run(
        self, feed: NetworkInput, layers: list[tuple[np.ndarray, np.ndarray]], leaves: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        # One product per row: BLAS rounds a row differently depending on how many others come with it.
        rows = feed.take(leaves)
        for number, (kernel, bias) in enumerate(layers, 1):
            rows = rows @ kernel
            rows += bias
            if number < len(layers):
                np.tanh(rows, out=rows) if self.activation == "tanh" else np.maximum(rows, 0, out=rows)
        return [rows[:, 0]]
