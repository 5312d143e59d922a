"""`normalize=` scales quantities, whole or not, in every form of a head, and leaves ids and flags as they are."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers, ops

import nbrollout as nbr

FREE = spaces.Box(-np.inf, np.inf, (1,))


class Sampled(gym.Env):
    def __init__(self, observation_space):
        self.observation_space = observation_space
        self.action_space = FREE

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def played(space, net, **options):
    """The head with its statistics filled, the observations that filled them, and a batch that was played after."""
    head = nbr.Gaussian(net, log_std=-20.0, normalize=nbr.RunningNorm(), **options)
    with nbr.RolloutPool(Sampled(space), head, num_envs=2, seed=0, backend="inline") as pool:
        first = pool.collect(20)
        head.normalize.update(first)
        return head, first.observations, pool.collect(3)


def standardized(values, seen):
    return (values - seen.mean((0, 1))) / seen.std((0, 1))


def identity():
    return layers.Dense(1, kernel_initializer="ones")


@pytest.mark.parametrize("dtype", [np.int64, np.int16, np.uint16, np.uint8])
def test_counts_are_scaled(dtype):
    net = nbr.NumpyMLP([1, 1])
    net.set_weights([[[1]], [0]])
    head, seen, batch = played(spaces.Box(0, 200, (1,), dtype), net)
    np.testing.assert_allclose(batch.actions, standardized(batch.observations, seen), atol=1e-5)
    np.testing.assert_allclose(head.normalize(batch.observations), batch.actions, atol=1e-5)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.last = identity()

    def call(self, x):
        return self.last(ops.cast(x, "float32"))


def declared_as_integers():
    x = keras.Input((1,), dtype="int64")
    return keras.Model(x, identity()(ops.cast(x, "float32")))


@pytest.mark.slow
@pytest.mark.parametrize("make", [Subclassed, declared_as_integers])
def test_every_form_of_a_head_scales_counts_alike(make):
    head, seen, batch = played(spaces.Box(0, 10_000, (1,), np.int64), make())
    rows = batch.observations[0]
    means = head.distribution(rows).sample(np.zeros((2, 1), "f4"))[0]
    for actions in (batch.actions[0], head(rows), head.frozen()(rows), head.to_keras()(rows), means):
        np.testing.assert_allclose(actions, standardized(rows, seen), atol=1e-4)


def looked_up(x):
    return layers.Flatten()(
        layers.Embedding(9, 1, embeddings_initializer=keras.initializers.Constant(np.arange(9.0)[:, None]))(x)
    )


@pytest.mark.slow
def test_indices_flags_and_choices_stay_as_they_are():
    space = spaces.Dict(
        count=spaces.Box(0, 900, (1,), np.int32),
        flag=spaces.Box(0, 1, (1,), np.int8),
        item=spaces.Box(0, 8, (1,), np.int64),
        room=spaces.Discrete(9),
        slot=spaces.Box(3, 3.9, (1,), np.float32),
        tile=spaces.Box(0, 8, (1,), np.uint8),
    )
    inputs = {
        key: keras.Input((1,), name=key, dtype="int64" if key in ("item", "slot") else "float32") for key in space
    }
    total = inputs["count"] + inputs["flag"] + inputs["room"] + looked_up(inputs["item"]) + looked_up(inputs["tile"])
    head, seen, batch = played(space, keras.Model(inputs, total + looked_up(inputs["slot"]) - 3))
    raw = batch.observations
    expected = (
        standardized(raw["count"], seen["count"]) + raw["flag"] + raw["room"][..., None] + raw["item"] + raw["tile"]
    )
    np.testing.assert_allclose(batch.actions, expected, atol=1e-4)
    means = head.distribution(raw).sample(np.zeros((3, 2, 1), "f4"))[0]
    np.testing.assert_allclose(means, expected, atol=1e-4)
    assert [key for key, mean in head.normalize.mean.items() if mean is not None] == ["count"]


@pytest.mark.slow
def test_what_only_the_critic_uses_as_an_index_stays_as_it_is():
    x = keras.Input((1,))
    _, _, batch = played(spaces.Box(0, 8, (1,), np.int64), nbr.NumpyMLP([1, 1]), critic=keras.Model(x, looked_up(x)))
    assert (batch.extras["values"] == batch.observations[..., 0]).all()


def test_statistics_from_a_file_go_on_scaling_what_they_did(tmp_path):
    """Files of format 1 have no statistics for counts, and their weights were trained on the raw ones."""
    space = spaces.Box(0, 200, (1,), np.int64)
    old = nbr.Deterministic(nbr.NumpyMLP([1, 1], seed=0), normalize=nbr.RunningNorm())
    old.observation_space, old.action_space = space, FREE
    old.normalize.count = 100
    old.save(tmp_path / "policy.zip")
    head = nbr.Deterministic(nbr.NumpyMLP([1, 1]), normalize=nbr.RunningNorm())
    head.load(tmp_path / "policy.zip")
    with nbr.RolloutPool(Sampled(space), head, num_envs=2, seed=0, backend="inline") as pool:
        head.normalize.update(pool.collect(20))
        batch = pool.collect(1)
    assert (batch.actions[0] == old.net(batch.observations[0])).all()


def looked_up_as_float(inputs):
    return looked_up(inputs["key"]), lambda key: key


def matched(inputs):
    return ops.where(ops.equal(inputs["key"], 0), -5.0, 5.0), lambda key: np.where(key == 0, -5, 5)


def compared(inputs):
    return ops.where(inputs["key"] > 0.5, 5.0, -5.0), lambda key: np.where(key > 0.5, 5, -5)


def added(inputs):
    return (inputs["key"] - 1) * 50, lambda key: (key - 1) * 50


@pytest.mark.slow
@pytest.mark.parametrize(("use", "high"), [(looked_up_as_float, 8), (matched, 3), (compared, 1), (added, 1)])
def test_ids_and_flags_in_floats_stay_as_they_are(use, high):
    class Whole(spaces.Box):
        def sample(self, *args, **options):
            return np.round(super().sample() ** 0.2 * high**0.8)

    space = spaces.Dict(key=Whole(0, high, (1,)), speed=spaces.Box(0, 50, (1,)))
    inputs = {key: keras.Input((1,), name=key) for key in space}
    output, oracle = use(inputs)
    head, seen, batch = played(space, keras.Model(inputs, output + identity()(inputs["speed"])))
    raw = batch.observations
    expected = oracle(raw["key"]) + standardized(raw["speed"], seen["speed"])
    np.testing.assert_allclose(batch.actions, expected, atol=1e-4)
    assert head.normalize.mean["key"] is None


@pytest.mark.slow
def test_floats_that_ordinary_layers_test_are_scaled():
    x = keras.Input((3,))
    spread = ops.std(x, 1, keepdims=True)
    parts = [ops.where(x > 0, x, 0.1 * x), x / ops.where(ops.equal(spread, 0), 1.0, spread)]
    parts += [ops.where(ops.not_equal(x, x), 0.0, x), layers.LayerNormalization()(x), layers.ELU(0.5)(x)]
    head, seen, _ = played(spaces.Box(0, 50, (3,)), keras.Model(x, identity()(ops.concatenate(parts, 1))))
    np.testing.assert_allclose(head.normalize.mean, seen.mean((0, 1)), rtol=1e-5)


def with_id_in_first_column():
    x = keras.Input((3,))
    return keras.Model(x, identity()(ops.concatenate([looked_up(x[:, :1]), x[:, 1:]], 1)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_a_box_of_both_ids_and_quantities_is_refused(dtype):
    with pytest.raises(ValueError, match="looks up or compares some columns.*two keys of a Dict"):
        played(spaces.Box(0, np.array([8, 999, 999]), dtype=dtype), with_id_in_first_column())


@pytest.mark.slow
def test_a_file_whose_statistics_leave_such_a_box_unscaled_still_loads(tmp_path):
    old = nbr.Deterministic(with_id_in_first_column(), normalize=nbr.RunningNorm())
    old.observation_space = spaces.Box(0, np.array([8, 999, 999]), dtype=np.int64)
    old.action_space = FREE
    old.normalize.count = 100
    old.normalize._is_settled = True
    old.save(tmp_path / "policy.zip")
    head = nbr.Deterministic(with_id_in_first_column(), normalize=nbr.RunningNorm())
    head.load(tmp_path / "policy.zip")
    assert head(np.array([3, 500, 20])) == 523
