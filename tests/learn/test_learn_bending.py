"""`optimizer=`, `rewards=`, `buffer=` and `history.batch`, also across `resume=`, `checkpoint=` and a job."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from learn_envs import Sampled
from test_learn_hindsight import Walk, reward_of

import nbrollout as nbr
from nbrollout import learn
from nbrollout.learn import HindsightBuffer, ReplayBuffer, Run, make_optimizer

pytestmark = pytest.mark.slow
BOX = spaces.Box(-1, 1, (2,))
SMALL = {"total_steps": 32, "batch_size": 16, "minibatch_size": 8, "jit_compile": False, "progress": False}


def make_pool(name="dqn", wrap=lambda env: env):
    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    policy = nbr.EpsilonGreedy(net, 1) if name == "dqn" else nbr.SquashedGaussian(net, persistence=0.5)
    env = Sampled(BOX, spaces.Discrete(2) if name == "dqn" else BOX)
    return nbr.RolloutPool(wrap(env), policy, backend="inline", seed=0)


def trained(name="dqn", wrap=lambda env: env, **settings):
    with make_pool(name, wrap) as pool:
        if name == "sac":
            settings["critics"] = [learn.make_critic(pool, with_actions=True, hidden=[2], seed=0)]
        history = getattr(learn, name)(pool, **SMALL | settings)
    return history, pool.policy.get_flat()


def demonstrations(count=4, kind=ReplayBuffer):
    buffer = kind(1000)
    with nbr.RolloutPool(Sampled(BOX, spaces.Discrete(2)), backend="inline", seed=1) as pool:
        buffer.add(pool.episodes(count))
    return buffer


def stepped(like, *, total=2, resume=None, checkpoint=None, **options):
    """Takes a step with a gradient of 1 for each row of the run, and gives the history and how far each weight went."""
    with make_pool() as pool:
        start = [each.numpy() for each in pool.policy.net.weights]
        run = Run("mine", pool, total=total, unit="epochs", progress=False, resume=resume, checkpoint=checkpoint)
        run.check(optimizer=like)
        optimizer = make_optimizer(run, pool.policy.net.weights, owners=[pool.policy], like=like, **options)
        with run:
            while run.going:
                optimizer.set_rate()
                optimizer.apply([keras.ops.ones_like(each) for each in optimizer.variables])
                run.record()
        return run.history, [before - each.numpy() for before, each in zip(start, pool.policy.net.weights)]


@pytest.mark.parametrize(
    ("like", "options", "distance"),
    [
        (lambda: keras.optimizers.SGD(0.5), {}, 1),
        (lambda: keras.optimizers.SGD(0.5), {"learning_rate": 1e-3}, 2e-3),
        (lambda: keras.optimizers.SGD(0.5), {"anneal": True}, 0.75),
        (lambda: keras.optimizers.SGD(0.5, momentum=0.5), {}, 1.25),
        (lambda: keras.optimizers.SGD(0.5), {"learning_rate": lambda left: left}, 1.5),
        (
            lambda: keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.25)),
            {"anneal": True},
            1.25,
        ),
        (lambda: keras.optimizers.SGD(lambda: 0.25), {}, 0.5),
        (lambda: "SGD", {}, 0.02),
        (lambda: keras.optimizers.SGD, {}, 0.02),
    ],
)
def test_an_optimizer_brings_its_rule_and_its_rate_unless_one_is_given(like, options, distance):
    like = like()
    np.testing.assert_allclose(stepped(like, **options)[1][1], distance, rtol=1e-4)
    assert getattr(like, "built", False) is False


def test_an_optimizer_keeps_what_it_excludes_from_weight_decay():
    like = keras.optimizers.SGD(0.5, weight_decay=0.5)
    like.exclude_from_weight_decay(var_names=["bias"])
    kernel, bias = stepped(like)[1]
    assert (bias == 1).all() and not np.allclose(kernel, 1, atol=0.01)


def test_the_same_optimizer_goes_on_with_its_state_and_another_kind_starts_afresh(tmp_path):
    def momentum():
        return keras.optimizers.SGD(0.5, momentum=0.5)

    history, _ = stepped(momentum(), total=1, checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"optimizer.momentum was 0.5, and is 0.9"):
        stepped(keras.optimizers.SGD(0.5, momentum=0.9), checkpoint=tmp_path)
    np.testing.assert_allclose(stepped(momentum(), checkpoint=tmp_path)[1][1], 1.25)
    # RMSprop has as many variables, and would take the root of the negative momentum.
    np.testing.assert_allclose(stepped(keras.optimizers.RMSprop(0.1, rho=0.75), resume=history)[1][1], 0.7, rtol=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "text"),
    [
        (lambda: 0.01, "optimizer must be a Keras optimizer"),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "optimizer expects a scaled loss"),
    ],
)
def test_an_optimizer_that_can_not_be_used_is_named(optimizer, text):
    with pytest.raises((TypeError, ValueError), match=text):
        trained(optimizer=optimizer())


@pytest.mark.parametrize("name", ["ppo", "trpo", "dqn", "sac"])
def test_a_learner_takes_the_optimizer_and_learns_from_the_rewards_as_from_an_env_that_paid_them(name):
    seen = []

    def shaped(batch):
        batch.rewards *= -3  # Users write it in place too.
        return batch.rewards

    def callback(history):
        seen.append(history.batch)
        history[-1]["shaped"] = history.batch.rewards.mean()

    epsilon = 1e-5 if name == "ppo" else 1e-7
    optimizer = keras.optimizers.Adam(0.03, epsilon=epsilon)
    history, weights = trained(name, rewards=shaped, optimizer=optimizer, callback=callback)
    paid, same = trained(name, lambda env: gym.wrappers.TransformReward(env, lambda r: -3 * r), learning_rate=0.03)
    np.testing.assert_array_equal(weights, same)
    assert history[-1]["mean_return"] == pytest.approx(paid[-1]["mean_return"] / -3) and history.batch is None
    assert history["shaped"].tolist() == [(-3 * batch.extras["env_rewards"]).mean() for batch in seen]


@pytest.mark.parametrize(
    ("rewards", "error", "text"),
    [
        (
            lambda batch: batch.rewards.ravel(),
            ValueError,
            r"rewards= must return .* \(2, 8\); but it gave shape \(16,\)",
        ),
        (lambda batch: batch.rewards[0], ValueError, r"rewards= must return .* shape \(8,\)"),
        (lambda batch: None, ValueError, "rewards= must return .* but it gave None"),
        (lambda batch: batch, ValueError, "rewards= must return .* but it gave <Batch"),
        (lambda batch: batch.rewards + np.inf, FloatingPointError, "rewards= gave NaN or infinity"),
        (np.zeros(3), TypeError, "rewards must be a function"),
    ],
)
def test_rewards_that_do_not_fit_are_named_before_the_first_update(rewards, error, text):
    with pytest.raises(error, match=text):
        trained(rewards=rewards)


def test_a_checkpoint_belongs_to_its_rewards_and_its_demonstrations(tmp_path):
    def doubled(batch):
        return 2 * batch.rewards

    settings = {"checkpoint": tmp_path, "learning_starts": 10**6}
    used = demonstrations()
    trained(rewards=doubled, buffer=used, **settings)
    assert len(used) == 12 + 32
    with pytest.raises(ValueError, match="rewards was .* and is None"):
        trained(buffer=demonstrations(), **settings)
    other = demonstrations(5)
    with pytest.raises(ValueError, match="buffer.contents was '12 transitions"):
        trained(rewards=doubled, buffer=other, **settings)
    assert len(other) == 15
    trained(rewards=doubled, buffer=used, total_steps=48, **settings)  # The same cell, on the same objects.
    again = demonstrations()
    trained(rewards=doubled, buffer=again, total_steps=64, **settings)  # The same cell, as in a new kernel.
    assert (len(used), len(again)) == (12 + 48, 12 + 64)
    np.testing.assert_array_equal(again._fields["rewards"][:60], used._fields["rewards"][:60])


def test_resume_fills_an_empty_buffer_and_never_overwrites_what_the_user_has_added():
    settings = {"learning_starts": 10**6}
    buffer = demonstrations()
    first, _ = trained(buffer=buffer, **settings)
    with make_pool() as pool:
        buffer.add(pool.episodes(2))
    empty = ReplayBuffer(500)
    for each in (buffer, empty):
        trained(buffer=each, resume=first, total_steps=48, **settings)
    assert (len(buffer), len(empty)) == (12 + 32 + 6 + 16, 12 + 32 + 16)


def test_demonstrations_are_learnt_from():
    """Only the demonstrations are ever paid, for the action 1."""
    with make_pool() as pool:
        shown = pool.episodes(200)
        for episode in shown:
            episode.rewards[:] = episode.actions
        buffer = ReplayBuffer(1000)
        buffer.add(shown)
        settings = {"gamma": 0, "updates_per_step": 10, "learning_rate": 0.05, "learning_starts": 0}
        learn.dqn(pool, buffer=buffer, rewards=lambda batch: 0 * batch.rewards, **SMALL | settings)
        np.testing.assert_allclose(pool.policy.action_values(np.zeros(2)), [0, 0.95], atol=0.1)


def test_a_job_with_hindsight_stops_and_goes_on_from_its_checkpoint(tmp_path):
    def start(**settings):
        keras.utils.set_random_seed(0)
        inputs = {
            key: keras.Input(space.shape, name=key) for key, space in Walk.observation_space.items() if key != "id"
        }
        goals = keras.layers.Concatenate()([inputs["achieved_goal"], inputs["desired_goal"]])
        policy = nbr.EpsilonGreedy(keras.Model(inputs, keras.layers.Dense(2)(goals)), 1)
        with nbr.RolloutPool(Walk, policy, backend="inline", seed=0) as pool:
            buffer = HindsightBuffer(1000, reward_of)
            settings = SMALL | {"total_steps": 64, "optimizer": "rmsprop", "checkpoint": tmp_path} | settings
            return learn.start(learn.dqn, pool, buffer=buffer, **settings).result(), buffer

    def press_stop(history):
        if len(history) == 2:
            raise KeyboardInterrupt

    assert start(callback=press_stop)[0].ending == "interrupted"
    history, buffer = start()
    assert history["steps"].tolist() == [16, 32, 48, 64] and len(buffer) == 64
    with pytest.raises(ValueError, match="rewards= can't be used with a HindsightBuffer"):
        start(rewards=lambda batch: batch.rewards)
