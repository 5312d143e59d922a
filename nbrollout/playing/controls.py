"""Lays out the buttons and sliders for an action space, as JSON for play.js, and reads back what they are set to."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace, Leaf, map_nested
from nbrollout.display.markup import printable
from nbrollout.playing.actions import KeyMap, Parts, bounds, neutral
from nbrollout.playing.worker import EnvFacts

_MOST_BUTTONS = 5000
"""Chess has 4,672 moves, of which the page shows only the legal ones."""
_MOST_BUTTONS_IN_A_FIELD = 12
_MOST_FIELDS = 100
_WIDEST_BOUND = 1e6
"""A bound beyond this stands for "unbounded"."""
_BOARDS = {"tictactoe": (3, 3), "connect_four": (1, 7)}
"""The rows and columns of the games whose buttons lie on their pictures. Their actions count down each column."""


def layout(facts: EnvFacts, key_map: KeyMap | None, fps: float) -> dict[str, Any]:
    """A pad is a button that acts by itself. The fields together make up one action, which the button Move sends."""
    space = FlatSpace(facts.action_space)
    has_pads = isinstance(space.space, spaces.Discrete) and int(space.space.n) <= _MOST_BUTTONS
    chords = {} if key_map is None else key_map.chords
    pads = []
    fields = []
    if has_pads:
        for index in range(space.space.n):
            action = int(space.space.start + index)
            pads.append(
                {
                    "label": _label(facts, [np.array([action])]),
                    "number": str(action) if facts.action_names else "",
                    "chords": [chord for chord, parts in chords.items() if parts[0].item() == action],
                    "holds": [action],
                }
            )
    elif key_map is not None:
        for chord, parts in chords.items():
            pads.append({"label": _label(facts, parts), "number": "", "chords": [chord], "holds": chord})
    elif _fits_in_fields(space):
        fields = [field for leaf in space.leaves for field in _fields(leaf)]
    idle = None if key_map is None else key_map.idle
    return {
        "pads": pads,
        "arePadsMasked": has_pads,
        "fields": fields,
        "keys": sorted({key for chord in chords for key in chord}),
        "idle": None if idle is None else _label(facts, idle),
        "fps": fps,
        "board": _board(facts, len(pads)),
    }


def action_from(space: FlatSpace, values: Sequence[Any]) -> Any:
    """The action that the fields stand for, from the value of each."""
    remaining = iter(values)
    parts = []
    for leaf in space.leaves:
        entries = [next(remaining) for _ in range(math.prod(leaf.shape))]
        parts.append(entries[0] if leaf.is_ragged else np.reshape(entries, leaf.shape))
    return space.nest(parts)


def _label(facts: EnvFacts, parts: Parts) -> str:
    space = FlatSpace(facts.action_space)
    if facts.action_names:
        return printable(facts.action_names[parts[0].item() - space.space.start])
    action = space.nest([part[0] for part in parts])
    return printable(f"{map_nested(_rounded, action)!s:.60}")


def _rounded(value: Any) -> Any:
    array = np.asarray(value)
    return (array.astype(float).round(3) if array.dtype.kind == "f" else array).tolist()


def _board(facts: EnvFacts, buttons: int) -> tuple[int, int] | None:
    name = facts.game.rpartition("/")[2]
    return next((grid for game, grid in _BOARDS.items() if name.startswith(game) and math.prod(grid) == buttons), None)


def _fits_in_fields(space: FlatSpace) -> bool:
    are_simple = all(isinstance(leaf.space, spaces.Text) or not leaf.is_ragged for leaf in space.leaves)
    return are_simple and sum(math.prod(leaf.shape) for leaf in space.leaves) <= _MOST_FIELDS


def _fields(leaf: Leaf) -> Iterator[dict[str, Any]]:
    name = printable(".".join(map(str, leaf.path)) if leaf.path else "action")
    if leaf.is_ragged:
        yield {"kind": "text", "label": name, "value": ""}
        return
    lows, highs = bounds(leaf)
    values = neutral(leaf)
    for index in np.ndindex(leaf.shape):
        low = float(lows[index])
        high = float(highs[index])
        value = float(values[index])
        field = {"label": f"{name}{list(index)}" if values.size > 1 else name, "value": value}
        if leaf.is_discrete:
            kind = "choice" if high - low < _MOST_BUTTONS_IN_A_FIELD else "slider"
            yield field | {"kind": kind, "low": low, "high": high, "step": 1}
        else:
            # A slider needs two ends. The box beside it takes any number.
            low = low if low > -_WIDEST_BOUND else value - 1
            high = high if high < _WIDEST_BOUND else value + 1
            step = 10.0 ** math.floor(math.log10((high - low) / 20 or 1)) if leaf.dtype.kind == "f" else 1
            yield field | {"kind": "slider", "low": _short(low), "high": _short(high), "step": step}


def _short(bound: float) -> float:
    """A float32 such as -0.4 is -0.40000001 as a float, and the slider's steps would count from that."""
    return float(f"{bound:.7g}")
