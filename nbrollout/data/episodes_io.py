"""Writes and reads episode files, in the notebook. docs/data.md describes the format."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbrollout import saved_spaces
from nbrollout.archive import AnyPath, Decoder, Encoder, FileFormat
from nbrollout.data.episode import Episode, EpisodeOrigin, game_episode, origin_of
from nbrollout.errors import warn

FORMAT = FileFormat("nbrollout.episodes", 2)
_FIELDS = ("observations", "actions", "rewards", "terminated", "truncated", "seed", "frames", "fps")


def write(path: AnyPath, episodes: Sequence[Episode]) -> None:
    left_out: dict[str, None] = {}
    origins = list(dict.fromkeys(filter(None, map(origin_of, episodes))))

    def storable(kind: str, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        lost = [key for key, value in entries.items() if not _can_be_stored((key, value))]
        left_out.update(dict.fromkeys(f"{kind}[{key!r:.60}]" for key in lost))
        return {key: value for key, value in entries.items() if key not in lost}

    def described(episode: Episode, name: str, encode: Encoder) -> dict[str, Any]:
        values = {field: getattr(episode, field) for field in _FIELDS}
        if episode.agents:  # A game's observations and actions are those of its agents.
            values |= {"observations": None, "actions": None}
        values |= {"infos": storable("infos", _columns(episode.infos)), "extras": storable("extras", episode.extras)}
        origin = origin_of(episode)
        return {
            **{field: encode(value, f"{name}'s {field}") for field, value in values.items()},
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
    if left_out:
        warn(f"The file leaves out {', '.join(left_out)}, which only pickle could store. All else was saved.")


def read(path: AnyPath) -> list[Episode]:
    def parse(manifest: dict[str, Any], decode: Decoder) -> list[Episode]:
        def episode_from(entry: dict[str, Any]) -> Episode:
            episode = Episode(**{field: decode(entry[field]) for field in _FIELDS})
            if not (isinstance(episode.rewards, np.ndarray) and episode.rewards.ndim == 1):
                raise ValueError("an episode has no array of rewards")
            if manifest["version"] == 1:
                return episode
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


def _columns(infos: Sequence[Mapping[Any, Any]]) -> dict[Any, dict[str, Any]]:
    """Each key's values as one array where they are alike, since an array per number would make the file slow."""
    by_key: dict[Any, dict[int, Any]] = {}
    for step, info in enumerate(infos):
        for key, value in info.items():
            by_key.setdefault(key, {})[step] = value
    return {key: {"steps": np.array(list(found)), **_stacked(list(found.values()))} for key, found in by_key.items()}


def _stacked(values: list[Any]) -> dict[str, Any]:
    first = values[0]
    is_builtin = type(first) in (bool, float) or (type(first) is int and abs(first) < 2**63)
    is_numpy = isinstance(first, np.number | np.bool_) or (type(first) is np.ndarray and first.ndim > 0)
    is_alike = (is_builtin or is_numpy) and all(type(each) is type(first) for each in values)
    is_alike = is_alike and (is_builtin or len({(each.dtype, each.shape) for each in values}) == 1)
    # The array's type is another if some int needs more than 64 bits.
    if is_alike and (array := np.array(values)).dtype == np.asarray(first).dtype:
        return {"values": array, "are_builtin": is_builtin}
    return {"values": values, "are_builtin": False}


def _can_be_stored(value: Any) -> bool:
    try:
        Encoder()(value, "")
    except (TypeError, RecursionError):
        return False
    return True
