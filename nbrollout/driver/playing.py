"""`episodes` and `evaluate`: cuts the jobs into chunks, and deals them out."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbrollout.rollout.episodes import Episode
from nbrollout.rollout.player import Rules
from nbrollout.rollout.tasks import Play
from nbrollout.runtime import limits
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.spaces import leaves_of

_CHUNK_SECONDS = 0.25
"""Long enough to make a message's cost small; short enough that an interrupt or a death loses little."""
_LARGEST_CHUNK = 512
_EPISODE_OBJECT_BYTES = 600


class Playing:
    def __init__(self, supervisor: Supervisor, num_envs: int) -> None:
        self._supervisor, self._num_envs = supervisor, num_envs
        self._pace: tuple[Any, float] = None, math.inf
        """Seconds per job, the last time that jobs were of this sort."""

    def play(self, rules: Rules, count: int, candidates: np.ndarray | None, results: dict[int, Any]) -> None:
        """Fills `results` as chunks come in, so that it holds what was finished whatever ends the call."""
        supervisor, held = self._supervisor, 0
        sort = rules.max_steps, rules.render, candidates is None
        self._pace = self._pace if self._pace[0] == sort else (sort, math.inf)

        def task(jobs: range) -> tuple[range, Play]:
            rows = slice(jobs[0] // rules.episodes, jobs[-1] // rules.episodes + 1)
            return jobs, Play(rules, jobs, None if candidates is None else candidates[rows])

        rounds = [self._by_pace(count)] if rules.is_steady else self._in_fixed_rounds(count)
        for chunks in rounds:
            for jobs, (found, seconds) in supervisor.spread(map(task, chunks)):
                results.update(zip(jobs, found))
                self._pace = sort, seconds / len(jobs)
                if not rules.render:  # A replay is often cut short, and would look like a collapse on the chart.
                    supervisor.monitor.add_returns([e.rewards.sum() for e in found] if candidates is None else found)
                held += sum(map(_bytes_of, found)) if candidates is None else 0
                if held > rules.most_bytes * supervisor.size and len(results) < count:
                    raise ValueError(
                        f"{len(results):,} of {count:,} episodes already take {limits.show_bytes(held)}, which is the "
                        "limit that free memory sets. They are in pool.partial. Ask for fewer, or lower max_steps."
                    )

    def _by_pace(self, count: int) -> Iterator[range]:
        """Whoever is free takes the next chunk. They shrink towards the end, so that all finish together."""
        workers, start, largest = self._supervisor.size, 0, 64
        while start < count:
            by_time = int(_CHUNK_SECONDS / max(self._pace[1], 1e-6))
            by_share = max(math.ceil((count - start) / (1.5 * workers)), min(16, math.ceil(count / workers)))
            size = max(1, min(by_time, by_share, largest))
            yield range(start, min(start + size, count))
            start, largest = start + size, min(2 * largest, _LARGEST_CHUNK)

    def _in_fixed_rounds(self, count: int) -> Iterator[Iterator[range]]:
        """Where results depend on who plays what, that must not depend on timing."""
        workers = self._supervisor.size
        share, start, size = math.ceil(self._num_envs / workers), 0, 1
        if count <= share * workers:
            size = share
        while start < count:
            size = min(size, math.ceil((count - start) / workers))
            stop = min(start + size * workers, count)
            yield (range(at, min(at + size, stop)) for at in range(start, stop, size))
            start, size = stop, min(max(2 * size, share), 4 * share)


def _bytes_of(episode: Episode) -> int:
    arrays = leaves_of((episode.observations, episode.actions, episode.rewards, episode.frames))
    return _EPISODE_OBJECT_BYTES + sum(each.nbytes for each in arrays if each is not None)


def checked_candidates(candidates: Any, width: int) -> np.ndarray:
    expected = f"(population, {width}): one row of policy.get_flat() per candidate"
    try:
        rows = np.array(candidates)
    except ValueError:
        raise ValueError(f"The candidates differ in length. They must have shape {expected}.") from None
    if rows.dtype.kind not in "iuf" or rows.ndim != 2 or rows.shape[1] != width or not len(rows):
        raise ValueError(
            f"candidates has shape {rows.shape} and type {rows.dtype}, but must be numbers of shape {expected}."
        )
    with np.errstate(over="ignore"):
        is_finite = np.isfinite(rows.astype(np.float32)).all(1)
    if not is_finite.all():
        raise ValueError(
            f"Candidate {is_finite.argmin()} holds NaN or infinity. Give finite numbers of shape {expected}."
        )
    return rows
