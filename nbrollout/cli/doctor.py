"""The `nbrollout doctor` command, which checks the installation and the machine, and gives advice."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any

import nbrollout as nbr
from nbrollout.cli.quiet import small_network
from nbrollout.errors import how_to_install

HELP = "Check this installation and this machine, and say what to do about each finding."


class Severity(StrEnum):
    """How much a finding matters. Only a problem makes the command fail."""

    OK = "ok"
    NOTE = "note"
    PROBLEM = "PROBLEM"


@dataclass(frozen=True)
class Finding:
    """The result of one check, and what to do about it."""

    severity: Severity
    text: str
    advice: str = ""


_ok = partial(Finding, Severity.OK)
_note = partial(Finding, Severity.NOTE)
_problem = partial(Finding, Severity.PROBLEM)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="leave out the checks that load TensorFlow")
    parser.add_argument("--ray", action="store_true", help="also try Ray, which starts or joins a cluster")


def run(options: argparse.Namespace) -> int:
    """Prints every finding, and returns the exit status, which is 1 if there is a problem."""
    sections: dict[str, Callable[[], Iterator[Finding]]] = {
        "Versions": versions,
        "CPUs and memory": machine,
        "Notebooks": notebooks,
        "Rollouts": partial(rollouts, with_tensorflow=not options.quick, with_ray=options.ray),
    }
    problems = 0
    for title, check in sections.items():
        print(title, flush=True)
        for finding in _guarded(check):
            if finding.severity is Severity.PROBLEM:
                problems += 1
            more = textwrap.indent("\n".join([*finding.text.splitlines()[1:], finding.advice]).strip(), " " * 11)
            print(f"  {finding.severity:<8} {finding.text.splitlines()[0]}\n{more}".rstrip(), flush=True)
    noun = "problem" if problems == 1 else "problems"
    print(f"\n{problems or 'No'} {noun} found.")
    return 1 if problems else 0


def _guarded(check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except Exception as error:
        yield _problem(f"This could not be checked: {error!r}", "Mend the problems above, and try again.")


def versions() -> Iterator[Finding]:
    yield _ok(f"nbrollout {nbr.__version__}, Python {platform.python_version()}, {platform.platform()}")
    for requirement in importlib.metadata.requires("nbrollout") or ():
        if needed := re.fullmatch(r"([\w.-]+)>=([\d.]+)", requirement):
            name, least = needed.groups()
            found = _version(name) or (_version("tensorflow-cpu") if name == "tensorflow" else None)
            if found and _numbers(found) >= _numbers(least):
                yield _ok(f"{name} {found}")
            else:
                text = f"{name} {found} is older than {least}" if found else f"{name} is not installed"
                yield _problem(text, f'Run: pip install "{requirement}"')
    yield from keras_backend()
    spec = importlib.util.find_spec("tensorflow")
    if spec and spec.origin and spec.cached:
        folder = os.path.dirname(spec.origin)
        if not os.path.exists(spec.cached) and (sys.dont_write_bytecode or not os.access(folder, os.W_OK)):
            text = "TensorFlow has no bytecode and none can be written, so each import of it is several times slower"
            yield _note(text, f'Run: python -m compileall -q "{os.path.dirname(folder)}"')


def keras_backend() -> Iterator[Finding]:
    """Checks Keras's backend without importing Keras, which is slow and fails if that backend isn't installed."""
    if backend := os.environ.get("KERAS_BACKEND"):
        text = f"KERAS_BACKEND is {backend!r}"
        advice = "Set"
    else:
        home = os.path.expanduser("~")
        folder = os.environ.get("KERAS_HOME", os.path.join(home if os.access(home, os.W_OK) else "/tmp", ".keras"))
        path = os.path.expanduser(os.path.join(folder, "keras.json"))
        try:
            with open(path, "rb") as file:
                backend = json.load(file).get("backend", "tensorflow")
        except (OSError, ValueError, AttributeError):
            return
        text = f"Keras's backend is {backend!r} in {path}"
        advice = 'Put "backend": "tensorflow" in that file, or set'
    if backend != "tensorflow":
        advice += " KERAS_BACKEND=tensorflow before the notebook imports Keras."
        yield _problem(f"{text}, and heads run TensorFlow networks", advice)


def machine() -> Iterator[Finding]:
    from nbrollout.runtime import resources

    cpus = resources.cpus()
    memory = resources.memory()
    show = resources.show_bytes
    text = f"{cpus} of the machine's {os.cpu_count()} CPUs can be used"
    advice = 'Workers will take turns. For more speed, ask for more CPUs, or use backend="ray" on a cluster.'
    yield _ok(text) if cpus > 1 else _note(text, advice)
    try:
        if cap := resources.worker_cap():
            yield _ok(f"NBROLLOUT_MAX_WORKERS allows {cap} per pool")
    except ValueError as error:
        yield _problem(str(error))
    text = f"{show(memory.free)} of {show(memory.limit)} ({memory.source}) is free"
    if memory.free < 600 << 20:
        advice = "That is hardly enough to load TensorFlow. Shut down other kernels, or use nbr.NumpyMLP."
        yield _problem(text, advice)
    elif memory.free < 2 << 30:
        advice = "Prefer heads such as nbr.Categorical(net), whose workers need no TensorFlow, and close unused pools."
        yield _note(text, advice)
    else:
        yield _ok(text)
    if os.path.isdir("/dev/shm"):
        yield _ok(f"/dev/shm holds {show(shutil.disk_usage('/dev/shm').total)}; only Ray needs it")


def notebooks() -> Iterator[Finding]:
    install = how_to_install("lab")
    if kernel := _version("ipykernel"):
        yield _ok(f"ipykernel {kernel}")
    else:
        yield _note("ipykernel is not installed, so no notebook can use this Python", install)
    widgets = _version("ipywidgets")
    lab = _version("jupyterlab")
    if not widgets:
        yield _note("Without ipywidgets there is no `pool.dashboard` widget", "Run: pip install ipywidgets")
    elif not lab:
        advice = (
            "If Jupyter runs from another Python, install jupyterlab_widgets there. Colab and VS Code need nothing."
        )
        yield _note("JupyterLab is not installed beside this Python", f"{advice}\nOtherwise: {install}")
    else:
        extension = _version("jupyterlab_widgets")
        major = 3 if _numbers(widgets) >= (8,) else 1
        # The extension for ipywidgets 8 can't show the widgets of 7, though pip installs it with ipywidgets 7.7.1.
        if extension and _numbers(extension) >= (major,) and (major == 3 or _numbers(extension) < (3,)):
            yield _ok(f"JupyterLab {lab} can show the dashboard's widget (jupyterlab_widgets {extension})")
        else:
            wanted = ">=1,<3" if major == 1 else ">=3"
            advice = f'Run: pip install "jupyterlab_widgets{wanted}", then reload the page.'
            yield _problem(f"JupyterLab {lab} lacks the extension for ipywidgets {widgets}", advice)


def rollouts(*, with_tensorflow: bool, with_ray: bool) -> Iterator[Finding]:
    """Collects a seeded batch on each backend, and checks that all give the same data as the first."""
    advice_by_backend = {
        "inline": "No worker is involved, so mend the versions above.",
        "thread": 'Use backend="spawn".',
        "spawn": 'Workers could not run. Until that is mended, use backend="thread".',
    }
    if sys.platform == "linux" and with_tensorflow:
        advice_by_backend["forkserver"] = 'Use backend="spawn".'
    if with_ray:
        advice_by_backend["ray"] = "Check `ray status`." if _version("ray") else how_to_install("ray")
    expected: list[Any] = []
    for backend, advice in advice_by_backend.items():
        yield _attempt(backend, advice, lambda: nbr.NumpyMLP([4, 8, 2], seed=0), expected, backend=backend)
    if not with_ray:
        advice = "Run: nbrollout doctor --ray" if _version("ray") else how_to_install("ray")
        yield _note("ray was not tried", advice)
    if with_tensorflow:
        advice = 'Run: pip install --upgrade tensorflow keras ai-edge-litert\nUntil then, try engine="tensorflow".'
        yield _attempt("Keras on LiteRT", advice, partial(small_network, 4, 2, 8), [], engine="litert")


def _attempt(
    name: str,
    advice: str,
    network: Callable[[], Any],
    expected: list[Any],
    *,
    backend: str = "auto",
    engine: str = "auto",
) -> Finding:
    """Collects one seeded batch, adds its observations to `expected`, and compares them with the first there."""
    try:
        policy = nbr.Categorical(network())
        began = time.perf_counter()
        with (
            warnings.catch_warnings(action="error", category=nbr.WorkerWarning),
            nbr.RolloutPool(
                "CartPole-v1", policy, num_envs=2, seed=0, timeout=30, progress=False, backend=backend, engine=engine
            ) as pool,
        ):
            batch = pool.collect(100)
    except Exception as error:
        return _problem(f"{name}: {type(error).__name__}: {error}", advice)
    expected.append(batch.observations)
    if (batch.observations != expected[0]).any():
        return _problem(f"{name}: the same seed gave other data than it did inline", advice)
    return _ok(f"{name}: started and took {batch.rewards.size} steps in {time.perf_counter() - began:.1f} s")


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
