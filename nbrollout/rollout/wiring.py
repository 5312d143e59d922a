"""Makes a run's steppers and actor from the parts of a worker, for `collect` and whole episodes alike."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from nbrollout.engines.base import Network
from nbrollout.envs.group import close_quietly
from nbrollout.policy.acting.actors import Actor
from nbrollout.policy.acting.noise import EnvNoises
from nbrollout.rollout import loop
from nbrollout.rollout.plan import Plan
from nbrollout.rollout.steppers.base import EnvEpisode, EpisodeStepper, Stepper, StepperParts
from nbrollout.rollout.steppers.late_rewards import seems_to_pay_late
from nbrollout.rollout.steppers.serial import SerialEnvStepper
from nbrollout.rollout.worker_state import PoolWorkerState


def python_stepper(plan: Plan) -> type[EpisodeStepper]:
    """For the plans "serial" and "game". The other two need more than `EnvEpisode`s: a simulator, or records."""
    if plan.stepper == "serial":
        return SerialEnvStepper
    from nbrollout.rollout.steppers.game import GameStepper

    return GameStepper


def stepper_parts(worker: PoolWorkerState) -> StepperParts:
    config = worker.policy.config
    observations, actions = worker.flat_spaces
    return StepperParts(
        observations=observations,
        actions=actions,
        clip=worker.clip,
        stats=worker.stats,
        mask=worker.policy.mask,
        has_memory=config is not None and (config.state is not None or config.sampler.persistence > 0),
    )


def new_episode(worker: PoolWorkerState, env: Any, index: int) -> EnvEpisode:
    if worker.agents:
        from nbrollout.rollout.steppers.game import GameEpisode

        return GameEpisode(env, index, try_late_pay=partial(_copy_pays_late, worker, index))
    return EnvEpisode(env, index)


def new_actor(
    worker: PoolWorkerState,
    plan: Plan,
    stepper: Stepper,
    noises: EnvNoises,
    state: list[np.ndarray],
    *,
    deterministic: bool = False,
    candidates: Network | None = None,
) -> Actor:
    """The actor for a stepper's envs, which sees its masks. `candidates` takes the place of the policy's network."""
    actor = worker.policy.actor(
        noises,
        stepper.buffer.max_steps,
        state,
        deterministic=deterministic,
        network=candidates,
        with_critic=candidates is None,
        in_place=plan.actor == "in-place head",
        in_compiled_loop=plan.loop == "compiled",
    )
    actor.idle_envs = stepper.idle
    actor.masks = stepper.mask_reader.masks if stepper.mask_reader else None
    return actor


def run_loop(worker: PoolWorkerState, plan: Plan, stepper: Stepper, actor: Actor, *, counts_progress: bool) -> int:
    """Fills the stepper's buffer in the plan's loop, and returns the number of steps."""
    steps = stepper.buffer.max_steps
    if plan.loop == "Python":
        return loop.run(stepper, actor, steps, worker.stats, counts_progress=counts_progress)
    return _compiled_loop()(stepper, actor, worker.stats, worker.pace, counts_progress=counts_progress)


@cache
def _compiled_loop() -> Callable[..., int]:
    """Only workers that have compiled envs import the code for those."""
    from nbrollout.rollout import compiled_loop

    return compiled_loop.run


def _copy_pays_late(worker: PoolWorkerState, index: int) -> bool:
    # The answer only says whether last steps should wait. An env that fails on random moves is no reason to stop.
    with contextlib.suppress(Exception), worker.global_rngs.restoring_with_torch():
        game = worker.build(index).env
        try:
            return seems_to_pay_late(game, worker.policy.mask, worker.heartbeat)
        finally:
            close_quietly(game)
    return False
