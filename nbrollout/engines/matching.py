"""Pairs a network's inputs or outputs with the parts of a space: by name, or else by what fits."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Path = tuple[Any, ...]
"""The way to a leaf of a nested value: a string for each key of a dict, and a number for each position."""


def paths_of(nested: Any) -> list[Path]:
    if isinstance(nested, Mapping):
        return [(str(key), *path) for key, part in nested.items() for path in paths_of(part)]
    if isinstance(nested, list | tuple):
        return [(position, *path) for position, part in enumerate(nested) for path in paths_of(part)]
    return [()]


def keys_of(path: Path) -> tuple[str, ...]:
    return tuple(key for key in path if isinstance(key, str))


def joined_name(path: Path) -> str | None:
    """A name for a layer that stands for this part, however deep it is, such as "arm_position"."""
    return re.sub(r"\W", "_", "_".join(map(str, path))) if keys_of(path) else None


def label_of(path: Path, layer_name: str) -> str:
    """What the user calls an input or an output: its key if it is in a dict, and otherwise its layer's name."""
    return path[-1] if path and isinstance(path[-1], str) else layer_name


def named_part(path: Path, label: str, parts: Sequence[Path]) -> int | None:
    """The one part that an input or output stands for, by where it sits in the network's dict or else by its label."""
    # A recurrent network's dict is the first item of a list, which adds a position to the front of the path.
    by_path = [at for at, part in enumerate(parts) if keys_of(part) and part in (path, path[1:])]
    by_key = [at for at, part in enumerate(parts) if part[-1:] == (label,)]
    by_joined_name = [at for at, part in enumerate(parts) if joined_name(part) == label]
    return next((found[0] for found in (by_path, by_key, by_joined_name) if len(found) == 1), None)


def state_order(paths: Sequence[Path], state: Any) -> list[int]:
    """Which part of a recurrent state each of these inputs or outputs is: by key if both have keys, else in order."""
    own = [keys_of(path)[-1:] for path in paths_of(state)]
    given = [keys_of(path)[-1:] for path in paths]
    if len(set(own)) == len(own) and sorted(given) == sorted(own):
        return [own.index(key) for key in given]
    return list(range(len(paths)))


def only_matching(fitting: Mapping[int, list[int]], labels: Sequence[str], parts: Sequence[Path]) -> dict[int, int]:
    """Gives a part to each input or output that can have only one. Those that could have several, or none, get none.

    `fitting` lists, for each of them in order, the parts whose shape fits. Parts that differ only by their position in
    a tuple are given out in order, and a label such as "goal_input" picks the key that it mentions.
    """
    left = {at: _mentioned(labels[at], options, parts) for at, options in fitting.items()}
    pairs: dict[int, int] = {}
    while settled := [at for at in left if _is_settled(at, left, parts)]:
        at = settled[0]
        pairs[at] = left.pop(at)[0]
        left = {other: [part for part in options if part != pairs[at]] for other, options in left.items()}
    return pairs


def _mentioned(label: str, options: list[int], parts: Sequence[Path]) -> list[int]:
    words = f"_{label.lower()}_"
    found = [at for at in options if any(f"_{key.lower()}_" in words for key in keys_of(parts[at])[-1:])]
    return found if len(found) == 1 else options


def _is_settled(at: int, left: Mapping[int, list[int]], parts: Sequence[Path]) -> bool:
    options = left[at]
    is_one_tuple = len({keys_of(parts[part]) for part in options}) == 1
    return len(options) == 1 or (is_one_tuple and list(left.values()).count(options) == len(options))
