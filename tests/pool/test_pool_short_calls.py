"""Short calls with changing weights take shortcuts, and must give the very same data as the long way."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from pool_envs import contents, inline, same

import nbrollout as nbr
from nbrollout.data.fragment import Fragments
from nbrollout.policy.engines.litert import dense_runner, graph
from nbrollout.policy.noise import NoiseAhead
from nbrollout.spaces import leaves_of


def dense(widths, activations):
    layers = map(keras.layers.Dense, widths[1:], activations)
    return keras.Sequential([keras.Input((widths[0],)), *layers])


def shuffle_weights(rng, *nets):
    for net in nets:
        net.set_weights([rng.normal(0, 0.4, each.shape) for each in net.get_weights()])


@pytest.fixture
def loads(monkeypatch):
    """A list that grows whenever LiteRT loads a graph with constant weights."""
    made, runner = [], graph.Runner
    monkeypatch.setattr(graph, "Runner", lambda *args: made.append(1) or runner(*args))
    return made


def results_with_new_weights(env, head, loads):
    rng, results = np.random.default_rng(0), []
    with inline(env, head, num_envs=5) as pool:
        for number, steps in enumerate((1, 1, 3, 40, 1, 2)):
            shuffle_weights(rng, head.net, *[head.critic] * (number % 2))
            if number == 2:
                loads.clear()
            results.append(contents(pool.collect(steps)))
        candidates = rng.normal(0, 0.4, (7, len(head.get_flat())))
        results += [pool.evaluate(candidates, episodes=count, max_steps=150) for count in (1, 6)]
    return results


@pytest.mark.parametrize(
    "env, make, widths, activations",
    [
        ("CartPole-v1", nbr.Categorical, [4, 64, 64, 2], ["tanh", "tanh", None]),
        ("Acrobot-v1", nbr.Categorical, [6, 37, 3], ["relu", "softmax"]),
        ("Pendulum-v1", nbr.Gaussian, [3, 1, 19, 1], [None, "relu", "tanh"]),
    ],
)
def test_new_weights_without_a_new_interpreter_give_the_same_bits(env, make, widths, activations, loads, monkeypatch):
    head = make(dense(widths, activations), critic=dense([widths[0], 9, 1], ["tanh", None]))
    start = head.critic.get_weights()
    checked, check = [], graph.checked_runner
    monkeypatch.setattr(graph, "checked_runner", lambda *args: checked.append(check(*args)) or checked[-1])
    monkeypatch.setattr("nbrollout.policy.sender.PolicySender.check_engine", lambda *args: None)
    quick = results_with_new_weights(env, head, loads)
    if None in checked:
        pytest.skip("On this CPU, LiteRT rounds differently when the weights are inputs.")
    assert len(checked) == 2 and not loads
    head.critic.set_weights(start)
    monkeypatch.setattr(graph, "checked_runner", lambda *args: None)
    assert same(quick, results_with_new_weights(env, head, loads)) and loads


def test_a_runner_that_rounds_differently_is_not_used(monkeypatch):
    run, net = dense_runner.DenseRunner._run, dense([4, 8, 2], ["tanh", None])
    with inline("CartPole-v1", nbr.Categorical(net)) as right, inline("CartPole-v1", nbr.Categorical(net)) as pool:
        for seed in range(3):
            shuffle_weights(np.random.default_rng(seed), net)
            expected = right.collect(9)
            with monkeypatch.context() as patch:
                patch.setattr(dense_runner.DenseRunner, "_run", lambda *args: [np.nextafter(run(*args)[0], 9)])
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


@pytest.mark.parametrize("seed", range(5))
def test_noise_that_is_drawn_ahead_changes_no_data(seed, monkeypatch):
    """Any schedule of lengths, heads and resets. With 45 envs, a longer call takes them in two groups."""
    net = nbr.NumpyMLP([4, 2], seed=0)
    heads = [
        nbr.Categorical(net),
        nbr.EpsilonGreedy(net, 0.5),
        nbr.EpsilonGreedy(net, 0.2),
        nbr.Deterministic(net),
        None,
    ]

    def batches():
        rng = np.random.default_rng(seed)
        with inline("CartPole-v1", heads[0], num_envs=45 if seed % 2 else 3) as pool:
            for _ in range(40):
                if rng.random() < 0.3:
                    pool.policy = heads[rng.integers(len(heads))]
                if rng.random() < 0.1:
                    pool.reset(seed=[None, 5][rng.integers(2)])
                yield contents(pool.collect(rng.choice([1, 1, 2, 7, 30, 31, 33])))

    ahead = list(batches())
    monkeypatch.setattr(NoiseAhead, "is_worth_it", lambda *args: False)
    assert same(ahead, list(batches()))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_a_reply_of_plain_data_gives_the_batch_of_a_pickled_one(env, monkeypatch):
    def batches():
        with inline(lambda: gym.make(env, max_episode_steps=6), num_envs=4, num_workers=2) as pool:
            return [pool.collect(steps) for steps in (1, 1, 9, 2)]

    decoded, from_plain = [], Fragments.from_plain
    monkeypatch.setattr(Fragments, "from_plain", lambda plain: decoded.append(1) or from_plain(plain))
    plain = batches()
    assert len(decoded) == 8
    monkeypatch.setattr(Fragments, "to_plain", lambda self: None)
    for ours, theirs in zip(plain, batches()):
        assert same(contents(ours), contents(theirs)) and ours.infos == theirs.infos
        assert all(part.flags.writeable for part in leaves_of(contents(ours)))
