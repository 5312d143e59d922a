"""An engine that the package has never heard of works everywhere, and gives the data of a NumpyMLP with its weights."""

import ast
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_engine

import nbrollout as nbr
from nbrollout.engines import registry


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "engines", registry.engines)
    toy_engine.register()


def cartpole():
    toy_engine.register()
    return gym.make("CartPole-v1")


def heads(afterwards=None, seed=0):
    """A head with the toy library's network and critic, and one with equal NumpyMLPs."""
    plain = [nbr.NumpyMLP([4, width], seed=seed + width) for width in (2, 1)]
    toys = [toy_engine.Linear(*net.get_weights(), afterwards) for net in plain]
    return [nbr.Categorical(net, critic=critic, normalize=nbr.RunningNorm()) for net, critic in (toys, plain)]


def story(head, **options):
    """What a pool and the head itself give while the weights and the statistics change."""
    rng = np.random.default_rng(0)
    found = []
    with nbr.RolloutPool(cartpole, head, num_envs=3, num_workers=1, seed=0, **options) as pool:
        for _ in range(2):
            candidates = rng.normal(size=(3, 10)).astype(np.float32)
            found.append(pool.evaluate(candidates, episodes=2, max_steps=40, seed=1))
            batch = pool.collect(12)
            found += [batch.actions, batch.extras["log_probs"], batch.extras["values"]]
            found += [head(batch.observations, deterministic=True), head.get_flat()]
            head.set_flat(candidates[0])
            head.normalize.update(batch)
        return pool.engine, found


@pytest.mark.parametrize("backend", ["inline", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("engine", "runtime"), [("auto", "toy-graph"), ("toy", "toy")])
def test_both_routes_collect_evaluate_and_act(engine, runtime, backend):
    toy, plain = heads()
    reported, found = story(toy, engine=engine, backend=backend)
    assert reported == runtime
    np.testing.assert_equal(found, story(plain, backend="inline")[1])


def test_a_network_with_a_graph_is_frozen_saved_and_loaded(tmp_path):
    toy, plain = heads()
    story(toy, backend="inline")
    story(plain, backend="inline")
    toy.save(tmp_path / "toy.zip")
    other = heads(seed=5)[0]
    other.load(tmp_path / "toy.zip")

    def batch_of(policy):
        with nbr.RolloutPool(cartpole, policy, num_envs=2, seed=0, backend="inline") as pool:
            batch = pool.collect(20)
        return batch.actions, batch.extras["values"], policy(batch.observations, deterministic=True)

    for policy in (toy.frozen(), nbr.load_policy(tmp_path / "toy.zip"), other):
        np.testing.assert_equal(batch_of(policy), batch_of(plain))


def test_a_network_without_a_graph_is_sent_whole_and_messages_name_its_own_runtimes(tmp_path):
    toy, plain = heads(afterwards=lambda scores: scores + 0)
    with pytest.warns(nbr.WorkerWarning) as caught:
        reported, found = story(toy, backend="inline")
    assert [str(each.message) for each in caught] == [
        f"ToyGraph can't run the {role}: it calls Python. Workers will run it in Toy, which is slower; "
        'engine="toy" says so up front.'
        for role in ("network", "critic")
    ]
    assert reported == "toy"
    np.testing.assert_equal(found, story(plain, backend="inline")[1])
    with pytest.raises(ValueError, match='Use engine="auto" or engine="toy"'):
        story(toy, backend="inline", engine="toy-graph")
    with pytest.raises(ValueError, match='A toy network runs in ToyGraph or Toy, not on engine="litert"'):
        story(toy, backend="inline", engine="litert")
    with pytest.raises(ValueError, match="ToyGraph can't run the network: it calls Python"):
        toy.frozen()

    with pytest.warns(nbr.WorkerWarning, match="ToyGraph can't run"):
        toy.save(tmp_path / "toy.zip")
    other = heads(afterwards=lambda scores: scores + 0, seed=5)[0]
    other.load(tmp_path / "toy.zip")
    np.testing.assert_equal(other.get_flat(), toy.get_flat())
    with pytest.raises(ValueError, match="computes something else"):
        heads(afterwards=np.negative)[0].load(tmp_path / "toy.zip")


def test_losses_run_in_its_own_tensors():
    toy, _ = heads()
    with nbr.RolloutPool(cartpole, toy, num_envs=2, seed=0, backend="inline") as pool:
        toy.normalize.update(pool.collect(10))
        batch = pool.collect(10)
    log_probs = toy.log_prob(batch.observations, batch.actions)
    assert isinstance(log_probs, np.ndarray)
    np.testing.assert_allclose(log_probs, batch.extras["log_probs"], atol=1e-6)
    np.testing.assert_allclose(toy.value(batch.observations), batch.extras["values"], atol=1e-6)


def test_a_run_keeps_its_networks_and_variables(tmp_path):
    def go_on(steps):
        """A hand-written learner, which adds 1 to what it keeps at each step."""
        kept = {"target": heads()[0].net, "scale": toy_engine.Cell(np.zeros(1))}
        with nbr.RolloutPool(cartpole, heads()[0], num_envs=1, seed=0, backend="inline") as pool:
            run = nbr.learn.Run("counter", pool, total=steps, progress=False, checkpoint=tmp_path / "run.zip")
            run.keep(**kept)
            with run:
                while run.going:
                    batch = run.collect(1)
                    kept["target"].cells[1].hidden += 1
                    kept["scale"].hidden += 1
                    run.record(batch)
        return kept["target"].cells[1].hidden.tolist(), kept["scale"].hidden.tolist()

    assert go_on(2) == ([2, 2], [2])
    assert go_on(5) == ([5, 5], [5])


def test_a_pool_follows_a_head_from_one_engine_to_another():
    toy, plain = heads()
    with nbr.RolloutPool(cartpole, plain, num_envs=2, seed=0, backend="inline") as pool:
        expected = pool.episodes(2, seed=0).returns
        plain.net = toy.net
        np.testing.assert_equal(pool.episodes(2, seed=0).returns, expected)
        assert pool.engine == "toy-graph"


def test_cem_trains_it_and_goes_on_from_a_checkpoint(tmp_path):
    def trained(head, generations, **options):
        with nbr.RolloutPool(cartpole, head, num_envs=2, seed=0, backend="inline") as pool:
            nbr.learn.cem(pool, generations=generations, population=6, **options)
        return head.get_flat()

    trained(heads()[0], 1, checkpoint=tmp_path / "run.zip")
    np.testing.assert_equal(trained(heads()[0], 2, checkpoint=tmp_path / "run.zip"), trained(heads()[1], 2))


def test_policies_and_pools_import_no_engine_but_through_the_protocol():
    root = Path(nbr.__file__).parent
    shared = {"base", "registry", "weights", "scaling", "matching", "loaded_graph", "loaded_model"}
    imported = set()
    for path in (
        path for part in ("policy", "pool", "rollout", "envs", "data") for path in (root / part).rglob("*.py")
    ):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nbrollout.engines"):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                imported |= {(path.name, name) for name in names if name.split(".")[2] not in shared}
    assert imported == {("base.py", "nbrollout.engines.tensorflow.export")}  # `to_keras` is about Keras by its nature.
