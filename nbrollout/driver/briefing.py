"""What every worker of a pool must have, and the tasks that give one whatever it lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbrollout import transfer
from nbrollout.policy.sender import PolicyVersion
from nbrollout.rollout import tasks
from nbrollout.rollout.changes import Change
from nbrollout.rollout.site import Setup
from nbrollout.runtime.seat import Brief


@dataclass(frozen=True)
class ChangeLog:
    """It is replaced as a whole, so that no interrupt can leave it half written."""

    changes: tuple[Change, ...] = ()
    before: tuple[Change, ...] | None = None
    """What to go back to, for as long as some env may yet refuse the last change."""


class Briefing:
    """A replacement worker knows nothing, and so gets all of it: envs, the changes to them, and the policy."""

    def __init__(
        self,
        recipes: Sequence[transfer.Parcel],
        shares: Sequence[range],
        seed: int,
        *,
        is_batched: bool,
        imports: tuple[str, ...],
    ) -> None:
        self._recipes = list(dict.fromkeys(recipes))
        numbers = {recipe: number for number, recipe in enumerate(self._recipes)}
        self._kinds = tuple(numbers[recipe] for recipe in recipes)
        self._opens = [
            tasks.Open(
                Setup(seed, share, self._kinds, is_batched), {self._kinds[at]: recipes[at] for at in share}, imports
            )
            for share in shares
        ]
        self.log = ChangeLog()
        self._follow: tasks.FollowChanges | None = None
        self.episodes_ahead = 0
        """How many of the pool's envs any worker may be asked to copy."""
        self._policy: tuple[PolicyVersion, object] | None = None
        self._loads: dict[tuple[PolicyVersion | None, bool], tasks.LoadPolicy] = {}

    def set_policy(self, version: PolicyVersion | None, assignment: object) -> None:
        """`assignment` is new whenever the user has put another policy in place. None is for calls that need none."""
        if version is None:
            self._policy = None
        elif self._policy != (version, assignment):
            self._policy, self._loads = (version, assignment), {}

    def __call__(self, index: int, knows: Mapping[Any, Any]) -> list[Brief]:
        opening = self._opens[index]
        briefs = [] if "envs" in knows else [Brief("envs", True, opening)]
        for kind in set(self._kinds[: self.episodes_ahead]) - opening.recipes.keys():
            if ("recipe", kind) not in knows:
                briefs.append(Brief(("recipe", kind), True, tasks.AddRecipe(kind, self._recipes[kind])))
        numbers = tuple(change.number for change in self.log.changes)
        # A worker that failed in the middle of a change is no longer known to have any, and must still undo it.
        if (numbers or self._follow is not None) and knows.get("changes") != numbers:
            briefs.append(Brief("changes", numbers, self._follow_changes(numbers, knows.get("changes", ()))))
        if self._policy is not None and knows.get("policy") != self._policy:
            briefs.append(Brief("policy", self._policy, self._load(*knows.get("policy", (None, None)))))
        return briefs

    def _follow_changes(self, numbers: tuple[int, ...], known: tuple[int, ...]) -> tasks.FollowChanges:
        """One task for all workers that know the same, so that it is encoded once."""
        log = self.log
        accepted = max((change.number for change in (log.changes if log.before is None else log.before)), default=0)
        task = tasks.FollowChanges(numbers, tuple(each for each in log.changes if each.number not in known), accepted)
        self._follow = self._follow if task == self._follow else task
        return self._follow or task

    def _load(self, known: PolicyVersion | None, known_assignment: object) -> tasks.LoadPolicy:
        """One task for all workers that know the same, so that it is encoded once."""
        assert self._policy is not None
        version, assignment = self._policy
        is_new = known_assignment is not assignment
        known = None if is_new and version.function is not None else known
        if (known, is_new) not in self._loads:
            self._loads[known, is_new] = tasks.LoadPolicy(version.since(known), is_new)
        return self._loads[known, is_new]
