"""`collect` on Ray, beside `spawn` and plain Ray actors. `python -m benchmarks.cluster` prints the model of scaling."""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, against_fastest, race, rate
from nbrollout.runtime import backends
from nbrollout.runtime.resources import cpus, show_bytes
from nbrollout.runtime.worker_handle import WorkerHandle
from tests.cluster.local_ray import NODE, local_cluster

ENVS, STEPS = 64, 1024
SIZES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1000)
MOST_MEASURED = max(2, min(cpus(), 8))
"""No more than have a core each, or calls would last longer, and so would the driver's watch over them."""
LINK_BYTES_PER_SECOND = 10e9 / 8


@contextmanager
def two_nodes(cpus_each: int) -> Iterator[Any]:
    with local_cluster(cpus_each, log_to_driver=False) as cluster:
        cluster.add_node(num_cpus=cpus_each, **NODE)
        import ray

        yield ray


def plain_actors(ray: Any, net: Any, count: int) -> Callable[[], Any]:
    """What a Ray user would write: each actor steps its share of the envs and calls a `tf.function`."""

    @ray.remote(num_cpus=1, runtime_env={"env_vars": backends.worker_settings(gpu=False)})
    class Collector:
        def __init__(self, envs: int) -> None:
            self.net = setups.mlp(4, 64, 2)
            vector = gym.make_vec("CartPole-v1", envs, vectorization_mode="sync")
            self.loop = setups.vector_loop(vector, setups.sampling_function(self.net, is_discrete=True), STEPS)

        def collect(self, weights: list[np.ndarray]) -> Any:
            self.net.set_weights(weights)
            return self.loop()

    actors = [Collector.remote(len(share)) for share in np.array_split(range(ENVS), count)]

    def collect() -> Any:
        setups.nudge(net)
        weights = ray.put(net.get_weights())
        parts = ray.get([actor.collect.remote(weights) for actor in actors])
        return [np.concatenate(columns, 1) for columns in zip(*parts)]

    return collect


def updating(pool: Any, net: Any, steps: int) -> Callable[[], Any]:
    return lambda: (setups.nudge(net), pool.collect(steps))


def rows(quick: bool) -> Iterator[Row]:
    workers = min(cpus(), 8)
    # Ray counts twice the real CPUs, so that the contenders, which take turns, can all stay in place.
    with two_nodes(workers) as ray, ExitStack() as held:
        net, work = setups.mlp(4, 64, 2), {}
        for name, backend in (("nbrollout", "ray"), ("spawn", "spawn")):
            pool = nbr.RolloutPool(
                "CartPole-v1", nbr.Categorical(net), num_envs=ENVS, num_workers=workers, seed=0, backend=backend
            )
            work[name] = updating(held.enter_context(pool), net, STEPS)
        work["plain Ray actors"] = plain_actors(ray, net, workers)
        contenders = {name: rate(each, ENVS * STEPS, 0 if quick else 2) for name, each in work.items()}
        rates = race(contenders, 1 if quick else 7)
    yield against_fastest(
        f"`collect({STEPS})`, CartPole-v1, {ENVS} envs, on two Ray nodes", rates, ["spawn"], 0.8, 0.95
    )


@dataclass(frozen=True)
class Call:
    """What one `collect` with new weights took."""

    seconds: float
    driver_seconds: float
    bytes_out: float
    bytes_back: float
    """Both for each worker."""


def measure(pool: nbr.RolloutPool, steps: int) -> Call:
    from nbrollout.runtime.backends.ray.link import RayLink

    moved = {"send": 0, "received": 0}

    def counting(owner: type, name: str) -> Any:
        original = getattr(owner, name)

        def count(self: Any, packet: Any) -> None:
            moved[name] += sum(memoryview(frame).nbytes for part in packet.parts for frame in part)
            original(self, packet)

        return mock.patch.object(owner, name, count)

    setups.nudge(pool.policy.net)
    with counting(RayLink, "send"), counting(WorkerHandle, "received"):
        began = time.perf_counter()
        cpu_before = time.process_time()
        pool.collect(steps)
        cpu = time.process_time() - cpu_before
        wall = time.perf_counter() - began
    return Call(wall, cpu, moved["send"] / pool.num_workers, moved["received"] / pool.num_workers)


@dataclass(frozen=True)
class Model:
    """A call takes as long as it does with one worker, and each further worker adds its own cost to the driver."""

    steps_each: int
    alone: Call
    slopes: tuple[float, ...]
    """The driver's seconds for each further worker, as each pair of pools gave them."""

    @property
    def driver_seconds_each(self) -> float:
        return float(np.median(self.slopes))

    @property
    def link_seconds_each(self) -> float:
        # As if each worker had a node to itself: Ray sends the weights once to a node.
        return (self.alone.bytes_out + self.alone.bytes_back) / LINK_BYTES_PER_SECOND

    @property
    def seconds_each(self) -> float:
        return self.driver_seconds_each + self.link_seconds_each

    def steps_per_second(self, workers: int) -> float:
        seconds = self.alone.seconds + self.link_seconds_each + (workers - 1) * self.seconds_each
        return workers * self.steps_each / seconds

    def cell(self, workers: int) -> str:
        speed = self.steps_per_second(workers)
        return f"{rounded(speed)} ({speed / workers / self.steps_per_second(1):.0%})"


def take_turns(env: Any, net: Any, envs_each: int, steps: int, repeats: int) -> tuple[Call, float]:
    """A call with one worker, and the slope. Two pools take turns, since the host's speed drifts."""
    with ExitStack() as held:
        pools = [
            held.enter_context(
                nbr.RolloutPool(env, nbr.Categorical(net), num_envs=count * envs_each, num_workers=count, backend="ray")
            )
            for count in (1, MOST_MEASURED)
        ]
        # The first turn loads the policy, and is left out.
        turns = [[astuple(measure(pool, steps)) for pool in pools] for _ in range(1 + repeats)][1:]
    alone, many = (Call(*each) for each in np.median(turns, 0).tolist())
    return alone, (many.driver_seconds - alone.driver_seconds) / (MOST_MEASURED - 1)


def fit(env: Any, net: Any, envs_each: int, steps: int, repeats: int) -> Model:
    """The slope is a small difference, which can be three times as large for one pair of pools as for the next."""
    calls, slopes = zip(*(take_turns(env, net, envs_each, steps, repeats) for _ in range(repeats)))
    alone = Call(*np.median([astuple(call) for call in calls], 0).tolist())
    model = Model(envs_each * steps, alone, slopes)
    if model.driver_seconds_each <= 0:
        raise SystemExit("The driver's time did not grow with its workers. Run this again on a quiet machine.")
    return model


def rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.0f}"


def tables(models: dict[str, Model]) -> Iterator[str]:
    def table(corner: str, lines: dict[str, Callable[[Model], str]]) -> Iterator[str]:
        yield f"| {corner} | {' | '.join(models)} |"
        yield "|---" * (len(models) + 1) + "|"
        yield from (f"| {name} | {' | '.join(map(show, models.values()))} |" for name, show in lines.items())

    yield from table(
        "measured, per call",
        {
            "time with one worker": lambda m: f"{m.alone.seconds * 1e3:,.0f} ms",
            "driver CPU time for each further worker": lambda m: f"{m.driver_seconds_each * 1e3:.1f} ms",
            "its range over the pairs": lambda m: f"{min(m.slopes) * 1e3:.1f} to {max(m.slopes) * 1e3:.1f} ms",
            "bytes to each worker": lambda m: show_bytes(m.alone.bytes_out),
            "bytes from each worker": lambda m: show_bytes(m.alone.bytes_back),
        },
    )
    yield ""
    yield from table(
        "model: steps/s (share of linear scaling)",
        {
            **{f"{size:,} workers": lambda m, size=size: m.cell(size) for size in SIZES},  # type: ignore[misc]
            "the driver is the limit from": lambda m: f"{rounded(m.alone.seconds / m.seconds_each)} workers",
            "mostly through its": lambda m: "CPU" if m.driver_seconds_each > m.link_seconds_each else "network link",
            "ceiling": lambda m: rounded(m.steps_each / m.seconds_each),
        },
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description="Prints the model of scaling.")
    parser.add_argument("--quick", action="store_true", help="short calls and few repeats, to see that it runs")
    quick = parser.parse_args().quick
    os.environ.setdefault("NBROLLOUT_PROGRESS", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    repeats, steps = (3, 64) if quick else (11, STEPS)
    with two_nodes(MOST_MEASURED):
        cartpole = fit("CartPole-v1", setups.mlp(4, 64, 2), 32, steps, repeats)
        seaquest = fit(setups.seaquest, setups.atari_cnn(18), 2, steps // 8, repeats)
    models = {
        f"CartPole-v1, 64×64 MLP, 32 envs a worker, `collect({steps})`": cartpole,
        f"Seaquest, Atari CNN, 2 envs a worker, `collect({steps // 8})`": seaquest,
    }
    print("\n".join(tables(models)))


if __name__ == "__main__":
    main()
