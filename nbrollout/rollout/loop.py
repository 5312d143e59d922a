"""The act/step loop in a worker. `collect`, `stream`, `episodes` and `evaluate` all run it, on every backend."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from nbrollout.policy.actors import Actor
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.spaces import FlatSpace
from nbrollout.task import UserCodeError, WorkerStats


class EnvStepper(Protocol):
    """Envs that are stepped together, and write what they return into a buffer."""

    buffer: RolloutBuffer
    running: int
    """How many envs the next step will move."""
    is_finished: bool

    def step(self, actions: list[np.ndarray], t: int) -> Any:
        """Steps with one array per leaf of the action space. It returns the envs that were reset, or None."""

    def idle(self) -> Sequence[int]:
        """The envs that still show their episode's last observation, and won't use the next action."""


def run(envs: EnvStepper, actor: Actor, max_steps: int, stats: WorkerStats, *, counts_progress: bool) -> int:
    """Acts and steps until the stepper is finished or `max_steps` is reached, and returns the number of steps."""
    act, step, observations = actor.act, envs.step, envs.buffer.observations
    actor.idle_envs = envs.idle
    only = observations[0] if len(observations) == 1 else None
    stepped = perf_counter()
    for t in range(max_steps):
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


def action_converter(flat_space: FlatSpace) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    """Makes the function that converts actions to the space's dtypes, and clips them to its bounds."""
    converters = [_leaf_converter(leaf.space, leaf.dtype) for leaf in flat_space.leaves]
    return lambda actions: [convert(part) for convert, part in zip(converters, actions)]


def _leaf_converter(space: Any, dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
    if isinstance(space, spaces.Box) and not (np.isinf(space.low).all() and np.isinf(space.high).all()):
        low, high = space.low, space.high
        return lambda part: np.minimum(np.maximum(part, low), high)
    return lambda part: part if part.dtype is dtype else part.astype(dtype)
