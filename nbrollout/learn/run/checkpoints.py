"""What a run needs in order to go on later, and the checkpoint folder that holds it.

docs/data.md describes the format.
"""

import contextlib
import math
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from nbrollout.envs.running_statistics import Record
from nbrollout.errors import WarnOnce
from nbrollout.files import archive
from nbrollout.learn.run.env_changes import SavedChange
from nbrollout.learn.run.experiment import Experiment
from nbrollout.learn.run.layer_settings import LayerSettings
from nbrollout.policy.keeping.saved import SavedPolicy

# Weights hardly compress, and compressing a full replay buffer would take thirty times as long as writing it.
FORMAT = archive.FileFormat("nbrollout.checkpoint", 2, compress=False)
FILE_NAME = "checkpoint.zip"
SECONDS_BETWEEN_SAVES = 60.0
_MAX_SHARE_OF_TIME = 0.02
_LOCK_NAME = "checkpoint.lock"
_CHANGE_LISTS = ("starting_changes", "changes")


@dataclass(frozen=True, eq=False)
class Surroundings:
    """Which experiment a run is, and what it has changed besides weights."""

    experiment: Experiment
    starting_changes: list[SavedChange]
    changes: list[SavedChange]
    starting_layers: LayerSettings
    layers: LayerSettings
    statistics: list[Record] | None
    """Those of the envs' normalising wrappers, or None."""
    carried_over: list[dict[str, Any]]
    """For each env, the numbers that it keeps from one episode to the next."""

    def to_record(self) -> dict[str, Any]:
        changes = {name: [each.to_record() for each in getattr(self, name)] for name in _CHANGE_LISTS}
        return vars(self) | changes | {"experiment": vars(self.experiment)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Surroundings":
        parts: dict[str, Any] = {name: list(map(SavedChange.from_record, record[name])) for name in _CHANGE_LISTS}
        parts["experiment"] = Experiment.from_record(record["experiment"])
        return cls(**record | parts)


@dataclass(frozen=True, eq=False)
class RunState:
    """A run between two of its rows, as plain data."""

    name: str
    unit: str
    rows: list[dict[str, Any]]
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
    seed: int | None
    """The learner's `seed` argument."""
    best_score: float
    best_stage: dict[str, str] | None = None
    """See `Evaluator`. A checkpoint of format 1 has none of this and the following."""
    recent_successes: list[float] | None = None
    surroundings: Surroundings | None = None

    @property
    def done(self) -> int:
        return int(self.rows[-1][self.unit]) if self.rows else 0

    @property
    def run_id(self) -> float:
        """Tells runs apart, since no two take the same time to the microsecond. It stays when a run goes on."""
        return self.rows[0]["seconds"] if self.rows else math.nan

    def to_record(self) -> dict[str, Any]:
        return vars(self) | {
            "policy": self.policy.to_record(),
            "best": self.best and self.best.to_record(),
            "surroundings": self.surroundings and self.surroundings.to_record(),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "RunState":
        scores = [row["eval_return"] for row in record["rows"] if math.isfinite(row.get("eval_return", math.nan))]
        parts: dict[str, Any] = {
            "policy": SavedPolicy.from_record(record["policy"]),
            "best": record["best"] and SavedPolicy.from_record(record["best"]),
            "best_score": float(record.get("best_score", max(scores, default=-math.inf))),
            "surroundings": record.get("surroundings") and Surroundings.from_record(record["surroundings"]),
        }
        state = cls(**record | parts)
        np.random.default_rng().bit_generator.state = state.rng  # This raises if the file holds no valid state.
        check_rows(state.rows, state.unit)
        return state


def check_rows(rows: list[dict[str, Any]], unit: str) -> None:
    """Checks a history that comes from a file."""
    for row in rows:
        are_numbers = all(isinstance(row[name], int | float) for name in (unit, "seconds"))
        if not (are_numbers and all(isinstance(value, int | float | str) for value in row.values())):
            raise ValueError("its history holds something other than numbers and text")


def read(path: Path) -> RunState:
    return FORMAT.read(path, lambda manifest, decode: RunState.from_record(decode(manifest["run"])))


class CheckpointFolder:
    """A learner's `checkpoint=`. Each save replaces its file whole, and only one run at a time may use it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f'checkpoint must be a folder, such as "runs/lander"; not {folder!r:.80}.')
        self.path = writable_folder("checkpoint", folder) / FILE_NAME
        self.name = os.fspath(folder)
        # The system frees this kind of lock when its process ends, so a killed run's is in nobody's way.
        self._lock = filelock.FileLock(self.path.with_name(_LOCK_NAME), timeout=0, thread_local=False)
        self._due = 0.0
        self._version_read: tuple[int, int] | None = None
        self._warn_once = WarnOnce()

    def read(self) -> RunState | None:
        """The lock isn't kept from here to `claim`, or a traceback from the learner's set-up would go on holding it."""
        self._acquire()
        try:
            self._version_read = self._version()
            return read(self.path) if self.path.exists() else None
        finally:
            self.release()

    def claim(self) -> None:
        self._acquire()
        if self._version() != self._version_read:
            self.release()
            raise ValueError(f"Another run has just saved in {self.name!r}. Give checkpoint= a folder of its own.")

    def release(self) -> None:
        self._lock.release()

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"Another run is using the checkpoint folder {self.name!r} right now, perhaps in another notebook. "
                "Stop that one first, or give checkpoint= another folder."
            ) from None

    def _version(self) -> tuple[int, int] | None:
        status = self.path.stat() if self.path.exists() else None
        return status and (status.st_mtime_ns, status.st_size)

    @property
    def is_due(self) -> bool:
        """The first save is due at once, so that a run whose state no file can hold fails before it has cost much."""
        return time.monotonic() >= self._due

    def write(self, state: RunState) -> bool:
        """A full disk doesn't end the run, which would lose more than it saves: it warns, and returns False."""
        began = time.monotonic()
        try:
            for draft in self.path.parent.glob(archive.DRAFTS):
                with contextlib.suppress(FileNotFoundError):
                    draft.unlink()
            FORMAT.write(self.path, lambda encode: {"run": encode(state.to_record(), "run.state")})
        except OSError as error:
            reason = error.strerror or error
            self._warn_once(f"Couldn't save the checkpoint in {self.name!r}, so the one before it stays: {reason}")
            return False
        finally:
            seconds = time.monotonic() - began
            self._due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, seconds / _MAX_SHARE_OF_TIME)
        return True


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
