"""A worker's copy of a network that has no graph, and so was sent itself."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nbrollout import serialization
from nbrollout.engines import weights
from nbrollout.engines.base import ModelLoader, Network, NetworkChooser
from nbrollout.engines.registry import engine_for


@dataclass(frozen=True)
class ModelUpdate:
    """The notebook's message about such a network."""

    update: serialization.Update | None
    loader: ModelLoader
    is_first: bool


class LoadedModel:
    """A `LoadedNetwork` that holds a copy of the user's own model, and has its engine's `ModelLoader` run it."""

    max_candidates = 1
    is_batch_invariant = False
    runs_in_place = False
    dense_layers = None

    def __init__(self, rngs: serialization.RngRegistry) -> None:
        self._receiver = serialization.Receiver(rngs)
        self._loader: ModelLoader | None = None
        self._network: Network
        self._own_weights: list[np.ndarray] | None = None
        """The notebook's weights, while the model holds a candidate's."""

    def apply(self, update: ModelUpdate) -> None:
        self._put_own_weights_back()
        is_new_object = update.update is not None and self._receiver.apply(update.update)
        if is_new_object or update.loader != self._loader:
            self._loader = update.loader
            self._network = update.loader.load(self._receiver.value)

    def network(self, calls: int, rows: int, *, for_machine_code: bool = False) -> Network:
        self._put_own_weights_back()
        return self._network

    def in_place(self, network: Network, shape: tuple[int, ...]) -> None:
        return None

    @contextlib.contextmanager
    def candidates(self, rows: np.ndarray) -> Iterator[NetworkChooser]:
        try:
            network = self.with_flat(rows[0])
            yield lambda owners: network
        finally:
            self._put_own_weights_back()

    def with_flat(self, row: np.ndarray) -> Network:
        trainable = self._trainable()
        if self._own_weights is None:
            self._own_weights = list(map(weights.value_of, trainable))
        weights.assign_flat(trainable, row)
        return self._network

    def _put_own_weights_back(self) -> None:
        if self._own_weights is not None:
            for weight, value in zip(self._trainable(), self._own_weights):
                weights.assign(weight, value)
            self._own_weights = None

    def _trainable(self) -> list[object]:
        net = self._receiver.value
        return engine_for(net).trainable_weights(net)
