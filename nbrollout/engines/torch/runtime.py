"""PyTorch as the runtime of a module that can't be exported, or isn't asked to be."""

from nbrollout.engines.base import Runtime

TORCH = Runtime("torch", "PyTorch", runs_graphs=False, imports=("torch",))
