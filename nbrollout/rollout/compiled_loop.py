"""The act/step loop in machine code, for compiled envs and any head. It gives the same data as `loop.run`.

For a few envs, the Python of `loop.run` takes longer than the network and the envs together. A dense network is called
in place, so that no Python runs between steps. Any other is called through the actor, which also keeps its state.
"""

import math
import struct
from time import perf_counter

import numpy as np

from nbrollout.core import shortcuts
from nbrollout.core.task import WorkerStats
from nbrollout.envs.compiled.interface import ROW, ActingArguments
from nbrollout.envs.compiled.translator import acting
from nbrollout.policy.acting.head_actor import HeadActor
from nbrollout.rollout import loop
from nbrollout.rollout.steppers.compiled import CompiledEnvStepper
from nbrollout.rollout.worker_state import Pace

FIRST_STRETCH = 16
_STRETCH_SECONDS = 0.01
"""Between two stretches of steps, the worker shows that it is alive and looks whether it should stop."""
_LONGEST_STRETCH = 512
"""A later call may have slower envs or a larger network than the one that the stretch was timed on."""
_PER_RUN = struct.Struct(f"={len(ActingArguments._field_defaults)}q")
_UNUSED = np.zeros(1)


def run(envs: CompiledEnvStepper, actor: HeadActor, stats: WorkerStats, pace: Pace, *, counts_progress: bool) -> int:
    """Takes the place of `loop.run`."""
    # Unless the network is called in place, only an ordinary step shows what its output is like.
    t = 0 if actor.in_place else loop.run(envs, actor, 1, stats, counts_progress=counts_progress)
    if not envs.is_finished:
        network = _NetworkRunner(envs, actor, t)
        try:
            if pace.head is None or not pace.head.fits(actor, network.outputs):
                pace.head = CompiledHead(envs, actor, network.outputs, pace.head)
        except Exception as error:  # The translator and LLVM lean on much that any release may change.
            pace.fault = f"compiling the head failed with {error!r:.200}"
        else:
            shortcuts.COMPILED_LOOP.uses += 1
            t = _run_stretches(envs, actor, pace.head, network, stats, counts_progress=counts_progress)
    steps = envs.buffer.max_steps
    if envs.is_finished or t == steps:
        return t
    # Steps are left if the network gave NaN or the like, which this then reports.
    return loop.run(envs, actor, steps, stats, counts_progress=counts_progress, start=t)


def _run_stretches(
    envs: CompiledEnvStepper,
    actor: HeadActor,
    head: "CompiledHead",
    network: "_NetworkRunner",
    stats: WorkerStats,
    *,
    counts_progress: bool,
) -> int:
    """Goes on for as long as the network's output is usual, and returns the step that it reached."""
    steps = envs.buffer.max_steps
    t = network.first_step
    if actor.is_noisy:
        actor.noise_until(t)  # This makes the array of noise, at which `begin` points the machine code.
    for_envs = head.begin(envs, actor, network)
    while t < steps and not envs.is_finished:
        began = perf_counter()
        wanted = min(head.stretch, (actor.noise_until(t) if actor.is_noisy else steps) - t)
        network.first_step = t
        taken, env_steps = envs.act_and_step(for_envs[t : t + wanted], t, head.call)
        t += taken
        network.tell_of_new_episodes(t)
        seconds = perf_counter() - began
        in_model = min(seconds, network.seconds_for(taken))
        stats.model_seconds += in_model
        stats.work_seconds += seconds - in_model
        stats.heartbeat += 1
        stats.completed += env_steps
        if counts_progress:
            stats.done += env_steps
        if taken < wanted:
            break
        head.stretch = min(next_stretch(head.stretch, taken, seconds), _LONGEST_STRETCH)
    return t


class _NetworkRunner:
    """How machine code runs an actor's network: a call fills `outputs`, for the step that the envs have reached."""

    def __init__(self, envs: CompiledEnvStepper, actor: HeadActor, first_step: int) -> None:
        self.first_step = first_step
        """The step at which the present stretch began."""
        self._envs = envs
        self._actor = actor
        self._told = first_step
        """The actor knows of the episodes that ended before this step."""
        self._seconds = 0.0
        if actor.in_place is not None:
            self.outputs = actor.in_place.outputs
        else:
            latest = actor.latest_output
            self.outputs = np.empty(latest.shape, np.float32 if latest.dtype == np.float32 else np.float64)

    def __call__(self) -> None:
        began = perf_counter()
        t = self.first_step + self._envs.arrays.progress.item(ROW)
        self.tell_of_new_episodes(t)
        try:
            self.outputs[...] = self._actor.run_network([self._envs.buffer.observations[0][t]], t)
        except Exception:  # With NaN the machine code hands the step back, and Python then reports the error.
            self.outputs[...] = np.nan
        self._seconds += perf_counter() - began

    def tell_of_new_episodes(self, t: int) -> None:
        """Lets the actor start anew in each env whose episode ended in the step before `t`."""
        if t > self._told and self._envs.has_memory:
            self._told = t
            arrays = self._envs.arrays
            ended = np.flatnonzero(arrays.terminated[t - 1] | arrays.truncated[t - 1])
            if len(ended):
                self._actor.restart(ended)

    def seconds_for(self, steps: int) -> float:
        """The network's share of the latest stretch. An engine that runs in place is timed by one more call."""
        if self._actor.in_place is None:
            seconds = self._seconds
            self._seconds = 0.0
            return seconds
        if code := self._actor.in_place.in_machine_code:
            return steps * code.seconds
        began = perf_counter()
        self._actor.in_place.invoke()
        return steps * (perf_counter() - began)


class CompiledHead:
    """The machine code for one head and so many envs, with the arguments that every run of theirs shares."""

    def __init__(
        self, envs: CompiledEnvStepper, actor: HeadActor, outputs: np.ndarray, earlier: "CompiledHead | None"
    ) -> None:
        self._config = config = actor.config
        self._kind = _kind_of(actor, outputs)
        sampler = config.sampler
        rule = sampler.entry_rule(is_noisy=actor.is_noisy)
        assert rule is not None
        rows = envs.arrays.rows
        self._scores = np.empty(outputs.shape, np.float64 if actor.is_noisy else outputs.dtype)
        scaling = config.scalings[0].as_table(rows.shape[2]) if config.scalings and actor.in_place else None
        floor = -math.inf if sampler.ruled_out is None else sampler.ruled_out
        numbers = np.array([floor, sampler.persistence, math.sqrt(1 - sampler.persistence**2)])
        bounds = envs.action_bounds
        self._kept = scaling, numbers, bounds, rule.settings
        address, _ = acting.compiled(
            acting.ActingForm(
                choose_entry=rule.function,
                observations=rows.dtype,
                entries=rows.shape[2],
                outputs=outputs.dtype,
                scores=self._scores.dtype,
                width=outputs.shape[1],
                noise_width=sampler.noise_width,
                actions=actor.actions[0].dtype,
                action_entries=len(rule.settings),
                settings=rule.settings.shape[1],
            )
        )
        arguments = ActingArguments(
            envs=len(outputs),
            is_in_place=actor.in_place is not None,
            is_scaled=scaling is not None,
            is_noisy=actor.is_noisy,
            has_mask=actor.masks is not None,
            takes_masks=sampler.ruled_out is not None,
            persists=actor.latest_noise is not None,
            scaling=id(_UNUSED if scaling is None else scaling),
            numbers=id(numbers),
            settings=id(rule.settings),
            bounds=id(bounds),
        )
        self._words = np.array(arguments, np.int64)
        self.call = address, id(self._words)
        is_same_work = earlier is not None and earlier.call[0] == address and earlier._kind == self._kind
        self.stretch: int = earlier.stretch if earlier and is_same_work else FIRST_STRETCH
        """How many steps it takes without returning to Python."""

    def fits(self, actor: HeadActor, outputs: np.ndarray) -> bool:
        return actor.config is self._config and _kind_of(actor, outputs) == self._kind

    def begin(self, envs: CompiledEnvStepper, actor: HeadActor, network: _NetworkRunner) -> np.ndarray:
        """Points the machine code at one run's memory, and returns the array for the actions as the envs get them."""
        arrays = envs.arrays
        in_place = actor.in_place
        for_envs = np.empty(actor.actions[0].shape, envs.action_dtype)
        in_order = (
            in_place.invoke if in_place else network,
            in_place.inputs if in_place else _UNUSED,
            network.outputs,
            arrays.rows,
            arrays.terminated,
            arrays.truncated,
            arrays.masks,
            actor.outputs if actor.is_noisy else self._scores,
            actor.noise,
            _UNUSED if actor.latest_noise is None else actor.latest_noise,
            actor.actions[0],
            for_envs,
        )
        code = in_place.in_machine_code[:2] if in_place and in_place.in_machine_code else (0, 0)
        _PER_RUN.pack_into(self._words.data, -_PER_RUN.size, *code, *map(id, in_order))
        return for_envs


def _kind_of(actor: HeadActor, outputs: np.ndarray) -> tuple[object, ...]:
    """All that a `CompiledHead` depends on, besides the head's config and the worker's spaces."""
    return actor.is_noisy, actor.in_place is None, outputs.shape, outputs.dtype


def next_stretch(size: int, taken: int, seconds: float) -> int:
    """How many steps to take next, given that the last stretch was allowed `size`, and took `taken` in `seconds`."""
    return max(1, min(8 * size, 1 << 20, int(taken * _STRETCH_SECONDS / max(seconds, 1e-6))))
