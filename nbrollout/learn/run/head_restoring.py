"""Decides what of an earlier run's policy goes into the cell's head, and can take it back."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from nbrollout.core.spaces import has_nan
from nbrollout.engines.registry import engine_for
from nbrollout.engines.weights import assign, is_variable, value_of
from nbrollout.learn.run import layer_settings
from nbrollout.learn.run.earlier_runs import EarlierRun
from nbrollout.learn.run.experiment import is_within
from nbrollout.learn.run.training_notes import TrainingNote
from nbrollout.policy.heads import config as head_config
from nbrollout.policy.heads.base import Head
from nbrollout.policy.keeping.saved import SavedPolicy
from nbrollout.serialization.describing import array_text


def networks_of(head: Head) -> dict[str, Any]:
    return {"net": head.net} if head.critic is None else {"net": head.net, "critic": head.critic}


def variables_of(head: Head) -> list[Any]:
    """The weights of a head's networks, and those of its settings that are variables."""
    weights = [each for net in networks_of(head).values() for _, each in engine_for(net).named_weights(net)]
    return weights + [each for each in vars(head).values() if is_variable(each)]


def holds_nan(head: Head) -> bool:
    return any(has_nan(value_of(each)) for each in variables_of(head))


def keeps_its_weights(head: Head, earlier: EarlierRun, weights: Sequence[str], note: TrainingNote | None) -> bool:
    """Whether the network goes on as it is, and doesn't get the earlier run's weights.

    It raises if getting them would overwrite training that is nowhere else. `weights` has the texts of its own.
    """
    state = earlier.state
    if weights == [array_text(each) for each in state.policy.actor.weights]:
        return True
    if note is None or holds_nan(head) or (note.is_expendable and weights == note.weights):
        return False
    past = state.surroundings.experiment if state.surroundings else None
    if past is not None and weights == past.starting_weights:
        return False
    # The cell that began the run may have trained the network in an earlier stage, and has just done so again.
    if state.run_id not in note.all_run_ids and (past is None or past.was_pretrained):
        return False
    if earlier.is_deliberate and (note.run_id, note.done) == (state.run_id, state.done):
        return True  # No run has trained it since, so the user has edited it, and wants to go on from the edit.
    raise ValueError(
        f"The policy's network has been trained or changed apart from {earlier.source}, and going on from there "
        "would overwrite that. To train it further, pass its latest history as resume=, and give checkpoint= "
        "another folder if it needs one. To go back instead, make the network anew."
    )


def as_the_cell_says(head: Head, saved: SavedPolicy, changed: Sequence[str], *, keeps_weights: bool) -> SavedPolicy:
    """The saved policy, with the head's own values at the `changed` paths of its description."""

    def is_changed(name: str) -> bool:
        return any(is_within(path, f"policy.{name}") for path in changed)

    own = {name: value for name, value in head._read_settings().items() if is_changed(name)}
    parts: dict[str, Any] = {"settings": saved.settings | own}
    if is_changed("state") and head.state is not None and saved.state is not None:
        parts["state"] = head_config.initial_state(head.state)
    if "policy.normalize" in changed:
        parts["normalize"] = head.normalize
    elif is_changed("normalize") and saved.normalize is not None and head.normalize is not None:
        normalize = copy.copy(saved.normalize)
        parts["normalize"] = normalize
        normalize.clip = head.normalize.clip
        normalize.epsilon = head.normalize.epsilon
    if keeps_weights:
        weights = [value_of(each) for _, each in engine_for(head.net).named_weights(head.net)]
        parts["actor"] = dataclasses.replace(saved.actor, weights=weights)
    return dataclasses.replace(saved, **parts)


class Undo:
    """What was overwritten in order to go on from an earlier run."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], None]] = []

    def remember_head(self, head: Head) -> None:
        self.remember_values(variables_of(head))
        for owner in filter(None, (head, head.normalize)):
            self.remember_attributes(owner)

    def remember_attributes(self, owner: object) -> None:
        self._steps.append(partial(_set_attributes, owner, dict(vars(owner))))

    def remember_values(self, variables: Sequence[Any]) -> None:
        self._steps += [partial(assign, variable, value_of(variable)) for variable in variables]

    def remember_layers(self, networks: Mapping[str, Any], settings: layer_settings.LayerSettings) -> None:
        self._steps.append(partial(layer_settings.write, networks, settings))

    def undo(self) -> None:
        while self._steps:
            self._steps.pop()()


def _set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    for name in vars(owner).keys() - attributes.keys():
        delattr(owner, name)
    for name, value in attributes.items():
        setattr(owner, name, value)
