"""Builds default critics, for any space that has a part of fixed shape, and checks a user's own."""

import re
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.core.spaces import FlatSpace, leaves_of, map_nested
from nbrollout.engines import matching
from nbrollout.engines.tensorflow import default_critic
from nbrollout.policy.heads.config import initial_state
from nbrollout.policy.heads.losses import gives_value
from nbrollout.policy.normalization import RunningNorm, is_quantity
from nbrollout.pool import RolloutPool

_SAMPLES = 19
"""A number of rows that no other axis of a network is likely to have."""
_ACTION_NAME = re.compile(r"^a$|(^|_)act(ions?)?(_|\d|$)", re.I)
_OBSERVATION_NAME = re.compile(r"^[os]$|(^|_)(obs?|observations?|states?)(_|\d|$)", re.I)


def make_critic(
    pool: RolloutPool,
    *,
    with_actions: bool = False,
    with_state: bool = False,
    hidden: Sequence[int] = (64, 64),
    activation: str = "tanh",
    seed: int | np.random.Generator | None = None,
    prefer_own: bool = False,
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
        prefer_own: If the head's own network has an output that is named for a value, give that network instead.

    Returns:
        A model whose output has shape `(rows, 1)`; or with `prefer_own`, perhaps the head's network.

    Raises:
        ValueError: No part of the observation has a fixed shape, or `with_actions` is set and the action space is not
            a Box with finite bounds, or `with_state` is set and the head has no state.
    """
    if prefer_own and not with_actions and gives_value(pool.policy):
        return pool.policy.net
    box = pool.action_space if with_actions else None
    is_normalized = getattr(pool.policy, "normalize", None) is not None
    state = initial_state(getattr(pool.policy, "state", None)) if with_state else None
    if with_state and (state is None or with_actions):
        raise ValueError("with_state is for the value critic of a head that has state=.")
    return default_critic.build(
        pool.observation_space, list(hidden), activation, box=box, state=state, is_normalized=is_normalized, seed=seed
    )


def check_critics(pool: RolloutPool, critics: Sequence[Any]) -> None:
    """Does for a user's Q-functions what a pool does for a head's networks.

    It raises if one would be fed in the wrong order, or if its value for one row depends on the other rows. It also
    tells the head's `normalize=` which parts of the observation they need as they are.
    """
    from nbrollout.engines.tensorflow import row_mixing

    def samples(space: gym.Space) -> Any:
        flat_space = FlatSpace(space)
        parts = flat_space.moderate_samples(_SAMPLES)
        # `compile_steps` gives a part of no fixed shape as rows of no numbers.
        return flat_space.nest([np.zeros((_SAMPLES, 0), "f4") if part.dtype.hasobject else part for part in parts])

    argument = [samples(pool.observation_space), samples(pool.action_space)]
    for number, critic in enumerate(critics):
        name = f"critics[{number}]"
        _refuse_other_order(critic, argument, name)
        traced = row_mixing.refuse_for_argument(critic, argument, name)
        normalize = pool.policy.normalize
        if normalize is not None:
            _keep_ids_unscaled(traced.function, FlatSpace(pool.observation_space), normalize, name)


def _refuse_other_order(critic: Any, argument: list[Any], name: str) -> None:
    """Keras feeds a model's inputs by position, with the keys of a dict sorted, whatever the inputs are called."""
    import keras

    from nbrollout.engines.tensorflow.networks import declared_inputs

    inputs = declared_inputs(critic)
    if inputs is None:
        return
    paths = matching.paths_of(inputs)
    labels = [matching.label_of(path, tensor.name) for path, tensor in zip(paths, leaves_of(inputs))]
    parts = matching.paths_of(argument[0])
    shown = ["observations" + "".join(f"[{key!r}]" for key in part) for part in parts] + ["actions"]

    def order(nested: Any) -> list[int]:
        positions = iter(range(len(leaves_of(nested))))
        return keras.tree.flatten(map_nested(lambda _: next(positions), nested))

    takers = order(inputs)
    # If the last input is named for the actions, another such name is that of a part like "previous_action".
    ends_in_actions = bool(_ACTION_NAME.search(labels[takers[-1]]))
    for taker, given in zip(takers, order(argument)):
        label = labels[taker]
        named = matching.named_part((), label, parts)
        if named is not None:
            fits = given == named or (given == len(parts) and ends_in_actions)
        elif given == len(parts):
            fits = ends_in_actions or not _OBSERVATION_NAME.search(label)
        else:
            fits = ends_in_actions or not _ACTION_NAME.search(label) or bool(_OBSERVATION_NAME.search(label))
        if not fits:
            raise ValueError(
                f"{name}'s input {label!r} would be given {shown[given]}. Give its inputs as a list in this order: "
                f"{', '.join(shown[at] for at in order(argument))}."
            )


def _keep_ids_unscaled(function: Any, observations: FlatSpace, normalize: RunningNorm, name: str) -> None:
    from nbrollout.engines.tensorflow.index_inputs import exact_inputs

    leaves = observations.leaves
    exact = exact_inputs(function, {at: leaf for at, leaf in enumerate(leaves) if is_quantity(leaf)})
    for at in exact.mixed:
        normalize._refuse_mixed(name, leaves[at])
    normalize._leave_unscaled(frozenset(leaves[at].path for at in exact.positions))
