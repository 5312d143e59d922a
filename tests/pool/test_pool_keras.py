import importlib.util

import gymnasium as gym
import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers
from list_modules import ListModules
from pool_envs import Counter, contents, inline, same, sampler, stories

import nbrollout as nbr
from nbrollout.core.spaces import map_nested
from nbrollout.engines.litert import convert

pytestmark = pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")
slow = pytest.mark.slow
VECTOR, IMAGE, FREE = (
    spaces.Box(-1, 1, (4,), np.float64),
    spaces.Box(0, 255, (12, 12, 3), np.uint8),
    spaces.Box(-np.inf, np.inf, (2,)),
)


def mlp(*middle, shape=(4,), last=2):
    return keras.Sequential([keras.Input(shape), *middle, layers.Dense(last)])


class Tempered(layers.Layer):
    temperature = 1.0

    def call(self, x):
        return x / self.temperature


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.drop, self.out = layers.Dense(8, "relu"), layers.Dropout(0.5), layers.Dense(2)

    def call(self, x, training=True):
        return self.out(self.drop(self.hidden(x), training=training))


class Module(tf.Module):
    def __init__(self):
        self.kernel, self.dense = tf.Variable(tf.random.normal((4, 3))), layers.Dense(2)
        self.dense.build((None, 3))

    @tf.function
    def __call__(self, x):
        return self.dense(tf.tanh(x @ self.kernel))


def dict_network():
    inputs = {"pixels": keras.Input((12, 12, 3), name="pixels"), "kind": keras.Input((), dtype="int32", name="kind")}
    joined = layers.Concatenate()(
        [layers.GlobalAveragePooling2D()(inputs["pixels"]), layers.Embedding(5, 3)(inputs["kind"])]
    )
    return keras.Model(inputs, layers.Dense(2)(joined))


def gru(width=1):
    observations, state = keras.Input((width,)), keras.Input((6,))
    hidden, (new_state,) = layers.GRUCell(6)(observations, [state])
    return keras.Model([observations, state], [layers.Dense(2)(hidden), new_state])


def shake(net):
    rng = np.random.default_rng(0)
    for variable in [*net.variables, *(net.dense.variables if isinstance(net, Module) else ())]:
        if "float" in str(variable.dtype):
            variable.assign(variable.numpy() + rng.uniform(0, 0.1, variable.shape).astype("f4"))


def assert_acts_like(net, batch):
    rows = map_nested(
        lambda part: part.reshape(-1, *part.shape[2:]).astype("i4" if part.ndim == 2 else "f4"), batch.observations
    )
    expected = np.asarray(net(rows) if isinstance(net, Module) else net(rows, training=False))
    assert np.allclose(batch.actions.reshape(expected.shape), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def conversions(monkeypatch):
    made, real = [], convert.converted
    monkeypatch.setattr(convert, "converted", lambda traced: made.append(1) or real(traced))
    return made


NETWORKS = {
    "norms": (
        VECTOR,
        lambda: mlp(layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), layers.LayerNormalization()),
    ),
    "cnn": (
        IMAGE,
        lambda: mlp(
            layers.Rescaling(1 / 255),
            layers.Conv2D(4, 3, 2, activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPool2D(),
            layers.Flatten(),
            shape=(12, 12, 3),
        ),
    ),
    "custom": (
        VECTOR,
        lambda: mlp(layers.Dense(3, "gelu", use_bias=False), Tempered(), layers.Lambda(lambda x: x * x)),
    ),
    "subclassed": (VECTOR, Subclassed),
    "module": (VECTOR, Module),
    "dict": (spaces.Dict(kind=spaces.Discrete(5), pixels=IMAGE), dict_network),
    "lstm": (spaces.Box(-1, 1, (3, 4)), lambda: mlp(layers.LSTM(5), shape=(3, 4))),
    "attention": (
        spaces.Box(-1, 1, (3, 4)),
        lambda: keras.Model(
            x := keras.Input((3, 4)), layers.Dense(2)(layers.Flatten()(layers.MultiHeadAttention(2, 3)(x, x)))
        ),
    ),
}


@pytest.mark.parametrize("kind", [pytest.param(name, marks=() if name == "norms" else slow) for name in NETWORKS])
def test_litert_follows_the_weights_without_converting_again(kind, conversions):
    space, make = NETWORKS[kind]
    net = make()
    pool, other = (inline(sampler(space, FREE), net, num_envs=5, num_workers=count) for count in (1, 3))
    assert pool.engine == "litert"
    conversions.clear()
    for version in range(2):
        batch = pool.collect(4)
        assert_acts_like(net, batch)
        assert batch.policy_version == version
        assert same(contents(batch), contents(other.collect(4)))
        shake(net)
    assert not conversions


@slow
@pytest.mark.parametrize("engine", ["litert", "tensorflow"])
def test_a_layer_s_other_state_is_followed_too(engine, tmp_path):
    normalization, tempered = layers.Normalization(), Tempered()
    net = mlp(normalization, tempered)
    net.save_weights(tmp_path / "first.weights.h5")
    pool = inline(sampler(VECTOR, FREE), net, engine=engine)
    for change in (
        lambda: normalization.adapt(np.random.default_rng(0).normal(3, 2, (50, 4))),
        lambda: setattr(tempered, "temperature", 0.25),
        lambda: shake(net),
        lambda: net.load_weights(tmp_path / "first.weights.h5"),
    ):
        before = pool.collect(1).policy_version
        change()
        batch = pool.collect(2)
        assert_acts_like(net, batch)
        assert batch.policy_version > before


@slow
def test_training_converts_nothing_and_workers_never_import_tensorflow(conversions):
    net = mlp(layers.Dense(16, "tanh"))
    head = nbr.Categorical(net, critic=mlp(layers.Dense(16, "tanh"), last=1))
    with inline("CartPole-v1", head, backend="auto", num_envs=5, num_workers=2) as pool:
        local = inline("CartPole-v1", head, num_envs=5)
        conversions.clear()
        net.compile("adam", "mse")
        for _ in range(2):
            batch = pool.collect(30)
            assert same(contents(batch), contents(local.collect(30)))
            net.fit(batch.observations[0], np.ones((5, 2)), verbose=0)
        assert same(stories(pool.episodes(40)), stories(local.episodes(40)))
        assert len(conversions) <= 2
        assert pool.backend == "spawn"
        if psutil.LINUX:
            libraries = " ".join(each.path for each in psutil.Process(pool.workers[0].pid).memory_maps())
            assert "litert" in libraries and "libtensorflow" not in libraries


@slow
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_softmax_output_counts_as_probabilities(wrapped):
    net = keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax")])
    batch = inline("CartPole-v1", nbr.Categorical(tf.function(lambda x: net(x)) if wrapped else net)).collect(5)
    probabilities = net(batch.observations[:, 0]).numpy()[range(5), batch.actions[:, 0]]
    assert np.allclose(batch.extras["log_probs"][:, 0], np.log(probabilities), atol=1e-5)


@slow
def test_gaussian_takes_two_outputs_or_a_variable():
    x = keras.Input((4,))
    two = keras.Model(
        x,
        [
            layers.Dense(2)(x),
            layers.Dense(2, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(-20))(x),
        ],
    )
    batch = inline(sampler(VECTOR, FREE), nbr.Gaussian(two)).collect(3)
    assert np.allclose(batch.actions[0], two(batch.observations[0])[0], atol=1e-5)
    net, log_std = mlp(), tf.Variable([0.0, 0.0])
    pool = inline(sampler(VECTOR, FREE), nbr.Gaussian(net, log_std))
    log_std.assign([-20.0, -20.0])
    assert_acts_like(net, pool.collect(3))


@slow
@pytest.mark.parametrize("engine", ["litert", "tensorflow"])
def test_recurrent_state_survives_calls_and_updates_and_resets_with_the_episode(engine):
    net, initial = gru(), np.full(6, 0.5)
    critic = keras.Model(net.input, layers.Dense(1)(net.output[1]))
    pool = inline(lambda: Counter(5), nbr.Categorical(net, state=initial, critic=critic), engine=engine)
    carried = None
    for _ in range(3):
        batch = pool.collect(3)
        for t in range(3):
            state = batch.extras["state"][t]
            assert np.allclose(state, initial if batch.first[t, 0] else carried, atol=1e-5)
            carried = net([batch.observations[t], state])[1].numpy()
            assert np.allclose(
                batch.extras["next_values"][t], critic([batch.next_observations[t], carried])[:, 0], atol=1e-5
            )
        shake(net)
    assert same(stories(pool.episodes(5, seed=0)[:1]), stories(pool.episodes(1, seed=0)))


def test_stateful_layers_and_misfits_are_refused():
    stateful = keras.Sequential([keras.Input(batch_shape=(3, 1, 1)), layers.GRU(2, stateful=True)])
    with pytest.raises(ValueError, match=r"stateful=True.*state="):
        inline(Counter, stateful)
    with pytest.raises(ValueError, match=r"\(None, 4\).*\(1,\)"):
        inline(Counter, mlp(), engine="tensorflow")
    with pytest.raises(ValueError, match="needs state="):
        inline(Counter, gru())


@slow
def test_many_envs_in_turns_give_what_they_give_all_together():
    head = nbr.Categorical(gru(4), state=np.zeros(6), critic=mlp(last=1))
    in_turns, together = (inline("CartPole-v1", head, num_envs=83, num_workers=1) for _ in range(2))

    def joined(pool, cuts):
        batches = [pool.collect(steps) for steps in cuts]
        fields = [
            (b.observations, b.actions, b.next_observations, b.first, b.extras, b.episode_returns) for b in batches
        ]
        return map_nested(lambda *parts: np.concatenate(parts), *fields), len(batches[0]._infos)

    (found, turns), (expected, one) = joined(in_turns, [20, 4, 16]), joined(together, [10] * 4)
    assert (turns, one) == (3, 1) and same(found, expected) and len(found[-1]) > 20


@slow
def test_what_litert_cannot_run_falls_back_with_one_warning():
    net = mlp(layers.Lambda(lambda x: tf.math.digamma(x + 3.0), output_shape=(4,)))
    with pytest.warns(nbr.WorkerWarning, match="LiteRT can't run the network.*Digamma") as caught:
        pool = inline(sampler(VECTOR, FREE), net, backend="auto", num_workers=1)
        for _ in range(2):
            assert_acts_like(net, pool.collect(2))
            shake(net)
    assert pool.engine == "tensorflow" and sum(each.category is nbr.WorkerWarning for each in caught) == 1
    pool.close()
    with pytest.raises(ValueError, match='engine="auto"'):
        inline(sampler(VECTOR, FREE), net, engine="litert")


@slow
def test_a_conversion_that_disagrees_with_tensorflow_is_not_used(monkeypatch):
    wrong = inline(sampler(VECTOR, FREE), mlp(layers.Dense(3, "tanh")))._core.version.actor.architecture.graph
    monkeypatch.setattr(convert, "converted", lambda traced: wrong)
    net = mlp(layers.Dense(3, "relu"))
    with pytest.warns(nbr.WorkerWarning, match="differ from TensorFlow's"):
        assert_acts_like(net, inline(sampler(VECTOR, FREE), net).collect(2))


@slow
@pytest.mark.parametrize("engine", ["litert", "tensorflow"])
def test_evaluate_runs_keras_candidates_and_leaves_the_network_alone(engine, conversions):
    frozen = layers.Dense(3, trainable=False)
    head = nbr.Gaussian(mlp(frozen, layers.BatchNormalization(), layers.Dense(4, "tanh"), shape=(3,), last=1))
    pool, own = inline("Pendulum-v1", head, engine=engine), head.get_flat()
    before = pool.episodes(2, seed=0, max_steps=10).returns
    conversions.clear()
    rows = np.random.default_rng(0).normal(size=(7, len(own)))
    returns = pool.evaluate(rows, episodes=2, seed=0, max_steps=10)
    assert same(head.get_flat(), own) and same(pool.episodes(2, seed=0, max_steps=10).returns, before)
    for row, mean in zip(rows, returns):
        head.set_flat(row)
        assert pool.episodes(2, seed=0, max_steps=10).returns.mean() == pytest.approx(mean, rel=1e-5)
    assert not conversions


@slow
def test_tensorflow_sampling_differs_by_worker_and_update_and_repeats():
    def run():
        shift, settings = tf.Variable(0.0), {"scale": 1.0}

        @tf.function
        def policy(observations):
            noise = tf.random.normal((tf.shape(observations)[0], 2))
            return shift + settings["scale"] * noise, {"noise": noise}

        with inline(sampler(VECTOR, FREE), policy, backend="auto", num_envs=2, num_workers=2) as pool:
            assert pool.engine == "tensorflow"
            batches = [pool.collect(3)]
            shift.assign(100.0)
            batches.append(pool.collect(3))
            settings["scale"] = 0.0
            batches.append(pool.collect(3))
            pool.policy = lambda observations: (noise := tf.random.normal((len(observations), 2)), {"noise": noise})
            batches.append(pool.collect(300))
        assert batches[1].actions.min() > 90 and (batches[2].actions == 100).all()
        return np.concatenate([batch.extras["noise"].reshape(-1, 2) for batch in batches])

    noise = run()
    assert len(np.unique(noise, axis=0)) == len(noise)
    assert same(noise, run())


@slow
def test_set_attr_sends_a_retrained_reward_model():
    class Judged(Counter):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.model(observation[None])[0], *rest

    model = mlp(shape=(1,), last=1)
    with inline(lambda: Judged(model), backend="auto", num_envs=2) as pool:
        old = pool.collect(3).rewards
        shake(model)
        assert same(pool.collect(3).rewards, old)
        pool.set_attr("model", model)
        expected = model(np.float32([[1], [2], [3]])).numpy()[:, 0]
        assert np.allclose(pool.collect(3).rewards[:, 0], expected) and np.allclose(
            pool.episodes(1)[0].rewards, expected
        )


@slow
def test_mujoco_and_atari_run_on_the_fast_path():
    pytest.importorskip("mujoco")
    pytest.importorskip("ale_py")
    with nbr.RolloutPool("HalfCheetah-v5", nbr.SquashedGaussian(mlp(shape=(17,), last=12)), num_envs=2) as pool:
        batch = pool.collect(5)
        assert pool.engine == "litert" and batch.observations.dtype == np.float64
        assert batch.rewards[4, 1] == batch.infos[4][1]["reward_forward"] + batch.infos[4][1]["reward_ctrl"]
    eyes = mlp(layers.Rescaling(1 / 255), layers.Conv2D(2, 8, 8), layers.Flatten(), shape=(210, 160, 3), last=18)
    with nbr.RolloutPool("ALE/Seaquest-v5", nbr.Categorical(eyes), num_envs=2) as pool:
        batch = pool.collect(5)
        assert pool.engine == "litert" and same(batch.next_observations[:-1], batch.observations[1:])
        assert batch.observations.any() and gym.spaces.Discrete(18) == pool.action_space


@slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_weights_that_change_in_place_are_noticed(jit_compile):
    net = mlp()
    pool, kernel = inline(sampler(VECTOR, FREE), net), net.weights[0].value
    for change in (lambda: kernel.assign_add(tf.ones((4, 2))), lambda: kernel.scatter_nd_add([[3, 1]], [5.0])):
        for _ in range(2):
            tf.function(change, jit_compile=jit_compile, autograph=False)()
            assert_acts_like(net, pool.collect(1))


@slow
def test_masked_actions_and_a_bare_log_std_stay_on_litert():
    masked = mlp(layers.Dense(3), layers.Lambda(lambda x: tf.where([False, True, True], x, -np.inf), output_shape=(3,)))
    pool = inline(sampler(VECTOR, spaces.Discrete(3)), nbr.Categorical(keras.Sequential(masked.layers[:-1])))
    assert pool.engine == "litert" and set(pool.collect(50).actions.flat) == {1, 2}

    class Actor(keras.Model):
        def __init__(self):
            super().__init__()
            self.mean, self.log_std = mlp(), self.add_weight(shape=(2,), initializer="zeros")

        def call(self, x):
            return self.mean(x), self.log_std

    pool = inline(sampler(VECTOR, FREE), nbr.Gaussian(net := Actor()))
    net.log_std.assign([-20.0, -20.0])
    assert pool.engine == "litert"
    assert_acts_like(net.mean, pool.collect(3))
    net.mean.weights[0].assign(np.full((4, 2), np.nan))
    with pytest.raises(nbr.WorkerError, match="NaN"):
        pool.collect(1)


def test_a_worker_that_only_collects_imports_no_more_than_that_takes():
    """Each module costs every worker some memory, and some time to start."""
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    unneeded = ("files", "data.episode", "policy.keeping", "envs.teams", "engines.tensorflow.engine")
    unneeded += ("engines.torch.engine", "rollout.episodes.runner", "rollout.simulator_envs", "rollout.steppers.game")
    unneeded += ("serialization.module_files",)
    assert all(importlib.util.find_spec(f"nbrollout.{name}") for name in unneeded)
    with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), num_workers=1) as pool:
        pool.collect(8)
        (after_collect,) = pool._core.supervisor.run({0: ListModules()})
        pool.episodes(1)
        (after_episodes,) = pool._core.supervisor.run({0: ListModules()})
    assert [name for name in unneeded if f"nbrollout.{name}" in after_collect] == []
    assert "nbrollout.rollout.episodes.runner" in after_episodes
