"""`Episodes`, which `pool.episodes` gives, and the forms that it can be turned into."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from nbrollout.core.frames import is_video
from nbrollout.core.spaces import map_nested
from nbrollout.data import dataframes, episodes_io, minari_export
from nbrollout.data.episode import Episode, score_of
from nbrollout.display import gif, summaries


class Episodes(Sequence[Episode]):
    """A sequence of `Episode`. A slice of it is again an `Episodes`, and so is `a + b`.

    Args:
        episodes: The episodes, in order.

    Attributes:
        returns: Each episode's return, as an array: the score that the env recorded, or else the sum of the rewards.
        lengths: Each episode's number of steps, as an array.

    Example:
        >>> with nbr.RolloutPool("CartPole-v1", seed=0) as pool:
        ...     pool.episodes(3, max_steps=5).save("cartpole.zip")
        >>> nbr.Episodes.load("cartpole.zip").returns.tolist()
        [5.0, 5.0, 5.0]
    """

    def __init__(self, episodes: Iterable[Episode]) -> None:
        self._episodes = list(episodes)
        self.returns: np.ndarray = np.array(list(map(score_of, self._episodes)), np.float64)
        self.lengths: np.ndarray = np.array(list(map(len, self._episodes)), np.int64)

    def __len__(self) -> int:
        return len(self._episodes)

    @overload
    def __getitem__(self, at: int) -> Episode: ...

    @overload
    def __getitem__(self, at: slice) -> "Episodes": ...

    def __getitem__(self, at: int | slice) -> "Episode | Episodes":
        return Episodes(self._episodes[at]) if isinstance(at, slice) else self._episodes[at]

    def __add__(self, other: "Episodes") -> "Episodes":
        return Episodes([*self, *other]) if isinstance(other, Episodes) else NotImplemented

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            text = f"'Episodes' object has no attribute {name!r}"
            if not name.startswith("_") and (hasattr(Episode, name) or name in Episode.__dataclass_fields__):
                text += f". Each of its episodes has, as in episodes[0].{name}."
            raise AttributeError(text)

    def flatten(self) -> dict[str, Any]:
        """Joins the episodes into one row per transition, in order. A game gives each agent's episode in turn.

        Returns:
            A dict of copies with the same keys as `batch.flatten()`. It has the extras that all episodes have.

        Raises:
            ValueError: There is no episode, or the episodes come from different spaces.
        """
        rows = [_transitions(own) for episode in self for own in episode.agents.values() or [episode]]
        if not rows:
            raise ValueError("There are no episodes, so the arrays would have no shape.")
        rows[0] = {name: value for name, value in rows[0].items() if all(name in row for row in rows)}
        try:
            return map_nested(lambda *parts: np.concatenate(parts), *rows)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError("These episodes come from different spaces, so their steps can't be joined.") from error

    def to_minari(self, dataset_id: str, **options: Any) -> Any:
        """Writes the episodes as a local Minari dataset, which `minari.load_dataset(dataset_id)` opens.

        It has the actions that the env got, clipped to their bounds, and every info. Images are stored without loss.

        Args:
            dataset_id: Minari's name for it, such as "cartpole/random-v0".
            **options: Further arguments of `minari.create_dataset_from_buffers`, such as `author=`. Episodes that
                were made by hand or loaded from a file of format 1 don't know their spaces, and need `env=`.

        Returns:
            The `MinariDataset`.

        Raises:
            ImportError: Minari is missing. In the clone, run `pip install ".[minari]"`.
            TypeError: An info holds an object that Minari can't store.
            ValueError: The dataset exists, the name is malformed, or the spaces are unknown, mixed or not Minari's.
        """
        return minari_export.write(self._episodes, dataset_id, options)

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
        return dataframes.by_step(self) if steps else dataframes.by_episode(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that all later releases can load. It holds no pickle. After an error, `path` is as it was.

        Args:
            path: The file to write, such as "episodes.zip".

        Raises:
            TypeError: An observation, an action, an info or an extra is an object that only pickle could store.
            OSError: The file can't be written.
        """
        episodes_io.write(path, self._episodes)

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
        return cls(episodes_io.read(path))

    def __repr__(self) -> str:
        return f"<Episodes: {summaries.outcome(self.returns)}>"

    def _repr_html_(self) -> str:
        if not self._episodes:
            return summaries.table("No episodes", [])
        cut_short = sum(each.truncated for each in self._episodes)
        rows = [
            ("return", summaries.spread(self.returns)),
            ("length", summaries.spread(self.lengths)),
            ("truncated", f"{cut_short:,} of {len(self):,}"),
        ]
        table = summaries.table("1 episode" if len(self) == 1 else f"{len(self):,} episodes", rows)
        films = [(each.frames, each._rate(), each._summary()) for each in self if is_video(each.frames)]
        if not films:
            return table
        # The caption of a single animation says all that the table would.
        return gif.animations_html(films) if len(self) == 1 else table + gif.animations_html(films)


def _transitions(episode: Episode) -> dict[str, Any]:
    step = np.arange(len(episode))
    fields = {
        "observations": map_nested(lambda part: part[:-1], episode.observations),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminated": (step == len(episode) - 1) & episode.terminated,
        "truncated": (step == len(episode) - 1) & episode.truncated,
        "next_observations": map_nested(lambda part: part[1:], episode.observations),
        "first": step == 0,
    }
    return fields | {f"extras_{name}" if name in fields else name: value for name, value in episode.extras.items()}
