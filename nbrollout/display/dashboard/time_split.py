"""Splits the time of a pool's calls, and the time between them, into the shares that the dashboard shows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbrollout.core.status import StatusReport


class TimeSplit(NamedTuple):
    """The seconds of an average worker. Together they are all the time that is accounted for."""

    env: float = 0.0
    policy: float = 0.0
    transfer: float = 0.0
    kernel: float = 0.0
    """The pool's own work inside a call, such as reading the policy and joining a batch."""
    slower_workers: float = 0.0
    other: float = 0.0
    """The rest of a call, which no clock covers: messages on their way, and a worker's bookkeeping."""
    between_calls: float = 0.0


def split_time(report: StatusReport) -> TimeSplit:
    timing = report.timing
    work = timing.counted(report.workers)
    if report.unit == "steps" and not any(each.steps for each in work):
        return TimeSplit()
    _, env, policy, transfer = np.mean(work, axis=0).tolist()
    if not timing.call_seconds:
        # An executor's workers take tasks at their own pace, and no call waits for all of them.
        waiting = sum(worker.time_spent.waiting for worker in report.workers) / len(work)
        return TimeSplit(env, policy, transfer, between_calls=waiting)
    busiest = max(each.seconds for each in work)
    beyond_workers = max(0.0, timing.call_seconds - busiest)
    kernel = min(beyond_workers, max(0.0, timing.call_seconds - timing.awaited_seconds))
    # The workers of a stream go on between calls, and that time is theirs.
    overlap = max(0.0, busiest - timing.call_seconds)
    return TimeSplit(
        env=env,
        policy=policy,
        transfer=transfer,
        kernel=kernel,
        slower_workers=max(0.0, busiest - env - policy - transfer),
        other=beyond_workers - kernel,
        between_calls=max(0.0, timing.between_seconds - overlap),
    )


def percentages(amounts: Sequence[float]) -> list[int]:
    """Returns whole percentages that add up to 100, by rounding up those with the largest remainders."""
    exact = 100 * np.array(amounts) / sum(amounts)
    whole = np.floor(exact).astype(int)
    whole[np.argsort(whole - exact, kind="stable")[: 100 - whole.sum()]] += 1
    return whole.tolist()
