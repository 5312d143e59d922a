import ast
import collections
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import nbrollout

ROOT = Path(nbrollout.__file__).parent
# A part may import from its own row only where that makes no cycle, and from any row below.
LAYERS = [
    {"__main__", "cli", "learn"},
    {"judging"},
    {"sb3", "executor"},
    {"pool", "vector", "playing"},
    {"lifetime"},
    {f"display.{name}" for name in ("dashboard", "observer", "progress", "learning_curve")},
    {"runtime"},
    {"worker"},
    {"rollout"},
    {"data"},
    {"envs"},
    {"policy"},
    {"engines"},
    {"serialization", "display"},
    {"core", "files", "errors", "platform"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def files():
    """What each file imports from the package, also inside functions. The public names at the top are left out."""
    paths = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in ROOT.rglob("*.py")
    }
    del paths["__init__"]
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "nbrollout":
                module = node.module.split(".")[1:]
                for alias in node.names:
                    options = [".".join([*module, alias.name]), ".".join(module)]
                    found[name].update([each for each in options if each in paths][:1])
    return found


def part_of(name):
    longer = ".".join(name.split(".")[:2])
    return longer if longer in DEPTH else name.split(".")[0]


def imports():
    found = {}
    for name, others in files().items():
        found.setdefault(part_of(name), set()).update(set(map(part_of, others)) - {part_of(name)})
    return found


def test_no_file_imports_itself_by_way_of_others():
    found = files()
    found["learn"].clear()  # A learner imports from its package what a copy of it in a cell would.
    assert "policy.heads.losses" in found["policy.heads.base"]
    assert len(list(graphlib.TopologicalSorter(found).static_order())) == len(found)


def test_imports_run_downward_with_no_cycle():
    found = imports()
    assert [(part, other) for part in found for other in found[part] if DEPTH[other] < DEPTH[part]] == []
    assert len(list(graphlib.TopologicalSorter(found).static_order())) > 15


def test_the_runtime_knows_nothing_of_reinforcement_learning():
    found = imports()
    assert not (found["runtime"] | found["worker"]) & {"rollout", "policy", "engines", "envs", "data"}


def test_naming_everything_imports_neither_tensorflow_nor_widgets():
    code = "import sys; from nbrollout import *; print({'tensorflow', 'keras', 'ipywidgets'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def trees():
    return {path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.rglob("*.py")}


def classes(tree):
    return [node for node in tree.body if isinstance(node, ast.ClassDef)]


@pytest.mark.slow
def test_a_class_name_has_one_meaning():
    counts = collections.Counter(node.name.lstrip("_") for tree in trees().values() for node in classes(tree))
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.slow
def test_every_module_and_class_says_what_it_is():
    missing = []
    for path, tree in trees().items():
        missing += [f"{path}: {node.name}" for node in classes(tree) if not ast.get_docstring(node)]
        if not ast.get_docstring(tree):
            missing.append(str(path))
    assert missing == []
