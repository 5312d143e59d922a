"""The list of engines, and the look-ups in it."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from nbrollout.core.spaces import FlatSpace
from nbrollout.core.task import WorkerStats
from nbrollout.engines.base import PYTHON, CompiledGraph, Engine, Runtime
from nbrollout.engines.tensorflow.runtime import TENSORFLOW
from nbrollout.engines.torch.modules import is_module
from nbrollout.serialization import Snapshot


@cache
def engines() -> tuple[Engine, ...]:
    """A network belongs to the first that accepts it. A Keras model on the torch backend would suit the last two."""
    # A worker that only runs graphs never asks, and so saves the memory of these modules.
    from nbrollout.engines.numpy_mlp import NumpyEngine
    from nbrollout.engines.table import TableEngine
    from nbrollout.engines.tensorflow.engine import TensorFlowEngine
    from nbrollout.engines.torch.engine import TorchEngine

    return NumpyEngine(), TableEngine(), TorchEngine(), TensorFlowEngine()


def engine_for(net: Any, argument: str = "net") -> Engine:
    """Raises a `TypeError` that names `argument` if `net` is no network."""
    engine = _find(net)
    if engine is not None:
        return engine
    if is_module(getattr(net, "__self__", None)):
        raise TypeError(f"{argument} is the method {net.__name__} of a module. Pass a module, such as agent.critic.")
    raise TypeError(
        f"{argument} must be a Keras model, a tf.Module with __call__, a torch.nn.Module, an nbr.NumpyMLP or a NumPy "
        f"table; not {net!r:.80}. A function that chooses actions itself needs no head: pass it as the policy."
    )


def _find(net: Any) -> Engine | None:
    for engine in engines():
        if engine.accepts(net):
            return engine
    return None


def engine_of_variable(candidate: Any) -> Engine | None:
    for engine in engines():
        if engine.is_variable(candidate):
            return engine
    return None


def is_bare_network(policy: Any) -> bool:
    """Whether a pool must put this policy in a head."""
    engine = _find(policy)
    return engine is not None and not engine.is_function(policy)


def is_network(candidate: Any) -> bool:
    """Whether it is a model of a library such as Keras. A table or a `NumpyMLP` is plain data, and doesn't count."""
    return is_bare_network(candidate) and PYTHON not in engine_for(candidate).runtimes


def choosable_runtimes() -> dict[str, Runtime]:
    """What a pool's `engine=` may name, besides "auto"."""
    return {each.name: each for engine in engines() for each in engine.runtimes if each != PYTHON}


def runtime_of_function(function: Snapshot) -> Runtime:
    return TENSORFLOW if function.needs_tensorflow else PYTHON


def as_array_function(function: Any, space: FlatSpace, stats: WorkerStats, *, batched: bool) -> Callable[..., Any]:
    """A policy that is a function, ready to be called on NumPy arrays. Most are that already."""
    engine = _find(function)
    if engine is None or not engine.is_function(function):
        return function
    return engine.on_arrays(function, space, stats, batched=batched)


def graph_from_record(record: dict[str, Any]) -> CompiledGraph:
    types = {name: kind for engine in engines() for name, kind in engine.graph_types.items()}
    return types[record["engine"]].from_record(record)


def rebuild_default_critic(
    arguments: dict[str, Any], weights: Sequence[np.ndarray], space: FlatSpace, state: Any
) -> Any:
    for engine in engines():
        if (critic := engine.rebuild_default_critic(arguments, weights, space, state)) is not None:
            return critic
    raise ValueError("The saved critic can't be built again. Give the head one of the same shape: critic=.")
