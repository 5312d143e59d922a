"""What doesn't compile runs in Python and says why; what goes wrong in compiled code names the line."""

import _thread
import random
import signal
import threading

import gymnasium as gym
import numpy as np
import pytest
from compiled_envs import Corridor, Maze, assert_same_batches, in_python, inline
from gymnasium import spaces
from support.marks import posix_only

import nbrollout as nbr

pytest.importorskip("numba")
pytestmark = pytest.mark.slow


def luck():
    return len(str(12))


class Calls(Corridor):
    def advance(self, action, rng):
        return self.bonus(), False

    def bonus(self):
        return luck()


class GlobalNumpy(Corridor):
    def start(self, rng):
        self.position = np.random.randint(1)


class GlobalRandom(Corridor):
    def start(self, rng):
        self.position = random.randrange(1)


class OwnStep(Corridor):
    def step(self, action):
        return *super().step(action)[:4], {"more": 1}


class Nested(Corridor):
    observation_space = spaces.Dict(at=spaces.Discrete(11), left=spaces.Box(0, 10, (1,)))

    def observe(self, out):
        out["at"][0], out["left"][0] = self.position, self.length - self.position


@pytest.mark.parametrize(
    "make, text",
    [
        (Calls, r"line \d+, in luck\n +return len"),
        (GlobalNumpy, r"global generator.*\n.*\n.*np.random.randint"),
        (GlobalRandom, r"global generator.*\n.*\n.*random.randrange"),
        (OwnStep, "a step method of its own"),
        (Nested, "observation space is a Dict"),
        (lambda: gym.wrappers.ClipReward(Corridor(), -0.5, 0), "wrapped in ClipReward"),
    ],
)
def test_it_runs_in_python_with_one_warning_that_says_why(make, text):
    with pytest.warns(nbr.WorkerWarning, match=text) as caught, inline(make) as ours, inline(in_python(make)) as theirs:
        assert not ours.compiled
        assert_same_batches(ours.collect(120), theirs.collect(120))
        ours.set_attr("length", 10)
        assert len(ours.episodes(2)) == 2
    assert len([each for each in caught if "CompiledEnv" in str(each.message)]) == 1


@pytest.mark.parametrize("name", ["action_masks", "action_mask"])
def test_a_mask_from_another_method_runs_in_python(name):
    class Method(Corridor):
        def action_masks(self):
            return np.array([self.position > 2, True])

        action_mask = action_masks

    with inline(Method) as pool:
        pool.collect(20)
        with pytest.warns(nbr.WorkerWarning, match="Write legal"):
            pool.policy = nbr.Random(name)
        batch = pool.collect(50)
        assert not pool.compiled and batch.actions[batch.observations[..., 0] <= 2].all()


def test_without_numba_it_runs_in_python(tmp_path, monkeypatch):
    (tmp_path / "numba.py").write_text("raise ImportError('not here')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(nbr.WorkerWarning, match=r"\.\[fast\]") as caught:
        pool = nbr.RolloutPool(Corridor, num_envs=5, num_workers=2, seed=0)
    with pool, inline(Corridor) as compiled:
        assert not pool.compiled and len(caught) == 1
        assert_same_batches(pool.collect(200), compiled.collect(200))


class Late(Corridor):
    """Goes wrong only after more steps than the pool checks at its start."""

    age: int = 0
    counts: np.ndarray = np.zeros(3)
    fault: int = 0

    def advance(self, action, rng):
        self.age += 1
        if self.age > 1500 and rng.random() < 0.01:
            if self.fault == 0:
                self.counts[3 + action] += 1
            while self.fault == 2:
                pass
        return 0.0, rng.random() < 0.1


def test_an_index_out_of_bounds_gives_python_s_error_and_line():
    errors = []
    for env in (Late, in_python(Late)):
        with inline(env) as pool, pytest.raises(nbr.WorkerError, match=r"self.counts\[3 \+ action\] \+= 1") as caught:
            for _ in range(30):
                pool.collect(100)
        errors.append((str(caught.value).splitlines()[0], str(caught.value.__cause__)))
    assert errors[0] == errors[1]


def test_a_raise_and_an_empty_mask_name_the_env():
    with inline(Maze) as pool:
        assert pool.compiled
        with pytest.raises(nbr.WorkerError, match=r'(?s)env \d .*raise ValueError\("That is a wall'):
            pool.collect(50)

    class Stuck(Corridor):
        def legal(self, out):
            out[1] = self.position < 5

    with inline(Stuck, nbr.Random("action_mask")) as pool, pytest.raises(nbr.WorkerError, match="allows no action"):
        pool.collect(50)


def test_an_endless_loop_is_caught_by_the_timeout():
    with nbr.RolloutPool(Late(fault=2), num_workers=1, timeout=1) as pool:
        assert pool.compiled
        with pytest.raises(nbr.WorkerTimeout, match=r"line \d+, in the compiled methods of Late"):
            pool.collect(3000)


@posix_only
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("backend", ["inline", "spawn"])
def test_stop_ends_an_endless_loop(backend):
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with nbr.RolloutPool(Late(fault=2), num_workers=1, backend=backend) as pool:
        threading.Timer(1, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            pool.collect(3000)
        pool.set_attr("fault", 3)
        assert pool.collect(10).first[0].all()


def test_a_class_is_compiled_once_and_again_when_what_it_reads_changes(monkeypatch):
    from nbrollout.envs.compiled import compiler

    made, program = [], compiler.Program
    monkeypatch.setattr(compiler, "Program", lambda *args: made.append(1) or program(*args))
    source = (
        "def prize(): return PRIZE\nclass Env(Corridor):\n    def advance(self, action, rng): return prize(), False"
    )
    cell = {"Corridor": Corridor, "PRIZE": 1.0, "__name__": "__main__"}
    exec(source, cell)
    for change, reward, count in [
        ("", 1, 1),
        ("", 1, 1),
        ("PRIZE = 2.0", 2, 2),
        (source.replace("E\n", "E * 2\n"), 4, 3),
    ]:
        exec(change, cell)
        with inline(cell["Env"]) as pool:
            assert pool.compiled and (pool.collect(3).rewards == reward).all() and pool.episodes(9).returns.all()
        assert len(made) == count
