"""`episodes` and `evaluate` in the notebook. A job is one episode of one candidate, and workers get jobs in chunks."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from nbrollout.core import shortcuts, validation
from nbrollout.core.frames import bytes_held
from nbrollout.core.spaces import leaves_of
from nbrollout.data.episode import Episode, EpisodeOrigin, score_of
from nbrollout.data.episodes import Episodes
from nbrollout.data.scores import Scores
from nbrollout.envs import seeding
from nbrollout.envs.tasks import EnvTask
from nbrollout.policy.heads.base import Head
from nbrollout.policy.keeping.frozen import FrozenPolicy
from nbrollout.pool.core import PoolCore
from nbrollout.pool.evaluation_task import EvaluationTask
from nbrollout.pool.sync import run_on_all
from nbrollout.rollout import plan
from nbrollout.rollout.episodes.options import EpisodeOptions, NoRoomForFrames
from nbrollout.rollout.shared_candidates import CanOpen, SharedCandidates
from nbrollout.rollout.tasks import RunEpisodes
from nbrollout.runtime import resources
from nbrollout.serialization import Payload

T = TypeVar("T")

_MAX_EPISODES = 10_000_000
_CHUNK_SECONDS = 0.25
"""A chunk should be long enough to make a message's cost small, and short enough that an interrupt loses little."""
_LARGEST_CHUNK = 512
_EPISODE_OBJECT_BYTES = 600
_MAX_KEPT_FREE = 768 << 20


class EpisodeScheduler:
    """Checks the arguments, hands out the jobs, and keeps the results so far in case the call is interrupted."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._supervisor = core.supervisor
        self.unseeded_calls = 0
        self.partial: Callable[[], Any] = lambda: None
        """Returns what the latest call had finished, if that call failed or was interrupted."""
        self._pace: tuple[Any, float] = None, math.inf
        """The settings of the latest jobs, and the seconds that each of those took."""
        self._shared: SharedCandidates | None = None
        self._may_share = core.supervisor.backend in ("spawn", "forkserver")

    def close(self) -> None:
        self._shared = None
        self._may_share = False

    def episodes(self, n: int, **settings: Any) -> Episodes:
        n = validation.count("n", n, most=_MAX_EPISODES)
        core = self._core
        spec = None if core.sync.log.changes else core.envs.spec
        origin = EpisodeOrigin(core.flat_spaces[0].space, core.flat_spaces[1].space, spec)

        def in_order(found: dict[int, Episode]) -> Episodes:
            for episode in found.values():
                for each in (episode, *episode.agents.values()):
                    each._origin = origin
            return Episodes(found[job] for job in sorted(found))

        return self._call("episodes", n, None, in_order, settings)

    def evaluate(self, candidates: Any, episodes: int, **settings: Any) -> np.ndarray:
        rows, episodes = self._checked(candidates, episodes)

        def means(results: dict[int, Any]) -> np.ndarray:
            returns = np.full((len(rows), episodes), np.nan)
            returns.flat[list(results)] = list(results.values())
            return returns.mean(1)

        return self._call("evaluate", episodes, rows, means, settings)

    def score(self, candidates: Any, episodes: int, **settings: Any) -> Scores:
        rows, episodes = self._checked(candidates, episodes)

        def scores(results: dict[int, Any]) -> Scores:
            table = np.full((3, len(rows) * episodes), np.nan)
            table[:, list(results)] = np.reshape(list(results.values()), (-1, 3)).T
            return Scores(*table.reshape(3, len(rows), episodes))

        return self._call("evaluate", episodes, rows, scores, settings | {"gives_details": True})

    def _checked(self, candidates: Any, episodes: int) -> tuple[np.ndarray, int]:
        policy = self._core.policy
        if not isinstance(policy, Head):
            raise TypeError(
                f"evaluate tries other weights in the policy's network, and the policy is {policy!r:.80}. "
                "Set pool.policy to a head, such as nbr.Categorical(net) or nbr.Gaussian(net)."
            )
        rows = _checked_candidates(candidates, policy._flat_size())
        return rows, validation.count("episodes", episodes, most=max(1, _MAX_EPISODES // len(rows)))

    def _call(self, name: str, episodes: int, rows: np.ndarray | None, assemble: Callable[..., T], settings: Any) -> T:
        """`assemble` makes the call's result from the results of its jobs, or of those that have finished."""
        count = episodes * (1 if rows is None else len(rows))
        results: dict[int, Any] = {}

        def body() -> T:
            options = self._options(episodes, keeps_data=rows is None, **settings)
            self.partial = lambda: assemble(results)
            self._core.statistics.freeze_for_episodes(self._core.envs.factory_ids)
            self._core.sync.envs_to_copy = 0 if options.uses_evaluation_envs else episodes
            try:
                self._run_jobs(options, count, rows, results)
            finally:
                self._core.sync.envs_to_copy = 0
            return assemble(results)

        self.partial = lambda: None
        result = self._core.call(name, body, count, "episodes")
        self.partial = lambda: None  # This comes last, so that no interrupt can lose both it and the result.
        return result

    def _options(
        self,
        episodes: int,
        seed: int | None,
        max_steps: int | None,
        deterministic: bool,
        keeps_data: bool,
        render: bool = False,
        options: Payload | None = None,
        gives_details: bool = False,
        task: EvaluationTask | None = None,
    ) -> EpisodeOptions:
        core = self._core
        deterministic = bool(deterministic)
        max_steps = None if max_steps is None else validation.count("max_steps", max_steps)
        if deterministic and not isinstance(core.policy, Head | FrozenPolicy):
            raise ValueError(
                "deterministic=True takes a head's likeliest action, and this policy is random or a function, which "
                "decides for itself whether it samples. Leave it out, or use a head such as nbr.Categorical(net)."
            )
        if seed is None:
            first_seed = seeding.first_seed(core.seed, seeding.SeedUse.UNSEEDED_CALL, self.unseeded_calls)
            self.unseeded_calls += 1
        else:
            first_seed = seeding.first_seed(validation.count("seed", seed, least=0), seeding.SeedUse.EPISODES)
        core.warnings.before_episodes()
        version = core.snapshot_policy(for_candidates=not keeps_data)
        is_invariant = version.is_batch_invariant and not (task or core).envs.needs_tensorflow
        max_bytes = resources.memory().free // (4 * self._supervisor.size) if keeps_data else sys.maxsize
        return EpisodeOptions(
            first_seed=first_seed,
            episodes=episodes,
            max_steps=max_steps,
            deterministic=deterministic,
            render=bool(render),
            is_batch_invariant=is_invariant,
            max_bytes=max_bytes,
            max_info_bytes=max_bytes // 2,
            reset_options=options,
            gives_details=gives_details,
            uses_evaluation_envs=task is not None and task.activate(),
        )

    def _run_jobs(
        self, options: EpisodeOptions, count: int, candidates: np.ndarray | None, results: dict[int, Any]
    ) -> None:
        """Fills `results` as chunks come in, so that it holds what was finished whatever ends the call."""
        if not options.render:
            return self._in_parallel(options, count, candidates, results)
        self._supervisor.monitor.clock.set_call_apart()
        memory = resources.memory()
        if count > 1:
            with contextlib.suppress(NoRoomForFrames):
                return self._in_parallel(options, count, None, results)
            self._supervisor.cancel()
            run_on_all(self._supervisor, EnvTask())  # This waits until the workers have freed their frames.
        # The watchdog ends a worker before memory is quite gone, so frames must stop short of that.
        room = max(3 * memory.free // 4, memory.free - min(memory.limit // 10, _MAX_KEPT_FREE))
        self._one_at_a_time(options, count, room - sum(map(_bytes_of, results.values())), results)

    def _one_at_a_time(self, options: EpisodeOptions, count: int, room: int, results: dict[int, Any]) -> None:
        """Renders the remaining episodes in turn, so that each may use all of `room` and not just a worker's share."""
        for job in range(count):
            if job not in results:
                task = RunEpisodes(dataclasses.replace(options, max_bytes=room), range(job, job + 1), None)
                (reply,) = self._supervisor.run({0: task})
                (results[job],) = reply.found
                self._core.report(reply.anomalies)
                room -= _bytes_of(results[job])

    def _in_parallel(
        self, options: EpisodeOptions, count: int, candidates: np.ndarray | None, results: dict[int, Any]
    ) -> None:
        supervisor = self._supervisor
        held = 0
        held_by_infos = 0
        settings = options.max_steps, options.render, candidates is None
        if self._pace[0] != settings:
            self._pace = settings, math.inf
        for_task = self._candidates_for_tasks(candidates)
        is_charted = not options.render  # Rendered episodes are often cut short, which would mislead on the chart.
        is_evaluation = options.deterministic and (candidates is None or len(candidates) == 1)

        def task(jobs: range) -> tuple[range, RunEpisodes]:
            rows = slice(jobs[0] // options.episodes, jobs[-1] // options.episodes + 1)
            own = options
            if held_by_infos:
                left = options.max_info_bytes - held_by_infos // supervisor.size
                own = dataclasses.replace(options, max_info_bytes=left)
            return jobs, RunEpisodes(own, jobs, *for_task(rows))

        rounds = [self._adaptive_chunks(count)] if options.is_batch_invariant else self._in_fixed_rounds(count)
        for chunks in rounds:
            for jobs, reply in supervisor.spread(map(task, chunks)):
                found = reply.found
                results.update(zip(jobs, found))
                self._core.compilation.note_fallback(reply.fallback)
                self._core.report(reply.anomalies)
                self._pace = settings, reply.seconds / len(jobs)
                if is_charted and not is_evaluation:
                    supervisor.monitor.add_scores(_scores_in(found, options))
                if candidates is None:
                    held += sum(map(_bytes_of, found))
                    held_by_infos += sum(map(_bytes_of_infos, found))
                if held > options.max_bytes * supervisor.size and len(results) < count:
                    raise (NoRoomForFrames if options.render else ValueError)(
                        f"{len(results):,} of {count:,} episodes already take {resources.show_bytes(held)}, which is "
                        "the limit that free memory sets. They are in pool.partial. Ask for fewer, or lower max_steps."
                    )
        if is_charted and is_evaluation:
            supervisor.monitor.add_evaluation(_scores_in(list(results.values()), options))

    def _candidates_for_tasks(self, candidates: np.ndarray | None) -> Callable[[slice], tuple[Any, Any]]:
        """A function that gives `RunEpisodes` its `candidates` and `place`, for some of the rows."""
        if candidates is None:
            return lambda rows: (None, None)
        # Joined weights are all float32, so workers would round the candidates anyway. This halves what is sent.
        actor = self._core.version.actor
        dtype = np.dtype(np.float32) if actor and actor.joined else candidates.dtype
        shared = self._shared_memory() if plan.shares_candidates(candidates.size * dtype.itemsize) else None
        if shared is not None:
            shortcuts.SHARED_CANDIDATES.uses += 1
            return lambda rows: shared.put(candidates[rows], rows.start, dtype)
        return lambda rows: (np.asarray(candidates[rows], dtype), None)

    def _shared_memory(self) -> SharedCandidates | None:
        """Makes the memory at the first call, and keeps it if every worker can open it."""
        if self._shared is None and self._may_share:
            try:
                shared = SharedCandidates()
            except OSError:
                self._may_share = False
            else:
                tasks = dict.fromkeys(range(self._supervisor.size), CanOpen(shared.address))
                self._may_share = all(self._supervisor.run(tasks))
                self._shared = shared if self._may_share else None
        return self._shared

    def _adaptive_chunks(self, count: int) -> Iterator[range]:
        """Chunks for whichever worker is free. They shrink towards the end, so that all workers finish together."""
        workers = self._supervisor.size
        start = 0
        largest = 64
        while start < count:
            by_time = int(_CHUNK_SECONDS / max(self._pace[1], 1e-6))
            smallest = min(max(16, by_time // 10), math.ceil(count / workers))
            size = max(1, min(by_time, max(math.ceil((count - start) / (1.5 * workers)), smallest), largest))
            yield range(start, min(start + size, count))
            start += size
            largest = min(2 * largest, _LARGEST_CHUNK)

    def _in_fixed_rounds(self, count: int) -> Iterator[Iterator[range]]:
        """Chunks for a policy whose results depend on its batch. Who runs what must then not depend on timing."""
        workers = self._supervisor.size
        share = math.ceil(self._core.envs.count / workers)
        start = 0
        size = 1
        if count <= share * workers:
            size = share
        while start < count:
            size = min(size, math.ceil((count - start) / workers))
            stop = min(start + size * workers, count)
            yield (range(at, min(at + size, stop)) for at in range(start, stop, size))
            start = stop
            size = min(max(2 * size, share), 4 * share)


def _scores_in(found: list[Any], options: EpisodeOptions) -> list[float]:
    if options.gives_details:
        return [score for score, _, _ in found]
    return list(map(score_of, found)) if isinstance(found[0], Episode) else found


def _bytes_of(episode: Episode) -> int:
    arrays = leaves_of((episode.observations, episode.actions, episode.rewards))
    return _EPISODE_OBJECT_BYTES + sum(each.nbytes for each in arrays) + bytes_held(episode.frames)


def _bytes_of_infos(episode: Episode) -> int:
    """An estimate, from the arrays in the last info."""
    own = episode.agents.values() or [episode]
    return sum(len(each) * getattr(value, "nbytes", 0) for each in own for value in each.infos[-1].values())


def _checked_candidates(candidates: Any, width: int) -> np.ndarray:
    expected = f"(population, {width}): one row of policy.get_flat() per candidate"
    try:
        rows = np.asarray(candidates)
    except ValueError:
        raise ValueError(f"The candidates differ in length. They must have shape {expected}.") from None
    if rows.dtype.kind not in "iuf" or rows.ndim != 2 or rows.shape[1] != width or not len(rows):
        raise ValueError(
            f"candidates has shape {rows.shape} and type {rows.dtype}, but must be numbers of shape {expected}."
        )
    # The sum of squares is finite only if every number is, and takes just one pass. It isn't used for float64, where
    # NumPy may start threads for it.
    if rows.dtype == np.float32 and math.isfinite(np.vdot(rows, rows)):
        return rows
    with np.errstate(over="ignore"):
        if np.isfinite(np.array([rows.min(initial=0), rows.max(initial=0)]).astype(np.float32)).all():
            return rows
        culprit = np.isfinite(rows.astype(np.float32)).all(1).argmin()
    raise ValueError(f"Candidate {culprit} holds NaN or infinity. Give finite numbers of shape {expected}.")
