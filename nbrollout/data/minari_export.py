"""Writes episodes as a Minari dataset, in the notebook."""

import shutil
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.data.episode import Episode, origin_of
from nbrollout.errors import warn
from nbrollout.spaces import FlatSpace, map_nested


def write(episodes: Sequence[Episode], dataset_id: str, options: dict[str, Any]) -> Any:
    try:
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_dataset import parse_dataset_id
        from minari.storage import get_dataset_path
    except ImportError:
        raise ImportError('to_minari needs Minari: pip install "nbrollout[minari]"') from None
    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise ValueError(f'A dataset_id looks like "cartpole/random-v0", unlike {dataset_id!r:.80}.') from None
    if not episodes:
        raise ValueError("There are no episodes to make a dataset of.")
    if (folder := get_dataset_path(dataset_id)).exists():
        raise ValueError(f"{dataset_id!r} exists. Raise its version, or call minari.delete_dataset({dataset_id!r}).")
    options = {"jpeg_encoding": False} | ({} if "env" in options else _env_options(episodes, options)) | options
    agents, left_out = [own for episode in episodes for own in episode.agents.values() or [episode]], dict[Any, None]()
    buffers = [EpisodeBuffer(**_fields(episode, left_out)) for episode in agents]
    try:
        with warnings.catch_warnings():  # Minari warns about each piece of metadata that is missing.
            warnings.filterwarnings("ignore", "(`\\w+` is set to|env_spec is) None")
            dataset = minari.create_dataset_from_buffers(dataset_id, buffers, **options)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # Half a dataset would load as if it were whole.
        raise
    if left_out:
        warn(f"The dataset leaves out the infos {list(left_out)}: Minari needs numbers of one shape, in every info.")
    return dataset


def _env_options(episodes: Sequence[Episode], options: Mapping[str, Any]) -> dict[str, Any]:
    origins = list(dict.fromkeys(map(origin_of, episodes)))
    if None in origins:
        if "observation_space" in options and "action_space" in options:
            return {}
        raise ValueError('These episodes don\'t know their spaces. Say which env they are from: env="CartPole-v1".')
    first, *others = filter(None, origins)
    if any(other.spaces != first.spaces for other in others):
        raise ValueError("These episodes come from different spaces, and a dataset has one of each.")
    for leaf in (leaf for space in first.spaces for leaf in FlatSpace(space).leaves):
        if leaf.is_ragged and not isinstance(leaf.space, spaces.Text):
            raise ValueError(f"Minari can't store {leaf.space}. Turn it into numbers or Text in a wrapper.")
    spec = first.spec if all(other.spec == first.spec for other in others) else None
    return {"observation_space": first.observation_space, "action_space": first.action_space, "env": spec}


def _fields(episode: Episode, left_out: dict[Any, None]) -> dict[str, Any]:
    def plain(part: np.ndarray) -> Any:
        return part.tolist() if part.dtype.hasobject else part

    infos, is_last = {}, np.arange(len(episode)) == len(episode) - 1
    for key in {key: None for info in episode.infos for key in info}:
        values: list[Any] = [info.get(key) for info in episode.infos]
        is_numeric = all(isinstance(each, int | float | np.generic | np.ndarray) for each in values)
        if isinstance(key, str) and is_numeric and len(set(map(np.shape, values))) == 1:
            infos[key] = np.array(values)
        if key not in infos or infos[key].dtype.kind not in "biuf":
            infos.pop(key, None)
            left_out[key] = None
    return {
        "seed": episode.seed,
        "observations": map_nested(plain, episode.observations),
        "actions": map_nested(plain, episode.actions),
        "rewards": episode.rewards,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & episode.truncated,
        "infos": infos,
    }
