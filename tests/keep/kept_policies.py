"""Heads of every kind, each with the spaces that it is for."""

import copy
import functools

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import nbrollout as nbr

BOX = spaces.Box(-5, 5, (3,))
FAR = spaces.Box(1e6, 1e6 + 1, (3,), np.float64)
ACTIONS = spaces.Box(np.float32([-0.2, 0]), np.float32([0.2, 3]))
NESTED = spaces.Dict(
    [
        ("view", spaces.Box(0, 255, (4, 4, 1), np.uint8)),
        ("mission", spaces.Text(8)),
        ("goal", BOX),
        ("room", spaces.Discrete(5)),
    ]
)


class Sampled(gym.Env):
    """Observes samples of its space for five steps, and tells in its info which action it got."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), copy.deepcopy(action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 1.0, self.steps == 5, False, {"action": action}


def dense(outputs, *, inputs=3, hidden=8, activation="tanh", last=None):
    from keras import Input, Sequential, layers

    return Sequential([Input((inputs,)), layers.Dense(hidden, activation), layers.Dense(outputs, last)])


def nested_network():
    from keras import Input, Model, layers

    view, goal, room = Input((4, 4, 1), name="view"), Input((3,), name="goal"), Input((), dtype="int64", name="room")
    parts = [
        layers.Flatten()(layers.Conv2D(2, 2)(view)),
        layers.BatchNormalization()(goal),
        layers.Embedding(5, 2)(room),
    ]
    model = Model({"view": view, "goal": goal, "room": room}, layers.Dense(4)(layers.Concatenate()(parts)))
    for weight in model.non_trainable_weights:
        weight.assign(np.random.uniform(0.5, 2, weight.shape).astype("f4"))
    return model


def recurrent_network():
    from keras import Input, Model, layers

    observation, h, c = Input((3,)), Input((6,)), Input((6,))
    output, state = layers.LSTMCell(6)(observation, [h, c])
    return Model([observation, [h, c]], [layers.Dense(4)(output), state])


def subclassed_network(scale=2.0):
    import keras
    import tensorflow as tf

    class Actor(keras.Model):
        def __init__(self, scale):
            super().__init__()
            self.scale, self.mean = scale, keras.layers.Dense(2)
            self.shift = tf.Variable(np.random.randn(2).astype("f4"))
            self.log_std = self.add_weight(shape=(2,), initializer="random_normal")

        def call(self, observations):
            return self.scale * tf.tanh(self.mean(observations)) + self.shift, self.log_std

    return Actor(scale)


def module_network():
    import tensorflow as tf

    class Linear(tf.Module):
        def __init__(self):
            self.kernel = tf.Variable(np.random.randn(3, 4).astype("f4"))

        def __call__(self, observations):
            return observations @ self.kernel

    return Linear()


def two_outputs():
    from keras import Input, Model, layers

    x = Input((3,))
    return Model(x, [layers.Dense(2, name="push")(x), layers.Dense(3, name="gear")(x)])


def unconvertible_network():
    import keras
    import tensorflow as tf

    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Lambda(tf.math.bessel_i0e)])


CASES = {
    "numpy": (BOX, spaces.Discrete(4), lambda: nbr.Categorical(nbr.NumpyMLP([3, 8, 4]), critic=nbr.NumpyMLP([3, 1]))),
    "softmax": (BOX, spaces.Discrete(4, start=-1), lambda: nbr.Categorical(dense(4, last="softmax"), critic=dense(1))),
    "multi-discrete": (BOX, spaces.MultiDiscrete([2, 3], start=[1, 0]), lambda: nbr.Categorical(dense(5))),
    "epsilon": (BOX, spaces.Discrete(4), lambda: nbr.EpsilonGreedy(module_network(), np.random.uniform(0.2, 0.6))),
    "gaussian": (FAR, ACTIONS, lambda: nbr.Gaussian(dense(2), np.random.randn(2), normalize=nbr.RunningNorm(clip=1.5))),
    "squashed": (BOX, ACTIONS, lambda: nbr.SquashedGaussian(dense(4))),
    "subclassed": (BOX, ACTIONS, lambda: nbr.Gaussian(subclassed_network())),
    "nested": (NESTED, spaces.Discrete(4), lambda: nbr.Categorical(nested_network(), normalize=nbr.RunningNorm())),
    "recurrent": (
        BOX,
        spaces.Discrete(4),
        lambda: nbr.Categorical(recurrent_network(), state=[np.ones(6), np.zeros(6)]),
    ),
    "dict-action": (BOX, spaces.Dict(gear=spaces.Discrete(3), push=ACTIONS), lambda: nbr.Deterministic(two_outputs())),
}


def pool_for(name, policy, **options):
    options = {"backend": "inline", "seed": 0, "num_envs": 3, **options}
    return nbr.RolloutPool(functools.partial(Sampled, *CASES[name][:2]), policy, **options)


def make_head(name):
    """The head, after a pool has told it its spaces and filled its normaliser."""
    head = CASES[name][2]()
    with pool_for(name, head) as pool:
        if head.normalize is not None:
            head.normalize.update(pool.collect(20))
    return head
