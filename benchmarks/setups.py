"""The envs and networks that the suites share, and the loops that a peer's user would write."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np


def mlp(inputs: int, width: int, outputs: int, last: str | None = None) -> Any:
    import keras

    hidden = [keras.layers.Dense(width, "tanh") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs, last)])


def atari_cnn(actions: int) -> Any:
    import keras
    from keras import layers

    return keras.Sequential(
        [
            keras.Input((4, 84, 84), dtype="uint8"),
            layers.Permute((2, 3, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(32, 8, 4, activation="relu"),
            layers.Conv2D(64, 4, 2, activation="relu"),
            layers.Conv2D(64, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(512, "relu"),
            layers.Dense(actions),
        ]
    )


def seaquest() -> gym.Env:
    game = gym.make("ale_py:SeaquestNoFrameskip-v4")
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(game), 4)


def sampling_function(net: Any, *, is_discrete: bool) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Actions and their log-probabilities, in one traced call."""
    import tensorflow as tf

    spec = tf.TensorSpec(net.input_shape, net.inputs[0].dtype)

    @tf.function(input_signature=[spec], autograph=False)
    def sample(observations: Any) -> tuple[Any, Any]:
        output = net(observations, training=False)
        if is_discrete:
            actions = tf.random.categorical(output, 1)[:, 0]
            return actions, tf.gather(tf.nn.log_softmax(output), actions, batch_dims=1)
        noise = tf.random.normal(tf.shape(output))
        return output + noise, tf.reduce_sum(-0.5 * noise**2 - 0.918939, 1)

    def call(observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actions, log_probs = sample(observations.astype(spec.dtype.name, copy=False))
        return actions.numpy(), log_probs.numpy()

    return call


def vector_loop(envs: Any, sample: Callable[[np.ndarray], Any], steps: int) -> Callable[[], Any]:
    """Collects into arrays, as `collect` does, but keeps neither infos nor true successors."""
    current = envs.reset()[0]

    def collect() -> Any:
        nonlocal current
        rows = []
        for _ in range(steps):
            actions, log_probs = sample(current)
            following, rewards, terminated, truncated, _ = envs.step(actions)
            rows.append((current, actions, log_probs, rewards, terminated, truncated))
            current = following
        return [np.stack(column) for column in zip(*rows)]

    return collect


def nudge(net: Any) -> None:
    """Changes every weight, as a training step would."""
    for weight in net.trainable_weights:
        weight.value.assign_add(np.full(weight.shape, 1e-7, np.float32))
