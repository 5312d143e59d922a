"""`python -m benchmarks.binder`: the course on one CPU and in 2 GB, in a venv that is built from binder/ alone.

It takes the steps that repo2docker would, but builds no image. Linux only.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
MOST_BYTES = 2 << 30
MOST_SECONDS, QUICKSTART_SECONDS = 300, 120
_PATIENCE = 1200
_PAUSE = 0.1
_BESIDE_JUPYTERLAB = """
jupyter lab --no-browser --allow-root --ip=127.0.0.1 2>/dev/null &
jupyter execute "$0" && kill -0 $!
"""
"""The server runs as on Binder, so that its memory counts. `measure` ends it."""


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    succeeded: bool
    output: str


def measure(command: Sequence[str | Path], *, cwd: Path, env: Mapping[str, str], patience: float = _PATIENCE) -> Usage:
    """Runs a command on one CPU, and samples it and all its descendants. PSS counts a shared page once."""
    cpu = max(os.sched_getaffinity(0))
    used: dict[psutil.Process, float] = {}
    peak, began = 0, time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        root = psutil.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: os.sched_setaffinity(0, {cpu}),
        )
        try:
            while root.poll() is None and time.monotonic() - began < patience:
                with contextlib.suppress(psutil.Error):
                    for process in (psutil.Process(root.pid), *root.children(recursive=True)):
                        used.setdefault(process, 0.0)
                total = 0
                for process in filter(psutil.Process.is_running, used):
                    with contextlib.suppress(psutil.Error):
                        used[process] = sum(process.cpu_times()[:2])
                        total += process.memory_full_info().pss
                peak = max(peak, total)
                time.sleep(_PAUSE)
        finally:
            for process in (root, *used):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            code = root.wait()
        log.seek(0)
        return Usage(time.monotonic() - began, sum(used.values()), peak, code == 0, log.read())


def verdict(name: str, usage: Usage) -> str:
    most = QUICKSTART_SECONDS if name.startswith("01") else MOST_SECONDS
    faults = {"FAILED": not usage.succeeded, f"OVER {most} s": usage.seconds > most}
    faults["OVER 2 GB"] = usage.peak_bytes > MOST_BYTES
    return ", ".join(fault for fault, is_so in faults.items() if is_so) or "met"


def build(venv: Path) -> None:
    runtime = (ROOT / "binder" / "runtime.txt").read_text().strip()
    if runtime != f"python-{sys.version_info.major}.{sys.version_info.minor}":
        sys.exit(f"binder/runtime.txt asks for {runtime}. Run this with that Python.")
    print("Installing binder/requirements.txt, which takes some minutes.", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [str(venv / "bin" / "python"), "-m", "pip", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "-q", "-r", "binder/requirements.txt"], cwd=ROOT, check=True, stdout=sys.stderr)
    subprocess.run([*pip, "check"], check=True, stdout=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.binder", description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, metavar="number", help="which notebooks; by default all")
    parser.add_argument("--venv", type=Path, help="keep the venv here; a later run only installs nbrollout again")
    options = parser.parse_args()
    names = {int(path.name[:2]): path.name for path in sorted((ROOT / "notebooks").glob("[0-9][0-9]_*.ipynb"))}
    if unknown := set(options.numbers) - set(names):
        parser.error(f"there is no notebook {unknown.pop()}; choose from 1 to {max(names)}")
    if sys.platform != "linux":
        parser.error("pinning to a CPU and reading PSS need Linux")

    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        venv = (options.venv or home / "venv").resolve()
        build(venv)
        path = f"{venv / 'bin'}:/usr/bin:/bin"
        env = {"PATH": path, "HOME": folder, "LANG": "C.UTF-8", "CPU_LIMIT": "1", "MEM_LIMIT": str(MOST_BYTES)}
        for command in ([str(ROOT / "binder" / "postBuild")], ["nbrollout", "lab", "course", "--copy-only"]):
            subprocess.run(command, cwd=home, env=env, check=True, stdout=sys.stderr)

        print("| notebook | seconds | CPU seconds | peak memory | result |")
        print("|---|---|---|---|---|", flush=True)
        results = []
        for name in map(names.__getitem__, options.numbers or names):
            command = [str(ROOT / "binder" / "start"), "sh", "-c", _BESIDE_JUPYTERLAB, name]
            usage = measure(command, cwd=home / "course", env=env)
            results.append(verdict(name, usage))
            figures = f"{usage.seconds:.0f} | {usage.cpu_seconds:.0f} | {usage.peak_bytes / 2**20:,.0f} MiB"
            print(f"| {name} | {figures} | {results[-1]} |", flush=True)
            if not usage.succeeded:
                print(usage.output[-4000:], file=sys.stderr)
    return int(set(results) != {"met"})


if __name__ == "__main__":
    sys.exit(main())
