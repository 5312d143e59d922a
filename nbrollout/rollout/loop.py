"""The act/step loop in Python. `collect`, `stream`, `episodes` and `evaluate` all run it, on every backend."""

from time import perf_counter

from nbrollout.core.task import UserCodeError, WorkerStats
from nbrollout.policy.acting.actors import Actor
from nbrollout.rollout.steppers.base import Stepper


def run(
    envs: Stepper, actor: Actor, max_steps: int, stats: WorkerStats, *, counts_progress: bool, start: int = 0
) -> int:
    """Acts and steps until the stepper is finished or `max_steps` is reached, and returns the number of steps."""
    act = actor.act
    step = envs.step
    observations = envs.buffer.observations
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
        restarted = step(actions, t)
        if restarted is not None:
            actor.restart(restarted)
        stepped = perf_counter()
        stats.work_seconds += stepped - acted
        stats.completed += running
        if counts_progress:
            stats.done += running
        if envs.is_finished:
            return t + 1
    return max_steps
