"""What `collect` does in a worker, for every kind of env: it seeds and resets, makes a plan, and runs it."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from nbrollout.core import shortcuts
from nbrollout.data.fragment import Fragment
from nbrollout.envs import seeding
from nbrollout.envs.factories import split_evenly
from nbrollout.envs.group import user_code
from nbrollout.envs.seeding import SeedUse
from nbrollout.policy.acting.noise import EnvNoises, Noise, NoiseAhead
from nbrollout.policy.heads.config import HeadConfig
from nbrollout.rollout import wiring
from nbrollout.rollout.buffer import PlayedRun, write_leaves
from nbrollout.rollout.episodes import reuse
from nbrollout.rollout.plan import CompileResult, Plan, draws_noise_ahead, for_collect
from nbrollout.rollout.separate_envs import SeparateEnvs
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.serialization import Payload

_MANY_ROWS = 8192
_MANY_BYTES = 1 << 22
"""For more transitions or observations than these, the critic may take longer than a short `timeout` allows."""
_SALT_PER_REBUILD = 1 << 20
"""More than any number of restarts, so that restarts and rebuilds never give the same salt."""


class ResetState(NamedTuple):
    """Says when `collect`'s envs must be reset: a worker resets them whenever this differs from the last it got."""

    seed: int
    seed_count: int
    """How often a seed was given. It goes up even for the same seed, so that the envs start over."""
    restarts: tuple[int, ...]
    """Each worker's restarts when the seed was given. A later replacement needs other seeds, or would repeat data."""
    gaps: int
    """How many batches were lost since then. The envs are reset after each, without a new seed."""


class Collector:
    """Keeps what lasts from one `collect` to the next: observations, action noise and the policy's recurrent state.

    Those have a row for each column of the batch. A column is an env, or in a game, one agent of an env.
    """

    def __init__(self, worker: PoolWorkerState) -> None:
        self._worker = worker
        if worker.setup.is_batched:
            from nbrollout.rollout.simulator_envs import SimulatorEnvs

            self._envs: SimulatorEnvs | SeparateEnvs = SimulatorEnvs(worker)
        else:
            self._envs = SeparateEnvs(worker)
        self._columns = len(worker.setup.indices) * worker.columns_per_env
        self._reset_state: ResetState | None = None
        self._observations: list[np.ndarray] = []
        self._first = np.ones(self._columns, bool)
        self._noises = NoiseAhead([])
        self._noise_kind: Hashable = None
        self._state: list[np.ndarray] = []
        self._state_kind: Hashable = None
        """The network and the shapes that the recurrent state is for. It is None after a reset."""
        self._config: HeadConfig | None = None
        """The head's config that the noise and the recurrent state were last adapted to."""
        self._has_new_envs = False
        self._rebuilds = 0

    def forget_envs(self) -> None:
        """Notes that the envs were made again. They need new seeds, or they would repeat their earlier data."""
        self._has_new_envs = True
        self._rebuilds += 1

    def update_envs(self) -> None:
        """Brings the env objects up to date before the user's code sees them, if their state is kept elsewhere."""
        self._envs.update()

    def reset_if_needed(self, reset_state: ResetState, options: Payload | None) -> None:
        if reset_state == self._reset_state and not self._has_new_envs:
            return
        self.update_envs()
        worker = self._worker
        before = self._reset_state
        is_new_seed = before is None or before.seed_count != reset_state.seed_count
        if is_new_seed:
            self._rebuilds = 0
            is_remade_anyway = worker.setup.is_batched and worker.simulator.takes_seed
            if before is not None and not is_remade_anyway:
                reuse.renew_envs(worker)
        seeds = None
        if is_new_seed or self._has_new_envs:
            # The salt is 0 until a worker is replaced or its envs are rebuilt, and keeps those from repeating data.
            restarts = worker.context.restarts - reset_state.restarts[worker.context.index]
            seeds = self._seed(reset_state.seed, restarts + self._rebuilds * _SALT_PER_REBUILD)
        self._state_kind = None
        for noise in self._noises:
            noise.latest = None
        self._observations = self._envs.reset(seeds, options)
        self._reset_state = reset_state
        self._has_new_envs = False
        self._first = np.ones(self._columns, bool)

    def collect(self, steps: int) -> tuple[list[Fragment], Plan]:
        """Takes `steps` steps with every env. It returns their data, and the plan as it was really carried out."""
        worker = self._worker
        if worker.policy.config is not self._config or self._state_kind is None:
            self._follow(worker.policy.config)
        plan = for_collect(worker, steps, self._envs.compile())
        groups = [range(len(worker.setup.indices))]
        if plan.groups > 1:
            shortcuts.ENV_GROUPS.uses += 1
            groups = split_evenly(len(worker.setup.indices), plan.groups)
        fragments = []
        for group in groups:
            fragment, plan = self._collect_group(plan, steps, group)
            fragments.append(fragment)
        if plan.stepper == "compiled" and worker.programs and worker.programs.redos.fallback:
            # The envs have gone over to Python during this run.
            plan = for_collect(worker, steps, CompileResult(worker.programs.redos.fallback))
        return fragments, plan

    def _collect_group(self, plan: Plan, steps: int, group: range) -> tuple[Fragment, Plan]:
        worker = self._worker
        columns = slice(group.start * worker.columns_per_env, group.stop * worker.columns_per_env)
        current = self._observations if plan.groups == 1 else [part[columns] for part in self._observations]
        stepper, finish = self._envs.begin(plan, steps, group, current)
        state = [part[columns].copy() for part in self._state]
        noises: EnvNoises = self._noises
        if not draws_noise_ahead(plan):
            self._noises.rewind()
            noises = EnvNoises(self._noises[columns])
        with user_code("the policy", "as it was loaded"):
            actor = wiring.new_actor(worker, plan, stepper, noises, state)
        taken = wiring.run_loop(worker, plan, stepper, actor, counts_progress=True)
        if plan.actor == "in-place head" and actor.in_place is None:
            plan = plan.without_in_place()
        if plan.loop == "compiled" and worker.pace.fault:
            plan = plan._replace(loop="Python", why_not_compiled_loop=worker.pace.fault)

        buffer = stepper.buffer
        observations = [array[: taken + 1] for array in buffer.observations]
        finals = stepper.finals()
        for latest, part in zip(current, observations):
            latest[...] = part[-1]
        write_leaves(self._state, columns, actor.state)
        is_long = taken * buffer.envs > _MANY_ROWS or buffer.observations[0].nbytes > _MANY_BYTES
        is_slow = is_long and worker.policy.has_critic
        with worker.slow_section_if(is_slow), user_code("the policy", "after the last step"):
            extras = actor.extras(taken) | actor.values(observations, finals, taken)
        if stepper.mask_reader:
            extras |= stepper.mask_reader.extras(taken)
        return finish(PlayedRun(taken, actor.actions, extras, finals, self._first[columns])), plan

    def _seed(self, seed: int, salt: int) -> list[int]:
        """Seeds the action noise and all generators, and returns the seed for each env's next reset."""
        worker = self._worker
        indices = worker.setup.indices
        seeds = [seeding.env_seed(seed, index, salt) for index in indices]
        self._envs.prepare_for(seeds)
        columns = range(indices.start * worker.columns_per_env, indices.stop * worker.columns_per_env)
        self._noises = NoiseAhead([Noise(seeding.sequence(seed, SeedUse.NOISE, column, salt)) for column in columns])
        worker.global_rngs.seed(seeding.sequence(seed, SeedUse.GLOBALS, worker.context.index, salt))
        worker.policy_rngs.reseed(seeding.sequence(seed, SeedUse.POLICY_GENERATORS, worker.context.index, salt))
        for index, entry in worker.entries.items():
            entry.rngs.reseed(seeding.sequence(seed, SeedUse.ENV_GENERATORS, index, salt))
        return seeds

    def _follow(self, config: HeadConfig | None) -> None:
        """Adapts the noise and the recurrent state to a head that has changed, or to envs that were reset."""
        policy = self._worker.policy
        noise_kind = config.sampler.noise_kind if config else None
        if noise_kind != self._noise_kind:
            self._noise_kind = noise_kind
            self._noises.rewind()
            for noise in self._noises:
                noise.forget()
        # A new network, or a state of another shape, starts from the initial state.
        state_kind = (config.actor_id if config else None, *[part.shape for part in policy.initial_state(1)])
        if state_kind != self._state_kind:
            self._state_kind = state_kind
            self._state = policy.initial_state(self._columns)
        self._config = config
