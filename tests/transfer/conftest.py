import shutil
import tempfile
from pathlib import Path

import pytest
from two_processes import PRELUDE, Pair, Worker

# Kept for as long as this folder's tests run, and no longer: other tests count child processes.
_pairs = {}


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
