"""Each learner's update against the same calculation in NumPy, and the heads that they rely on."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from learn_envs import Sampled

import nbrollout as nbr
from nbrollout import learn

pytestmark = pytest.mark.slow
BOX = spaces.Box(-1, 1, (3,))


def inline(env, policy, **options):
    return nbr.RolloutPool(env, policy, **{"backend": "inline", "seed": 0, "num_envs": 4, **options})


def linear(outputs, inputs=3):
    import keras

    net = keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(outputs, use_bias=False)])
    net.set_weights([np.random.default_rng(outputs).normal(size=(inputs, outputs))])
    return net


def spy_on(pool, monkeypatch):
    """The list of the batches that the pool gives from now on."""
    batches, collect = [], pool.collect
    monkeypatch.setattr(pool, "collect", lambda steps: batches.append(collect(steps)) or batches[-1])
    return batches


def gradient(function, x, step=1e-4):
    return np.array([function(x + step * each) - function(x - step * each) for each in np.eye(len(x))]) / (2 * step)


class Masked(Sampled):
    """Forbids the first action where the observation's first number is positive. Half its episodes are truncated."""

    def reset(self, **options):
        observation, _ = super().reset(**options)
        return observation, {"legal": np.array([observation[0] <= 0, 1, 1])}

    def step(self, action):
        observation, reward, ends, _, _ = super().step(action)
        is_cut = observation[1] > 0
        return (
            observation,
            reward,
            ends and not is_cut,
            ends and is_cut,
            {"legal": np.array([observation[0] <= 0, 1, 1])},
        )


def log_softmax(logits, mask):
    logits = np.where(mask, logits, -1e9)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("jit_compile", [True, False])
def test_dqn_s_steps_are_adam_on_double_q_targets_from_a_slow_copy(jit_compile, monkeypatch):
    samples, sample = [], learn.ReplayBuffer.sample
    monkeypatch.setattr(learn.ReplayBuffer, "sample", lambda *a, **k: samples.append(sample(*a, **k)) or samples[-1])
    policy = nbr.EpsilonGreedy(linear(3), 0.5, mask="legal")
    w = target = policy.net.get_weights()[0].astype(float)
    options = {"minibatch_size": 16, "learning_rate": 0.2, "tau": 0.1, "gamma": 0.9, "n_step": 2, "anneal": False}
    with inline(Masked(BOX, spaces.Discrete(3, start=5)), policy) as pool:
        history = learn.dqn(pool, total_steps=40, max_grad_norm=1e9, jit_compile=jit_compile, progress=False, **options)
    m, v, losses, at = 0, 0, [], np.arange(16)
    assert set(samples[0]["discounts"].round(6)) == {0.9, 0.81} and samples[0]["truncated"].any()
    for t in range(1, 11):
        rows = {name: value[16 * (t - 1) : 16 * t] for name, value in samples[0].items()}
        best = np.where(rows["next_mask"], rows["next_observations"] @ w, -np.inf).argmax(1)
        y = rows["rewards"] + ~rows["terminated"] * rows["discounts"] * (rows["next_observations"] @ target)[at, best]
        error = (rows["observations"] @ w)[at, rows["actions"] - 5] - y
        g = rows["observations"].T @ (np.eye(3)[rows["actions"] - 5] * error[:, None]) * 2 / 16
        m, v, losses = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2, [*losses, np.mean(error**2)]
        w = w - 0.2 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-7)
        target = target + 0.1 * (w - target)
    np.testing.assert_allclose(policy.net.get_weights()[0], w, atol=2e-3)
    assert history[0]["q_loss"] == pytest.approx(np.mean(losses), rel=2e-3)


@pytest.mark.parametrize("kind", ["masked", "gaussian"])
def test_trpo_takes_the_natural_gradient_step_and_reports_its_kl(kind, monkeypatch):
    is_masked = kind == "masked"
    policy = nbr.Categorical(linear(3), mask="legal") if is_masked else nbr.Gaussian(linear(2), -0.5)
    env = Masked(BOX, spaces.Discrete(3)) if is_masked else Sampled(BOX, spaces.Box(-1, 1, (2,)))

    def weights():
        return np.concatenate([policy.get_flat(), [] if is_masked else np.resize(np.array(policy.log_std), 2)])

    old = weights()
    with inline(env, policy) as pool:
        batches = spy_on(pool, monkeypatch)
        history = learn.trpo(
            pool, total_steps=400, damping=0.01, scale_rewards=False, jit_compile=is_masked, progress=False
        )
    (batch,), x = batches, batches[0].flatten()["observations"]
    values = batch.extras["values"], batch.extras["next_values"]
    rows = batch.flatten(advantages=nbr.gae(batch.rewards, *values, batch.terminated, batch.truncated))
    advantages = (rows["advantages"] - rows["advantages"].mean()) / rows["advantages"].std()

    def log_probs(theta):
        if is_masked:
            return log_softmax(x @ theta.reshape(3, 3), rows["mask"])[np.arange(400), rows["actions"]]
        z = (rows["actions"] - x @ theta[:6].reshape(3, 2)) / np.exp(theta[6:])
        return (-0.5 * z**2 - theta[6:]).sum(1)

    def kl(theta):
        if is_masked:
            p, q = (log_softmax(x @ each.reshape(3, 3), rows["mask"]) for each in (old, theta))
            return (np.exp(p) * (p - q)).sum(1).mean()
        squares = np.exp(2 * old[6:]) + (x @ (theta - old)[:6].reshape(3, 2)) ** 2
        return (theta[6:] - old[6:] + squares / (2 * np.exp(2 * theta[6:])) - 0.5).sum(1).mean()

    g = gradient(lambda theta: np.mean(np.exp(log_probs(theta) - log_probs(old)) * advantages), old)
    fisher = gradient(lambda theta: gradient(kl, theta), old) + 0.01 * np.eye(len(old))
    direction = np.linalg.solve(fisher, g)
    full_step = direction * np.sqrt(2 * 0.01 / (direction @ fisher @ direction))
    expected = next(old + 0.8**k * full_step for k in range(10) if kl(old + 0.8**k * full_step) <= 0.01)
    np.testing.assert_allclose(weights(), expected, atol=2e-3)
    assert history[0]["kl"] == pytest.approx(kl(weights()), rel=1e-2) and 0.004 < history[0]["kl"] <= 0.01


def shared(order="policy, value"):
    """A recurrent network if `order` names a state."""
    from keras import Input, Model, layers, utils

    utils.set_random_seed(0)
    x, h = Input((3,)), Input((4,))
    hidden, (after,) = layers.GRUCell(4)(x, [h]) if "state" in order else (layers.Dense(4, "tanh")(x), [None])
    outputs = {"policy": layers.Dense(3, "softmax")(hidden), "value": layers.Dense(1)(hidden), "state": after}
    net = Model([x, h] if "state" in order else x, [outputs[name] for name in order.split(", ")])
    state = np.full(4, 0.5) if "state" in order else None
    return nbr.Categorical(net, critic=net if "value" in order else None, state=state, normalize=nbr.RunningNorm())


@pytest.mark.parametrize("order", ["policy, value", "policy, state, value", "policy, value, state"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_network_that_is_its_own_critic_gives_the_values_of_true_successors(order, is_batched, tmp_path):
    policy, make = shared(order), lambda: Masked(BOX, spaces.Discrete(3))
    with inline(nbr.Batched(lambda n: gym.vector.SyncVectorEnv([make] * n)) if is_batched else make, policy) as pool:
        found = [pool.collect(7).flatten(), pool.episodes(5).flatten()]
        policy.save(tmp_path / "policy.zip")
        pool.policy = nbr.load_policy(tmp_path / "policy.zip")
        found.append(pool.collect(4).flatten())
    names = order.split(", ")

    def run(observations, state):
        return dict(zip(names, policy.net([observations, np.asarray(state)] if "state" in order else observations)))

    for rows in found:
        now = run(rows["observations"], rows.get("state"))
        np.testing.assert_allclose(rows["values"], now["value"][:, 0], atol=1e-5)
        np.testing.assert_allclose(
            rows["next_values"], run(rows["next_observations"], now.get("state"))["value"][:, 0], atol=1e-5
        )
        np.testing.assert_allclose(policy.value(rows["observations"], rows.get("state")), rows["values"], atol=1e-5)
        np.testing.assert_allclose(
            policy.log_prob(rows["observations"], rows["actions"], rows.get("state")), rows["log_probs"], atol=1e-5
        )
    (other := nbr.Categorical(shared(order).net, state=policy.state)).load(tmp_path / "policy.zip")
    assert other.critic is other.net
    if "state" not in order:
        expected = np.argmax(now["policy"], 1)
        assert (other(rows["observations"], deterministic=True) == expected).all()
        assert (np.asarray(policy.to_keras()(rows["observations"])) == expected).all()


@pytest.mark.parametrize(("order", "steps"), [("policy, state", 7), ("policy, state, value", 40)])
def test_the_sequence_form_repeats_the_workers_and_its_gradient_reaches_back(order, steps):
    import tensorflow as tf

    policy = shared(order)
    with inline(Masked(BOX, spaces.Discrete(3)), policy) as pool:
        policy.critic, policy.mask = policy.critic or learn.make_critic(pool, with_state=True), "legal"
        policy.normalize.update(pool.collect(4))
        batch = pool.collect(steps)
    observations, state, options = batch.observations, batch.extras["state"], {"first": batch.first}
    assert batch.first[1:].any() and not batch.first[0].any()

    def loss(state=state):
        log_probs = policy.log_prob(observations, batch.actions, state, mask=batch.extras["mask"], **options)
        return log_probs, policy.value(observations, state, **options)

    def slope():
        with tf.GradientTape() as tape:
            total = tf.reduce_mean(loss())
        return tape.gradient(total, policy.net.trainable_weights[1])

    for found in (loss(), loss(state[0]), tf.function(loss)()):
        np.testing.assert_allclose(found, [batch.extras["log_probs"], batch.extras["values"]], atol=1e-4)
    kernel = policy.net.trainable_weights[1]
    start, direction = kernel.numpy(), np.sign(found := slope())
    np.testing.assert_allclose(tf.function(slope)(), found, atol=1e-5)

    def along(distance):
        kernel.assign(start + np.float32(distance[0]) * direction)
        return float(np.mean(loss()))

    assert gradient(along, np.zeros(1), 1e-2)[0] == pytest.approx(np.abs(found).sum(), rel=0.02)
    kernel.assign(start)
    options.clear()
    assert np.abs(slope() - found).max() > 0.05 * np.abs(found).max()


class Cue(gym.Env):
    """Shows a sign, then nothing for two steps, and pays for the action that names the sign."""

    observation_space, action_space = BOX, spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.t = self.np_random.integers(3), 0
        return np.eye(3, dtype="f4")[self.sign], {}

    def step(self, action):
        self.t += 1
        return np.zeros(3, "f4"), float(self.t == 3 and action == self.sign), self.t == 3, False, {}


@pytest.mark.parametrize("order", ["policy, state", "policy, state, value"])
def test_recurrent_ppo_learns_to_remember(order):
    options = {"batch_size": 500, "sequence_length": 6, "progress": False}
    with inline(Cue, shared(order)) as pool:
        still = learn.ppo(pool, total_steps=100, learning_rate=1e-12, jit_compile=False, **options)
        assert abs(still[0]["kl"]) < 1e-6
        learn.ppo(pool, total_steps=10_000, learning_rate=0.01, **options)
        assert pool.episodes(30, deterministic=True).returns.min() == 1


def test_target_kl_ends_an_update_early():
    moved = []
    for target_kl in (None, 1e-9):
        with inline(Cue, nbr.Categorical(linear(3))) as pool:
            before = pool.policy.get_flat()
            learn.ppo(pool, total_steps=512, target_kl=target_kl, jit_compile=False, progress=False)
            moved.append(np.abs(pool.policy.get_flat() - before).max())
    assert 0 < moved[1] <= 4.2e-3 < moved[0] / 2  # An epoch is four steps of Adam, of about 1e-3 each.


@pytest.mark.parametrize("name", ["dqn", "trpo", "ppo"])
def test_a_short_run_learns_cartpole(name):
    from keras import Input, Model, layers, utils

    utils.set_random_seed(0)
    hidden = layers.Dense(64, "tanh")(x := Input((4,)))
    net = Model(
        x, [layers.Dense(2, "softmax")(hidden), layers.Dense(1)(hidden)] if name == "ppo" else layers.Dense(2)(hidden)
    )
    policy = nbr.EpsilonGreedy(net, 1) if name == "dqn" else nbr.Categorical(net, critic=net if name == "ppo" else None)
    with inline("CartPole-v1", policy, num_envs=8) as pool:
        getattr(learn, name)(pool, total_steps=30_000, progress=False)
        assert pool.episodes(10, deterministic=True).returns.mean() > 150


def test_a_head_that_does_not_suit_is_refused_by_naming_what_does():
    env = Sampled(BOX, spaces.Discrete(3))
    for learner, policy, text in [
        (learn.dqn, nbr.Categorical(linear(3)), "needs the head nbr.EpsilonGreedy.*use ppo or trpo"),
        (learn.trpo, nbr.EpsilonGreedy(linear(3), 0.1), "needs the head nbr.Categorical.*use dqn"),
        (learn.trpo, shared(), "a critic of its own, or use ppo"),
        (learn.trpo, shared("policy, state"), "recurrent.*use ppo"),
        (
            learn.dqn,
            nbr.EpsilonGreedy(shared("policy, state").net, 0.1, state=np.zeros(4)),
            "recurrent.*without state=",
        ),
    ]:
        with inline(env, policy) as pool, pytest.raises((TypeError, ValueError), match=text):
            learner(pool, total_steps=100)
    with pytest.raises(ValueError, match=r"nbr\.Categorical\(net, critic=net\)"):
        inline(env, nbr.Categorical(shared().net))
    with inline(env, nbr.EpsilonGreedy(linear(3), 0.1)) as pool, pytest.raises(ValueError, match="Lower buffer_size"):
        learn.dqn(pool, total_steps=10**13, buffer_size=10**12)
