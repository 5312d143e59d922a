"""Action masks: where one is found, its shape, and `Random`, which needs no more."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace
from nbrollout.policy.heads.samplers import Choices

USUAL_NAME = "action_mask"
"""The name under which Gymnasium's and PettingZoo's envs give a mask."""
PARAMETER_NAMES = ("mask", "masks", "action_mask", "action_masks")
"""The names of the parameter by which a user's function asks for the mask."""


class Random:
    """A policy that picks uniformly among the legal actions. Without a mask, it is the same as `policy=None`.

    Args:
        mask: The name of the mask: a key of a Dict observation, or else a key of `info`, or else a method of the env.

    Raises:
        TypeError: `mask` is not a name.

    Example:
        >>> with nbr.RolloutPool("Taxi-v4", nbr.Random(mask="action_mask"), seed=0) as pool:
        ...     batch = pool.collect(100)
        >>> bool((batch.rewards > -10).all())  # An illegal pick-up or drop-off would cost 10.
        True
    """

    def __init__(self, mask: str | None = None) -> None:
        self.mask = checked_name(mask)

    def __repr__(self) -> str:
        return f"Random(mask={self.mask!r})"


@dataclass(frozen=True)
class MaskSpec:
    """A policy's `mask=`, checked against the spaces."""

    name: str
    is_observed: bool
    """Whether it is a key of the observation. If not, only a worker can tell whether it is in `info` or a method."""
    choices: Choices

    @property
    def width(self) -> int:
        return sum(self.choices.sizes)

    def has_action(self, rows: np.ndarray) -> Any:
        """Which rows allow an action, which for MultiDiscrete takes a choice in each part."""
        if not self.choices.shape:
            return rows.any(1)
        return np.all([rows[:, span].any(1) for span in self.choices.spans], 0)


def checked_name(mask: Any) -> str | None:
    if not (mask is None or isinstance(mask, str)):
        raise TypeError(
            f'mask must be the name under which the env gives its mask, such as "action_mask"; not {mask!r:.80}.'
        )
    return mask


def observed_leaves(mask: Any, observations: FlatSpace) -> tuple[int, ...]:
    """The indices of the observation's leaves that are the mask. A network need not take those."""
    return tuple(at for at, leaf in enumerate(observations.leaves) if mask is not None and leaf.path[:1] == (mask,))


def mask_spec(mask: Any, observations: FlatSpace, actions: FlatSpace) -> MaskSpec | None:
    name = checked_name(mask)
    if name is None:
        return None
    choices = Choices.of(actions.space)
    if choices is None:
        raise ValueError(f"mask= is for Discrete and MultiDiscrete actions, but the action space is {actions.space}.")
    leaves = [observations.leaves[at] for at in observed_leaves(name, observations)]
    spec = MaskSpec(name, bool(leaves), choices)
    if leaves and sum(math.prod(leaf.shape) for leaf in leaves) != spec.width:
        assert isinstance(observations.space, spaces.Dict)
        raise ValueError(
            f"The mask {name!r} in the env's observations is {observations.space[name]}, but {actions.space} needs "
            f"shape {(spec.width,)}: an entry for each action."
        )
    return spec


def as_flat_mask(mask: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    """An array of this shape. A MultiDiscrete's mask may come as a tuple or a list, with an array for each part."""
    try:
        is_in_parts = isinstance(mask, tuple | list) and all(np.ndim(part) == len(shape) for part in mask)
        array = np.concatenate(mask, -1) if is_in_parts else np.asarray(mask)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{what} is {mask!r:.80}, but must be an array with 1 for each legal action and 0 for the others."
        )
    # Further axes are those of a board, or of parts that have the same size.
    lead = len(shape) - 1
    if array.ndim <= lead or (*array.shape[:lead], math.prod(array.shape[lead:])) != shape:
        raise ValueError(f"{what} has shape {array.shape}, but needs {shape}: an entry for each action.")
    return array.reshape(shape)


def in_parts(mask: Any, choices: Choices) -> list[np.ndarray]:
    """One state's mask as an array for each part of the action. A Discrete action has one part."""
    flat = as_flat_mask(mask, (sum(choices.sizes),), "The game's mask")
    return [flat[span] for span in choices.spans]


def random_action(space: spaces.Space[Any], mask: Any, rng: np.random.Generator, agent: Any) -> Any:
    """Picks uniformly among an agent's legal moves. `mask` may be None."""
    choices = None if mask is None else Choices.of(space)
    if choices is None:
        space.seed(int(rng.integers(2**31)))
        return space.sample(mask)
    parts = in_parts(mask, choices)
    if not all(part.any() for part in parts):
        raise ValueError(f"It is {agent!r}'s turn, but the game's mask allows it no move.")
    if isinstance(space, spaces.Discrete):
        moves = np.flatnonzero(parts[0])
        return moves[rng.integers(len(moves))] + space.start
    flat_space = spaces.MultiDiscrete(list(choices.sizes), seed=int(rng.integers(2**31)))
    indices = flat_space.sample(tuple((part != 0).astype(np.int8) for part in parts))
    return choices.actions(indices[None])[0].astype(space.dtype)


def later_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters after a function's first that can be passed by name."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some functions that are written in C have no signature.
        return []
    return [each for each in parameters[1:] if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def missing_mask(name: str) -> ValueError:
    return ValueError(
        f"This policy has mask={name!r}, which is not part of the observation, so it must be passed as well: "
        f'mask=info[{name!r}] for one step, or mask=batch.extras["mask"] for a batch.'
    )


def find_mask(name: str, game: Any, agent: Any, observation: Any, info: Mapping[str, Any]) -> Any:
    """An agent's mask, from its observation, its info or a method of the game. It is None if there is none."""
    if isinstance(observation, Mapping) and name in observation:
        return observation[name]
    if name in info:
        return info[name]
    for owner in (game, game.unwrapped):
        method = getattr(owner, name, None)
        if callable(method):
            return method(agent) if inspect.signature(method).parameters else method()
    return None
