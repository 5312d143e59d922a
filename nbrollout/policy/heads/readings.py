"""Works out what each of a network's outputs stands for: the value, the new state, or a part of the action."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace, Leaf, leaves_of
from nbrollout.engines import matching
from nbrollout.engines.base import NetworkOutput
from nbrollout.policy.heads.samplers import Choices

_VALUE_NAME = r"(?i)(state_?)?(values?|critic|baseline|vf?)(_?(head|out|output|net|layer|fn|pred))?_?\d*"


class ActionOutputs:
    """The outputs from which a head chooses actions, with the action space that they must fit."""

    def __init__(
        self, head_name: str, every: Sequence[NetworkOutput], value_at: int | None, state: Any, actions: FlatSpace
    ) -> None:
        """`every` has all of the network's outputs. The value and the new state are left out of `each`."""
        self.head_name = head_name
        self.each = _without_state([output for at, output in enumerate(every) if at != value_at], state)
        self.widths = [output.width for output in self.each]
        self.actions = actions
        self.space = actions.space

    def choices(self, *, may_be_several: bool) -> Choices:
        """The layout of the scores, for a head that needs one for each discrete action."""
        choices = Choices.of(self.space)
        if choices is None or (choices.shape and not may_be_several):
            raise self.wrong_space("Discrete actions")
        if tuple(self.widths) not in ((choices.width,), choices.sizes):
            raise self.wrong_shape(str((None, choices.width)))
        return choices

    def refuse_dict(self) -> None:
        """For an action that has no keys. Several outputs are then put side by side, and a dict has no order."""
        if len(self.each) > 1 and any(matching.keys_of(output.path) for output in self.each):
            raise ValueError(
                f"The network returns a dict with the keys {[output.label for output in self.each]}, but {self.space} "
                "has no keys. Return a tensor, or a list of them."
            )

    def order_of_parts(self, fits: Callable[[NetworkOutput, Leaf], bool]) -> list[int]:
        """The index of the output for each leaf of a Dict or Tuple action.

        They are paired by name, then by a Tuple's order, and a key that is left takes the only output that `fits` it.
        """
        leaves = self.actions.leaves
        parts = matching.paths_of(self.actions.nest(range(len(leaves))))
        labels = [output.label for output in self.each]
        keys = [leaf.name("action") for leaf in leaves]
        named = [matching.named_part(output.path, output.label, parts) for output in self.each]
        pairs = {at: part for at, part in enumerate(named) if part is not None and named.count(part) == 1}
        if any(matching.keys_of(output.path) and at not in pairs for at, output in enumerate(self.each)):
            raise ValueError(f"The network returns a dict with the keys {labels}, but the action's parts are {keys}.")
        unnamed = [at for at in range(len(self.each)) if at not in pairs]
        free = [part for part in range(len(leaves)) if part not in pairs.values()]
        if len(unnamed) == len(free) and any(matching.keys_of(parts[part]) for part in free):
            fitting = {at: [part for part in free if fits(self.each[at], leaves[part])] for at in unnamed}
            pairs |= matching.only_matching(fitting, labels, parts)
            unnamed = [at for at in unnamed if at not in pairs]
            free = [part for part in free if part not in pairs.values()]
            if unnamed and all(set(fitting[at]) & set(free) for at in unnamed):
                raise ValueError(
                    f"The network's outputs {[labels[at] for at in unnamed]} fit {[keys[part] for part in free]} in "
                    "more than one way. Return a dict with the action's keys, or name each output's layer after its "
                    "key."
                )
        pairs |= zip(unnamed, free)
        return sorted(pairs, key=pairs.__getitem__)

    def wrong_space(self, wanted: str) -> ValueError:
        advice = _suggestion(self.actions)
        return ValueError(f"{self.head_name} is for {wanted}, but the action space is {self.space}. {advice}")

    def wrong_shape(self, needed: str, advice: str = "Change the size of its last layer.") -> ValueError:
        shown = " and ".join(str((None, *output.shape)) for output in self.each)
        if len(self.widths) > 1 and self.widths[-1] == 1:
            advice = f"If its last output is the value, make it the critic too: nbr.{self.head_name}(net, critic=net)."
        elif self.each[0].has_ties:
            advice = "Change the table's shape."
        return ValueError(
            f"The network's output has shape {shown}, but {self.head_name} over {self.space} needs {needed}. {advice}"
        )


def is_float_box(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f"


def _suggestion(actions: FlatSpace) -> str:
    if Choices.of(actions.space) is not None:
        return "Use nbr.Categorical."
    if is_float_box(actions.space):
        return "Use nbr.Gaussian or nbr.SquashedGaussian."
    if all(leaf.is_discrete or is_float_box(leaf.space) for leaf in actions.leaves):
        return "Use nbr.Hybrid, with an output for each part of the action."
    if any(leaf.is_ragged for leaf in actions.leaves):
        return "No head can choose a part that has no fixed shape, so use a function as the policy."
    return (
        "Use nbr.Deterministic with outputs that are rounded to whole numbers, or a function as the policy. To sample "
        "or train, give the env a MultiDiscrete in the place of a Box of whole numbers."
    )


def named_value(outputs: Sequence[NetworkOutput], other_names: Collection[Any] = ()) -> int | None:
    """The index of the one output that is named for a value. `other_names` are known to mean something else."""
    found = [
        at
        for at, output in enumerate(outputs)
        if output.width == 1 and re.fullmatch(_VALUE_NAME, output.label) and output.label not in other_names
    ]
    return found[0] if len(found) == 1 else None


def value_position(
    outputs: Sequence[NetworkOutput], state: Any, actions: FlatSpace, *, is_own_critic: bool
) -> int | None:
    """The index of the value among the network's outputs, if it gives one.

    That is the output which is named for it; or else, with `critic=net`, the last, or the last before the new state.
    """
    sizes = [output.width for output in outputs]
    state_sizes = [] if state is None else [part.size for part in leaves_of(state)]
    if len(sizes) < len(state_sizes) + 2:
        return None
    if len(sizes) > len(state_sizes) + len(actions.leaves):
        named = named_value(outputs, [leaf.path[-1] for leaf in actions.leaves if leaf.path])
        if named is not None:
            return named
    if not is_own_critic:
        return None
    is_last = sizes[-1 - len(state_sizes) :] == [*state_sizes, 1]
    at = len(sizes) - 1 if is_last else len(sizes) - 1 - len(state_sizes)
    if sizes[at] != 1:
        shape = (None, *outputs[at].shape)
        raise ValueError(
            f"With critic=net, the network's last output must be the value, of shape (None, 1), not {shape}."
        )
    return at


def _without_state(outputs: list[NetworkOutput], state: Any) -> list[NetworkOutput]:
    if state is None:
        return outputs
    shapes = [part.shape for part in leaves_of(state)]
    given = [output.shape for output in outputs]
    if len(given) <= len(shapes) or list(map(math.prod, given[-len(shapes) :])) != list(map(math.prod, shapes)):
        raise ValueError(
            f"With state=, the network must return [output, new_state]. The state has shape {shapes}, and the "
            f"network's outputs have {[(None, *shape) for shape in given]}."
        )
    paths = [output.path for output in outputs[-len(shapes) :]]
    if any(isinstance(path[0], str) for path in paths if path):
        raise ValueError("With state=, the network must return the list [output, new_state], and not a dict.")
    if matching.state_order(paths, state) != list(range(len(paths))):
        raise ValueError(f"The network's new state must have its keys in the order of state=: {list(state)}.")
    return outputs[: -len(shapes)]
