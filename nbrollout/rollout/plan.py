"""The one choice of how a worker takes its steps: with which stepper, which actor and which loop, and why.

Each `why_` function gives the reason, in plain words, for which a shortcut can't be taken, or "" if it can. Heads are
known here only through their `Sampler`, and engines only through their `LoadedNetwork`.
"""

import math
from typing import Literal, NamedTuple

from gymnasium import spaces

from nbrollout.core import shortcuts
from nbrollout.policy.acting.masks import USUAL_NAME, MaskSpec
from nbrollout.rollout import shared_candidates
from nbrollout.rollout.worker_state import PoolWorkerState

# A plan travels with every batch. Plain strings, unlike enums, cost a short call next to nothing to send.
StepperName = Literal["serial", "game", "batched", "compiled"]
ActorName = Literal["random", "function", "head", "in-place head"]
LoopName = Literal["Python", "compiled"]

_MIN_STEPS_IN_PLACE = 8
_MIN_STEPS_COMPILED = 4
_MIN_STEPS_IN_GROUPS = 16
"""In a run of fewer steps than these, setting the shortcut up would take longer than it saves."""
_ENVS_IN_CACHE = 40
_SWITCHED_OFF = "it is switched off"
_TOO_SHORT = "the run is too short"


class CompileResult(NamedTuple):
    """What a worker found when it compiled some envs."""

    fault: str
    """Why they must run in Python. It is empty if they have compiled."""
    has_legal: bool = False
    """Whether the machine code gives a mask."""


class Plan(NamedTuple):
    """How a worker takes one run of steps. The notebook gets that of each `collect` with the batch."""

    stepper: StepperName
    actor: ActorName
    loop: LoopName
    groups: int
    """The envs take all of their steps in so many groups, one group after another."""
    why_not_in_place: str
    why_not_compiled_loop: str
    compiled: tuple[str, bool] | None
    """The fields of the `CompileResult`, if the worker tried to compile the envs."""

    def __str__(self) -> str:
        parts = [f"The {self.stepper} stepper and the {self.actor} actor run in the {self.loop} loop."]
        if self.why_not_in_place:
            parts.append(f"No network is called in place, because {self.why_not_in_place}.")
        if self.why_not_compiled_loop:
            parts.append(f"The loop isn't compiled, because {self.why_not_compiled_loop}.")
        if self.groups > 1:
            parts.append(f"The envs go in {self.groups} groups, so that each stays in the CPU's cache.")
        return " ".join(parts)

    def without_in_place(self) -> "Plan":
        """What has really run, if the network turned out not to work in place."""
        reason = "the engine could not give its input and output"
        return self._replace(actor="head", why_not_in_place=reason)


def tries_to_compile(worker: PoolWorkerState) -> bool:
    """Whether the envs should be compiled, so that the functions below can be given the result."""
    return worker.programs is not None and shortcuts.COMPILED_STEPPER.is_on


def for_collect(worker: PoolWorkerState, steps: int, compiled: CompileResult | None) -> Plan:
    stepper = _stepper(worker, compiled)
    not_compiled = _why_not_compiled_loop(worker, stepper, steps)
    # The compiled loop gains more from a network in place, so setting that up pays in fewer steps.
    not_in_place = _why_not_in_place(worker, steps, _MIN_STEPS_IN_PLACE if not_compiled else _MIN_STEPS_COMPILED)
    return Plan(
        stepper=stepper,
        actor=_actor(worker, not_in_place),
        loop="Python" if not_compiled else "compiled",
        groups=_groups(worker, steps) if stepper in ("serial", "game") else 1,
        why_not_in_place=not_in_place,
        why_not_compiled_loop=not_compiled,
        compiled=compiled and (compiled.fault, compiled.has_legal),
    )


def for_episodes(worker: PoolWorkerState, steps: int, compiled: CompileResult | None, *, has_candidates: bool) -> Plan:
    """The plan for one block of whole episodes. Each of those has an env of its own, even from a batched simulator."""
    stepper = _stepper(worker, compiled)
    not_compiled = _why_not_compiled_loop(worker, stepper, steps)
    if has_candidates:
        not_in_place = "each candidate has other weights"
    else:
        not_in_place = _why_not_in_place(worker, steps, _MIN_STEPS_IN_PLACE)
    return Plan(
        stepper="serial" if stepper == "batched" else stepper,
        actor=_actor(worker, not_in_place),
        loop="Python" if not_compiled else "compiled",
        groups=1,
        why_not_in_place=not_in_place,
        why_not_compiled_loop=not_compiled,
        compiled=compiled and (compiled.fault, compiled.has_legal),
    )


def why_in_python(compiled: CompileResult, mask: MaskSpec | None) -> str:
    """Why a policy with this mask can't have the compiled stepper."""
    if compiled.fault or mask is None or (mask.name == USUAL_NAME and compiled.has_legal):
        return compiled.fault
    return f'the mask {mask.name!r} is a Python method. Write legal(self, out), and use mask="{USUAL_NAME}"'


def why_not_compiled_evaluate(worker: PoolWorkerState, *, deterministic: bool) -> str:
    """Why `evaluate` can't try `episodes/compiled_evaluate.py`. The envs must still compile when it does."""
    if not shortcuts.COMPILED_EVALUATE.is_on:
        return _SWITCHED_OFF
    if worker.programs is None or not tries_to_compile(worker):
        return "the envs aren't compiled"
    if worker.programs.kernel_fault:
        return worker.programs.kernel_fault
    config = worker.policy.config
    network = worker.policy.actor_network
    if config is None or network is None or network.dense_layers is None:
        return "the network isn't just trainable dense layers in a row"
    observations, actions = worker.flat_spaces
    if not (isinstance(observations.space, spaces.Box) and isinstance(actions.space, spaces.Discrete)):
        return "it needs Box observations and Discrete actions"
    _, ends_in_softmax = network.dense_layers
    scores = config.sampler.argmax_of(is_noisy=config.sampler.noise_width > 0 and not deterministic)
    if scores != ("probabilities" if ends_in_softmax else "logits"):
        return "the head doesn't pick the highest of the network's scores"
    if ends_in_softmax and worker.policy.mask:
        return "every legal action's probability may round to zero, which only the engine can tell"
    return ""


def draws_noise_ahead(plan: Plan) -> bool:
    """Whether a `collect` may use a `NoiseAhead`. With the other steppers, a run may not take all of its steps."""
    is_head = plan.actor in ("head", "in-place head")
    return is_head and plan.stepper in ("serial", "compiled") and plan.groups == 1 and shortcuts.NOISE_AHEAD.is_on


def shares_candidates(size: int) -> bool:
    """Whether the notebook should try to pass so many bytes of `evaluate`'s candidates in shared memory."""
    return shortcuts.SHARED_CANDIDATES.is_on and shared_candidates.MIN_BYTES <= size <= shared_candidates.MAX_BYTES


def _stepper(worker: PoolWorkerState, compiled: CompileResult | None) -> StepperName:
    if compiled is not None and not why_in_python(compiled, worker.policy.mask):
        return "compiled"
    if worker.setup.is_batched:
        return "batched"
    return "game" if worker.agents else "serial"


def _actor(worker: PoolWorkerState, why_not_in_place: str) -> ActorName:
    if worker.policy.config is None:
        return "function" if worker.policy.is_function else "random"
    return "head" if why_not_in_place else "in-place head"


def _why_not_in_place(worker: PoolWorkerState, steps: int, min_steps: int) -> str:
    network = worker.policy.actor_network
    if not shortcuts.IN_PLACE.is_on:
        return _SWITCHED_OFF
    if steps < min_steps:
        return _TOO_SHORT
    if network is None or not network.runs_in_place:
        return "the policy has no network that allows it"
    if len(worker.flat_spaces[0].leaves) != 1:
        return "the observation has several parts"
    return ""


def _why_not_compiled_loop(worker: PoolWorkerState, stepper: StepperName, steps: int) -> str:
    config = worker.policy.config
    if stepper != "compiled":
        return "the envs aren't compiled"
    if not shortcuts.COMPILED_LOOP.is_on:
        return _SWITCHED_OFF
    if steps < _MIN_STEPS_COMPILED:
        return _TOO_SHORT
    if config is None:
        return "the policy is no head"
    if config.sampler.entry_rule(is_noisy=False) is None:
        return "the head has no rule for machine code"
    return worker.pace.fault


def _groups(worker: PoolWorkerState, steps: int) -> int:
    """Hundreds of envs don't fit in the CPU's cache, so they take all of their steps a few dozen at a time.

    That makes `collect` 1.2 times as fast on 640 CartPoles (`python -m benchmarks shortcuts`).
    """
    count = len(worker.entries)
    if count <= _ENVS_IN_CACHE or steps < _MIN_STEPS_IN_GROUPS or not shortcuts.ENV_GROUPS.is_on:
        return 1
    return math.ceil(count / _ENVS_IN_CACHE) if worker.policy.is_batch_invariant else 1
