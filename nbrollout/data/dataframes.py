"""Makes pandas tables of episodes."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nbrollout.data.episode import Episode
from nbrollout.errors import import_extra

if TYPE_CHECKING:
    import pandas

_MAX_COLUMNS = 512
"""A part with more numbers than this, such as an image, stays one column of arrays."""


def dataframe(columns: Mapping[str, Any]) -> "pandas.DataFrame":
    return import_extra("pandas", "learn", "to_dataframe").DataFrame(columns)


def by_episode(episodes: Any) -> "pandas.DataFrame":
    """A table with a row for each episode of an `Episodes`."""
    columns = {"episode": np.arange(len(episodes)), "return": episodes.returns, "length": episodes.lengths}
    for name, dtype in (("terminated", bool), ("truncated", bool), ("seed", np.int64)):
        columns[name] = np.array([getattr(each, name) for each in episodes], dtype)
    return dataframe(columns)


def by_step(episodes: Iterable[Episode]) -> "pandas.DataFrame":
    """A table with a row for each step. In a game of several agents, each agent's steps have rows of their own."""
    tables = []
    for number, game in enumerate(episodes):
        if game.agents:
            tables += [_steps_of(episode, number, agent) for agent, episode in game.agents.items()]
        else:
            tables.append(_steps_of(game, number, None))
    if any(table.keys() != tables[0].keys() for table in tables):
        raise ValueError("These episodes come from different spaces, so their steps don't fit one table.")
    if not tables:
        return dataframe({name: [] for name in ("episode", "step", "reward", "terminated", "truncated")})
    return dataframe({name: np.concatenate([table[name] for table in tables]) for name in tables[0]})


def _steps_of(episode: Episode, number: int, agent: object) -> dict[str, np.ndarray]:
    step = np.arange(len(episode))
    is_last = step == len(episode) - 1
    table = {"episode": np.full(len(step), number)}
    if agent is not None:
        table["agent"] = np.full(len(step), agent)
    table["step"] = step
    table.update(_columns("observation", episode.observations, slice(-1)))
    table.update(_columns("action", episode.actions, slice(None)))
    table["reward"] = episode.rewards
    table["terminated"] = is_last & episode.terminated
    table["truncated"] = is_last & episode.truncated
    table.update(_columns("next_observation", episode.observations, slice(1, None)))
    return table


def _columns(name: str, value: Any, rows: slice) -> Iterator[tuple[str, np.ndarray]]:
    """A column for each number of a nested value, named by the expression that picks it, such as `action[0]`."""
    if isinstance(value, Mapping | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, part in parts:
            yield from _columns(f"{name}[{key!r}]", part, rows)
    elif math.prod(value.shape[1:]) > _MAX_COLUMNS:
        yield name, np.fromiter(value[rows], object)
    else:
        for index in np.ndindex(value.shape[1:]):
            yield name + "".join(f"[{at}]" for at in index), value[(rows, *index)]
