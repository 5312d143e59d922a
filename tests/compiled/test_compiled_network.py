"""A dense network as machine code gives LiteRT's very bits, or else isn't used."""

import itertools
import platform

import keras
import numpy as np
import pytest

import nbrollout as nbr
from nbrollout.core.shortcuts import COMPILED_NETWORK, SwitchOff
from nbrollout.engines.base import DenseLayer, NetworkInput, split_flat
from nbrollout.engines.litert import dense_code, dense_source

pytestmark = pytest.mark.slow
IS_X86 = platform.machine() in ("x86_64", "AMD64")


@pytest.fixture(autouse=True)
def fresh_code():
    SwitchOff().run()
    dense_code._compiled.cache_clear()
    yield
    SwitchOff().run()
    dense_code._compiled.cache_clear()


def mlp(*layers):
    return keras.Sequential([keras.Input((4,)), *itertools.starmap(keras.layers.Dense, layers)])


def cartpoles(policy):
    return nbr.RolloutPool(nbr.compiled("CartPole-v1"), policy, num_envs=5, backend="inline", seed=0)


def graph_of(net):
    with nbr.RolloutPool("CartPole-v1", backend="inline") as pool:
        architectures = pool._core.sender._actor.architectures
        architecture = architectures.get(net, pool._core.flat_spaces[0], None, None, None)
    return architecture.graph, architecture.shapes


@pytest.mark.parametrize("seed", range(6))
def test_any_dense_network_gives_literts_bits_for_any_rows(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed % 2:  # This is the code for a CPU without AVX-512.
        has_feature = dense_code._has_feature
        monkeypatch.setattr(dense_code, "_has_feature", lambda name: name != "avx512f" and has_feature(name))
    hidden = [(int(rng.choice([1, 7, 32, 70])), rng.choice(["tanh", "relu", None])) for _ in range(seed % 3 + 1)]
    last = [(2, "softmax"), (1, None), (13, "softmax"), (3, "tanh"), (16, "softmax"), (40, None)][seed]
    graph, shapes = graph_of(mlp(*hidden, last))
    load = graph.as_machine_code(shapes)
    assert (load is not None) == IS_X86
    for scale, count in [(0.3, 1), (0.01, 6), (3, 403)] if load else ():
        weights = (scale * rng.normal(size=sum(map(np.prod, shapes)))).astype("f4")
        weights[rng.random(len(weights)) < 0.1] = 1e-41
        rows = (rng.normal(size=(count, 4)) * 10.0 ** rng.normal(0, 6, (count, 1)).clip(-42, 30)).astype("f4")
        (found,) = load(weights)([rows])
        (expected,) = graph.load(split_flat(weights, shapes))([rows])
        assert found.tobytes() == expected.tobytes()
    assert np.float32(1e-40) * np.float32(2) > 0, "subnormal numbers must count again afterwards"


@pytest.mark.parametrize(("width", "activation"), [(17, "softmax"), (2000, "relu")])
def test_a_wide_softmax_or_a_large_network_is_left_to_litert(width, activation):
    layers = [DenseLayer(0, 1, activation)]
    assert dense_code.checked_code(NetworkInput(0, (4,), "float32"), layers, [(4, width), (width,)], None) is None


def broken(source):
    raise RuntimeError("A new release has changed this.")


@pytest.mark.parametrize(
    "fault",
    [
        (dense_source, "_TANH_LIMIT", 7.6),
        (dense_source, "_TANH_ABOVE", (1.4248920266e-08, 2.1235626264e-05, 3.5330520477e-03, 1.3412413e-01, 1.0)),
        (dense_source, "_FLUSH_TO_ZERO", 0),
        (dense_code, "compile_source", broken),
    ],
    ids=lambda fault: fault[1],
)
def test_code_that_rounds_otherwise_than_litert_or_fails_costs_only_speed(fault, monkeypatch):
    policy = nbr.Categorical(mlp((32, "tanh"), (2, None)))
    with cartpoles(policy) as pool:
        expected = pool.collect(40)
    assert bool(COMPILED_NETWORK.uses) == IS_X86
    SwitchOff().run()
    dense_code._compiled.cache_clear()
    monkeypatch.setattr(*fault)
    with cartpoles(policy) as pool:
        found = pool.collect(40)
        assert pool._core.compilation.plans[0][:3] == ("compiled", "in-place head", "compiled")
    assert not COMPILED_NETWORK.uses
    assert found.extras["log_probs"].tobytes() == expected.extras["log_probs"].tobytes()


def test_nan_in_the_weights_is_refused_and_the_next_weights_are_used():
    policy = nbr.Categorical(mlp((8, "relu"), (2, None)))
    flat = policy.get_flat()
    with cartpoles(policy) as pool:
        pool.collect(8)
        policy.net.layers[0].bias.assign(np.full(8, np.nan))
        with pytest.raises(nbr.WorkerError, match="weights hold NaN"):
            pool.collect(8)
        policy.set_flat(np.r_[np.zeros(len(flat) - 1), 50])
        assert pool.collect(8).actions.all()
