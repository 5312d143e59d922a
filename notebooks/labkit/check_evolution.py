"""The self-checks of lab 4."""

import itertools

import numpy as np

from labkit import solutions
from labkit.comparing import Answer, Wrong, call, compare, described, is_same, numbers, shown, varied


def sample_population(answer: Answer) -> None:
    def drawn(mean: np.ndarray, std: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        found = numbers(call(answer, mean, std, size, rng))
        if found.shape != (size, len(mean)):
            raise Wrong(
                f"For {size} candidates of {len(mean)} weights, the shape is {found.shape}. Give a row to each "
                "candidate, and a column to each entry of mean."
            )
        return found

    rng = np.random.default_rng(0)
    for weights in (3, 2, 21):
        mean, std = 4 * varied(rng, weights, 0), rng.permutation(np.geomspace(0.05, 4, weights))
        first, again, other = (drawn(mean, std, 6000, np.random.default_rng(seed)) for seed in (0, 0, 1))
        if not np.array_equal(first, again):
            raise Wrong("The same rng gave two different populations. Draw from rng, not from np.random.")
        if not np.ptp(first, axis=0).any():
            raise Wrong("All the candidates are the same. Draw new noise for each row.")
        if np.array_equal(first, other):
            raise Wrong("Another rng gave the same population, so every generation would too. Draw from the rng given.")
        _check_distribution(first, mean, std)
        for size in (1, weights, 40, 7):
            if np.abs(drawn(mean, std * 1e-4, size, rng) - mean).max() > 1e-3 * std.max():
                raise Wrong("With a tiny std, the candidates should be very near mean. Add nothing but the noise.")


def _check_distribution(drawn: np.ndarray, mean: np.ndarray, std: np.ndarray) -> None:
    spread = drawn.std(0)
    if not (np.abs(drawn.mean(0) - mean) <= 0.1 * spread).all():
        raise Wrong("The candidates aren't centred on mean. Add Gaussian noise to it, which is as often negative.")
    if np.allclose(spread, std**2, rtol=0.1) or np.allclose(spread, np.sqrt(std), rtol=0.1):
        raise Wrong("std is a standard deviation, not a variance. Multiply the noise by it as it is.")
    if not np.allclose(spread, std, rtol=0.06):
        raise Wrong(f"The spread is {shown(spread)}, not {shown(std)}. Scale standard normal noise by std.")
    if np.abs(np.corrcoef(drawn.T) - np.eye(len(mean))).max() > 0.1:
        raise Wrong("The weights of a candidate move together. Draw new noise for each weight.")
    if len(np.unique(drawn, axis=0)) < 0.99 * len(drawn) or abs(np.mean(((drawn - mean) / std) ** 4) - 3) > 0.4:
        raise Wrong("The noise has the right spread, but isn't Gaussian. Use rng.normal or rng.standard_normal.")


def refit(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    sizes = [(6, 3, 2), (5, 2, 3), (6, 1, 2), (7, 7, 4), (40, 21, 8), (40, 2, 2), (40, 21, 30)]
    for (size, weights, count), kind in itertools.product(sizes, range(3)):
        candidates, returns = varied(rng, (size, weights), 0), varied(rng, size, kind) + np.arange(size) / 1e4
        if (size, weights, kind) == (6, 3, 0):  # With these, each usual mistake picks other elites.
            returns = np.array([-9.0, 1, -4, 7, 3, -2])
        result = _mean_and_std(answer, candidates, returns, count)
        order, case = np.argsort(-returns), described(candidates=candidates, returns=returns, count=count)
        elites, by_size = candidates[order[:count]], candidates[np.argsort(abs(returns))]
        axis = "That averages over the weights. Average over the elites, with axis=0, to keep a figure per weight."
        mistakes = {
            "Those are the worst candidates. argsort puts the lowest return first.": candidates[order[-count:]].mean(0),
            "Rank by the returns as they are, not by their size: -9 is worse than 1, and 1 than 9.": (
                by_size[:count].mean(0),
                by_size[-count:].mean(0),
            ),
            "That is the mean of all the candidates. Keep only the best `count`.": candidates.mean(0),
            "That is the single best candidate. Average the best `count`.": elites[0],
            axis: (elites.mean(1), elites.mean()),
        }
        compare(result[0], elites.mean(0), mistakes, case, "The mean")
        mistakes = {
            "That is the variance. Return the standard deviation.": elites.var(0),
            "That is the spread of all the candidates, so the search would never narrow.": candidates.std(0),
            axis: (elites.std(1), elites.std()),
        }
        is_unbiased = is_same(result[1], elites.std(0, ddof=1))
        compare(result[1], elites.std(0, ddof=int(is_unbiased)), mistakes, case, "The std")
    # Many of the Acrobot's candidates get the same return. Any of them may be picked, but no more than `count`.
    for returns in (np.array([-5.0, -2, -5, -9, -5, -5]), np.full(6, -200.0), np.array([0.0, 3, 3, 0, -1, 0])):
        candidates = varied(rng, (6, 2), 0)
        mean, _ = _mean_and_std(answer, candidates, returns, 3)
        choices = [list(each) for each in itertools.combinations(range(6), 3)]
        best = [each for each in choices if returns[each].sum() == np.sort(returns)[3:].sum()]
        if not any(is_same(mean, candidates[each].mean(0)) for each in best):
            raise Wrong(f"With the tied returns {shown(returns)} and count=3, keep exactly 3 different candidates.")


def _mean_and_std(answer: Answer, candidates: np.ndarray, returns: np.ndarray, count: int) -> list[np.ndarray]:
    result = call(answer, candidates, returns, count)
    is_stacked = isinstance(result, np.ndarray) and result.ndim == 2
    if not ((isinstance(result, tuple | list) or is_stacked) and len(result) == 2):
        raise Wrong("Return two arrays: mean, std.")
    return [numbers(result[0], "The mean"), numbers(result[1], "The std")]


def standard_error(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    for n, kind in itertools.product((7, 3, 2, 50, 9), range(4)):
        returns = 20 * varied(rng, n, kind)
        spread = returns.std(ddof=1)
        mistakes = {
            "That is the spread of one episode. A mean of n is √n times steadier.": (spread, returns.std()),
            "Divide by the square root of n, not by n.": (spread / n, returns.std() / n),
            "Nearly. np.std divides by n; pass ddof=1 to divide by n − 1.": returns.std() / np.sqrt(n),
            "The n − 1 belongs inside s only. Divide s by √n.": spread / np.sqrt(n - 1),
            "That is the variance of the mean. Take its square root.": spread**2 / n,
            "That is the width of an error bar. Return one standard error.": (
                2 * spread / np.sqrt(n),
                1.96 * spread / np.sqrt(n),
            ),
        }
        compare(call(answer, returns), solutions.standard_error(returns), mistakes, described(returns=returns))
    compare(call(answer, np.full(4, -500.0)), 0, {}, "four returns of -500")
