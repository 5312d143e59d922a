"""A self-check for each exercise. It returns if the answer is right, and raises `Wrong` with a hint if not."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from labkit import solutions
from labkit.comparing import Wrong, call, compare, described, numbers, shown

Answer = Callable[..., Any]
CHECKS: dict[str, Callable[[Answer], None]] = {}


def _checks(check: Callable[[Answer], None]) -> Callable[[Answer], None]:
    CHECKS[check.__name__.removeprefix("_")] = check
    return check


@_checks
def _sample_population(answer: Answer) -> None:
    mean, std, size = np.array([10.0, -20.0, 0.0]), np.array([0.25, 2.0, 4.0]), 4000
    drawn, again, other = (numbers(call(answer, mean, std, size, np.random.default_rng(seed))) for seed in (0, 0, 1))
    if drawn.shape != (size, 3):
        raise Wrong(f"For {size} candidates of 3 weights, the shape is {drawn.shape}. Give a row to each candidate.")
    if not np.array_equal(drawn, again):
        raise Wrong("The same rng gave two different populations. Draw from rng, not from np.random.")
    if np.array_equal(drawn, other) and np.ptp(drawn, 0).any():
        raise Wrong("Another rng gave the same population, so every generation would too. Draw from the rng given.")
    if not np.ptp(drawn, axis=0).any():
        raise Wrong("All the candidates are the same. Draw new noise for each row.")
    if not np.allclose(drawn.mean(0), mean, atol=0.15 * drawn.std(0)):
        raise Wrong("The candidates aren't centred on mean. Add Gaussian noise to it, which is as often negative.")
    if np.allclose(drawn.std(0), std**2, rtol=0.1) or np.allclose(drawn.std(0), np.sqrt(std), rtol=0.1):
        raise Wrong("std is a standard deviation, not a variance. Multiply the noise by it as it is.")
    if not np.allclose(drawn.std(0), std, rtol=0.1):
        raise Wrong(f"The spread is {shown(drawn.std(0))}, not {shown(std)}. Scale standard normal noise by std.")
    if np.abs(np.corrcoef(drawn.T) - np.eye(3)).max() > 0.2:
        raise Wrong("The weights of a candidate move together. Draw new noise for each weight.")


@_checks
def _refit(answer: Answer) -> None:
    candidates = np.array([[1.0, 10.0], [2.0, 30.0], [4.0, 20.0], [8.0, 70.0], [16.0, 50.0]])
    returns = np.array([-9.0, -1.0, -7.0, -2.0, -4.0])
    for count in (3, 2):
        result = call(answer, candidates, returns, count)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise Wrong("Return two arrays: mean, std.")
        order, case = np.argsort(-returns), described(candidates=candidates, returns=returns, count=count)
        elites = candidates[order[:count]]
        axis = "That averages over the weights. Average over the elites, with axis=0, to keep a figure per weight."
        mistakes = {
            "Those are the worst candidates. argsort puts the lowest return first.": candidates[order[-count:]].mean(0),
            "That is the mean of all the candidates. Keep only the best `count`.": candidates.mean(0),
            "That is the single best candidate. Average the best `count`.": elites[0],
            axis: elites.mean(1) if np.ndim(result[0]) else elites.mean(),
        }
        compare(result[0], elites.mean(0), mistakes, case, "The mean")
        mistakes = {
            "That is the variance. Return the standard deviation.": elites.var(0),
            "That is the spread of all the candidates, so the search would never narrow.": candidates.std(0),
            axis: elites.std(1) if np.ndim(result[1]) else elites.std(),
        }
        is_unbiased = np.shape(result[1]) == (2,) and np.allclose(numbers(result[1]), elites.std(0, ddof=1))
        compare(result[1], elites.std(0, ddof=int(is_unbiased)), mistakes, case, "The std")


@_checks
def _standard_error(answer: Answer) -> None:
    for returns in (np.array([-80.0, -95.0, -70.0, -140.0, -88.0]), np.array([1.0, 2.0, 6.0])):
        spread, n = returns.std(ddof=1), len(returns)
        mistakes = {
            "That is the spread of one episode. A mean of n is √n times steadier.": spread,
            "That is the spread of one episode. A mean of n is √n times steadier than that.": returns.std(),
            "Divide by the square root of n, not by n.": spread / n,
            "Nearly. np.std divides by n; pass ddof=1 to divide by n − 1.": returns.std() / np.sqrt(n),
            "That is the variance of the mean. Take its square root.": spread**2 / n,
        }
        compare(call(answer, returns), solutions.standard_error(returns), mistakes, described(returns=returns))


@_checks
def _rewards_to_go(answer: Answer) -> None:
    for rewards, gamma in ((np.array([1.0, 0.0, 2.0, 4.0]), 0.5), (np.array([3.0, -1.0, 1.0]), 0.9)):
        right, powers = solutions.rewards_to_go(rewards, gamma), gamma ** np.arange(len(rewards))
        mistakes = {
            "The numbers are right, but in reverse order.": right[::-1],
            "gamma isn't used. Each step further off counts gamma times less.": solutions.rewards_to_go(rewards, 1),
            "That sums the past. An action answers for what comes after it, so start from the end.": (
                solutions.rewards_to_go(rewards[::-1], gamma)[::-1]
            ),
            "That discounts from the episode's start. Discount from step t: its own reward counts in full.": (
                right * powers
            ),
            "Step t's own reward is missing or discounted. It counts in full.": right - rewards,
            "Step t's own reward is discounted too. It counts in full.": gamma * right,
            "That is the return of the whole episode. Give one for each step.": right[0],
        }
        compare(call(answer, rewards, gamma), right, mistakes, described(rewards=rewards, gamma=gamma))


# Env 0 terminates at step 1. Env 1 is truncated at step 1, and has both flags at step 2.
_TERMINATED = np.array([[0, 0], [1, 0], [0, 1], [0, 0]], bool)
_TRUNCATED = np.array([[0, 0], [0, 1], [0, 1], [0, 0]], bool)
_NEVER = np.zeros((4, 2), bool)
_FLAGS = described(terminated=_TERMINATED.astype(int), truncated=_TRUNCATED.astype(int))


@_checks
def _td_errors(answer: Answer) -> None:
    rewards, values = np.array([[1.0, 0], [2, 1], [0, 3], [1, 1]]), np.array([[4.0, 2], [6, 4], [1, 7], [2, 3]])
    next_values = np.array([[6.0, 4], [8, 10], [2, 12], [4, 6]])

    def stopping_at(stops: np.ndarray, gamma: float) -> np.ndarray:
        return solutions.td_errors(rewards, values, next_values, stops, _NEVER, gamma)

    for gamma in (0.5, 0.9):
        right = stopping_at(_TERMINATED, gamma)
        mistakes = {
            "A truncated step lost its future. The clock ran out, but the next state still has its value.": (
                stopping_at(_TERMINATED | _TRUNCATED, gamma)
            ),
            "A terminated step still counts next_values. After termination there is nothing more to earn.": (
                stopping_at(_NEVER, gamma)
            ),
            "The flags are swapped: it is terminated that has no future.": stopping_at(_TRUNCATED, gamma),
            "A step with both flags has terminated, whatever the clock says.": (
                stopping_at(_TERMINATED & ~_TRUNCATED, gamma)
            ),
            "The mask is inside out: keep next_values where terminated is False.": stopping_at(~_TERMINATED, gamma),
            "next_values isn't discounted. Multiply it by gamma.": stopping_at(_TERMINATED, 1),
            "That is the target. The error is the target minus values.": right + values,
            "The sign is reversed: a step that went better than expected has a positive error.": -right,
        }
        case = f"{described(rewards=rewards, values=values, next_values=next_values, gamma=gamma)}, {_FLAGS}"
        compare(call(answer, rewards, values, next_values, _TERMINATED, _TRUNCATED, gamma), right, mistakes, case)


@_checks
def _advantages_from(answer: Answer) -> None:
    errors, ended = np.array([[1.0, 2], [-2, 1], [4, -3], [8, 5]]), _TERMINATED | _TRUNCATED

    def cut_at(cuts: np.ndarray, decay: float) -> np.ndarray:
        return solutions.advantages_from(errors, cuts, _NEVER, decay, 1)

    for gamma, lam in ((0.5, 0.8), (0.9, 0.25)):
        right, decay = cut_at(ended, gamma * lam), gamma * lam
        mistakes = {
            "The sum runs on past a truncated step, into the next episode. Cut it at either flag.": (
                cut_at(_TERMINATED, decay)
            ),
            "The sum runs on past a terminated step. Cut it at either flag.": cut_at(_TRUNCATED, decay),
            "The sum never stops at an episode's end. Cut it at either flag.": cut_at(_NEVER, decay),
            "The cut is one step early. The flags of row t say whether row t + 1 is another episode.": (
                cut_at(np.roll(ended, -1, axis=0), decay)
            ),
            "lam isn't used. Each step further off counts gamma * lam times less.": cut_at(ended, gamma),
            "gamma isn't used. Each step further off counts gamma * lam times less.": cut_at(ended, lam),
            "The numbers are right, but in reverse order.": right[::-1],
        }
        case = f"{described(errors=errors, gamma=gamma, lam=lam)}, {_FLAGS}"
        compare(call(answer, errors, _TERMINATED, _TRUNCATED, gamma, lam), right, mistakes, case)


@_checks
def _clipped_objective(answer: Answer) -> None:
    import tensorflow as tf

    ratio, advantages = np.float32([0.5, 1.0, 1.5, 0.5, 1.05, 1.5]), np.float32([2, 2, 2, -1, -1, -1])
    tensors = tf.constant(ratio), tf.constant(advantages)
    for clip in (0.2, 0.1):
        plain, clipped = ratio * advantages, np.clip(ratio, 1 - clip, 1 + clip) * advantages
        right = np.minimum(plain, clipped)
        mistakes = {
            "Nothing is clipped, so nothing stops the policy from running away.": plain,
            "That clips in both directions, so a step the wrong way is never undone. Take the minimum.": clipped,
            "Take the minimum of the two, not the maximum: the objective is pessimistic.": np.maximum(plain, clipped),
            "Multiply by the advantage before the minimum: a negative one turns the order round.": (
                np.minimum(ratio, np.clip(ratio, 1 - clip, 1 + clip)) * advantages
            ),
            "Clip the ratio around 1, between 1 − clip and 1 + clip.": (
                np.minimum(plain, np.clip(ratio, -clip, clip) * advantages)
            ),
            "That is the loss. Return the objective, without the minus sign.": -right,
            "Return one value for each transition. The training step takes the mean.": right.mean(),
        }
        with tf.GradientTape() as tape:
            tape.watch(tensors[0])
            result = call(answer, *tensors, clip)
        compare(result, right, mistakes, described(ratio=ratio.astype(float), advantages=advantages, clip=clip))
        if not tf.is_tensor(result) or tape.gradient(result, tensors[0]) is None:
            raise Wrong("The numbers are right, but no gradient gets through NumPy. Use TensorFlow's functions.")


class _StagedPool:
    """Keeps its own time: 3 s to warm up, and 10 ms for a step of all its envs."""

    num_envs = 4

    def __init__(self) -> None:
        self.now, self.calls = 100.0, 0

    def collect(self, steps: int) -> Any:
        self.now += 3.0 * (not self.calls) + steps / 100
        self.calls += 1
        return SimpleNamespace(steps=steps, num_envs=self.num_envs, rewards=np.zeros((steps, self.num_envs)))


@_checks
def _throughput(answer: Answer) -> None:
    pool, readings = _StagedPool(), []

    def clock() -> float:
        readings.append(pool.now)
        return pool.now

    result = call(answer, pool, 50, clock)
    if len(readings) < 2:
        raise Wrong("Read the time with clock(), before and after. This check brings a clock of its own.")
    seconds = pool.now - 100.0
    warm_up = "The first call is in your timing, and it pays for set-up. Collect once before you start the clock."
    if readings[0] == 100.0 and not np.allclose(numbers(result), 400):
        raise Wrong(warm_up)
    mistakes = {
        "collect(steps) takes that many steps in every env. Multiply by pool.num_envs.": 100,
        "That is seconds per step. Turn it over.": 1 / 400,
        "That is the time taken. Divide the number of steps by it.": 0.5,
    }
    compare(result, 400, mistakes, f"4 envs, 0.5 s for collect(50), and {seconds:g} s in all")


@_checks
def _speedup(answer: Answer) -> None:
    for share, workers in ((0.8, 4), (0.3, 10), (1.0, 3)):
        right = solutions.speedup(share, workers)
        mistakes = {
            "That is the new time. The speed-up is the old time, 1, divided by it.": 1 / right,
            "share is the part that the workers divide. The rest stays.": solutions.speedup(1 - share, workers),
            "The learner's part, 1 − share, takes as long as before. Add it to the new time.": workers / share,
            "Add up times, not speeds: work out the new time first.": 1 - share + share * workers,
        }
        compare(call(answer, share, workers), right, mistakes, described(share=share, workers=workers))


@_checks
def _leak_per_step(answer: Answer) -> None:
    steps = np.arange(1.0, 13) * 500
    warm_up = np.minimum(steps, 2000) * 10_000
    for leak in (300.0, 0.0):
        memory = 30e6 + warm_up + leak * steps
        whole = "Warm-up is counted as a leak. Use only the later half of the readings."
        mistakes = {
            whole: np.polyfit(steps, memory, 1)[0],
            f"{whole} The first is taken too early.": (memory[-1] - memory[0]) / (steps[-1] - steps[0]),
            "That is bytes per reading. Divide by the steps between readings.": leak * 500,
            "That divides all the memory by all the steps. A leak is the growth: a slope.": memory[-1] / steps[-1],
            "That is steps per byte. Fit memory against steps.": 1 / (leak or np.inf),
        }
        # A fitted slope of zero is only nearly so.
        result = numbers(call(answer, steps, memory))
        result = np.where(abs(result) < 1e-4, 0.0, result)
        compare(result, leak, mistakes, f"a worker that warms up for 2,000 steps and leaks {leak:g} bytes a step")
