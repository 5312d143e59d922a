import math

import numpy as np
import pytest
from gymnasium import spaces
from pool_envs import Counter, constant_network, inline, same, sampler

import nbrollout as nbr

ONE = spaces.Box(-1, 1, (1,))
BOX = spaces.Box(np.float32([-1, 0]), np.float32([1, 10]))


def collected(head, actions, steps=1500):
    return inline(sampler(ONE, actions), head).collect(steps)


def normal_log_density(x, mean, log_std):
    return (-0.5 * ((x - mean) / np.exp(log_std)) ** 2 - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


@pytest.mark.parametrize("from_logits", [True, False])
def test_categorical_samples_its_distribution_from_the_space_s_start(from_logits):
    probabilities = np.array([0.1, 0.0, 0.6, 0.3])
    net = constant_network(
        1, [math.log(p) + 5 if p else -np.inf for p in probabilities] if from_logits else probabilities
    )
    batch = collected(nbr.Categorical(net, from_logits), spaces.Discrete(4, start=-1))
    assert np.bincount(batch.actions.ravel() + 1) / 4500 == pytest.approx(probabilities, abs=0.03)
    assert np.allclose(batch.extras["log_probs"], np.log(probabilities[batch.actions + 1]), atol=1e-6)


def test_categorical_sums_log_probs_over_multidiscrete_parts():
    first, second = np.array([0.2, 0.8]), np.array([0.5, 0.4, 0.1])
    head = nbr.Categorical(constant_network(1, np.log([*first, *second])))
    batch = collected(head, spaces.MultiDiscrete([2, 3], start=[5, 0]), 200)
    expected = np.log(first[batch.actions[..., 0] - 5] * second[batch.actions[..., 1]])
    assert np.allclose(batch.extras["log_probs"], expected, atol=1e-6)


@pytest.mark.parametrize("network_gives_it", [False, True])
def test_gaussian_records_what_it_sampled_and_the_env_gets_it_clipped(network_gives_it):
    mean, log_std = np.array([0.5, 2.0]), np.array([0.0, -1.0])
    head = nbr.Gaussian(
        constant_network(1, [*mean, *log_std] if network_gives_it else mean), log_std * (not network_gives_it)
    )
    batch = collected(head, BOX)
    assert batch.actions.mean((0, 1)) == pytest.approx(mean, abs=0.05)
    assert batch.actions.std((0, 1)) == pytest.approx(np.exp(log_std), rel=0.05)
    assert np.allclose(batch.extras["log_probs"], normal_log_density(batch.actions, mean, log_std), atol=1e-4)
    assert same(
        np.array([[info["action"] for info in row] for row in batch.infos]), batch.actions.clip(BOX.low, BOX.high)
    )


def test_squashed_gaussian_has_both_jacobians():
    batch = collected(nbr.SquashedGaussian(constant_network(1, [0.3, -0.2]), -0.7), BOX, 200)
    unit = (batch.actions.astype(float) - [0, 5]) / [1, 5]
    expected = normal_log_density(np.arctanh(unit), [0.3, -0.2], -0.7) - np.log((1 - unit**2) * [1, 5]).sum(-1)
    assert np.allclose(batch.extras["log_probs"], expected, atol=1e-3)


def test_squashed_gaussian_stays_finite_where_tanh_saturates():
    assert np.isfinite(
        collected(nbr.SquashedGaussian(constant_network(1, [50, -50])), BOX, 5).extras["log_probs"]
    ).all()


def test_epsilon_greedy_follows_its_setting_between_calls():
    head = nbr.EpsilonGreedy(constant_network(1, [0, 3, 1]), 0.3)
    pool = inline(sampler(ONE, spaces.Discrete(3)), head)
    batch = pool.collect(1500)
    assert np.bincount(batch.actions.ravel()) / 4500 == pytest.approx([0.1, 0.8, 0.1], abs=0.03)
    assert np.allclose(np.exp(batch.extras["log_probs"]), np.where(batch.actions == 1, 0.8, 0.1))
    assert all((episode.actions == 1).all() for episode in pool.episodes(20, deterministic=True))
    head.epsilon = 0
    assert (pool.collect(100).actions == 1).all()


@pytest.mark.parametrize(
    ("space", "output", "action"),
    [
        (spaces.Discrete(3, start=2), [0, 0, 1], 4),
        (spaces.Discrete(3), [2], 2),
        (spaces.MultiDiscrete([2, 2]), [0, 1, 1, 0], [1, 0]),
        (BOX, [7, 3], [7, 3]),
    ],
)
def test_a_bare_network_is_deterministic(space, output, action):
    assert collected(constant_network(1, output), space, 1).actions[0, 0].tolist() == action


def test_critic_values_the_true_successor():
    critic = nbr.NumpyMLP([1, 1])
    critic.set_weights([[[10.0]], [1.0]])
    batch = inline(Counter, nbr.Categorical(nbr.NumpyMLP([1, 2]), critic=critic)).collect(200)
    assert same(batch.extras["values"], 10 * batch.observations[..., 0] + 1)
    assert same(batch.extras["next_values"], 10 * batch.next_observations[..., 0] + 1)


def test_normalisation_moves_only_when_the_notebook_says():
    norm, critic = nbr.RunningNorm(), nbr.NumpyMLP([1, 1])
    critic.set_weights([[[1.0]], [0.0]])
    pool = inline(Counter, nbr.Categorical(nbr.NumpyMLP([1, 2]), critic=critic, normalize=norm))
    first, second = pool.collect(4), pool.collect(7)
    assert same(second.extras["values"], second.observations[..., 0]) and first.policy_version == second.policy_version
    norm.update(first)
    norm.update(second)
    seen = np.concatenate([first.observations, second.observations])
    assert (norm.mean[0], norm.var[0], norm.count) == pytest.approx((seen.mean(), seen.var(), 33))
    third = pool.collect(3)
    assert same(third.extras["values"], norm(third.observations)[..., 0])
    assert np.allclose(third.extras["values"], (third.observations[..., 0] - seen.mean()) / seen.std())


def test_running_norm_scales_nested_observations_but_not_indices():
    norm = nbr.RunningNorm()
    for _ in range(2):
        norm.update({"x": np.float32([[0], [2]]), "k": np.array([1, 5])})
    scaled = norm({"x": np.float32([[3]]), "k": np.array([5])})
    assert scaled["x"].tolist() == [[2]] and scaled["k"].tolist() == [5]
    with pytest.raises(ValueError, match="NaN"):
        norm.update({"x": np.float32([[np.nan]]), "k": np.array([1])})


def test_flat_weights_round_trip_in_order():
    head = nbr.Deterministic(nbr.NumpyMLP([2, 3, 1]))
    head.set_flat(np.arange(13))
    assert head.net.weights[0].tolist() == [[0, 1, 2], [3, 4, 5]] and head.get_flat().tolist() == list(range(13))
    with pytest.raises(ValueError, match=r"\(13,\)"):
        head.set_flat(np.zeros(12))


def test_policy_can_be_swapped_without_a_restart():
    pool = inline(Counter)
    pool.collect(1)
    for policy, action in [
        (constant_network(1, [0, 1]), 1),
        (nbr.Unbatched(lambda o: 0), 0),
        (lambda o: o[:, 0] > -1, 1),
    ]:
        pool.policy = policy
        assert (pool.collect(1).actions == action).all()
    with pytest.raises(ValueError, match="shape"):
        pool.policy = nbr.NumpyMLP([9, 2])
    batch = pool.collect(1)
    assert (batch.actions == 1).all() and not batch.first.any() and pool.engine == "python"


def test_unbatched_extras_are_stacked_and_its_edits_stay_its_own():
    def policy(observation):
        observation += 100
        return 1, {"seen": observation}

    batch = inline(Counter, nbr.Unbatched(policy)).collect(3)
    assert same(batch.extras["seen"], batch.observations + 100)
