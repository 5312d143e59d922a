"""The one act/step loop. `collect`, `stream`, `episodes` and `evaluate` all run it, on every backend."""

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
    """Envs that are stepped together, and write what they give on a tape."""

    buffer: RolloutBuffer
    running: int
    """How many envs the next step will move."""
    has_enough: bool

    def step(self, actions: list[np.ndarray], t: int) -> Any:
        """Takes the actions' leaves. Gives the envs that now stand at the start of an episode, or None."""

    def idle(self) -> Sequence[int]:
        """The envs that still show their episode's last observation, and won't use the next action."""


def run(envs: EnvStepper, actor: Actor, most_steps: int, stats: WorkerStats, *, counts_progress: bool) -> int:
    """Steps until the envs have enough, and says how many steps that took."""
    act, step, observations = actor.act, envs.step, envs.buffer.observations
    actor.idle_envs = envs.idle
    only = observations[0] if len(observations) == 1 else None
    stepped = perf_counter()
    for t in range(most_steps):
        stats.heartbeat += 1
        try:
            actions = act([only[t]] if only is not None else [record[t] for record in observations], t)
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
        if envs.has_enough:
            return t + 1
    return most_steps


def for_the_env(flat_space: FlatSpace) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    """Makes the function that gives actions the space's types, and clips them to its bounds."""
    rules = [_rule(leaf.space, leaf.dtype) for leaf in flat_space.leaves]
    return lambda actions: [rule(part) for rule, part in zip(rules, actions)]


def _rule(space: Any, dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
    if isinstance(space, spaces.Box) and not (np.isinf(space.low).all() and np.isinf(space.high).all()):
        low, high = space.low, space.high
        return lambda part: np.minimum(np.maximum(part, low), high)
    return lambda part: part if part.dtype is dtype else part.astype(dtype)
