"""Writes and reads episode files. docs/data.md describes the format."""

import dataclasses
import enum
import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from nbrollout.core import validation
from nbrollout.core.frames import PackedFrames, is_video, packed_frames
from nbrollout.data.episode import Episode, EpisodeOrigin, first_step_of, game_episode, origin_of
from nbrollout.files import saved_spaces
from nbrollout.files.archive import AnyPath, Decoder, Encoder, FileFormat

FORMAT = FileFormat("nbrollout.episodes", 3)
_FIELDS = ("observations", "actions", "rewards", "terminated", "truncated", "seed", "fps")


def write(path: AnyPath, episodes: Sequence[Episode]) -> None:
    origins = list(dict.fromkeys(filter(None, map(origin_of, episodes))))

    def described(episode: Episode, name: str, encode: Encoder) -> dict[str, Any]:
        values = {field: getattr(episode, field) for field in _FIELDS}
        if episode.agents:  # A game's observations and actions are those of its agents.
            values |= {"observations": None, "actions": None}
        origin = origin_of(episode)
        return {
            **{field: encode(value, f"{name}'s {field}") for field, value in values.items()},
            "frames": _encoded_frames(episode.frames, f"{name}'s frames", encode),
            "first_step": first_step_of(episode),
            "infos": _encoded(_columns(episode.infos), f"{name}'s infos", encode),
            "extras": _encoded(episode.extras, f"{name}'s extras", encode),
            "spaces": origin and origins.index(origin),
            "agents": [[encode(key, name), described(each, name, encode)] for key, each in episode.agents.items()],
        }

    def content(encode: Encoder) -> dict[str, Any]:
        spaces = [[saved_spaces.to_record(space) for space in origin.spaces] for origin in origins]
        return {
            "episodes": [described(episode, f"Episode {at}", encode) for at, episode in enumerate(episodes)],
            "spaces": encode(spaces, "A space"),
        }

    FORMAT.write(path, content)


def read(path: AnyPath) -> list[Episode]:
    def parse(manifest: dict[str, Any], decode: Decoder) -> list[Episode]:
        def episode_from(entry: dict[str, Any]) -> Episode:
            episode = Episode(**{field: decode(entry[field]) for field in _FIELDS})
            if not (isinstance(episode.rewards, np.ndarray) and episode.rewards.ndim == 1):
                raise ValueError("an episode has no array of rewards")
            episode.frames = _decoded_frames(entry["frames"], decode)
            if manifest["version"] == 1:
                return episode
            episode._first_step = validation.count("first_step", entry.get("first_step", 0), least=0)
            episode.extras = dict(decode(entry["extras"]))
            for key, column in decode(entry["infos"]).items():
                values = column["values"].tolist() if column["are_builtin"] else column["values"]
                for step, value in zip(column["steps"].tolist(), values, strict=True):
                    episode.infos[step][key] = value
            episode._origin = None if entry["spaces"] is None else origins[entry["spaces"]]
            agents = {decode(name): episode_from(each) for name, each in entry["agents"]}
            return game_episode(episode, agents) if agents else episode

        pairs = decode(manifest["spaces"]) if manifest["version"] > 1 else []
        origins = [EpisodeOrigin(*map(saved_spaces.from_record, pair)) for pair in pairs]
        return list(map(episode_from, manifest["episodes"]))

    return FORMAT.read(path, parse)


def _encoded_frames(frames: Any, where: str, encode: Encoder) -> Any:
    """Pictures are stored as they are held, so that neither saving nor loading unpacks them."""
    if not is_video(frames):
        return encode(frames, where)
    packed = packed_frames(frames)
    return {
        "zlib": encode(np.frombuffer(b"".join(packed), np.uint8), where),
        "ends": encode(np.cumsum(list(map(len, packed)), dtype=np.int64), where),
        "height": frames.shape[1],
        "width": frames.shape[2],
    }


def _decoded_frames(entry: Any, decode: Decoder) -> Any:
    if not (isinstance(entry, dict) and "zlib" in entry):
        frames = decode(entry)
        return PackedFrames(packed_frames(frames), frames.shape[1:]) if is_video(frames) else frames
    shape = (validation.count("height", entry["height"]), validation.count("width", entry["width"]), 3)
    validation.check_fits_in_memory(math.prod(shape), "one frame")
    joined = decode(entry["zlib"])
    bounds = list(itertools.pairwise([0, *decode(entry["ends"]).tolist()]))
    if any(start >= end for start, end in bounds) or bounds[-1][1] != joined.nbytes:
        raise ValueError("its frames don't end where it says")
    return PackedFrames((joined[start:end].tobytes() for start, end in bounds), shape)


def _encoded(entries: Mapping[Any, Any], where: str, encode: Encoder) -> dict[str, Any]:
    """What `encode` gives for a dict, but an error names the key."""
    pairs = []
    for key, value in entries.items():
        try:
            pairs.append([encode(key, where), encode(value, f"{where}[{key!r:.60}]")])
        except TypeError as error:
            raise TypeError(f"{error} Or remove that key from the episodes, and save again.") from None
    return {"dict": pairs}


def _columns(infos: Sequence[Mapping[Any, Any]]) -> dict[Any, dict[str, Any]]:
    """Each key's values as one array where they are alike, since an array per number would make the file slow."""
    by_key: dict[Any, dict[int, Any]] = {}
    for step, info in enumerate(infos):
        for key, value in info.items():
            by_key.setdefault(key, {})[step] = plain_info(value)
    return {key: {"steps": np.array(list(found)), **_stacked(list(found.values()))} for key, found in by_key.items()}


def plain_info(value: Any) -> Any:
    """The same data in a form that files have: a tensor as an array, a deque as a list, a dataclass as a dict."""
    if value is None or isinstance(value, int | float | str | np.ndarray | np.generic | GraphInstance):
        return value
    if isinstance(value, Mapping):
        return {key: plain_info(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain_info, value))
    if isinstance(value, list | deque | range):
        return list(map(plain_info, value))
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, PurePath):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain_info(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return np.asarray(value) if hasattr(value, "__array__") else value


def _stacked(values: list[Any]) -> dict[str, Any]:
    first = values[0]
    is_builtin = type(first) in (bool, float) or (type(first) is int and abs(first) < 2**63)
    is_numpy = isinstance(first, np.number | np.bool_) or (type(first) is np.ndarray and first.ndim > 0)
    is_alike = (is_builtin or is_numpy) and all(type(each) is type(first) for each in values)
    is_alike = is_alike and (is_builtin or len({(each.dtype, each.shape) for each in values}) == 1)
    if is_alike:
        array = np.array(values)
        # If a later int needs more than 64 bits, NumPy picks another type, which would not give the same values back.
        if array.dtype == np.asarray(first).dtype:
            return {"values": array, "are_builtin": is_builtin}
    return {"values": values, "are_builtin": False}
