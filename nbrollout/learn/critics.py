"""Builds default critics in the notebook, for any observation space that has a part of fixed shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbrollout.policy import default_critic
from nbrollout.policy.head_config import initial_state


def make_critic(
    pool: Any,
    *,
    with_actions: bool = False,
    with_state: bool = False,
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
        with_state: For a recurrent head, also take its state, which is all that the policy remembers.
        hidden: The widths of the dense layers.
        activation: The name of their Keras activation.
        seed: A number or a NumPy generator that seeds the initial weights.

    Returns:
        A model whose output has shape `(rows, 1)`.

    Raises:
        ValueError: No part of the observation has a fixed shape, or `with_actions` is set and the action space is not
            a Box with finite bounds, or `with_state` is set and the head has no state.
    """
    box, is_normalized = (
        pool.action_space if with_actions else None,
        getattr(pool.policy, "normalize", None) is not None,
    )
    state = initial_state(getattr(pool.policy, "state", None)) if with_state else None
    if with_state and (state is None or with_actions):
        raise ValueError("with_state is for the value critic of a head that has state=.")
    return default_critic.build(pool.observation_space, box, state, list(hidden), activation, is_normalized, seed)
