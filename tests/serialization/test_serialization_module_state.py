"""What a cell changes in the user's own module reaches the workers, or an error names it."""

import os

import numpy as np
import psutil
import pytest
from real_workers import cell, pool_for, reporting, seen

import nbrollout as nbr
from nbrollout.serialization.user_modules import digests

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
    "patch with the old name": (
        "import functools\ndef f(): return 0\ndef read(): return f()",
        "own.f = own.functools.wraps(own.f)(lambda: n)",
    ),
    "patched method": ("class A:\n def f(self): return 0\ndef read(): return A().f()", "own.A.f = lambda self: n"),
    "table that reading fills": ("Q = {}\ndef read(): return Q.setdefault(1, 0)", "own.Q[1] = n"),
    "private table": (
        "_Q = {}\nclass A:\n def learn(self, n): _Q[1] = n\ndef read(): return A() and _Q.get(1, 0)",
        "own.A().learn(n)",
    ),
    "set by sent code too": ("X = None\ndef read():\n global X; X = X or 0\n return X", "own.X = n"),
    "switch": (
        "ON, N = False, 0\nclass A:\n def turn(self, on):\n  global ON; ON = on\ndef read(): return A() and ON * N",
        "own.ON, own.N = True, n",
    ),
    "built on first use": (
        "_w = None\ndef w():\n global _w\n if _w is None: _w = np.zeros(1)\n return _w\ndef read(): return w()[0]",
        "own.w()[0] = n",
    ),
    "built under a flag": (
        "_w, _ready = None, False\ndef w():\n global _w, _ready\n if not _ready: _w, _ready = np.zeros(1), True\n"
        " return _w\ndef read(): return w()[0]",
        "own.w()[0] = n",
    ),
    "registry": ("X = {}\ndef register(n): X['gain'] = n\ndef read(): return X.get('gain', 0)", "own.register(n)"),
    "computed": ("import os\nX = int(os.getenv('UNSET', 0))\ndef read(): return X", "own.X = n"),
    "class that names the process": (
        "import os\nclass A:\n w = 0\n def name(self): return os.getpid()\na = A()\ndef read(): return a.w",
        "own.a.w = n",
    ),
    "by getattr": ("import sys\ndef read(): return getattr(sys.modules[__name__], 'W', 0)", "own.W = [n][0]"),
}


@pytest.mark.parametrize("case", CHANGES)
@pytest.mark.slow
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
    return [PID, _cache["pid"], Env._made, OPTIONS["scale"]()]
"""


def test_what_belongs_to_a_process_stays_there_without_a_word(module):
    own = module(PER_PROCESS)
    own.read()
    with own.FILE, pool_for(own.read) as pool:
        pid = pool.workers[0].pid
        for n in (1, 2, 3):
            own.GAIN[0] = n
            assert seen(pool) == [pid, pid, n, n]
            own.read()
    assert own.PID == own._cache["pid"] == os.getpid()


def test_what_an_initializer_sets_in_a_module_stays(module):
    own = module("MODEL = None\ndef load(n):\n global MODEL; MODEL = n\ndef read(): return MODEL")
    with nbr.Executor(1, initializer=own.load, initargs=[4]) as executor:
        assert [executor.submit(own.read).result() for _ in range(2)] == [4, 4]


SET_UP_ON_FIRST_USE = """
import os, sys, tempfile
READY, _handle, LOGS = False, None, {}
FOLDER = tempfile.TemporaryDirectory()
def start():
    global READY, _handle
    sys.started_here = READY = True
    _handle = id(sys)
    LOGS["main"] = open(os.path.join(FOLDER.name, "log"), "x")
def read():
    if not READY:
        start()
    return [sys.started_here, _handle == id(sys), LOGS["main"].write("a")]
"""


def test_what_the_notebook_has_set_up_for_itself_is_set_up_again_in_a_worker(module, monkeypatch):
    monkeypatch.setattr("sys.started_here", False, raising=False)
    own = module(SET_UP_ON_FIRST_USE)
    own.read()
    with own.FOLDER, own.LOGS["main"], pool_for(own.read) as pool:
        assert seen(pool) == [1, 1, 1]


def test_a_workers_count_goes_on_from_the_notebooks_and_is_shared_between_modules(module):
    counts = module("class Count:\n n = 0\nCOUNT = Count()\ndef add(): COUNT.n += 1")
    own = module(f"from {counts.__name__} import COUNT as C, add\nW = [0]\ndef read(): return [add() or C.n, W[0]]")
    counts.COUNT.n = 10
    with pool_for(own.read) as pool:
        for n in (1, 2):
            own.W[0] = n
            assert seen(pool) == [10 + n, n]


def test_a_number_that_the_import_draws_is_the_notebooks(module):
    own = module("import random\nGOAL = random.random()\ndef read(): return GOAL")
    with pool_for(own.read) as pool:
        assert seen(pool) == own.GOAL


def test_a_modules_generator_draws_other_numbers_in_each_worker_and_follows_the_seed(module):
    own = module("import numpy as np\nRNG = np.random.default_rng(5)\ndef read(): return RNG.random()")
    drawn = []
    for _ in range(2):
        with nbr.RolloutPool("CartPole-v1", reporting(own.read), num_envs=2, num_workers=2, seed=0) as pool:
            drawn.append([each for _ in range(2) for each in pool.collect(2).extras["seen"].ravel().tolist()])
    assert len(set(drawn[0])) == 8 and drawn[0] == drawn[1]


def test_a_value_too_large_to_send_is_accepted_if_the_worker_has_the_same(module, monkeypatch):
    monkeypatch.setattr(digests._LimitedHasher, "max_bytes", 1000)
    own = module("WORDS = {n: str(n) for n in range(50_000)}\ndef read(): return len(WORDS)")
    with pool_for(own.read) as pool:
        assert seen(pool) == 50_000


STAYS = {
    "unpicklable": ("X = [0, (i for i in ())]\ndef read(): return X[0]", "own.X[0] = 1", "running generator"),
    "huge": ("import numpy as np\nX = np.zeros(13_000_000)\ndef read(): return X[9]", "own.X[9] = 1", "too large"),
    "unloadable": (
        "class A:\n n = 0\n def __setstate__(self, state): 1 / 0\nX = A()\ndef read(): return X.n",
        "own.X.n = 1",
        "fails to load",
    ),
}


@pytest.mark.parametrize("case", STAYS)
def test_a_change_that_cannot_travel_is_refused_by_name(module, case):
    source, change, reason = STAYS[case]
    own = module(source)
    cell(change, own=own)
    with pool_for(cell("f = lambda: 7")["f"]) as pool:
        for _ in range(2):
            with pytest.raises(nbr.TransferError, match=rf"{own.__name__}\.X.*{reason}.*as an argument"):
                pool.policy = reporting(own.read)
                seen(pool)
        pool.policy = reporting(cell("f = lambda: 7")["f"])
        assert seen(pool) == 7


def test_a_package_that_pip_installed_into_a_folder_keeps_its_own_state(module, tmp_path):
    own = module("GAIN, handles = 1, dict(next=0)\ndef read(): return [GAIN, handles['next']]")
    (info := tmp_path / "library-1.0.dist-info").mkdir()
    (info / "RECORD").write_text(f"{own.__name__}.py,,\n")
    own.GAIN = own.handles["next"] = 2
    with pool_for(own.read) as pool:
        assert seen(pool) == [2, 0]
