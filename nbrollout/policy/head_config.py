"""Checks in the notebook that a head, its network and the action space fit, and settles how actions are chosen."""

import math
import pickle
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout import validation
from nbrollout.policy import samplers
from nbrollout.policy.engines.base import Architecture, NetworkOutput
from nbrollout.policy.masks import MaskSpec, checked_name, mask_spec
from nbrollout.policy.normalization import Scaling, scalings
from nbrollout.spaces import FlatSpace, leaves_of, map_nested

_VALUE_NAME = re.compile(r"value|critic|baseline|^v[f_]?$", re.IGNORECASE)
_LOG_STD_NAME = re.compile(r"log_?(std|sigma|scale)", re.IGNORECASE)
_DEVIATION_NAME = re.compile(r"std|sigma|scale|variance|(^|_|log)var($|_)", re.IGNORECASE)


class _DefaultLogStd(float):
    """The default `log_std`. Its own type tells it apart from a 0.0 that the user passed on purpose."""


DEFAULT_LOG_STD = _DefaultLogStd(0.0)


@dataclass(frozen=True)
class HeadConfig:
    """Everything about a head that a worker needs besides its networks, as it was at one moment."""

    sampler: samplers.Sampler
    scalings: Sequence[Scaling] | None
    state: Any
    """The initial state of one env, nested as the user gave it."""
    mask: MaskSpec | None
    value_at: int | None
    """If the network is its own critic, which of its outputs is the value."""
    actor_id: int = 0
    """Changes when the head gets another network. The envs' recurrent states are then reset, being the old one's."""
    critic_reads_state: bool = False


def initial_state(state: Any) -> Any:
    """Checks a head's `state=`, and gives it as float32 arrays in the same nesting."""
    if state is None:
        return None
    if isinstance(state, list | tuple) and all(np.isscalar(each) for each in state):
        state = np.asarray(state)

    def checked(part: Any) -> np.ndarray:
        array = np.array(part.numpy() if hasattr(part, "numpy") else part)
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise TypeError(f"state must be one env's initial state, such as np.zeros(32); not {state!r:.80}.")
        return array.astype(np.float32)

    return map_nested(checked, state)


def read_log_std(log_std: Any) -> np.ndarray:
    value = np.array(log_std.numpy() if hasattr(log_std, "numpy") else log_std)
    if value.dtype.kind not in "iuf":
        raise TypeError(f"log_std must be a number, an array or a variable, not {log_std!r:.80}.")
    if not np.isfinite(value).all():
        raise ValueError(f"log_std holds NaN or infinity: {value}. If it is trained, lower the learning rate.")
    return value.astype(np.float64)


def read_epsilon(epsilon: Any) -> float:
    return validation.number("epsilon", epsilon.numpy() if hasattr(epsilon, "numpy") else epsilon, least=0, most=1)


_READERS: dict[str, Callable[[Any], Any]] = {
    "log_std": lambda value: None if isinstance(value, _DefaultLogStd) else read_log_std(value),
    "epsilon": read_epsilon,
    "mask": checked_name,
    "from_logits": lambda value: None if value is None else bool(value),
}


def read_settings(head: Any) -> dict[str, Any]:
    """A head's own settings as plain values. `log_std` is None if the user didn't give it."""
    return {name: _READERS[name](getattr(head, name)) for name in head._SETTINGS}


def settings_from(saved: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The reverse of `read_settings`: checked values for a head's attributes."""
    readers = _READERS | {"log_std": lambda value: DEFAULT_LOG_STD if value is None else read_log_std(value)[()]}
    return {name: readers[name](saved.get(name)) for name in names}


def spaces_of(head: Any) -> tuple[Any, Any]:
    if head.observation_space is None or head.action_space is None:
        raise ValueError(
            "This head doesn't know its spaces yet. Make a pool with it first, or set its observation_space and "
            "action_space."
        )
    return head.observation_space, head.action_space


def inputs_of(head: Any, state: Any, observations: FlatSpace) -> list[Any]:
    """All that `configure` reads of a head, in a form that is quick to compare. `state` is from `initial_state`."""
    values = [*read_settings(head).values(), checked_name(head.mask), state, scalings(head.normalize, observations)]
    return [head._KIND, head.critic is head.net, *[each if each is None else pickle.dumps(each) for each in values]]


def configure(
    head: Any, architecture: Architecture, observations: FlatSpace, actions: FlatSpace
) -> tuple[HeadConfig, list[str]]:
    """Checks a head against its compiled network and the spaces. It also gives warnings about what it assumed."""
    state = initial_state(head.state)
    value_at = value_position(head, architecture)
    outputs = action_outputs(architecture.outputs, value_at, state)
    names = architecture.traced and architecture.traced.names
    if names and not (isinstance(actions.space, spaces.Dict) and names == list(actions.space.keys())):
        raise ValueError(f"The network returns a dict with the keys {names}. Return a tensor, or a list of them.")
    factory = SamplerFactory(type(head).__name__, outputs, actions)
    sampler = factory.make(head._KIND, read_settings(head))
    mask = checked_mask(head.mask, sampler, observations, actions)
    return HeadConfig(sampler, scalings(head.normalize, observations), state, mask, value_at), factory.assumptions


def checked_mask(name: Any, sampler: samplers.Sampler, observations: FlatSpace, actions: FlatSpace) -> MaskSpec | None:
    if (mask := mask_spec(name, observations, actions)) and sampler.ruled_out is None:
        raise ValueError(
            f"With mask=, the network must give a score for each of the {mask.width} actions, not the action itself."
        )
    return mask


def check_critic(architecture: Architecture) -> None:
    if math.prod(shape := architecture.outputs[0].shape) != 1:
        raise ValueError(f"The critic's output has shape {(None, *shape)}, but a value needs (None, 1).")


def value_position(head: Any, architecture: Architecture) -> int | None:
    """With `critic=net`, the index of the value among the outputs: the last, or the last before the new state."""
    sizes = [math.prod(output.shape) for output in architecture.outputs]
    state = [] if head.state is None else [part.size for part in leaves_of(initial_state(head.state))]
    if head.critic is not head.net or len(sizes) < len(state) + 2:
        return None
    at = len(sizes) - 1 if sizes[-1 - len(state) :] == [*state, 1] else len(sizes) - 1 - len(state)
    if sizes[at] != 1:
        shape = (None, *architecture.outputs[at].shape)
        raise ValueError(
            f"With critic=net, the network's last output must be the value, of shape (None, 1), not {shape}."
        )
    return at


def action_outputs(all_outputs: Sequence[NetworkOutput], value_at: int | None, state: Any) -> list[NetworkOutput]:
    """The outputs that are neither the value nor the new state."""
    outputs = [output for at, output in enumerate(all_outputs) if at != value_at]
    if state is None:
        return outputs
    shapes, given = [part.shape for part in leaves_of(state)], [output.shape for output in outputs]
    if len(given) <= len(shapes) or list(map(math.prod, given[-len(shapes) :])) != list(map(math.prod, shapes)):
        raise ValueError(
            f"With state=, the network must return [output, new_state]. The state has shape {shapes}, and the "
            f"network's outputs have {[(None, *shape) for shape in given]}."
        )
    return outputs[: -len(shapes)]


class SamplerFactory:
    """Makes the `Sampler` for a network's outputs and an action space, or raises an error that says what doesn't fit.

    Where the outputs could be read in two ways, it adds a warning to `assumptions` that says which it chose.
    """

    def __init__(self, head_name: str, outputs: Sequence[NetworkOutput], flat_space: FlatSpace) -> None:
        """`outputs` must not include the recurrent state."""
        self.assumptions: list[str] = []
        self._name, self._outputs = head_name, outputs
        self._flat_space, self._space = flat_space, flat_space.space
        self._widths = [math.prod(output.shape) for output in outputs]

    def make(self, kind: str, settings: dict[str, Any]) -> samplers.Sampler:
        """`kind` names a built-in head, and `settings` are what `read_settings` gave for it."""
        match kind:
            case "Categorical":
                return self._categorical(settings["from_logits"])
            case "EpsilonGreedy":
                choices = self._scored_choices(may_be_several=False)
                return samplers.EpsilonSampler(choices, read_epsilon(settings["epsilon"]), self._outputs[0].has_ties)
            case "Gaussian" | "SquashedGaussian":
                return self._gaussian(settings["log_std"], squashed=kind == "SquashedGaussian")
            case "Deterministic":
                return self._deterministic()
        raise ValueError(f"There is no head called {kind!r:.40}.")

    def _categorical(self, from_logits: bool | None) -> samplers.Sampler:
        choices = self._scored_choices(may_be_several=True)
        if from_logits is None:
            from_logits = not all(output.is_probability for output in self._outputs)
            if from_logits and any(_looks_like_probabilities(output, choices) for output in self._outputs):
                self.assumptions.append(
                    "The network's output looks like probabilities, but it is read as logits, because it doesn't end "
                    "in a softmax. If it is probabilities, pass from_logits=False; if not, from_logits=True."
                )
        return samplers.CategoricalSampler(choices, bool(from_logits))

    def _gaussian(self, own_log_std: Any, *, squashed: bool) -> samplers.Sampler:
        space, log_std, bounds = self._space, None, None
        if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
            raise self._wrong_space("a Box of floats")
        size = math.prod(space.shape)
        if self._widths not in ([size], [2 * size], [size, size]):
            raise self._wrong_shape(f"{(None, *space.shape)} for the mean, or {(None, 2 * size)} for mean and log-std")
        if self._widths == [size]:
            given = read_log_std(DEFAULT_LOG_STD if own_log_std is None else own_log_std)
            if given.size not in (1, size):
                raise ValueError(
                    f"log_std has shape {given.shape}, but it must be one number or have shape {space.shape}."
                )
            log_std = np.broadcast_to(given.ravel(), size).copy()
        elif doubt := self._doubt_about_log_std(own_log_std):
            part = "second output" if len(self._outputs) == 2 else "output's second half"
            self.assumptions.append(f"{self._name} reads the network's {part} as the log-std, but {doubt}")
        if squashed:
            low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
            if not space.is_bounded() or (low >= high).any():
                raise ValueError(
                    f"SquashedGaussian needs finite bounds with low < high, unlike {space}. Use nbr.Gaussian."
                )
            bounds = (high + low) / 2, (high - low) / 2
        std = None if log_std is None else np.exp(log_std)
        return samplers.GaussianSampler(space.shape, np.dtype(space.dtype), log_std, std, bounds)

    def _deterministic(self) -> samplers.Sampler:
        leaves = self._flat_space.leaves
        widths = [sum(self._widths)] if self._flat_space.is_single else self._widths
        if len(widths) != len(leaves) or any(leaf.is_ragged for leaf in leaves):
            raise self._wrong_shape("one output for each part of it, and no ragged part")
        parts, starts = [], np.cumsum([0, *widths]).tolist()
        for leaf, at in zip(leaves, self._output_for_each_leaf()):
            start, width = starts[at], widths[at]
            choices, whole = samplers.Choices.of(leaf.space), (None, *leaf.shape)
            if choices is not None and width != sum(choices.sizes):
                if width != math.prod(leaf.shape):
                    raise self._wrong_shape(f"{(None, sum(choices.sizes))} for scores, or {whole} for the action")
                choices = None
            elif choices is None and width != math.prod(leaf.shape):
                raise self._wrong_shape(str(whole))
            parts.append((slice(start, start + width), leaf, choices))
        return samplers.DeterministicSampler(tuple(parts))

    def _output_for_each_leaf(self) -> list[int]:
        """The output's index for each part of the action: the one named after its key, or else the next in order."""
        names = [output.name for output in self._outputs]
        keys: list[Any] = [leaf.path[-1] if leaf.path else None for leaf in self._flat_space.leaves]
        named = [names.index(key) if names.count(key) == keys.count(key) == 1 else None for key in keys]
        others = (at for at in range(len(names)) if at not in named)
        return [next(others) if at is None else at for at in named]

    def _doubt_about_log_std(self, own_log_std: Any) -> str | None:
        """A reason to think that the output which is read as the log-std was meant as something else, or None."""
        first, last = self._outputs[0], self._outputs[-1]
        if first is not last:
            if _VALUE_NAME.search(last.name):
                return f"it is named {last.name!r}. For a value, pass the same network as critic= too."
            if _DEVIATION_NAME.search(first.name) and not _DEVIATION_NAME.search(last.name):
                return f"it is the first that is named {first.name!r}. Return [mean, log_std], in that order."
            if _DEVIATION_NAME.search(last.name) and not _LOG_STD_NAME.search(last.name):
                return f"it is named {last.name!r}. Return the log of the standard deviation, and name it log_std."
            if last.last_operation in ("Softplus", "Exp"):
                return f"it ends in {last.last_operation}, as a standard deviation would. Return its logarithm."
        if own_log_std is not None:
            return (
                "log_std was given too, and is ignored. Leave log_std out; or, to use it, make the network give "
                "only the mean. If that output is a value, pass the same network as critic= too."
            )
        return None

    def _scored_choices(self, *, may_be_several: bool) -> samplers.Choices:
        choices = samplers.Choices.of(self._space)
        if choices is None or (choices.shape and not may_be_several):
            raise self._wrong_space("Discrete actions")
        if tuple(self._widths) not in ((sum(choices.sizes),), choices.sizes):
            raise self._wrong_shape(str((None, sum(choices.sizes))))
        return choices

    def _wrong_space(self, wanted: str) -> ValueError:
        space = self._space
        return ValueError(f"{self._name} is for {wanted}, but the action space is {space}. {_suggestion(space)}")

    def _wrong_shape(self, needed: str) -> ValueError:
        shown = " and ".join(str((None, *output.shape)) for output in self._outputs)
        advice = "Change the table's shape." if self._outputs[0].has_ties else "Change the size of its last layer."
        if len(self._widths) > 1 and self._widths[-1] == 1:
            advice = f"If its last output is the value, make it the critic too: nbr.{self._name}(net, critic=net)."
        return ValueError(
            f"The network's output has shape {shown}, but {self._name} over {self._space} needs {needed}. {advice}"
        )


def _looks_like_probabilities(output: NetworkOutput, choices: samplers.Choices) -> bool:
    if output.sample is None:
        return False
    rows = output.sample.reshape(len(output.sample), -1).astype(np.float64)
    rows = rows[np.isfinite(rows).all(1) & rows.any(1)]  # A sampled mask may rule out every action.
    if not len(rows) or rows.min() < 0:
        return False
    sums = rows.sum(1)
    return output.is_bounded or any(np.allclose(sums, total, atol=2e-3) for total in (1, len(choices.sizes)))


def _suggestion(space: Any) -> str:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "Use nbr.Categorical."
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        return "Use nbr.Gaussian or nbr.SquashedGaussian."
    return "Use nbr.Deterministic, or a function that returns the actions."
