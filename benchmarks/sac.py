"""`sac` beside SBX and RLtools. Each run has a new process, so ours and SBX's times include compiling."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, race
from benchmarks.peers import python_with

SCRIPT = Path(__file__).with_name("sac_runs.py")


def run(library: str, *arguments: object) -> float:
    python = sys.executable if library == "nbrollout" else python_with(library)
    command = [python, "-P", SCRIPT, library, *map(str, arguments)]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])


def rows(quick: bool) -> Iterator[Row]:
    steps = 2000 if quick else 20_000
    libraries = ("nbrollout", "sbx", "rltools")
    times = race({name: partial(run, name, "Pendulum-v1", 64, 128, steps) for name in libraries}, 1 if quick else 5)
    ours = times["nbrollout"]
    work = f"`sac`, Pendulum-v1, {steps:,} steps, 64×64"
    yield Row(work, "s", ours, "SBX", times["sbx"], times["sbx"] / ours, 1.3, 2)
    yield Row(work, "s", ours, "RLtools, once compiled", times["rltools"], times["rltools"] / ours, 0.8, 1.2)
    steps = 2000 if quick else 6000
    runs = {name: partial(run, name, "HalfCheetah-v5", 256, 256, steps) for name in libraries[:2]}
    ours, theirs = race(runs, 1 if quick else 3).values()
    yield Row(f"`sac`, HalfCheetah-v5, {steps:,} steps, 256×256", "s", ours, "SBX", theirs, theirs / ours, 1, 1.3)
