"""Samples a `Categorical` head's actions with Numba, in a worker that has compiled envs and so has Numba loaded.

For a few envs, NumPy's calls would take longer than the network and the envs together. The actions are the same.
"""

import functools
from typing import Any

import numpy as np

from nbrollout.policy.actors import HeadActor
from nbrollout.policy.head_config import HeadConfig
from nbrollout.policy.samplers import CategoricalSampler


def can_act_for(config: HeadConfig | None) -> bool:
    """Whether the head samples one action from logits, and has no recurrent state and no mask."""
    if config is None or config.state is not None or config.mask is not None:
        return False
    sampler = config.sampler
    is_plain = isinstance(sampler, CategoricalSampler) and not sampler.choices.shape and sampler.choices.start is None
    return is_plain and sampler.from_logits  # type: ignore[attr-defined]


class CompiledCategoricalActor(HeadActor):
    """Leaves to `HeadActor` any output that is unusual in its form or its values."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._shape, self._kernel = (len(self._noises), self._sampler.noise_width), kernel()
        self._chosen = self.actions[0]
        self._is_usual = self._chosen.dtype == np.int64

    def choose(self, outputs: list[np.ndarray], observations: list[np.ndarray], t: int) -> list[np.ndarray]:
        logits = outputs[0]
        if self._is_usual and len(outputs) == 1 and logits.shape == self._shape and logits.dtype.char == "f":
            if t == self._drawn:
                self._draw(self._sampler.draw, self._sampler.noise_width, self._sampler.shaped)
            if logits.flags.carray and self._kernel(t, logits, self._noise, self._chosen):
                self._outputs.append(logits)
                return [self._chosen[t]]  # Compiled code doesn't change it.
        return super().choose(outputs, observations, t)


def _highest(t: int, logits: Any, noise: Any, actions: Any) -> bool:
    """Writes the index of each row's highest logit plus noise. It gives up at a row that is no distribution."""
    for row in range(logits.shape[0]):
        best = -np.inf
        for action in range(logits.shape[1]):
            score = logits[row, action] + noise[t, row, action]
            if not score < np.inf:
                return False
            if score > best:
                best, actions[t, row] = score, action
        if best == -np.inf:
            return False
    return True


@functools.cache
def kernel() -> Any:
    import numba

    compiled = numba.njit("b1(i8, f4[:, ::1], f8[:, :, ::1], i8[:, ::1])", no_cfunc_wrapper=True)(_highest)
    return compiled.overloads[compiled.signatures[0]].entry_point
