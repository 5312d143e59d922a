"""The cross-entropy method: draw weights from a Gaussian, and fit the Gaussian to the best of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

import nbrollout as nbr
from nbrollout.learn import History, Run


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
) -> History:
    """Trains the network of `pool.policy` in place, with any head. After each generation it holds the elites' mean.

    Args:
        init_std: the spread of the first generation around the network's weights.
        extra_std: noise on top of the elites' spread, as a share of `init_std`. It fades over the generations.
        episodes, max_steps, deterministic: how each candidate is scored, as in `pool.evaluate`.
        callback: gets the history after each generation, and may return True to stop.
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
    )
    run.check(population=population, elite_fraction=elite_fraction, init_std=init_std, extra_std=extra_std)
    mean = pool.policy.get_flat()
    std = np.full(len(mean), float(init_std))

    with run:
        while run.going:
            candidates = mean + std * run.rng.standard_normal((population, len(mean)))
            returns = run.evaluate(candidates, episodes=episodes, max_steps=max_steps, deterministic=deterministic)
            best = np.argsort(-returns, kind="stable")[: max(1, round(elite_fraction * population))]

            # A few elites understate the spread. Without extra noise, the search would freeze where it stands.
            noise = extra_std * init_std * (1 - run.done / generations)
            mean, std = candidates[best].mean(0), np.sqrt(candidates[best].var(0) + noise**2)

            pool.policy.set_flat(mean)
            run.record(mean_return=returns.mean(), elite_return=returns[best].mean(), std=std.mean())
    return run.history
