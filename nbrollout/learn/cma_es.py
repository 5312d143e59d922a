"""CMA-ES, in the notebook: an evolution strategy that learns the shape of its own search, by the `cma` package."""

import functools
import operator
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import nbrollout as nbr
from nbrollout.learn import History, Run

# The attributes of a `cma` strategy that make up its search distribution, which a resumed run must get back.
_SEARCH = ("mean", "sigma", "pc", "pc2", "adapt_sigma.ps", "countiter", "countevals")
_FULL_COVARIANCE = ("sm.C", "sm.B", "sm.D", "sm.count_tell", "sm.last_update")
_DIAGONAL_COVARIANCE = ("sigma_vec.scaling", "sigma_vec.is_identity")


def cma_es(
    pool: nbr.RolloutPool,
    *,
    generations: int,
    population: int = 100,
    elite_fraction: float = 0.05,
    init_std: float = 0.5,
    diagonal: bool | None = None,
    episodes: int = 3,
    max_steps: int | None = None,
    deterministic: bool = False,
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
    """Trains the network of `pool.policy` in place by CMA-ES, which needs no gradients.

    After each generation, the network holds the mean of the search distribution.

    Args:
        pool: A pool whose policy is any head.
        generations: How many generations to run.
        population: Candidates per generation.
        elite_fraction: The share of the candidates that the next mean is made from, at most half.
        init_std: The spread of the first generation around the network's weights.
        diagonal: Learn a variance per weight, and not a full covariance matrix. By default, above 300 weights.
        episodes: Episodes per candidate. All candidates of a generation play the same ones.
        max_steps: Cuts each episode off after this many steps.
        deterministic: Score candidates by their likeliest actions, without sampling.
        seed: Seeds the learner's own random draws. By default it follows from `pool.seed` and the starting weights.
        max_seconds: Stop after the first generation that ends past this time.
        callback: Called with the history after each generation. It may return True to stop the run.
        progress: Whether to draw the learning curve while training.
        resume: The history of an earlier run to go on with. `generations` then counts from the start of that run.
        checkpoint: A folder in which the run saves itself, about every minute and when it ends. The same call goes on
            from there, also in a new kernel.
        eval_every: Play deterministic episodes after every so many generations, for the column `eval_return` and for
            `history.best`.
        eval_episodes: How many episodes each of those evaluations plays.
        tensorboard: A folder in which to log every column for TensorBoard.

    Returns:
        The `History`, with a row per generation. It is returned after an interrupt too.

    Raises:
        ImportError: The `cma` package is missing. It comes with `pip install "nbrollout[learn]"`.
        TypeError: The policy is not a head.
        ValueError: A setting is out of range, or a full covariance matrix would cover over 10,000 weights.

    Example:
        >>> with nbr.RolloutPool("CartPole-v1", nbr.Deterministic(nbr.NumpyMLP([4, 2], seed=0)), seed=0) as pool:
        ...     history = nbr.learn.cma_es(pool, generations=4, population=20, max_steps=200, progress=False)
        >>> bool(history[-1]["mean_return"] > history[0]["mean_return"])
        True
    """
    run = Run(
        "cma_es",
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
        tensorboard=tensorboard,
    )
    run.check(population=population, elite_fraction=elite_fraction, init_std=init_std)
    try:
        with warnings.catch_warnings(action="ignore"):  # It misses matplotlib, which isn't needed here.
            import cma
    except ImportError:
        raise ImportError('cma_es needs the cma package: pip install "nbrollout[learn]"') from None

    mean = pool.policy.get_flat()
    diagonal = len(mean) > 300 if diagonal is None else bool(diagonal)
    if not diagonal and len(mean) > 10_000:
        raise ValueError(f"A full covariance is limited to 10,000 weights, not {len(mean):,}. Pass diagonal=True.")
    elites = max(1, min(round(elite_fraction * population), population // 2))
    options = {
        "popsize": population,
        "CMA_mu": elites,
        "CMA_diagonal": diagonal,
        # These three keep it off NumPy's global generator.
        "randn": lambda *shape: run.rng.standard_normal(shape),
        "seed": np.nan,
        "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA,
        "CMA_mirrors": 0,
        "verbose": -10,  # No printing, and no files.
    }
    strategy = cma.CMAEvolutionStrategy(mean, init_std, options)

    if run.state.setdefault("diagonal", diagonal) != diagonal:
        raise ValueError(f"The run to go on with has diagonal={not diagonal}. Pass the same.")
    search = _SEARCH + (_DIAGONAL_COVARIANCE if diagonal else _FULL_COVARIANCE)
    if "mean" in run.state:  # A strategy finishes setting itself up in its first generation, so it gets a mock one.
        strategy.tell(strategy.ask(), list(range(population)))
    for name in run.state.keys() & search:
        *path, attribute = name.split(".")
        setattr(functools.reduce(getattr, path, strategy), attribute, run.state[name])

    with run:
        while run.going:
            candidates = strategy.ask()
            returns = run.evaluate(candidates, episodes=episodes, max_steps=max_steps, deterministic=deterministic)
            strategy.tell(candidates, (-returns).tolist())

            pool.policy.set_flat(strategy.mean)
            run.state |= {name: operator.attrgetter(name)(strategy) for name in search}
            run.record(
                mean_return=returns.mean(), elite_return=np.sort(returns)[-elites:].mean(), std=strategy.stds.mean()
            )
    return run.history
