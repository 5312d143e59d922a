"""Writes and reads episode files, in the notebook. docs/data.md describes the format."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbrollout.archive import AnyPath, Decoder, Encoder, FileFormat

FORMAT = FileFormat("nbrollout.episodes", 1)
_FIELDS = ("observations", "actions", "rewards", "terminated", "truncated", "seed", "frames", "fps")


def write(path: AnyPath, episodes: Sequence[Mapping[str, Any]]) -> None:
    def content(encode: Encoder) -> dict[str, Any]:
        return {
            "episodes": [
                {name: encode(episode[name], f"Episode {at}'s {name}") for name in _FIELDS}
                for at, episode in enumerate(episodes)
            ]
        }

    FORMAT.write(path, content)


def read(path: AnyPath) -> list[dict[str, Any]]:
    def parse(manifest: dict[str, Any], decode: Decoder) -> list[dict[str, Any]]:
        episodes = [{name: decode(each[name]) for name in _FIELDS} for each in manifest["episodes"]]
        if not all(isinstance(each["rewards"], np.ndarray) and each["rewards"].ndim == 1 for each in episodes):
            raise ValueError("an episode has no array of rewards")
        return episodes

    return FORMAT.read(path, parse)
