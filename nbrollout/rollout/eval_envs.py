"""The copies of envs on which a worker runs whole episodes, so that `collect`'s envs are left as they are."""

from functools import partial
from time import perf_counter

from nbrollout.envs import factories
from nbrollout.envs.batched import BatchedSimulator, SingleEnvAdapter
from nbrollout.envs.group import EnvEntry, close_quietly
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.task import CallerError

_MAX_PARALLEL = 32
_BUILD_BUDGET_SECONDS = 0.1


class EvalEnvCache:
    """Builds copies of the pool's envs as episodes need them, and keeps some for later episodes."""

    def __init__(self, worker: PoolWorkerState) -> None:
        self._worker = worker
        self.entries: dict[EnvEntry, bool] = {}
        """Every copy, with whether it was made to render."""
        self._free: list[EnvEntry] = []
        """The copies on which no episode is running, with the one that has been unused for longest first."""
        self._seconds_per_build = _BUILD_BUDGET_SECONDS

    def max_parallel(self, may_vary: bool) -> int:
        """How many episodes to run side by side: as many as this worker has envs, up to a limit.

        With `may_vary`, the number can't affect the results, so it is raised if copies are quick to build.
        """
        share = min(len(self._worker.setup.indices), _MAX_PARALLEL)
        return (
            max(share, min(_MAX_PARALLEL, int(_BUILD_BUDGET_SECONDS / self._seconds_per_build))) if may_vary else share
        )

    def take_free(self, index: int, *, render: bool) -> EnvEntry | None:
        """A free copy of env `index`, or of an env that is identical to it. Pass it to `release` afterwards."""
        identity = self._identity(index)
        for entry in self._free:
            is_alike = entry.index == index or (not entry.is_unique and self._identity(entry.index) == identity)
            if self.entries[entry] == render and is_alike:
                self._free.remove(entry)
                return entry
        return None

    def acquire(self, index: int, seed: int, *, render: bool) -> EnvEntry:
        """Like `take_free`, but builds a copy if there is none."""
        if entry := self.take_free(index, render=render):
            return entry
        worker, began = self._worker, perf_counter()
        make = (
            partial(_single_env_simulator, seed=seed)
            if worker.setup.is_batched
            else partial(factories.build, render=render)
        )
        with worker.global_rngs.restoring():
            entry = worker.build(index, make)
        self._seconds_per_build = min(self._seconds_per_build, perf_counter() - began)
        if render and getattr(entry.env, "render_mode", None) != "rgb_array":
            close_quietly(entry.env)
            raise CallerError(
                ValueError(
                    'render=True needs an env with render_mode="rgb_array". That is set for you on an id, a spec, or a '
                    "class that takes render_mode. In a factory or an instance, set it yourself: "
                    'lambda: gym.make("CartPole-v1", render_mode="rgb_array").'
                )
            )
        self.entries[entry] = render
        return entry

    def release(self, entry: EnvEntry) -> None:
        if entry not in self.entries or entry in self._free:
            return
        self._free.append(entry)
        if isinstance(entry.env, SingleEnvAdapter) and entry.env.simulator.takes_seed:
            self._drop(entry)  # Such a simulator is seeded as it is made, so the next episode needs a new one.
        elif len(self._free) > 2 * self.max_parallel(True):
            self._drop(self._free[0])

    def clear(self) -> None:
        """Closes every copy. No episode may be under way."""
        self._free = []
        while self.entries:
            close_quietly(self.entries.popitem()[0].env)

    def _drop(self, entry: EnvEntry) -> None:
        self._free.remove(entry)
        del self.entries[entry]
        close_quietly(entry.env)

    def _identity(self, index: int) -> list[int]:
        """This is equal for envs that have the same factory and were given the same changes."""
        return [self._worker.setup.factory_ids[index], *[id(change.payloads[index]) for change in self._worker.changes]]


def _single_env_simulator(source: factories.Batched, seed: int) -> SingleEnvAdapter:
    return SingleEnvAdapter(BatchedSimulator(source, 1, seed))
