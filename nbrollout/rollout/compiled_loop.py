"""A worker's act/step loop in compiled code, for compiled envs and a `Categorical` head on a dense LiteRT network.

For a few envs, `loop.run`'s Python would take longer than the network and the envs together. The data is the same.
"""

from time import perf_counter
from typing import Any

import numpy as np

from nbrollout.policy.actors import HeadActor
from nbrollout.policy.engines.litert.runner import InPlaceCall, in_place_call
from nbrollout.rollout import loop
from nbrollout.rollout.dense_loop import is_dense_categorical
from nbrollout.rollout.worker_state import PoolWorkerState

_MIN_STEPS = 4
FIRST_STRETCH, _STRETCH_SECONDS = 16, 0.01
"""Between two stretches of steps, the worker shows that it is alive and looks whether it should stop."""


def can_run(worker: PoolWorkerState, steps: int) -> bool:
    return steps >= _MIN_STEPS and is_dense_categorical(worker)


def run(worker: PoolWorkerState, envs: Any, actor: HeadActor, steps: int) -> int:
    """Takes the place of `loop.run` for a `CompiledEnvStepper`, if `can_run`."""
    stats, network = worker.stats, actor.network
    # The first step is an ordinary one, in which LiteRT settles where its input and output are.
    t = loop.run(envs, actor, 1, stats, counts_progress=True)
    if (call := in_place_call(network, envs.arrays.rows[0], actor.noise_from(t)[0][0])) is not None:
        t = _run_stretches(worker, envs, actor, steps, call)
    # Steps are left if the network can't be called in place, or if it gave NaN or the like, which this then reports.
    return loop.run(envs, actor, steps, stats, counts_progress=True, start=t)


def _run_stretches(worker: PoolWorkerState, envs: Any, actor: HeadActor, steps: int, call: InPlaceCall) -> int:
    stats, t, size = worker.stats, 1, FIRST_STRETCH
    while t < steps:
        noise, drawn = actor.noise_from(t)
        stop, began = min(drawn, t + size), perf_counter()
        logits = np.empty((stop - t, *noise.shape[1:]), np.float32)
        sampling = id(call.invoke), call.input_address, call.output_address, np.ascontiguousarray(noise[t:stop]), logits
        taken = envs.sample_and_step(actor.actions[0][t:stop], t, sampling)
        actor.add_outputs(logits[:taken])
        # The stretch's time is divided between the network and the envs by timing the network once more.
        ended = perf_counter()
        call.invoke()
        in_model = min(ended - began, taken * (perf_counter() - ended))
        stats.model_seconds += in_model
        stats.work_seconds += ended - began - in_model
        stats.heartbeat += 1
        stats.completed += taken * envs.running
        stats.done += taken * envs.running
        if (t := t + taken) < stop:
            break
        size = next_stretch(size, taken, ended - began)
    return t


def next_stretch(size: int, taken: int, seconds: float) -> int:
    """How many steps to take next, if of the last stretch's `size`, so many were taken in so many seconds."""
    return max(1, min(8 * size, 1 << 20, int(taken * _STRETCH_SECONDS / max(seconds, 1e-6))))
