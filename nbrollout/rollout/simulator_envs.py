"""`collect`'s envs where they are the parts of one natively batched simulator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nbrollout.core.spaces import map_nested
from nbrollout.data.fragment import BatchedInfos, EndedEpisodes, EndedGames, FinalObservations, Fragment
from nbrollout.envs import recorders, seeding
from nbrollout.envs.group import user_code
from nbrollout.envs.vector_infos import unbatch
from nbrollout.rollout import wiring
from nbrollout.rollout.buffer import FinishRun, PlayedRun, RolloutBuffer
from nbrollout.rollout.plan import CompileResult, Plan
from nbrollout.rollout.scorekeeper import Scorekeeper
from nbrollout.rollout.steppers.base import Stepper
from nbrollout.rollout.steppers.batched import BatchedEnvStepper, SimulatorState
from nbrollout.rollout.steppers.batched_masks import rows_with_a_turn
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.serialization import Payload

_OUTCOME_KEYS = (recorders.RECORD, recorders.SUCCESS, f"_{recorders.RECORD}", f"_{recorders.SUCCESS}")


class SimulatorEnvs:
    """Keeps a simulator's episodes from one `collect` to the next. It has the same methods as `SeparateEnvs`.

    Envs that spend steps on resets fall behind, so the others' surplus steps are discarded.
    """

    def __init__(self, worker: PoolWorkerState) -> None:
        self._worker = worker
        self._indices = worker.setup.indices
        self._count = len(self._indices)
        self._has_been_seeded = False

    def prepare_for(self, seeds: Sequence[int]) -> None:
        """Makes a simulator again if it takes its seed as it is made, unless it is unused and has the right one."""
        worker = self._worker
        is_fresh = not self._has_been_seeded and seeds[0] == seeding.env_seed(worker.setup.seed, self._indices[0], 0)
        if worker.simulator.takes_seed and not is_fresh:
            worker.make_simulator(seeds[0])
        self._has_been_seeded = True

    def reset(self, seeds: Sequence[int] | None, options: Payload | None) -> list[np.ndarray]:
        """Resets the simulator, and returns the observations."""
        worker = self._worker
        with user_code(self._indices[0], "in reset"):
            seed = None if seeds is None else seeds[0]
            observations, info = worker.simulator.reset(seed=seed, options=worker.unpack_options(options))
            parts = worker.flat_spaces[0].fit(observations, "The simulator's observations", (self._count,))
        self._sources = worker.entries[self._indices[0]].scores
        resetting = np.zeros(self._count, bool)
        self._state = SimulatorState(worker.simulator, self._indices, self._sources, resetting, info)
        self._totals = np.zeros(self._count)
        self._lengths = np.zeros(self._count)
        self._points = np.zeros(self._count)
        self._game_lengths = np.zeros(self._count)
        self._scorekeeper = Scorekeeper(self._sources.recorders, all_record=self._sources.has_hidden_recorder)
        return [part.copy() for part in parts]

    def update(self) -> None:
        """A simulator holds its own state, so it is always up to date."""

    def compile(self) -> CompileResult | None:
        """A simulator is never compiled."""
        return None

    def begin(self, plan: Plan, steps: int, group: range, current: list[np.ndarray]) -> tuple[Stepper, FinishRun]:
        """Begins a run of all envs, whose `current` observations are given."""
        parts = wiring.stepper_parts(self._worker)
        # At worst, every real step ends an episode and is followed by a reset.
        buffer = RolloutBuffer(parts.observations, 2 * steps + 1, current)
        stepper = BatchedEnvStepper(parts, self._state, buffer, wanted=steps)
        return stepper, partial(self._fragment, stepper)

    def _fragment(self, stepper: BatchedEnvStepper, run: PlayedRun) -> Fragment:
        """Gives each env's first real transitions."""
        buffer = stepper.buffer
        self._worker.stats.completed -= (run.steps - stepper.wanted) * self._count
        is_real = ~stepper.is_reset(run.steps)
        columns = np.arange(self._count)
        # For each env, these are the numbers of the simulator's steps that go into the batch.
        source_steps = np.argsort(~is_real, axis=0, kind="stable")[: stepper.wanted]
        if len(source_steps) < stepper.wanted or not is_real[source_steps[-1], columns].all():
            raise RuntimeError("The simulator ends an episode in the step that resets it. Check its autoreset_mode.")

        def delivered(array: np.ndarray) -> np.ndarray:
            return array[source_steps, columns]

        flags = np.stack([delivered(each) for each in buffer.flags])
        run.mark_first(flags)
        # Where surplus steps were discarded, the next batch doesn't continue this one.
        run.first[source_steps[-1] < run.steps - 1] = True
        finals = run.finals
        if not len(finals.steps):  # With NEXT_STEP, an episode's last observation is still in the buffer.
            steps, envs = np.divmod(np.flatnonzero(flags[0] | flags[1]), self._count)
            rows = source_steps[steps, envs] + 1
            finals = FinalObservations(steps, envs, [array[rows, envs] for array in buffer.observations])
        with_successor = np.concatenate([source_steps, source_steps[-1:] + 1])
        episodes, scored = self._ended_episodes(stepper, is_real)
        return Fragment(
            observations=[array[with_successor, columns] for array in buffer.observations],
            finals=finals,
            actions=list(map(delivered, run.actions)),
            rewards=delivered(stepper.rewards),
            flags=flags,
            extras=map_nested(delivered, run.extras),
            infos=BatchedInfos(stepper.infos, source_steps),
            ended_episodes=episodes,
            alive=rows_with_a_turn(stepper.infos, source_steps, flags[0] | flags[1]),
            games=self._games(stepper, scored),
        )

    def _ended_episodes(self, stepper: BatchedEnvStepper, is_real: np.ndarray) -> tuple[EndedEpisodes, EndedEpisodes]:
        """The episodes that ended, also in the surplus: as the batch has them, and as `_games` takes them."""
        taken = len(is_real)
        flags = stepper.buffer.flags
        ended = (flags[0, :taken] | flags[1, :taken]) & is_real
        returns, self._totals = _sums_at_ends(np.where(is_real, stepper.rewards[:taken], 0), ended, self._totals)
        lengths, self._lengths = _sums_at_ends(is_real, ended, self._lengths)
        steps, envs = np.nonzero(ended)
        # In the batch, they are ordered by their env's own count of real steps.
        real_steps = (is_real.cumsum(0) - 1)[ended]
        order = np.lexsort((envs, real_steps))
        episodes = EndedEpisodes.of(
            steps=real_steps[order], envs=envs[order], returns=returns[ended][order], lengths=lengths[ended][order]
        )
        if stepper.points is None:
            return episodes, EndedEpisodes.of(steps=steps, envs=envs, returns=returns[ended], lengths=lengths[ended])
        return episodes, self._tapped_games(stepper.points[:taken], ended & ~stepper.lost_lives[:taken], is_real)

    def _tapped_games(self, points: np.ndarray, ended: np.ndarray, is_real: np.ndarray) -> EndedEpisodes:
        scores, self._points = _sums_at_ends(np.where(is_real, points, 0), ended, self._points)
        lengths, self._game_lengths = _sums_at_ends(is_real, ended, self._game_lengths)
        steps, envs = np.nonzero(ended)
        return EndedEpisodes.of(steps=steps, envs=envs, returns=scores[ended], lengths=lengths[ended])

    def _games(self, envs: BatchedEnvStepper, ended: EndedEpisodes) -> EndedGames | None:
        """`ended` counts the simulator's own steps, and has the scores as its returns."""
        outcomes = {t: _outcomes_in(envs.infos[t]) for t in set(ended.steps.tolist()) & envs.infos.keys()}

        def last_step(t: int, env: int) -> tuple[Any, bool]:
            info: dict[str, Any] = {}
            for batched in outcomes.get(t, ()):
                info |= unbatch(batched, env, self._count)
            return info, envs.buffer.flags[1, t, env]

        games = None
        if self._sources.recorders or self._sources.has_hidden_recorder or any(outcomes.values()):
            games = self._scorekeeper.games(range(self._count), ended, last_step)
        if games is None and envs.points is not None:
            return ended.as_games()
        return games


def _outcomes_in(info: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts of a batched info that tell how games went. With `SAME_STEP`, the envs' own are under "final_info"."""
    parts = [info, info["final_info"]] if isinstance(info.get("final_info"), dict) else [info]
    found = [{key: part[key] for key in _OUTCOME_KEYS if key in part} for part in parts]
    return [each for each in found if each]


def _sums_at_ends(values: np.ndarray, ended: np.ndarray, carried: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each episode's sum in the row where it ends, and each env's sum so far for its unfinished episode."""
    by_env = np.concatenate([carried[None], values, np.zeros((1, len(carried)))]).T
    is_last = np.concatenate([np.zeros((1, len(carried)), bool), ended, np.ones((1, len(carried)), bool)]).T
    lasts = np.flatnonzero(is_last)
    sums = np.zeros(by_env.shape)
    sums.flat[lasts] = np.add.reduceat(by_env.ravel(), np.concatenate([[0], lasts[:-1] + 1]))
    return sums.T[1:-1], sums[:, -1]
