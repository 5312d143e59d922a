"""What `Run.keep` saves of a PyTorch optimizer, which makes its state only at its first step, and of a scheduler."""

import copy
import io
import json
import sys
import weakref
from collections.abc import Collection
from typing import Any

import numpy as np

from nbrollout.engines.torch import modules

_starts: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
"""The settings of each optimizer and scheduler as they were when a run first kept it."""


def is_optimizer(candidate: Any) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))


def is_scheduler(candidate: Any) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("torch.optim.lr_scheduler"), "LRScheduler", ()))


def settings_of(thing: Any) -> dict[str, Any]:
    """Such as `lr`. Those of an optimizer's later groups of parameters have the group's number in their names."""
    if is_scheduler(thing):
        return {name: value for name, value in thing.state_dict().items() if not name.startswith("_")}
    return {
        f"param_groups[{number}].{name}" if number else name: value
        for number, group in enumerate(_groups(thing))
        for name, value in group.items()
    }


class TrainingState:
    """All that training changes in an optimizer or a scheduler, as one variable of bytes.

    `covered` has the ids of the parameters that are saved elsewhere. Any others that it trains are saved here.
    """

    shape = None
    """A new optimizer has no state yet, so a saved one of any length may fit."""

    def __init__(self, thing: Any, covered: Collection[int]) -> None:
        self._thing = thing
        self._covered = covered
        self._parameters = [each for group in getattr(thing, "param_groups", ()) for each in group["params"]]
        _starts.setdefault(thing, _as_json(self._settings()))

    def read(self) -> np.ndarray:
        arrays: list[np.ndarray] = []

        def set_aside(tensor: Any) -> dict[str, int]:
            arrays.append(modules.array_of(tensor))
            return {"tensor": len(arrays) - 1}

        layout = {
            "shapes": self._shapes(),
            "state": self._thing.state_dict()["state"] if self._parameters else {},
            "parameters": {at: each for at, each in enumerate(self._parameters) if id(each) not in self._covered},
            "start": _starts[self._thing],
            "latest": _as_json(self._settings()),
        }
        text = json.dumps(layout, default=set_aside)
        file = io.BytesIO()
        np.savez(file, *arrays, layout=text)
        return np.frombuffer(file.getvalue(), np.uint8)

    def write(self, value: np.ndarray) -> None:
        arrays = np.load(io.BytesIO(value.tobytes()), allow_pickle=False)

        def take_back(entry: dict[str, Any]) -> Any:
            return sys.modules["torch"].tensor(arrays[f"arr_{entry['tensor']}"]) if "tensor" in entry else entry

        layout = json.loads(str(arrays["layout"]), object_hook=take_back)
        if layout["shapes"] != self._shapes():
            raise ValueError(
                f"The saved optimizer trained parameters of shapes {layout['shapes']}, and this one has "
                f"{self._shapes()}. Give it the same ones, in the same order."
            )
        settings = _carried_on(self._settings(), layout["start"], layout["latest"])
        if is_scheduler(self._thing):
            self._thing.load_state_dict(settings)
            return
        state = {int(number): entry for number, entry in layout["state"].items()}
        self._thing.load_state_dict(self._thing.state_dict() | {"state": state})
        for group, own in zip(self._thing.param_groups, settings):
            group.update(own)
        for at, saved in layout["parameters"].items():
            self._parameters[int(at)].detach().copy_(saved)

    def _settings(self) -> Any:
        return self._thing.state_dict() if is_scheduler(self._thing) else _groups(self._thing)

    def _shapes(self) -> list[list[int]]:
        return [list(each.shape) for each in self._parameters]


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return [{name: value for name, value in each.items() if name not in ("params", "param_names")} for each in groups]


def _as_json(settings: Any) -> Any:
    """What JSON can't hold, such as a function, becomes None, and so is never restored."""
    return json.loads(json.dumps(settings, default=lambda each: each.item() if isinstance(each, np.generic) else None))


def _carried_on(present: Any, start: Any, latest: Any) -> Any:
    """What the earlier run has changed comes back, unless the cell itself gives another value than it did then."""
    if start == latest:
        return present
    if all(isinstance(each, dict) for each in (present, start, latest)):
        merged = copy.copy(present)
        for key in present.keys() & start.keys() & latest.keys():
            merged[key] = _carried_on(present[key], start[key], latest[key])
        return merged
    if all(isinstance(each, list | tuple) and len(each) == len(present) for each in (present, start, latest)):
        return type(present)(map(_carried_on, present, start, latest))
    return latest if _as_json(present) == start else present
