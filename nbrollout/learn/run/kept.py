"""What a learner has given to `Run.keep`: its networks, optimizers, arrays and replay buffers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbrollout.core.spaces import has_nan
from nbrollout.engines.registry import engine_for, is_network
from nbrollout.engines.tensorflow.networks import is_generator
from nbrollout.engines.torch import optimizers as torch_optimizers
from nbrollout.engines.weights import is_variable, value_of
from nbrollout.learn.parts.replay_buffer import ReplayBuffer


class Kept:
    """The things by their keywords."""

    def __init__(self, of_the_policy: Sequence[Any]) -> None:
        """`of_the_policy` has the head's variables, which a run saves without being asked."""
        self.things: dict[str, Any] = {}
        self._covered = frozenset(map(id, of_the_policy))

    def variables_of(self, name: str, thing: Any) -> Iterator[tuple[str, Any]]:
        """The arrays and variables in a thing other than a replay buffer, each with a name for errors."""
        for path, part in _parts(name, thing):
            if isinstance(part, np.ndarray) or is_variable(part):
                yield path, part
            elif _is_from_torch_optim(part):
                yield path, torch_optimizers.TrainingState(part, self._covered)
            elif hasattr(part, "apply_gradients"):
                if not part.built:
                    raise ValueError(f"{path} has no variables to keep yet. Call {path}.build(variables) first.")
                # The learning rate is a setting, which the call that resumes may change.
                yield from ((each.path, each) for each in part.variables if each.name != "learning_rate")
            else:
                yield from _weights_of(path, part)

    def values(self) -> dict[str, list[np.ndarray]]:
        return {
            name: [value_of(variable) for _, variable in self.variables_of(name, thing)]
            for name, thing in self.things.items()
            if not isinstance(thing, ReplayBuffer)
        }

    def has_nan_in_variables(self) -> bool:
        """Looks at networks, optimizers and variables, and not at plain arrays."""
        parts = [pair for pair in _parts_of_all(self.things) if not isinstance(pair[1], np.ndarray | ReplayBuffer)]
        return any(has_nan(value_of(variable)) for pair in parts for _, variable in self.variables_of(*pair))

    def buffer_records(self) -> dict[str, dict[str, Any]]:
        return {name: thing._to_record() for name, thing in self.things.items() if isinstance(thing, ReplayBuffer)}


def networks_in(things: Mapping[str, Any]) -> dict[str, Any]:
    return {f"kept {path}": part for path, part in _parts_of_all(things) if is_network(part)}


def settings_in(things: Mapping[str, Any]) -> dict[str, Any]:
    """The networks and the optimizers' settings, which a hand-written learner may tell `Run` in no other way."""
    settings: dict[str, Any] = {}
    for path, part in _parts_of_all(things):
        if is_network(part):
            settings[f"the kept {path}"] = part
        elif (options := _options_of_optimizer(part)) is not None:
            settings[f"the kept {path}"] = getattr(part, "stands_for", type(part))
            for name, value in options.items():
                settings[f"the kept {path}.{name}"] = np.float32(value) if isinstance(value, float) else value
    return settings


def _options_of_optimizer(part: Any) -> dict[str, Any] | None:
    """None if it is no optimizer or scheduler."""
    if _is_from_torch_optim(part):
        return torch_optimizers.settings_of(part)
    if hasattr(part, "apply_gradients"):
        return {name: value for name, value in part.get_config().items() if name != "name"}
    return None


def _is_from_torch_optim(part: Any) -> bool:
    return torch_optimizers.is_optimizer(part) or torch_optimizers.is_scheduler(part)


def _weights_of(path: str, net: Any) -> list[tuple[str, Any]]:
    try:
        named = engine_for(net).named_weights(net)
    except TypeError:
        raise TypeError(
            f"keep takes networks, optimizers, variables and arrays, and {path} is {net!r:.80}. "
            "Put other values in run.state."
        ) from None
    if not named:
        raise ValueError(f"{path} has no weights to keep yet. Build it first.")
    return named


def _parts_of_all(things: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [pair for name, thing in things.items() for pair in _parts(name, thing)]


def _parts(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, list | tuple | Mapping):
        for key, part in thing.items() if isinstance(thing, Mapping) else enumerate(thing):
            yield from _parts(f"{name}[{key!r}]", part)
    else:
        yield name, thing.state if is_generator(thing) else thing
