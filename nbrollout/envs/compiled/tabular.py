"""FrozenLake, CliffWalking and Taxi as compiled envs over their transition tables, in the notebook or a worker."""

import dataclasses
import weakref
from typing import Any

import numpy as np

from nbrollout.envs.compiled.twin import GymnasiumTwin

_shared: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()
_CUMULATIVE, _CHANCE, _STATE, _REWARD, _ENDS = range(5)


def _constant(array: np.ndarray) -> np.ndarray:
    """A read-only array, which is compiled in. Equal ones are one object, however many envs hold them."""
    array.flags.writeable = False
    return _shared.setdefault((array.shape, array.dtype, array.tobytes()), array)


class CompiledTable(GymnasiumTwin):
    """An env whose state is a number `s`. `outcomes[s, action]` has a row for each thing that may happen."""

    _number_in_info = "prob"
    s: int = 0
    lastaction: int = 0
    prob: float = 1.0

    def read(self, original: Any) -> None:
        table = original.P
        most = max(len(rows) for actions in table.values() for rows in actions.values())
        outcomes = np.zeros((len(table), len(table[0]), most, 5))
        for state, actions in table.items():
            for action, rows in actions.items():
                outcomes[state, action, : len(rows), _CHANCE:] = rows
        outcomes[..., _CUMULATIVE] = outcomes[..., _CHANCE].cumsum(-1)
        self.outcomes, self.starts = _constant(outcomes), _constant(np.cumsum(original.initial_state_distrib))
        assert self.spec is not None
        if (
            self.spec.kwargs.get("map_name", "") is None
        ):  # The map was drawn at random, and pictures must show that one.
            self.spec = dataclasses.replace(self.spec, kwargs=self.spec.kwargs | {"desc": original.desc})

    def start(self, rng: np.random.Generator) -> None:
        uniform, self.s, self.prob = rng.random(), 0, 1.0
        for state in range(len(self.starts)):
            if self.starts[state] > uniform:
                self.s = state
                break

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        rows, uniform, chosen = self.outcomes[self.s, action], rng.random(), 0
        for row in range(len(rows)):
            if rows[row, _CUMULATIVE] > uniform:
                chosen = row
                break
        self.s, self.lastaction, self.prob = int(rows[chosen, _STATE]), action, float(rows[chosen, _CHANCE])
        return rows[chosen, _REWARD], rows[chosen, _ENDS] != 0

    def observe(self, out: np.ndarray) -> None:
        out[0] = self.s

    def show_on(self, original: Any) -> None:
        original.s, original.lastaction = self.s, self.lastaction if self._steps else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {name: _constant(each) if isinstance(each, np.ndarray) else each for name, each in state.items()}
        )


class CompiledTaxi(CompiledTable):
    """A table that also has a mask of the legal actions for each state."""

    def read(self, original: Any) -> None:
        if original.fickle_passenger:
            raise ValueError("fickle_passenger=True is not in Taxi's transition table. Give the pool the id itself.")
        super().read(original)
        self.masks = _constant(np.array([original.action_mask(state) for state in original.P]))

    def legal(self, out: np.ndarray) -> None:
        for action in range(len(out)):
            out[action] = self.masks[self.s, action]
