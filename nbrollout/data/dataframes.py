"""Makes pandas tables of episodes, in the notebook."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_MAX_COLUMNS = 512
"""A part with more numbers than this, such as an image, stays one column of arrays."""


def dataframe(columns: Mapping[str, Any]) -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError('to_dataframe needs pandas: pip install "nbrollout[learn]"') from None
    return pandas.DataFrame(columns)


def by_episode(episodes: Any) -> Any:
    columns = {"episode": np.arange(len(episodes)), "return": episodes.returns, "length": episodes.lengths}
    for name, dtype in (("terminated", bool), ("truncated", bool), ("seed", np.int64)):
        columns[name] = np.array([getattr(each, name) for each in episodes], dtype)
    return dataframe(columns)


def by_step(episodes: Any) -> Any:
    tables = []
    agents: list[tuple[Any, ...]] = [
        (number, *pair) for number, game in enumerate(episodes) for pair in game.agents.items() or [(None, game)]
    ]
    for number, agent, episode in agents:
        step = np.arange(len(episode))
        is_last = step == len(episode) - 1
        tables.append(
            {
                "episode": np.full(len(step), number),
                **({} if agent is None else {"agent": np.full(len(step), agent)}),
                "step": step,
                **dict(_columns("observation", episode.observations, slice(-1))),
                **dict(_columns("action", episode.actions, slice(None))),
                "reward": episode.rewards,
                "terminated": is_last & episode.terminated,
                "truncated": is_last & episode.truncated,
                **dict(_columns("next_observation", episode.observations, slice(1, None))),
            }
        )
    if any(table.keys() != tables[0].keys() for table in tables):
        raise ValueError("These episodes come from different spaces, so their steps don't fit one table.")
    if not tables:
        return dataframe({name: [] for name in ("episode", "step", "reward", "terminated", "truncated")})
    return dataframe({name: np.concatenate([table[name] for table in tables]) for name in tables[0]})


def _columns(name: str, value: Any, rows: slice) -> Iterator[tuple[str, np.ndarray]]:
    """A column for each number of a nested value, named by the expression that picks it, such as `action[0]`."""
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _columns(f"{name}[{key!r}]", part, rows)
    elif math.prod(value.shape[1:]) > _MAX_COLUMNS:
        yield name, np.fromiter(value[rows], object)
    else:
        for index in np.ndindex(value.shape[1:]):
            yield name + "".join(f"[{at}]" for at in index), value[(rows, *index)]
