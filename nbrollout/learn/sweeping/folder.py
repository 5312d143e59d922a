"""A sweep's `folder=`, which has a file for each finished run. docs/data.md describes the format."""

import os
from collections.abc import Callable
from typing import Any

from nbrollout.errors import WarnOnce
from nbrollout.files import archive
from nbrollout.learn.run import checkpoints, experiment
from nbrollout.learn.run.history import Ending, History
from nbrollout.learn.sweeping.grid import Trial
from nbrollout.policy.keeping.frozen import FrozenPolicy
from nbrollout.policy.keeping.saved import SavedPolicy
from nbrollout.serialization.describing import Description, describe

FORMAT = archive.FileFormat("nbrollout.sweep", 1)
_NAME = "sweep-run-{}.zip"


class SweepFolder:
    """It belongs to one `train`, and may gather the runs of any settings and seeds. Another `train` is refused."""

    def __init__(self, folder: str | os.PathLike[str], train: Callable[..., Any]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f'folder must be a path, such as "sweeps/lander"; not {folder!r:.80}.')
        self.name = os.fspath(folder)
        self._path = checkpoints.writable_folder("folder", folder)
        self._train = describe(train, "train", with_weights=False)
        self._warn_once = WarnOnce()
        for file in sorted(self._path.glob(_NAME.format("*"))):
            found = experiment.differences_between(FORMAT.read(file, _description_in), self._train)
            if found:
                raise ValueError(
                    f"The runs in {self.name!r} are from another experiment:\n{experiment.listed(found)}\n"
                    "To start anew, give folder= another folder. To add to these runs, take the changes back."
                )

    def read(self, trial: Trial) -> History | None:
        file = self._path / _NAME.format(trial.key)
        return FORMAT.read(file, history_in) if file.exists() else None

    def write(self, trial: Trial, history: History) -> None:
        """A full disk doesn't end the sweep, whose result has the history all the same."""
        record = {
            "name": history.name,
            "unit": history.unit,
            "ending": str(history.ending),
            "rows": list(history),
            "best": None if history.best is None else history.best._saved.to_record(),
        }

        def content(encode: archive.Encoder) -> dict[str, Any]:
            return {"label": trial.label, "seed": trial.seed, "train": self._train, "run": encode(record, "history")}

        try:
            FORMAT.write(self._path / _NAME.format(trial.key), content)
        except OSError as error:
            self._warn_once(f"Couldn't keep a finished run in {self.name!r}: {error.strerror or error}")


def _description_in(manifest: dict[str, Any], decode: archive.Decoder) -> Description:
    return {str(path): str(text) for path, text in manifest["train"].items()}


def history_in(manifest: dict[str, Any], decode: archive.Decoder) -> History:
    record = decode(manifest["run"])
    history = History(str(record["name"]), str(record["unit"]))
    history.ending = Ending(record["ending"])
    history._rows = record["rows"]
    checkpoints.check_rows(history._rows, history.unit)
    if record["best"] is not None:
        history.best = FrozenPolicy(SavedPolicy.from_record(record["best"]))
    return history
