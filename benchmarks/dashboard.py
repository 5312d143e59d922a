"""What the dashboard costs, in a real kernel. No browser is attached: drawing the page is not counted."""

import json
import statistics
from collections.abc import Iterator

import nbclient
import nbformat

from benchmarks.harness import Row

SETUP = """
import json
import nbrollout as nbr
from benchmarks import harness, setups

head = nbr.Categorical(setups.mlp(4, 64, 2))
pools = {name: nbr.RolloutPool("CartPole-v1", head, num_envs=64, seed=0) for name in ("on", "off")}
pools["on"]
"""
# The shown pool paints for a second after its last call, so a pause keeps that out of the other's time.
RACE = """
import time
contenders = {name: harness.rate(lambda p=pool: p.collect(128), 64 * 128, 2.0) for name, pool in pools.items()}
pairs = []
for _ in range(%d):
    on = contenders["on"]()
    time.sleep(1.5)
    off = contenders["off"]()
    time.sleep(1.5)
    pairs.append((on, off))
print(json.dumps(pairs))
"""


def rows(quick: bool) -> Iterator[Row]:
    cells = [nbformat.v4.new_code_cell(source) for source in (SETUP, RACE % (3 if quick else 15))]
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=cells), timeout=600)
    pairs = json.loads(next(each.text for each in notebook.cells[1].outputs if each.get("name") == "stdout"))
    on, off = map(statistics.median, zip(*pairs))
    ratio = statistics.median(a / b for a, b in pairs)
    yield Row("`collect`, CartPole-v1, 64 envs, dashboard on", "steps/s", on, "off", off, ratio, 0.97, 0.99)
