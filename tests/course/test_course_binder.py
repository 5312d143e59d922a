import os
import subprocess
import sys
import tomllib

import pytest
from course_files import ROOT
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from support.marks import linux_only

BINDER = ROOT / "binder"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import binder

    return binder


def test_binder_installs_this_package_with_pins_that_it_accepts():
    lines = [line for line in (BINDER / "requirements.txt").read_text().splitlines() if line and line[0] != "#"]
    assert lines[0] == ".[lab]"
    pins = dict(line.split("==") for line in lines[1:])
    extras = PROJECT["optional-dependencies"]
    in_lab = [needed for extra in ("learn", "fast", "games", "lab") for needed in extras[extra]]
    for needed in map(Requirement, [*PROJECT["dependencies"], *in_lab]):
        assert needed.name == "nbrollout" or pins[needed.name] in needed.specifier
    python = (BINDER / "runtime.txt").read_text().strip().removeprefix("python-")
    assert python in SpecifierSet(PROJECT["requires-python"])


@linux_only
def test_start_hands_over_to_the_command_with_one_math_thread():
    command = [BINDER / "start", "sh", "-c", 'echo "$TF_NUM_INTRAOP_THREADS $0"', "two words"]
    assert subprocess.check_output(command, text=True) == "1 two words\n"


@linux_only
@pytest.mark.slow
def test_the_benchmark_counts_and_pins_a_grandchild(benchmark, tmp_path):
    inner = (
        "import os, time; held = b'x' * (200 << 20); print(len(os.sched_getaffinity(0)))\n"
        "while time.process_time() < 0.5: pass\n"
        "time.sleep(2)"
    )
    outer = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}], start_new_session=True)"
    usage = benchmark.measure([sys.executable, "-c", outer], cwd=tmp_path, env=os.environ)
    assert usage.succeeded and usage.output == "1\n"
    assert 200 << 20 < usage.peak_bytes < 260 << 20 and usage.cpu_seconds >= 0.45


@linux_only
def test_the_benchmark_fails_a_notebook_that_hangs_or_is_too_large(benchmark, tmp_path):
    hung = benchmark.measure(["sleep", "60"], cwd=tmp_path, env=os.environ, patience=0.2)
    assert benchmark.verdict("02", hung) == "FAILED"
    assert benchmark.verdict("01", benchmark.Usage(121, 1, 3 << 30, True, "")) == "OVER 120 s, OVER 2 GB"
    assert benchmark.verdict("02", benchmark.Usage(121, 1, 1 << 30, True, "")) == "met"
