"""Turns a report's samples into arrays and averages for the dashboard."""

import numpy as np

from nbrollout.core.status import Sample, State, StatusReport

_AT_WORK = (State.RUNNING, State.STALLED)
_STARTING = (State.STARTING, State.RESTARTING)
_SMOOTHING = 3
"""Each rate is the mean over this many samples."""


class SampleSeries:
    """The samples as arrays of shape `[sample]` or `[sample, worker]`. Those in `earlier` are not read again.

    Rates are over the time inside the pool's calls, so pauses don't lower them. Where workers go on between calls, as
    those of a stream or an executor do, rates are over the time that they worked.
    """

    def __init__(self, report: StatusReport, earlier: "SampleSeries | None" = None) -> None:
        self._samples: tuple[Sample, ...] = report.samples
        known = earlier._table[: earlier._shared_length(report.samples)] if earlier else ()
        fresh = [_figures(sample) for sample in report.samples[len(known) :]]
        table = np.array(fresh, float).reshape(len(fresh), len(report.workers), 7)
        self._table: np.ndarray = np.concatenate([known, table]) if len(known) else table
        steps, worked, self.cpu, self.memory, running, stopped, starting = self._table.transpose(2, 0, 1)
        self.kernel = np.array([sample.kernel_bytes for sample in report.samples], float)
        self.others = np.array([sample.other_bytes for sample in report.samples], float)
        self.returns = np.array([sample.episode_return for sample in report.samples], float)
        self.evaluations = np.array([sample.eval_return for sample in report.samples], float)
        self.times = np.array([sample.time for sample in report.samples], float)

        # Long pauses are cut from the time axis, or they would squeeze the whole run against the edge of its chart.
        real_spans = np.diff(self.times, prepend=0.0)
        usual = np.sort(real_spans)[(len(real_spans) - 1) // 2] if len(real_spans) else 0.0
        pauses = real_spans > max(4 * usual, 2.0)
        self.has_pauses = bool(pauses[1:].any())
        spans = np.where(pauses, usual, real_spans)
        self.seconds = spans.cumsum()

        gained = np.diff(steps, axis=0, prepend=0.0)
        in_calls = np.array([sample.timing.call_seconds for sample in report.samples], float)
        took = np.diff(worked, axis=0, prepend=0.0)
        own_rate = _rates(gained, took, real_spans, running > 0, stopped > 0)
        self.rate = own_rate * _working_share(gained, took, in_calls)[:, None]
        # The workers run side by side, so together they have worked for at least as long as the busiest one has.
        work = report.timing.counted(report.workers)
        longest = max(report.timing.call_seconds, *(each.seconds for each in work))
        self.mean_rate = np.array([each.steps / longest if longest else 0.0 for each in work])
        # Steps are short, so time before the first one was spent setting up, and is left out of the average. An
        # `Executor`'s first task may simply be long, so there all running time counts.
        begun = steps.any(axis=1) | (report.unit != "steps")
        setting_up = np.flatnonzero(~begun | starting.any(axis=1))
        self.first_settled = int(setting_up[-1]) + 1 if len(setting_up) else 0
        """The first sample since which all workers have been up and at work."""
        working = spans * (gained.any(axis=1) | (running.any(axis=1) & begun))
        self.mean_cpu = (working[:, None] * self.cpu).sum(axis=0) / max(working.sum(), 1e-9)

    def __len__(self) -> int:
        return len(self._samples)

    def shown_rates(self, report: StatusReport) -> np.ndarray:
        """Returns each worker's latest rate while there is work, and its mean rate at rest."""
        return self.rate[-1] if report.active and len(self) else self.mean_rate

    def _shared_length(self, samples: tuple[Sample, ...]) -> int:
        pairs = enumerate(zip(self._samples, samples))
        return next((at for at, (a, b) in pairs if a is not b), min(len(self), len(samples)))


def _figures(sample: Sample) -> list[tuple[float, ...]]:
    rows: list[tuple[float, ...]] = []
    for worker, work in zip(sample.workers, sample.timing.counted(sample.workers)):
        # To the rates, a call that is set apart is a pause.
        is_at_work = worker.state in _AT_WORK and not sample.timing.is_apart
        is_stopped = worker.state in (State.STALLED, State.FAILED)
        usage = worker.cpu_percent, worker.memory_bytes
        rows.append((work.steps, work.seconds, *usage, is_at_work, is_stopped, worker.state in _STARTING))
    return rows


def _working_share(gained: np.ndarray, took: np.ndarray, in_calls: np.ndarray) -> np.ndarray:
    """Returns, for each sample, the share of the recent time inside calls for which the busiest worker worked."""
    has_news = (gained > 0).any(axis=1)
    # A call may begin in one sample and report its steps in a later one, so its time goes to that sample.
    call_spans = np.zeros(len(in_calls))
    call_spans[has_news] = np.diff(in_calls[has_news], prepend=0.0)
    calls = _moving_sum(call_spans)
    busiest = _moving_sum(took.max(axis=1, initial=0) * has_news)
    shares = np.divide(busiest, calls, out=np.ones_like(calls), where=calls > busiest)
    latest = np.maximum.accumulate(np.where(_moving_sum(has_news.astype(float)) > 0, np.arange(len(calls)), 0))
    return shares[latest]


def _rates(
    gained: np.ndarray, worked: np.ndarray, spans: np.ndarray, running: np.ndarray, stopped: np.ndarray
) -> np.ndarray:
    """Returns each worker's own rate in each sample, from the steps that it reported and the seconds they took."""
    has_news = (gained > 0) & (worked > 0)
    # A worker that waited for a slower one is timed by that one's clock, so that the rates add up to the real total.
    busiest = np.minimum((worked * has_news).max(axis=1, initial=0), spans)
    seconds = np.maximum(worked, busiest[:, None])
    rates = np.divide(gained, seconds, out=np.zeros_like(gained), where=has_news)
    # With no news, a worker keeps its last rate in the middle of a long step, and while all of them pause. Its rate
    # is zero if it has stalled or died, or if it stays idle while others work.
    others_work = (has_news | (running & _shifted(running) & _shifted(running, 2))).any(axis=1, keepdims=True)
    is_zero = ~has_news & (stopped | (others_work & ~running & ~_shifted(has_news)))
    latest = np.maximum.accumulate((has_news | is_zero) * np.arange(len(rates))[:, None], axis=0)
    rates = np.take_along_axis(rates, latest, axis=0)
    # The moving mean is weighted by time worked, so a rate that was only kept counts if there is no other.
    has_begun = np.maximum.accumulate(has_news, axis=0)
    weights = has_begun * np.where(has_news, seconds, is_zero * spans[:, None] + 1e-9)
    return _moving_sum(rates * weights) / np.maximum(_moving_sum(weights), 1e-12)


def _shifted(values: np.ndarray, rows: int = 1) -> np.ndarray:
    """Returns, for each row, the one that many before it, or zeros."""
    return np.concatenate([np.zeros_like(values[:rows]), values[:-rows]])


def _moving_sum(values: np.ndarray) -> np.ndarray:
    return sum((_shifted(values, rows) for rows in range(1, _SMOOTHING)), values)


def binned(values: np.ndarray, most: int, *, peak: bool = False) -> np.ndarray:
    """Reduces the rows to at most `most`, each the mean of some neighbouring rows, or with `peak` their maximum.

    The last row stays as it is, so that a chart ends on the figure that is printed beside it.
    """
    if len(values) <= most:
        return values
    last = len(values) - 1
    starts = np.append(np.arange(0, last, -(-last // (most - 1))), last)
    if peak:
        return np.maximum.reduceat(values, starts)
    return (np.add.reduceat(values, starts).T / np.diff(starts, append=len(values))).T


def is_remote(report: StatusReport) -> bool:
    """Returns whether the workers may be on other machines, where the kernel's CPU and memory limits don't apply."""
    return report.backend == "ray" or any(worker.host for worker in report.workers)


def local_bytes(report: StatusReport) -> int:
    """Returns the memory in use that counts against the report's memory limit."""
    workers = 0 if is_remote(report) else sum(worker.memory_bytes for worker in report.workers)
    return report.kernel_bytes + report.other_bytes + workers
