"""`episodes` and `evaluate`: cuts the jobs into chunks, and deals them out."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbrollout.data.episodes import Episode
from nbrollout.pool.notices import PoolWarnings
from nbrollout.rollout.episode_runner import EpisodeOptions, NoRoomForFrames
from nbrollout.rollout.tasks import RunEpisodes, SyncOnly
from nbrollout.runtime import resources
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.spaces import leaves_of

_CHUNK_SECONDS = 0.25
"""Long enough to make a message's cost small; short enough that an interrupt or a death loses little."""
_LARGEST_CHUNK = 512
_EPISODE_OBJECT_BYTES = 600
_MOST_KEPT_FREE = 768 << 20


class EpisodeScheduler:
    def __init__(self, supervisor: Supervisor, num_envs: int, notices: PoolWarnings) -> None:
        self._supervisor, self._num_envs, self._notices = supervisor, num_envs, notices
        self._pace: tuple[Any, float] = None, math.inf
        """Seconds per job, the last time that jobs were of this sort."""

    def play(self, rules: EpisodeOptions, count: int, candidates: np.ndarray | None, results: dict[int, Any]) -> None:
        """Fills `results` as chunks come in, so that it holds what was finished whatever ends the call."""
        if not rules.render:
            return self._in_parallel(rules, count, candidates, results)
        memory = resources.memory()
        if count > 1:
            with contextlib.suppress(NoRoomForFrames):
                return self._in_parallel(rules, count, None, results)
            self._supervisor.cancel()
            self._supervisor.run(
                dict.fromkeys(range(self._supervisor.size), SyncOnly())
            )  # They let go of their frames.
        # The watchdog ends a worker before memory is quite gone, so frames must stop short of that.
        room = max(3 * memory.free // 4, memory.free - min(memory.limit // 10, _MOST_KEPT_FREE))
        self._one_at_a_time(rules, count, room - sum(map(_bytes_of, results.values())), results)

    def _one_at_a_time(self, rules: EpisodeOptions, count: int, room: int, results: dict[int, Any]) -> None:
        """Each episode may take all the room that is left, where workers side by side get only a share each."""
        for job in range(count):
            if job not in results:
                task = RunEpisodes(dataclasses.replace(rules, most_bytes=room), range(job, job + 1), None)
                (results[job],), _, anomalies = self._supervisor.run({0: task})[0]
                self._notices.give(anomalies)
                room -= _bytes_of(results[job])

    def _in_parallel(
        self, rules: EpisodeOptions, count: int, candidates: np.ndarray | None, results: dict[int, Any]
    ) -> None:
        supervisor, held = self._supervisor, 0
        sort = rules.max_steps, rules.render, candidates is None
        self._pace = self._pace if self._pace[0] == sort else (sort, math.inf)

        def task(jobs: range) -> tuple[range, RunEpisodes]:
            rows = slice(jobs[0] // rules.episodes, jobs[-1] // rules.episodes + 1)
            return jobs, RunEpisodes(rules, jobs, None if candidates is None else candidates[rows])

        rounds = [self._by_pace(count)] if rules.is_batch_invariant else self._in_fixed_rounds(count)
        for chunks in rounds:
            for jobs, (found, seconds, anomalies) in supervisor.spread(map(task, chunks)):
                results.update(zip(jobs, found))
                self._notices.give(anomalies)
                self._pace = sort, seconds / len(jobs)
                if not rules.render:  # A replay is often cut short, and would look like a collapse on the chart.
                    supervisor.monitor.add_scores([e.rewards.sum() for e in found] if candidates is None else found)
                held += sum(map(_bytes_of, found)) if candidates is None else 0
                if held > rules.most_bytes * supervisor.size and len(results) < count:
                    raise (NoRoomForFrames if rules.render else ValueError)(
                        f"{len(results):,} of {count:,} episodes already take {resources.show_bytes(held)}, which is the "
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
