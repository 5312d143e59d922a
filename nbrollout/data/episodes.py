"""What `episodes` gives."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np

from nbrollout.display import summaries


@dataclass(eq=False, repr=False)
class Episode:
    """One whole episode. `env.reset(seed=episode.seed)` starts it again.

    `observations` and `frames` have one row more than `actions` and `rewards`. `frames` is None unless it was
    rendered; if it was, the episode shows itself in a notebook as an animation.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    seed: int
    frames: np.ndarray | None = None
    fps: float | None = None

    def __len__(self) -> int:
        return len(self.rewards)

    def save_gif(self, path: str | os.PathLike[str], *, fps: float | None = None) -> None:
        from nbrollout.display.gif import to_gif

        if self.frames is None:
            raise ValueError("This episode has no frames. Play it with pool.episodes(n, render=True).")
        Path(path).write_bytes(to_gif(self.frames, (self.fps or 30.0) if fps is None else fps))

    def _summary(self) -> str:
        ending = " and ".join(name for name in ("terminated", "truncated") if getattr(self, name))
        return f"{len(self):,} steps, return {self.rewards.sum():.4g}, {ending}, seed {self.seed}"

    def __repr__(self) -> str:
        return f"<Episode of {self._summary()}>"

    def _repr_html_(self) -> str:
        if self.frames is None:
            rows = [(name, summaries.shapes(getattr(self, name))) for name in ("observations", "actions", "rewards")]
            return summaries.table(f"Episode of {self._summary()}", rows)
        from nbrollout.display.gif import animation_html

        return animation_html(self.frames, self.fps or 30.0, self._summary())


class Episodes(Sequence[Episode]):
    """Whole episodes in order, with their `returns` and `lengths` as arrays."""

    def __init__(self, episodes: Iterable[Episode]) -> None:
        self._episodes = list(episodes)
        self.returns: np.ndarray = np.array([each.rewards.sum() for each in self._episodes], np.float64)
        self.lengths: np.ndarray = np.array(list(map(len, self._episodes)), np.int64)

    def __len__(self) -> int:
        return len(self._episodes)

    @overload
    def __getitem__(self, at: int) -> Episode: ...

    @overload
    def __getitem__(self, at: slice) -> "Episodes": ...

    def __getitem__(self, at: int | slice) -> "Episode | Episodes":
        return Episodes(self._episodes[at]) if isinstance(at, slice) else self._episodes[at]

    def to_dataframe(self, *, steps: bool = False) -> Any:
        """A pandas table with a row per episode; or, with `steps`, a row per transition."""
        from nbrollout.data import dataframes

        return dataframes.by_step(self) if steps else dataframes.by_episode(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, with no pickle in it, that all later releases can load. If it fails, `path` is as it was."""
        from nbrollout.data import episodes_io

        episodes_io.write(path, [vars(each) for each in self._episodes])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Episodes":
        """Reads what `save` wrote. A damaged, foreign or newer file raises `ValueError`."""
        from nbrollout.data import episodes_io

        return cls(Episode(**fields) for fields in episodes_io.read(path))

    def __repr__(self) -> str:
        return f"<Episodes: {summaries.outcome(self.returns)}>"

    def _repr_html_(self) -> str:
        if not self._episodes:
            return summaries.table("No episodes", [])
        cut_short = sum(each.truncated for each in self._episodes)
        rows = [("return", summaries.spread(self.returns)), ("length", summaries.spread(self.lengths))]
        rows += [("truncated", f"{cut_short:,} of {len(self):,}")]
        if self._episodes[0].frames is not None:
            rows += [("frames", "show one, such as episodes[0], to watch it")]
        return summaries.table(f"{len(self):,} episode{'s' * (len(self) != 1)}", rows)
