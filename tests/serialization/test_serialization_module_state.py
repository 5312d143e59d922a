"""What a cell changes in the user's own module reaches the workers, or a warning names it."""

import os

import numpy as np
import psutil
import pytest
from real_workers import cell, pool_for, seen

import nbrollout as nbr

pytestmark = pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")

# The source of a module whose `read()` gives 0, and what a cell does to make it give `n`.
CHANGES = {
    "array": ("W = np.zeros(2)\ndef read(): return W[1]", "own.W[1] = n"),
    "large array": ("W = np.zeros(600_000)\ndef read(): return W[777]", "own.W[777] = n"),
    "dict": ("CONFIG = {'gain': 0, 'lr': 1 / 3}\ndef read(): return CONFIG['gain']", "own.CONFIG['gain'] = n"),
    "empty dict": ("Q = {}\ndef read(): return Q.get(1, 0)", "own.Q[1] = n"),
    "arithmetic": ("A = 1 / 3\nGAIN = float(np.floor(A))\ndef read(): return GAIN", "own.GAIN = n"),
    "private": ("_gain = 0\ndef read(): return _gain", "own._gain = n"),
    "setter": ("G = 0\ndef put(n):\n global G; G = n\ndef read(): return G", "own.put(n)"),
    "instance": (
        "class A:\n def __init__(self): self.w, self.calls = 0, 0\n def f(self):\n  self.calls += 1\n  return self.w\n"
        "a = A()\ndef read(): return a.f()",
        "own.a.w = n",
    ),
    "class attribute": ("class A:\n class B:\n  w = np.zeros(1)\ndef read(): return A.B.w[0]", "own.A.B.w[0] = n"),
    "function attribute": ("def read(): return read.w\nread.w = np.zeros(())", "own.read.w = np.array(n)"),
    "default": ("W = np.zeros(1)\ndef read(w=W): return w[0]", "own.W[0] = n"),
    "closure": ("W = [np.zeros(1)]\nf = (lambda w: lambda: w[0])(W[0])\ndef read(): return f()", "own.W[0][0] = n"),
    "decorated": (
        "import functools\nW = np.zeros(1)\ndef d(f): return functools.wraps(f)(lambda: f())\n"
        "@d\ndef read(): return W[0]",
        "own.W[0] = n",
    ),
    "alias": ("A = np.zeros(1)\nB = A\ndef read(): return A[0] - 100 * B[0]", "own.A = np.full(1, n)"),
    "patched function": ("def f(): return 0\ndef read(): return f()", "own.f = lambda: n"),
    "patched method": ("class A:\n def f(self): return 0\ndef read(): return A().f()", "own.A.f = lambda self: n"),
    "by getattr": ("import sys\ndef read(): return getattr(sys.modules[__name__], 'W', 0)", "own.W = [n][0]"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_before_or_after_the_pool_is_made_travels(module, case):
    source, change = CHANGES[case]
    own = module(f"import numpy as np\n{source}")
    cell(change, own=own, n=1)
    with pool_for(own.read) as pool:
        assert seen(pool) == 1
        for n in (2, 0):
            cell(change, own=own, n=n)
            assert seen(pool) == n


def test_a_change_reaches_other_modules_replacements_and_executors(module):
    weights = module("import numpy as np\nW = np.zeros(1)")
    own = module(f"from {weights.__name__} import W\ndef read(): return W[0]")
    with pool_for(own.read) as pool, nbr.Executor(1) as executor:
        assert seen(pool) == executor.submit(own.read).result() == 0
        weights.W[0] = 3
        assert seen(pool) == executor.submit(own.read).result() == 3
        psutil.Process(pool.workers[0].pid).kill()
        with pytest.warns(nbr.WorkerWarning, match="replaced"):
            assert seen(pool) == 3


@pytest.mark.slow
def test_a_keras_model_and_a_variable_in_a_module_follow_training(module):
    own = module("""
        import keras, tensorflow as tf
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        bias = tf.Variable(0.0)
        @tf.function
        def traced(): return model(tf.ones((1, 1)))[0, 0] + bias
        def read(): return [float(traced()), float(model(tf.ones((1, 1)))[0, 0] + bias)]
    """)
    with pool_for(own.read) as pool:
        for n in (1, 2):
            own.model.set_weights([np.full((1, 1), n)])
            own.bias.assign(10 * n)
            assert seen(pool) == [11 * n] * 2

    # What a worker does to its copy lasts until the notebook's changes.
    with nbr.Executor(1, initializer=cell("def load(): own.bias.assign(50)", own=own)["load"]) as executor:
        assert executor.submit(cell("def f(): return float(own.bias)", own=own)["f"]).result() == 50
        own.bias.assign(30)
        assert executor.submit(own.read).result() == [32, 32]
        executor.submit(cell("def f(): own.bias.assign(40)", own=own)["f"]).result()
        assert executor.submit(own.read).result() == [42, 42]


PER_PROCESS = """
import logging, os, pathlib, tempfile, threading
import numpy as np
PID, FOLDER = os.getpid(), pathlib.Path(__file__).parent
LOG, LOCK, MISSING = logging.getLogger(__name__), threading.Lock(), object()
FILE = tempfile.TemporaryFile()
WORDS = {"north", "south", "east", "west"}
RNG = np.random.default_rng(5)
HUGE = np.zeros(13_000_000)
OPTIONS = {"default": MISSING, "scale": lambda: GAIN[0]}
GAIN = np.ones(1)
_cache, _loaded = {}, False
class Env:
    _made = 0
def load():
    global _loaded
    if not _loaded:
        _loaded, _cache["pid"] = True, os.getpid()
    Env._made += 1
def read():
    load()
    assert LOG and LOCK and FILE and FOLDER and WORDS and OPTIONS["default"] is MISSING and not HUGE[0]
    return [PID, _cache["pid"], Env._made, RNG.integers(1000), OPTIONS["scale"]()]
"""


def test_what_belongs_to_a_process_stays_there_without_a_word(module):
    own = module(PER_PROCESS)
    draws = np.random.default_rng(5)
    own.read()
    with own.FILE, pool_for(own.read) as pool:
        pid = pool.workers[0].pid
        for n in (1, 2, 3):
            own.GAIN[0] = n
            assert seen(pool) == [pid, pid, n, draws.integers(1000), n]
            own.read()
    assert own.PID == own._cache["pid"] == os.getpid()


def test_what_an_initializer_sets_in_a_module_stays(module):
    own = module("MODEL = None\ndef load(n):\n global MODEL; MODEL = n\ndef read(): return MODEL")
    with nbr.Executor(1, initializer=own.load, initargs=[4]) as executor:
        assert [executor.submit(own.read).result() for _ in range(2)] == [4, 4]


STAYS = {
    "written": ("X = {}\ndef read(): return X.setdefault(1, 0)", "own.X[1] = 1", "also writes to it"),
    "loaded": (
        "_X = None\ndef load():\n global _X; _X = 1\ndef read():\n global _X; _X = _X or 0\n return _X",
        "own.load()",
        "also writes to it",
    ),
    "flag in a dict": (
        "X = dict(on=0)\ndef read():\n was, X['on'] = X['on'], 0\n return was",
        "own.X['on'] = 1",
        "also writes to it",
    ),
    "registry": (
        "X = {}\ndef register(name): X[name] = 1\ndef read(): return len(X)",
        "own.register('plugin')",
        "a registry",
    ),
    "computed": ("import os\nX = int(os.getenv('UNSET', 0))\ndef read(): return X", "own.X = 1", "computes it"),
    "unpicklable": ("X = [0, (i for i in ())]\ndef read(): return X[0]", "own.X[0] = 1", "running generator"),
    "huge": ("import numpy as np\nX = np.zeros(13_000_000)\ndef read(): return X[9]", "own.X[9] = 1", "too large"),
    "unloadable": (
        "class A:\n n = 0\n def __setstate__(self, state): 1 / 0\nX = A()\ndef read(): return X.n",
        "own.X.n = 1",
        "failed to load",
    ),
}


@pytest.mark.parametrize("case", STAYS)
def test_a_change_that_cannot_travel_is_named_once(module, case):
    source, change, reason = STAYS[case]
    own = module(source)
    cell(change, own=own)
    with pool_for(own.read) as pool:
        with pytest.warns(nbr.WorkerWarning, match=rf"{own.__name__}\._?X.*{reason}.*as an argument"):
            assert seen(pool) == 0
        assert seen(pool) == 0


def test_a_computed_value_travels_once_it_is_seen_to_change(module):
    own = module(STAYS["computed"][0])
    with pool_for(own.read) as pool:
        assert seen(pool) == 0
        own.X = 1
        assert seen(pool) == 1


def test_a_package_that_pip_installed_into_a_folder_keeps_its_own_state(module, tmp_path):
    own = module("GAIN, handles = 1, dict(next=0)\ndef read(): return [GAIN, handles['next']]")
    (info := tmp_path / "library-1.0.dist-info").mkdir()
    (info / "RECORD").write_text(f"{own.__name__}.py,,\n")
    own.GAIN = own.handles["next"] = 2
    with pool_for(own.read) as pool:
        assert seen(pool) == [2, 0]
