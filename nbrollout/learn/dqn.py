"""Deep Q-learning (Mnih et al., 2015) with double Q (van Hasselt et al., 2016) and n-step returns."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

import nbrollout as nbr
from nbrollout.learn import Default, History, ReplayBuffer, Run, compile_steps, make_optimizer, trainable_variables


def dqn(
    pool: nbr.RolloutPool,
    *,
    total_steps: int,
    batch_size: int = 256,
    minibatch_size: int = 128,
    updates_per_step: float = 0.25,
    learning_starts: int | None = None,
    buffer_size: int = 100_000,
    learning_rate: float | Callable[[float], float] = Default(2e-3),
    anneal: bool = True,
    gamma: float = 0.99,
    n_step: int = 5,
    tau: float = 0.02,
    initial_epsilon: float = 1.0,
    final_epsilon: float = 0.02,
    exploration_fraction: float = 0.2,
    max_grad_norm: float = 10.0,
    optimizer: Any = None,
    rewards: Callable[[nbr.Batch], Any] | None = None,
    buffer: ReplayBuffer | None = None,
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
    """Trains the network of `pool.policy` in place by DQN, and lowers its `epsilon` as it goes.

    Args:
        pool: A pool whose policy is an `EpsilonGreedy` over a TensorFlow network.
        total_steps: How many transitions to collect, counting those of all envs together.
        batch_size: Transitions collected between two rounds of gradient steps.
        minibatch_size: Transitions drawn from the replay buffer for each gradient step.
        updates_per_step: Gradient steps per collected transition.
        learning_starts: Transitions collected before the first gradient step. By default 1,000, or a quarter of a
            shorter run.
        buffer_size: How many of the latest transitions the replay buffer keeps in memory.
        learning_rate: Adam's learning rate at the start; or a Keras schedule; or a function of the share of the run
            that is left, from 1 to 0, which is read at each round.
        anneal: Lower a learning rate that is a number in a straight line, to zero at `total_steps`.
        gamma: The discount.
        n_step: How many real rewards a target has before it bootstraps. 1 is the original DQN.
        tau: The share by which the target network moves toward the network at each gradient step.
        initial_epsilon, final_epsilon: The chance of a random action at the start, and in the end. They replace the
            head's own `epsilon`.
        exploration_fraction: The share of `total_steps` over which `epsilon` falls from the one to the other.
        max_grad_norm: Gradients are scaled down to at most this global norm.
        optimizer: A Keras optimizer, whose configuration is used in place of Adam's. So is its learning rate, unless
            you give `learning_rate`.
        rewards: A function from a `Batch` to the rewards to learn from, such as the env's plus a bonus. The returns in
            the history stay the env's.
        buffer: A `ReplayBuffer` of your own, perhaps filled with demonstrations, or a `HindsightBuffer`. It is added
            to, and its capacity counts in place of `buffer_size`.
        jit_compile: Compile the gradient step with XLA, unless it is of a kind that runs faster as a plain graph.
        seed: Seeds the learner's own random draws. By default it follows from `pool.seed` and the starting weights.
        max_seconds: Stop after the first round that ends past this time.
        callback: Called with the history after each round. It may return True to stop the run.
        progress: Whether to draw the learning curve while training.
        resume: The history or the checkpoint folder of an earlier run, to go on with under the present settings.
            `total_steps` then counts from the start of that run.
        checkpoint: A folder in which the run saves itself, about every minute and when it ends. It belongs to one
            experiment. The same call goes on from there, also in a new kernel, and a changed one is refused.
        eval_every: Play deterministic episodes after every so many steps, for the column `eval_return` and for
            `history.best`.
        eval_episodes: How many episodes each of those evaluations plays.
        eval_env: The env to evaluate on, in any form that a pool takes. By default it is the pool's envs as they were
            when the run began.
        tensorboard: A folder in which to log every column for TensorBoard.

    Returns:
        The `History`, with a row per round.

    Raises:
        TypeError: The policy has another head, or a network that gives no gradients.
        ValueError: A setting is out of range, the policy is recurrent, or the replay buffer can't fit in memory.
        KeyboardInterrupt: The run was stopped. It has saved its checkpoint, and its history is `pool.partial`.

    Example:
        >>> import keras
        >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(2)])
        >>> with nbr.RolloutPool("CartPole-v1", nbr.EpsilonGreedy(net, 1.0), seed=0) as pool:
        ...     history = nbr.learn.dqn(pool, total_steps=1024, exploration_fraction=0.5, progress=False)
        >>> history["epsilon"].tolist()
        [1.0, 0.51, 0.02, 0.02]
    """
    run = Run(
        "dqn",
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
        eval_env=eval_env,
        tensorboard=tensorboard,
        rewards=rewards,
    )
    run.require_gradients(nbr.EpsilonGreedy, tensorflow=True)
    run.check(batch_size=batch_size, minibatch_size=minibatch_size, updates_per_step=updates_per_step)
    run.check(learning_starts=learning_starts, buffer_size=buffer_size, learning_rate=learning_rate)
    run.check(gamma=gamma, n_step=n_step, tau=tau, max_grad_norm=max_grad_norm, anneal=anneal)
    run.check(initial_epsilon=initial_epsilon, final_epsilon=final_epsilon, exploration_fraction=exploration_fraction)
    run.check(optimizer=optimizer, buffer=buffer)
    if buffer is None:
        buffer = ReplayBuffer(min(buffer_size, total_steps + pool.num_envs))
    run.keep(buffer=buffer)
    import tensorflow as tf

    policy = pool.policy
    start = int(getattr(pool.action_space, "start", 0))
    if learning_starts is None:
        learning_starts = min(1000, total_steps // 4)

    optimizer = make_optimizer(
        run,
        trainable_variables(policy),
        owners=[policy],
        like=optimizer,
        learning_rate=learning_rate,
        anneal=anneal,
        max_grad_norm=max_grad_norm,
        target="target",
    )
    # As a variable, a setting is an input of the step, so that runs with other values share its compiled code.
    share = tf.Variable(float(tau), trainable=False)

    def step(rows: dict[str, Any]) -> dict[str, Any]:
        def next_q() -> Any:
            return policy.action_values(rows["next_observations"], mask=rows.get("next_mask"))

        # The target network is the same network, run while it holds the slow copy of its weights.
        online = [tf.convert_to_tensor(variable) for variable, _ in optimizer.targets]
        for variable, slow in optimizer.targets:
            variable.assign(slow)
        q_target = next_q()
        for (variable, _), value in zip(optimizer.targets, online):
            variable.assign(value)

        # Double Q: the network picks the next action, and the target network says what it is worth.
        bootstrap = tf.gather(q_target, tf.argmax(next_q(), 1), batch_dims=1)
        # Only `terminated` stops the bootstrap: after a time limit, the episode could have gone on.
        future = tf.where(rows["terminated"], 0.0, tf.cast(rows["discounts"], tf.float32) * bootstrap)
        y = tf.cast(rows["rewards"], tf.float32) + future
        with tf.GradientTape() as tape:
            q_all = policy.action_values(rows["observations"], mask=rows.get("mask"))
            q = tf.gather(q_all, tf.cast(rows["actions"], tf.int32) - start, batch_dims=1)
            q_loss = tf.reduce_mean(tf.square(q - y))
            loss = q_loss + nbr.learn.penalty(policy, [policy.net], rows["observations"])
        optimizer.apply(tape.gradient(loss, optimizer.variables))
        optimizer.move_targets(share)
        return {"q_loss": q_loss, "q": tf.reduce_mean(q)}

    update = compile_steps(step, jit_compile=jit_compile)

    with run:
        while run.going:
            # A callback may have frozen a layer, or replaced the network.
            optimizer.follow(trainable_variables(policy))
            policy.epsilon = float(
                np.interp(run.done / total_steps, [0, exploration_fraction], [initial_epsilon, final_epsilon])
            )
            batch = run.collect(batch_size)
            buffer.add(batch)
            if policy.normalize is not None:
                policy.normalize.update(batch)

            optimizer.set_rate()
            figures = {}
            steps = batch.alive.sum()
            if run.done + steps >= learning_starts:
                count = minibatch_size * max(1, round(updates_per_step * steps))
                data = buffer.sample(count, run.rng, n_step=n_step, gamma=gamma)
                figures = update(data, np.arange(count).reshape(-1, minibatch_size))
            run.record(batch, epsilon=policy.epsilon, **figures)
    return run.history
