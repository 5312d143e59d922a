"""Reads and sets the attributes of layers that a callback may change, such as `trainable`, and their seeds."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nbrollout.engines.registry import engine_for
from nbrollout.engines.tensorflow.networks import is_generator
from nbrollout.serialization.describing.layers import attributes_of, trainable_flag

LayerSettings = dict[str, Any]
"""Numbers, flags, strings and arrays, by a key such as "net/2/trainable"."""


class _GeneratorPosition:
    """How far a layer's generator has come. Without it, a resumed run would repeat its first dropout masks."""

    def __init__(self, state: Any) -> None:
        self._state = state

    @property
    def numbers(self) -> Any:
        return self._state.numpy().tolist()

    @numbers.setter
    def numbers(self, numbers: Any) -> None:
        self._state.assign(np.array(numbers, self._state.numpy().dtype))


def read(networks: Mapping[str, Any]) -> LayerSettings:
    return {key: np.copy(value) if isinstance(value, np.ndarray) else value for key, _, _, value in _all(networks)}


def write(networks: Mapping[str, Any], settings: LayerSettings) -> None:
    # Each value is read only when its turn comes, because a model's `trainable` sets those of its layers too.
    for key, owner, name, _ in list(_all(networks)):
        present = getattr(owner, name)
        if key in settings and not is_equal(present, settings[key]):
            if isinstance(present, np.ndarray) and present.shape == np.shape(settings[key]):
                present[...] = settings[key]
            else:
                setattr(owner, name, settings[key])


def is_equal(first: Any, second: Any) -> bool:
    return bool(np.array_equal(first, second))


def _all(networks: Mapping[str, Any]) -> Iterator[tuple[str, Any, str, Any]]:
    """Each setting's key, owner, name and value. A model comes before its layers, and a layer before its weights."""
    for role, net in networks.items():
        for at, layer in enumerate(engine_for(net).layers(net)):
            attributes = attributes_of(layer)
            for name, value in attributes.items():
                if _is_plain(value) and name != "dtype" and not name.startswith("_"):
                    yield f"{role}/{at}/{name}", layer, name, value
            for name, value in vars(layer).items():
                if is_generator(value):
                    position = _GeneratorPosition(value.state)
                    yield f"{role}/{at}/{name}/state", position, "numbers", position.numbers
            for number, weight in enumerate(attributes.get("own weights", ())):
                flag = trainable_flag(weight)
                yield f"{role}/{at}/weight {number}/trainable", weight, flag, getattr(weight, flag)


def _is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return type(value) in (bool, int, float, str)
