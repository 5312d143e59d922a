"""The machine code that acts for compiled envs: it scales observations, calls the network, masks, and samples.

It is `HeadActor.act` for one step, with the same roundings. The head's own arithmetic is a function that its sampler
gives, which is translated along with the functions here. Python never runs these.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbrollout.envs.compiled.interface import HANDED_BACK, PYTHON_ERROR, ActingArguments
from nbrollout.envs.compiled.translator import kernels
from nbrollout.envs.compiled.translator.builder import Builder, Findings
from nbrollout.envs.compiled.translator.emitter import Refusal
from nbrollout.envs.compiled.translator.interpreter import Interpreter
from nbrollout.envs.compiled.translator.primitives import primitive
from nbrollout.envs.compiled.translator.values import KnownObject, Scalar, scalar
from nbrollout.platform.machine_code import compile_source


class ActingForm(NamedTuple):
    """All that is compiled in. Other settings are read as the code runs."""

    choose_entry: Callable[..., float]
    observations: np.dtype
    entries: int
    """How many numbers an observation has."""
    outputs: np.dtype
    scores: np.dtype
    """The type in which the sampler gets the outputs."""
    width: int
    noise_width: int
    actions: np.dtype
    action_entries: int
    settings: int
    """How many numbers the sampler has for each entry of an action."""


@primitive
def _call_network(code: Builder, address: Scalar) -> Scalar:
    with code.holding_python_lock():
        result = code.call_python_api("PyObject_CallObject", address.value, 0)
        code.call_python_api("Py_DecRef", result)
    return scalar(bool, code.compare("!=", result, 0))


@primitive
def _call_code(code: Builder, address: Scalar, argument: Scalar) -> Scalar:
    return scalar(int, code.call_c(address.value, argument.value))


def _write_inputs(run: ActingArguments, t: int) -> None:
    if not run.is_scaled:
        run.inputs[...] = run.rows[t]
        return
    for at in range(run.envs):
        for entry in range(run.inputs.shape[1]):
            offset, mean, factor, limit = run.scaling[:, entry]
            value = (np.float32(run.rows[t, at, entry] - offset) - np.float32(mean)) * np.float32(factor)
            bound = np.float32(limit)
            run.inputs[at, entry] = bound if value > bound else -bound if value < -bound else value


def _read_scores(run: ActingArguments, t: int, at: int) -> bool:
    """Masks one env's outputs. It returns False if they or the mask are unusual in any way, for Python to look at."""
    floor = run.numbers[0]
    scores = run.scores[t if run.is_noisy else 0, at]
    has_action = False
    for column in range(len(scores)):
        scores[column] = run.outputs[at, column]
        if run.has_mask and run.masks[t, at, column] != 1:
            if run.masks[t, at, column] != 0:
                return False
            scores[column] = floor
        if floor < scores[column] < math.inf:
            has_action = True
        elif scores[column] != floor or not run.takes_masks:
            return False
    return has_action


def _persist(run: ActingArguments, t: int, at: int) -> None:
    is_new_episode = t > 0 and (run.terminated[t - 1, at] or run.truncated[t - 1, at])
    for column in range(run.noise.shape[2]):
        latest = run.latest_noise[at, column]
        if not (is_new_episode or math.isnan(latest)):
            run.noise[t, at, column] = run.numbers[1] * latest + run.numbers[2] * run.noise[t, at, column]
        run.latest_noise[at, column] = run.noise[t, at, column]


def act(run: ActingArguments, choose_entry: Callable[..., float], t: int) -> int:
    if run.is_in_place:
        _write_inputs(run, t)
    if run.code:
        _call_code(run.code, run.code_argument)
    elif not _call_network(run.network):
        return PYTHON_ERROR
    # Every env is checked before any noise changes, so that Python can take the step from its start.
    for at in range(run.envs):
        if not _read_scores(run, t, at):
            return HANDED_BACK
    row = t if run.is_noisy else 0
    for at in range(run.envs):
        if run.persists:
            _persist(run, t, at)
        for entry in range(run.actions.shape[2]):
            chosen = choose_entry(run.scores[row, at], run.noise[row, at], run.settings[entry])
            if math.isnan(chosen):
                return HANDED_BACK
            run.actions[t, at, entry] = chosen
            kept = run.actions[t, at, entry]
            low, high = run.bounds[:, entry]
            run.for_envs[t, at, entry] = low if kept < low else high if kept > high else kept
    return 0


@functools.cache
def compiled(form: ActingForm) -> tuple[int, object]:
    """The address of `act(arguments, t)` as machine code, and what must be kept for as long as that is used."""
    code = Interpreter(Findings())
    code.is_trusted = True
    with code.function("act", 2) as (address, t):
        words = kernels.load_words(code, ActingArguments, address)
        envs = words.envs
        forms: dict[str, Any] = {
            "rows": (form.observations, 0, envs, form.entries),
            "terminated": ("?", 0, envs),
            "truncated": ("?", 0, envs),
            "masks": ("i1", 0, envs, form.width),
            "inputs": ("f4", envs, form.entries),
            "outputs": (form.outputs, 0, form.width),
            "scaling": ("f8", 4, form.entries),
            "scores": (form.scores, 0, envs, form.width),
            "noise": ("f8", 0, envs, form.noise_width),
            "latest_noise": ("f8", 0, form.noise_width),
            "numbers": ("f8", 0),
            "settings": ("f8", 0, form.settings),
            "bounds": ("f8", 2, form.action_entries),
            "actions": (form.actions, 0, envs, form.action_entries),
            "for_envs": ("f8" if form.actions.kind == "f" else "i8", 0, envs, form.action_entries),
        }
        arrays = kernels.as_arguments(code, words, forms)
        status = code.call(KnownObject(act), [arrays, KnownObject(form.choose_entry), scalar(int, t)])
        assert isinstance(status, Scalar)
        code.leave(status.value)
    if code.refusals:
        raise Refusal(*code.refusals.values())
    address_of = compile_source(code.source())
    return address_of("act"), (address_of, code.kept, code.constants)
