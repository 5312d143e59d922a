"""Builds default critics in the notebook, for any observation space that has a part of fixed shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbrollout.policy import default_critic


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
    box, is_normalized = (
        pool.action_space if with_actions else None,
        getattr(pool.policy, "normalize", None) is not None,
    )
    return default_critic.build(pool.observation_space, box, list(hidden), activation, is_normalized, seed)
