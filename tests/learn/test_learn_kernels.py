"""Under XLA on a CPU, parts of a step are joined into one kernel each. They must give what they give apart."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

import nbrollout as nbr
from nbrollout import learn
from nbrollout.core.shortcuts import REWRITTEN_STEP, SwitchOff
from nbrollout.engines.tensorflow.tracing import nodes_of
from nbrollout.learn.parts import adam, kernels, loops

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:XLA can't compile")]
needs_the_marks = pytest.mark.skipif(
    tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22), reason="An older XLA ignores the marks."
)


@pytest.fixture(autouse=True)
def nothing_compiled_yet(monkeypatch):
    monkeypatch.setattr(loops, "_kept", {})
    yield
    SwitchOff().run()


def marked_parts(graph):
    return sum("_XlaFrontendAttributes" in node.attr for node in nodes_of(graph))


@needs_the_marks
def test_xla_takes_a_joined_part_as_one_small_call():
    def calls(is_on, numbers):
        def twice(x):
            with kernels.joining(is_on):
                return kernels.joined(lambda: [tf.sqrt(x), x[1:] * 2], numbers)

        code = tf.function(twice, jit_compile=True, autograph=False).experimental_get_compiler_ir(tf.ones(500))
        return sum(" call(" in line and "xla_cpu_small_call" in line for line in code("optimized_hlo").splitlines())

    assert [calls(True, 999), calls(False, 999), calls(True, 1 << 20)] == [1, 0, 0]


def test_a_minibatch_has_the_rows_the_types_and_the_nesting_of_the_data():
    rng = np.random.default_rng(0)
    pair = collections.namedtuple("pair", "z a")
    kinds = [bool, np.uint8, np.int16, np.int64, np.float16, np.float32, np.float64, np.complex64]
    arrays = [rng.integers(0, 99, (20, *rng.integers(1, 4, at % 3))).astype(kind) for at, kind in enumerate(kinds)]
    data = {"last": pair(*arrays[:2]), "list": [arrays[2]], "first": tuple(arrays[3:]), "none": np.zeros((20, 0), "f4")}
    rows = rng.integers(20, size=(3, 7))
    seen = [tf.Variable(each[rows[0]]) for each in tf.nest.flatten(data)]

    def step(minibatch):
        assert list(minibatch) == list(data)
        tf.nest.assert_same_structure(minibatch, data)
        for variable, part in zip(seen, tf.nest.flatten(minibatch)):
            variable.assign(part)
        return {}

    loop = loops.StepLoop(step, data, 7, allows_xla=True)
    loop.run(data, rows.astype(np.int32))
    assert marked_parts(loop._graph) == 1
    for variable, part in zip(seen, tf.nest.flatten(data), strict=True):
        np.testing.assert_array_equal(variable.numpy(), part[rows[-1]])


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:The loss doesn't depend")
@pytest.mark.parametrize("max_norm", [None, 1.5])
def test_a_joined_adam_takes_keras_steps_and_reads_before_and_after_them_are_right(max_norm):
    rng = np.random.default_rng(0)
    starts = [rng.normal(size=shape).astype("f4") for shape in [(), (3,), (70, 90), (4, 1), (2,)]]
    data = [rng.normal(size=(6, *each.shape)).astype("f4") for each in starts[:-1]]
    ours, theirs = ([keras.Variable(each) for each in starts] for _ in range(2))
    flat = adam.FlatAdam(keras.optimizers.Adam(0.01), ours)
    oracle = keras.optimizers.Adam(0.01, global_clipnorm=max_norm)
    limit = max_norm and tf.Variable(max_norm)

    def step(minibatch):
        before = tf.reduce_sum(ours[1])
        flat.apply_gradients(list(zip([*[each[0] for each in minibatch], None], ours)), limit)
        return {"moved": tf.reduce_sum(ours[1]) - before}

    loop = loops.StepLoop(step, data, 1, allows_xla=True)
    figures = loop.run(data, np.arange(6, dtype=np.int32)[:, None])
    assert marked_parts(loop._graph) == 2
    for at in range(6):
        oracle.apply_gradients(zip([*[tf.constant(each[at]) for each in data], None], theirs))
    for got, expected in zip([*ours, *flat.variables], [*theirs, *oracle.variables], strict=True):
        np.testing.assert_allclose(np.array(got), expected.numpy(), rtol=1e-5, atol=1e-6)
    assert figures["moved"] == pytest.approx((theirs[1].numpy() - starts[1]).sum() / 6, abs=1e-6)


def test_sac_learns_the_same_with_and_without():
    def trained():
        keras.utils.set_random_seed(0)
        net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(2)])
        with nbr.RolloutPool("Pendulum-v1", nbr.SquashedGaussian(net), seed=0, backend="inline") as pool:
            start = pool.policy.get_flat()
            critics = [learn.make_critic(pool, with_actions=True, hidden=(16,), seed=seed) for seed in range(2)]
            learn.sac(pool, total_steps=256, critics=critics, updates_per_step=0.1, tau=0.3, progress=False)
            return np.concatenate([pool.policy.get_flat() - start, *map(np.ravel, critics[0].get_weights())])

    joined = trained()
    SwitchOff((REWRITTEN_STEP.name,)).run()
    np.testing.assert_allclose(joined, trained(), atol=2e-5)
    assert [marked_parts(each.graph) for each in loops._kept.values()] == [4, 0]


@needs_the_marks
def test_a_part_that_xla_refuses_to_join_still_runs_under_xla():
    values = tf.Variable(tf.ones(10_000))

    def step(minibatch):
        values.assign_add(minibatch[0] * tf.ones(10_000))
        # XLA gives a long sum to a library, which it can't call from inside a kernel.
        return {"sum": kernels.joined(lambda: tf.reduce_sum(values * values), 1)}

    data = np.float32([1, 2])
    loop = loops.StepLoop(step, data, 1, allows_xla=True)
    assert marked_parts(loop._graph) == 2
    assert loop.run(data, np.int32([[0], [1]])) == {"sum": (4 + 16) * 10_000 / 2}
    assert loop.uses_xla
    assert marked_parts(loop._graph) == 0
