"""Proximal policy optimisation with the clipped objective (Schulman et al., 2017)."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import nbrollout as nbr
from nbrollout.learn import Default, History, Run, compile_steps, make_optimizer, penalty, trainable_variables


def ppo(
    pool: nbr.RolloutPool,
    *,
    total_steps: int,
    batch_size: int = 2048,
    minibatch_size: int = 128,
    epochs: int = 10,
    learning_rate: float | Callable[[float], float] = Default(1e-3),
    anneal: bool = True,
    gamma: float = 0.98,
    lam: float = 0.95,
    clip_range: float | Callable[[float], float] = 0.2,
    value_coef: float = 0.5,
    entropy_coef: float | Callable[[float], float] = 0.0,
    max_grad_norm: float = 0.5,
    scale_rewards: bool = True,
    target_kl: float | None = None,
    sequence_length: int = 16,
    optimizer: Any = None,
    rewards: Callable[[nbr.Batch], Any] | None = None,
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
    """Trains `pool.policy` in place by PPO: its network, its `log_std` and its critic, which is made if it has none.

    Args:
        pool: A pool whose policy is a `Categorical`, `Gaussian`, `SquashedGaussian` or `Hybrid` over a TensorFlow
            network.
        total_steps: How many transitions to train on, counting those of all envs together.
        batch_size: Transitions collected for each update.
        minibatch_size: Transitions in each gradient step.
        epochs: Passes over each batch.
        learning_rate: Adam's learning rate at the start; or a Keras schedule; or a function of the share of the run
            that is left, from 1 to 0, which is read at each update.
        anneal: Lower a learning rate that is a number in a straight line, to zero at `total_steps`.
        gamma: The discount. Raise it if rewards come more than about 50 steps after their cause.
        lam: The lambda of generalised advantage estimation. Lower values trust the critic more.
        clip_range: How far the probability ratio may move from 1 before the objective stops rewarding it. It may
            be a function too.
        value_coef: The weight of the critic's loss.
        entropy_coef: The weight of the entropy bonus, which keeps the policy exploring. It may be a function too.
        max_grad_norm: Gradients are scaled down to at most this global norm.
        scale_rewards: Divide rewards by the usual size of a return, so that the critic's values are of order 1.
        target_kl: Skip a batch's remaining epochs once one has a mean KL divergence above this.
        sequence_length: For a recurrent policy, how many steps back its gradients reach.
        optimizer: A Keras optimizer, whose configuration is used in place of Adam's. So is its learning rate, unless
            you give `learning_rate`.
        rewards: A function from a `Batch` to the rewards to learn from, such as the env's plus a bonus. The returns in
            the history stay the env's.
        jit_compile: Compile the gradient step with XLA, unless it is of a kind that runs faster as a plain graph.
        seed: Seeds the learner's own random draws. By default it follows from `pool.seed` and the starting weights.
        max_seconds: Stop after the first update that ends past this time.
        callback: Called with the history after each update. It may return True to stop the run.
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
        The `History`, with a row per update.

    Raises:
        TypeError: The policy has another head, or a network that gives no gradients.
        ValueError: A setting is out of range.
        KeyboardInterrupt: The run was stopped. It has saved its checkpoint, and its history is `pool.partial`.

    Example:
        >>> import keras
        >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(64, "tanh"), keras.layers.Dense(2)])
        >>> with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), seed=0) as pool:
        ...     history = nbr.learn.ppo(pool, total_steps=4096, progress=False)
        >>> history["steps"].tolist()
        [2048, 4096]
    """
    run = Run(
        "ppo",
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
    heads = nbr.Categorical, nbr.Gaussian, nbr.SquashedGaussian, nbr.Hybrid
    run.require_gradients(*heads, recurrent=True, tensorflow=True)
    run.check(batch_size=batch_size, minibatch_size=minibatch_size, epochs=epochs, learning_rate=learning_rate)
    run.check(gamma=gamma, lam=lam, clip_range=clip_range, max_grad_norm=max_grad_norm)
    run.check(value_coef=value_coef, entropy_coef=entropy_coef, target_kl=target_kl, sequence_length=sequence_length)
    run.check(anneal=anneal, scale_rewards=scale_rewards, optimizer=optimizer)
    import tensorflow as tf

    policy = pool.policy
    is_recurrent = policy.state is not None
    if policy.critic is None:
        policy.critic = nbr.learn.make_critic(pool, with_state=is_recurrent, seed=run.rng, prefer_own=True)
    pool.policy = policy  # Checks the critic, and builds it if it has no weights yet.

    variables = trainable_variables(policy, policy.critic)
    optimizer = make_optimizer(
        run,
        variables,
        owners=[policy],
        like=optimizer,
        learning_rate=learning_rate,
        anneal=anneal,
        epsilon=1e-5,
        max_grad_norm=max_grad_norm,
    )
    run.keep(critic=policy.critic)
    # As variables, the settings are inputs of the step, so that runs with other values share its compiled code.
    clip = tf.Variable(0.0, trainable=False)
    value_weight = tf.Variable(float(value_coef), trainable=False)
    entropy_weight = tf.Variable(0.0, trainable=False)

    def distribution(rows: dict[str, Any]) -> Any:
        state = rows["state"] if is_recurrent else None
        first = rows["first"] if is_recurrent else None
        return policy.distribution(rows["observations"], state, mask=rows.get("mask"), first=first)

    def step(rows: dict[str, Any]) -> dict[str, Any]:
        if is_recurrent:  # A minibatch is [sequences, steps], and the head takes [steps, sequences].
            rows = tf.nest.map_structure(lambda part: tf.experimental.numpy.swapaxes(part, 0, 1), rows)

        def mean(x: Any) -> Any:
            if not is_recurrent:
                return tf.reduce_mean(x)
            return tf.reduce_sum(tf.where(rows["alive"], x, 0.0)) / tf.reduce_sum(tf.cast(rows["alive"], tf.float32))

        with tf.GradientTape() as tape:
            pi = distribution(rows)
            log_ratio = pi.log_prob(rows["actions"]) - rows["log_probs"]
            if is_recurrent:
                log_ratio = tf.where(rows["alive"], log_ratio, 0.0)
            ratio = tf.exp(log_ratio)
            advantages = rows["advantages"]
            clipped = tf.clip_by_value(ratio, 1 - clip, 1 + clip)
            policy_loss = -mean(tf.minimum(ratio * advantages, clipped * advantages))
            value_loss = mean(tf.square(pi.value() - rows["targets"]))
            entropy = mean(pi.entropy())
            loss = policy_loss + value_weight * value_loss - entropy_weight * entropy
            loss += penalty(policy, [policy.net, policy.critic], rows["observations"], rows.get("state"))
        optimizer.apply(tape.gradient(loss, optimizer.variables))
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": mean(ratio - 1 - log_ratio),
        }

    update = compile_steps(step, jit_compile=jit_compile)
    minibatch_size = min(minibatch_size, batch_size)
    length = 0

    with run:
        while run.going:
            # A callback may have frozen a layer, or replaced a network.
            if optimizer.follow(trainable_variables(policy, policy.critic)):
                run.keep(critic=policy.critic)
            batch = run.collect(batch_size)
            values = batch.extras["values"]
            next_values = batch.extras["next_values"]
            ends = batch.terminated, batch.truncated
            squared_returns = run.state.get("squared_returns", [])
            scale = 1.0
            if scale_rewards:
                returns = nbr.gae(batch.rewards, np.zeros_like(values), np.zeros_like(values), *ends, gamma, lam=1)
                squared_returns = [*squared_returns, float(np.mean(np.square(returns[batch.alive], dtype=float)))]
                scale = np.sqrt(np.mean(squared_returns)) or 1.0
            advantages = nbr.gae(batch.rewards / scale, values, next_values, *ends, gamma, lam, first=batch.first)

            real = advantages[batch.alive]
            more = {"targets": advantages + values, "advantages": (advantages - real.mean()) / (real.std() + 1e-8)}
            if isinstance(policy, nbr.SquashedGaussian):
                # The sample behind an action that was rounded onto a bound can't be recovered. Computing the old
                # log-probabilities in the same way as the new ones keeps their ratio at 1 before the first step.
                more["log_probs"] = policy.log_prob(batch.observations, batch.actions, batch.extras.get("state"))
            if is_recurrent:
                length = length or min(sequence_length, batch.steps, minibatch_size)
                data = _sequences(batch, more, length)
                size = minibatch_size // length
            else:
                data = batch.flatten(**more)
                size = minibatch_size
                for unused in ("next_observations", "terminated", "truncated", "values", "next_values"):
                    del data[unused]

            order = np.concatenate([run.rng.permutation(len(data["first"])) for _ in range(epochs)])
            minibatches = np.resize(order, (max(1, len(order) // size), size))
            optimizer.set_rate()
            clip.assign(run.setting("clip_range", clip_range))
            entropy_weight.assign(run.setting("entropy_coef", entropy_coef))
            for part in np.array_split(minibatches, 1 if target_kl is None else min(epochs, len(minibatches))):
                figures = update(data, part)
                if target_kl is not None and figures["kl"] > target_kl:
                    break

            run.state["squared_returns"] = squared_returns  # Only now, because an update refuses a batch with NaN.
            if policy.normalize is not None:  # Only now, because the batch was sampled under the old statistics.
                policy.normalize.update(batch)
            run.record(batch, **figures)
    return run.history


def _sequences(batch: nbr.Batch, more: dict[str, Any], length: int) -> dict[str, Any]:
    """Cuts each env's steps into arrays of `[sequences, length, ...]`. `alive` is false in the rows that pad them."""
    import tensorflow as tf

    steps = np.arange(math.ceil(batch.steps / length) * length).reshape(-1, length)
    alive = batch.alive[np.minimum(steps, batch.steps - 1)] & (steps < batch.steps)[..., None]
    start, env = np.nonzero(alive.any(1))
    rows = np.minimum(steps[start], batch.steps - 1), env[:, None]
    fields = {"observations": batch.observations, "actions": batch.actions, "first": batch.first} | batch.extras | more
    return tf.nest.map_structure(lambda part: np.asarray(part)[rows], fields) | {"alive": alive[start, :, env]}
