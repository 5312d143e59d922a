"""What a run needs in order to go on later, and the checkpoint folder that holds it, in the notebook.

docs/data.md describes the format.
"""

import contextlib
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbrollout import archive
from nbrollout.errors import WarnOnce
from nbrollout.policy.saved import SavedPolicy

# Weights hardly compress, and compressing a full replay buffer would take thirty times as long as writing it.
FORMAT = archive.FileFormat("nbrollout.checkpoint", 1, compress=False)
FILE_NAME = "checkpoint.zip"
SECONDS_BETWEEN_SAVES = 60.0
_MAX_SHARE_OF_TIME = 0.02


@dataclass(frozen=True, eq=False)
class RunState:
    """A run between two of its rows, as plain data."""

    name: str
    unit: str
    seed: int | None
    """The learner's `seed` argument."""
    rows: list[dict[str, float]]
    rng: dict[str, Any]
    recent_returns: list[float]
    longest_episode: int
    policy: SavedPolicy
    best: SavedPolicy | None
    variables: dict[str, list[np.ndarray]]
    """The values of what the learner gave to `Run.keep`, by its keyword."""
    buffers: dict[str, dict[str, Any]]
    """The contents of the replay buffers that it gave to `Run.keep`."""
    state: dict[str, Any]
    """The learner's `Run.state`."""

    @property
    def done(self) -> int:
        return int(self.rows[-1][self.unit]) if self.rows else 0

    def to_record(self) -> dict[str, Any]:
        return vars(self) | {"policy": self.policy.to_record(), "best": self.best and self.best.to_record()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "RunState":
        best = None if record["best"] is None else SavedPolicy.from_record(record["best"])
        parts: dict[str, Any] = {"policy": SavedPolicy.from_record(record["policy"]), "best": best}
        state = cls(**record | parts)
        np.random.default_rng().bit_generator.state = state.rng
        if not all(isinstance(row[name], int | float) for row in state.rows for name in (*row, state.unit, "seconds")):
            raise ValueError("its history holds something other than numbers")
        return state


class CheckpointFolder:
    """A learner's `checkpoint=`. It holds one file, which each save replaces whole."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f'checkpoint must be a folder, such as "runs/lander"; not {folder!r:.80}.')
        self.path = writable_folder("checkpoint", folder) / FILE_NAME
        self.description = f"the checkpoint in {os.fspath(folder)!r}"
        self._due = time.monotonic() + SECONDS_BETWEEN_SAVES
        self._warn_once = WarnOnce()

    def read(self) -> RunState | None:
        if not self.path.exists():
            return None
        return FORMAT.read(self.path, lambda manifest, decode: RunState.from_record(decode(manifest["run"])))

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self, state: RunState) -> None:
        """A full disk doesn't end the run, which would lose more than it saves: it warns, and tries again later."""
        began = time.monotonic()
        try:
            for draft in self.path.parent.glob(archive.DRAFTS):
                with contextlib.suppress(FileNotFoundError):
                    draft.unlink()
            FORMAT.write(self.path, lambda encode: {"run": encode(state.to_record(), "The run's state")})
        except OSError as error:
            self._warn_once(f"Couldn't save {self.description}, so the one before it stays: {error.strerror or error}")
        seconds = time.monotonic() - began
        self._due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, seconds / _MAX_SHARE_OF_TIME)


def writable_folder(argument: str, folder: str | os.PathLike[str]) -> Path:
    """Makes the folder, and raises now if nothing can be written there, and not a minute into the run."""
    path = Path(folder).expanduser().resolve()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        reason = "it is a file" if path.is_file() else error.strerror
        raise ValueError(f"{argument}= needs a folder to write in, and {str(path)!r} won't do: {reason}.") from error
    return path
