"""Decides whether an env that has been played on is as good as a new one for a seeded episode.

An env may remember earlier episodes: the lives that are left, a count of resets, a level. So a used env is reset with
a seed that is kept for this, and its state is compared with that of a new env after the same reset. Plain attributes
that differ are put back as they were in the new env, and the comparison is made again. If the states still differ, envs
of that kind are made anew for each episode, which is always right and at worst slower.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
import numpy as np

from nbrollout.core.task import UserCodeError
from nbrollout.envs import api_checks, env_state, seeding
from nbrollout.envs.env_state import OwnGenerator
from nbrollout.envs.group import EnvEntry, close_quietly
from nbrollout.envs.layers import resets_itself
from nbrollout.envs.monitor_files import LogUse
from nbrollout.envs.saved_fields import Field
from nbrollout.envs.seeding import SeedUse
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.serialization import RngRegistry

_PROBE_SEED = 1_234_567_891
_PROBE_SEQUENCE = np.random.SeedSequence(_PROBE_SEED)


@dataclass
class _Reference:
    """What is known of one kind of env."""

    state: bytes | None
    """That of a new env after the probing reset. It is None once envs of this kind are known to remember."""
    field_states: dict[Field, bytes | None]
    draws_elsewhere: bool
    """Whether its reset draws from shared generators or from its spaces. Seeding those takes longer than the rest."""
    leftovers: set[Field] = field(default_factory=set)
    """Attributes that its reset doesn't put back, such as a count of episodes or the last action."""


class ReuseCheck:
    """Compares used envs with new ones. It draws from the worker's generators, so the caller must not need those."""

    def __init__(self, worker: PoolWorkerState) -> None:
        self._worker = worker
        self._references: dict[Hashable, _Reference] = {}

    def remembers(self, kind: Hashable) -> bool:
        """Whether envs of this kind are already known to remember earlier episodes."""
        return kind in self._references and self._references[kind].state is None

    def is_as_new(self, entry: EnvEntry, kind: Hashable, build: Callable[[], EnvEntry]) -> bool:
        """`kind` is equal for envs that were the same when they were new, and `build` makes such an env."""
        if kind not in self._references:
            new = build()
            try:
                self._seed_shared_generators(new)
                seed_generators(new.generators, _PROBE_SEED)
                before = self._shared_state(new)
                state = self._probe(new, seeds_everything=False)
                reference = _Reference(state, _field_states(new), self._shared_state(new) != before)
                # The episode's own reset will follow the probing one, so a second reset must give the same state.
                self._renew(new, reference)
            finally:
                close_quietly(new.env)
            self._references[kind] = reference
        return self._renew(entry, self._references[kind])

    def _renew(self, entry: EnvEntry, reference: _Reference) -> bool:
        """Makes the env as good as new, or else notes that its kind can't be. It returns whether it succeeded."""
        while reference.state is not None:
            _restore(entry, reference.leftovers)
            if self._probe(entry, seeds_everything=reference.draws_elsewhere) == reference.state:
                _restore(entry, reference.leftovers)
                return True
            states = _field_states(entry)
            expected = reference.field_states
            differing = {each for each in states.keys() | expected.keys() if states.get(each) != expected.get(each)}
            if differing <= reference.leftovers:
                reference.state = None
            reference.leftovers |= differing
        return False

    def _env_rngs(self, entry: EnvEntry) -> list[RngRegistry]:
        """A class exists once per process, so an env may use the generators of the one that first loaded it."""
        return [each.rngs for each in (*self._worker.entries.values(), entry)]

    def _seed_shared_generators(self, entry: EnvEntry) -> None:
        self._worker.global_rngs.seed(_PROBE_SEQUENCE)
        for rngs in self._env_rngs(entry):
            rngs.reseed(_PROBE_SEQUENCE)
        seeding.seed_spaces(entry.env, _PROBE_SEED)

    def _shared_state(self, entry: EnvEntry) -> tuple[bytes, list[object]]:
        inner = getattr(entry.env, "unwrapped", entry.env)
        spaces = [getattr(inner, name, None) for name in ("action_space", "observation_space")]
        of_spaces = [state for space in spaces for state in _generator_states(space)]
        return self._worker.global_rngs.fingerprint(self._env_rngs(entry)), of_spaces

    def _probe(self, entry: EnvEntry, *, seeds_everything: bool) -> bytes | None:
        self._worker.heartbeat()
        if seeds_everything:
            self._seed_shared_generators(entry)
        seed_generators(entry.generators, _PROBE_SEED)
        try:
            seeding.seed_np_random(entry.env, _PROBE_SEED, entry.last_seed)
            entry.last_seed = _PROBE_SEED
            observation, _ = api_checks.reset_with_seed(entry.env, _PROBE_SEED)
        except Exception:  # Its reset may need options. If it is at fault, the episode's own reset will say so.
            return None
        # A normalised observation depends on statistics that only the used env has been given.
        return env_state.fingerprint((entry.env, None if entry.statistics else observation), entry.generators)


def _generator_states(space: object) -> list[object]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space
        return [state for part in parts for state in _generator_states(part)]
    return [space.np_random.bit_generator.state] if isinstance(space, gym.Space) else []


def _field_states(entry: EnvEntry) -> dict[Field, bytes | None]:
    return {} if entry.plain_fields is None else entry.plain_fields.states()


def _restore(entry: EnvEntry, fields: set[Field]) -> None:
    if entry.plain_fields is not None:
        entry.plain_fields.restore(fields)


def seed_generators(generators: Sequence[OwnGenerator], seed: int) -> None:
    """Seeds generators that an env made for itself. Otherwise every new copy of it would play the same episode."""
    for number, generator in enumerate(generators):
        env_state.reseed(generator, seeding.sequence(seed, SeedUse.OWN_GENERATORS, number))


def renew_envs(worker: PoolWorkerState) -> None:
    """Makes those of `collect`'s envs again that remember earlier episodes. Their running statistics carry over."""
    suspects = [entry for entry in worker.entries.values() if not resets_itself(entry.env)]
    if not suspects:
        return
    statistics = worker.read_statistics()
    check = ReuseCheck(worker)
    for entry in suspects:
        kind = worker.recipe.identity(entry.index), entry.index if entry.is_unique else None
        try:
            is_as_new = check.is_as_new(
                entry, kind, partial(worker.build_own, entry.index, worker.changes, LogUse.DISCARD)
            )
        except UserCodeError:  # Perhaps only one such env can be open at a time.
            is_as_new = False
        if not is_as_new:
            close_quietly(entry.env)
            worker.entries[entry.index] = worker.build_own(entry.index, worker.changes, LogUse.CONTINUE)
    worker.restore_statistics(statistics)
