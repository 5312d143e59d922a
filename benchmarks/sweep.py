"""`sweep` against a serial loop over the same calls. Each starts in a new process that has imported TensorFlow."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Row, race

SCRIPT = """
import sys, time, keras, nbrollout as nbr

STEPS, RATES = int(sys.argv[2]), [3e-4, 1e-3]

def train(seed, learning_rate):
    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(64, "tanh") for _ in range(2)]
    net = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(2)])
    with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), seed=seed) as pool:
        return nbr.learn.ppo(pool, total_steps=STEPS, learning_rate=learning_rate)

began = time.perf_counter()
if sys.argv[1] == "sweep":
    runs = nbr.learn.sweep(train, seeds=4, learning_rate=RATES).histories.values()
else:
    runs = [[train(seed, rate) for seed in range(4)] for rate in RATES]
print(time.perf_counter() - began, sum(history["value_loss"].sum() for each in runs for history in each))
"""


def rows(quick: bool) -> Iterator[Row]:
    steps = 4_096 if quick else 300_000
    results = set()

    def seconds(way: str) -> float:
        printed = subprocess.run([sys.executable, "-c", SCRIPT, way, str(steps)], stdout=subprocess.PIPE, check=True)
        taken, result = printed.stdout.split()
        results.add(result)
        return float(taken)

    times = race({way: partial(seconds, way) for way in ("sweep", "serial")}, 1 if quick else 2)
    assert len(results) == 1, f"The sweep's results differ from the serial calls': {results}"
    work = f"`sweep`, 8 runs of `ppo`, CartPole-v1, {steps:,} steps each"
    yield Row(work, "s", times["sweep"], "a serial loop", times["serial"], times["serial"] / times["sweep"], 1.4, 1.8)
