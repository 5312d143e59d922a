"""Compares a compiled env with the same env in Python, in a worker, before any of its data is used."""

import copy
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.compiled.layout import NotCompilable
from nbrollout.envs.compiled.records import EnvRecords
from nbrollout.spaces import FlatSpace

_STEPS, _MAX_SECONDS = 400, 2.0
_TOLERANCE = {"rtol": 1e-5, "atol": 1e-7, "equal_nan": True}
"""NumPy rounds float32 arithmetic, and functions such as `exp`, differently from Numba."""


def check(program: Any, original: CompiledEnv, heartbeat: Callable[[], None]) -> None:
    """Takes random steps both ways, each from the same state, and raises `NotCompilable` if the results differ."""
    env, space, began = copy.copy(original), copy.deepcopy(original.action_space), perf_counter()
    vars(env).update({name: copy.copy(getattr(env, name)) for name, _, _ in program.layout.fields})
    space.seed(0)
    info, generator = None, None
    for number in range(_STEPS):
        heartbeat()
        try:
            info = env.reset(seed=number)[1] if info is None else info
            action, generator = _sample(space, info.get("action_mask")), generator or copy.deepcopy(env.np_random)
            generator.bit_generator.state = env.np_random.bit_generator.state
            compiled = EnvRecords(program, [env], [generator])
            expected, info = _in_python(env, action, program.layout.state)
        except Exception:  # Random actions may lead where the policy never goes. If it does go there, that raises.
            info = None
            continue
        try:
            found = _compiled(compiled, action)
        except Exception as error:
            raise NotCompilable(f"compiled, it raises {error!r:.200}, and in Python it doesn't") from error
        for name, value in expected.items():
            if not _agree(value, found[name]):
                raise NotCompilable(
                    f"compiled, it gave {found[name]!s:.80} for {name} where Python gave {value!s:.80}. Look for a "
                    "whole number that overflows 64 bits, or for an array field that another name still refers to"
                )
        if perf_counter() - began > _MAX_SECONDS:
            break


def _sample(space: Any, mask: np.ndarray | None) -> Any:
    if mask is None:
        return np.clip(space.sample(), -1e3, 1e3) if space.dtype.kind == "f" else space.sample()
    flags = (mask != 0).astype(np.int8)
    return space.sample(tuple(np.split(flags, np.cumsum(space.nvec)[:-1])) if space.shape else flags)


def _in_python(env: CompiledEnv, action: Any, state: list[str]) -> tuple[dict[str, Any], Any]:
    """What one step gives, with the reset that follows an episode's end; and the latest info."""
    observation, reward, terminated, truncated, info = env.step(action)
    found = {"the reward": reward, "the episode's end": [terminated, truncated], "the observation": observation}
    found["the mask"] = info.get("action_mask", [])
    if terminated or truncated:
        found["the observation after a reset"], info = env.reset()
    found |= {f"the field {name}": getattr(env, name) for name in state}
    return found | {"the state of rng": str(env.np_random.bit_generator.state)}, info


def _compiled(compiled: EnvRecords, action: Any) -> dict[str, Any]:
    (observations,) = FlatSpace(compiled.envs[0].observation_space).empty(2, 1)
    arrays = compiled.begin(observations, np.zeros((2, 1, 1), bool), autoreset=True)
    has_ended = compiled.step(np.array([[action]]), 0)
    return {f"the field {name}": compiled.records[0][name] for name in compiled.layout.state} | {
        "the reward": arrays.rewards[0, 0],
        "the episode's end": arrays.flags[:, 0, 0],
        "the observation": arrays.finals[0] if has_ended else arrays.rows[1, 0],
        "the observation after a reset": arrays.rows[1, 0],
        "the mask": arrays.next_masks[0, 0],
        "the state of rng": str(compiled.generators[0].bit_generator.state),
    }


def _agree(expected: Any, found: Any) -> bool:
    expected, found = np.ravel(expected), np.ravel(found)
    if expected.shape != found.shape or found.dtype.kind != "f":
        return np.array_equal(expected, found)
    return np.array_equal(expected, found) or np.allclose(expected, found, **_TOLERANCE)  # type: ignore[arg-type]
