"""`collect`, as one worker does it."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.place import Blame
from nbrollout.policy.actors import Actor
from nbrollout.policy.noise import Noise
from nbrollout.rollout import loop, seeding
from nbrollout.rollout.group import blamed, shares
from nbrollout.rollout.infos import Columns, VectorInfos
from nbrollout.rollout.lanes import Lane, Lanes
from nbrollout.rollout.seeding import Use
from nbrollout.rollout.simulator import SimulatorSteps
from nbrollout.rollout.site import Site
from nbrollout.rollout.tape import Finals, Outcomes, Piece, Tape
from nbrollout.spaces import map_nested

_QUICKLY_FINISHED_ROWS = 8192
_ENVS_IN_CACHE, _STEPS_WORTH_A_TURN = 40, 16
_MORE_THAN_ANY_RESTARTS = 1 << 20


@dataclass(frozen=True)
class Course:
    """Where the notebook takes the envs to be. A worker that was on another course starts new episodes."""

    seed: int
    seedings: int
    restarts: tuple[int, ...]
    """Each worker's count when that seed was given. A later replacement must not replay its forerunner's data."""
    breaks: int


class Collector:
    def __init__(self, site: Site) -> None:
        self._site, self._meter, self._count = site, site.place.meter, len(site.setup.indices)
        self._layout = site.layouts[0]
        self._course: Course | None = None
        self._current = self._layout.empty(self._count)
        self._first = np.ones(self._count, bool)
        self._noises: list[Noise] = []
        self._noise_kind: Any = None
        self._state: tuple[Any, list[np.ndarray]] = None, []
        self._has_new_envs, self._remakes = False, 0

    def forget_envs(self) -> None:
        """The envs are made again. They need seeds, and other ones than before, or they would repeat their data."""
        self._has_new_envs = True
        self._remakes += 1

    def follow(self, course: Course) -> None:
        if course == self._course and not self._has_new_envs:
            return
        site, place, before = self._site, self._site.place, self._course
        seeds: list[Any] = [None] * self._count
        if is_new_seed := before is None or before.seedings != course.seedings:
            self._remakes = 0
        if is_new_seed or self._has_new_envs:
            salt = place.restarts - course.restarts[place.index] + self._remakes * _MORE_THAN_ANY_RESTARTS
            indices = site.setup.indices
            seeds = [seeding.env_seed(course.seed, index, salt) for index in indices]
            self._prepare(seeds[0])
            self._noises = [Noise(seeding.sequence(course.seed, Use.NOISE, index, salt)) for index in indices]
            site.group.globals.seed(seeding.sequence(course.seed, Use.GLOBALS, place.index, salt))
            site.policy_streams.reseed(seeding.sequence(course.seed, Use.POLICY_GENERATORS, place.index, salt))
            for index, member in site.group.members.items():
                member.streams.reseed(seeding.sequence(course.seed, Use.ENV_GENERATORS, index, salt))
        self._begin(seeds)
        self._course, self._state, self._has_new_envs = course, (None, []), False
        self._first = np.ones(self._count, bool)

    def collect(self, steps: int) -> list[Piece]:
        raise NotImplementedError

    def _prepare(self, seed: int) -> None:
        pass

    def _begin(self, seeds: list[Any]) -> None:
        raise NotImplementedError

    def _run(self, envs: loop.Stepper, most_steps: int, span: slice) -> tuple[int, Actor, Finals, dict[str, Any]]:
        """`envs` are that span of this worker's."""
        policy, tape = self._site.policy, envs.tape
        plan, initial = policy.plan, policy.initial_state(1)
        owner = plan and plan.actor_id, [part.shape for part in initial]
        kind = plan and (type(plan.sampler), plan.sampler.noise_width, getattr(plan.sampler, "from_logits", None))
        if kind != self._noise_kind:
            self._noise_kind = kind
            for noise in self._noises:
                noise.forget()
        if owner != self._state[0]:
            self._state = owner, policy.initial_state(self._count)
        state = [part[span].copy() for part in self._state[1]]
        with _blamed_on_the_policy("as it was loaded"):
            actor = policy.actor(self._noises[span], most_steps, state, with_critic=True)
        steps = loop.run(envs, actor, most_steps, self._meter, counts_progress=True)
        for kept, part in zip([*self._current, *self._state[1]], [*tape.row(steps), *actor.state]):
            kept[span] = part
        finals = tape.finals()
        is_long = steps * tape.envs > _QUICKLY_FINISHED_ROWS or tape.observations[0].nbytes > 1 << 22
        with (
            self._meter.patient() if is_long else contextlib.nullcontext(),
            _blamed_on_the_policy("after the last step"),
        ):
            observations = [record[: steps + 1] for record in tape.observations]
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
        raise Blame("the policy", when) from error


class LaneCollector(Collector):
    def _begin(self, seeds: list[Any]) -> None:
        self._lanes = [Lane(member.env, index) for index, member in self._site.group.members.items()]
        for at, (lane, seed) in enumerate(zip(self._lanes, seeds)):
            self._meter.beat += 1
            if seed is not None:
                seeding.seed_spaces(lane.env, seed)
            for record, part in zip(self._current, lane.begin(self._layout, seed)):
                record[at] = part

    def collect(self, steps: int) -> list[Piece]:
        """Hundreds of envs don't fit in the CPU's cache, so they take all their steps a few dozen at a time."""
        may_split = self._site.policy.is_steady and steps >= _STEPS_WORTH_A_TURN
        turns = shares(self._count, -(-self._count // _ENVS_IN_CACHE) if may_split else 1)
        return [self._piece(steps, slice(turn.start, turn.stop)) for turn in turns]

    def _piece(self, steps: int, span: slice) -> Piece:
        tape = Tape(self._layout, steps, [part[span] for part in self._current])
        lanes = Lanes(self._lanes[span], tape, self._site.layouts, self._meter, carries_on=True)
        _, actor, finals, extras = self._run(lanes, steps, span)
        self._mark_first(tape.flags, span)
        ended = np.array(lanes.outcomes, np.float64).reshape(-1, 4).T
        outcomes = Outcomes(finals.steps, finals.envs, ended[2], ended[3].astype(np.int64))
        infos = Columns.of(lanes.info_positions, lanes.infos)
        return Piece(tape.observations, finals, actor.actions, lanes.finish(steps), tape.flags, extras, infos, outcomes)


class SimulatorCollector(Collector):
    """Envs that spend steps on resets fall behind the others, whose surplus is discarded."""

    _is_used = False

    @property
    def _simulator(self) -> Any:
        return next(iter(self._site.group.members.values())).env

    def _prepare(self, seed: int) -> None:
        setup = self._site.setup
        is_as_made = not self._is_used and seed == seeding.env_seed(setup.seed, setup.indices[0], 0)
        if self._simulator.takes_seed and not is_as_made:
            self._site.make_simulator(seed)
        self._is_used = True

    def _begin(self, seeds: list[Any]) -> None:
        with blamed(self._site.setup.indices[0], "in reset"):
            observations, _ = self._simulator.reset(seed=seeds[0])
            parts = self._layout.fit(observations, "The simulator's observations", (self._count,))
        self._current = [part.copy() for part in parts]
        self._resetting = np.zeros(self._count, bool)
        self._totals, self._lengths = np.zeros(self._count), np.zeros(self._count)

    def collect(self, steps: int) -> list[Piece]:
        return [self._piece(steps)]

    def _piece(self, steps: int) -> Piece:
        site, most_steps = self._site, 2 * steps + 1
        tape = Tape(self._layout, most_steps, self._current)
        envs = SimulatorSteps(
            self._simulator,
            tape,
            site.layouts,
            self._meter,
            indices=site.setup.indices,
            wanted=steps,
            resetting=self._resetting,
        )
        taken, actor, finals, extras = self._run(envs, most_steps, slice(None))
        self._meter.steps -= (taken - steps) * self._count
        self._resetting = envs.resetting
        is_real, columns = ~envs.is_reset(taken), np.arange(self._count)
        chosen = np.argsort(~is_real, axis=0, kind="stable")[:steps]
        if len(chosen) < steps or not is_real[chosen[-1], columns].all():
            raise RuntimeError("The simulator ends an episode in the step that resets it. Check its autoreset_mode.")

        def delivered(record: np.ndarray) -> np.ndarray:
            return record[chosen, columns]

        flags = np.stack([delivered(each) for each in tape.flags])
        self._mark_first(flags, slice(None))
        self._first = self._first | (chosen[-1] < taken - 1)
        ends = when, who = np.divmod(np.flatnonzero(flags[0] | flags[1]), self._count)
        if not len(finals.steps):
            finals = Finals(when, who, [record[chosen[ends] + 1, who] for record in tape.observations])
        with_successor = np.concatenate([chosen, chosen[-1:] + 1])
        ended = (tape.flags[0, :taken] | tape.flags[1, :taken]) & is_real
        returns, self._totals = _sums_at_ends(np.where(is_real, envs.rewards[:taken], 0), ended, self._totals)
        lengths, self._lengths = _sums_at_ends(is_real, ended, self._lengths)
        return Piece(
            [record[with_successor, columns] for record in tape.observations],
            finals,
            list(map(delivered, actor.actions)),
            delivered(envs.rewards),
            flags,
            map_nested(delivered, extras),
            VectorInfos(envs.infos, chosen),
            Outcomes(when, who, delivered(returns)[ends], delivered(lengths)[ends].astype(np.int64)),
        )


def _sums_at_ends(values: np.ndarray, ended: np.ndarray, carried: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's sum in the row where it ends; and, per env, the sum so far of the one that is under way."""
    by_env = np.concatenate([carried[None], values, np.zeros((1, len(carried)))]).T
    is_last = np.concatenate([np.zeros((1, len(carried)), bool), ended, np.ones((1, len(carried)), bool)]).T
    lasts = np.flatnonzero(is_last)
    sums = np.zeros(by_env.shape)
    sums.flat[lasts] = np.add.reduceat(by_env.ravel(), np.concatenate([[0], lasts[:-1] + 1]))
    return sums.T[1:-1], sums[:, -1]
