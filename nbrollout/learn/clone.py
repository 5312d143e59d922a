"""Behaviour cloning: fits a head to the actions in recorded episodes, by supervised learning."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import nbrollout as nbr
from nbrollout.learn import Default, History, Run, compile_steps, make_optimizer, penalty, trainable_variables
from nbrollout.learn.parts.demonstrations import Demonstrations, rows_at
from nbrollout.policy.heads.base import Head
from nbrollout.policy.heads.losses import imitation_loss

_HELD_OUT_ROWS_AT_ONCE = 512


def clone(
    pool: nbr.RolloutPool,
    episodes: nbr.Episodes,
    *,
    epochs: int = 20,
    minibatch_size: int = 64,
    min_steps_per_epoch: int = 100,
    learning_rate: float | Callable[[float], float] = Default(3e-3),
    anneal: bool = True,
    max_grad_norm: float = 1.0,
    held_out: float = 0.1,
    sequence_length: int = 16,
    optimizer: Any = None,
    jit_compile: bool = True,
    seed: int | None = None,
    max_seconds: float | None = None,
    callback: Callable[[History], Any] | None = None,
    progress: bool = True,
    resume: History | str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    eval_env: Any = None,
    tensorboard: str | os.PathLike[str] | None = None,
) -> History:
    """Trains `pool.policy` in place to take the actions in some episodes: its network, `log_std` and `normalize=`.

    The loss is the negative log-likelihood of the actions. For `Deterministic` it is the squared error; but its scores
    for discrete actions, like the values of `EpsilonGreedy`, are fitted as logits, so that the best is the one taken.

    Args:
        pool: A pool whose policy is any head over a TensorFlow network.
        episodes: The episodes to imitate, from the pool's kind of env: played by a person or a policy, or loaded.
        epochs: Passes over the episodes. Each is a row of the history.
        minibatch_size: Transitions in each gradient step.
        min_steps_per_epoch: An epoch goes over the episodes again until it has taken this many gradient steps, so that
            a few short games are enough to learn from.
        learning_rate: Adam's learning rate at the start, or a schedule, as for `ppo`.
        anneal: Lower the learning rate in a straight line, to zero after the last epoch.
        max_grad_norm: Gradients are scaled down to at most this global norm.
        held_out: The share of the episodes, at least one, that is not trained on and gives the column `held_out_loss`.
            Of a single episode, it is that share of the steps. 0 trains on everything.
        sequence_length: For a recurrent policy, how many steps back its gradients reach.
        optimizer: A Keras optimizer, whose configuration is used in place of Adam's. So is its learning rate, unless
            you give `learning_rate`.
        jit_compile: Compile the gradient step with XLA, unless it is of a kind that runs faster as a plain graph.
        seed: Seeds the learner's own random draws. By default it follows from `pool.seed` and the starting weights.
        max_seconds: Stop after the first epoch that ends past this time.
        callback: Called with the history after each epoch. It may return True to stop the run.
        progress: Whether to draw the learning curve while training.
        resume: The history or the checkpoint folder of an earlier run, to go on with under the present settings.
            `epochs` then counts from the start of that run.
        checkpoint: A folder in which the run saves itself, about every minute and when it ends. It belongs to one
            experiment. The same call goes on from there, also in a new kernel, and a changed one is refused.
        eval_every: Play deterministic episodes after every so many epochs, for the column `eval_return` and for
            `history.best`.
        eval_episodes: How many episodes each of those evaluations plays.
        eval_env: The env to evaluate on, in any form that a pool takes. By default it is the pool's envs as they were
            when the run began.
        tensorboard: A folder in which to log every column for TensorBoard.

    Returns:
        The `History`, with the columns `loss` and `held_out_loss`.

    Raises:
        TypeError: `episodes` is something else, or the policy is no head over a network that gives gradients.
        ValueError: A setting is out of range; or the episodes are empty, are from other spaces, or take an action that
            the head's mask forbids.
        KeyboardInterrupt: The run was stopped. It has saved its checkpoint, and its history is `pool.partial`.

    Example:
        >>> import keras
        >>> with nbr.RolloutPool("CartPole-v1", lambda x: (x[:, 2] + x[:, 3] > 0) * 1, seed=0) as pool:
        ...     games = pool.episodes(3)
        ...     pool.policy = nbr.Categorical(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))
        ...     history = nbr.learn.clone(pool, games, epochs=3, progress=False)
        >>> bool(history[-1]["held_out_loss"] < history[0]["held_out_loss"])
        True
    """
    run = Run(
        "clone",
        pool,
        total=epochs,
        unit="epochs",
        seed=seed,
        max_seconds=max_seconds,
        callback=callback,
        progress=progress,
        resume=resume,
        checkpoint=checkpoint,
        eval_every=eval_every,
        eval_episodes=eval_episodes,
        eval_env=eval_env,
        tensorboard=tensorboard,
    )
    run.require_gradients(Head, recurrent=True, tensorflow=True)
    run.check(minibatch_size=minibatch_size, min_steps_per_epoch=min_steps_per_epoch, learning_rate=learning_rate)
    run.check(anneal=anneal, max_grad_norm=max_grad_norm, held_out=held_out, sequence_length=sequence_length)
    run.check(optimizer=optimizer)
    import tensorflow as tf

    policy = pool.policy
    is_recurrent = policy.state is not None
    shown = Demonstrations.of(episodes, policy)
    run.check(demonstrations=shown.summary())
    # The seed is kept, so that a run which goes on from this one holds out the same episodes.
    split_seed = run.state.setdefault("split_seed", int(run.rng.integers(2**31)))
    is_held_out = shown.held_out(held_out, np.random.default_rng(split_seed))

    variables = trainable_variables(policy)
    optimizer = make_optimizer(
        run,
        variables,
        owners=[policy],
        like=optimizer,
        learning_rate=learning_rate,
        anneal=anneal,
        max_grad_norm=max_grad_norm,
    )

    def losses(rows: dict[str, Any]) -> Any:
        state = rows.get("state")
        return imitation_loss(policy, rows["observations"], rows["actions"], state, rows.get("mask"), rows.get("first"))

    def step(rows: dict[str, Any]) -> dict[str, Any]:
        if is_recurrent:  # A minibatch is [sequences, steps], and the head takes [steps, sequences].
            rows = tf.nest.map_structure(lambda part: tf.experimental.numpy.swapaxes(part, 0, 1), rows)
        with tf.GradientTape() as tape:
            count = tf.reduce_sum(tf.cast(rows["is_trained"], tf.float32))
            loss = tf.reduce_sum(tf.where(rows["is_trained"], losses(rows), 0.0)) / count
            total = loss + penalty(policy, [policy.net], rows["observations"], rows.get("state"))
        optimizer.apply(tape.gradient(total, optimizer.variables))
        return {"loss": loss}

    def held_out_loss(steps: dict[str, Any]) -> float:
        rows = np.flatnonzero(is_held_out)
        parts = np.array_split(rows, math.ceil(len(rows) / _HELD_OUT_ROWS_AT_ONCE))
        return float(np.concatenate([losses(rows_at(steps, part)) for part in parts]).mean(dtype=float))

    update = compile_steps(step, jit_compile=jit_compile)
    length = int(min(sequence_length, minibatch_size, shown.lengths.max())) if is_recurrent else 1
    sequences, is_real = shown.sequences(length)
    is_trained = is_real & ~is_held_out[sequences]
    trained = np.flatnonzero(is_trained.any(1))
    size = min(minibatch_size // length, len(trained))
    steps_per_epoch = max(min_steps_per_epoch, math.ceil(len(trained) / size))

    with run:
        if policy.normalize is not None and not run.done:
            policy.normalize.update(rows_at(shown.steps["observations"], ~is_held_out))
        steps = shown.with_states(policy)
        while run.going:
            optimizer.follow(trainable_variables(policy))  # A callback may have frozen a layer.
            if is_recurrent:
                # Each sequence starts from the state that the head had there when the epoch began.
                data = rows_at(steps, sequences) | {"is_trained": is_trained, "first": np.zeros_like(is_trained)}
            else:
                data = steps | {"is_trained": is_trained[:, 0]}
            passes = math.ceil(steps_per_epoch * size / len(trained))
            order = np.concatenate([run.rng.permutation(trained) for _ in range(passes)])
            optimizer.set_rate()
            figures = update(data, np.resize(order, (steps_per_epoch, size)))

            steps = shown.with_states(policy)
            if is_held_out.any():
                figures["held_out_loss"] = held_out_loss(steps)
            run.record(**figures)
    return run.history
