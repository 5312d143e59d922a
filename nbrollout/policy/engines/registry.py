"""Finds the engine for a network, in the notebook."""

import sys
from typing import Any

from nbrollout.policy.engines.base import CompiledGraph, Engine
from nbrollout.policy.engines.litert.graph import LiteGraph
from nbrollout.policy.engines.numpy_mlp import MlpGraph, NumpyEngine
from nbrollout.policy.engines.table import TableEngine, TableGraph
from nbrollout.policy.engines.tensorflow.engine import TensorFlowEngine

_ENGINES: tuple[Engine, ...] = (NumpyEngine(), TableEngine(), TensorFlowEngine())
_GRAPHS: dict[str, Any] = {"numpy": MlpGraph, "table": TableGraph, "litert": LiteGraph}

FOR_TORCH = (
    "To use PyTorch, make the policy a function from a NumPy batch of observations to NumPy actions, such as: "
    "lambda observations: net(torch.as_tensor(observations, dtype=torch.float32)).argmax(1).numpy()"
)


def engine_for(net: Any, argument: str = "net") -> Engine:
    """Raises a `TypeError` that names `argument` if `net` is no network."""
    for engine in _ENGINES:
        if engine.accepts(net):
            return engine
    if is_torch_module(net):
        raise TypeError(f"{argument} is a torch.nn.Module, and a head takes Keras, tf.Module or NumpyMLP. {FOR_TORCH}")
    raise TypeError(
        f"{argument} must be a Keras model, a tf.Module with __call__, an nbr.NumpyMLP or a NumPy table; not "
        f"{net!r:.80}. A function that chooses actions itself needs no head: pass it as the policy."
    )


def graph_from_record(record: dict[str, Any]) -> CompiledGraph:
    return _GRAPHS[record["engine"]].from_record(record)


def is_bare_network(policy: Any) -> bool:
    """A head takes a `tf.function` as its network, but one that is given as the policy chooses the actions itself."""
    return any(engine.accepts(policy) for engine in _ENGINES) and not hasattr(policy, "get_concrete_function")


def is_torch_module(candidate: Any) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("torch.nn"), "Module", ()))
