"""What every benchmark shares. A suite is a module with `def rows(quick: bool) -> Iterator[Row]`."""

import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Row:
    """One comparison. `ratio` is ours over the peer's for rates and sizes, and the peer's over ours for times."""

    work: str
    unit: str
    ours: float
    peer: str
    theirs: float
    ratio: float
    must: float | None = None
    goal: float | None = None
    lower_is_better: bool = False
    others: Mapping[str, float] = field(default_factory=dict)
    """Further contenders of the same run, in `unit`."""

    @property
    def verdict(self) -> str:
        def reaches(target: float | None) -> bool:
            return target is not None and (self.ratio <= target if self.lower_is_better else self.ratio >= target)

        if self.must is None:
            return ""
        return "goal" if reaches(self.goal) else "met" if reaches(self.must) else "MISSED"


def race(contenders: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The median of each contender's figure. They take turns, so that a noisy moment is no one's alone."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return {name: statistics.median(each) for name, each in figures.items()}


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def rate(work: Callable[[], Any], amount: float, at_least: float = 0.5) -> Callable[[], float]:
    """A contender that repeats `work`, worth `amount` each time, and gives the amount per second. Warms it up first."""
    work()

    def measure() -> float:
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < at_least or not count:
            work()
            count += 1
        return count * amount / elapsed

    return measure


@contextlib.contextmanager
def peer_process(command: Sequence[Any], **options: Any) -> Iterator[Callable[[], float]]:
    """A contender in a process of its own, which prints a line when it is ready, then a figure per line of input."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as process:
        assert process.stdin is not None and process.stdout is not None
        process.stdout.readline()

        def measure() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())  # type: ignore[union-attr]

        yield measure


def against_fastest(work: str, rates: Mapping[str, float], peers: list[str], must: float, goal: float | None) -> Row:
    """A row of steps per second, where `rates["nbrollout"]` is ours."""
    ours, peer = rates["nbrollout"], max(peers, key=rates.__getitem__)
    others = {name: value for name, value in rates.items() if name not in ("nbrollout", peer)}
    return Row(work, "steps/s", ours, peer, rates[peer], ours / rates[peer], must, goal, others=others)
