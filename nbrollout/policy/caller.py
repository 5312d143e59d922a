"""Chooses actions for observations that are passed by hand, in the notebook or inside an env in a worker."""

import math
import threading
from typing import Any

import numpy as np

from nbrollout.errors import WarnOnce
from nbrollout.policy.actors import check_output, split_outputs
from nbrollout.policy.engines.base import Network
from nbrollout.policy.head_config import HeadConfig
from nbrollout.policy.masks import as_flat_mask, missing_mask
from nbrollout.spaces import FlatSpace, Leaf, has_nan, leaves_of, map_nested


class PolicyCaller:
    """What `policy(observation)` runs. It scales, samples and clips with the same code as a pool's workers."""

    def __init__(self, observations: FlatSpace, actions: FlatSpace) -> None:
        self.observations, self.actions = observations, actions
        self._clip = actions.clipper()
        self._lock = threading.Lock()  # A LiteRT interpreter has one set of buffers.
        self._warn_once = WarnOnce()

    def __call__(
        self,
        config: HeadConfig,
        network: Network,
        observation: Any,
        deterministic: bool,
        mask: Any,
        state: Any,
        rng: Any = np.random,
    ) -> Any:
        """By default it samples from NumPy's global generator, which `np.random.seed` and a pool's seed both set."""
        lead, rows = self._rows(observation)
        sampler, count = config.sampler, len(rows[0])
        if mask is None and config.mask is not None:
            if not config.mask.is_observed:
                raise missing_mask(config.mask.name)
            mask = observation[config.mask.name]
        if config.scalings:
            rows = [scaling(part) for scaling, part in zip(config.scalings, rows)]
        before = _state_rows(config.state, state, lead)
        with self._lock:
            outputs = network(rows + before)
        output, after = split_outputs([each for at, each in enumerate(outputs) if at != config.value_at], before)
        if mask is not None:
            output = _masked(output, mask, lead, sampler.ruled_out)
        check_output(sampler, output, rows)
        noise = None
        if sampler.noise_width and not deterministic:
            # It is looked up by name, because a `Generator`'s method crashes Python if `rng` is no `Generator`.
            noise = sampler.shaped(getattr(rng, sampler.draw.__name__)((count, sampler.noise_width)))
        action = self.actions.nest([_with_lead(part, lead) for part in self._clip(sampler.choose(output, noise))])
        if config.state is None:
            return action
        parts = iter(after)
        return action, map_nested(lambda _: _with_lead(next(parts), lead), config.state)

    def _rows(self, observation: Any) -> tuple[tuple[int, ...], list[np.ndarray]]:
        """The sizes of the observation's leading axes, which are none for a single one, and its leaves as rows."""
        space = self.observations
        parts = {
            at: _array(space.part(observation, leaf, "observation"), leaf)
            for at, leaf in enumerate(space.leaves)
            if not leaf.is_ragged
        }
        at, first = next(iter(parts.items()))
        lead = first.shape[: max(0, first.ndim - len(space.leaves[at].shape))]
        if not (count := math.prod(lead)):
            raise ValueError("This batch holds no observation, so there is no action to choose.")
        rows = [
            leaf.fit(parts[at], "observation", lead).reshape(count, *leaf.shape) if at in parts else np.empty(count)
            for at, leaf in enumerate(space.leaves)
        ]
        if any(map(has_nan, parts.values())):
            self._warn_once("The policy was given an observation that holds NaN, so its action may mean nothing.")
        return lead, rows


def _array(part: Any, leaf: Leaf) -> np.ndarray:
    if isinstance(part, tuple) and len(part) == 2 and isinstance(part[1], dict):
        raise TypeError("The policy takes an observation, and was given (observation, info). Unpack env.reset().")
    try:
        return np.asarray(part)
    except ValueError:
        raise ValueError(f"{leaf.name('observation')} is no array of {leaf.space}: it is {part!r:.80}.") from None


def _with_lead(rows: np.ndarray, lead: tuple[int, ...]) -> Any:
    return rows.reshape(*lead, *rows.shape[1:]) if lead else rows[0]


def _state_rows(initial: Any, state: Any, lead: tuple[int, ...]) -> list[np.ndarray]:
    if initial is None:
        if state is not None:
            raise ValueError("This policy isn't recurrent, so it takes no state. Leave state out.")
        return []
    own, count = leaves_of(initial), math.prod(lead)
    if state is None:
        return [np.repeat(part[None], count, 0) for part in own]
    parts = [
        np.asarray(part, np.float32) for part in ([state] if isinstance(initial, np.ndarray) else leaves_of(state))
    ]
    given, needed = [part.shape for part in parts], [lead + part.shape for part in own]
    if given != needed:
        raise ValueError(
            f"state has shape {given}, but these observations need {needed}. Pass the state that the last call "
            "returned, or None at the start of an episode."
        )
    return [part.reshape(count, *each.shape) for part, each in zip(parts, own)]


def _masked(output: np.ndarray, mask: Any, lead: tuple[int, ...], ruled_out: float | None) -> np.ndarray:
    if ruled_out is None:
        raise ValueError("mask= is for a policy that picks among Discrete or MultiDiscrete actions by their scores.")
    allowed = as_flat_mask(mask, (*lead, output.shape[1]), "mask")
    if allowed.dtype != bool and not ((allowed == 0) | (allowed == 1)).all():
        raise ValueError(f"mask must hold 1 for each legal action and 0 for the others, not {mask!r:.80}.")
    if not allowed.any(-1).all():
        raise ValueError("mask allows no action. Don't ask for an action in a state that has none.")
    return np.where(allowed.reshape(output.shape), output, ruled_out)
