"""Environment variables and `cache_clear()` reach workers that are already running."""

import os

import psutil
import pytest
from real_workers import cell, pool_for, seen

import nbrollout as nbr

BACKENDS = ["spawn", "thread", "inline"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pool_follows_changes_and_deletions(monkeypatch, backend):
    monkeypatch.setenv("GAIN", "1")
    with pool_for(lambda: int(os.environ.get("GAIN", -1)), backend=backend) as pool:
        for gain in (1, 2, -1, 1):
            monkeypatch.delenv("GAIN") if gain < 0 else monkeypatch.setenv("GAIN", str(gain))
            assert seen(pool) == gain


def test_a_replacement_has_the_new_variables_and_the_workers_settings(monkeypatch):
    with pool_for(
        lambda: [int(os.getenv(name, 0)) for name in ("GAIN", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")]
    ) as pool:
        for name in ("GAIN", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.setenv(name, "7")
        assert seen(pool) == [7, 1, -1]
        psutil.Process(pool.workers[0].pid).kill()
        with pytest.warns(nbr.WorkerWarning, match="replaced"):
            assert seen(pool) == [7, 1, -1]


def test_a_task_has_the_variables_of_its_submit_and_those_of_the_initializer(monkeypatch):
    with nbr.Executor(1, initializer=lambda: os.environ.update(READY="yes")) as executor:
        futures = []
        for gain in "123":
            monkeypatch.setenv("GAIN", gain)
            futures.append(executor.submit(os.getenv, "GAIN"))
        monkeypatch.delenv("GAIN")
        assert list(executor.map(os.getenv, ["GAIN", "READY"])) == [None, "yes"]
        assert [future.result() for future in futures] == ["1", "2", "3"]


FACTORY = """
import functools, pathlib
@functools.cache
def build(): return int(pathlib.Path({!r}).read_text())
def read(): return build()
class Loader:
    @staticmethod
    @functools.lru_cache(4)
    def build(): return build.__wrapped__()
"""


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("place", ["cell", "module"])
def test_cache_clear_makes_a_factory_run_again(tmp_path, module, place, backend):
    (file := tmp_path / "weights").write_text("1")
    code = FACTORY.format(str(file))
    defined = cell(code) if place == "cell" else vars(module(code))
    with pool_for(defined["read"], backend=backend) as pool:
        for number in (1, 2, 3):
            file.write_text(str(number))
            defined["build"].cache_clear()
            assert seen(pool) == number
            file.write_text("0")
            assert seen(pool) == number


def test_cache_clear_of_a_method_in_a_module_reaches_an_executor(tmp_path, module):
    (file := tmp_path / "weights").write_text("1")
    own = module(FACTORY.format(str(file)))
    task = cell("def task(): return own.Loader.build()", own=own)["task"]
    with nbr.Executor(1) as executor:
        assert executor.submit(task).result() == 1
        file.write_text("2")
        assert executor.submit(task).result() == 1
        own.Loader.build.cache_clear()
        assert executor.submit(task).result() == 2
