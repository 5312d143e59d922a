"""A worker's act/step loop for ordinary envs and a `Categorical` head on a dense LiteRT network.

With a few cheap envs, `HeadActor.act`'s general code takes longer than the network. This loop writes straight into
LiteRT's input, and samples with a few calls of NumPy. The data is the same as that of `loop.run`.
"""

import ctypes
import math
from time import perf_counter

import numpy as np
from gymnasium import spaces

from nbrollout.policy.actors import HeadActor
from nbrollout.policy.engines.litert.runner import InPlaceCall, in_place_call
from nbrollout.policy.engines.loaded_graph import LoadedGraph
from nbrollout.policy.samplers import CategoricalSampler
from nbrollout.rollout import loop
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.task import WorkerStats

_MIN_STEPS = 16
"""In a shorter run, setting the loop up would take longer than it saves."""


def can_run(worker: PoolWorkerState, steps: int) -> bool:
    is_one_array = isinstance(worker.flat_spaces[0].space, spaces.Box)
    return steps >= _MIN_STEPS and is_one_array and not worker.agents and is_dense_categorical(worker)


def is_dense_categorical(worker: PoolWorkerState) -> bool:
    """Whether the policy does no more than sample one action from the logits of a dense network."""
    config, network = worker.policy.config, worker.policy.actor_network
    if config is None or not isinstance(network, LoadedGraph) or not network.is_dense:
        return False
    if config.scalings or config.state is not None or config.mask is not None or config.value_at is not None:
        return False
    sampler, actions = config.sampler, worker.flat_spaces[1].leaves[0]
    is_one_choice = isinstance(sampler, CategoricalSampler) and not sampler.choices.shape and not actions.space.start
    return is_one_choice and sampler.from_logits and actions.dtype == np.int64  # type: ignore[attr-defined]


def run(envs: loop.EnvStepper, actor: HeadActor, steps: int, stats: WorkerStats) -> int:
    """Takes the place of `loop.run` in `collect`, if `can_run`."""
    # The first step is an ordinary one, in which LiteRT settles where its input and output are.
    t = loop.run(envs, actor, 1, stats, counts_progress=True)
    if (call := in_place_call(actor.network, envs.buffer.observations[0][0], actor.noise_from(t)[0][0])) is not None:
        while t < steps and (reached := _run_while_finite(envs, actor, t, call, stats)) > t:
            t = reached
    # Steps are left if the network can't be called in place, or if it gave NaN or infinity, which this then handles.
    return loop.run(envs, actor, steps, stats, counts_progress=True, start=t)


def _run_while_finite(
    envs: loop.EnvStepper, actor: HeadActor, start: int, call: InPlaceCall, stats: WorkerStats
) -> int:
    """Steps for as long as the logits are finite and the noise that is drawn lasts, and returns the step reached."""
    (noise, drawn), observations = actor.noise_from(start), envs.buffer.observations[0]
    inputs = _floats_at(call.input_address, observations.shape[1:])
    outputs = _floats_at(call.output_address, noise.shape[1:])
    kept = np.empty((drawn - start, *outputs.shape))  # NumPy adds the noise sooner to float64, the noise's own type.
    rows = zip(observations[start:], kept, kept.reshape(len(kept), -1), noise[start:], actor.actions[0][start:])
    t, invoke, step, running, stepped = start, call.invoke, envs.step, envs.running, perf_counter()
    for observed, logits, flat, added, actions in rows:
        inputs[...] = observed
        invoke()
        logits[...] = outputs
        if not math.isfinite(flat.dot(flat)):  # This is the quickest way to look at every logit.
            break
        (logits + added).argmax(1, actions)
        acted = perf_counter()
        stats.model_seconds += acted - stepped
        step([actions], t)
        t, stepped = t + 1, perf_counter()
        stats.work_seconds += stepped - acted
        stats.completed += running
        stats.done += running
    actor.add_outputs(kept[: t - start].astype(np.float32))
    return t


def _floats_at(address: int, shape: tuple[int, ...]) -> np.ndarray:
    """LiteRT's own view would keep its interpreter from being resized, for as long as a traceback held on to it."""
    return np.ndarray(shape, np.float32, memoryview((ctypes.c_float * math.prod(shape)).from_address(address)))
