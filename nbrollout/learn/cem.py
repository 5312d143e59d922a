"""The cross-entropy method: draw weights from a Gaussian, and fit the Gaussian to the best."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

import nbrollout as nbr
from nbrollout.learn import History, Run, constrain


def cem(
    pool: nbr.RolloutPool,
    *,
    generations: int,
    population: int = 100,
    elite_fraction: float = 0.05,
    init_std: float = 1.0,
    extra_std: float = 0.2,
    episodes: int = 3,
    max_steps: int | None = None,
    deterministic: bool = False,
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
    """Trains the network of `pool.policy` in place by the cross-entropy method, which needs no gradients.

    After each generation, the network holds the mean of the best candidates, the elites. The search goes on from
    the network's weights, so a callback may set them.

    Args:
        pool: A pool whose policy is any head.
        generations: How many generations to run.
        population: Candidates per generation.
        elite_fraction: The share of the candidates that count as elites.
        init_std: The spread of the first generation around the network's weights.
        extra_std: Noise on top of the elites' spread, as a share of `init_std`. It fades over the generations.
        episodes: Episodes per candidate. All candidates of a generation play the same ones.
        max_steps: Cuts each episode off after this many steps.
        deterministic: Score candidates by their likeliest actions, without sampling.
        seed: Seeds the learner's own random draws. By default it follows from `pool.seed` and the starting weights.
        max_seconds: Stop after the first generation that ends past this time.
        callback: Called with the history after each generation. It may return True to stop the run.
        progress: Whether to draw the learning curve while training.
        resume: The history or the checkpoint folder of an earlier run, to go on with under the present settings.
            `generations` then counts from the start of that run.
        checkpoint: A folder in which the run saves itself, about every minute and when it ends. It belongs to one
            experiment. The same call goes on from there, also in a new kernel, and a changed one is refused.
        eval_every: Play deterministic episodes after every so many generations, for the column `eval_return` and for
            `history.best`.
        eval_episodes: How many episodes each of those evaluations plays.
        eval_env: The env to evaluate on, in any form that a pool takes. By default it is the pool's envs as they were
            when the run began.
        tensorboard: A folder in which to log every column for TensorBoard.

    Returns:
        The `History`, with a row per generation.

    Raises:
        TypeError: The policy is not a head.
        ValueError: A setting is out of range.
        KeyboardInterrupt: The run was stopped. It has saved its checkpoint, and its history is `pool.partial`.

    Example:
        >>> with nbr.RolloutPool("CartPole-v1", nbr.Deterministic(nbr.NumpyMLP([4, 2], seed=0)), seed=0) as pool:
        ...     history = nbr.learn.cem(pool, generations=4, population=20, max_steps=200, progress=False)
        >>> bool(history[-1]["mean_return"] > history[0]["mean_return"])
        True
    """
    run = Run(
        "cem",
        pool,
        total=generations,
        unit="generations",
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
    run.check(population=population, elite_fraction=elite_fraction, init_std=init_std, extra_std=extra_std)
    run.check(episodes=episodes, max_steps=max_steps, deterministic=deterministic)
    # A callback may have frozen a layer since the run to go on from last set its search up.
    size = run.state.get("size", len(pool.policy.get_flat()))
    mean = np.zeros(size)
    std = np.full(size, float(init_std))
    run.keep(mean=mean, std=std)

    with run:
        while run.going:
            weights = pool.policy.get_flat()
            if len(weights) != len(mean):  # A callback has frozen or unfrozen a layer.
                mean = np.zeros(len(weights))
                std = np.full(len(weights), std.mean())
                run.keep(mean=mean, std=std)
            run.state["size"] = len(mean)
            # The network's weights win, unless they are just the mean, rounded to the network's precision.
            mean[:] = np.where(weights == mean.astype(weights.dtype), mean, weights)

            candidates = mean + std * run.rng.standard_normal((population, len(mean)))
            candidates, penalties = constrain(pool, candidates, run.rng, max_steps=max_steps)
            returns = run.evaluate(candidates, episodes=episodes, max_steps=max_steps, deterministic=deterministic)
            best = np.argsort(penalties - returns, kind="stable")[: max(1, round(elite_fraction * population))]

            # A few elites understate the spread. Without extra noise, the search would freeze where it stands.
            noise = extra_std * init_std * (1 - run.done / generations)
            mean[:] = candidates[best].mean(0)
            std[:] = np.sqrt(candidates[best].var(0) + noise**2)

            allowed, _ = constrain(pool, [mean])
            pool.policy.set_flat(allowed[0])
            run.record(mean_return=returns.mean(), elite_return=returns[best].mean(), std=std.mean())
    return run.history
