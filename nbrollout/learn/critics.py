"""Builds default critics in the notebook, for any observation space that has a part of fixed shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.policy.engines.tensorflow.networks import require_tensorflow_backend
from nbrollout.policy.engines.tensorflow.signatures import input_name
from nbrollout.spaces import FlatSpace, Leaf

_SMALLEST_IMAGE = 36
"""Anything less would leave nothing after the three convolutions."""


def make_critic(
    pool: Any,
    *,
    with_actions: bool = False,
    hidden: Sequence[int] = (64, 64),
    activation: str = "tanh",
    seed: int | np.random.Generator | None = None,
) -> Any:
    """Builds a Keras model that gives a value for each of a pool's observations.

    Discrete parts are made one-hot, and images go through three convolutions. Parts of no fixed shape, such as text,
    are left out.

    Args:
        pool: The pool whose spaces the critic is for.
        with_actions: Make a Q-function, which takes `[observations, actions]`. It scales the actions to ±1.
        hidden: The widths of the dense layers.
        activation: The name of their Keras activation.
        seed: A number or a NumPy generator that seeds the initial weights.

    Returns:
        A model whose output has shape `(rows, 1)`.

    Raises:
        ValueError: No part of the observation has a fixed shape, or `with_actions` is set and the action space is not
            a Box with finite bounds.
    """
    import keras

    require_tensorflow_backend()
    rng, flat_space = np.random.default_rng(seed), FlatSpace(pool.observation_space)
    is_normalized = getattr(pool.policy, "normalize", None) is not None

    def seeded() -> dict[str, Any]:
        return {"kernel_initializer": keras.initializers.GlorotUniform(int(rng.integers(2**31)))}

    def features(leaf: Leaf, x: Any) -> Any:
        space = leaf.space
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            count = np.max(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            x = keras.ops.one_hot(keras.ops.cast(x - np.asarray(space.start, "float32"), "int32"), int(count))
        elif leaf.dtype == np.uint8 and not is_normalized:
            x = x / float(max(1, np.max(space.high)))
        if isinstance(space, spaces.Box) and len(leaf.shape) in (2, 3) and sorted(leaf.shape)[-2] >= _SMALLEST_IMAGE:
            x = keras.layers.Reshape((*leaf.shape, 1)[:3])(x)
            if x.shape[1] < x.shape[3]:  # Stacked frames come first.
                x = keras.layers.Permute((2, 3, 1))(x)
            for filters, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
                x = keras.layers.Conv2D(filters, size, stride, activation="relu", **seeded())(x)
        return x if len(x.shape) == 2 else keras.layers.Reshape((math.prod(x.shape[1:]),))(x)

    leaves = [leaf for leaf in flat_space.leaves if not leaf.is_ragged]
    if not leaves:
        raise ValueError(f"A critic can't take {flat_space.space}, which has no fixed shape.")
    names = list(map(input_name, leaves))
    inputs = [keras.Input(e.shape, name=name if names.count(name) == 1 else None) for e, name in zip(leaves, names)]
    parts = list(map(features, leaves, inputs))
    argument = inputs[0] if len(inputs) == 1 else inputs
    if with_actions:
        box = pool.action_space
        if not (isinstance(box, spaces.Box) and box.is_bounded()):
            raise ValueError(f"with_actions is for a Box with finite bounds, unlike {box}.")
        actions = keras.Input(box.shape)
        low, high = box.low.astype("float32").ravel(), box.high.astype("float32").ravel()
        parts.append((keras.layers.Reshape(low.shape)(actions) - (high + low) / 2) / ((high - low) / 2))
        # `compile_steps` gives a part of no fixed shape as rows of no numbers.
        fixed = iter(inputs)
        every = [keras.Input((0,)) if leaf.is_ragged else next(fixed) for leaf in flat_space.leaves]
        parts += [each for each, leaf in zip(every, flat_space.leaves) if leaf.is_ragged]
        argument = [flat_space.nest(every), actions]
    x = parts[0] if len(parts) == 1 else keras.layers.Concatenate()(parts)
    for size in hidden:
        x = keras.layers.Dense(size, activation, **seeded())(x)
    return keras.Model(argument, keras.layers.Dense(1, **seeded())(x))
