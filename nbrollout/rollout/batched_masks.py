"""Reads the action masks of a natively batched simulator, in a worker."""

from typing import Any

import numpy as np

from nbrollout.envs.batched import BatchedSimulator
from nbrollout.policy.masks import MaskSpec, as_flat_mask
from nbrollout.rollout.masks import MaskReader


class BatchedMaskReader(MaskReader):
    """Reads the masks of all of a simulator's envs at once."""

    def __init__(self, spec: MaskSpec, max_steps: int, simulator: BatchedSimulator) -> None:
        super().__init__(spec, max_steps, simulator.count)
        self._simulator = simulator

    def read_all(self, observations: Any, info: Any, needed: np.ndarray) -> np.ndarray:
        """Only the envs that are `needed` must have a mask."""
        name, simulator, shape = self.spec.name, self._simulator, self.masks.shape[1:]
        if self.spec.is_observed:
            return as_flat_mask(observations[name], shape, f"The mask {name!r}")
        if name in info and np.all(info.get(f"_{name}", True) | ~needed):
            found = info[name]
        elif (found := self.ask_simulator(simulator)) is None:
            if not needed.any():
                return np.zeros(shape)
            raise LookupError(self.missing(info))
        if isinstance(found, list) or (
            isinstance(found, np.ndarray) and found.dtype.hasobject
        ):  # It has an entry per env.
            found = [
                np.zeros(shape[1]) if each is None else as_flat_mask(each, shape[1:], f"The mask {name!r}")
                for each in found
            ]
        return as_flat_mask(found, shape, f"The mask {name!r}")


def merged_infos(step_info: dict[str, Any], reset_info: dict[str, Any], was_reset: np.ndarray) -> dict[str, Any]:
    """The batched info of the present states, where only some envs were reset after the step."""
    merged = dict(step_info)
    for key, value in reset_info.items():
        if (
            isinstance(value, np.ndarray)
            and np.shape(merged.get(key, ())) == value.shape
            and value.shape[:1] == was_reset.shape
        ):
            merged[key] = merged[key].copy()
            merged[key][was_reset] = value[was_reset]
        else:
            merged[key] = value
    return merged
