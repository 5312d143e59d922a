"""Tries a graph from a file in a process of its own before the notebook runs it, since Stop can't end a native loop."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence

import numpy as np

from nbrollout.engines.base import CompiledGraph

_SECONDS = 5.0
# faulthandler's timer needs no GIL, and ends the process even if the notebook has been killed meanwhile.
_PROGRAM = """
import faulthandler, pickle, sys
import ai_edge_litert.interpreter
graph, leaves, seconds = pickle.load(sys.stdin.buffer)
faulthandler.dump_traceback_later(seconds, exit=True)
graph.load(())(leaves)
"""


def check_that_it_ends(graph: CompiledGraph, leaves: Sequence[np.ndarray], source: str) -> None:
    """Raises a `ValueError` if a frozen graph doesn't get through these inputs in time."""
    ran = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM],
        input=pickle.dumps((graph, leaves, _SECONDS)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    if b"Timeout (" in ran.stderr:
        raise ValueError(f"The network in {source} has a loop that did not end within {_SECONDS:g} s.")
