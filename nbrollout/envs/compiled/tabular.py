"""FrozenLake, CliffWalking and Taxi as compiled envs, which look their steps up in Gymnasium's transition tables."""

import dataclasses
import weakref
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.envs.compiled.twin import GymnasiumTwin

_Transitions = dict[int, dict[int, list[tuple[float, int, float, bool]]]]
"""Gymnasium's `P`: for each state and action, the chance, next state, reward and ending of each outcome."""

_shared: weakref.WeakValueDictionary[tuple[object, ...], np.ndarray] = weakref.WeakValueDictionary()
_CUMULATIVE, _CHANCE, _STATE, _REWARD, _ENDS = range(5)
"""The columns of a row of `outcomes`. The first is the sum of the chances so far, and the rest are those of `P`."""


def _constant(array: np.ndarray) -> np.ndarray:
    """Makes the array read-only, so that it is compiled in. Equal arrays become one, however many envs hold them."""
    array.flags.writeable = False
    return _shared.setdefault((array.shape, array.dtype, array.tobytes()), array)


class CompiledTable(GymnasiumTwin):
    """An env whose state is a number `s`. `outcomes[s, action]` has a row for each thing that may happen."""

    _number_in_info = "prob"
    s: int = 0
    lastaction: int = 0
    prob: float = 1.0

    def read(self, original: Any) -> None:
        self._replaced: dict[str, Any] = {}
        """The tables that were assigned, in place of the original's."""
        self._original_names = tuple(sorted(name for name in set(dir(original)) - set(dir(gym.Env)) if name[0] != "_"))
        self._read_transitions(original.P)
        self.starts = _constant(np.cumsum(original.initial_state_distrib))
        assert self.spec is not None
        # A map that was drawn at random must be the same in pictures, and in every copy.
        if self.spec.kwargs.get("map_name", "") is None:
            self.spec = dataclasses.replace(self.spec, kwargs=self.spec.kwargs | {"desc": original.desc})

    def __getattr__(self, name: str) -> Any:
        """Gets other attributes, such as `desc` or Taxi's `decode`, from Gymnasium's env, which is made on demand."""
        if name not in vars(self).get("_original_names", ()):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self._original(), name)

    def _original(self) -> Any:
        if "_made_original" not in vars(self):
            assert self.spec is not None
            self._made_original = gym.make(self.spec).unwrapped
        self.show_on(self._made_original)
        return self._made_original

    @property
    def P(self) -> _Transitions:
        return self._replaced["P"] if "P" in self._replaced else self._original().P

    @P.setter
    def P(self, table: _Transitions) -> None:
        self._read_transitions(table)
        self._replaced = self._replaced | {"P": table}

    @property
    def initial_state_distrib(self) -> np.ndarray:
        return self._replaced["starts"] if "starts" in self._replaced else self._original().initial_state_distrib

    @initial_state_distrib.setter
    def initial_state_distrib(self, chances: np.ndarray) -> None:
        self.starts = _constant(np.cumsum(chances))
        self._replaced = self._replaced | {"starts": chances}

    def _read_transitions(self, table: _Transitions) -> None:
        most = max(len(rows) for actions in table.values() for rows in actions.values())
        outcomes = np.zeros((len(table), len(table[0]), most, 5))
        for state, actions in table.items():
            for action, rows in actions.items():
                outcomes[state, action, : len(rows), _CHANCE:] = rows
        outcomes[..., _CUMULATIVE] = outcomes[..., _CHANCE].cumsum(-1)
        self.outcomes = _constant(outcomes)

    def start(self, rng: np.random.Generator) -> None:
        uniform = rng.random()
        self.s = 0
        self.prob = 1.0
        for state in range(len(self.starts)):
            if self.starts[state] > uniform:
                self.s = state
                break

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        rows = self.outcomes[self.s, action]
        uniform = rng.random()
        chosen = 0
        for row in range(len(rows)):
            if rows[row, _CUMULATIVE] > uniform:
                chosen = row
                break
        self.s = int(rows[chosen, _STATE])
        self.lastaction = action
        self.prob = float(rows[chosen, _CHANCE])
        return rows[chosen, _REWARD], rows[chosen, _ENDS] != 0

    def observe(self, out: np.ndarray) -> None:
        out[0] = self.s

    def show_on(self, original: Any) -> None:
        original.desc = vars(self).get("desc", getattr(original, "desc", None))
        original.s = self.s
        original.lastaction = self.lastaction if self._steps else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_made_original"}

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
