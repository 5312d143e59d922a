"""Finds the submissions in a folder as it comes from a learning platform, and scores each in a process of its own."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbrollout.errors import WorkerDied, WorkerError, WorkerTimeout
from nbrollout.executor import Executor
from nbrollout.policy.keeping.frozen import load_policy
from nbrollout.pool import RolloutPool
from nbrollout.runtime.resources import show_bytes

_MEANT_AS_A_POLICY = {".zip", ".keras", ".h5", ".pt", ".pth", ".pkl", ".npz", ".onnx", ".tflite", ".rar", ".7z"}
"""A file with one of these suffixes gets a row even if it is no policy file, since somebody meant it as theirs."""
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "checkpoint.lock"}
_MANIFEST = "manifest.json"


class Found(NamedTuple):
    """The files of a folder, each in alphabetical order. What a system or an editor left there is in neither list."""

    submissions: list[Path]
    strays: list[Path]


def find(folder: Path) -> Found:
    found = Found([], [])
    for parent, folders, names in os.walk(folder, onerror=lambda error: found.submissions.append(Path(error.filename))):
        folders[:] = filter(_is_a_persons, folders)
        paths = [Path(parent, name) for name in names if _is_a_persons(name) or _begins_as_ours(Path(parent, name))]
        if _MANIFEST in names:  # Safari unpacks a zip as it downloads it.
            paths = [path for path in paths if path.suffix != ".npy"]
        for path in paths:
            (found.submissions if _is_submission(path) else found.strays).append(path)
    found.submissions.extend(_folders_without(found.submissions, folder))
    return Found(*[sorted(paths, key=lambda path: (path.as_posix().casefold(), path.as_posix())) for paths in found])


def _folders_without(submissions: Sequence[Path], folder: Path) -> list[Path]:
    """If each student has a folder, those of the students who handed in no policy."""
    if not submissions or any(folder in (path, path.parent) for path in submissions):
        return []
    students = [path for path in folder.iterdir() if path.is_dir() and _is_a_persons(path.name)]
    if len(students) == 1:  # The platform has put one more folder around them.
        return _folders_without(submissions, students[0])
    return [each for each in students if not any(path.is_relative_to(each) for path in submissions)]


def _is_a_persons(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FILES


def _is_submission(path: Path) -> bool:
    """`policy.save` takes any name, so a file also counts if it begins as ours do."""
    if path.suffix.lower() in _MEANT_AS_A_POLICY or path.name == _MANIFEST:
        return True
    return _begins_as_ours(path, if_unreadable=True)


def _begins_as_ours(path: Path, *, if_unreadable: bool = False) -> bool:
    try:
        if not path.is_file():  # Reading a pipe would wait for ever.
            return False
        with path.open("rb") as file:
            start = file.read(30 + len(_MANIFEST))
    except OSError:
        return if_unreadable
    return start.startswith(b"PK") and start.endswith(_MANIFEST.encode())


class Mark(NamedTuple):
    """One submission's returns, or why it has none."""

    returns: np.ndarray | None
    error: str = ""


@dataclass(frozen=True)
class Marking:
    """The episodes that every submission plays, and its limits."""

    env: Any
    episodes: int
    seed: int
    deterministic: bool
    max_steps: int | None
    step_seconds: float
    file_seconds: float
    memory_bytes: int

    def check_env(self) -> None:
        """Raises for an env that can't be made or stepped, which would otherwise be blamed on every submission."""
        with self._pool(None) as pool:
            pool.episodes(1, seed=self.seed, max_steps=1)

    def marks(self, paths: Sequence[Path], workers: int | None) -> Iterator[Mark]:
        """Even opening a file happens in a worker, since that runs native code on a stranger's bytes."""
        with Executor(workers, "spawn", timeout=self.file_seconds, memory_limit=self._soft_limit) as executor:
            for future in [executor.submit(self._mark, path.absolute()) for path in paths]:
                try:
                    yield future.result()
                except WorkerTimeout:
                    yield Mark(None, f"It took more than {self.file_seconds:g} s in all.")
                except WorkerError as error:
                    yield Mark(None, self._reason(error))

    @property
    def _soft_limit(self) -> int:
        """A worker is ended in the middle of its work at twice its `memory_limit`."""
        return self.memory_bytes // 2

    def _pool(self, policy: Any) -> RolloutPool:
        limits: dict[str, Any] = {"timeout": self.step_seconds, "memory_limit": self._soft_limit}
        return RolloutPool(self.env, policy, num_envs=1, seed=self.seed, progress=False, **limits)

    def _mark(self, path: Path) -> Mark:
        if path.name == _MANIFEST:
            return Mark(None, "This is a zip file that has been unpacked. Hand in the zip itself.")
        try:
            if path.is_dir():
                return Mark(None, "No policy file was found in this folder.")
            if not path.is_file():
                return Mark(None, "It can't be read as a file.")
            with warnings.catch_warnings(action="ignore"), self._pool(load_policy(path)) as pool:
                options: dict[str, Any] = {"deterministic": self.deterministic, "max_steps": self.max_steps}
                returns = pool.episodes(self.episodes, seed=self.seed, **options).returns
        except Exception as error:
            reason = self._reason(error).replace(repr(os.fspath(path)), "The file")
            advice = " Hand in the file that policy.save writes, as it is." if "not a policy file" in reason else ""
            return Mark(None, reason + advice)
        return Mark(returns) if np.isfinite(returns).all() else Mark(None, "An episode's return is NaN or infinite.")

    def _reason(self, error: BaseException) -> str:
        if isinstance(error, WorkerTimeout):
            return f"One step took more than {self.step_seconds:g} s."
        if isinstance(error, WorkerDied):
            is_memory = "memory" in str(error)
            return f"It needs more than {show_bytes(self.memory_bytes)} of memory." if is_memory else "It crashed."
        cause = error.__cause__ if isinstance(error, WorkerError) and error.__cause__ else error
        return " ".join(str(cause).split())[:400] or type(cause).__name__
