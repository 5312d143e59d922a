"""However late a line is first reached, and in whichever loop, the data and the errors are Python's."""

import math

import numpy as np
import pytest
from compiled_envs import assert_same_batches, assert_same_episodes, in_python, inline
from gymnasium import spaces

import nbrollout as nbr
from nbrollout.envs.compiled.translator import allowed, primitives

pytest.importorskip("numba")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:This CompiledEnv")]
START = np.zeros(2)


class Late(nbr.CompiledEnv):
    """`late` runs once in each episode, near its end."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)
    max_episode_steps = 500
    case: int = 0
    time: int = 0
    a: np.ndarray = np.array([1.0, 2.0])
    b: np.ndarray = np.array([8.0, 9.0])

    def start(self, rng):
        self.time = 0

    def advance(self, action, rng):
        self.time += 1
        noise = rng.random() + action
        return noise + self.late() if self.time == 450 else noise, False

    def late(self):
        return 0.0

    def observe(self, out):
        out[:] = self.a


class Subtle(Late):
    row: np.ndarray = np.ones(4)
    seen: np.ndarray = np.zeros(2, bool)
    small: np.ndarray = np.array([100, 7], np.int8)
    _return: float = 0.0

    def start(self, rng):
        self.time = 0
        self.a, self.b = self.b, self.a

    def late(self):
        old = self.a
        self.a = self.a + 1.0
        self.row[1:] += self.row[:-1]
        self.seen[0] = True
        self._return += 1
        power = 2
        power **= 448 - self.time
        results = [(self.a - old).sum(), self.row.flat[-1], self.seen.sum(), self._return, power]
        results += [round(0.005 * (self.time - 449), 2), (self.small + self.small)[0], self.time**8 // 10**18]
        return float(sum(results) + np.argsort(np.arange(40) % 2)[3])


def dense_policy():
    import keras

    keras.utils.set_random_seed(0)
    return nbr.Categorical(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]))


def assert_same_in_every_loop(ours, theirs):
    candidates = np.random.default_rng(0).normal(size=(2, 6))
    np.testing.assert_array_equal(*[pool.evaluate(candidates, episodes=2, seed=0) for pool in (ours, theirs)])
    for steps in (700, 1, 900):
        assert_same_batches(ours.collect(steps), theirs.collect(steps))
    assert_same_episodes(ours.episodes(2, seed=0), theirs.episodes(2, seed=0))


def test_lines_that_machine_code_could_get_wrong_give_python_s_data():
    policy = dense_policy()
    with inline(Subtle, policy, num_envs=2) as ours, inline(in_python(Subtle), policy, num_envs=2) as theirs:
        assert_same_in_every_loop(ours, theirs)
        assert ours.compiled
        np.testing.assert_equal(ours.get_attr("row"), theirs.get_attr("row"))


class Wrong(Late):
    levels: np.ndarray = np.zeros(2, np.uint8)

    def late(self):
        if self.case == 0:
            if self.time < 3:
                reward = 1.0
            return reward
        if self.case == 1:
            return math.sqrt(-self.time)
        if self.case == 2:
            self.levels[0] = self.time
        if self.case == 3:
            self.a[np.ones(3, bool)] = 0
        if self.case == 4:
            self.a.flat[self.time - 448] = 1
        return 1 / np.float64(0)


@pytest.mark.parametrize("case, name", list(enumerate(["UnboundLocal", "Value", "Overflow", "Index", "Index"])))
def test_errors_are_python_s(case, name):
    policy = nbr.Categorical(nbr.NumpyMLP([2, 2], seed=0))
    with inline(Wrong(case=case), policy, num_envs=2) as pool:
        for call in (lambda: pool.collect(500), lambda: pool.episodes(1), lambda: pool.evaluate([np.arange(6.0)])):
            with pytest.raises(
                nbr.WorkerError, match=rf"(?s)env 0 .*at step 449 of the episode with seed .*in late.*{name}Error"
            ):
                call()
        assert pool.compiled


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:.*gave the reward inf")
def test_numpy_divides_by_zero():
    with inline(Wrong(case=5), num_envs=1) as pool:
        assert pool.collect(450).rewards[-1, 0] == np.inf and pool.compiled


class Grows(Late):
    total: int = 3

    def late(self):
        self.total = self.total**50
        return float(self.total % 7)

    def start(self, rng):
        self.time = 0
        self.total = 3 + self.total % 2


class Shares(Late):
    def late(self):
        self.b = self.a
        return 0.0

    def advance(self, action, rng):
        self.b[0] += 1
        return super().advance(action, rng)


class WrapsAround(Late):
    count: np.ndarray = np.zeros(1, np.uint8)

    def advance(self, action, rng):
        self.time += 1
        self.count += 255 * (self.time > 450) + 1 - (self.time > 450)
        self.count += 200 * (self.time > 450)
        return float(self.count[0]), False


@pytest.mark.parametrize(
    "env, text",
    [
        (Shares, "field b shares an array"),
        (WrapsAround, r"doesn't fit in uint8, and that happens too often.\n.*\n +self.co"),
    ],
)
def test_a_pool_that_falls_back_in_mid_run_says_so(env, text):
    policy = dense_policy()
    with inline(env, policy, num_envs=8) as ours, inline(in_python(env), policy, num_envs=8) as theirs:
        assert_same_batches(ours.collect(100), theirs.collect(100))
        assert ours.compiled
        with pytest.warns(nbr.WorkerWarning, match=text):
            for steps in (1000, 10):
                assert_same_batches(ours.collect(steps), theirs.collect(steps))
        assert not ours.compiled
        assert_same_episodes(ours.episodes(1), theirs.episodes(1))


def test_a_whole_number_may_outgrow_64_bits_for_a_while():
    with inline(Grows, num_envs=1) as ours, inline(in_python(Grows), num_envs=1) as theirs:
        assert_same_batches(ours.collect(1100), theirs.collect(1100))
        assert ours.compiled


@pytest.mark.parametrize("loop", ["collect", "sampling", "evaluate", "start"])
def test_a_new_branch_is_compared_with_python(loop, monkeypatch):
    """The translator is given a wrong cosine, as if it had a fault that nobody knew of."""
    monkeypatch.setitem(allowed.FUNCTIONS, math.cos, primitives.math_function(math.sin))

    class Miscompiled(Late):
        def late(self):
            return math.cos(self.time)

    class InStart(Late):
        def start(self, rng):
            self.a[0] = math.cos(self.time) if self.time else 0
            self.time = 0

    env = InStart if loop == "start" else Miscompiled
    policy = None if loop == "collect" else dense_policy()
    with inline(env, policy, num_envs=2) as ours, inline(in_python(env), policy, num_envs=2) as theirs:
        assert ours.compiled
        with pytest.warns(nbr.WorkerWarning, match="compiled, it gave .* where Python gave"):
            if loop == "evaluate":
                np.testing.assert_array_equal(*[pool.evaluate([np.arange(6.0)], seed=0) for pool in (ours, theirs)])
            else:
                assert_same_batches(ours.collect(1100), theirs.collect(1100))
        assert not ours.compiled


def test_an_array_from_init_is_kept_when_it_is_read():
    class Coins(Late):
        def __init__(self):
            self.coins = np.ones(2)

        def advance(self, action, rng):
            reward = self.coins[action]
            self.coins[action] = 0
            return reward, False

    with inline(Coins, num_envs=1) as pool:
        assert [(pool.collect(100).rewards.sum(), pool.get_attr("coins"))[0] for _ in range(3)] == [2, 0, 0]
        assert pool.compiled


def test_a_global_that_a_field_edits_is_python_s():
    class Drifts(Late):
        def start(self, rng):
            self.a = START

        def advance(self, action, rng):
            self.a += 1
            return self.a[0], self.a[0] % 5 == 0

    with (
        pytest.warns(nbr.WorkerWarning, match="shares an array or a list with a global"),
        inline(Drifts, num_envs=1) as pool,
    ):
        first, *others = pool.collect(20).rewards[:, 0]
        assert others == list(first + np.arange(1, 20)) and not pool.compiled


def test_a_global_that_a_step_edits_is_python_s():
    shared = np.zeros(2)

    class Edits(Late):
        def advance(self, action, rng):
            self.time += 1
            target = shared if self.time == 450 else self.b
            target[0] += 1
            return shared[0], False

    with pytest.warns(nbr.WorkerWarning, match="changes a global"), inline(Edits, num_envs=1) as pool:
        assert pool.collect(460).rewards.sum() == 11 and not pool.compiled


def test_evaluate_reads_one_output_as_the_action():
    scores = []
    for env in ("CartPole-v1", nbr.compiled("CartPole-v1")):
        with inline(env, nbr.NumpyMLP([4, 1])) as pool:
            scores.append(pool.evaluate([[0, 0, 0, 0, 1]], episodes=20, seed=0)[0])
    assert scores[0] == scores[1]
