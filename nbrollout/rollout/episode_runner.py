"""Whole episodes, as one worker plays them for `episodes` and `evaluate`."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nbrollout.data.episodes import Episode
from nbrollout.envs import seeding
from nbrollout.envs.group import EnvEntry
from nbrollout.envs.seeding import SeedUse
from nbrollout.policy.engines.base import Network
from nbrollout.policy.noise import Noise
from nbrollout.rollout import anomalies, loop
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.rollout.eval_envs import EvalEnvCache
from nbrollout.rollout.frames import FrameRecorder
from nbrollout.rollout.serial import EnvEpisode, SerialEnvStepper
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.serialization import RngRegistry
from nbrollout.task import CallerError, UserCodeError

LONGEST_EPISODE = 200_000
"""Without `max_steps` or a time limit of the env's own. Above Atari's 108,000 frames."""
_BLOCK_STEPS, _BLOCK_BYTES = 128, 1 << 24


class NoRoomForFrames(ValueError):
    """Rendered episodes have used up `EpisodeOptions.most_bytes`."""


@dataclass(frozen=True)
class EpisodeOptions:
    first_seed: int
    episodes: int
    """Job `j` is episode `j % episodes` of candidate `j // episodes`."""
    max_steps: int | None
    deterministic: bool
    render: bool
    is_batch_invariant: bool
    """If so, how many episodes run side by side can't change any of them."""
    most_bytes: int


@dataclass(eq=False)
class _RunningEpisode:
    job: int
    entry: EnvEntry
    lane: EnvEpisode
    noise: Noise
    current: list[Any] = field(default_factory=list)
    state: list[np.ndarray] = field(default_factory=list)
    rewards: list[np.ndarray] = field(default_factory=list)
    observations: list[list[np.ndarray]] = field(default_factory=list)
    actions: list[list[np.ndarray]] = field(default_factory=list)


class EpisodeRunner:
    def __init__(self, worker: PoolWorkerState) -> None:
        self._worker, self._stats, self.spares = worker, worker.context.stats, EvalEnvCache(worker)
        self._draws_shared_numbers: set[bool] = set()
        self._bytes = 0
        self.anomalies: dict[str, str] = {}
        """What the last `play` found wrong with the data."""

    def play(self, rules: EpisodeOptions, jobs: range, candidates: np.ndarray | None) -> list[Any]:
        """An `Episode` per job; or, with `candidates` (the rows from the first job's on), its return."""
        worker, results = self._worker, dict[int, Any]()
        self._bytes, self.anomalies = 0, {}
        with contextlib.ExitStack() as held:
            held.enter_context(worker.group.globals.lent())
            for rngs in self._shared_rngs():
                held.enter_context(rngs.borrowed(seeding.sequence(rules.first_seed, SeedUse.EPISODES)))
            if candidates is None:
                self._play(rules, jobs, None, results)
                return [results[job] for job in jobs]
            slot, each, first = worker.policy.actor_network, rules.episodes, jobs[0] // rules.episodes
            assert slot is not None
            for start in range(0, len(candidates), slot.max_candidates):
                rows, lowest = candidates[start : start + slot.max_candidates], first + start
                own = range(max(jobs.start, lowest * each), min(jobs.stop, (lowest + len(rows)) * each))
                with slot.candidates(rows) as choose:
                    self._play(rules, own, partial(_network_for, choose, each, lowest), results)
        return [results[job] for job in jobs]

    def _shared_rngs(self) -> list[RngRegistry]:
        # A class exists once per process, so its methods' generators belong to whichever env brought it.
        return [self._worker.policy_rngs, *[entry.rngs for entry in self._worker.group.entries.values()]]

    def _play(self, rules: EpisodeOptions, jobs: range, networks: Any, results: dict[int, Any]) -> None:
        """Side by side; but one at a time, each with its own seeds, once it shows that they share a generator."""
        worker, waiting, games = self._worker, deque(jobs), list[_RunningEpisode]()
        try:
            while waiting or games:
                is_alone = len(jobs) == 1 or worker.policy.is_function in self._draws_shared_numbers
                while waiting and len(games) < (1 if is_alone else self.spares.most_at_once(rules.is_batch_invariant)):
                    games.append(self._new_game(rules, waiting.popleft()))
                rngs = [*self._shared_rngs(), *[game.entry.rngs for game in games]]
                before = None if is_alone else worker.group.globals.mark(rngs)
                torch_generator = worker.group.globals.torch_generator()
                for game in games:
                    if not game.current:
                        self._begin(game, rules, is_alone=is_alone)
                ended = self._advance(games, rules, networks)
                # If these steps were the first to import PyTorch, they ran before it could be seeded.
                was_unseeded = worker.group.globals.torch_generator() is not torch_generator
                if was_unseeded or (before is not None and worker.group.globals.mark(rngs) != before):
                    if not was_unseeded:
                        self._draws_shared_numbers.add(worker.policy.is_function)
                    waiting.extendleft(game.job for game in reversed(games))
                    ended = dict.fromkeys(games)
                for game, flags in ended.items():
                    if flags is not None:
                        results[game.job] = self._episode(game, *flags) if networks is None else _total(game)
                        self._stats.done += 1
                    self.spares.give_back(game.entry)
                games = [game for game in games if game not in ended]
        finally:
            for game in games:
                self.spares.give_back(game.entry)
                if isinstance(game.lane.env, FrameRecorder):
                    game.lane.env.discard()  # The error's traceback may outlive this call.

    def _new_game(self, rules: EpisodeOptions, job: int) -> _RunningEpisode:
        episode = job % rules.episodes
        index, seed = episode % len(self._worker.setup.kinds), seeding.nth_seed(rules.first_seed, episode)
        entry = self.spares.take(index, seed, render=rules.render)
        env = FrameRecorder(entry.env, partial(self._reserve_frame, rules, seed)) if rules.render else entry.env
        return _RunningEpisode(job, entry, EnvEpisode(env, index, seed), Noise(seeding.sequence(seed, SeedUse.NOISE)))

    def _reserve_frame(self, rules: EpisodeOptions, seed: int, size: int, compressed_size: int) -> None:
        self._bytes += size + 2 * compressed_size  # As it arrives, both processes may still hold it compressed.
        if self._bytes > rules.most_bytes:
            raise CallerError(
                NoRoomForFrames(
                    f"The frames of the episode with seed {seed} don't fit in memory: each takes {size / 2**10:,.0f} "
                    f"KB, and {max(0, rules.most_bytes) / 2**20:,.0f} MB is left for them. Render fewer episodes, cut "
                    "them short with max_steps=, or draw smaller frames. Any finished episodes are in pool.partial."
                )
            )

    def _begin(self, game: _RunningEpisode, rules: EpisodeOptions, *, is_alone: bool) -> None:
        worker, seed = self._worker, game.lane.seed
        assert seed is not None
        self._stats.heartbeat += 1
        if is_alone:
            worker.group.globals.seed(seeding.sequence(seed, SeedUse.GLOBALS))
            for rngs in (*self._shared_rngs(), game.entry.rngs):
                use = SeedUse.POLICY_GENERATORS if rngs is worker.policy_rngs else SeedUse.ENV_GENERATORS
                rngs.reseed(seeding.sequence(seed, use))
        seeding.seed_spaces(game.entry.env, seed)
        game.current = worker.flat_spaces[0].empty(1)
        for record, part in zip(game.current, game.lane.begin(worker.flat_spaces[0], seed)):
            record[0] = part
        game.state = worker.policy.initial_state(1)
        game.observations.append(game.current)

    def _advance(
        self, games: list[_RunningEpisode], rules: EpisodeOptions, networks: Any
    ) -> dict[_RunningEpisode, Any]:
        """Runs one block of steps, and gives the games that ended in it, with `terminated` and `truncated`."""
        worker, oldest = self._worker, max(game.lane.length for game in games)
        most = max(1, min(_BLOCK_STEPS, _BLOCK_BYTES // (len(games) * worker.flat_spaces[0].nbytes or 1)))
        most = min(most, (rules.max_steps or oldest + most) - oldest, 16 if rules.render else most)
        buffer = RolloutBuffer(worker.flat_spaces[0], most, _joined([game.current for game in games]))
        lanes = SerialEnvStepper(
            [game.lane for game in games], buffer, worker.flat_spaces, self._stats, autoreset=False
        )
        actor = worker.policy.actor(
            [game.noise for game in games],
            most,
            _joined([game.state for game in games]),
            deterministic=rules.deterministic,
            network=networks and networks([game.job for game in games]),
        )
        steps = loop.run(lanes, actor, most, self._stats, counts_progress=False)
        try:
            actor.extras(steps)  # Which also checks what was sampled.
        except Exception as error:
            raise UserCodeError("the policy", "during an episode") from error
        rewards, lasts = lanes.finish(steps), {at: (t + 1, length) for t, at, _, length in lanes.outcomes}
        indices, seen = [game.lane.index for game in games], [record[: steps + 1] for record in buffer.observations]
        found = anomalies.in_rewards(rewards, indices) | anomalies.in_observations(worker.flat_spaces[0], seen, indices)
        self.anomalies, ended = found | self.anomalies, {}
        for at, game in enumerate(games):
            own, length = lasts.get(at, (steps, game.lane.length))
            game.rewards.append(rewards[:own, at])
            game.current = [record[own, at : at + 1].copy() for record in buffer.observations]
            game.state = [part[at : at + 1] for part in actor.state]
            if networks is None:
                game.observations.append([record[1 : own + 1, at].copy() for record in buffer.observations])
                game.actions.append([record[:own, at].copy() for record in actor.actions])
                self._bytes += own * (worker.flat_spaces[0].nbytes + worker.flat_spaces[1].nbytes + 8)
            if at in lasts or length == rules.max_steps:
                terminated, truncated = buffer.flags[:2, own - 1, at].tolist()
                ended[game] = terminated, truncated or length == rules.max_steps
            else:
                self._refuse_endless(game, rules)
        return ended

    def _refuse_endless(self, game: _RunningEpisode, rules: EpisodeOptions) -> None:
        lane = game.lane
        has_limit = rules.max_steps or getattr(getattr(game.entry.env, "spec", None), "max_episode_steps", None)
        if self._bytes > rules.most_bytes and not rules.render:  # There, the next frame is refused.
            limit = f"its worker has reached the limit of {rules.most_bytes / 2**20:,.0f} MB that free memory sets"
        elif lane.length >= LONGEST_EPISODE and not has_limit:
            limit = f"the limit is {LONGEST_EPISODE:,} steps when none is given"
        else:
            return
        raise CallerError(
            ValueError(
                f"The episode with seed {lane.seed} has not ended after {lane.length:,} steps, and {limit}. "
                f"Pass {'a lower ' if rules.max_steps else ''}max_steps=, or give the env a TimeLimit wrapper."
            )
        )

    def _episode(self, game: _RunningEpisode, terminated: bool, truncated: bool) -> Episode:
        observations, actions = self._worker.flat_spaces
        film = game.lane.env if isinstance(game.lane.env, FrameRecorder) else None
        assert game.lane.seed is not None
        return Episode(
            observations.nest(_joined(game.observations)),
            actions.nest(_joined(game.actions)),
            np.concatenate(game.rewards),
            terminated,
            truncated,
            game.lane.seed,
            film.finish() if film else None,
            film.fps if film else None,
        )


def _network_for(choose: Callable[[Sequence[int]], Network], episodes: int, lowest: int, jobs: list[int]) -> Network:
    return choose([job // episodes - lowest for job in jobs])


def _joined(fragments: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(matching) for matching in zip(*fragments)]


def _total(game: _RunningEpisode) -> float:
    return float(np.concatenate(game.rewards).sum())
