"""`collect`, as one worker does it."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.envs import seeding
from nbrollout.envs.batched import BatchedEnvStepper
from nbrollout.envs.group import shares, user_code
from nbrollout.envs.infos import InfoColumns, VectorInfos
from nbrollout.envs.seeding import SeedUse
from nbrollout.policy.actors import Actor
from nbrollout.policy.noise import Noise
from nbrollout.rollout import loop
from nbrollout.rollout.buffer import EndedEpisodes, FinalObservations, Fragment, RolloutBuffer
from nbrollout.rollout.serial import EnvEpisode, SerialEnvStepper
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.spaces import map_nested
from nbrollout.task import UserCodeError

_QUICKLY_FINISHED_ROWS = 8192
_ENVS_IN_CACHE, _STEPS_WORTH_A_TURN = 40, 16
_MORE_THAN_ANY_RESTARTS = 1 << 20


@dataclass(frozen=True)
class ResetState:
    """Where the notebook takes the envs to be. A worker that was on another course starts new episodes."""

    seed: int
    seedings: int
    restarts: tuple[int, ...]
    """Each worker's count when that seed was given. A later replacement must not replay its forerunner's data."""
    breaks: int


class Collector:
    def __init__(self, worker: PoolWorkerState) -> None:
        self._worker, self._stats, self._count = worker, worker.context.stats, len(worker.setup.indices)
        self._flat_space = worker.flat_spaces[0]
        self._reset_state: ResetState | None = None
        self._current = self._flat_space.empty(self._count)
        self._first = np.ones(self._count, bool)
        self._noises: list[Noise] = []
        self._noise_kind: Any = None
        self._state: tuple[Any, list[np.ndarray]] = None, []
        self._has_new_envs, self._remakes = False, 0

    def forget_envs(self) -> None:
        """The envs are made again. They need seeds, and other ones than before, or they would repeat their data."""
        self._has_new_envs = True
        self._remakes += 1

    def follow(self, reset_state: ResetState) -> None:
        if reset_state == self._reset_state and not self._has_new_envs:
            return
        worker, context, before = self._worker, self._worker.context, self._reset_state
        seeds: list[Any] = [None] * self._count
        if is_new_seed := before is None or before.seedings != reset_state.seedings:
            self._remakes = 0
        if is_new_seed or self._has_new_envs:
            salt = context.restarts - reset_state.restarts[context.index] + self._remakes * _MORE_THAN_ANY_RESTARTS
            indices = worker.setup.indices
            seeds = [seeding.env_seed(reset_state.seed, index, salt) for index in indices]
            self._prepare(seeds[0])
            self._noises = [Noise(seeding.sequence(reset_state.seed, SeedUse.NOISE, index, salt)) for index in indices]
            worker.group.globals.seed(seeding.sequence(reset_state.seed, SeedUse.GLOBALS, context.index, salt))
            worker.policy_rngs.reseed(
                seeding.sequence(reset_state.seed, SeedUse.POLICY_GENERATORS, context.index, salt)
            )
            for index, entry in worker.group.entries.items():
                entry.rngs.reseed(seeding.sequence(reset_state.seed, SeedUse.ENV_GENERATORS, index, salt))
        self._begin(seeds)
        self._reset_state, self._state, self._has_new_envs = reset_state, (None, []), False
        self._first = np.ones(self._count, bool)

    def collect(self, steps: int) -> list[Fragment]:
        raise NotImplementedError

    def _prepare(self, seed: int) -> None:
        pass

    def _begin(self, seeds: list[Any]) -> None:
        raise NotImplementedError

    def _run(
        self, envs: loop.EnvStepper, most_steps: int, span: slice
    ) -> tuple[int, Actor, FinalObservations, dict[str, Any]]:
        """`envs` are that span of this worker's."""
        policy, buffer = self._worker.policy, envs.buffer
        config, initial = policy.config, policy.initial_state(1)
        owner = config and config.actor_id, [part.shape for part in initial]
        kind = config and (
            type(config.sampler),
            config.sampler.noise_width,
            getattr(config.sampler, "from_logits", None),
        )
        if kind != self._noise_kind:
            self._noise_kind = kind
            for noise in self._noises:
                noise.forget()
        if owner != self._state[0]:
            self._state = owner, policy.initial_state(self._count)
        state = [part[span].copy() for part in self._state[1]]
        with _blamed_on_the_policy("as it was loaded"):
            actor = policy.actor(self._noises[span], most_steps, state, with_critic=True)
        steps = loop.run(envs, actor, most_steps, self._stats, counts_progress=True)
        for kept, part in zip([*self._current, *self._state[1]], [*buffer.row(steps), *actor.state]):
            kept[span] = part
        finals = buffer.finals()
        is_long = steps * buffer.envs > _QUICKLY_FINISHED_ROWS or buffer.observations[0].nbytes > 1 << 22
        with (
            self._stats.slow_section() if is_long else contextlib.nullcontext(),
            _blamed_on_the_policy("after the last step"),
        ):
            observations = [record[: steps + 1] for record in buffer.observations]
            return steps, actor, finals, actor.extras(steps) | actor.values(observations, finals, steps)

    def _mark_first(self, flags: np.ndarray, span: slice) -> None:
        ended = flags[0] | flags[1]
        flags[2, 0], flags[2, 1:] = self._first[span], ended[:-1]
        self._first[span] = ended[-1]


@contextlib.contextmanager
def _blamed_on_the_policy(when: str) -> Any:
    try:
        yield
    except Exception as error:
        raise UserCodeError("the policy", when) from error


class SerialCollector(Collector):
    def _begin(self, seeds: list[Any]) -> None:
        self._lanes = [EnvEpisode(entry.env, index) for index, entry in self._worker.group.entries.items()]
        for at, (lane, seed) in enumerate(zip(self._lanes, seeds)):
            self._stats.heartbeat += 1
            if seed is not None:
                seeding.seed_spaces(lane.env, seed)
            for record, part in zip(self._current, lane.begin(self._flat_space, seed)):
                record[at] = part

    def collect(self, steps: int) -> list[Fragment]:
        """Hundreds of envs don't fit in the CPU's cache, so they take all their steps a few dozen at a time."""
        may_split = self._worker.policy.is_batch_invariant and steps >= _STEPS_WORTH_A_TURN
        turns = shares(self._count, -(-self._count // _ENVS_IN_CACHE) if may_split else 1)
        return [self._fragment(steps, slice(turn.start, turn.stop)) for turn in turns]

    def _fragment(self, steps: int, span: slice) -> Fragment:
        buffer = RolloutBuffer(self._flat_space, steps, [part[span] for part in self._current])
        lanes = SerialEnvStepper(self._lanes[span], buffer, self._worker.flat_spaces, self._stats, autoreset=True)
        _, actor, finals, extras = self._run(lanes, steps, span)
        self._mark_first(buffer.flags, span)
        ended = np.array(lanes.outcomes, np.float64).reshape(-1, 4).T
        outcomes = EndedEpisodes(finals.steps, finals.envs, ended[2], ended[3].astype(np.int64))
        infos = InfoColumns.of(lanes.info_positions, lanes.infos)
        return Fragment(
            buffer.observations, finals, actor.actions, lanes.finish(steps), buffer.flags, extras, infos, outcomes
        )


class BatchedCollector(Collector):
    """Envs that spend steps on resets fall behind the others, whose surplus is discarded."""

    _is_used = False

    @property
    def _simulator(self) -> Any:
        return next(iter(self._worker.group.entries.values())).env

    def _prepare(self, seed: int) -> None:
        setup = self._worker.setup
        is_as_made = not self._is_used and seed == seeding.env_seed(setup.seed, setup.indices[0], 0)
        if self._simulator.takes_seed and not is_as_made:
            self._worker.make_simulator(seed)
        self._is_used = True

    def _begin(self, seeds: list[Any]) -> None:
        with user_code(self._worker.setup.indices[0], "in reset"):
            observations, _ = self._simulator.reset(seed=seeds[0])
            parts = self._flat_space.fit(observations, "The simulator's observations", (self._count,))
        self._current = [part.copy() for part in parts]
        self._resetting = np.zeros(self._count, bool)
        self._totals, self._lengths = np.zeros(self._count), np.zeros(self._count)

    def collect(self, steps: int) -> list[Fragment]:
        return [self._fragment(steps)]

    def _fragment(self, steps: int) -> Fragment:
        worker, most_steps = self._worker, 2 * steps + 1
        buffer = RolloutBuffer(self._flat_space, most_steps, self._current)
        envs = BatchedEnvStepper(
            self._simulator,
            buffer,
            worker.flat_spaces,
            self._stats,
            indices=worker.setup.indices,
            wanted=steps,
            resetting=self._resetting,
        )
        taken, actor, finals, extras = self._run(envs, most_steps, slice(None))
        self._stats.completed -= (taken - steps) * self._count
        self._resetting = envs.resetting
        is_real, columns = ~envs.is_reset(taken), np.arange(self._count)
        chosen = np.argsort(~is_real, axis=0, kind="stable")[:steps]
        if len(chosen) < steps or not is_real[chosen[-1], columns].all():
            raise RuntimeError("The simulator ends an episode in the step that resets it. Check its autoreset_mode.")

        def delivered(record: np.ndarray) -> np.ndarray:
            return record[chosen, columns]

        flags = np.stack([delivered(each) for each in buffer.flags])
        self._mark_first(flags, slice(None))
        self._first = self._first | (chosen[-1] < taken - 1)
        ends = when, who = np.divmod(np.flatnonzero(flags[0] | flags[1]), self._count)
        if not len(finals.steps):
            finals = FinalObservations(when, who, [record[chosen[ends] + 1, who] for record in buffer.observations])
        with_successor = np.concatenate([chosen, chosen[-1:] + 1])
        ended = (buffer.flags[0, :taken] | buffer.flags[1, :taken]) & is_real
        returns, self._totals = _sums_at_ends(np.where(is_real, envs.rewards[:taken], 0), ended, self._totals)
        lengths, self._lengths = _sums_at_ends(is_real, ended, self._lengths)
        return Fragment(
            [record[with_successor, columns] for record in buffer.observations],
            finals,
            list(map(delivered, actor.actions)),
            delivered(envs.rewards),
            flags,
            map_nested(delivered, extras),
            VectorInfos(envs.infos, chosen),
            EndedEpisodes(when, who, delivered(returns)[ends], delivered(lengths)[ends].astype(np.int64)),
        )


def _sums_at_ends(values: np.ndarray, ended: np.ndarray, carried: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's sum in the row where it ends; and, per env, the sum so far of the one that is under way."""
    by_env = np.concatenate([carried[None], values, np.zeros((1, len(carried)))]).T
    is_last = np.concatenate([np.zeros((1, len(carried)), bool), ended, np.ones((1, len(carried)), bool)]).T
    lasts = np.flatnonzero(is_last)
    sums = np.zeros(by_env.shape)
    sums.flat[lasts] = np.add.reduceat(by_env.ravel(), np.concatenate([[0], lasts[:-1] + 1]))
    return sums.T[1:-1], sums[:, -1]
