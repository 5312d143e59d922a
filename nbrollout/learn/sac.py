"""Soft actor-critic, with two critics and a learnt temperature (Haarnoja et al., 2018)."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nbrollout as nbr
from nbrollout.learn import Default, History, ReplayBuffer, Run, compile_steps, make_optimizer, trainable_variables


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
    learning_rate: float | Callable[[float], float] = Default(1e-3),
    gamma: float = 0.98,
    tau: float = 0.01,
    target_entropy: float | None = None,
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
    """Trains `pool.policy` in place by SAC: its network and its `log_std`.

    Args:
        pool: A pool whose policy is a `SquashedGaussian` over a TensorFlow network.
        total_steps: How many transitions to collect, counting those of all envs together.
        critics: Keras models from `[observations, actions]` to a value, trained in place. By default, two new ones.
            A layer that they share with the policy is trained by their loss alone.
        batch_size: Transitions collected between two rounds of gradient steps.
        minibatch_size: Transitions drawn from the replay buffer for each gradient step.
        updates_per_step: Gradient steps per collected transition.
        learning_starts: Transitions collected before the first gradient step. By default 1,000, or a quarter of a
            shorter run.
        buffer_size: How many of the latest transitions the replay buffer keeps in memory.
        learning_rate: Adam's learning rate, for the policy, the critics and the temperature. It may be a Keras
            schedule, or a function of the share of the run that is left, from 1 to 0, which is read at each round.
        gamma: The discount.
        tau: The share by which the target critics move toward the critics at each gradient step.
        target_entropy: The entropy that the temperature aims for, of actions scaled to ±1. By default -1 per dimension.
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
        eval_env=eval_env,
        tensorboard=tensorboard,
        rewards=rewards,
    )
    run.require_gradients(nbr.SquashedGaussian, tensorflow=True)
    run.check(batch_size=batch_size, minibatch_size=minibatch_size, updates_per_step=updates_per_step)
    run.check(learning_starts=learning_starts, buffer_size=buffer_size, learning_rate=learning_rate)
    run.check(gamma=gamma, tau=tau, target_entropy=target_entropy, critics=critics)
    run.check(optimizer=optimizer, buffer=buffer)
    if buffer is None:
        buffer = ReplayBuffer(min(buffer_size, total_steps + pool.num_envs))
    run.keep(buffer=buffer)
    import keras
    import tensorflow as tf

    policy = pool.policy
    rng = run.rng
    box: Any = pool.action_space
    if critics is None:
        critics = [
            nbr.learn.make_critic(pool, with_actions=True, hidden=(128, 128), activation="relu", seed=rng)
            for _ in range(2)
        ]
    if learning_starts is None:
        learning_starts = min(1000, total_steps // 4)
    if target_entropy is None:
        target_entropy = -float(np.prod(box.shape))
    # Densities are those of actions scaled to ±1. In the env's own units, they would add a bonus to every step's
    # reward, which would decide whether ending an episode pays.
    log_scale = float(np.sum(np.log((box.high.astype(float) - box.low) / 2)))

    log_alpha = keras.Variable(np.log(0.2), dtype="float32")
    run.keep(critics=critics, log_alpha=log_alpha)
    # As variables, the settings are inputs of the step, so that runs with other values share its compiled code.
    discount = tf.Variable(float(gamma), trainable=False)
    share = tf.Variable(float(tau), trainable=False)
    entropy_goal = tf.Variable(float(target_entropy), trainable=False)

    def q_variables() -> list[Any]:
        return [variable for q in critics for variable in q.trainable_variables]

    def pi_variables() -> list[Any]:
        """The policy's own, and the temperature. A layer that is in a critic too gets its one step from there."""
        shared = set(map(id, q_variables()))
        return [*[variable for variable in trainable_variables(policy) if id(variable) not in shared], log_alpha]

    q_optimizer = make_optimizer(
        run,
        q_variables(),
        owners=critics,
        name="q_optimizer",
        like=optimizer,
        learning_rate=learning_rate,
        target="target_critics",
    )
    pi_optimizer = make_optimizer(
        run,
        [*trainable_variables(policy), log_alpha],
        owners=[log_alpha, policy],
        like=optimizer,
        learning_rate=learning_rate,
    )

    def sample(observations: Any, noise: Any) -> tuple[Any, Any]:
        actions, log_probs = policy.distribution(observations).sample(noise)
        return actions, log_probs + log_scale

    def value(q: Any, inputs: Any, actions: Any) -> Any:
        return tf.reshape(tf.cast(q([inputs, actions]), tf.float32), [minibatch_size])

    def least_value(inputs: Any, actions: Any) -> Any:
        return tf.reduce_min([value(q, inputs, actions) for q in critics], 0)

    def step(rows: dict[str, Any]) -> dict[str, Any]:
        alpha = tf.exp(log_alpha)
        next_actions, next_log_probs = sample(rows["next_observations"], rows["next_noise"])
        # A target critic is the same model, run on the slow copy of its weights.
        with keras.StatelessScope(q_optimizer.targets):
            next_q = least_value(rows["next_q_inputs"], next_actions)
        # Only `terminated` stops the bootstrap: after a time limit, the episode could have gone on.
        soft_value = tf.where(rows["terminated"], 0.0, next_q - alpha * next_log_probs)
        y = tf.cast(rows["rewards"], tf.float32) + discount * soft_value
        with tf.GradientTape() as tape:
            q_loss = 0.0
            q_penalty = 0.0
            for q in critics:
                q_loss += tf.reduce_mean(tf.square(value(q, rows["q_inputs"], rows["actions"]) - y)) / len(critics)
                q_penalty += sum(tf.reduce_sum(tf.cast(each, tf.float32)) for each in q.losses) / len(critics)
            loss = q_loss + q_penalty
        q_optimizer.apply(tape.gradient(loss, q_optimizer.variables))

        with tf.GradientTape() as tape:
            actions, log_probs = sample(rows["observations"], rows["noise"])
            policy_loss = tf.reduce_mean(alpha * log_probs - least_value(rows["q_inputs"], actions))
            entropy = -tf.reduce_mean(log_probs)
            # The temperature falls while the entropy is above its target, and rises while it is below.
            alpha_loss = log_alpha * tf.stop_gradient(entropy - entropy_goal)
            loss = policy_loss + alpha_loss + nbr.learn.penalty(policy, [policy.net], rows["observations"])
        pi_optimizer.apply(tape.gradient(loss, pi_optimizer.variables))

        q_optimizer.move_targets(share)
        return {"policy_loss": policy_loss, "q_loss": q_loss, "entropy": entropy, "alpha": alpha}

    update = compile_steps(step, jit_compile=jit_compile)

    with run:
        while run.going:
            # A callback may have frozen or edited a layer, or replaced the network.
            pi_optimizer.follow(pi_variables())
            q_optimizer.follow(q_variables())
            batch = run.collect(batch_size)
            buffer.add(batch)
            steps = batch.alive.sum()
            if policy.normalize is not None:
                policy.normalize.update(batch)

            q_optimizer.set_rate()
            pi_optimizer.set_rate()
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
