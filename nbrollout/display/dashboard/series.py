"""Turns a report's samples into arrays and averages for the notebook's dashboard."""

import numpy as np

from nbrollout.status import Sample, State, StatusReport, TimeSpent

_AT_WORK = (State.RUNNING, State.STALLED)


class SampleSeries:
    """The samples as arrays of shape `[sample]` or `[sample, worker]`. Those in `earlier` are not read again."""

    def __init__(self, report: StatusReport, earlier: "SampleSeries | None" = None) -> None:
        self._samples: tuple[Sample, ...] = report.samples
        known = earlier._table if earlier and earlier._is_start_of(report.samples) else ()
        fresh = [
            [(w.steps, w.steps_per_second, w.cpu_percent, w.memory_bytes, w.state in _AT_WORK) for w in sample.workers]
            for sample in report.samples[len(known) :]
        ]
        table = np.array(fresh, float).reshape(len(fresh), len(report.workers), 5)
        self._table: np.ndarray = np.concatenate([known, table]) if len(known) else table
        self.steps, self.rate, self.cpu, self.memory, running = self._table.transpose(2, 0, 1)
        self.kernel = np.array([sample.kernel_bytes for sample in report.samples], float)
        self.returns = np.array([sample.episode_return for sample in report.samples], float)

        # Long pauses are cut from the time axis, or they would squeeze the whole run against the edge of its chart.
        spans = np.diff([sample.time for sample in report.samples], prepend=0.0)
        usual = np.sort(spans)[(len(spans) - 1) // 2] if len(spans) else 0.0
        pauses = spans > max(4 * usual, 2.0)
        self.has_pauses = bool(pauses[1:].any())
        spans[pauses] = usual
        self.seconds = spans.cumsum()

        gained = np.diff(self.steps, axis=0, prepend=0.0)
        # Steps are short, so time before the first one was spent setting up, and is left out of the averages. An
        # `Executor`'s first task may simply be long, so there all running time counts.
        begun = self.steps.any(axis=1) | (report.unit != "steps")
        working = spans * (gained.any(axis=1) | (running.any(axis=1) & begun))
        worked = max(working.sum(), 1e-9)
        self.mean_cpu = (working[:, None] * self.cpu).sum(axis=0) / worked
        # Samples are too far apart to time a run of under two seconds, so the workers' own timings are used.
        timed = max((sum(parts(worker.time_spent)) for worker in report.workers), default=0.0)
        self.mean_rate = gained.sum(axis=0) / (timed if report.engine and 0 < timed < worked < 2 else worked)

    def __len__(self) -> int:
        return len(self._samples)

    def _is_start_of(self, samples: tuple[Sample, ...]) -> bool:
        return len(self) <= len(samples) and all(a is b for a, b in zip(self._samples, samples))


def binned(values: np.ndarray, most: int, *, peak: bool = False) -> np.ndarray:
    """Reduces the rows to at most `most`, each the mean of some neighbouring rows, or with `peak` their maximum."""
    if len(values) <= most:
        return values
    starts = np.arange(0, len(values), -(-len(values) // most))
    if peak:
        return np.maximum.reduceat(values, starts)
    return (np.add.reduceat(values, starts).T / np.diff(starts, append=len(values))).T


def parts(spent: TimeSpent) -> tuple[float, float, float, float]:
    return spent.env, spent.policy, spent.transfer, spent.waiting


def time_spent(report: StatusReport) -> TimeSpent:
    """Returns the time spent, summed over the workers."""
    return TimeSpent(*map(sum, zip(*(parts(worker.time_spent) for worker in report.workers))))


def is_remote(report: StatusReport) -> bool:
    """Returns whether the workers may be on other machines, where the kernel's CPU and memory limits don't apply."""
    return report.backend == "ray" or any(worker.host for worker in report.workers)


def local_bytes(report: StatusReport) -> int:
    """Returns the memory in use that counts against the report's memory limit."""
    return report.kernel_bytes + (0 if is_remote(report) else sum(worker.memory_bytes for worker in report.workers))
