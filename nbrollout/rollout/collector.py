"""What `collect` does in a worker, for ordinary envs and batched simulators alike."""

import abc
from typing import Any, NamedTuple

import numpy as np

from nbrollout.data.fragment import FinalObservations, Fragment
from nbrollout.envs import seeding
from nbrollout.envs.group import user_code
from nbrollout.envs.seeding import SeedUse
from nbrollout.policy.actors import Actor
from nbrollout.policy.head_config import HeadConfig
from nbrollout.policy.noise import Noise, NoiseAhead
from nbrollout.rollout import loop
from nbrollout.rollout.buffer import write_leaves
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.serialization import Payload

_MANY_ROWS = 8192
"""For more transitions than this, the critic may take longer than a short `timeout` allows."""
_UNKNOWN = object()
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


class Collector(abc.ABC):
    """Keeps what lasts from one `collect` to the next: observations, action noise and the policy's recurrent state."""

    def __init__(self, worker: PoolWorkerState) -> None:
        self._worker, self._stats, self._count = (
            worker,
            worker.stats,
            len(worker.setup.indices) * worker.columns_per_env,
        )
        """The number of columns. In a game, each agent has one."""
        self._flat_space = worker.flat_spaces[0]
        self._reset_state: ResetState | None = None
        self._observations = self._flat_space.empty(self._count)
        self._first = np.ones(self._count, bool)
        self._noises: list[Noise] = []
        self._noise_form: Any = None
        self._noise_ahead: NoiseAhead | None = None
        self._config: Any = _UNKNOWN
        """The head's config that the noise and the recurrent state were last adapted to."""
        self._recurrent_state: tuple[Any, list[np.ndarray]] = None, []
        self._has_new_envs, self._rebuilds = False, 0

    def forget_envs(self) -> None:
        """Notes that the envs were made again. They need new seeds, or they would repeat their earlier data."""
        self._has_new_envs = True
        self._rebuilds += 1

    def update_envs(self) -> None:  # noqa: B027
        """Brings the env objects up to date before the user's code sees them, if their state is kept elsewhere."""

    def reset_if_needed(self, reset_state: ResetState, options: Payload | None) -> None:
        if reset_state == self._reset_state and not self._has_new_envs:
            return
        self.update_envs()
        context, before = self._worker.context, self._reset_state
        seeds: list[Any] = [None] * len(self._worker.setup.indices)
        if is_new_seed := before is None or before.seed_count != reset_state.seed_count:
            self._rebuilds = 0
        if is_new_seed or self._has_new_envs:
            # The salt is 0 until a worker is replaced or its envs are rebuilt, and keeps those from repeating data.
            salt = context.restarts - reset_state.restarts[context.index] + self._rebuilds * _SALT_PER_REBUILD
            seeds = self._seed(reset_state.seed, salt)
        self._config = _UNKNOWN
        self._reset_envs(seeds, options)
        self._reset_state, self._recurrent_state, self._has_new_envs = reset_state, (None, []), False
        self._first = np.ones(self._count, bool)

    @abc.abstractmethod
    def collect(self, steps: int) -> list[Fragment]:
        """Takes `steps` steps with every env."""

    @abc.abstractmethod
    def _reset_envs(self, seeds: list[Any], options: Payload | None) -> None:
        """Resets every env, with its seed unless that is None, and keeps the observations."""

    def _seed(self, seed: int, salt: int) -> list[int]:
        """Seeds the action noise and all generators, and returns the seed for each env's next reset."""
        worker, indices = self._worker, self._worker.setup.indices
        columns = range(indices.start * worker.columns_per_env, indices.stop * worker.columns_per_env)
        self._noises = [Noise(seeding.sequence(seed, SeedUse.NOISE, column, salt)) for column in columns]
        self._noise_ahead = None
        worker.global_rngs.seed(seeding.sequence(seed, SeedUse.GLOBALS, worker.context.index, salt))
        worker.policy_rngs.reseed(seeding.sequence(seed, SeedUse.POLICY_GENERATORS, worker.context.index, salt))
        for index, entry in worker.entries.items():
            entry.rngs.reseed(seeding.sequence(seed, SeedUse.ENV_GENERATORS, index, salt))
        return [seeding.env_seed(seed, index, salt) for index in indices]

    def _run(
        self, envs: loop.EnvStepper, max_steps: int, columns: slice
    ) -> tuple[int, Actor, FinalObservations, dict[str, Any]]:
        """Runs the loop on these `columns` of the envs. It returns the steps taken, the actor, finals and extras."""
        policy, buffer = self._worker.policy, envs.buffer
        if policy.config is not self._config:
            self._follow(policy.config)
        state = [part[columns].copy() for part in self._recurrent_state[1]]
        with user_code("the policy", "as it was loaded"):
            actor = policy.actor(self._noises[columns], max_steps, state, with_critic=True)
        if (ahead := self._noise_ahead) is not None:
            if buffer.envs == self._count and ahead.is_worth_it(max_steps):
                actor.noise_ahead = ahead
            else:
                ahead.rewind()
        steps = self._loop(envs, actor, max_steps)
        observations, finals = [array[: steps + 1] for array in buffer.observations], envs.finals()
        for current, part in zip(self._observations, observations):
            current[columns] = part[-1]
        write_leaves(self._recurrent_state[1], columns, actor.state)
        is_long = steps * buffer.envs > _MANY_ROWS or buffer.observations[0].nbytes > 1 << 22
        with self._worker.slow_section_if(is_long), user_code("the policy", "after the last step"):
            extras = actor.extras(steps) | actor.values(observations, finals, steps)
        return steps, actor, finals, extras | (envs.mask_reader.extras(steps) if envs.mask_reader else {})

    def _follow(self, config: HeadConfig | None) -> None:
        """Adapts the noise and the recurrent state to a head that has changed, or to envs that were reset."""
        policy, sampler = self._worker.policy, config.sampler if config else None
        noise_form = sampler and (type(sampler), sampler.noise_width, getattr(sampler, "from_logits", None))
        if noise_form != self._noise_form:  # Noise that was drawn ahead for another type of head is of no use.
            if self._noise_ahead is not None:
                self._noise_ahead.rewind()
            self._noise_form, self._noise_ahead = noise_form, None
            for noise in self._noises:
                noise.forget()
        if self._noise_ahead is None and sampler and sampler.noise_width and not self._worker.setup.is_batched:
            self._noise_ahead = NoiseAhead(self._noises, sampler)
        # A new network, or a state of another shape, starts from the initial state.
        state_key = config and config.actor_id, [part.shape for part in policy.initial_state(1)]
        if state_key != self._recurrent_state[0]:
            self._recurrent_state = state_key, policy.initial_state(self._count)
        self._config = config

    def _loop(self, envs: loop.EnvStepper, actor: Actor, max_steps: int) -> int:
        return loop.run(envs, actor, max_steps, self._stats, counts_progress=True)

    def _mark_first(self, flags: np.ndarray, columns: slice, alive: np.ndarray | None = None) -> None:
        """Fills in `first`, the third of the flags, which is true in the first step after an episode's end."""
        ended = flags[0] | flags[1] if alive is None else flags[0] | flags[1] | ~alive
        flags[2, 0], flags[2, 1:] = self._first[columns], ended[:-1]
        self._first[columns] = ended[-1]
        if alive is not None:
            flags[2] &= alive
