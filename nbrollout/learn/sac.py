"""Soft actor-critic, with two critics and a learnt temperature (Haarnoja et al., 2018). It trains in the notebook."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nbrollout as nbr
from nbrollout.learn import History, ReplayBuffer, Run, compile_steps, make_critic, trainable_variables


def sac(
    pool: nbr.RolloutPool,
    *,
    total_steps: int,
    critics: Sequence[Any] | None = None,
    batch_size: int = 128,
    minibatch_size: int = 128,
    updates_per_step: float = 1.0,
    learning_starts: int | None = None,
    buffer_size: int = 1_000_000,
    learning_rate: float = 1e-3,
    gamma: float = 0.98,
    tau: float = 0.01,
    target_entropy: float | None = None,
    jit_compile: bool = True,
    seed: int | None = None,
    max_seconds: float | None = None,
    callback: Callable[[History], Any] | None = None,
    progress: bool = True,
    resume: History | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    tensorboard: str | os.PathLike[str] | None = None,
) -> History:
    """Trains `pool.policy` in place by SAC: its network and its `log_std`.

    Args:
        pool: A pool whose policy is a `SquashedGaussian` over a TensorFlow network.
        total_steps: How many transitions to collect, counting those of all envs together.
        critics: Keras models from `[observations, actions]` to a value, trained in place. By default, two new ones.
        batch_size: Transitions collected between two rounds of gradient steps.
        minibatch_size: Transitions drawn from the replay buffer for each gradient step.
        updates_per_step: Gradient steps per collected transition.
        learning_starts: Transitions before the first gradient step. By default 1,000, or a quarter of a shorter run.
        buffer_size: How many of the latest transitions the replay buffer keeps in memory.
        learning_rate: Adam's learning rate, for the policy, the critics and the temperature.
        gamma: The discount.
        tau: The share by which the target critics move toward the critics at each gradient step.
        target_entropy: The entropy that the temperature aims for. By default -1 per dimension of actions scaled to ±1.
        jit_compile: Compile the gradient step with XLA, unless a short trial finds a plain graph clearly faster.
        seed: Seeds the learner's own random draws. By default it follows from `pool.seed` and the starting weights.
        max_seconds: Stop after the first round that ends past this time.
        callback: Called with the history after each round. It may return True to stop the run.
        progress: Whether to draw the learning curve while training.
        resume: The history of an earlier run to go on with. `total_steps` then counts from the start of that run.
        checkpoint: A folder in which the run saves itself, about every minute and when it ends. The same call goes on
            from there, also in a new kernel.
        eval_every: Play deterministic episodes after every so many steps, for the column `eval_return` and for
            `history.best`.
        eval_episodes: How many episodes each of those evaluations plays.
        tensorboard: A folder in which to log every column for TensorBoard.

    Returns:
        The `History`, with a row per round. It is returned after an interrupt too.

    Raises:
        TypeError: The policy has another head, or a network that gives no gradients.
        ValueError: A setting is out of range, the policy is recurrent, or the replay buffer can't fit in memory.

    Example:
        >>> import keras
        >>> net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(2)])
        >>> with nbr.RolloutPool("Pendulum-v1", nbr.SquashedGaussian(net), seed=0) as pool:
        ...     history = nbr.learn.sac(pool, total_steps=256, progress=False)
        >>> history["steps"].tolist()
        [128, 256]
    """
    run = Run(
        "sac",
        pool,
        total=total_steps,
        seed=seed,
        max_seconds=max_seconds,
        callback=callback,
        progress=progress,
        resume=resume,
        checkpoint=checkpoint,
        eval_every=eval_every,
        eval_episodes=eval_episodes,
        tensorboard=tensorboard,
    )
    run.require_gradients(nbr.SquashedGaussian)
    run.check(batch_size=batch_size, minibatch_size=minibatch_size, updates_per_step=updates_per_step)
    run.check(learning_starts=learning_starts, buffer_size=buffer_size, learning_rate=learning_rate)
    run.check(gamma=gamma, tau=tau, target_entropy=target_entropy, critics=critics)
    run.keep(buffer=(buffer := ReplayBuffer(min(buffer_size, total_steps + pool.num_envs))))
    import keras
    import tensorflow as tf

    policy, rng = pool.policy, run.rng
    box: Any = pool.action_space
    if critics is None:
        critics = [make_critic(pool, with_actions=True, hidden=(128, 128), activation="relu", seed=rng) for _ in "12"]
    if learning_starts is None:
        learning_starts = min(1000, total_steps // 4)
    if target_entropy is None:
        target_entropy = float(np.sum(np.log((box.high - box.low) / 2) - 1))

    def adam(variables: list[Any]) -> Any:
        optimizer = keras.optimizers.Adam(float(learning_rate))
        optimizer.build(variables)
        return optimizer

    pi_variables = trainable_variables(policy)
    q_variables = [variable for q in critics for variable in q.trainable_variables]
    slow = [[tf.Variable(variable.numpy(), trainable=False) for variable in q.trainable_variables] for q in critics]
    log_alpha = keras.Variable(np.log(0.2), dtype="float32")
    q_optimizer, pi_optimizer = adam(q_variables), adam([*pi_variables, log_alpha])
    run.keep(critics=critics, target_critics=slow, log_alpha=log_alpha, q_optimizer=q_optimizer, optimizer=pi_optimizer)

    def q_values(inputs: list[Any], *, target: bool = False) -> Any:
        """A row per critic. A target critic is the same model, run on the slow copy of its weights."""
        values = [
            q.stateless_call(weights, q.non_trainable_variables, inputs)[0] if target else q(inputs)
            for q, weights in zip(critics, slow)
        ]
        return tf.reshape(tf.stack(values), [len(critics), minibatch_size])

    def step(rows: dict[str, Any]) -> dict[str, Any]:
        alpha = tf.exp(log_alpha)
        next_actions, next_log_probs = policy.distribution(rows["next_observations"]).sample(rows["next_noise"])
        next_q = tf.reduce_min(q_values([rows["next_q_inputs"], next_actions], target=True), 0)
        # Only `terminated` stops the bootstrap: after a time limit, the episode could have gone on.
        soft_value = tf.where(rows["terminated"], 0.0, next_q - alpha * next_log_probs)
        y = tf.cast(rows["rewards"], tf.float32) + gamma * soft_value
        with tf.GradientTape() as tape:
            q_loss = tf.reduce_mean(tf.square(q_values([rows["q_inputs"], rows["actions"]]) - y))
        q_optimizer.apply(tape.gradient(q_loss, q_variables), q_variables)

        with tf.GradientTape() as tape:
            actions, log_probs = policy.distribution(rows["observations"]).sample(rows["noise"])
            policy_loss = tf.reduce_mean(alpha * log_probs - tf.reduce_min(q_values([rows["q_inputs"], actions]), 0))
        entropy = -tf.reduce_mean(log_probs)
        gradients = tape.gradient(policy_loss, pi_variables)
        # The temperature falls while the entropy is above its target, and rises while it is below.
        pi_optimizer.apply([*gradients, entropy - target_entropy], [*pi_variables, log_alpha])

        for old, new in zip(tf.nest.flatten(slow), q_variables):
            old.assign_add(tau * (new - old))
        return {"policy_loss": policy_loss, "q_loss": q_loss, "entropy": entropy, "alpha": alpha}

    update = compile_steps(step, jit_compile=jit_compile)

    with run:
        while run.going:
            # A callback may have frozen a layer, or replaced the network.
            if list(map(id, now := trainable_variables(policy))) != list(map(id, pi_variables)):
                pi_variables, pi_optimizer = now, adam([*now, log_alpha])
                run.keep(optimizer=pi_optimizer)
            batch = run.collect(batch_size)
            buffer.add(batch)
            steps = batch.alive.sum()
            if policy.normalize is not None:
                policy.normalize.update(batch)

            figures = {}
            if run.done + steps >= learning_starts:
                count = minibatch_size * max(1, round(updates_per_step * steps))
                data = buffer.sample(count, rng)
                data["noise"], data["next_noise"] = rng.standard_normal((2, count, *box.shape), np.float32)
                normalize = policy.normalize or (lambda observations: observations)
                data["q_inputs"] = normalize(data["observations"])
                data["next_q_inputs"] = normalize(data["next_observations"])
                figures = update(data, np.arange(count).reshape(-1, minibatch_size))
            run.record(batch, **figures)
    return run.history
