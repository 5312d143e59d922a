"""Under XLA on a CPU, a step's dense layers are rewritten. They must get the same gradients."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from nbrollout import learn
from nbrollout.core.shortcuts import REWRITTEN_STEP, SwitchOff
from nbrollout.learn.parts import loops

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:XLA can't compile")]


@pytest.fixture(autouse=True)
def nothing_compiled_yet(monkeypatch):
    monkeypatch.setattr(loops, "_kept", {})
    SwitchOff().run()
    yield
    SwitchOff().run()


def by_numpy(weights, x, rows):
    """Gradient descent on half the sum of a ReLU network's squared outputs."""
    layers = [[each.astype(float) for each in layer] for layer in weights]
    for minibatch in rows:
        inputs = [x[minibatch]]
        for kernel, bias in layers:
            errors = inputs[-1] @ kernel + bias
            inputs.append(np.maximum(errors, 0))
        for (kernel, bias), given in zip(layers[::-1], inputs[-2::-1]):
            following = (errors @ kernel.T) * (given > 0)
            kernel -= 0.01 * given.T @ errors
            bias -= 0.01 * errors.sum(0)
            errors = following
    return layers


def by_a_compiled_step(weights, x, rows):
    layers = tf.nest.map_structure(tf.Variable, weights)
    variables = tf.nest.flatten(layers)

    def step(minibatch):
        with tf.GradientTape() as tape:
            hidden = minibatch["x"]
            for kernel, bias in layers:
                output = tf.nn.bias_add(hidden @ kernel, bias)
                hidden = tf.nn.relu(output)
            loss = tf.reduce_sum(output**2) / 2
        for variable, gradient in zip(variables, tape.gradient(loss, variables)):
            variable.assign_sub(0.01 * gradient)
        return {"loss": loss}

    learn.compile_steps(step)({"x": x}, rows)
    return tf.nest.map_structure(lambda each: each.numpy(), layers)


def check(widths, size, seed):
    rng = np.random.default_rng(seed)
    weights = [
        [rng.normal(0, shape[0] ** -0.5, shape).astype("f4"), rng.normal(0.1, 0.2, shape[1]).astype("f4")]
        for shape in itertools.pairwise(widths)
    ]
    x = rng.normal(0, 0.5, (50, widths[0])).astype("f4")
    rows = rng.integers(50, size=(4, size))
    results = by_a_compiled_step(weights, x, rows), by_numpy(weights, x, rows), weights
    for got, expected, start in zip(*map(tf.nest.flatten, results), strict=True):
        assert np.abs(expected - start).max() > 1e-4
        np.testing.assert_allclose(got, expected, atol=2e-6)


@pytest.mark.parametrize(
    ("widths", "size"), [((3, 9, 9, 2), 9), ((17, 4, 1), 33), ((2, 70, 5), 1), ((1, 6, 6), 16)], ids=str
)
def test_a_rewritten_step_gives_numpys_gradients_also_for_a_second_network(widths, size):
    check(widths, size, 0)
    check(widths, size, 1)
    assert REWRITTEN_STEP.uses == 1


def test_the_general_way_gives_them_too():
    SwitchOff((REWRITTEN_STEP.name,)).run()
    check((3, 9, 9, 2), 9, 0)
    assert REWRITTEN_STEP.uses == 0


def test_a_tensorflow_that_cannot_edit_a_graph_runs_it_as_it_is(monkeypatch):
    def missing(*arguments):
        raise AttributeError

    monkeypatch.setattr(tf.Operation, "_update_input", missing)
    check((3, 9, 2), 9, 0)
    assert REWRITTEN_STEP.uses == 0


def test_a_product_that_takes_another_and_is_used_twice_stays_right():
    x = np.random.default_rng(0).normal(size=(6, 3)).astype("f4")
    result = tf.Variable(tf.zeros((3, 3)))

    def step(rows):
        gram = tf.matmul(rows["x"], rows["x"], transpose_a=True)
        result.assign(tf.matmul(gram, gram + 1, transpose_a=True) - gram * gram)
        return {"sum": tf.reduce_sum(gram)}

    figures = learn.compile_steps(step)({"x": x}, [range(6)])
    gram = x.T @ x
    np.testing.assert_allclose(result.numpy(), gram.T @ (gram + 1) - gram * gram, rtol=1e-4, atol=1e-5)
    assert figures["sum"] == pytest.approx(gram.sum(), rel=1e-5)
    assert REWRITTEN_STEP.uses == 1


def test_a_rewritten_relu_keeps_nan_and_has_no_gradient_at_zero():
    kernel = tf.Variable(np.eye(3, dtype="f4"))
    seen = [tf.Variable(tf.zeros((3, 3))) for _ in range(2)]
    bias = tf.Variable([0.0, 0.0, np.nan])

    def step(rows):
        with tf.GradientTape() as tape:
            output = tf.nn.relu(rows["x"] @ kernel + bias)
        seen[0].assign(output)
        seen[1].assign(tape.gradient(output, kernel))
        return {}

    learn.compile_steps(step)({"x": np.float32([[1, 0, 1], [-2, 3, 1], [0, 0, 0]])}, [range(3)])
    np.testing.assert_array_equal(seen[0], [[1, 0, np.nan], [0, 3, np.nan], [0, 0, np.nan]])
    np.testing.assert_array_equal(seen[1], [[1, -2, 0], [0, 3, 0], [1, 1, 0]])
    assert REWRITTEN_STEP.uses == 1
