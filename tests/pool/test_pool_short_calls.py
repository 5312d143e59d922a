"""Short calls with changing weights take shortcuts, and must give the very same data as the long way."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from pool_envs import contents, inline, same

import nbrollout as nbr
from nbrollout.core.spaces import leaves_of
from nbrollout.data.fragment import Fragments
from nbrollout.engines.litert import dense_runner, graph


def dense(widths, activations):
    layers = map(keras.layers.Dense, widths[1:], activations)
    return keras.Sequential([keras.Input((widths[0],)), *layers])


def shuffle_weights(rng, *nets):
    for net in nets:
        net.set_weights([rng.normal(0, 0.4, each.shape) for each in net.get_weights()])


def test_short_calls_with_new_weights_load_no_new_interpreter(monkeypatch):
    rng = np.random.default_rng(0)
    head = nbr.Categorical(dense([4, 64, 64, 2], ["tanh", "tanh", None]), critic=dense([4, 9, 1], ["tanh", None]))
    monkeypatch.setattr("nbrollout.policy.transfer.sender.PolicySender.check_engine", lambda *args: None)
    with inline("CartPole-v1", head) as pool:
        for number, steps in enumerate((1, 1, 3, 40)):
            if number == 2:
                monkeypatch.delattr(graph.LiteGraph, "load")
            shuffle_weights(rng, head.net, head.critic)
            pool.collect(steps)


def test_a_runner_that_rounds_differently_is_not_used(monkeypatch):
    run, net = dense_runner.DenseRunner.__call__, dense([4, 8, 2], ["tanh", None])
    with inline("CartPole-v1", nbr.Categorical(net)) as right, inline("CartPole-v1", nbr.Categorical(net)) as pool:
        for seed in range(3):
            shuffle_weights(np.random.default_rng(seed), net)
            expected = right.collect(9)
            with monkeypatch.context() as patch:
                patch.setattr(dense_runner.DenseRunner, "__call__", lambda *args: [np.nextafter(run(*args)[0], 9)])
                assert same(contents(pool.collect(9)), contents(expected))


def test_nan_in_new_weights_is_refused():
    net = dense([4, 8, 2], ["relu", None])
    with inline("CartPole-v1", nbr.Categorical(net)) as pool:
        pool.collect(1)
        net.layers[0].bias.assign(np.full(8, np.nan))
        for _ in range(2):
            with pytest.raises(nbr.WorkerError, match="weights hold NaN"):
                pool.collect(1)


def test_evaluate_follows_a_frozen_layer_and_collect_the_weights_that_evaluate_did_not_need():
    net, rng = dense([4, 8, 2], ["tanh", None]), np.random.default_rng(0)
    head = nbr.Categorical(net)
    with inline("CartPole-v1", head) as pool:
        for net.layers[0].trainable in (True, True, False, False):
            shuffle_weights(rng, net)
            score = pool.evaluate([head.get_flat()], episodes=8, seed=0)
            with inline("CartPole-v1", head) as new:
                assert score == new.episodes(8, seed=0).returns.mean()
                pool.reset(seed=0)
                assert same(contents(pool.collect(20)), contents(new.collect(20)))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_a_reply_of_plain_data_gives_the_batch_of_a_pickled_one(env, monkeypatch):
    def batches():
        with inline(lambda: gym.make(env, max_episode_steps=6), num_envs=4, num_workers=2) as pool:
            return [pool.collect(steps) for steps in (1, 1, 9, 2, 1100)]

    decoded, from_plain = [], Fragments.from_plain
    monkeypatch.setattr(Fragments, "from_plain", lambda *parts: decoded.append(1) or from_plain(*parts))
    plain = batches()
    assert len(decoded) == 10
    monkeypatch.setattr(Fragments, "to_plain", lambda self, frames: None)
    for ours, theirs in zip(plain, batches()):
        assert same(contents(ours), contents(theirs)) and ours.infos == theirs.infos
        assert all(part.flags.writeable for part in leaves_of(contents(ours)))


@pytest.mark.slow
def test_compiled_envs_send_their_infos_as_plain_data_too(monkeypatch):
    head = nbr.Categorical(nbr.NumpyMLP([500, 6], seed=0), mask="action_mask")
    decoded, from_plain = [], Fragments.from_plain
    monkeypatch.setattr(Fragments, "from_plain", lambda *parts: decoded.append(1) or from_plain(*parts))
    with inline(nbr.compiled("Taxi-v4"), head, num_envs=4, num_workers=2) as pool:
        batches = [pool.collect(steps) for steps in (3, 3, 1500)]
    assert len(decoded) == 6
    with inline("Taxi-v4", head, num_envs=4, num_workers=2) as by_id:
        for ours in batches:
            theirs = by_id.collect(ours.steps)
            assert same(contents(ours), contents(theirs))
            assert same(ours.infos, theirs.infos)
            assert ours.infos[-1][-1]["action_mask"].flags.writeable
