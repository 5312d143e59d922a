"""Says which experiment a run is, and how a cell differs from the one that wrote a checkpoint."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.envs.factories import PackedEnvs
from nbrollout.learn.run.env_changes import SavedChange
from nbrollout.policy.heads import config as head_config
from nbrollout.policy.heads.base import Head
from nbrollout.serialization.describing import Description, describe

Setup = dict[str, Description]
"""All that makes an experiment at one moment, by section: "settings", "pool", "changes", "head" and "networks"."""

_NOT_SET = "not set"
_MAX_SHOWN = 20
_NAME_OF_A_TOTAL = re.compile("total|generations|timesteps|budget", re.IGNORECASE)


@dataclass(frozen=True)
class Difference:
    """One thing in which a cell differs from an experiment."""

    section: str
    path: str
    old: str
    new: str

    def __str__(self) -> str:
        old_python, _, old_code = self.old.partition(" code #")
        new_python, _, new_code = self.new.partition(" code #")
        if old_code and new_code:
            if old_python != new_python:
                return f"{self.path} ran on {old_python}, and its code can't be compared on {new_python}"
            return f"{self.path} has other code"
        old, new = (text.rpartition(" #")[0] or text for text in (self.old, self.new))
        return f"{self.path}, {old}, has other contents" if old == new else f"{self.path} was {old}, and is {new}"


@dataclass(frozen=True)
class Experiment:
    """What a run was set up as, and what it has become: a learner adds a critic, and a callback may change anything.

    The same cell gives the first in a new kernel, and the second if it is run again on the same objects.
    """

    start: Setup
    latest: Setup
    starting_weights: list[str]
    """The text of each array of the policy's weights as the run began. They are no part of the experiment."""
    was_pretrained: bool
    """Whether another run had trained the network before this one began."""
    total: int
    """That of the latest call. It is no part of the experiment either."""

    def differences(self, cell: Setup, weights: Sequence[str], left: Setup | None = None) -> list[Difference]:
        """`weights` has the texts of the cell's policy. `left` is how the run left these objects, if it had them."""
        # An opponent that is a copy of the untrained policy is the same opponent, whatever weights a kernel drew.
        copies = dict(zip(weights, self.starting_weights))
        # Inside the network, that holds for a frozen copy of some of its layers, and not for a frozen layer as such.
        counts = Counter(weights)
        inner_copies = {text: first for text, first in copies.items() if counts[text] > 1}
        found: list[Difference] = []
        for section, description in cell.items():
            as_at_start = inner_copies if section == "networks" else copies
            known = [setup.get(section, {}) for setup in (self.start, self.latest, left) if setup is not None]
            for path in _paths(section, description, known):
                text = description.get(path, _NOT_SET)
                accepted = _texts(section, path, known)
                if accepted and text not in accepted and as_at_start.get(text) not in accepted:
                    found.append(Difference(section, path, accepted[0], text))
        return _outermost(found)

    def is_only_the_total(self, difference: Difference, total: int) -> bool:
        """Whether it is the total itself, which an env can reach if it reads a configuration that holds that too."""
        old = self.latest.get(difference.section, {}).get(difference.path)
        name = re.split(r"[.\[ ]", difference.path)[-1]
        return (old, difference.new) == (str(self.total), str(total)) and _NAME_OF_A_TOTAL.search(name) is not None

    def start_after(self, changed: Sequence[Difference], cell: Setup) -> Setup:
        """The start of the experiment that this one becomes when `resume=` goes on with a changed cell."""
        start = {section: dict(self.start.get(section, description)) for section, description in cell.items()}
        for each in changed:
            for path in [path for path in start[each.section] if is_within(path, each.path)]:
                del start[each.section][path]
            start[each.section] |= {
                path: text for path, text in cell[each.section].items() if is_within(path, each.path)
            }
        # What only the cell has, such as a variable that new code reads, counts from now on.
        for section, description in cell.items():
            known = self.start.get(section, {}).keys() | self.latest.get(section, {}).keys()
            start[section] |= {path: text for path, text in description.items() if path not in known}
        return start

    def unrestored(self, section: str, now: Description) -> list[Difference]:
        """What the run has changed in this section, and `now` doesn't have as the run had it last."""
        start = self.start.get(section, {})
        latest = self.latest.get(section, {})
        return _outermost(
            [
                Difference(section, path, latest[path], text)
                for path, text in now.items()
                if path in latest and text == start.get(path) != latest[path]
            ]
        )

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Experiment":
        experiment = cls(**record)
        descriptions = [*experiment.start.values(), *experiment.latest.values()]
        if not all(isinstance(text, str) for each in descriptions for pair in each.items() for text in pair):
            raise ValueError("its experiment is not described in words")
        return experiment


def differences_between(old: Description, new: Description) -> list[Difference]:
    """For a thing that, unlike a run, doesn't change as it is used."""
    changed = [path for path, text in new.items() if old.get(path, text) != text]
    return _outermost([Difference("settings", path, old[path], new[path]) for path in changed])


def listed(differences: Sequence[Difference]) -> str:
    lines = list(dict.fromkeys(f"  - {each}" for each in differences))
    more = [f"  - and {len(lines) - _MAX_SHOWN:,} more"] if len(lines) > _MAX_SHOWN else []
    return "\n".join(lines[:_MAX_SHOWN] + more)


def is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((outer + ".", outer + "["))


def _paths(section: str, description: Description, known: Sequence[Description]) -> list[str]:
    """A change of the envs is a difference even if only one side has it."""
    if section != "changes":
        return list(description)
    return list(dict.fromkeys([*description, *(path for each in known for path in each if _is_a_change(path))]))


def _texts(section: str, path: str, known: Sequence[Description]) -> list[str]:
    if section == "changes" and _is_a_change(path):
        return [each.get(path, _NOT_SET) for each in known]
    return [each[path] for each in known if path in each]


def _is_a_change(path: str) -> bool:
    return path.startswith(("set_attr(", "call_everywhere(")) and path.endswith(")")


def _outermost(differences: list[Difference]) -> list[Difference]:
    """Leaves out the parts of a thing that is itself another."""
    kept: list[Difference] = []
    for each in sorted(differences, key=lambda each: each.path.count(".") + each.path.count("[")):
        if not any(each.section == outer.section and is_within(each.path, outer.path) for outer in kept):
            kept.append(each)
    return kept


def describe_settings(settings: Mapping[str, Any]) -> Description:
    found: Description = {}
    for name, value in settings.items():
        found |= describe(value, name, with_weights=False)
    return found


def describe_kept(things: Mapping[str, Any]) -> Description:
    """A kept network may be a frozen copy of the policy, whose weights are then no setting."""
    return {path: text for path, text in describe_settings(things).items() if ".frozen weight[" not in path}


def describe_envs(envs: PackedEnvs) -> Description:
    """The envs were described as they were sent to the workers, since the user's objects may have changed since."""
    found = {"num_envs": str(envs.count)}
    found |= describe(list(envs.factory_ids) if len(envs.descriptions) > 1 else None, "the list of envs")
    for description in envs.descriptions:
        found |= description
    return found


def describe_changes(changes: Sequence[SavedChange]) -> Description:
    """Each name's latest change. A call without arguments, such as `next_level()`, differs by how often it was made."""
    found: Description = {}
    for change in changes:
        found |= change.description
    counts = Counter(change.path for change in changes if change.adds_up)
    return found | {path: f"called {count:,} times" for path, count in counts.items()}


def describe_head(head: Head) -> Description:
    """The head's own settings."""
    found = describe(type(head), "the head")
    settings: dict[str, Any] = {}
    for setting in head._SETTINGS:
        settings |= setting.described(getattr(head, setting.name))
    settings["state"] = head_config.initial_state(head.state)
    for name, value in settings.items():
        found |= describe(value, f"policy.{name}")
    found["policy.normalize"] = "None" if head.normalize is None else "a RunningNorm"
    if head.normalize is not None:
        found |= describe(head.normalize.clip, "policy.normalize.clip")
        found |= describe(head.normalize.epsilon, "policy.normalize.epsilon")
    return found


def describe_networks(head: Head) -> Description:
    found: Description = {}
    for name, net in (("policy.net", head.net), ("policy.critic", head.critic)):
        if name == "policy.critic" and net is head.net:
            found[name] = "policy.net itself"
        elif isinstance(net, np.ndarray):
            found[name] = f"a table of shape {net.shape}"
        else:
            found |= describe(net, name, with_weights=False)
    return found
