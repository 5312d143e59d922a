"""How an update is run: under XLA or not, and what Stop does to it."""

import _thread
import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers
from learn_envs import Sampled

import nbrollout as nbr
from nbrollout import learn
from nbrollout.learn import loops

pytestmark = pytest.mark.slow


def counting_step():
    """Writes each minibatch's sum after the digits that are there."""
    digits = tf.Variable(0.0, dtype=tf.float64)

    def step(rows):
        digits.assign(10 * digits + tf.reduce_sum(rows["x"]))
        return {"total": tf.reduce_sum(rows["x"])}

    return step, digits


@pytest.mark.parametrize(
    ("xla", "plain", "uses_xla"), [(0.0002, None, True), (0.002, 0.002, True), (0.01, 0.002, False), (3, 0.02, False)]
)
def test_the_slower_way_is_dropped_and_trials_leave_no_trace(monkeypatch, xla, plain, uses_xla):
    timed = loops.StepLoop._timed

    def on_a_made_up_clock(loop, graph, tensors, count):
        timed(loop, graph, tensors, count)
        return count * (xla if loop.uses_xla else plain)

    monkeypatch.setattr(loops.StepLoop, "_timed", on_a_made_up_clock)
    monkeypatch.setattr(loops, "_SMALL_WORK", 0)
    (step, digits), data, rows = counting_step(), {"x": np.arange(4.0)}, np.int32([[0, 1], [2, 3]])
    loop = loops.choose_loop(step, data, rows, try_xla=True)
    assert (loop.uses_xla, digits.numpy()) == (uses_xla, 0)
    assert loop.run(data, rows) == {"total": 3} and digits.numpy() == 15


def with_image():
    inputs = {"image": keras.Input((10, 10, 3), name="image"), "v": keras.Input((3,), name="v")}
    pixels = layers.Flatten()(layers.Conv2D(4, 3)(inputs["image"] / 255))
    space = spaces.Dict(image=spaces.Box(0, 255, (10, 10, 3), np.uint8), v=spaces.Box(-1, 1, (3,)))
    net = keras.Model(inputs, layers.Dense(3)(layers.Concatenate()([pixels, inputs["v"]])))
    return Sampled(space, spaces.Discrete(3)), net


def with_embedding():
    return "FrozenLake-v1", keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(16, 8), layers.Dense(4)])


def with_lstm():
    net = keras.Sequential([keras.Input((3, 2)), layers.LSTM(4), layers.Dense(2)])
    return Sampled(spaces.Box(-1, 1, (3, 2)), spaces.Discrete(2)), net


@pytest.mark.parametrize("make", [with_image, with_embedding, with_lstm])
@pytest.mark.filterwarnings("error::nbrollout.WorkerWarning", "error:XLA can't compile")
def test_xla_learns_what_a_plain_graph_does(make, monkeypatch):
    monkeypatch.setattr(loops, "_FAST_ENOUGH", np.inf)  # So that XLA stays, however busy this machine is.
    losses = []
    for jit_compile in (False, True):
        keras.utils.set_random_seed(0)
        env, net = make()
        with nbr.RolloutPool(env, nbr.Categorical(net), seed=0, backend="inline") as pool:
            options = {"batch_size": 64, "minibatch_size": 32, "epochs": 1, "progress": False}
            history = learn.ppo(pool, total_steps=192, jit_compile=jit_compile, **options)
        losses.append(history["value_loss"])
    np.testing.assert_allclose(*losses, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_stop_ends_a_long_update_and_undoes_it(jit_compile):
    matrix, steps = tf.Variable(tf.eye(300)), tf.Variable(0)

    def step(rows):
        matrix.assign(tf.tanh(matrix @ matrix))
        return {"steps": steps.assign_add(1)}

    # Run to its end, this update would outlast the test's time limit.
    update, data, rows = learn.compile_steps(step, jit_compile=jit_compile), np.zeros(1), np.zeros((2_000_000, 1), int)
    update(data, rows[:3])
    before = matrix.numpy()

    def press_stop():
        while steps.numpy() < 10:
            time.sleep(0.01)
        _thread.interrupt_main()

    threading.Thread(target=press_stop, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        update(data, rows)
    assert steps.numpy() == 3 and (matrix.numpy() == before).all()
    assert update(data, rows[:1]) == {"steps": 4}


def test_stop_does_not_wait_for_a_compilation(monkeypatch):
    may_end, timed = threading.Event(), loops.StepLoop._timed

    def endless(*arguments):
        _thread.interrupt_main()
        may_end.wait()
        return timed(*arguments)

    step, digits = counting_step()
    update = learn.compile_steps(step)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loops.StepLoop, "_timed", endless)
        update({"x": np.arange(4.0)}, [[0, 1]])
    may_end.set()
    assert update({"x": np.arange(4.0)}, [[2, 3]]) == {"total": 5} and digits.numpy() == 5


@pytest.mark.slow
def test_a_second_network_of_the_same_shape_reuses_the_compiled_step_on_its_own_weights(monkeypatch):
    import keras

    from nbrollout.learn import loops

    def trained(seed, **settings):
        keras.utils.set_random_seed(seed)
        policy = nbr.Categorical(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))
        with nbr.RolloutPool("CartPole-v1", policy, backend="inline", seed=0) as pool:
            nbr.learn.ppo(pool, total_steps=512, batch_size=256, progress=False, **settings)
        return policy

    monkeypatch.setattr(loops, "_kept", {})
    first = trained(0)
    weights, reused = first.get_flat(), trained(1).get_flat()
    assert len(loops._kept) == 1 and np.array_equal(first.get_flat(), weights)
    loops._kept.clear()
    assert np.array_equal(trained(1).get_flat(), reused) and not np.array_equal(reused, weights)
    assert not np.array_equal(trained(1, clip_range=1e-4).get_flat(), reused) and len(loops._kept) == 2
