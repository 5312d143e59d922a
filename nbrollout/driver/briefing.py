"""What every worker of a pool must have, and the tasks that give one whatever it lacks."""

from collections.abc import Mapping, Sequence
from typing import Any

from nbrollout import transfer
from nbrollout.policy.sender import PolicyVersion
from nbrollout.rollout import tasks
from nbrollout.rollout.site import Setup
from nbrollout.runtime.seat import Brief


class Briefing:
    """A replacement worker knows nothing, and so gets all of it: envs, `set_attr` values and the policy."""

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
        self.settings: dict[str, tasks.SetAttr] = {}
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
        for name, setting in self.settings.items():
            if knows.get(("set", name)) is not setting:
                briefs.append(Brief(("set", name), setting, setting))
        for key, known in list(knows.items()):
            if isinstance(known, tasks.SetAttr) and known.name not in self.settings:
                briefs.append(Brief(key, None, tasks.SetAttr(known.name, None)))
        if self._policy is not None and knows.get("policy") != self._policy:
            briefs.append(Brief("policy", self._policy, self._load(*knows.get("policy", (None, None)))))
        return briefs

    def _load(self, known: PolicyVersion | None, known_assignment: object) -> tasks.LoadPolicy:
        """One task for all workers that know the same, so that it is encoded once."""
        assert self._policy is not None
        version, assignment = self._policy
        is_new = known_assignment is not assignment
        known = None if is_new and version.function is not None else known
        if (known, is_new) not in self._loads:
            self._loads[known, is_new] = tasks.LoadPolicy(version.since(known), is_new)
        return self._loads[known, is_new]
