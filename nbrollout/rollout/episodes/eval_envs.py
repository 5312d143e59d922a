"""The copies of envs on which a worker runs whole episodes, so that `collect`'s envs are left as they are."""

from collections.abc import Hashable, Mapping
from functools import partial
from time import perf_counter

from nbrollout.core.task import CallerError
from nbrollout.envs import env_state, factories, seeding
from nbrollout.envs.batched import BatchedSimulator, SingleEnvAdapter
from nbrollout.envs.group import EnvEntry, close_quietly
from nbrollout.envs.layers import resets_itself
from nbrollout.envs.monitor_files import LogUse
from nbrollout.envs.running_statistics import Record, Slot
from nbrollout.envs.saved_fields import FieldSnapshot, PlainFields, data_held_by
from nbrollout.rollout.episodes.reuse import ReuseCheck, seed_generators
from nbrollout.rollout.worker_state import EnvRecipe, PoolWorkerState

_MAX_PARALLEL = 32
_BUILD_BUDGET_SECONDS = 0.1

FrozenStatistics = Mapping[int | None, Mapping[Slot, Record]]
"""Training's running statistics: those of each factory's envs, by its id, and under None those of all envs."""


class EvalEnvCache:
    """Builds copies of envs as episodes need them, and keeps some for later episodes.

    Without a `recipe`, they are the pool's envs with all the changes so far.
    """

    def __init__(self, worker: PoolWorkerState, recipe: EnvRecipe | None = None, *, are_the_pools: bool = True) -> None:
        self._worker = worker
        self._recipe = recipe
        self._are_the_pools = are_the_pools
        self.entries: dict[EnvEntry, bool] = {}
        """Every copy, with whether it was made to render."""
        self._free: list[EnvEntry] = []
        """The copies on which no episode is running, with the one that has been unused for longest first."""
        self._seconds_per_build = _BUILD_BUDGET_SECONDS
        self._check = ReuseCheck(worker)
        self._to_check: dict[EnvEntry, Hashable] = {}
        """The copies that may remember earlier episodes, each with its kind."""
        self._snapshots: dict[EnvEntry, FieldSnapshot] = {}

    @property
    def recipe(self) -> EnvRecipe:
        return self._recipe or self._worker.recipe

    def env_and_seed(self, first_seed: int, number: int) -> tuple[int, int]:
        """The index of the env on which the episode of this number is played, and the seed of its reset."""
        return number % len(self.recipe.factory_ids), seeding.nth_seed(first_seed, number)

    def freeze_statistics(self, entry: EnvEntry, frozen: FrozenStatistics) -> None:
        """Gives a copy's normalising wrappers the statistics of training, and keeps them from changing."""
        factory_id = self.recipe.factory_ids[entry.index] if self._are_the_pools else None
        records = frozen.get(factory_id, {})
        for statistic in entry.statistics:
            if statistic.slot in records:
                statistic.write(records[statistic.slot])
            statistic.freeze()

    def max_parallel(self, may_vary: bool) -> int:
        """How many episodes to run side by side: as many as this worker has envs, up to a limit.

        With `may_vary`, the number can't affect the results, so it is raised if copies are quick to build.
        """
        share = min(len(self._worker.setup.indices), _MAX_PARALLEL)
        if not may_vary:
            return share
        return max(share, min(_MAX_PARALLEL, int(_BUILD_BUDGET_SECONDS / self._seconds_per_build)))

    def take_free(self, index: int, *, render: bool) -> EnvEntry | None:
        """A free copy of env `index`, if one can be had without running the user's code. Pass it to `release` later."""
        entry = self._find_free(index, render)
        if entry is None or entry in self._to_check:
            return None
        self._free.remove(entry)
        if snapshot := self._snapshots.get(entry):
            snapshot.restore()
        return entry

    def acquire(self, index: int, seed: int, *, render: bool) -> EnvEntry:
        """A copy of env `index` that is as good as new, for a reset with `seed`. It draws from shared generators."""
        entry = self.take_free(index, render=render) or self._take_checked(index, render)
        if entry is None:
            entry = self._add(index, seed, render)
        if entry in self._to_check:
            seed_generators(entry.generators, seed)
            seeding.seed_np_random(entry.env, seed, entry.last_seed)
            entry.last_seed = seed
        return entry

    def _find_free(self, index: int, render: bool) -> EnvEntry | None:
        recipe = self.recipe
        identity = recipe.identity(index)
        for entry in self._free:
            is_alike = entry.index == index or (not entry.is_unique and recipe.identity(entry.index) == identity)
            if self.entries[entry] == render and is_alike:
                return entry
        return None

    def _take_checked(self, index: int, render: bool) -> EnvEntry | None:
        while entry := self._find_free(index, render):
            if self._check.is_as_new(entry, self._to_check[entry], partial(self._build, entry.index, 0, render)):
                self._free.remove(entry)
                return entry
            self._drop(entry)
        return None

    def _build(self, index: int, seed: int, render: bool) -> EnvEntry:
        worker = self._worker
        recipe = self.recipe
        make = (
            partial(_single_env_simulator, seed=seed) if recipe.is_batched else partial(factories.build, render=render)
        )
        with worker.global_rngs.restoring():
            entry = worker.build_by(recipe, index, make, LogUse.DISCARD if self._are_the_pools else LogUse.CONTINUE)
        if resets_itself(entry.env):
            return entry
        entry.plain_fields = PlainFields(entry.env, self._shared_data())
        if generators := env_state.generators_in(entry.env):
            # One that `collect`'s envs hold too belongs to a class or a module, and not to this copy.
            shared = set(map(id, env_state.generators_in(worker.entries[worker.setup.indices[0]].env)))
            entry.generators = [each for each in generators if id(each) not in shared]
        return entry

    def _shared_data(self) -> set[int]:
        entry = next(iter(self._worker.entries.values()), None)
        return set() if entry is None else data_held_by(entry.env)

    def _add(self, index: int, seed: int, render: bool) -> EnvEntry:
        began = perf_counter()
        entry = self._build(index, seed, render)
        self._seconds_per_build = min(self._seconds_per_build, perf_counter() - began)
        if render and getattr(entry.env, "render_mode", None) not in factories.RENDER_MODES:
            close_quietly(entry.env)
            raise CallerError(
                ValueError(
                    'render=True needs an env with render_mode="rgb_array" or "ansi". That is set for you on an id, a '
                    "spec, or a class that takes render_mode. In a factory or an instance, set it yourself: "
                    'lambda: gym.make("CartPole-v1", render_mode="rgb_array").'
                )
            )
        self.entries[entry] = render
        if resets_itself(entry.env):
            return entry
        if FieldSnapshot.fits(entry.env) and not entry.generators:
            self._snapshots[entry] = FieldSnapshot(entry.env, self._shared_data())
        else:
            self._to_check[entry] = self.recipe.identity(index), index if entry.is_unique else None, render
        return entry

    def release(self, entry: EnvEntry) -> None:
        if entry not in self.entries or entry in self._free:
            return
        self._free.append(entry)
        if isinstance(entry.env, SingleEnvAdapter) and entry.env.simulator.takes_seed:
            self._drop(entry)  # Such a simulator is seeded as it is made, so the next episode needs a new one.
        elif entry in self._to_check and self._check.remembers(self._to_check[entry]):
            self._drop(entry)
        elif len(self._free) > 2 * self.max_parallel(True):
            self._drop(self._free[0])

    def prepare_for_change(self) -> None:
        """Closes the copies that would not be like new ones after a change of the envs."""
        for entry in [*self._to_check, *self._snapshots]:
            self._drop(entry)
        self._check = ReuseCheck(self._worker)

    def clear(self) -> None:
        """Closes every copy. No episode may be under way."""
        self._free = []
        self._to_check = {}
        self._snapshots = {}
        self._check = ReuseCheck(self._worker)
        while self.entries:
            close_quietly(self.entries.popitem()[0].env)

    def _drop(self, entry: EnvEntry) -> None:
        if entry in self._free:
            self._free.remove(entry)
        self._to_check.pop(entry, None)
        self._snapshots.pop(entry, None)
        del self.entries[entry]
        close_quietly(entry.env)


def _single_env_simulator(source: factories.Batched, seed: int) -> SingleEnvAdapter:
    return SingleEnvAdapter(BatchedSimulator(source, 1, seed))
