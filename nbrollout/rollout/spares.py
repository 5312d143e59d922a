"""The copies of envs that whole episodes run on, so that `collect`'s envs are left where they stand."""

from functools import partial
from time import perf_counter

from nbrollout.place import Refusal
from nbrollout.rollout import sources
from nbrollout.rollout.group import Member, close_quietly
from nbrollout.rollout.simulator import Alone, Simulator
from nbrollout.rollout.site import Site

_MOST_AT_ONCE = 32
_BUILDING_SECONDS = 0.1


class Spares:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._free: dict[Member, bool] = {}
        """Oldest first, each with whether it renders."""
        self._taken: dict[Member, bool] = {}
        self._seconds_each = _BUILDING_SECONDS

    def most_at_once(self, may_vary: bool) -> int:
        """As many as this worker steps in `collect`; or more, if that is safe and copies are cheap."""
        share = min(len(self._site.setup.indices), _MOST_AT_ONCE)
        return max(share, min(_MOST_AT_ONCE, int(_BUILDING_SECONDS / self._seconds_each))) if may_vary else share

    def take(self, index: int, seed: int, *, render: bool) -> Member:
        """A copy of env `index`, or of one that can't be told from it."""
        kind = self._kind(index)
        for member, renders in self._free.items():
            is_alike = member.index == index or (not member.is_unique and self._kind(member.index) == kind)
            if renders == render and is_alike:
                self._taken[member] = self._free.pop(member)
                return member
        site, began = self._site, perf_counter()
        make = partial(_alone, seed=seed) if site.setup.is_batched else partial(sources.build, render=render)
        with site.group.globals.borrowed():
            member = site.build(index, make)
        self._seconds_each = min(self._seconds_each, perf_counter() - began)
        if render and getattr(member.env, "render_mode", None) != "rgb_array":
            close_quietly(member.env)
            raise Refusal(
                ValueError(
                    'render=True needs an env with render_mode="rgb_array". That is set for you on an id, a spec, or a '
                    "class that takes render_mode. In a factory or an instance, set it yourself: "
                    'lambda: gym.make("CartPole-v1", render_mode="rgb_array").'
                )
            )
        site.spares.append(member)
        self._taken[member] = render
        return member

    def give_back(self, member: Member) -> None:
        if member not in self._taken:
            return
        self._free[member] = self._taken.pop(member)
        if isinstance(member.env, Alone) and member.env.simulator.takes_seed:
            self._drop(member)  # It can't be seeded again.
        elif len(self._free) > 2 * self.most_at_once(True):
            self._drop(next(iter(self._free)))

    def clear(self) -> None:
        """Closes every copy. No episode may be under way."""
        self._free, self._taken = {}, {}
        while self._site.spares:
            close_quietly(self._site.spares.pop().env)

    def _drop(self, member: Member) -> None:
        del self._free[member]
        self._site.spares.remove(member)
        close_quietly(member.env)

    def _kind(self, index: int) -> list[int]:
        return [self._site.setup.kinds[index], *[id(change.parcels[index]) for change in self._site.changes]]


def _alone(source: sources.Batched, seed: int) -> Alone:
    return Alone(Simulator(source, 1, seed))
