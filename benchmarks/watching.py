"""Training while `pool.watch` plays, against the same training alone. Both run in a real kernel.

No browser is attached. The kernel sends every frame, but passing it on and drawing it are not counted.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, race

SETUP = """
import time, keras, nbrollout as nbr

def seconds(train, is_watched):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, "tanh") for _ in range(2)]
    net = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(2)])
    with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), seed=0) as pool:
        watch = pool.watch() if is_watched else None
        began = time.perf_counter()
        train(pool)
        taken = time.perf_counter() - began
        assert not is_watched or "playing" in repr(watch), watch
        return taken
"""


def rows(quick: bool) -> Iterator[Row]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.kernel import Kernel

    steps = 8_192 if quick else 204_800
    generations = 2 if quick else 15
    # `ppo` leaves the workers idle while it learns. `cem` keeps every CPU busy, which is the harder case.
    learners = {
        f"`ppo` while watched, CartPole-v1, {steps:,} steps": f"ppo(pool, total_steps={steps})",
        f"`cem` while watched, CartPole-v1, {generations} generations": f"cem(pool, generations={generations})",
    }
    with Kernel() as kernel:
        kernel.run(SETUP)
        kernel.run("seconds(lambda pool: nbr.learn.ppo(pool, total_steps=2048), False)")  # This compiles the step.
        for work, call in learners.items():
            cells = {"alone": f"seconds(lambda pool: nbr.learn.{call}, False)"}
            cells["watched"] = f"seconds(lambda pool: nbr.learn.{call}, True)"
            contenders = {name: lambda cell=cell: kernel.value(cell, timeout=600) for name, cell in cells.items()}
            times = race(contenders, 1 if quick else 5)
            ratio = times["alone"] / times["watched"]
            yield Row(work, "s", times["watched"], "alone", times["alone"], ratio, 0.85, 0.95)
