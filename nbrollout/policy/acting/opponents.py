"""Chooses the moves of the other players in a game."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.policy.acting import masks
from nbrollout.policy.acting.functions import Unbatched
from nbrollout.policy.heads.samplers import Choices
from nbrollout.policy.keeping.frozen import FrozenPolicy

MAX_MOVES_WITHOUT_LEARNER = 10_000
"""How far a game is played on once the learner is out, since it may have no end of its own."""


def check_opponent(policy: Any, argument: str = "opponent") -> None:
    """Raises unless `Opponent` can take this."""
    if hasattr(policy, "frozen"):
        raise TypeError(f"{argument} is a head, whose weights would change under the env. Pass policy.frozen().")
    if isinstance(policy, FrozenPolicy):
        policy._check_runnable()
    elif isinstance(policy, Unbatched):
        _wanted_keywords(policy.fn)
    elif callable(policy):
        _wanted_keywords(policy)
    elif not (policy is None or isinstance(policy, masks.Random)):
        raise TypeError(
            f"{argument} must be a FrozenPolicy, a function of one observation, or None; not {policy!r:.80}."
        )


class Opponent:
    """A frozen policy, a function or random play, behind one way of asking for a move."""

    def __init__(self, policy: Any, subject: str = "The opponent") -> None:
        """`subject` is what an error calls it."""
        self._subject = subject
        self._mask_name = masks.USUAL_NAME
        self._frozen = policy._loaded if isinstance(policy, FrozenPolicy) else None
        self._function: Callable[..., Any] | None = None
        self._keywords: dict[str, str] = {}
        self._states: dict[Any, Any] = {}
        """The state of a recurrent policy, for each seat that it plays."""
        if self._frozen is not None:
            _, config, _ = self._frozen
            if config.mask is not None:
                self._mask_name = config.mask.name
        elif isinstance(policy, masks.Random):
            self._mask_name = policy.mask or masks.USUAL_NAME
        elif policy is not None:
            self._function = policy.fn if isinstance(policy, Unbatched) else policy
            self._keywords = _wanted_keywords(self._function)

    def start_game(self) -> None:
        self._states = {}

    def move(self, game: Any, agent: Any, observation: Any, info: Mapping[str, Any], rng: np.random.Generator) -> Any:
        mask = masks.find_mask(self._mask_name, game, agent, observation, info)
        if mask is None and self._mask_name != masks.USUAL_NAME:
            mask = masks.find_mask(masks.USUAL_NAME, game, agent, observation, info)
        if self._frozen is not None:
            return self._frozen_move(agent, observation, mask, rng)
        space = game.action_space(agent)
        if self._function is None:
            return masks.random_action(space, mask, rng, agent)
        offered = {"mask": mask, "info": info}
        keywords = {name: offered[kind] for name, kind in self._keywords.items()}
        # A function that looks ahead may try moves on what it is given, and the game may share those arrays.
        seen, keywords = _own_copy((observation, keywords))
        action = self._function(seen, **keywords)
        choices = None if mask is None else Choices.of(space)
        if choices is not None:
            _check_move(action, space, masks.in_parts(mask, choices), agent, self._subject)
        return action

    def _frozen_move(self, agent: Any, observation: Any, mask: Any, rng: np.random.Generator) -> Any:
        assert self._frozen is not None
        caller, config, network = self._frozen
        if config.sampler.ruled_out is None:  # This kind of head can't use a mask.
            mask = None
        result = caller(config, network, observation, False, mask, self._states.get(agent), rng)
        if config.state is None:
            return result
        action, self._states[agent] = result
        return action


def _own_copy(value: Any) -> Any:
    """Copies arrays and their containers. Anything else in an info, such as the game itself, stays as it is."""
    if type(value) is dict:
        return {key: _own_copy(each) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_own_copy, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _wanted_keywords(function: Callable[..., Any]) -> dict[str, str]:
    """For each parameter after the observation that the function wants filled, "mask" or "info"."""
    wanted = {}
    for parameter in masks.later_parameters(function):
        is_required = parameter.default is parameter.empty
        if parameter.name in ("info", "infos") and (is_required or parameter.default is None):
            wanted[parameter.name] = "info"
        elif is_required or (parameter.name in masks.PARAMETER_NAMES and parameter.default is None):
            wanted[parameter.name] = "mask"
    if list(wanted.values()).count("mask") > 1:
        raise TypeError(
            f"The opponent has the parameters {list(wanted)} after the observation, but only `mask` and `info` can be "
            "given to it."
        )
    return wanted


def _check_move(
    action: Any, space: spaces.Discrete | spaces.MultiDiscrete, parts: list[np.ndarray], agent: Any, subject: str
) -> None:
    starts = np.ravel(space.start)
    if space.contains(action) and all(part[index] for part, index in zip(parts, np.ravel(action) - starts)):
        return
    legal = [(np.flatnonzero(part) + start).tolist() for part, start in zip(parts, starts)]
    raise ValueError(
        f"{subject} played {action!r:.80} as {agent!r}, but the legal moves are "
        f"{legal if space.shape else legal[0]}. A function can read them from a second parameter, `mask`."
    )
