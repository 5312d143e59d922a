"""The act/step loop in a worker. `collect`, `stream`, `episodes` and `evaluate` all run it, on every backend."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from nbrollout.data.fragment import FinalObservations
from nbrollout.policy.actors import Actor
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.rollout.masks import MaskReader
from nbrollout.task import UserCodeError, WorkerStats


class EnvStepper(Protocol):
    """Envs that are stepped together, and write what they return into a buffer."""

    buffer: RolloutBuffer
    running: int
    """How many envs the next step will move."""
    is_finished: bool

    @property
    def mask_reader(self) -> MaskReader | None:
        """What fills in the legal actions before each step, if the policy has a mask."""

    def step(self, actions: list[np.ndarray], t: int) -> Any:
        """Steps with one array per leaf of the action space. It returns the envs that were reset, or None."""

    def finals(self) -> FinalObservations:
        """The last observations of the episodes that were followed by a reset."""

    def idle(self) -> Sequence[int]:
        """The envs that still show their episode's last observation, and won't use the next action."""


def run(
    envs: EnvStepper, actor: Actor, max_steps: int, stats: WorkerStats, *, counts_progress: bool, start: int = 0
) -> int:
    """Acts and steps until the stepper is finished or `max_steps` is reached, and returns the number of steps."""
    act, step, observations = actor.act, envs.step, envs.buffer.observations
    actor.idle_envs, actor.masks = envs.idle, envs.mask_reader.masks if envs.mask_reader else None
    only = observations[0] if len(observations) == 1 else None
    stepped = perf_counter()
    for t in range(start, max_steps):
        stats.heartbeat += 1
        try:
            actions = act([only[t]] if only is not None else [array[t] for array in observations], t)
        except (Exception, SystemExit) as error:
            raise UserCodeError("the policy", f"at step {t}" if counts_progress else "during an episode") from error
        acted = perf_counter()
        stats.model_seconds += acted - stepped
        running = envs.running
        if (restarted := step(actions, t)) is not None:
            actor.restart(restarted)
        stepped = perf_counter()
        stats.work_seconds += stepped - acted
        stats.completed += running
        if counts_progress:
            stats.done += running
        if envs.is_finished:
            return t + 1
    return max_steps
