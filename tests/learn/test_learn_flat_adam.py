"""`FlatAdam` takes the steps of Keras's Adam, and a checkpoint of either goes on under the other."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import nbrollout as nbr
from nbrollout import learn
from nbrollout.learn.parts import adam

pytestmark = pytest.mark.slow


def small_net(**options):
    return keras.Sequential([keras.Input((4,)), layers.Dense(5, "tanh", **options), layers.Dense(2)])


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:The loss doesn't depend")
@pytest.mark.parametrize("seed", range(4))
def test_its_steps_and_moments_are_keras_own_whichever_weights_have_gradients(seed):
    rng = np.random.default_rng(seed)
    settings = {"beta_1": rng.uniform(0.5, 0.95), "beta_2": rng.uniform(0.9, 0.999), "epsilon": 10.0 ** -(3 + seed)}
    starts = [rng.normal(size=shape).astype("f4") for shape in [(), (3,), (2, 3), (4, 1)]]

    def weights():
        made = [keras.Variable(each) for each in starts]
        made[2].constraint = keras.constraints.NonNeg()
        return made

    ours = weights()
    theirs = weights()
    max_norm = 1.5 if seed % 2 else None
    flat = adam.FlatAdam(keras.optimizers.Adam(0.01, **settings), [*ours, ours[1]])  # Two critics may share one.
    oracle = keras.optimizers.Adam(0.01, global_clipnorm=max_norm, **settings)
    oracle.build([*theirs, theirs[1]])
    for _ in range(6):
        gradients = [tf.constant(rng.normal(size=each.shape), tf.float32) for each in starts]
        gradients[rng.integers(4)] = None
        unfrozen = rng.permutation(4)[: rng.integers(2, 5)]
        flat.apply_gradients([(gradients[at], ours[at]) for at in unfrozen], max_norm and tf.Variable(max_norm))
        oracle.apply_gradients([(gradients[at], theirs[at]) for at in unfrozen])
    for got, expected in zip([*ours, *flat.variables], [*theirs, *oracle.variables], strict=True):
        assert got.shape == expected.shape
        np.testing.assert_allclose(np.array(got), expected.numpy(), rtol=1e-5, atol=1e-7)


def test_a_missing_gradient_is_reported():
    used = tf.Variable(0.0)
    unused = tf.Variable(1.0, name="unused")
    flat = adam.FlatAdam(keras.optimizers.Adam(0.1), [used, unused])
    with pytest.warns(UserWarning, match="unused"):
        flat.apply_gradients([(tf.constant(2.0), used), (None, unused)])
    np.testing.assert_allclose([used.numpy(), unused.numpy()], [-0.1, 1], rtol=1e-4)
    with pytest.raises(ValueError, match="No weight has a gradient"):
        flat.apply_gradients([(None, used)])


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"weight_decay": 0.1},
        {"clipnorm": 1.0},
        {"clipvalue": 1.0},
        {"global_clipnorm": 1.0},
        {"use_ema": True},
        {"loss_scale_factor": 2.0},
        {"gradient_accumulation_steps": 2},
    ],
    ids=str,
)
def test_an_adam_with_an_option_is_left_to_keras(options):
    assert not adam.fits(keras.optimizers.Adam(**options), small_net().trainable_variables)


def test_other_optimizers_and_other_weights_are_left_to_keras():
    assert adam.fits(keras.optimizers.Adam(), small_net().trainable_variables)
    assert not adam.fits(keras.optimizers.Nadam(), small_net().trainable_variables)
    assert not adam.fits(keras.optimizers.Adam(), small_net(dtype="float64").trainable_variables)
    assert not adam.fits(keras.optimizers.Adam(), [tf.Variable(np.zeros((300, 300), "f4"))])


@pytest.mark.parametrize("is_flat_first", [False, True])
def test_a_checkpoint_goes_on_alike_under_the_other_kind(is_flat_first, tmp_path, monkeypatch):
    def trained(folder, total, *, is_flat):
        monkeypatch.setattr(adam, "_MAX_SIZE", 1 << 16 if is_flat else 0)
        keras.utils.set_random_seed(0)
        policy = nbr.Categorical(small_net())
        settings = {"batch_size": 64, "minibatch_size": 32, "epochs": 2, "anneal": False, "jit_compile": False}
        with nbr.RolloutPool("CartPole-v1", policy, backend="inline", seed=0) as pool:
            learn.ppo(pool, total_steps=total, checkpoint=folder, progress=False, **settings)
        return policy.get_flat()

    halfway = trained(tmp_path / "same", 64, is_flat=is_flat_first)
    shutil.copytree(tmp_path / "same", tmp_path / "other")
    expected = trained(tmp_path / "same", 128, is_flat=is_flat_first)
    assert np.abs(expected - halfway).max() > 1e-3
    np.testing.assert_allclose(trained(tmp_path / "other", 128, is_flat=not is_flat_first), expected, atol=1e-6)
