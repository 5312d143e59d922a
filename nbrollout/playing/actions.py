"""Checks a player's actions against the space, and finds the action that some held keys stand for."""

import difflib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace, Leaf
from nbrollout.playing.worker import EnvFacts
from nbrollout.policy.heads.samplers import Choices

Parts = list[np.ndarray]
"""An action as its leaves, each a batch of one."""

_NAMED_KEYS = (
    *("ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight", "Space", "Enter", "Shift", "Backspace", "Delete"),
    *("Home", "End", "PageUp", "PageDown"),
)
_KEY_CODE = re.compile(r"Key[A-Z]|Digit\d|Numpad\d")
"""These name a place on the keyboard, whichever letter the layout has there."""
_DOES_NOTHING = re.compile(r"no.?op|(do )?nothing|none|no (action|torque|push)|idle|stay|wait", re.IGNORECASE)


def checked_action(space: FlatSpace, action: Any, what: str) -> Parts:
    """A Box's values may lie outside its bounds. `what` names the action in an error."""
    parts = []
    for leaf in space.leaves:
        value = space.part(action, leaf, what)
        if leaf.is_ragged and not leaf.space.contains(value):
            raise ValueError(f"{leaf.name(what)} is {value!r:.80}, which is outside {leaf.space}.")
        try:
            parts.append(leaf.fit_action([leaf.fit(value, what)], what, 1))
        except FloatingPointError as error:
            raise ValueError(str(error)) from None
    return parts


def why_illegal(space: FlatSpace, parts: Parts, mask: np.ndarray | None) -> str:
    """Returns a sentence for an action that the mask forbids, and otherwise an empty text."""
    choices = Choices.of(space.space)
    if mask is None or choices is None:
        return ""
    starts = np.ravel(space.space.start)
    for index, (value, start, span) in enumerate(zip(parts[0].flat, starts, choices.spans)):
        if not mask[span][value - start]:
            legal = str((np.flatnonzero(mask[span]) + start).tolist())
            where = f" in part {index}" if choices.shape else ""
            return f"The action {value}{where} is illegal now. The env's mask allows {legal:.200}."
    return ""


def neutral(leaf: Leaf) -> np.ndarray:
    """The leaf's value that is nearest to zero."""
    return np.clip(0, *bounds(leaf)).astype(leaf.dtype)


def bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each entry of a leaf that has a fixed shape."""
    space = leaf.space
    if isinstance(space, spaces.Box):
        return space.low, space.high
    low = np.full(leaf.shape, getattr(space, "start", 0), np.int64)
    count = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
    return low, low + np.asarray(count, np.int64) - 1


def key_names(keys: Any) -> dict[tuple[str, ...], Any]:
    """Checks the form of `keys`. Each entry gets a tuple of keys as play.js names them, which is empty for None."""
    if not isinstance(keys, Mapping) or all(key in (None, ()) for key in keys):
        raise TypeError(f'keys must be a dict from keys to actions, such as {{"ArrowUp": 2}}; not {keys!r:.80}.')
    named: dict[tuple[str, ...], Any] = {}
    for key, action in keys.items():
        if key is None:
            chord: tuple[str, ...] = ()
        else:
            chord = tuple(sorted(set(map(_key_name, key if isinstance(key, tuple | frozenset) else [key]))))
        if chord in named:
            raise ValueError(f"keys has {key!r} twice. A letter is the same key in upper and lower case.")
        named[chord] = action
    return named


def _key_name(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError(f'keys must name each key as text, such as "ArrowUp", "a" or "1"; not {key!r:.80}.')
    if key == " ":
        return "Space"
    if len(key) == 1 and key.isprintable():
        return key.lower()
    if _KEY_CODE.fullmatch(key):
        return key
    known = {name.lower(): name for name in _NAMED_KEYS}
    if key.lower() in known:
        return known[key.lower()]
    if key.lower() in ("tab", "escape", "control", "alt", "meta"):
        raise ValueError(f"{key!r} can't be played with: Tab leaves the game, Escape pauses it, and shortcuts stay.")
    near = difflib.get_close_matches(key.lower(), known, 1)
    guess = known.get(f"arrow{key.lower()}") or (known[near[0]] if near else None)
    advice = f"Did you mean {guess!r}?" if guess else f"Use one character, or one of {', '.join(_NAMED_KEYS)}."
    raise ValueError(f"Browsers have no key {key!r}. {advice}")


class KeyMap:
    """The action of each key or chord, and `idle` for when none is held. If `idle` is None, the game then waits."""

    def __init__(self, named: Mapping[tuple[str, ...], Any], facts: EnvFacts) -> None:
        self._space = FlatSpace(facts.action_space)
        self.chords = {chord: self._checked(chord, action) for chord, action in named.items() if chord}
        leaves = self._space.leaves
        is_one_choice = isinstance(facts.action_space, spaces.Discrete)
        self._neutral = None
        if not (is_one_choice or any(leaf.is_ragged for leaf in leaves)):
            self._neutral = [neutral(leaf).reshape(1, *leaf.shape) for leaf in leaves]
        if () in named:
            self.idle = None if named[()] is None else self._checked((), named[()])
        elif facts.game:
            self.idle = None
        else:
            self.idle = self._spare_action(facts) if is_one_choice else self._neutral

    def candidates(self, held: Sequence[str]) -> Iterator[Parts]:
        """The actions to try for these keys, best first. The key that was pressed last comes last in `held`."""
        matches = [chord for chord in self.chords if set(chord) <= set(held)]
        # A chord takes the place of its own keys.
        matches = [chord for chord in matches if not any(set(chord) < set(other) for other in matches)]
        matches.sort(key=lambda chord: max(map(held.index, chord)))
        actions = [self.chords[chord] for chord in matches]
        has_many_entries = sum(math.prod(leaf.shape) for leaf in self._space.leaves) > 1
        if len(actions) > 1 and self._neutral is not None and has_many_entries:
            yield _combined(actions, self.idle or self._neutral)
        yield from reversed(actions)
        if self.idle is not None:
            yield self.idle

    def _checked(self, chord: tuple[str, ...], action: Any) -> Parts:
        what = f"The action for {' + '.join(map(repr, chord)) or 'no key'}"
        parts = checked_action(self._space, action, what)
        for leaf, part in zip(self._space.leaves, parts):
            if isinstance(leaf.space, spaces.Box) and not leaf.space.contains(part.reshape(leaf.shape)):
                raise ValueError(f"{leaf.name(what)} is {part[0]}, which is outside {leaf.space}.")
        return parts

    def _spare_action(self, facts: EnvFacts) -> Parts | None:
        """The Discrete action whose name says that it does nothing, or else the only one that has no key."""
        space = self._space.space
        found = [space.start + at for at, name in enumerate(facts.action_names or ()) if _DOES_NOTHING.fullmatch(name)]
        taken = {parts[0].item() for parts in self.chords.values()}
        if not found and len(taken) == space.n - 1:
            found = [action for action in range(space.start, space.start + space.n) if action not in taken]
        return self._checked((), found[0]) if found else None


def _combined(actions: Sequence[Parts], resting: Parts) -> Parts:
    """Each action sets the entries in which it differs from `resting`, so that one key steers while another drives."""
    combined = resting
    for action in actions:
        combined = [np.where(new != rest, new, old) for new, rest, old in zip(action, resting, combined)]
    return combined
