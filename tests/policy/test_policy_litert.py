"""LiteRT against Keras: each of Keras's layers and activations, and random networks of them, at any size of input."""

import os
import signal
import subprocess
import sys

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers, ops

import nbrollout as nbr
from nbrollout.engines.litert import convert, rewrites
from nbrollout.engines.tensorflow import tracing

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")]

WIDTH = 8
NOT_ACTIVATIONS = {"get", "serialize", "deserialize", "threshold"}
ACTIVATIONS = [name for name in dir(keras.activations) if name[0] != "_" and name not in NOT_ACTIVATIONS]
LAYERS = {
    **{name: lambda name=name: layers.Activation(name) for name in ACTIVATIONS},
    "threshold": lambda: layers.Lambda(lambda x: keras.activations.threshold(x, 1.0, 0.5)),
    "PReLU": layers.PReLU,
    "ReLU": lambda: layers.ReLU(6, 0.1, 0.5),
    "BatchNormalization": layers.BatchNormalization,
    "GroupNormalization": lambda: layers.GroupNormalization(2),
    "LayerNormalization": layers.LayerNormalization,
    "RMSNormalization": layers.RMSNormalization,
    "UnitNormalization": layers.UnitNormalization,
    "Normalization": lambda: layers.Normalization(mean=3.0, variance=4.0),
}
ARITHMETIC = {
    "log of softplus": lambda x: ops.log(ops.softplus(ops.maximum(x, -80))),
    "symlog, magnified": lambda x: 1e6 * ops.log1p(ops.abs(x)),
    "expm1, magnified": lambda x: 1e6 * ops.expm1(-ops.abs(x)),
    "divided by its length": lambda x: x / ops.sqrt(ops.maximum(ops.sum(x * x, 1, keepdims=True), 1e-20)),
    "a capped rsqrt": lambda x: ops.minimum(ops.rsqrt(ops.abs(x)), 1e3),
}


class Replay(gym.Env):
    """Shows the given rows in turn, and takes any action."""

    def __init__(self, rows, outputs, space=None):
        self.rows, self.at = rows, 0
        self.observation_space = space or spaces.Box(-np.inf, np.inf, rows.shape[1:], rows.dtype)
        self.action_space = spaces.Box(-np.inf, np.inf, outputs)

    def reset(self, *, seed=None, options=None):
        return self.rows[self.at], {}

    def step(self, action):
        self.at = (self.at + 1) % len(self.rows)
        return self.rows[self.at], 0.0, False, False, {}


def inputs_up_to(largest, shape=(WIDTH,)):
    """Rows of mixed signs and of one sign, for each size from 1e-8 up; and a row of zeros."""
    rng, sizes = np.random.default_rng(0), np.geomspace(1e-8, largest, 49)
    ranges = (-1, 1), (0.5, 1), (-1, -0.5)
    return np.float32([np.zeros(shape), *[size * rng.uniform(*each, shape) for size in sizes for each in ranges]])


def pool_over(net, rows, **options):
    env = Replay(rows, net(rows[:1]).shape[1:], options.pop("space", None))
    return nbr.RolloutPool(env, net, num_envs=1, seed=0, backend="inline", **options)


def workers_outputs(net, rows):
    with pool_over(net, rows) as pool:
        assert pool.engine == "litert"
        return pool.collect(len(rows)).actions[:, 0]


@pytest.mark.parametrize("name", [*LAYERS, *ARITHMETIC])
def test_each_layer_agrees_with_keras_from_tiny_inputs_to_huge(name):
    layer = LAYERS[name]() if name in LAYERS else layers.Lambda(ARITHMETIC[name])
    net, rows = keras.Sequential([keras.Input((WIDTH,)), layer]), inputs_up_to(80 if name == "exponential" else 1e4)
    found, expected = workers_outputs(net, rows), net(rows).numpy()
    # Squareplus subtracts two nearly equal numbers, so in Keras too it is only as exact as its input's last bit.
    slack = 1e-5 + 1e-3 * np.abs(expected) + (np.spacing(np.abs(rows)) if name == "squareplus" else 0)
    assert (np.abs(found - expected) <= slack).all()


@pytest.mark.parametrize("shape", [(WIDTH,), (3, WIDTH)])
@pytest.mark.parametrize("activation", ["relu", "relu6", "hard_tanh"])
def test_an_activation_after_a_layer_with_no_bias_is_not_dropped(activation, shape):
    hidden = layers.Dense(8, activation, use_bias=False)
    net = keras.Sequential([keras.Input(shape), hidden, layers.Flatten(), layers.Dense(2, use_bias=False)])
    rows = np.random.default_rng(0).normal(0, 10, (12, *shape)).astype("f4")
    np.testing.assert_allclose(workers_outputs(net, rows), net(rows), atol=1e-4)


def test_an_activation_with_no_bias_is_not_dropped_inside_a_loop():
    net = keras.Sequential([keras.Input((3, WIDTH)), layers.RNN(RectifiedCell(), unroll=False), layers.Dense(2)])
    rows = np.random.default_rng(0).normal(size=(12, 3, WIDTH)).astype("f4")
    np.testing.assert_allclose(workers_outputs(net, rows), net(rows), atol=1e-4)


class RectifiedCell(layers.Layer):
    state_size = WIDTH

    def build(self, shape):
        self.kernel = self.add_weight(shape=(WIDTH, WIDTH))

    def call(self, inputs, states):
        state = ops.relu((inputs + states[0]) @ self.kernel)
        return state, [state]


def random_network(seed):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    # A layer that jumps, or that grows exponentially, turns one rounding into any difference at all.
    smooth = sorted(LAYERS.keys() - {"exponential", "hard_shrink", "threshold", "ReLU", "glu"})
    shape, front = [
        ((WIDTH,), []),
        ((6, 6, 2), [layers.Conv2D(4, 3), LAYERS[rng.choice(smooth)](), layers.AveragePooling2D(2), layers.Flatten()]),
        ((3, 4), [layers.GRU(WIDTH, activation=str(rng.choice(["tanh", "softplus", "mish"])))]),
    ][seed % 3]
    middle = [each for name in rng.choice(smooth, 3) for each in (layers.Dense(WIDTH), LAYERS[name]())]
    net = keras.Sequential([keras.Input(shape), *front, *middle, layers.Dense(2)])
    net.set_weights([weight + rng.uniform(0, 0.2, weight.shape) for weight in net.get_weights()])
    return net, inputs_up_to(1e4, shape)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_agrees_with_keras_as_closely_as_rounding_allows(seed):
    net, rows = random_network(seed)
    found, expected = workers_outputs(net, rows), net(rows).numpy()
    rng = np.random.default_rng(0)
    nudged = [net(rows * (1 + 1e-6 * rng.normal(size=rows.shape)).astype("f4")).numpy() for _ in range(6)]
    slack = 1e-4 + 1e-3 * np.abs(expected).max(1, keepdims=True) + 10 * np.abs(nudged - expected).max(0)
    assert (np.abs(found - expected) <= slack).all()


@pytest.fixture
def unstable_softplus(monkeypatch):
    """LiteRT's own softplus stands in for an unstable operation that nobody has met yet."""
    monkeypatch.delitem(rewrites._REPLACEMENTS, "Softplus")
    monkeypatch.setattr(convert, "_cache", {})
    last = layers.Dense(2, "tanh", kernel_initializer=keras.initializers.Constant(1e-4))
    return keras.Sequential([keras.Input((WIDTH,)), layers.Activation("softplus"), last])


def test_an_operation_that_fails_only_on_huge_inputs_is_found_before_any_step(unstable_softplus):
    rows = inputs_up_to(1e4)
    with pytest.warns(nbr.WorkerWarning, match="on very large or very small inputs, it gives"):
        pool = pool_over(unstable_softplus, rows)
    assert pool.engine == "tensorflow"
    np.testing.assert_allclose(pool.collect(len(rows)).actions[:, 0], unstable_softplus(rows), atol=1e-2)


@pytest.mark.parametrize("engine", ["auto", "litert"])
def test_real_observations_show_what_samples_of_the_space_did_not(unstable_softplus, engine):
    rows = np.float32([[0], [0], [200], [0]]).repeat(WIDTH, 1)
    pool = pool_over(unstable_softplus, rows, space=spaces.Box(-1, 1, (WIDTH,)), engine=engine)
    if engine == "litert":
        for _ in range(3):
            with pytest.raises(ValueError, match="on an observation of the latest batch"):
                pool.collect(4)
        return
    with pytest.warns(nbr.WorkerWarning, match="on an observation of the latest batch, it gives .* where"):
        first = pool.collect(4)
    for batch in (first, pool.collect(4)):
        np.testing.assert_allclose(batch.actions[:, 0], unstable_softplus(rows), atol=1e-6)
    assert pool.engine == "tensorflow"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_normalize_keeps_small_differences_between_large_numbers(dtype):
    means = [1.7e9, 5e6, 0.0] if dtype is np.float64 else [1e8, 1e6, 0.0]
    rows = (np.random.default_rng(0).normal(size=(200, 3)) * [10, 0.1, 1] + means).astype(dtype)
    exact = (rows - rows.mean(0, np.float64)) / rows.std(0, np.float64)
    head = nbr.Gaussian(keras.Sequential([keras.Input((3,)), layers.Identity()]), -5.0, normalize=nbr.RunningNorm())
    head.normalize.update(rows)
    with nbr.RolloutPool(Replay(rows, (3,)), head, num_envs=1, seed=0, backend="inline") as pool:
        batch = pool.collect(200)
    np.testing.assert_allclose(head.normalize(rows), exact, atol=1e-4)
    np.testing.assert_allclose(batch.actions[:, 0], exact, atol=0.05)
    for log_prob in (head.log_prob, tf.function(head.log_prob, jit_compile=True)):
        np.testing.assert_allclose(log_prob(batch.observations, batch.actions), batch.extras["log_probs"], atol=1e-3)


def test_the_reference_for_litert_runs_on_the_cpu(monkeypatch):
    """A GPU's TF32 is emulated: a run that isn't placed on the CPU is off by a part in a thousand."""
    from tensorflow.python.eager import context

    run = tracing.Traced.run

    def run_like_a_gpu(traced, leaves):
        return [output * (1 if "CPU" in context.context().device_name else 1.001) for output in run(traced, leaves)]

    monkeypatch.setattr(tracing.Traced, "run", run_like_a_gpu)
    net = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(16, "tanh"), layers.Dense(2)])
    np.testing.assert_allclose(workers_outputs(net, rows := inputs_up_to(1)), net(rows), atol=1e-5)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "bidirectional", "in a tf.function"])
def test_a_visible_gpu_does_not_make_a_recurrent_layer_cudnn(monkeypatch, kind):
    layer = layers.Bidirectional(layers.GRU(2)) if kind == "bidirectional" else getattr(layers, kind, layers.LSTM)(2)
    net, rows = keras.Sequential([keras.Input((3, 4)), layer]), inputs_up_to(1, (3, 4))
    expected, real = net(rows), tf.config.list_logical_devices
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: [gpu] if kind == "GPU" else real(kind))
    policy = nbr.Deterministic(tf.function(lambda x: net(x)) if kind == "in a tf.function" else net)
    with nbr.RolloutPool(Replay(rows, expected.shape[1:]), policy, num_envs=1, backend="inline") as pool:
        assert pool.engine == "litert"
        np.testing.assert_allclose(pool.collect(len(rows)).actions[:, 0], expected, atol=1e-5)
    assert getattr(layer, "use_cudnn", "auto") == "auto"


@pytest.mark.parametrize(
    ("dtype", "reason"), [("mixed_float16", "mixed precision"), ("mixed_bfloat16", "mixed"), ("float64", "float64")]
)
def test_another_precision_is_given_as_the_reason(dtype, reason):
    net = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(4, "tanh", dtype=dtype), layers.Dense(2)])
    with pytest.warns(nbr.WorkerWarning, match=f"LiteRT can't run the network: .*{reason}"):
        assert pool_over(net, inputs_up_to(1)).engine == "tensorflow"


def test_evaluate_reaches_the_weights_of_a_mirrored_network():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        net = keras.Sequential([keras.Input((3,)), layers.Dense(4), layers.BatchNormalization(), layers.Dense(1)])
    head = nbr.Gaussian(net)
    rows = np.random.default_rng(0).normal(size=(4, len(head.get_flat())))
    pools = [nbr.RolloutPool("Pendulum-v1", head, backend="inline", engine=each) for each in ("litert", "tensorflow")]
    found, expected = (pool.evaluate(rows, seed=0, max_steps=10) for pool in pools)
    assert len(set(expected)) == 4 and found == pytest.approx(expected, rel=1e-4)


def test_a_weight_that_cannot_be_matched_is_not_taken_for_unused(monkeypatch):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        net = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(2)])
    monkeypatch.setattr(tracing, "variables_behind", lambda weight: [])
    with pytest.warns(nbr.WorkerWarning, match="its weight 'kernel' isn't one plain variable"):
        assert pool_over(net, inputs_up_to(1)).engine == "tensorflow"


def test_a_tensorflow_without_our_private_names_still_runs_heads():
    code = """if True:
        import keras, nbrollout as nbr
        from tensorflow.python.framework import convert_to_constants
        del convert_to_constants.convert_variables_to_constants_v2_as_graph
        head = nbr.Categorical(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")]))
        for engine in ("auto", "tensorflow"):
            pool = nbr.RolloutPool("CartPole-v1", head, num_envs=1, backend="inline", engine=engine)
            batch = pool.collect(2)
            gap = abs(head.log_prob(batch.observations, batch.actions) - batch.extras["log_probs"]).numpy().max()
            print(pool.engine, gap < 1e-5)
    """
    script = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert script.stdout == "tensorflow True\n" * 2 and "LiteRT can't run" in script.stderr, script.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill would end the process")
@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("inside", ["TF_NewCluster", "TF_GraphToFunction_wrapper"])
def test_stop_during_a_conversion_is_raised_and_leaves_litert_working(inside, presses, monkeypatch):
    monkeypatch.setattr(convert, "_cache", {})
    net, rows = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(2), layers.Rescaling(1.0)]), inputs_up_to(1)
    pool = pool_over(net, rows[:5])

    def press_stop(frame, event, function):
        if event == "c_return" and getattr(function, "__name__", "") == inside:
            sys.setprofile(None)
            for _ in range(presses):
                os.kill(os.getpid(), signal.SIGINT)
                signal.getsignal(signal.SIGINT)  # Any call of Python code lets the handler run.

    net.layers[-1].scale = 2.0
    with pytest.raises(KeyboardInterrupt) as kept:  # It holds the traceback, as IPython does.
        sys.setprofile(press_stop)
        pool.collect(1)
    sys.setprofile(None)
    batch = pool.collect(5)
    np.testing.assert_allclose(batch.actions[:, 0], net(batch.observations[:, 0]), atol=1e-5)
    workers_outputs(keras.Sequential([keras.Input((WIDTH,)), layers.Dense(5), layers.Dense(2)]), rows)
    assert pool.engine == "litert" and kept.traceback
