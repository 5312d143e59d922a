"""What `learn` may reach into, and what becomes of it when a library drops a private name."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest

import nbrollout as nbr

LEARN = Path(nbr.learn.__file__).parent
LEARNERS = ["cem", "cma_es", "dqn", "ppo", "sac", "trpo"]


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def is_private(name):
    return name.startswith("_") and not name.endswith("_")  # Those that end so are Python's and IPython's protocols.


def test_learn_uses_only_the_public_members_of_a_pool():
    with nbr.RolloutPool("CartPole-v1", num_envs=1, backend="inline") as pool:
        private = {name for name in [*dir(pool), *dir(pool.training)] if is_private(name)}
    assert "_core" in private
    found = []
    for path in LEARN.rglob("*.py"):
        for node in nodes(path):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                owner = ast.unparse(node.value)
                if owner.endswith(("pool", "training")) or (node.attr in private and owner != "self"):
                    found.append(f"{path.name}: {ast.unparse(node)}")
            if isinstance(node, ast.Constant) and node.value in private:  # As in getattr(pool, "_core").
                found.append(f"{path.name}: {node.value!r}")
    assert found == []


@pytest.mark.parametrize("name", LEARNERS)
def test_a_learner_uses_only_public_names(name):
    for node in nodes(LEARN / f"{name}.py"):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nbrollout"):
            assert node.module == "nbrollout.learn"
            assert {alias.name for alias in node.names} <= set(nbr.learn.__all__)
        assert not (isinstance(node, ast.Attribute) and is_private(node.attr)), ast.unparse(node)


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_steps_run_without_the_private_names_of_tensorflow(jit_compile, monkeypatch):
    import tensorflow as tf

    from nbrollout.learn.parts import loops

    concrete = type(tf.function(lambda: tf.zeros(())).get_concrete_function())
    monkeypatch.delattr(concrete, "set_external_captures")
    monkeypatch.setitem(sys.modules, "tensorflow.python.eager.context", None)
    # The module is imported anew, as in a process that never had the names, and the old one is put back afterwards.
    monkeypatch.delitem(sys.modules, loops.__name__)
    monkeypatch.delattr(nbr.learn.parts, "loops")

    def total_of(x):
        total = tf.Variable(0.0)
        update = nbr.learn.compile_steps(lambda rows: {"sum": total.assign_add(rows[0])}, jit_compile=jit_compile)
        update(np.float32(x), [[0], [1]])
        return total.numpy()

    assert [total_of([1, 2]), total_of([3, 4])] == [3, 7]


@pytest.mark.slow
def test_cma_es_resumes_from_its_mean_and_spread_if_cma_renames_an_attribute(monkeypatch):
    pytest.importorskip("cma")
    module = sys.modules["nbrollout.learn.cma_es"]
    monkeypatch.setattr(module, "_SEARCH", (*module._SEARCH, "adapt_sigma.renamed"))
    settings = {"population": 10, "episodes": 1, "max_steps": 5, "progress": False}
    with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed=0), seed=0, backend="inline") as pool:
        first = nbr.learn.cma_es(pool, generations=2, init_std=1e-3, **settings)
        weights = pool.policy.get_flat()
        second = nbr.learn.cma_es(pool, generations=3, init_std=10.0, resume=first, **settings)
    assert len(second) == 3 and second[-1]["std"] < 1e-2
    assert 0 < np.abs(pool.policy.get_flat() - weights).max() < 0.05
