"""The self-checks of lab 6."""

from typing import Any

import numpy as np

import nbrollout as nbr
from labkit import solutions
from labkit.comparing import Answer, Wrong, call, compare, described, is_same, numbers


class _TimedPool(nbr.RolloutPool):
    """A real pool with a clock of its own: 3 s for its first call, 0.1 s for each, and 10 ms for a step of all envs."""

    now, _set_up = 100.0, 3.0

    def collect(self, steps: int) -> nbr.Batch:
        self.now, self._set_up = self.now + self._set_up + 0.1 + steps / 100, 0.0
        return super().collect(steps)

    def reset(self, *args: Any, **kwargs: Any) -> None:
        self.now, self._set_up = self.now + self._set_up + 0.1, 0.0
        super().reset(*args, **kwargs)


def throughput(answer: Answer) -> None:
    for envs, steps in ((4, 50), (1, 7), (16, 1)):
        policy = nbr.Categorical(nbr.NumpyMLP([4, 2]))
        with _TimedPool("CartPole-v1", policy, num_envs=envs, backend="inline", progress=False) as pool:
            for _ in range(2):  # The lab measures each pool several times.
                _compare_throughput(answer, pool, steps)


def _compare_throughput(answer: Answer, pool: _TimedPool, steps: int) -> None:
    began, was_new, readings = pool.now, bool(pool._set_up), []

    def clock() -> float:
        readings.append(pool.now)
        return pool.now

    result, seconds = call(answer, pool, steps, clock), 0.1 + steps / 100
    right = steps * pool.num_envs / seconds
    if len(readings) < 2:
        raise Wrong("Read the time with clock(), before and after. This check brings a clock of its own.")
    if was_new and readings[0] == began and not is_same(numbers(result), right):
        raise Wrong(
            "The first call is in your timing, and it pays for set-up. Collect once before you start the clock."
        )
    mistakes = {
        "collect(steps) takes that many steps in every env. Multiply by pool.num_envs.": steps / seconds,
        "That is seconds per step. Turn it over.": 1 / right,
        "That is the time taken. Divide the number of steps by it.": seconds,
        "The time is negative. Take the earlier reading from the later one.": -right,
        "Something besides collect(steps) is in your timing. Do that before you start the clock.": (
            steps * pool.num_envs / (seconds + 0.1)
        ),
    }
    compare(result, right, mistakes, f"{pool.num_envs} envs, and {seconds:g} s for collect({steps})")


def speedup(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    drawn = zip(rng.random(20).round(2).tolist(), rng.integers(1, 33, 20).tolist())
    for share, workers in ((0.7, 6), (0.3, 10), (1.0, 3), (0.0, 5), (0.95, 1), *drawn):
        right = solutions.speedup(share, workers)
        mistakes = {
            "That is the new time. The speed-up is the old time, 1, divided by it.": 1 / right,
            "share is the part that the workers divide. The rest stays.": solutions.speedup(1 - share, workers),
            "The learner's part, 1 − share, takes as long as before. Add it to the new time.": (
                workers / (share or np.nan),
                workers,
            ),
            "Add up times, not speeds: work out the new time first.": (1 - share + share * workers, share * workers),
            "That is the limit for endless workers. Collecting still takes share / workers.": 1 / (1 - share or np.nan),
        }
        compare(call(answer, share, workers), right, mistakes, described(share=share, workers=workers))


def leak_per_step(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    for count, leak in ((12, 300), (12, 0), (8, 10_000), (21, 7), (40, -50), (13, 1000)):
        gaps = np.full(count, 800) if count == 12 else rng.integers(200, 2000, count)
        steps, half = gaps.cumsum(), count // 2
        memory = 30_000_000 + 10_000 * np.minimum(steps, steps[half - 1]) + leak * steps
        mistakes = {
            "Warm-up is counted as a leak. Use only the later half of the readings.": (
                np.polyfit(steps, memory, 1)[0],
                (memory[-1] - memory[0]) / (steps[-1] - steps[0]),
            ),
            "That is the earlier half, which is the warm-up. Use the later one.": leak + 10_000,
            "That is bytes per reading. Divide by the steps between readings.": (
                np.diff(memory[half:]).mean(),
                np.polyfit(np.arange(count - half), memory[half:], 1)[0],
            ),
            "That is the growth in all. Divide by the steps that it took.": memory[-1] - memory[half],
            "That divides all the memory by all the steps. A leak is the growth: a slope.": memory[-1] / steps[-1],
            "That is steps per byte. Fit memory against steps.": 1 / (leak or np.inf),
            "np.polyfit gives the slope and then the intercept. Return the slope alone.": (
                (line := np.polyfit(steps[half:], memory[half:], 1)),
                line[1],
            ),
        }
        result = numbers(call(answer, steps, memory))
        result = np.where(abs(result) < 1e-4, 0.0, result)  # A fitted slope of zero is only nearly so.
        compare(result, leak, mistakes, f"{count} readings of a worker that warms up, and leaks {leak:,} bytes a step")
    # Real memory grows in jumps. A line through the half, or through its ends, still finds the leak.
    steps = 800 * np.arange(1, 62)
    for phase in (0, 1, 2):
        if abs(numbers(call(answer, steps, 30_000_000 + 2_400_000 * ((steps // 800 + phase) // 3))) - 1000) > 100:
            raise Wrong("Memory grows in jumps, so a few readings mislead. Fit a line through all of the later half.")
