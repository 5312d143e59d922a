"""What the dashboard costs: in a real kernel with no browser attached, and in Chromium's processes under JupyterLab."""

import contextlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nbclient
import nbformat
import psutil

from benchmarks.harness import Row, race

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
# The policy sleeps, so that the workers leave the CPUs to the browser.
SHOW_POOL = """
import time, numpy as np, nbrollout as nbr
from IPython.display import HTML

def policy(observations):
    time.sleep(0.01)
    return np.zeros(len(observations), int)

pool = nbr.RolloutPool("CartPole-v1", policy, num_envs=8, num_workers=4, seed=0)
pool
"""
IN_THE_BROWSER = {
    "dashboard": "pool.collect(100_000)",
    "plain HTML": """
output = display(HTML(""), display_id=True)
for frame in range(100_000):
    output.update(HTML("<table>" + f"<tr>{f'<td>{frame}</td>' * 8}</tr>" * 5 + "</table>"))
    time.sleep(0.5)
""",
    "a cell that shows nothing": "time.sleep(1000)",
}


def rows(quick: bool) -> Iterator[Row]:
    yield _in_the_kernel(quick)
    yield _in_the_browser(quick)


def _in_the_browser(quick: bool) -> Row:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.browser import running_chromium, running_lab

    with tempfile.TemporaryDirectory() as home, running_chromium() as browser, running_lab(browser, Path(home)) as lab:
        notebook = lab.create("cost.ipynb", height=1600)
        notebook.run(SHOW_POOL)
        seconds = 8 if quick else 15
        contenders = {
            name: partial(_percent_of_a_core, notebook, cell, seconds) for name, cell in IN_THE_BROWSER.items()
        }
        found = race(contenders, 1 if quick else 5)
        notebook.close()
    ours = found.pop("dashboard")
    plain = found.pop("plain HTML")
    work = "a live dashboard of 4 workers and a bar, in Chromium"
    peer = "a plain table, replaced twice a second"
    return Row(work, "% of a core", ours, peer, plain, ours / plain, 2.0, 1.0, lower_is_better=True, others=found)


def _percent_of_a_core(notebook: Any, source: str, seconds: float) -> float:
    cell = notebook.start(source)
    notebook.cell(0).scroll_into_view_if_needed()
    time.sleep(4)  # The bar comes after two seconds.
    before = _browser_seconds()
    time.sleep(seconds)
    used = _browser_seconds() - before
    notebook.interrupt(cell)
    notebook.page.evaluate("index => jupyterapp.shell.currentWidget.content.model.sharedModel.deleteCell(index)", cell)
    return 100 * used / seconds


def _browser_seconds() -> float:
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "chrom" in process.name():
                total += sum(process.cpu_times()[:2])
    return total


def _in_the_kernel(quick: bool) -> Row:
    cells = [nbformat.v4.new_code_cell(source) for source in (SETUP, RACE % (3 if quick else 15))]
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=cells), timeout=600)
    pairs = json.loads(next(each.text for each in notebook.cells[1].outputs if each.get("name") == "stdout"))
    on, off = map(statistics.median, zip(*pairs))
    ratio = statistics.median(a / b for a, b in pairs)
    return Row("`collect`, CartPole-v1, 64 envs, dashboard on", "steps/s", on, "off", off, ratio, 0.97, 0.99)
