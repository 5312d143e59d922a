"""One agent's steps, and how its observations and infos are laid out for the player."""

import enum
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace
from nbrollout.display import pictures
from nbrollout.display.player.items import Item, Shower, bars, block, heading, number, picture, row

_MOST_ROWS = 32
"""A longer vector, or one of whole numbers, is shown as a block of numbers, unless they have names."""
_MOST_NUMBERS = 512
_LEAST_IMAGE_SIDE = 20
"""A smaller array is likely a board, whose numbers say more than a picture would."""
_LONGEST_IMAGE_SIDE = 256
_MOST_PLANES = 16
_MOST_INFO_ROWS = 40


@dataclass(frozen=True)
class AgentSteps:
    """The fields of one agent's `Episode`, and its place in the game."""

    name: str
    first_step: int
    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool
    infos: list[dict[str, Any]]
    extras: dict[str, Any]
    spaces: tuple[Any, Any] | None

    def mask(self, name: str) -> np.ndarray | None:
        """The legal actions of each step: those that the workers recorded, or else those given under this name."""
        count = len(self.rewards)
        if not count:
            return None
        if "mask" in self.extras:
            found = self.extras["mask"]
        elif isinstance(self.observations, Mapping) and name in self.observations:
            found = self.observations[name]
        elif all(name in info for info in self.infos[:count]):
            found = [info[name] for info in self.infos[:count]]
        else:
            return None
        if not isinstance(found, np.ndarray):  # The mask of a MultiDiscrete may come in parts.
            found = zip(*found) if isinstance(found, tuple) else found
            found = np.array([np.concatenate(each, None) if isinstance(each, tuple | list) else each for each in found])
        return found[:count].reshape(count, -1).astype(bool) if found.dtype.kind in "biuf" else None


def with_paths(nested: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The leaves of nested dicts and tuples, each with the keys that lead to it."""
    if isinstance(nested, Mapping | tuple):
        for key, part in nested.items() if isinstance(nested, Mapping) else enumerate(nested):
            yield from with_paths(part, (*path, key))
    else:
        yield path, nested


def spaces_by_path(space: Any) -> dict[tuple[Any, ...], Any]:
    return {} if space is None else {leaf.path: leaf.space for leaf in FlatSpace(space).leaves}


def label_of(path: tuple[Any, ...], entry: tuple[int, ...], whole: str) -> str:
    """Names one number of an observation or an action, as in "goal[2]"."""
    name = ".".join(map(str, path))
    return name + str(list(entry)) if entry else name or whole


def checked_names(argument: str, names: Any, count: int, each: str) -> list[str]:
    if isinstance(names, str | bytes | Mapping | set) or not isinstance(names, Iterable):
        raise TypeError(f'{argument} must be a list of names, such as ["left", "right"]; not {names!r:.80}.')
    found = [name.name if isinstance(name, enum.Enum) else str(name) for name in names]
    if len(found) != count:
        raise ValueError(f"{argument} has {len(found)} names, and needs {count}: one for each {each}.")
    return found


class ObservationRows:
    """Shows a vector as rows with bars, an image as a picture, and a board or a long vector as a block of numbers."""

    def __init__(self, steps: AgentSteps, names: Any) -> None:
        leaves = [(path, np.asarray(values)) for path, values in with_paths(steps.observations)]
        self.curves: dict[str, np.ndarray] = {}
        """The floats that have a row, by name."""
        self._showers: list[Shower] = []
        space = steps.spaces and steps.spaces[0]
        if names is not None:
            names = list(names) if isinstance(names, Iterator) else names
            if isinstance(space, spaces.Discrete) and np.size(names) > 1:
                states = checked_names("observations", names, int(space.n), "state")
                self._showers.append(lambda t: [row("state", states[steps.observations[t] - space.start])])
                return
            count = sum(values[0].size for _, values in leaves if _is_vector(values))
            names = iter(checked_names("observations", names, count, "number that is not in an image or a board"))
        for path, values in leaves:
            most_rows = _MOST_ROWS if values.dtype.kind == "f" else 1
            if _is_vector(values) and (names is not None or values[0].size <= most_rows):
                for entry in np.ndindex(values.shape[1:]):
                    label = label_of(path, entry, "state") if names is None else next(names)
                    self._add_number(label, values[:, *entry])
                continue
            if path:
                self._add_heading(label_of(path, (), ""))
            self._showers.append(_array_shower(values))

    def _add_heading(self, title: str) -> None:
        self._showers.append(lambda t: [heading(title)])

    def _add_number(self, label: str, values: np.ndarray) -> None:
        if values.dtype.kind != "f":
            self._showers.append(lambda t: [row(label, number(values[t]))])
            return
        self.curves[label] = values
        bar = bars(values)
        self._showers.append(lambda t: [row(label, number(values[t]), bar(values[t]))])

    def __call__(self, t: int) -> list[Item]:
        return [item for shower in self._showers for item in shower(t)]


def _is_vector(values: np.ndarray) -> bool:
    return values.ndim <= 2 and values.dtype.kind in "biuf"


def _array_shower(values: np.ndarray) -> Shower:
    if values.dtype.kind not in "biuf":
        return lambda t: [block(_text(values[t]))]
    if values.ndim < 3 or sorted(values.shape[1:])[-2] < _LEAST_IMAGE_SIDE:
        return lambda t: [block(_numbers(values[t]))]
    low = float(values.min())
    high = float(values.max())
    if values.dtype == np.uint8 and high >= 32:  # Smaller numbers are likely kinds of tile, and would all look black.
        low = 0.0
        high = 255.0
    elif not math.isfinite(high - low):
        low = float(np.min(values, where=np.isfinite(values), initial=0))
        high = float(np.max(values, where=np.isfinite(values), initial=0))
    return functools.partial(_image, values, low, high)


def _image(values: np.ndarray, low: float, high: float, t: int) -> list[Item]:
    array = values[t]
    pixels = np.nan_to_num((array - np.float32(low)) * (255 / (high - low or 1))).clip(0, 255).round().astype(np.uint8)
    if pixels.shape[0] == 3 == pixels.ndim:
        pixels = np.moveaxis(pixels, 0, -1)
    is_coloured = pixels.ndim > 2 and pixels.shape[-1] == 3
    planes = pixels.reshape(-1, *pixels.shape[-3:]) if is_coloured else _planes(pixels)
    shown = planes[:_MOST_PLANES]
    items = [picture([pictures.data_uri(each, is_exact=True, longest_side=_LONGEST_IMAGE_SIDE) for each in shown])]
    if len(planes) > len(shown):
        items.append(heading(f"the first {len(shown)} of {len(planes)} planes"))
    if (low, high) != (0, 255):
        items.append(heading(f"black is {number(low)}, and white is {number(high)}"))
    unusual = array[~np.isfinite(array)]
    return items + [row(f"pixels that are {number(each)}", "some") for each in np.unique(unusual)]


def _planes(array: np.ndarray) -> np.ndarray:
    """An array as a stack of planes. Where the last of three axes is the shortest, it counts the planes."""
    if array.ndim == 3 and array.shape[-1] < array.shape[0]:
        array = np.moveaxis(array, -1, 0)
    elif array.ndim > 3 and array.shape[-1] == 1:
        array = array[..., 0]
    return array.reshape(-1, *array.shape[-2:])


def _numbers(array: np.ndarray) -> list[str]:
    """Texts to set side by side: one for each plane of a board, or for each number of a vector."""
    if array.ndim < 2 or array.size == 0:
        texts = list(map(number, array.flat[:_MOST_NUMBERS]))
        left_out = array.size - len(texts)
    else:
        planes = _planes(array)
        shown = planes[: max(1, _MOST_NUMBERS // planes[0].size), :32, :32]
        texts = list(map(_grid, shown))
        left_out = array.size - shown.size
    return [*texts, f"and {left_out:,} more numbers"] if left_out else texts


def _grid(plane: np.ndarray) -> str:
    cells = [list(map(number, line)) for line in plane.tolist()]
    width = max(len(cell) for line in cells for cell in line)
    return "\n".join(" ".join(cell.rjust(width) for cell in line) for line in cells)


def _text(value: Any, longest: int = 2000) -> list[str]:
    with np.printoptions(precision=4, threshold=32, suppress=True):
        text = number(value) if isinstance(value, float | np.floating) else str(value)
    return [text if len(text) <= longest else f"{text[:longest]}… ({len(text):,} characters)"]


def value_rows(values: Mapping[Any, Any]) -> list[Item]:
    """A row for each entry of an info, or of anything else that the user's code made."""
    leaves = [leaf for key, value in values.items() for leaf in _info_leaves(value, (key,))]
    rows = [row(label_of(path, (), ""), _text(value, 200)[0]) for path, value in leaves[:_MOST_INFO_ROWS]]
    return rows if len(rows) == len(leaves) else [*rows, heading(f"and {len(leaves) - len(rows):,} more")]


def _info_leaves(value: Any, path: tuple[Any, ...]) -> list[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping) and value and len(path) < 4:
        return [leaf for key, part in value.items() for leaf in _info_leaves(part, (*path, key))]
    return [(path, value)]
