"""What a Keras network asks of its training: regularizers, `add_loss` and constraints."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbrollout.engines.registry import engine_for
from nbrollout.engines.tensorflow.networks import keras_layers
from nbrollout.platform import interrupts
from nbrollout.policy.heads.base import Head
from nbrollout.policy.heads.losses import architecture_of, network_call
from nbrollout.pool import RolloutPool


def penalty(policy: Head, networks: Sequence[Any], observations: Any, state: Any = None) -> Any:
    """What Keras's `fit` would add to a loss: the regularizers of weights and activities, and all of `add_loss`.

    Call it inside the `GradientTape`, after the networks have been run for the loss itself.

    Args:
        policy: A head that has been in a pool.
        networks: `policy.net`, `policy.critic` or both. A weight that they share counts once.
        observations: The raw observations of the minibatch.
        state: For a recurrent head, each observation's state.

    Returns:
        A scalar, which is 0 if the networks have none of these.
    """
    import tensorflow as tf

    from nbrollout.engines.tensorflow import added_losses

    distinct = {id(net): net for net in networks}.values()
    weights = {id(each): each for net in distinct for each in engine_for(net).trainable_weights(net)}.values()
    losses = [each.regularizer(each) for each in weights if getattr(each, "regularizer", None) is not None]
    for net in distinct:
        if added_losses.were_added(net):
            losses.append(_added_losses(policy, net, observations, state))
    return sum((tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in losses), 0.0)


def constrain(
    pool: RolloutPool, candidates: Any, rng: np.random.Generator | None = None, *, max_steps: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Puts a search's candidates through the constraints of the policy's network, and finds their penalties.

    Args:
        pool: A pool whose policy is a head. Its weights are left as they are.
        candidates: A row of flat weights for each candidate.
        rng: Draws the episode of the policy's own on which activity regularizers and `add_loss` are measured. Without
            it, all penalties are 0.
        max_steps: Cuts that episode off after this many steps.

    Returns:
        A copy of the candidates that keeps to the constraints, and the `penalty` of each.
    """
    policy = pool.policy
    allowed = np.array(candidates, float)
    penalties = np.zeros(len(allowed))
    weights = engine_for(policy.net).trainable_weights(policy.net)
    constrained = [each for each in weights if getattr(each, "constraint", None) is not None]
    is_penalized = rng is not None and any(getattr(each, "regularizer", None) is not None for each in weights)
    rows: dict[str, Any] = {}
    if rng is not None and _adds_losses(policy):
        rows = pool.episodes(1, seed=int(rng.integers(2**31)), max_steps=max_steps).flatten()
        is_penalized = True
    if not constrained and not is_penalized:
        return allowed, penalties

    own = policy.get_flat()
    try:
        for at, candidate in enumerate(allowed):
            policy.set_flat(candidate)
            for weight in constrained:
                weight.assign(weight.constraint(weight))
            allowed[at] = policy.get_flat()
            if is_penalized:
                penalties[at] = penalty(policy, [policy.net], rows.get("observations"), rows.get("state"))
    finally:
        with interrupts.put_off():
            policy.set_flat(own)
    return allowed, penalties


def _adds_losses(policy: Head) -> bool:
    """Whether a call of the head's network adds a loss. For a layer that isn't Keras's own, only a call can tell."""
    layers = keras_layers(policy.net)
    if all(layer.activity_regularizer is None and type(layer).__module__.startswith("keras.") for layer in layers):
        return False
    from nbrollout.engines.tensorflow import added_losses

    added_losses.call_on_zeros(architecture_of(policy, "network"))
    return added_losses.were_added(policy.net)


def _added_losses(policy: Head, net: Any, observations: Any, state: Any) -> Any:
    from nbrollout.engines.tensorflow import added_losses

    architecture, call = network_call(policy, "network" if net is policy.net else "critic", observations, state)
    return added_losses.total(net, architecture, call)
