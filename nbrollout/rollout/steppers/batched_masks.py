"""Reads which actions are legal in a natively batched simulator, and where it had none to take."""

from typing import Any

import numpy as np

from nbrollout.envs.batched import BatchedSimulator
from nbrollout.envs.multi_agent import NO_TURN
from nbrollout.envs.vector_infos import unbatch
from nbrollout.policy.acting.masks import as_flat_mask
from nbrollout.rollout.steppers.masks import MaskReader


def read_all_masks(
    reader: MaskReader, simulator: BatchedSimulator, observations: Any, info: Any, needed: np.ndarray
) -> np.ndarray:
    """The masks of all of a simulator's envs. Only the envs that are `needed` must have one."""
    name = reader.spec.name
    what = f"The mask {name!r}"
    shape = reader.masks.shape[1:]
    if reader.spec.is_observed:
        return as_flat_mask(observations[name], shape, what)
    if name in info and np.all(info.get(f"_{name}", True) | ~needed):
        found = info[name]
    else:
        found = reader.ask_simulator(simulator)
    if found is None:
        if not needed.any():
            return np.zeros(shape)
        raise LookupError(reader.missing(info))
    has_entry_per_env = isinstance(found, list) or (isinstance(found, np.ndarray) and found.dtype.hasobject)
    if has_entry_per_env:
        found = [np.zeros(shape[1]) if each is None else as_flat_mask(each, shape[1:], what) for each in found]
    return as_flat_mask(found, shape, what)


def merged_infos(step_info: dict[str, Any], reset_info: dict[str, Any], was_reset: np.ndarray) -> dict[str, Any]:
    """The batched info of the present states, where only some envs were reset after the step."""
    merged = dict(step_info)
    for key, value in reset_info.items():
        has_row_per_env = isinstance(value, np.ndarray) and value.shape[:1] == was_reset.shape
        if has_row_per_env and np.shape(merged.get(key, ())) == value.shape:
            merged[key] = merged[key].copy()
            merged[key][was_reset] = value[was_reset]
        else:
            merged[key] = value
    return merged


def rows_with_a_turn(
    infos: dict[int, dict[str, Any]], source_steps: np.ndarray, ended: np.ndarray
) -> np.ndarray | None:
    """A batch's `alive`, or None if no `TurnBased` game in it was over before the learner's turn.

    `source_steps` has, for each row, the simulator's step by which its info is found.
    """
    if not any(NO_TURN in info or NO_TURN in info.get("final_info", ()) for info in infos.values()):
        return None
    alive = np.ones(ended.shape, bool)
    for t, env in np.argwhere(ended):
        alive[t, env] = NO_TURN not in unbatch(infos.get(source_steps[t, env], {}), env, ended.shape[1])
    return alive
