import importlib
import itertools
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from two_processes import PRELUDE, Pair, Worker

# Kept for as long as this folder's tests run, and no longer: other tests count child processes.
_pairs = {}
_numbers = itertools.count()


def _pair(prelude):
    if prelude in _pairs:
        _pairs[prelude].clear()
    else:
        _pairs[prelude] = Pair(Path(tempfile.mkdtemp(prefix="nbr")), prelude)
    return _pairs[prelude]


@pytest.fixture
def nb():
    """A notebook and a worker, neither of which has imported TensorFlow."""
    return _pair(PRELUDE)


@pytest.fixture
def tf_nb():
    return _pair(f"{PRELUDE}import keras, tensorflow as tf\nX = np.arange(8, dtype='float32').reshape(2, 4) / 8")


@pytest.fixture
def fresh_worker(tmp_path):
    worker = Worker(tmp_path)
    yield worker
    worker.close()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module with a name of its own into a folder on `sys.path`, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(text):
        names.append(name := f"own_{next(_numbers)}")
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


def _close_pairs():
    while _pairs:
        pair = _pairs.popitem()[1]
        pair.close()
        shutil.rmtree(pair.folder, ignore_errors=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    if call.excinfo is not None and "Timeout" in str(call.excinfo.value)[:20]:  # They are still busy with that test.
        _close_pairs()
    return (yield)


def pytest_runtest_teardown(item, nextitem):
    if nextitem is None or nextitem.path.parent != item.path.parent:
        _close_pairs()


def pytest_sessionfinish():
    _close_pairs()
