"""Writes episodes as a Minari dataset."""

import dataclasses
import json
import pkgutil
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from nbrollout.core.spaces import FlatSpace, map_nested
from nbrollout.data.episode import Episode, origin_of
from nbrollout.data.episodes_io import plain_info
from nbrollout.errors import how_to_install


def write(episodes: Sequence[Episode], dataset_id: str, options: dict[str, Any]) -> Any:
    try:
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_dataset import parse_dataset_id
        from minari.storage import get_dataset_path
    except ImportError:
        raise ImportError(f"to_minari needs Minari. {how_to_install('minari')}") from None
    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise ValueError(f'A dataset_id looks like "cartpole/random-v0", unlike {dataset_id!r:.80}.') from None
    if not episodes:
        raise ValueError("There are no episodes to make a dataset of.")
    folder = get_dataset_path(dataset_id)
    if folder.exists():
        raise ValueError(f"{dataset_id!r} exists. Raise its version, or call minari.delete_dataset({dataset_id!r}).")
    # In a game of several agents, each agent's part becomes an episode of the dataset.
    agents = [own for episode in episodes for own in episode.agents.values() or [episode]]
    options = {"jpeg_encoding": False} | _with_env(agents, options)
    actions = FlatSpace(options["action_space"])
    buffers = [EpisodeBuffer(**_fields(episode, actions)) for episode in agents]
    try:
        with warnings.catch_warnings():  # Minari warns about each piece of metadata that is missing.
            warnings.filterwarnings("ignore", "(`\\w+` is set to|env_spec is) None")
            return minari.create_dataset_from_buffers(dataset_id, buffers, **options)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # Half a dataset would load as if it were whole.
        raise


def _with_env(episodes: Sequence[Episode], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with both spaces, and with the env as a spec that Minari can store, or None."""
    found: dict[str, Any] = {}
    origins = list(dict.fromkeys(map(origin_of, episodes)))
    if None not in origins:
        first, *others = filter(None, origins)
        if any(other.spaces != first.spaces for other in others):
            raise ValueError("These episodes come from different spaces, and a dataset has one of each.")
        spec = first.spec if all(other.spec == first.spec for other in others) else None
        found = {"observation_space": first.observation_space, "action_space": first.action_space, "env": spec}
    found |= options
    env = found.get("env")
    if "observation_space" not in found or "action_space" not in found:
        if env is None:
            raise ValueError('These episodes don\'t know their spaces. Say which env they are from: env="CartPole-v1".')
        made = env if isinstance(env, gym.Env) else gym.make(env)
        found = {"observation_space": made.observation_space, "action_space": made.action_space} | found
        if made is not env:
            made.close()
    for leaf in (*FlatSpace(found["observation_space"]).leaves, *FlatSpace(found["action_space"]).leaves):
        if leaf.is_ragged and not isinstance(leaf.space, spaces.Text):
            raise ValueError(f"Minari can't store {leaf.space}. Turn it into numbers or Text in a wrapper.")
    spec = env
    if isinstance(env, str):
        spec = gym.spec(env)
    elif isinstance(env, gym.Env):
        spec = env.spec
    return found | {"env": _storable(spec) if isinstance(spec, EnvSpec) else spec}


def _storable(spec: EnvSpec) -> EnvSpec | None:
    """The spec with names in place of classes, as JSON needs. None if that would not make the same env again."""
    entry_point = _name_of(spec.entry_point)
    named = dataclasses.replace(spec, entry_point=entry_point, vector_entry_point=_name_of(spec.vector_entry_point))
    try:
        named.to_json()
    except (TypeError, ValueError):
        return None
    return None if entry_point is None else named


def _name_of(entry_point: Callable[..., object] | str | None) -> str | None:
    """The name by which an entry point can be imported, or None if it has none."""
    if not callable(entry_point):
        return entry_point
    name = f"{getattr(entry_point, '__module__', '')}:{getattr(entry_point, '__name__', '')}"
    try:
        return name if pkgutil.resolve_name(name) is entry_point else None
    except (ImportError, AttributeError, ValueError):
        return None


def _fields(episode: Episode, actions: FlatSpace) -> dict[str, Any]:
    def plain(part: np.ndarray) -> Any:
        return part.tolist() if part.dtype.hasobject else part

    # An episode holds the actions as they were sampled. A dataset must replay, so it gets them as the env did: clipped.
    sampled = [np.asarray(actions.part(episode.actions, leaf, "actions")) for leaf in actions.leaves]
    is_last = np.arange(len(episode)) == len(episode) - 1
    return {
        "seed": episode.seed,
        "observations": map_nested(plain, episode.observations),
        "actions": map_nested(plain, actions.nest(actions.clipper()(sampled))),
        "rewards": episode.rewards,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & episode.truncated,
        "infos": _columns([plain_info(info) for info in episode.infos], "infos"),
    }


def _columns(infos: Sequence[Mapping[Any, Any]], where: str) -> dict[str, Any]:
    """A row for each info under each key. As in Gymnasium's vector envs, `_key` marks the rows that have `key`."""
    columns: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        is_there = np.array([key in info for info in infos])
        entries = {str(key): _column([info[key] for info in infos if key in info], is_there, f"{where}[{key!r}]")}
        if not is_there.all():
            entries[f"_{key}"] = is_there
        if clashes := entries.keys() & columns.keys():
            raise ValueError(f"Two entries of {where} would both be stored as {clashes.pop()!r}. Rename one.")
        columns |= entries
    return columns


def _column(values: list[Any], is_there: np.ndarray, where: str) -> Any:
    """One key's values with a row for each info. The rows in which `is_there` is false get an empty value."""

    def spread(missing: object, found: Sequence[object]) -> list[Any]:
        remaining = iter(found)
        return [next(remaining) if has_row else missing for has_row in is_there]

    if all(isinstance(value, Mapping) for value in values):
        return _columns(spread({}, values), where)
    if all(isinstance(value, str) for value in values):
        return spread("", list(map(str, values)))
    numbers = _as_numbers(values)
    if numbers is not None:
        filler = np.nan if numbers.dtype.kind == "f" else 0
        column = np.full((len(is_there), *numbers.shape[1:]), filler, numbers.dtype)
        column[is_there] = numbers
        return column
    try:
        return spread("", [json.dumps(value, default=_for_json) for value in values])
    except TypeError as error:
        raise TypeError(
            f"Minari can't store {where} ({error}), so no dataset was made. Turn it into numbers or text, or remove "
            "that key from the episodes."
        ) from None


def _as_numbers(values: list[Any]) -> np.ndarray | None:
    try:
        array = np.array(values)
    except ValueError:  # Their shapes differ.
        return None
    return array if array.dtype.kind in "biufc" and array.size else None


def _for_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, bytes):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")
