"""How an update is run: under XLA or not, and what Stop does to it."""

import _thread
import operator
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers
from learn_envs import Sampled

import nbrollout as nbr
from nbrollout import learn
from nbrollout.learn.parts import loops

pytestmark = pytest.mark.slow


def counting_step():
    """Writes each minibatch's sum after the digits that are there."""
    digits = tf.Variable(0.0, dtype=tf.float64)

    def step(rows):
        digits.assign(10 * digits + tf.reduce_sum(rows["x"]))
        return {"total": tf.reduce_sum(rows["x"])}

    return step, digits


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
    monkeypatch.setattr(loops, "_SLOW_UNDER_XLA", ())
    losses = []
    for jit_compile in (False, True):
        keras.utils.set_random_seed(0)
        env, net = make()
        with nbr.RolloutPool(env, nbr.Categorical(net), seed=0, backend="inline") as pool:
            options = {"batch_size": 64, "minibatch_size": 32, "epochs": 1, "progress": False}
            history = learn.ppo(pool, total_steps=192, jit_compile=jit_compile, **options)
        losses.append(history["value_loss"])
    np.testing.assert_allclose(*losses, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize(("make", "uses_xla"), [(with_image, False), (with_embedding, True), (with_lstm, True)])
def test_the_graph_alone_decides_on_xla(make, uses_xla):
    net = make()[1]
    inputs = net.input if make is with_image else net.inputs[0]
    data = tf.nest.map_structure(lambda each: np.zeros((4, *each.shape[1:]), each.dtype), inputs)
    loop = loops.StepLoop(lambda rows: {"mean": tf.reduce_mean(net(rows))}, data, 4, allows_xla=True)
    assert loop.uses_xla == uses_xla


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_step_may_have_default_arguments_and_an_if_on_a_tensor(jit_compile):
    total = tf.Variable(0.0)

    def step(rows, factor=10.0, offset=np.float32([1, 2])):  # noqa: B008
        x = tf.reduce_sum(rows["x"] + offset)
        if x > 5:
            total.assign_add(factor * x)
        return {"x": x}

    update = learn.compile_steps(step, jit_compile=jit_compile)
    assert update({"x": np.float32([0, 1, 2, 3])}, [[0, 1], [2, 3]]) == {"x": 6} and total.numpy() == 80


def test_a_call_that_was_traced_for_any_batch_size_is_kept_from_xla():
    weight = tf.Variable(tf.ones((3, 3)))
    net = tf.function(lambda x: tf.reduce_mean(tf.tanh(x @ weight + 1)), input_signature=[tf.TensorSpec((None, 3))])

    def step(rows):
        with tf.GradientTape() as tape:
            loss = net(rows)
        weight.assign_sub(tape.gradient(loss, weight))
        return {"loss": loss}

    assert not loops.StepLoop(step, np.zeros((4, 3), "f4"), 4, allows_xla=True).uses_xla


@pytest.mark.parametrize("draw", [tf.random.normal, tf.random.truncated_normal])
def test_a_seed_decides_what_a_step_draws(draw):
    def drawn(seed):
        keras.utils.set_random_seed(seed)
        return learn.compile_steps(lambda rows: {"noise": draw(())})(np.zeros(1), [[0]])["noise"]

    assert drawn(0) == drawn(0) != drawn(1)


def test_a_step_that_draws_from_a_generator_keeps_xla_and_its_seed():
    def drawn(seed):
        generator = tf.random.Generator.from_seed(seed)
        loop = loops.StepLoop(lambda rows: {"noise": generator.normal(())}, np.zeros(1), 1, allows_xla=True)
        noise = loop.run(np.zeros(1), np.int32([[0]]))["noise"]
        assert loop.uses_xla
        return noise

    assert drawn(0) == drawn(0) != drawn(1)


@pytest.mark.parametrize("check", [tf.debugging.assert_positive, tf.debugging.check_numerics])
def test_a_check_in_a_step_still_raises(check):
    def step(rows):
        check(tf.math.log(rows), message="the log is off")
        return {"total": tf.reduce_sum(rows)}

    update = learn.compile_steps(step)
    assert update(np.float32([2, 0]), [[0]]) == {"total": 2}
    with pytest.raises(tf.errors.InvalidArgumentError, match="the log is off"):
        update(np.float32([2, 0]), [[1]])


def test_a_plain_graph_gives_the_same_bits_every_time():
    """`add_n` starts from the first term that no other operation still needs, which is a race if they run at once."""
    total = tf.Variable(tf.zeros((100, 100)))
    data = np.random.default_rng(0).standard_normal((5, 100, 100)).astype("f4")

    def step(rows):
        terms = [tf.sin(each + total) for each in tf.unstack(rows)]
        figures = {str(at): tf.reduce_sum(each @ each) for at, each in enumerate(terms[:-1])}
        total.assign(tf.add_n([*terms[:-1], terms[-1] @ terms[-1] / 100]))
        return figures

    update, results = learn.compile_steps(step, jit_compile=False), set()
    for _ in range(50):
        total.assign(tf.zeros((100, 100)))
        update(data, [range(5)] * 10)
        results.add(total.numpy().tobytes())
    assert len(results) == 1


def test_a_step_that_fails_midway_is_undone():
    step, digits = counting_step()

    def checked(rows):
        with tf.control_dependencies([tf.debugging.assert_less(rows["x"], tf.constant(2.5, tf.float64))]):
            return step(rows)

    with pytest.raises(tf.errors.InvalidArgumentError):
        learn.compile_steps(checked, jit_compile=False)({"x": np.arange(4.0)}, [[0, 1], [2, 3]])
    assert digits.numpy() == 0


def test_without_libdevice_a_step_falls_back_to_a_plain_graph_and_then_to_the_cpu(monkeypatch):
    """These are the errors of TensorFlow on a GPU whose CUDA lacks libdevice."""
    call = loops.StepLoop._call

    def without_libdevice(loop, graph, tensors, start, stop, sums):
        if loop.uses_xla:
            raise tf.errors.InternalError(None, None, "libdevice not found at ./libdevice.10.bc")
        result = call(loop, graph, tensors, start, stop, sums)
        if stop and loop._device != "/CPU:0":
            raise tf.errors.UnknownError(None, None, "JIT compilation failed. [[{{node adam/Pow}}]]")
        return result

    monkeypatch.setattr(loops.StepLoop, "_call", without_libdevice)
    step, digits = counting_step()
    with pytest.warns(RuntimeWarning) as caught:
        assert learn.compile_steps(step)({"x": np.arange(4.0)}, [[0, 1], [2, 3]]) == {"total": 3}
    assert digits.numpy() == 15 and any("libdevice is missing" in str(each.message) for each in caught)


def test_a_network_on_another_device_trains():
    script = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, numpy as np, nbrollout as nbr, warnings
warnings.filterwarnings("error", "XLA")
results = []
for device in ("/CPU:0", "/CPU:1"):
    keras.utils.set_random_seed(0)
    with tf.device(device):
        net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        total = tf.Variable(0.0)
    with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), seed=0, backend="inline") as pool:
        nbr.learn.ppo(pool, total_steps=64, learning_rate=0.01, progress=False)
    results.append(pool.policy.get_flat())
    nbr.learn.compile_steps(lambda rows: {"total": total.assign_add(rows[0])})(np.float32([1, 2]), [[0], [1]])
    assert total.numpy() == 3 and net.weights[0].value.device.endswith(device[1:])
np.testing.assert_allclose(*results, atol=1e-4)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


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
    may_end, call = threading.Event(), loops.StepLoop._call

    def endless(*arguments):
        _thread.interrupt_main()
        may_end.wait()
        return call(*arguments)

    step, digits = counting_step()
    update = learn.compile_steps(step)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loops.StepLoop, "_call", endless)
        update({"x": np.arange(4.0)}, [[0, 1]])
    may_end.set()
    assert update({"x": np.arange(4.0)}, [[2, 3]]) == {"total": 5} and digits.numpy() == 5


@pytest.mark.slow
def test_a_second_network_of_the_same_shape_reuses_the_compiled_step_on_its_own_weights(monkeypatch):
    import keras

    from nbrollout.learn.parts import loops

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
    assert not np.array_equal(trained(1, clip_range=1e-4).get_flat(), reused) and len(loops._kept) == 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ppo", {"entropy_coef": 0.1, "value_coef": 1, "max_grad_norm": 1, "learning_rate": 0.01}),
        ("trpo", {"max_kl": 0.02, "damping": 0.01, "cg_steps": 3, "line_search_steps": 5}),
        ("dqn", {"tau": 0.5, "max_grad_norm": 0.1, "gamma": 0.5}),
        ("sac", {"tau": 0.5, "gamma": 0.5, "target_entropy": 0}),
    ],
)
def test_other_settings_compile_nothing_new_and_still_count(name, settings, monkeypatch):
    """TensorFlow never frees what XLA has compiled, so each new graph would cost a sweep some 15 MB for good."""

    def trained(**settings):
        keras.utils.set_random_seed(0)
        net = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
        box = spaces.Box(-1, 1, (2,))
        policy = nbr.EpsilonGreedy(net, 1) if name == "dqn" else nbr.SquashedGaussian(net)
        env = Sampled(box, spaces.Discrete(2) if name == "dqn" else box)
        with nbr.RolloutPool(env, policy, backend="inline", seed=0) as pool:
            getattr(learn, name)(pool, total_steps=32, minibatch_size=8, progress=False, **settings)
        return policy.get_flat()

    monkeypatch.setattr(loops, "_kept", {})
    usual = trained()
    graphs = set(loops._kept)
    assert not np.array_equal(trained(**settings), usual) and set(loops._kept) == graphs != set()


def test_a_plain_graph_runs_its_operations_one_at_a_time_also_beside_other_threads_graphs():
    import tensorflow as tf

    def overlaps():
        running = []

        def slow(x):
            running.append(x)
            time.sleep(0.02)
            count = len(running)
            running.pop()
            return np.float32(count > 1)

        def step(rows):
            found = [tf.numpy_function(slow, [rows + at], tf.float32, stateful=False) for at in range(4)]
            return {"overlaps": tf.reshape(sum(found), ())}

        return partial(nbr.learn.compile_steps(step, jit_compile=False), np.zeros(1, "f4"), [[0]] * 5)

    updates = [overlaps() for _ in range(3)]
    assert updates[0]() == {"overlaps": 0}
    with ThreadPoolExecutor(len(updates)) as threads:
        assert list(threads.map(operator.call, updates)) == [{"overlaps": 0}] * len(updates)
