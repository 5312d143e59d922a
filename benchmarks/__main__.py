"""`python -m benchmarks [suite ...]`: runs nbrollout beside its peers, and prints a Markdown table."""

import argparse
import dataclasses
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row

SUITES = (
    "collect",
    "compiled",
    "pytorch",
    "fixed_cost",
    "shortcuts",
    "start",
    "evaluate",
    "dashboard",
    "growth",
    "vector",
    "cluster",
    "learn",
    "learners",
    "sac",
    "sweep",
    "background",
    "watching",
    "playing",
    "networks",
    "keep",
    "games",
)


def shown(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def line(row: Row) -> str:
    bound = "≤ " if row.lower_is_better else ""
    must, goal = (f"{bound}{target:g}×" if target is not None else "" for target in (row.must, row.goal))
    others = "; ".join(f"{name} {shown(value)}" for name, value in row.others.items())
    ours, theirs = f"{shown(row.ours)} {row.unit}", f"{row.peer} {shown(row.theirs)}"
    return "| " + " | ".join([row.work, ours, theirs, f"{row.ratio:.2f}×", must, goal, row.verdict, others]) + " |"


def run_here(suite: str, quick: bool, record: Path) -> None:
    for row in importlib.import_module(f"benchmarks.{suite}").rows(quick):
        print(line(row), flush=True)
        with record.open("a") as file:
            file.write(json.dumps(dataclasses.asdict(row)) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of: {', '.join(SUITES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="fewer repeats, to see that it runs")
    parser.add_argument("--plot", type=Path, help="also draw the ratios, as this PNG file")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    if options.record:
        run_here(options.suites[0], options.quick, options.record)
        return 0

    print("| work | nbrollout | against | ratio | must reach | goal | result | also in the run |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "NBROLLOUT_PROGRESS": "0", "SDL_VIDEODRIVER": "dummy"}
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "rows")
        record.touch()
        # A process each: some peers fork, which they can't do safely once another suite has run TensorFlow.
        for suite in options.suites or SUITES:
            command = [sys.executable, "-m", "benchmarks", suite, "--record", record, *["--quick"] * options.quick]
            failed |= subprocess.run(command, env=quiet | os.environ, check=False).returncode != 0
        rows = [Row(**json.loads(each)) for each in record.read_text().splitlines()]
    if options.plot:
        importlib.import_module("benchmarks.plot").draw(rows, options.plot)
    return int(failed or any(row.verdict == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
