"""Tells whether more than the numbers in a module's parameters and buffers has changed."""

import weakref
from types import FunctionType
from typing import Any, NamedTuple

from nbrollout import serialization
from nbrollout.engines.tensorflow.networks import is_keras_layer
from nbrollout.serialization.introspection import module_name
from nbrollout.serialization.reducers import keras_objects

scratch: "weakref.WeakKeyDictionary[Any, frozenset[str]]" = weakref.WeakKeyDictionary()
"""For a layer, the attributes that its `forward` writes and never reads, such as a copy of its latest output."""

_PLAIN = frozenset({type(None), bool, int, float, str})
BOOKKEEPING = frozenset({"training", "_parameters", "_buffers", "_modules", "_flat_weights", "_flat_weight_refs"})
"""Attributes that mean nothing at inference, or whose contents are followed in another way."""
_EMPTY = frozenset({"dict", "OrderedDict", "set"})


class Structure(NamedTuple):
    """All that an export depends on. It is equal for two modules that were built alike."""

    plain: list[Any]
    """The layers' classes and simple attributes, and the shapes and types of their tensors."""
    digest: bytes
    """The fingerprint of anything else, such as a class from a cell with the globals that it reads, or a hook."""


def structure_of(net: Any) -> Structure:
    plain: list[Any] = []
    others: list[Any] = []
    layers = list(net.modules())
    # Wherever else a layer or one of its tensors turns up, as in a closure, only its place in the module counts.
    places = {id(layer): place for place, layer in enumerate(layers)}
    for layer in layers:
        attributes = vars(layer)
        kind = type(layer)
        if module_name(kind).startswith(("torch.nn.modules.", "keras.")):
            plain.append(kind)
        else:
            others.append(kind)
        plain += [(name, places.get(id(child))) for name, child in attributes["_modules"].items()]
        for name, tensor in (*attributes["_parameters"].items(), *attributes["_buffers"].items()):
            if tensor is not None:
                place = places.setdefault(id(tensor), len(places))
                plain.append((name, place, tensor.size(), tensor.dtype, tensor.device))
        left_out = BOOKKEEPING | scratch.get(layer, frozenset())
        if is_keras_layer(layer):
            attributes = keras_objects.hashed_attributes(attributes)
        for name, value in attributes.items():
            if name in left_out or (type(value).__name__ in _EMPTY and not value):
                continue
            if _is_plain(value):
                plain.append((name, type(value), value))
            else:
                others.append((name, value))
    return Structure(plain, serialization.fingerprint(others, stand_ins=places) if others else b"")


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    if type(value) is FunctionType:
        return module_name(value).startswith("torch.nn.") and value.__closure__ is None
    return type(value) in _PLAIN
