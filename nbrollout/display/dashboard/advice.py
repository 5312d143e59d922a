"""Chooses the one sentence of advice that the dashboard shows in the notebook when something stands out."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from nbrollout.display.dashboard.series import SampleSeries, is_remote, local_bytes, parts, time_spent
from nbrollout.display.text import counted, limit_name, memory
from nbrollout.status import State, StatusReport

_MIN_SECONDS_MEASURED = 3.0
"""Timings are too noisy to judge until each worker has worked this long."""
_LEAST_GROWTH = 48 * 2**20


@dataclass(frozen=True)
class Advice:
    """A sentence for the user. An urgent one is about a fault or about memory, and the others are about speed."""

    sentence: str
    urgent: bool = False


def advise(report: StatusReport, series: SampleSeries) -> Advice | None:
    """Returns the most pressing advice, or None if nothing stands out."""
    if sentence := _failed_or_stalled(report) or _nearly_full(report) or _growing(report, series):
        return Advice(sentence, urgent=True)
    if sentence := _too_many_workers(report) or _straggler(report) or _bottleneck(report):
        return Advice(sentence)
    return None


def _failed_or_stalled(report: StatusReport) -> str | None:
    for worker in report.workers:
        if worker.state == State.FAILED:
            return f"Worker {worker.index} has died; a new one will take its place when there is work for it."
    for worker in report.workers:
        if worker.state == State.STALLED:
            return f"Worker {worker.index} has stopped making progress; if it is stuck, interrupt the kernel."
    return None


def _nearly_full(report: StatusReport) -> str | None:
    share = local_bytes(report) / max(report.memory_limit, 1)
    if report.closed or share < 0.85:
        return None
    return (
        f"Memory is at {share:.0%} of {limit_name(report)}: "
        "use fewer workers, or keep less data in the notebook, before something is killed."
    )


def _growing(report: StatusReport, series: SampleSeries) -> str | None:
    if len(series) < 20 or series.seconds[-1] < 15:
        return None
    # The run is cut into fifths, and the first is ignored as warm-up. A leak raises the minimum of every later fifth,
    # which a single large allocation doesn't.
    fifths = np.arange(1, 5) * len(series) // 5
    floors = np.minimum.reduceat(np.column_stack([series.memory, series.kernel]), fifths)
    growth = floors[-1] - floors[0]
    steady = (np.diff(floors, axis=0) > growth / 8).all(axis=0) & (growth > np.maximum(_LEAST_GROWTH, floors[0] / 10))
    if not steady.any():
        return None
    worst = int((growth * steady).argmax())
    minutes = (series.seconds[fifths[-1]] - series.seconds[fifths[0]]) / 60
    pace = f"keeps growing, by {memory(growth[worst] / max(minutes, 1e-3))} a minute"
    if worst == len(report.workers):
        return f"The kernel's memory {pace}: unless a buffer is still filling, look for results that pile up in a list."
    return f"Worker {report.workers[worst].index}'s memory {pace}: look for a list or a cache that is never emptied."


def _too_many_workers(report: StatusReport) -> str | None:
    if is_remote(report) or report.backend == "inline" or len(report.workers) <= report.cpus:
        return None
    return (
        f"{len(report.workers)} workers share {counted(report.cpus, 'CPU')}: "
        f"unless they mostly sleep or wait, {report.cpus} would be as fast and use less memory."
    )


def _straggler(report: StatusReport) -> str | None:
    if report.unit != "steps" or len(report.workers) < 2 or not all(worker.steps for worker in report.workers):
        return None
    *others, slowest = sorted(report.workers, key=lambda worker: worker.time_spent.env)
    spent = slowest.time_spent.env
    pace = median(worker.time_spent.env / worker.steps for worker in others)
    # A straggler takes longer in total, so it holds the others up, and also longer per step, so the cause isn't just
    # that it was given more to do.
    if spent < max(_MIN_SECONDS_MEASURED, 1.5 * median(worker.time_spent.env for worker in others)) or not pace:
        return None
    if (ratio := spent / slowest.steps / pace) < 1.5:
        return None
    return (
        f"Worker {slowest.index} takes {ratio:.1f} times as long over a step as the others, which wait for it: "
        "check its envs, or what else uses its CPU."
    )


def _bottleneck(report: StatusReport) -> str | None:
    spent = time_spent(report)
    total = sum(parts(spent))
    working = total - spent.waiting
    if report.unit != "steps" or not working or total < _MIN_SECONDS_MEASURED * len(report.workers):
        return None
    if report.engine == "tensorflow" and spent.policy > max(working / 2, total / 4):
        return (
            f"The policy takes {spent.policy / total:.0%} of the time in TensorFlow: "
            'a network under a head, with engine="auto", runs in LiteRT, which is much faster for small networks.'
        )
    if spent.transfer > total / 3:
        return (
            f"Moving data takes {spent.transfer / total:.0%} of the time: "
            "ask for more steps in each call, or make the observations smaller."
        )
    # Workers also wait between cells that are run by hand, so this needs several seconds of real work.
    if report.engine and spent.waiting > 2 * total / 3 and working > _MIN_SECONDS_MEASURED * len(report.workers):
        return (
            f"The workers wait for the notebook {spent.waiting / total:.0%} of the time, so more of them won't help: "
            "speed up the learner, or overlap the two with pool.stream()."
        )
    return None
