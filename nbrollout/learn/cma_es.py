"""CMA-ES: an evolution strategy that learns the shape of its own search, by the `cma` package."""

import functools
import operator
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import nbrollout as nbr
from nbrollout.learn import History, Run, constrain

# The attributes of a `cma` strategy that make up its search distribution, which a resumed run must get back. `cma`
# doesn't document them. If a release lacks one, a resumed search starts again from its mean and its mean spread.
_SEARCH = ("mean", "sigma", "pc", "pc2", "adapt_sigma.ps", "countiter", "countevals")
_FULL_COVARIANCE = ("sm.C", "sm.B", "sm.D", "sm.count_tell", "sm.last_update")
_DIAGONAL_COVARIANCE = ("sigma_vec.scaling", "sigma_vec.is_identity")
_MAX_CONDITION = 1e12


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
    resume: History | str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    eval_env: Any = None,
    tensorboard: str | os.PathLike[str] | None = None,
) -> History:
    """Trains the network of `pool.policy` in place by CMA-ES, which needs no gradients.

    After each generation, the network holds the mean of the search distribution. The search goes on from the network's
    weights, so a callback may set them.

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
        ImportError: The `cma` package is missing. In the clone, run `pip install ".[learn]"`.
        TypeError: The policy is not a head.
        ValueError: A setting is out of range, or a full covariance matrix would cover over 10,000 weights.
        KeyboardInterrupt: The run was stopped. It has saved its checkpoint, and its history is `pool.partial`.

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
        eval_env=eval_env,
        tensorboard=tensorboard,
    )
    run.check(population=population, elite_fraction=elite_fraction, init_std=init_std, diagonal=diagonal)
    run.check(episodes=episodes, max_steps=max_steps, deterministic=deterministic)
    warnings.filterwarnings("ignore", "Could not import matplotlib", module="cma")  # Nothing here plots.
    try:
        import cma
    except ImportError as error:
        raise ImportError('cma_es needs cma. In your clone of nbrollout, run: pip install ".[learn]"') from error

    elites = max(1, min(round(elite_fraction * population), population // 2))

    def start(mean: np.ndarray, std: float, is_diagonal: bool) -> Any:
        if not is_diagonal and len(mean) > 10_000:
            raise ValueError(f"A full covariance is limited to 10,000 weights, not {len(mean):,}. Pass diagonal=True.")
        options = {
            "popsize": population,
            "CMA_mu": elites,
            "CMA_diagonal": is_diagonal,
            # These three keep it off NumPy's global generator.
            "randn": lambda *shape: run.rng.standard_normal(shape),
            "seed": np.nan,
            "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA,
            "CMA_mirrors": 0,
            # It would change coordinates once the covariance is very narrow, and its mean would no longer be weights.
            "conditioncov_alleviate": False,
            "verbose": -10,  # No printing, and no files.
        }
        return cma.CMAEvolutionStrategy(mean, std, options)

    def wants_diagonal(mean: np.ndarray) -> bool:
        return len(mean) > 300 if diagonal is None else bool(diagonal)

    mean = run.state.get("mean", pool.policy.get_flat())
    is_diagonal = wants_diagonal(mean)
    if diagonal is None:
        is_diagonal = run.state.get("diagonal", is_diagonal)
    elif run.state.get("diagonal", is_diagonal) != is_diagonal:
        raise ValueError(f"The run to go on with has diagonal={not is_diagonal}. Pass the same.")
    strategy = start(mean, init_std, is_diagonal)
    if "mean" in run.state:  # A strategy finishes setting itself up in its first generation, so it gets a mock one.
        strategy.tell(strategy.ask(), list(range(population)))
        names = _read_search(strategy, is_diagonal).keys()
        if names and names <= run.state.keys():
            for name in names:
                *path, attribute = name.split(".")
                setattr(functools.reduce(getattr, path, strategy), attribute, run.state[name])
        else:
            strategy = start(mean, run.history[-1]["std"], is_diagonal)

    with run:
        while run.going:
            weights = pool.policy.get_flat()
            if len(weights) != len(strategy.mean):  # A callback has frozen or unfrozen a layer.
                is_diagonal = wants_diagonal(weights)
                strategy = start(weights, strategy.stds.mean(), is_diagonal)
            # The network's weights win, unless they are just the mean, rounded to the network's precision.
            strategy.mean = np.where(weights == strategy.mean.astype(weights.dtype), strategy.mean, weights)
            # On a plateau, the covariance narrows until rounding makes a variance negative.
            if not is_diagonal and hasattr(strategy, "sm"):
                strategy.sm.condition_limit = _MAX_CONDITION

            drawn = strategy.ask()
            candidates, penalties = constrain(pool, drawn, run.rng, max_steps=max_steps)
            returns = run.evaluate(candidates, episodes=episodes, max_steps=max_steps, deterministic=deterministic)
            strategy.tell(drawn, (penalties - returns).tolist())
            best = np.argsort(penalties - returns, kind="stable")[:elites]

            allowed, _ = constrain(pool, [strategy.mean])
            pool.policy.set_flat(allowed[0])
            run.state |= _read_search(strategy, is_diagonal)
            run.state["mean"] = strategy.mean
            run.state["diagonal"] = is_diagonal
            run.record(mean_return=returns.mean(), elite_return=returns[best].mean(), std=strategy.stds.mean())
    return run.history


def _read_search(strategy: Any, is_diagonal: bool) -> dict[str, Any]:
    """The search distribution by attribute, or nothing if this release of `cma` keeps it in another way."""
    names = _SEARCH + (_DIAGONAL_COVARIANCE if is_diagonal else _FULL_COVARIANCE)
    try:
        return {name: operator.attrgetter(name)(strategy) for name in names}
    except AttributeError:
        return {}
