"""Training in the background, with its display, against the same training in a cell. Both run in a real kernel."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, race

SETUP = """
import time, keras, nbrollout as nbr

def seconds(train):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, "tanh") for _ in range(2)]
    net = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(2)])
    with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), seed=0) as pool:
        began = time.perf_counter()
        train(pool)
        return time.perf_counter() - began
"""


def rows(quick: bool) -> Iterator[Row]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.kernel import Kernel

    steps = 4_096 if quick else 204_800
    calls = {
        "alone": f"seconds(lambda pool: nbr.learn.ppo(pool, total_steps={steps}))",
        "job": f"seconds(lambda pool: nbr.learn.start(nbr.learn.ppo, pool, total_steps={steps}).result())",
    }
    with Kernel() as kernel:
        kernel.run(SETUP)
        kernel.run("seconds(lambda pool: nbr.learn.ppo(pool, total_steps=2048))")  # Both then find the step compiled.
        contenders = {name: lambda call=call: kernel.value(call, timeout=600) for name, call in calls.items()}
        times = race(contenders, 1 if quick else 5)
    work = f"`ppo` in the background, CartPole-v1, {steps:,} steps"
    yield Row(work, "s", times["job"], "in a cell", times["alone"], times["alone"] / times["job"], 0.9, 0.95)
