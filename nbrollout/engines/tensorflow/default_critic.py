"""Builds the default critic, and remembers how, so that a saved one can be built again."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace, Leaf, leaves_of
from nbrollout.engines.signatures import input_name
from nbrollout.engines.tensorflow.networks import require_tensorflow_backend

_SMALLEST_IMAGE = 36
"""Anything less would leave nothing after the three convolutions."""

_arguments: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()


def arguments_of(net: Any) -> dict[str, Any] | None:
    """What `rebuild` needs, if `build` made this network and it takes no actions."""
    return _arguments.get(net)


def rebuild(arguments: dict[str, Any], weights: Sequence[np.ndarray], space: FlatSpace, state: Any) -> Any:
    """A new critic with the layers of a saved one."""
    # The widths are taken from the saved biases, so that a file can't ask for more memory than it holds.
    hidden = [weight.size for weight in weights[1::2]][-arguments["depth"] - 1 : -1]
    state = state if arguments["with_state"] else None
    activation = str(arguments["activation"])
    return build(space.space, hidden, activation, state=state, is_normalized=bool(arguments["is_normalized"]))


def build(
    observation_space: spaces.Space[Any],
    hidden: Sequence[int],
    activation: str | Callable[..., Any],
    *,
    box: spaces.Space[Any] | None = None,
    state: Any = None,
    is_normalized: bool = False,
    seed: int | np.random.Generator | None = 0,
) -> Any:
    """`box` is the action space and `state` the initial state, each for a critic that takes those too, or None."""
    import keras

    require_tensorflow_backend()
    rng = np.random.default_rng(seed)
    flat_space = FlatSpace(observation_space)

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
    if box is not None:
        if not (isinstance(box, spaces.Box) and box.is_bounded()):
            raise ValueError(f"with_actions is for a Box with finite bounds, unlike {box}.")
        actions = keras.Input(box.shape)
        low = box.low.astype("float32").ravel()
        high = box.high.astype("float32").ravel()
        parts.append((keras.layers.Reshape(low.shape)(actions) - (high + low) / 2) / ((high - low) / 2))
        # `compile_steps` gives a part of no fixed shape as rows of no numbers.
        fixed = iter(inputs)
        every = [keras.Input((0,)) if leaf.is_ragged else next(fixed) for leaf in flat_space.leaves]
        parts += [each for each, leaf in zip(every, flat_space.leaves) if leaf.is_ragged]
        argument = [flat_space.nest(every), actions]
    if state is not None:
        memory = [keras.Input(part.shape) for part in leaves_of(state)]
        parts += [keras.layers.Flatten()(each) for each in memory]
        argument = [*inputs, *memory]
    x = parts[0] if len(parts) == 1 else keras.layers.Concatenate()(parts)
    for size in hidden:
        x = keras.layers.Dense(size, activation, **seeded())(x)
    critic = keras.Model(argument, keras.layers.Dense(1, **seeded())(x))
    if box is None and isinstance(activation, str):
        _arguments[critic] = {
            "depth": len(hidden),
            "activation": activation,
            "is_normalized": is_normalized,
            "with_state": state is not None,
        }
    return critic
