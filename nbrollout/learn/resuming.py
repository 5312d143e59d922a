"""`resume=` and `checkpoint=`, in the notebook: finds the earlier run, checks that it fits, and keeps variables."""

import copy
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nbrollout.errors import warn
from nbrollout.learn.checkpoints import CheckpointFolder, RunState
from nbrollout.learn.history import History
from nbrollout.learn.replay_buffer import ReplayBuffer
from nbrollout.policy import snapshots
from nbrollout.policy.engines.base import assign, value_of
from nbrollout.policy.engines.registry import engine_for

_HISTORY = "the history given as resume="


class Resumer:
    """Finds the run to go on from, which is `earlier`. If that is a checkpoint, its policy is put into the head."""

    def __init__(
        self, history: History, seed: int | None, head: Any, resume: History | None, folder: CheckpointFolder | None
    ) -> None:
        self._kept: dict[str, list[Any]] = {}
        self._buffers: dict[str, ReplayBuffer] = {}
        given, saved = _state_of(resume), folder and folder.read()
        if given:
            _check_learner(given, history, _HISTORY, "Leave resume out to start a new run from the present weights.")
        if folder and saved:
            _check_learner(saved, history, folder.description, "Give checkpoint= another folder.")
            _check_same_run(saved, seed, given, folder.description)

        self.earlier: RunState | None = None
        self.is_from_checkpoint = False
        self._source = _HISTORY
        if folder and saved and (not given or len(saved.rows) > len(given.rows)):
            snapshots.restore(head, saved.policy, folder.description)
            self.earlier, self.is_from_checkpoint, self._source = saved, True, folder.description
            print(f"{saved.name} goes on from {self._source}, after {saved.done:,} {saved.unit}.", file=sys.stderr)
        elif given:
            if not snapshots.has_same_weights(head, given.policy, _HISTORY):
                warn(
                    "The policy's weights are not those with which the resumed run ended, so that run's optimizer or "
                    "search may not suit them. Resume the latest history, with the policy that it trained."
                )
            # The learner changes its state in place, and the earlier history must stay as it is.
            self.earlier = dataclasses.replace(given, state=copy.deepcopy(given.state))

    def keep(self, things: Mapping[str, Any]) -> None:
        """See `Run.keep`. All shapes are checked first, so that a mismatch changes nothing."""
        buffers = {name: thing for name, thing in things.items() if isinstance(thing, ReplayBuffer)}
        named = {name: list(_variables(name, thing)) for name, thing in things.items() if name not in buffers}
        if self.earlier is not None:
            new = [name for name in named if name not in self._kept]
            for variable, value in [pair for name in new for pair in self._matched(name, named[name], self.earlier)]:
                assign(variable, value)
            for name in buffers.keys() - self._buffers.keys():
                buffers[name]._restore(self._saved(self.earlier.buffers, name))
        self._buffers |= buffers
        self._kept |= {name: [variable for _, variable in pairs] for name, pairs in named.items()}

    def values(self) -> dict[str, list[np.ndarray]]:
        return {name: list(map(value_of, variables)) for name, variables in self._kept.items()}

    def buffer_records(self) -> dict[str, dict[str, Any]]:
        return {name: buffer._to_record() for name, buffer in self._buffers.items()}

    def _saved(self, entries: Mapping[str, Any], name: str) -> Any:
        if name not in entries:
            raise ValueError(f"{_capital(self._source)} has no {name}, so it is from another version of this learner.")
        return entries[name]

    def _matched(self, name: str, named: list[tuple[str, Any]], earlier: RunState) -> list[tuple[Any, np.ndarray]]:
        values = self._saved(earlier.variables, name)
        return snapshots.matched(named, [name] * len(values), values, f"the learner's {name}", self._source)


def _state_of(resume: Any) -> RunState | None:
    if resume is None:
        return None
    if not isinstance(resume, History):
        raise TypeError(
            f"resume takes the history that a learner returned, not {resume!r:.80}. A folder is checkpoint=."
        )
    if resume._state is None:
        raise ValueError("This history can't be resumed: its run hasn't ended, or ended with NaN in the weights.")
    return resume._state


def _variables(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, np.ndarray) or (hasattr(thing, "assign") and hasattr(thing, "shape")):
        yield name, thing
    elif isinstance(thing, list | tuple | Mapping):
        for key, part in thing.items() if isinstance(thing, Mapping) else enumerate(thing):
            yield from _variables(f"{name}[{key!r}]", part)
    elif hasattr(thing, "apply_gradients"):
        if not thing.built:
            raise ValueError(f"{name} has no variables to keep yet. Call {name}.build(variables) first.")
        # The learning rate is a setting, which the call that resumes may change.
        yield from ((each.path, each) for each in thing.variables if each.name != "learning_rate")
    else:
        try:
            named = engine_for(thing).named_weights(thing)
        except TypeError:
            raise TypeError(
                f"keep takes networks, optimizers, variables and arrays, and {name} is {thing!r:.80}. "
                "Put other values in run.state."
            ) from None
        if not named:
            raise ValueError(f"{name} has no weights to keep yet. Build it first.")
        yield from named


def _check_learner(state: RunState, history: History, source: str, advice: str) -> None:
    if (state.name, state.unit) != (history.name, history.unit):
        raise ValueError(
            f"{_capital(source)} is from {state.name!r:.40}, so {history.name} can't go on with it. {advice}"
        )


def _check_same_run(saved: RunState, seed: int | None, given: RunState | None, source: str) -> None:
    if None not in (seed, saved.seed) and seed != saved.seed:
        raise ValueError(
            f"{_capital(source)} is from a run with seed={saved.seed}. Give each seed a folder of its own."
        )
    # No two runs take the same time to the microsecond.
    if given and any(a["seconds"] != b["seconds"] for a, b in zip(given.rows, saved.rows)):
        raise ValueError(f"{_capital(source)} is from another run than resume=. Leave one of the two out.")


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
