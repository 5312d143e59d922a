"""The copies of envs that whole episodes run on, so that `collect`'s envs are left where they stand."""

from functools import partial
from time import perf_counter

from nbrollout.envs import factories
from nbrollout.envs.batched import BatchedSimulator, SingleEnvAdapter
from nbrollout.envs.group import EnvEntry, close_quietly
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.task import CallerError

_MOST_AT_ONCE = 32
_BUILDING_SECONDS = 0.1


class EvalEnvCache:
    def __init__(self, worker: PoolWorkerState) -> None:
        self._worker = worker
        self._free: dict[EnvEntry, bool] = {}
        """Oldest first, each with whether it renders."""
        self._taken: dict[EnvEntry, bool] = {}
        self._seconds_each = _BUILDING_SECONDS

    def most_at_once(self, may_vary: bool) -> int:
        """As many as this worker steps in `collect`; or more, if that is safe and copies are cheap."""
        share = min(len(self._worker.setup.indices), _MOST_AT_ONCE)
        return max(share, min(_MOST_AT_ONCE, int(_BUILDING_SECONDS / self._seconds_each))) if may_vary else share

    def take(self, index: int, seed: int, *, render: bool) -> EnvEntry:
        """A copy of env `index`, or of one that can't be told from it."""
        kind = self._kind(index)
        for entry, renders in self._free.items():
            is_alike = entry.index == index or (not entry.is_unique and self._kind(entry.index) == kind)
            if renders == render and is_alike:
                self._taken[entry] = self._free.pop(entry)
                return entry
        worker, began = self._worker, perf_counter()
        make = partial(_alone, seed=seed) if worker.setup.is_batched else partial(factories.build, render=render)
        with worker.group.globals.borrowed():
            entry = worker.build(index, make)
        self._seconds_each = min(self._seconds_each, perf_counter() - began)
        if render and getattr(entry.env, "render_mode", None) != "rgb_array":
            close_quietly(entry.env)
            raise CallerError(
                ValueError(
                    'render=True needs an env with render_mode="rgb_array". That is set for you on an id, a spec, or a '
                    "class that takes render_mode. In a factory or an instance, set it yourself: "
                    'lambda: gym.make("CartPole-v1", render_mode="rgb_array").'
                )
            )
        worker.spares.append(entry)
        self._taken[entry] = render
        return entry

    def give_back(self, entry: EnvEntry) -> None:
        if entry not in self._taken:
            return
        self._free[entry] = self._taken.pop(entry)
        if isinstance(entry.env, SingleEnvAdapter) and entry.env.simulator.takes_seed:
            self._drop(entry)  # It can't be seeded again.
        elif len(self._free) > 2 * self.most_at_once(True):
            self._drop(next(iter(self._free)))

    def clear(self) -> None:
        """Closes every copy. No episode may be under way."""
        self._free, self._taken = {}, {}
        while self._worker.spares:
            close_quietly(self._worker.spares.pop().env)

    def _drop(self, entry: EnvEntry) -> None:
        del self._free[entry]
        self._worker.spares.remove(entry)
        close_quietly(entry.env)

    def _kind(self, index: int) -> list[int]:
        return [self._worker.setup.kinds[index], *[id(change.payloads[index]) for change in self._worker.changes]]


def _alone(source: factories.Batched, seed: int) -> SingleEnvAdapter:
    return SingleEnvAdapter(BatchedSimulator(source, 1, seed))
