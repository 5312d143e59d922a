"""What `Run.keep` saves of a PyTorch optimizer, which makes its state only at its first step."""

import io
import json
import sys
from typing import Any

import numpy as np

from nbrollout.engines.torch import modules


def is_optimizer(candidate: Any) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Such as `lr`. Those of any later group of parameters have its number in their names."""
    return {
        f"param_groups[{number}].{name}" if number else name: value
        for number, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name not in ("params", "param_names")
    }


class OptimizerState:
    """An optimizer's moments and counts, as one variable of bytes. Its settings are no part of that."""

    shape = None
    """A new optimizer has no state yet, so a saved one of any length may fit."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def read(self) -> np.ndarray:
        arrays: list[np.ndarray] = []

        def set_aside(tensor: Any) -> dict[str, int]:
            arrays.append(modules.array_of(tensor))
            return {"tensor": len(arrays) - 1}

        state = self._optimizer.state_dict()["state"]
        layout = json.dumps({"shapes": self._shapes(), "state": state}, default=set_aside)
        file = io.BytesIO()
        np.savez(file, *arrays, layout=layout)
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
        state = {int(number): entry for number, entry in layout["state"].items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    def _shapes(self) -> list[list[int]]:
        return [list(each.shape) for group in self._optimizer.param_groups for each in group["params"]]
