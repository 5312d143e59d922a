import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import nbrollout

ROOT = Path(nbrollout.__file__).parent
# A part may import from its own row only where that makes no cycle, and from any row below.
LAYERS = [
    {"__main__", "cli", "commands", "learn"},
    {"pool", "vector", "sb3", "executor"},
    {"driver", "lockstep", "front", "leftovers"},
    {"view"},
    {"runtime"},
    {"worker"},
    {"rollout"},
    {"policy"},
    {"transfer", "show"},
    {"spaces", "place", "checks", "errors", "system", "interrupts"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imports():
    found = {}
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and part != "__init__" and node.module.split(".")[0] == "nbrollout":
                names = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                found.setdefault(part, set()).update(set(names) - {part, "__version__", *nbrollout.__all__})
    return found


def test_imports_run_downward_with_no_cycle():
    found = imports()
    assert [(part, other) for part in found for other in found[part] if DEPTH[other] < DEPTH[part]] == []
    assert len(list(graphlib.TopologicalSorter(found).static_order())) > 15


def test_the_runtime_knows_nothing_of_reinforcement_learning():
    found = imports()
    assert not (found["runtime"] | found["worker"]) & {"rollout", "policy", "spaces"}


def test_naming_everything_imports_neither_tensorflow_nor_widgets():
    code = "import sys; from nbrollout import *; print({'tensorflow', 'keras', 'ipywidgets'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
