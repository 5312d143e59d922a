"""`log_prob`, `entropy` and `value` in the notebook, against what the workers gave."""

import copy

import numpy as np
import pytest
from gymnasium import spaces
from learn_envs import Sampled

import nbrollout as nbr

pytestmark = pytest.mark.slow

VECTOR, BOX = spaces.Box(5, 9, (3,), np.float64), spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))
MIXED = spaces.Dict({"x": VECTOR, "pixels": spaces.Box(0, 9, (2, 2), np.uint8), "n": spaces.Discrete(3, start=-1)})


@pytest.fixture
def tf():
    import keras
    import tensorflow

    keras.utils.set_random_seed(0)
    return tensorflow


def dense(*widths, activation=None):
    import keras

    x = keras.Input((3,))
    hidden = keras.layers.Dense(8, "tanh")(x)
    outputs = [keras.layers.Dense(width, activation)(hidden / 2) for width in widths]
    return keras.Model(x, outputs[0] if len(outputs) == 1 else outputs)


def recurrent(width):
    import keras

    x, state = keras.Input((3,)), keras.Input((4,))
    after = keras.layers.Dense(4, "tanh")(keras.layers.Concatenate()([x / 9, state]))
    return keras.Model([x, state], [keras.layers.Dense(width)(after), after])


def over_mixed(width):
    import keras

    forms = {"x": ((3,), "float32"), "n": ((), "int32"), "pixels": ((2, 2), "float32")}
    inputs = {name: keras.Input(shape, dtype=dtype, name=name) for name, (shape, dtype) in forms.items()}
    parts = [inputs["x"], keras.ops.one_hot(inputs["n"] + 1, 3), keras.layers.Flatten()(inputs["pixels"])]
    return keras.Model(inputs, keras.layers.Dense(width)(keras.layers.Concatenate()(parts)))


def module(tf):
    class Linear(tf.Module):
        def __init__(self):
            self.kernel = tf.Variable(np.linspace(-0.1, 0.1, 6, dtype="f4").reshape(3, 2))

        def __call__(self, x):
            return x @ self.kernel

    return Linear()


def keras_variable(value):
    import keras

    return keras.Variable(np.float32(value))


CASES = {
    "logits and start": lambda tf: (nbr.Categorical(dense(3), critic=dense(1)), spaces.Discrete(3, start=-1)),
    "softmax": lambda tf: (nbr.Categorical(dense(3, activation="softmax")), spaces.Discrete(3)),
    "weights": lambda tf: (nbr.Categorical(dense(3, activation="sigmoid"), from_logits=False), spaces.Discrete(3)),
    "multi": lambda tf: (nbr.Categorical(dense(2, 3)), spaces.MultiDiscrete([2, 3], start=[1, -2])),
    "epsilon": lambda tf: (nbr.EpsilonGreedy(dense(3), 0.4), spaces.Discrete(3, start=2)),
    "number": lambda tf: (nbr.Gaussian(module(tf), -0.5), BOX),
    "array": lambda tf: (nbr.Gaussian(dense(4), [[0, 1], [-1, 0.5]]), spaces.Box(-1, 1, (2, 2))),
    "variable": lambda tf: (nbr.Gaussian(dense(2), tf.Variable([0.3, -1.0])), BOX),
    "two outputs": lambda tf: (nbr.Gaussian(dense(2, 2)), BOX),
    "squashed": lambda tf: (nbr.SquashedGaussian(dense(2), keras_variable(-0.3)), BOX),
    "squashed, twice as wide": lambda tf: (nbr.SquashedGaussian(dense(4, activation="tanh")), BOX),
    "recurrent": lambda tf: (nbr.Gaussian(recurrent(2), state=np.zeros(4), critic=recurrent(1)), BOX),
}


def pool_of(head, actions, observations=VECTOR):
    return nbr.RolloutPool(Sampled(observations, actions), head, num_envs=4, seed=0, backend="inline")


@pytest.mark.parametrize("case", CASES)
def test_log_prob_is_the_workers_and_entropy_is_its_mean(tf, case):
    head, actions = CASES[case](tf)
    with pool_of(head, actions) as pool:
        batch = pool.collect(500)
    arguments, expected = (batch.observations, batch.actions, batch.extras.get("state")), batch.extras["log_probs"]
    np.testing.assert_allclose(head.log_prob(*arguments), expected, atol=5e-3, strict=True)
    assert abs(np.mean(head.entropy(*arguments[::2])) + expected.mean()) < 4 * expected.std() / 2000**0.5
    if head.critic is not None:
        np.testing.assert_allclose(head.value(*arguments[::2]), batch.extras["values"], atol=1e-5, strict=True)

    @tf.function
    def traced(*arguments):
        with tf.GradientTape() as tape:
            log_probs = head.log_prob(*arguments)
            loss = log_probs + head.entropy(*arguments[::2])
        return log_probs, tape.gradient(loss, list(head.net.trainable_variables))

    log_probs, gradients = traced(*tf.nest.map_structure(lambda part: part if part is None else part[0], arguments))
    np.testing.assert_allclose(log_probs, expected[0], atol=5e-3)
    assert set(gradients) == {None} if case == "epsilon" else 0 < tf.linalg.global_norm(gradients) < np.inf


def test_a_traced_function_follows_the_running_statistics(tf):
    head = nbr.Categorical(over_mixed(3), critic=over_mixed(1), normalize=nbr.RunningNorm(clip=1.2))
    traced = tf.function(lambda rows, actions: (head.log_prob(rows, actions), head.value(rows)), jit_compile=True)
    with pool_of(head, spaces.Discrete(3), MIXED) as pool:
        for turn in range(4):
            batch = pool.collect(3)
            expected = batch.extras["log_probs"], batch.extras["values"]
            np.testing.assert_allclose(traced(batch.observations, batch.actions), expected, atol=1e-4)
            if turn < 2:
                head.normalize.update(batch)
            else:
                head.normalize.clip = None
    assert traced.experimental_get_tracing_count() == 1
    assert copy.deepcopy(head.normalize).count == 24


def test_leading_axes_may_be_absent_or_of_unknown_size(tf):
    head = nbr.Gaussian(dense(2))
    with pool_of(head, BOX) as pool:
        batch = pool.collect(2)
    signature = [tf.TensorSpec((None, None, 3), tf.float64), tf.TensorSpec((None, None, 2))]
    traced = tf.function(head.log_prob, input_signature=signature)
    np.testing.assert_allclose(traced(batch.observations, batch.actions), batch.extras["log_probs"], atol=1e-4)
    one = head.log_prob(batch.observations[1, 2], batch.actions[1, 2])
    np.testing.assert_allclose(one, batch.extras["log_probs"][1, 2], atol=1e-4, strict=True)


def test_ruled_out_and_saturated_actions_leave_gradients_finite(tf):
    import keras

    def masked(scale, shift):
        net = dense(3, activation="sigmoid")
        return keras.Model(net.input, net.output * np.float32(scale) + np.float32(shift))

    cases = [
        (nbr.Categorical(masked(1, [0, 0, -np.inf])), spaces.Discrete(3), [0, 1]),
        (nbr.Categorical(masked([1, 1, 0], 0), from_logits=False), spaces.Discrete(3), [0, 1]),
        (nbr.SquashedGaussian(dense(2), 3.0), BOX, [BOX.low, BOX.high]),
    ]
    for head, space, actions in cases:
        head.observation_space, head.action_space = VECTOR, space
        with tf.GradientTape() as tape:
            loss = head.log_prob(np.ones((2, 3)), actions) + head.entropy(np.ones((2, 3)))
        assert np.isfinite(loss).all()
        assert 0 < tf.linalg.global_norm(tape.gradient(loss, head.net.trainable_variables)) < np.inf
    assert cases[0][0].log_prob(np.ones((2, 3)), [2, 7]).numpy().tolist() == [-np.inf, -np.inf]


def test_a_reparameterised_sample_has_its_own_log_prob_and_a_gradient_to_log_std(tf):
    head = nbr.SquashedGaussian(dense(2), tf.Variable([-0.5, -1.0]))
    head.observation_space, head.action_space = VECTOR, BOX
    with tf.GradientTape() as tape:
        pi = head.distribution(np.ones((50, 3)))
        actions, log_probs = pi.sample(np.random.default_rng(0).normal(size=(50, 2)))
    assert all(BOX.contains(each) for each in actions.numpy())
    np.testing.assert_allclose(log_probs, pi.log_prob(actions), atol=1e-3)
    assert np.all(tape.gradient(actions, head.log_std) != 0)


def test_mistakes_are_named(tf):
    head, rows = nbr.Gaussian(recurrent(2), state=np.zeros(4)), np.ones((5, 3))
    with pytest.raises(ValueError, match="Make a pool with it first"):
        head.entropy(rows)
    head.observation_space, head.action_space = VECTOR, BOX
    with pytest.raises(ValueError, match=r'state=batch.extras\["state"\]'):
        head.entropy(rows)
    with pytest.raises(ValueError, match=r"observations has shape \(3, 5\), but must end in \(3,\)"):
        head.entropy(rows.T, np.ones((5, 4)))
    with pytest.raises(ValueError, match=r"leading axes of actions are \(5, 1\), but the observations' are \(5,\)"):
        head.log_prob(rows, np.ones((5, 1, 2)), np.ones((5, 4)))
    with pytest.raises(ValueError, match="no critic"):
        head.value(rows)
    with pytest.raises(TypeError, match="NumpyMLP"):
        nbr.Gaussian(nbr.NumpyMLP([3, 2])).entropy(rows)


@pytest.mark.parametrize("kind", [nbr.Categorical, nbr.EpsilonGreedy, nbr.Gaussian, nbr.SquashedGaussian, nbr.Hybrid])
def test_autograph_can_convert_all_that_a_user_s_tf_function_calls(kind, tf, monkeypatch):
    """Otherwise it prints a long warning. It remembers its failures, so the strict mode starts with that forgotten."""
    from tensorflow.python.autograph.impl import conversion

    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    monkeypatch.setattr(conversion, "_ALLOWLIST_CACHE", type(conversion._ALLOWLIST_CACHE)())
    net, critic = (tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(size)]) for size in (2, 1))
    head = kind(net, *[0.5] * (kind is nbr.EpsilonGreedy), critic=critic, normalize=nbr.RunningNorm())
    head.observation_space = spaces.Box(-1, 1, (3,))
    discrete = spaces.MultiBinary(2) if kind is nbr.Hybrid else spaces.Discrete(2)
    head.action_space = spaces.Box(-1, 1, (2,)) if "Gaussian" in kind.__name__ else discrete

    def figures(observations, actions):
        pi = head.distribution(observations)
        own = [head.log_prob(observations, actions), head.entropy(observations), head.value(observations)]
        return [*own, pi.kl(pi), pi.value()]

    arguments = np.ones((1, 3), "f4"), np.zeros((1, *head.action_space.shape), head.action_space.dtype)
    np.testing.assert_allclose(tf.function(figures)(*arguments), figures(*arguments), atol=1e-5)
