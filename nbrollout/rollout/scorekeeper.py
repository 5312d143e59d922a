"""Works out how the games went that ended during a `collect`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbrollout.data.fragment import EndedEpisodes, EndedGames, SerialInfos
from nbrollout.envs import recorders
from nbrollout.envs.recorders import GameRecorder, GameResult


class Scorekeeper:
    """Keeps the scores of a worker's columns. `by_column` has the recorders of those that have one."""

    def __init__(self, by_column: Mapping[int, GameRecorder], *, all_record: bool = False) -> None:
        self.by_column = by_column
        self._all_record = all_record
        self._known_to_record: set[int] = set()
        """Columns whose infos have had a record, so that an end without one is only a lost life."""
        for recorder in by_column.values():
            recorder.take()  # A game that the pool's own reset has cut doesn't count.

    def has_news(self, infos: SerialInfos | None) -> bool:
        """Whether a fragment with these infos may have other games than its episodes. It is quicker than `games`."""
        if self.by_column or self._known_to_record:
            return True
        return infos is not None and (infos.has_key(recorders.RECORD) or infos.has_key(recorders.SUCCESS))

    def games(
        self, columns: range, ended: EndedEpisodes, last_step: Callable[[int, int], tuple[Any, bool]]
    ) -> EndedGames | None:
        """The games of a fragment that has these columns, or None if they are just its `ended` episodes.

        `last_step` takes the step and the env of an end, and gives the info and `truncated` there.
        """
        found: list[tuple[int, int, GameResult]] = []
        is_news = False
        for env, column in enumerate(columns) if self.by_column else ():
            if recorder := self.by_column.get(column):
                found += [(step, env, result) for step, result in recorder.take()]
                is_news = True
        for (step, env, length, _), total in zip(ended.table.tolist(), ended.returns.tolist()):
            if columns[env] in self.by_column:
                continue
            info, truncated = last_step(step, env)
            if recorders.has_record(info):
                self._known_to_record.add(columns[env])
                is_news = True
            elif (self._all_record or columns[env] in self._known_to_record) and not truncated:
                is_news = True
                continue
            result = recorders.result_from(info, total, length)
            is_news |= not math.isnan(result.success)
            found.append((step, env, result))
        if not is_news:
            return None
        found.sort(key=lambda game: game[:2])
        return EndedGames(
            np.array([step for step, _, _ in found], np.intp),
            np.array([result for _, _, result in found], np.float64).reshape(-1, 3),
        )
