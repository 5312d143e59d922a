"""The act/step loop in machine code, for compiled envs and any head. It gives the same data as `loop.run`.

For a few envs, the Python of `loop.run` takes longer than the network and the envs together. A dense network is called
in place, so that no Python runs between steps. Any other is called through the actor, which also keeps its state.
"""

import math
import struct
from collections.abc import Callable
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
_WORDS = struct.Struct(f"={len(ActingArguments._fields)}q")
_UNUSED = np.zeros(1)


def run(envs: CompiledEnvStepper, actor: HeadActor, stats: WorkerStats, pace: Pace, *, counts_progress: bool) -> int:
    """Takes the place of `loop.run`."""
    # The first step is an ordinary one, which shows the actor where the network's output is, and what it is like.
    t = loop.run(envs, actor, 1, stats, counts_progress=counts_progress)
    if not envs.is_finished:
        try:
            action = _CompiledActing(envs, actor)
        except Exception as error:  # The translator and LLVM lean on much that any release may change.
            pace.fault = f"compiling the head failed with {error!r:.200}"
        else:
            shortcuts.COMPILED_LOOP.uses += 1
            t = _run_stretches(envs, action, stats, pace, counts_progress=counts_progress)
    if envs.is_finished:
        return t
    # Steps are left if the network gave NaN or the like, which this then reports.
    return loop.run(envs, actor, envs.buffer.max_steps, stats, counts_progress=counts_progress, start=t)


def _run_stretches(
    envs: CompiledEnvStepper, action: "_CompiledActing", stats: WorkerStats, pace: Pace, *, counts_progress: bool
) -> int:
    """Goes on from step 1 for as long as the network's output is usual, and returns the step that it reached."""
    steps = envs.buffer.max_steps
    actor = action.actor
    work = action.address, envs.buffer.envs
    if pace.work != work:
        pace.work = work
        pace.stretch = FIRST_STRETCH
    t = 1
    while t < steps and not envs.is_finished:
        began = perf_counter()
        wanted = min(pace.stretch, (actor.noise_until(t) if actor.is_noisy else steps) - t)
        action.network.first_step = t
        taken, env_steps = envs.act_and_step(action.for_envs[t : t + wanted], t, action.call)
        t += taken
        action.network.tell_of_new_episodes(t)
        seconds = perf_counter() - began
        in_model = min(seconds, action.network.seconds_for(taken))
        stats.model_seconds += in_model
        stats.work_seconds += seconds - in_model
        stats.heartbeat += 1
        stats.completed += env_steps
        if counts_progress:
            stats.done += env_steps
        if taken < wanted:
            break
        pace.stretch = min(next_stretch(pace.stretch, taken, seconds), _LONGEST_STRETCH)
    return t


class _NetworkRunner:
    """How machine code runs an actor's network: `function` fills `outputs`, for the step that the envs have reached."""

    def __init__(self, envs: CompiledEnvStepper, actor: HeadActor) -> None:
        self.first_step = 0
        """The step at which the present stretch began."""
        self._envs = envs
        self._actor = actor
        self._told = 1
        """The actor knows of the episodes that ended before this step."""
        self._seconds = 0.0
        if actor.in_place is not None:
            self.outputs = actor.in_place.outputs
        else:
            latest = actor.latest_output
            self.outputs = np.empty(latest.shape, np.float32 if latest.dtype == np.float32 else np.float64)

    @property
    def function(self) -> Callable[[], None]:
        return self if self._actor.in_place is None else self._actor.in_place.invoke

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
        """The network's share of the latest stretch. One that runs in place is timed by running it once more."""
        if self._actor.in_place is None:
            seconds = self._seconds
            self._seconds = 0.0
            return seconds
        began = perf_counter()
        self._actor.in_place.invoke()
        return steps * (perf_counter() - began)


class _CompiledActing:
    """The machine code for an actor that has taken its first step, and the memory on which it works."""

    def __init__(self, envs: CompiledEnvStepper, actor: HeadActor) -> None:
        self.actor = actor
        self.network = _NetworkRunner(envs, actor)
        config = actor.config
        sampler = config.sampler
        rule = sampler.entry_rule(is_noisy=actor.is_noisy)
        assert rule is not None
        arrays = envs.arrays
        (actions,) = actor.actions
        in_place = actor.in_place
        outputs = self.network.outputs
        scores = actor.outputs if actor.is_noisy else np.empty_like(outputs)
        self.for_envs = np.empty(actions.shape, envs.action_dtype)
        scaling = config.scalings[0].as_table(arrays.rows.shape[2]) if config.scalings and in_place else None
        floor = -math.inf if sampler.ruled_out is None else sampler.ruled_out
        numbers = np.array([floor, sampler.persistence, math.sqrt(1 - sampler.persistence**2)])
        bounds = envs.action_bounds
        function = self.network.function
        self._kept = function, scores, scaling, numbers, bounds, rule.settings
        self.address, _ = acting.compiled(
            acting.ActingForm(
                choose_entry=rule.function,
                observations=arrays.rows.dtype,
                entries=arrays.rows.shape[2],
                outputs=outputs.dtype,
                scores=scores.dtype,
                width=outputs.shape[1],
                noise_width=sampler.noise_width,
                actions=actions.dtype,
                action_entries=len(rule.settings),
                settings=rule.settings.shape[1],
            )
        )
        arguments = ActingArguments(
            envs=envs.buffer.envs,
            network=id(function),
            is_in_place=in_place is not None,
            is_scaled=scaling is not None,
            is_noisy=actor.is_noisy,
            has_mask=actor.masks is not None,
            takes_masks=sampler.ruled_out is not None,
            persists=actor.latest_noise is not None,
            rows=id(arrays.rows),
            terminated=id(arrays.terminated),
            truncated=id(arrays.truncated),
            masks=id(arrays.masks),
            inputs=id(in_place.inputs if in_place else _UNUSED),
            outputs=id(outputs),
            scaling=id(_UNUSED if scaling is None else scaling),
            scores=id(scores),
            noise=id(actor.noise),
            latest_noise=id(_UNUSED if actor.latest_noise is None else actor.latest_noise),
            numbers=id(numbers),
            settings=id(rule.settings),
            bounds=id(bounds),
            actions=id(actions),
            for_envs=id(self.for_envs),
        )
        self._words = np.frombuffer(_WORDS.pack(*arguments), np.int64)
        self.call = self.address, id(self._words)


def next_stretch(size: int, taken: int, seconds: float) -> int:
    """How many steps to take next, given that the last stretch was allowed `size`, and took `taken` in `seconds`."""
    return max(1, min(8 * size, 1 << 20, int(taken * _STRETCH_SECONDS / max(seconds, 1e-6))))
