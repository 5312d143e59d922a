"""Whole episodes, as `pool.episodes` gives them in the notebook."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np

from nbrollout.display import gif, summaries


@dataclass(eq=False, repr=False)
class Episode:
    """One whole episode. If it was rendered, a notebook shows it as an animation.

    Attributes:
        observations: A row for the reset and one for each step, nested like the space.
        actions: A row for each step, nested like the space.
        rewards: A number for each step.
        terminated: Whether the last step ended the task.
        truncated: Whether it was cut off by a time limit or by `max_steps`.
        seed: `env.reset(seed=episode.seed)` starts the same episode again.
        frames: None, or with `render=True` a uint8 array `[steps + 1, height, width, 3]`.
        fps: The frames per second that the env asks to be shown at, if it was rendered.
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
        """Writes the frames as an animated GIF.

        Args:
            path: The file to write.
            fps: Frames per second. By default, the env's own rate.

        Raises:
            ValueError: The episode was not rendered.
        """
        if self.frames is None:
            raise ValueError("This episode has no frames. Play it with pool.episodes(n, render=True).")
        Path(path).write_bytes(gif.to_gif(self.frames, (self.fps or 30.0) if fps is None else fps))

    def _summary(self) -> str:
        ending = " and ".join(name for name in ("terminated", "truncated") if getattr(self, name))
        return f"{len(self):,} steps, return {self.rewards.sum():.4g}, {ending}, seed {self.seed}"

    def __repr__(self) -> str:
        return f"<Episode of {self._summary()}>"

    def _repr_html_(self) -> str:
        if self.frames is None:
            rows = [(name, summaries.shapes(getattr(self, name))) for name in ("observations", "actions", "rewards")]
            return summaries.table(f"Episode of {self._summary()}", rows)
        return gif.animation_html(self.frames, self.fps or 30.0, self._summary())


class Episodes(Sequence[Episode]):
    """A sequence of `Episode`. A slice of it is again an `Episodes`.

    Args:
        episodes: The episodes, in order.

    Attributes:
        returns: The sum of each episode's rewards, as an array.
        lengths: Each episode's number of steps, as an array.

    Example:
        >>> with nbr.RolloutPool("CartPole-v1", seed=0) as pool:
        ...     pool.episodes(3, max_steps=5).save("cartpole.zip")
        >>> nbr.Episodes.load("cartpole.zip").returns.tolist()
        [5.0, 5.0, 5.0]
    """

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
        """Makes a table of the episodes.

        Args:
            steps: Give a row per transition, with its observation and action, and not a row per episode.

        Returns:
            A pandas DataFrame.

        Raises:
            ImportError: pandas is missing.
            ValueError: `steps` is set, and the episodes come from different spaces.
        """
        from nbrollout.data import dataframes

        return dataframes.by_step(self) if steps else dataframes.by_episode(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that all later releases can load. It holds no pickle. After an error, `path` is as it was.

        Args:
            path: The file to write, such as "episodes.zip".

        Raises:
            TypeError: An episode holds an object that only pickle could store.
            OSError: The file can't be written.
        """
        from nbrollout.data import episodes_io

        episodes_io.write(path, [vars(each) for each in self._episodes])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Episodes":
        """Reads a file that `save` wrote. It runs no code from the file.

        Args:
            path: The file to read.

        Returns:
            The episodes.

        Raises:
            ValueError: The file is damaged, of another kind, or from a newer release.
        """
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
        table = summaries.table(f"{len(self):,} episode{'s' * (len(self) != 1)}", rows)
        films = [(each.frames, each.fps or 30.0, each._summary()) for each in self if each.frames is not None]
        return table * (len(self) > 1) + gif.animations_html(films) if films else table
