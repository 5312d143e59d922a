"""What `episodes` gives."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np

from nbrollout.rollout import showing


@dataclass(eq=False, repr=False)
class Episode:
    """One whole episode. `env.reset(seed=episode.seed)` starts it again.

    `observations` and `frames` have one row more than `actions` and `rewards`. `frames` is None unless it was
    rendered; if it was, the episode shows itself in a notebook as an animation.
    """

    __module__ = "nbrollout"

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
        from nbrollout.show.animation import to_gif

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
            rows = [(name, showing.shapes(getattr(self, name))) for name in ("observations", "actions", "rewards")]
            return showing.table(f"Episode of {self._summary()}", rows)
        from nbrollout.show.animation import animation_html

        return animation_html(self.frames, self.fps or 30.0, self._summary())


class Episodes(Sequence[Episode]):
    """Whole episodes in order, with their `returns` and `lengths` as arrays."""

    __module__ = "nbrollout"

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
        from nbrollout.rollout import tables

        return tables.by_step(self) if steps else tables.by_episode(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, with no pickle in it, that all later releases can load. If it fails, `path` is as it was."""
        from nbrollout.rollout import storage

        storage.write(path, [vars(each) for each in self._episodes])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Episodes":
        """Reads what `save` wrote. A damaged, foreign or newer file raises `ValueError`."""
        from nbrollout.rollout import storage

        return cls(Episode(**fields) for fields in storage.read(path))

    def __repr__(self) -> str:
        return f"<Episodes: {showing.outcome(self.returns)}>"

    def _repr_html_(self) -> str:
        if not self._episodes:
            return showing.table("No episodes", [])
        cut_short = sum(each.truncated for each in self._episodes)
        rows = [("return", showing.spread(self.returns)), ("length", showing.spread(self.lengths))]
        rows += [("truncated", f"{cut_short:,} of {len(self):,}")]
        if self._episodes[0].frames is not None:
            rows += [("frames", "show one, such as episodes[0], to watch it")]
        return showing.table(f"{len(self):,} episode{'s' * (len(self) != 1)}", rows)
