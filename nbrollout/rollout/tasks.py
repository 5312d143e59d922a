"""What a pool asks of its workers."""

import contextlib
import importlib
import io
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout import transfer
from nbrollout.errors import TransferError
from nbrollout.place import Blame, Place, Sharing
from nbrollout.policy.holder import PolicyUpdate
from nbrollout.rollout import statistics
from nbrollout.rollout.changes import Change
from nbrollout.rollout.collector import Course, LaneCollector, SimulatorCollector
from nbrollout.rollout.group import blamed, holder_of
from nbrollout.rollout.player import Player, Rules
from nbrollout.rollout.site import Setup, Site
from nbrollout.rollout.tape import Piece
from nbrollout.rollout.updater import Updater


@dataclass(frozen=True)
class Open:
    setup: Setup
    recipes: Mapping[int, transfer.Parcel]
    imports: tuple[str, ...]
    """Made now, while the notebook is busy converting."""

    def run(self, place: Place) -> None:
        if place.service is not None:
            place.service.close()
        place.service = site = Site(place, self.setup, self.recipes)
        with site.working(), place.meter.patient():
            site.open()
            for module in self.imports:
                with contextlib.suppress(ImportError):  # The notebook meets it too, and picks another engine.
                    importlib.import_module(module)
        site.collector = (SimulatorCollector if self.setup.is_batched else LaneCollector)(site)
        site.player, site.updater = Player(site), Updater(site)


@dataclass(frozen=True)
class Describe:
    """Gives each env's spaces, the wrappers that keep running statistics, and whether seeds work."""

    def run(self, place: Place) -> tuple[list[tuple[gym.Space, gym.Space]], set[tuple[str, bool]], bool]:
        site: Site = place.service
        keepers = statistics.keepers(member.env for member in site.group.members.values())
        simulators = [member.env for member in site.group.members.values() if site.setup.is_batched]
        return site.spaces(), keepers, all(each.takes_seed or not each.ignores_seeds for each in simulators)


@dataclass(frozen=True)
class AddRecipe:
    kind: int
    recipe: transfer.Parcel

    def run(self, place: Place) -> None:
        place.service.recipes[self.kind] = self.recipe


@dataclass(frozen=True)
class LoadPolicy:
    update: PolicyUpdate
    is_new: bool

    def run(self, place: Place) -> None:
        site: Site = place.service
        began = perf_counter()
        try:
            with site.working(), place.meter.patient() if self.update.is_heavy else contextlib.nullcontext():
                if self.is_new:
                    self._probe(site)
                site.policy.apply(self.update)
                if self.is_new:
                    site.policy.load()
        except TransferError:
            raise
        except Exception as error:
            raise Blame("the policy", "as it was loaded") from error
        place.meter.transfer_seconds += perf_counter() - began

    def _probe(self, site: Site) -> None:
        may_mute = site.place.sharing is not Sharing.CONCURRENT
        with site.group.globals.borrowed(), contextlib.ExitStack() as muted:
            if may_mute:
                muted.enter_context(contextlib.redirect_stdout(io.StringIO()))
            site.policy.probe(self.update, len(site.setup.indices))


@dataclass(frozen=True)
class Nothing:
    """Is sent for the sake of the briefing that goes before it."""

    def run(self, place: Place) -> None:
        pass


@dataclass(frozen=True)
class FollowChanges:
    """Has the arguments of `Updater.follow`."""

    numbers: tuple[int, ...]
    new: tuple[Change, ...]
    accepted: int

    def run(self, place: Place) -> None:
        with place.service.working():
            place.service.updater.follow(self.numbers, self.new, self.accepted)


@dataclass(frozen=True)
class FinishChange:
    def run(self, place: Place) -> list[Any]:
        return place.service.updater.finish()


@dataclass(frozen=True)
class Reach:
    """Reads an attribute of each live env; or calls it, given `arguments`."""

    name: str
    arguments: transfer.Parcel | None = None

    def run(self, place: Place) -> list[Any]:
        site: Site = place.service
        envs, found = site.live_envs(), {}
        with site.working():
            for index, env in envs:
                place.meter.beat += 1
                if id(env) not in found:
                    with blamed(index, f"in {self.name}"):
                        found[id(env)] = self._of(holder_of(env, self.name), place)
        return [found[id(env)] for _, env in envs]

    def _of(self, holder: Any, place: Place) -> Any:
        value = getattr(holder, self.name)
        if self.arguments is None or not callable(value):
            return value
        with place.meter.patient() if self.arguments.needs_tensorflow else contextlib.nullcontext():
            args, kwargs = self.arguments.open(refill=False)
        return value(*args, **kwargs)


@dataclass(frozen=True)
class Collect:
    course: Course
    steps: int
    """With none, the envs only start the course."""

    def run(self, place: Place) -> list[Piece]:
        site: Site = place.service
        with site.working():
            site.collector.follow(self.course)
            return site.collector.collect(self.steps) if self.steps else []


@dataclass(frozen=True)
class Play:
    """Gives the results, the seconds that they took, and warnings about the data by topic."""

    rules: Rules
    jobs: range
    candidates: np.ndarray | None

    def run(self, place: Place) -> tuple[list[Any], float, dict[str, str]]:
        site: Site = place.service
        began = perf_counter()
        with site.working():
            results = site.player.play(self.rules, self.jobs, self.candidates)
        return results, perf_counter() - began, site.player.anomalies
