"""Chooses the one sentence of advice that the dashboard shows in the notebook when something stands out."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from nbrollout.display.dashboard.leaks import find_leak
from nbrollout.display.dashboard.series import (
    SampleSeries,
    is_remote,
    local_bytes,
    parts,
    time_spent,
    waiting_for_notebook,
)
from nbrollout.display.text import counted, limit_name, memory
from nbrollout.status import State, StatusReport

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
    failed, stalled = ([w.index for w in report.workers if w.state == state] for state in (State.FAILED, State.STALLED))
    sentences = []
    if failed:
        what = "has died; a new one will take its place when there is work for it"
        if len(failed) > 1:
            what = "have died; new ones will take their places when there is work for them"
        sentences.append(f"{_named(failed, report).capitalize()} {what}.")
    if stalled:
        has, it_is = ("has", "it is") if len(stalled) == 1 else ("have", "they are")
        who = _named(stalled, report).capitalize()
        sentences.append(f"{who} {has} stopped making progress; if {it_is} stuck, interrupt the kernel.")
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
    if (leak := find_leak(series.times, np.column_stack([series.memory, series.kernel]))) is None:
        return None
    paces = dict(leak.bytes_per_minute)
    kernel_pace, sentences = paces.pop(len(report.workers), 0), []
    if paces:
        who = _named([report.workers[column].index for column in paces], report)
        pace = f"{memory(sum(paces.values()))} a minute{' between them' * (len(paces) > 1)}"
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
    if report.unit != "steps" or len(report.workers) < 2 or not all(worker.steps for worker in report.workers):
        return None
    faster_half = sorted(report.workers, key=lambda worker: worker.time_spent.env)[: len(report.workers) // 2]
    usual = median(worker.time_spent.env for worker in faster_half)
    if not (pace := median(worker.time_spent.env / worker.steps for worker in faster_half)):
        return None
    # A straggler takes longer in total, so it holds the others up, and also longer per step, so the cause isn't just
    # that it was given more to do.
    ratios = {
        worker.index: ratio
        for worker in report.workers
        if worker.time_spent.env >= max(_MIN_SECONDS_MEASURED, 1.5 * usual)
        and (ratio := worker.time_spent.env / worker.steps / pace) >= 1.5
    }
    if not ratios:
        return None
    takes, it, its = ("takes", "it", "its") if len(ratios) == 1 else ("take up to", "them", "their")
    return (
        f"{_named(list(ratios), report).capitalize()} {takes} {max(ratios.values()):.1f} times as long over a step as "
        f"the others, which wait for {it}: check {its} envs, or what else uses {its} CPU."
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
    # Workers also wait during cells that have nothing to do with them, so this needs some real work.
    waiting = waiting_for_notebook(report)
    if report.engine and waiting > 2 * total / 3 and working > len(report.workers):
        return (
            f"The workers wait for the notebook {waiting / total:.0%} of the time, so more of them won't help: "
            "speed up the learner, or overlap the two with pool.stream()."
        )
    return None
