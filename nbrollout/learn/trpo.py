"""Trust region policy optimisation (Schulman et al., 2015), with GAE."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

import nbrollout as nbr
from nbrollout.learn import Default, History, Run, compile_steps, make_optimizer, penalty, trainable_variables


def trpo(
    pool: nbr.RolloutPool,
    *,
    total_steps: int,
    batch_size: int = 2048,
    max_kl: float = 0.01,
    cg_steps: int = 15,
    damping: float = 0.1,
    line_search_steps: int = 10,
    gamma: float = 0.99,
    lam: float = 0.95,
    minibatch_size: int = 128,
    epochs: int = 10,
    learning_rate: float | Callable[[float], float] = Default(1e-3),
    scale_rewards: bool = True,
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
    """Trains `pool.policy` in place by TRPO: its network, its `log_std` and its critic, which is made if it has none.

    Args:
        pool: A pool whose policy is a `Categorical`, `Gaussian`, `SquashedGaussian` or `Hybrid` over a TensorFlow
            network.
        total_steps: How many transitions to train on, counting those of all envs together.
        batch_size: Transitions collected for each update.
        max_kl: The trust region: the most that an update may move the policy, as a mean KL divergence.
        cg_steps: Iterations of the conjugate gradient method that finds the natural gradient.
        damping: Added to the diagonal of the Fisher matrix, to keep that method stable.
        line_search_steps: How often to shrink a step that fails, by 0.8 each time, before giving it up.
        gamma: The discount.
        lam: The lambda of generalised advantage estimation. Lower values trust the critic more.
        minibatch_size, epochs, learning_rate: How the critic is fitted to each batch, by Adam. The rate may be a
            Keras schedule, or a function of the share of the run that is left, from 1 to 0.
        scale_rewards: Divide rewards by the usual size of a return, so that the critic's values are of order 1.
        optimizer: A Keras optimizer, whose configuration is used for the critic in place of Adam's. So is its learning
            rate, unless you give `learning_rate`.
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
        ValueError: A setting is out of range, the policy is recurrent, or it shares weights with its critic.
        KeyboardInterrupt: The run was stopped. It has saved its checkpoint, and its history is `pool.partial`.

    Example:
        >>> import keras
        >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(64, "tanh"), keras.layers.Dense(2)])
        >>> with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), seed=0) as pool:
        ...     history = nbr.learn.trpo(pool, total_steps=4096, progress=False)
        >>> bool(0 < history["kl"].max() <= 0.01)
        True
    """
    run = Run(
        "trpo",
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
    run.require_gradients(nbr.Categorical, nbr.Gaussian, nbr.SquashedGaussian, nbr.Hybrid, tensorflow=True)
    run.check(batch_size=batch_size, max_kl=max_kl, cg_steps=cg_steps, damping=damping, gamma=gamma, lam=lam)
    run.check(line_search_steps=line_search_steps, minibatch_size=minibatch_size, epochs=epochs)
    run.check(learning_rate=learning_rate, scale_rewards=scale_rewards, optimizer=optimizer)
    import tensorflow as tf

    policy = pool.policy
    if policy.critic is None:
        policy.critic = nbr.learn.make_critic(pool, seed=run.rng)
    pool.policy = policy  # Checks the critic, and builds it if it has no weights yet.

    def variables() -> tuple[list[Any], list[Any]]:
        """The policy's, and the critic's."""
        theta = trainable_variables(policy)
        both = trainable_variables(policy, policy.critic)
        phi = [variable for variable in both if all(variable is not other for other in theta)]
        if len(phi) < len(getattr(policy.critic, "trainable_variables", ())):
            raise ValueError(
                "trpo can't train a critic that shares weights with the policy, because fitting it would move the "
                "policy out of the trust region. Give the head a critic of its own, or use ppo."
            )
        return theta, phi

    theta, phi = variables()
    optimizer = make_optimizer(run, phi, owners=[policy], like=optimizer, learning_rate=learning_rate)
    run.keep(critic=policy.critic)
    # As variables, the settings are inputs of the step, so that runs with other values share its compiled code.
    delta = tf.Variable(float(max_kl), trainable=False)
    ridge = tf.Variable(float(damping), trainable=False)
    most_cg_steps = tf.Variable(float(cg_steps), trainable=False)
    most_tries = tf.Variable(float(line_search_steps), trainable=False)

    def flat(parts: list[Any]) -> Any:
        """One vector for all of theta. A variable that the policy doesn't use has no gradient, which counts as zero."""
        tensors = [tf.zeros(v.shape) if part is None else tf.convert_to_tensor(part) for part, v in zip(parts, theta)]
        return tf.concat([tf.reshape(tf.cast(each, tf.float32), [-1]) for each in tensors], 0)

    def assign(vector: Any) -> None:
        for variable, part in zip(theta, tf.split(vector, [int(np.prod(variable.shape)) for variable in theta])):
            variable.assign(tf.cast(tf.reshape(part, variable.shape), variable.dtype))

    def apply_constraints() -> None:
        for variable in theta:
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))

    def policy_step(rows: dict[str, Any]) -> dict[str, Any]:
        def pi() -> Any:
            return policy.distribution(rows["observations"], mask=rows.get("mask"))

        def mean(x: Any) -> Any:
            return tf.reduce_sum(rows["shares"] * x)

        def surrogate(new: Any) -> Any:
            ratio = tf.exp(new.log_prob(rows["actions"]) - old_log_probs)
            return mean(ratio * rows["advantages"]) - penalty(policy, [policy.net], rows["observations"])

        def fisher_times(v: Any) -> Any:
            """The Fisher matrix is the Hessian of the KL divergence, so two gradients give its product with v."""
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    kl = mean(old.kl(pi()))
                slope = tf.reduce_sum(flat(inner.gradient(kl, theta)) * v)
            return flat(outer.gradient(slope, theta)) + ridge * v

        def conjugate_gradient(x: Any, r: Any, p: Any) -> tuple[Any, Any, Any]:
            z = fisher_times(p)
            alpha = tf.reduce_sum(r * r) / tf.reduce_sum(p * z)
            new_r = r - alpha * z
            return x + alpha * p, new_r, new_r + tf.reduce_sum(new_r * new_r) / tf.reduce_sum(r * r) * p

        def try_step(share: Any, _: Any, __: Any) -> tuple[Any, Any, Any]:
            assign(theta_old + 0.8 * share * full_step)
            apply_constraints()
            new = pi()
            return 0.8 * share, mean(old.kl(new)), surrogate(new) - before

        def is_bad(share: Any, kl: Any, gain: Any) -> Any:
            return tf.logical_not(tf.logical_and(kl <= delta, gain > 0))  # This is true of NaN too.

        old = pi()
        theta_old = flat(theta)
        old_log_probs = old.log_prob(rows["actions"])
        with tf.GradientTape() as tape:
            before = surrogate(pi())
        g = flat(tape.gradient(before, theta))

        # The natural gradient x solves F x = g. It is scaled so that the KL's quadratic estimate is max_kl.
        start = tf.zeros_like(g), g, g
        x, _, _ = tf.while_loop(
            lambda x, r, p: tf.reduce_sum(r * r) > 1e-12,
            conjugate_gradient,
            start,
            maximum_iterations=tf.cast(most_cg_steps, tf.int32),
        )
        full_step = tf.sqrt(tf.math.divide_no_nan(2 * delta, tf.reduce_sum(x * fisher_times(x)))) * x
        share, kl, gain = tf.while_loop(
            is_bad, try_step, (1 / 0.8, 0.0, 0.0), maximum_iterations=tf.cast(most_tries, tf.int32)
        )
        failed = is_bad(share, kl, gain)
        assign(tf.where(failed, theta_old, flat(theta)))
        return {"kl": tf.where(failed, 0.0, kl), "gain": tf.where(failed, 0.0, gain), "entropy": mean(old.entropy())}

    def critic_step(rows: dict[str, Any]) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            value_loss = tf.reduce_mean(tf.square(policy.value(rows["observations"]) - rows["targets"]))
            loss = value_loss + penalty(policy, [policy.critic], rows["observations"])
        optimizer.apply(tape.gradient(loss, optimizer.variables))
        return {"value_loss": value_loss}

    update_policy = compile_steps(policy_step, jit_compile=jit_compile)
    update_critic = compile_steps(critic_step, jit_compile=jit_compile)
    minibatch_size = min(minibatch_size, batch_size)
    most_rows = 0

    with run:
        while run.going:
            # A callback may have frozen a layer, or replaced a network.
            theta, phi = variables()
            if optimizer.follow(phi):
                run.keep(critic=policy.critic)
            apply_constraints()  # Otherwise, meeting them could take more than the trust region allows any step.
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

            data = batch.flatten(targets=advantages + values, advantages=advantages)
            data["advantages"] = (data["advantages"] - data["advantages"].mean()) / (data["advantages"].std() + 1e-8)
            del data["next_observations"]
            # Every update gets as many rows, so that it is compiled once. A row that is repeated counts for less.
            count = len(data["rewards"])
            most_rows = max(most_rows, batch.rewards.size)
            rows = np.resize(np.arange(count), most_rows)
            data["shares"] = (1 / count / np.bincount(rows)).astype(np.float32)
            figures = update_policy(data, [rows]) if theta else {"kl": 0.0, "gain": 0.0}
            optimizer.set_rate()
            order = np.concatenate([run.rng.permutation(count) for _ in range(epochs)])
            figures |= update_critic(data, np.resize(order, (max(1, len(order) // minibatch_size), minibatch_size)))

            run.state["squared_returns"] = squared_returns  # Only now, because an update refuses a batch with NaN.
            if policy.normalize is not None:  # Only now, because the batch was sampled under the old statistics.
                policy.normalize.update(batch)
            run.record(batch, **figures)
    return run.history
