"""The act/step loop in compiled code, for compiled envs and a head that samples from a dense network's logits.

For a few envs, the Python of `loop.run` takes longer than the network and the envs together. Without this loop, a
`collect` of 8 compiled CartPoles takes 1.8 times as long (`python -m benchmarks shortcuts`). The data is the same.
"""

from time import perf_counter

import numpy as np

from nbrollout.core import shortcuts
from nbrollout.core.task import WorkerStats
from nbrollout.engines.base import InPlaceCall
from nbrollout.policy.acting.head_actor import HeadActor
from nbrollout.rollout import loop
from nbrollout.rollout.steppers.compiled import CompiledEnvStepper, Sampling

FIRST_STRETCH = 16
_STRETCH_SECONDS = 0.01
"""Between two stretches of steps, the worker shows that it is alive and looks whether it should stop."""


def run(envs: CompiledEnvStepper, actor: HeadActor, steps: int, stats: WorkerStats) -> int:
    """Takes the place of `loop.run` in `collect`."""
    # The first step is an ordinary one, in which the actor finds where the network's input and output are.
    t = loop.run(envs, actor, 1, stats, counts_progress=True)
    if actor.in_place is not None:
        shortcuts.COMPILED_LOOP.uses += 1
        t = _run_stretches(envs, actor, actor.in_place, steps, stats)
    # Steps are left if the network can't be called in place, or if it gave NaN or the like, which this then reports.
    return loop.run(envs, actor, steps, stats, counts_progress=True, start=t)


def _run_stretches(
    envs: CompiledEnvStepper, actor: HeadActor, call: InPlaceCall, steps: int, stats: WorkerStats
) -> int:
    """Goes on from step 1 for as long as the logits are a distribution, and returns the step that it reached."""
    inputs = call.inputs.ctypes.data
    outputs = call.outputs.ctypes.data
    t = 1
    size = FIRST_STRETCH
    while t < steps:
        noise = actor.noise_from(t)[:size]
        began = perf_counter()
        logits = np.empty(noise.shape, np.float32)
        noise = np.ascontiguousarray(noise, np.float64)
        sampling = Sampling(id(call.invoke), inputs, outputs, noise.ctypes.data, logits.ctypes.data)
        taken = envs.sample_and_step(actor.actions[0][t : t + len(noise)], t, sampling)
        actor.add_outputs(logits[:taken], t)
        # The stretch's time is divided between the network and the envs by timing the network once more.
        ended = perf_counter()
        call.invoke()
        in_model = min(ended - began, taken * (perf_counter() - ended))
        stats.model_seconds += in_model
        stats.work_seconds += ended - began - in_model
        stats.heartbeat += 1
        stats.completed += taken * envs.running
        stats.done += taken * envs.running
        t += taken
        if taken < len(noise):
            break
        size = next_stretch(size, taken, ended - began)
    return t


def next_stretch(size: int, taken: int, seconds: float) -> int:
    """How many steps to take next, given that the last stretch was allowed `size`, and took `taken` in `seconds`."""
    return max(1, min(8 * size, 1 << 20, int(taken * _STRETCH_SECONDS / max(seconds, 1e-6))))
