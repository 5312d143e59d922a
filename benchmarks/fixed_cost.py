"""What a `collect` with new weights costs besides its steps, against the first release, which git must have."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, peer_process, race, seconds

RELEASE, HERE = "4df9da7", Path(__file__).parent
FEW, MORE, CALLS = 1, 5, 15


def serve() -> None:
    """Prints a figure for each line of input, with whichever nbrollout is first on the path."""
    net = setups.mlp(4, 64, 2)

    def milliseconds(steps: int) -> float:
        """The time that changing the weights takes is left out."""
        times = []
        for _ in range(CALLS):
            setups.nudge(net)
            times.append(seconds(partial(pool.collect, steps)))
        return 1000 * statistics.median(times)

    with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net)) as pool:
        print("ready", flush=True)
        for _ in sys.stdin:
            few, more = milliseconds(FEW), milliseconds(MORE)
            print(few - FEW * (more - few) / (MORE - FEW), flush=True)


@contextlib.contextmanager
def version(folder: Path) -> Iterator[Callable[[], float]]:
    command = [sys.executable, "-c", "from benchmarks.fixed_cost import serve; serve()"]
    with peer_process(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}) as measure:
        yield measure


def rows(quick: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        archive = Path(name, "release.zip")
        subprocess.run(["git", "archive", "-o", archive, RELEASE, "nbrollout"], cwd=HERE.parent, check=True)
        shutil.unpack_archive(archive, name)
        shutil.copytree(HERE, Path(name, HERE.name))
        with version(HERE.parent) as now, version(Path(name)) as released:
            ours, theirs = race({"now": now, "released": released}, 5 if quick else 150).values()
    work = "a `collect` besides its steps, with new weights"
    yield Row(work, "ms", ours, "the first release", theirs, theirs / ours, 3, 10)
