"""Finds the run that `resume=` or `checkpoint=` asks a learner to go on with."""

import copy
import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from nbrollout.learn.run import checkpoints
from nbrollout.learn.run.checkpoints import CheckpointFolder, RunState
from nbrollout.learn.run.history import History


@dataclass(frozen=True)
class EarlierRun:
    """A run to go on with, and where it is from."""

    state: RunState
    is_deliberate: bool
    """Whether `resume=` named it. The cell may then differ from the one that began the run."""
    folder_name: str | None = None

    @property
    def is_from_folder(self) -> bool:
        return self.folder_name is not None

    @property
    def source(self) -> str:
        return f"the checkpoint in {self.folder_name!r}" if self.is_from_folder else "the history given as resume="

    @property
    def subject(self) -> str:
        """`source`, to begin a sentence with."""
        return "T" + self.source[1:]


def find(history: History, seed: int | None, resume: object, folder: CheckpointFolder | None) -> EarlierRun | None:
    """Given both, it takes the checkpoint if that is the same run and has got further, as after a kill."""
    given = _given(resume)
    state = folder.read() if folder else None
    saved = EarlierRun(state, False, folder.name) if folder and state else None
    for each in filter(None, (given, saved)):
        if (each.state.name, each.state.unit) != (history.name, history.unit):
            advice = "Leave resume= out to start a new run." if each is given else "Give checkpoint= another folder."
            raise ValueError(
                f"{each.subject} is from {each.state.name!r:.40}, so {history.name} can't go on with it, with "
                f"resume= or without. {advice}"
            )
    if saved and not given:
        _refuse_another_seed(saved, seed)
    if not (given and saved):
        return given or saved
    # The times tell runs apart, since no two take the same to the microsecond.
    if any(a["seconds"] != b["seconds"] for a, b in zip(given.state.rows, saved.state.rows)):
        raise ValueError(f"{saved.subject} is from another run than resume=. Give checkpoint= another folder.")
    return saved if len(saved.state.rows) > len(given.state.rows) else given


def _refuse_another_seed(saved: EarlierRun, seed: int | None) -> None:
    """A checkpoint of format 1 records nothing else of its experiment. A later one is compared in full, elsewhere."""
    state = saved.state
    if state.surroundings is None and None not in (seed, state.seed) and seed != state.seed:
        raise ValueError(f"{saved.subject} is from a run with seed={state.seed}. Give each seed a folder of its own.")


def _given(resume: object) -> EarlierRun | None:
    if resume is None:
        return None
    if isinstance(resume, str | os.PathLike):
        path = Path(resume).expanduser()
        file = path if path.is_file() else path / checkpoints.FILE_NAME
        if not file.is_file():
            raise ValueError(
                f"There is no checkpoint in {os.fspath(resume)!r} to resume. To start a run that saves itself there, "
                "pass that folder as checkpoint=."
            )
        return EarlierRun(checkpoints.read(file), True, os.fspath(resume))
    if not isinstance(resume, History):
        raise TypeError(f"resume takes a learner's history or a checkpoint folder, not {resume!r:.80}.")
    if resume._state is None:
        raise ValueError(
            "This history can't be resumed: its run hasn't ended, was part of a sweep, or ended with NaN in the "
            "weights or the learner's state. If it had checkpoint=, pass that folder as resume=."
        )
    # The learner changes its state in place, and the earlier history must stay as it is.
    return EarlierRun(dataclasses.replace(resume._state, state=copy.deepcopy(resume._state.state)), True)
