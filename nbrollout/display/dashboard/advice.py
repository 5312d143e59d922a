"""Chooses the one sentence of advice that the dashboard shows when something stands out."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from nbrollout.core.status import State, StatusReport
from nbrollout.display.dashboard.leaks import find_leak
from nbrollout.display.dashboard.series import SampleSeries, is_remote, local_bytes
from nbrollout.display.dashboard.time_split import split_time
from nbrollout.display.text import counted, limit_name, memory

_MIN_SECONDS_MEASURED = 3.0
"""Timings are too noisy to judge until each worker has worked this long."""
_MOST_NAMED = 5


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


def _named(indices: Sequence[int], report: StatusReport) -> str:
    """Names some workers, as in "worker 2", "workers 0 and 3" or "all 4 workers"."""
    if len(indices) == 1:
        return f"worker {indices[0]}"
    if len(indices) == len(report.workers):
        return "both workers" if len(indices) == 2 else f"all {len(indices)} workers"
    names = [str(index) for index in indices]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    return f"workers {', '.join(names[:-1])} and {names[-1]}"


def _failed_or_stalled(report: StatusReport) -> str | None:
    failed = [worker.index for worker in report.workers if worker.state == State.FAILED]
    stalled = [worker.index for worker in report.workers if worker.state == State.STALLED]
    sentences = []
    if failed:
        what = "has died; a new one will take its place when there is work for it"
        if len(failed) > 1:
            what = "have died; new ones will take their places when there is work for them"
        sentences.append(f"{_named(failed, report).capitalize()} {what}.")
    if stalled:
        what = "has stopped making progress; if it is stuck"
        if len(stalled) > 1:
            what = "have stopped making progress; if they are stuck"
        sentences.append(f"{_named(stalled, report).capitalize()} {what}, interrupt the kernel.")
    return " ".join(sentences) or None


def _nearly_full(report: StatusReport) -> str | None:
    share = local_bytes(report) / max(report.memory_limit, 1)
    if report.closed or share < 0.85:
        return None
    others = "close other pools, " if report.other_bytes > report.memory_limit / 10 else ""
    return (
        f"Memory is at {share:.0%} of {limit_name(report)}: "
        f"{others}use fewer workers, or keep less data in the notebook, before something is killed."
    )


def _growing(report: StatusReport, series: SampleSeries) -> str | None:
    # Memory grows steadily while libraries load, so a start is left out, however long it takes.
    settled = slice(series.first_settled, None)
    leak = find_leak(series.times[settled], np.column_stack([series.memory, series.kernel])[settled])
    if leak is None:
        return None
    paces = dict(leak.bytes_per_minute)
    kernel_pace = paces.pop(len(report.workers), 0)
    sentences = []
    if paces:
        who = _named([report.workers[column].index for column in paces], report)
        pace = f"{memory(sum(paces.values()))} a minute"
        if len(paces) > 1:
            pace += " between them"
        # A worker fills its buffer for as long as a call lasts.
        is_one_call = report.call is not None and report.call.seconds > leak.seconds / 2
        unless = "unless that is this long call's results, " if is_one_call else ""
        sentences.append(
            f"The memory of {who} keeps growing, by {pace}: {unless}look for a list or a cache that is never emptied."
        )
    if kernel_pace:
        sentences.append(
            f"The kernel's memory keeps growing, by {memory(kernel_pace)} a minute: "
            "unless a buffer is still filling, look for results that pile up in a list."
        )
    return " ".join(sentences)


def _too_many_workers(report: StatusReport) -> str | None:
    if is_remote(report) or report.backend == "inline" or len(report.workers) <= report.cpus:
        return None
    return (
        f"{len(report.workers)} workers share {counted(report.cpus, 'CPU')}: "
        f"unless they mostly sleep or wait, {report.cpus} would be as fast and use less memory."
    )


def _straggler(report: StatusReport) -> str | None:
    work = report.timing.counted(report.workers)
    if report.unit != "steps" or len(work) < 2 or not all(each.steps for each in work):
        return None
    faster_half = sorted(work, key=lambda each: each.env)[: len(work) // 2]
    usual = median(each.env for each in faster_half)
    pace = median(each.env / each.steps for each in faster_half)
    if not pace:
        return None
    # A straggler takes longer in total, so it holds the others up, and also longer per step, so the cause isn't just
    # that it was given more to do.
    ratios = {}
    for worker, each in zip(report.workers, work):
        ratio = each.env / each.steps / pace
        if each.env >= max(_MIN_SECONDS_MEASURED, 1.5 * usual) and ratio >= 1.5:
            ratios[worker.index] = ratio
    if not ratios:
        return None
    who = _named(list(ratios), report).capitalize()
    slowness = f"{max(ratios.values()):.1f} times as long over a step as the others"
    if len(ratios) == 1:
        return f"{who} takes {slowness}, which wait for it: check its envs, or what else uses its CPU."
    return f"{who} take up to {slowness}, which wait for them: check their envs, or what else uses their CPU."


def _bottleneck(report: StatusReport) -> str | None:
    split = split_time(report)
    total = sum(split)
    working = split.env + split.policy + split.transfer
    if report.unit != "steps" or total < _MIN_SECONDS_MEASURED:
        return None
    if report.engine == "tensorflow" and split.policy > max(working / 2, total / 4):
        return (
            f"The policy takes {split.policy / total:.0%} of the time in TensorFlow: "
            'a network under a head, with engine="auto", runs in LiteRT, which is much faster for small networks.'
        )
    if split.transfer > total / 3:
        return (
            f"Moving data takes {split.transfer / total:.0%} of the time: "
            "ask for more steps in each call, or make the observations smaller."
        )
    # Workers also wait during cells that have nothing to do with them, so this needs some real work.
    if report.engine and split.between_calls > 2 * total / 3 and working > 1:
        return (
            f"The workers wait for the notebook {split.between_calls / total:.0%} of the time, so more of them won't "
            "help: speed up the learner, or overlap the two with pool.stream()."
        )
    return None
