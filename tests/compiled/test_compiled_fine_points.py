"""Signs of zero, episode lengths, and what errors and reasons say."""

import numpy as np
import pytest
from compiled_envs import in_python, inline
from gymnasium import spaces

import nbrollout as nbr

pytest.importorskip("numba")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:This CompiledEnv")]


class Walk(nbr.CompiledEnv):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (6,), np.float64), spaces.Discrete(2)
    time: int = 0

    def start(self, rng):
        self.time = 0

    def advance(self, action, rng):
        self.time += 1
        return -1.0, rng.random() < 0.02 + 0.05 * action

    def observe(self, out):
        out[0] = self.time / 10


def test_zeros_have_numpys_sign():
    """`atan2` makes a difference of 2 pi out of it."""

    class Zeros(Walk):
        def advance(self, action, rng):
            self.time += 1
            return 0.0, False

        def observe(self, out):
            zero = (30 - self.time) * 0.0
            pair = np.array([zero if self.time == 40 else 0.0, 0.0])
            out[:3] = np.clip(zero, 0, 1), np.clip(zero, -1, 0), np.clip(np.array([zero, 2.0]), 0, 1)[0]
            out[3:] = np.clip(np.full(2, zero), np.zeros(2), np.ones(2))[0], pair.max(), pair.min()

    with inline(Zeros) as ours, inline(in_python(Zeros)) as theirs:
        assert ours.collect(200).observations.tobytes() == theirs.collect(200).observations.tobytes()
        assert ours.compiled


def test_a_square_has_the_bits_of_pythons_power_and_not_those_of_a_product():
    class Squares(Walk):
        x: float = 0.0

        def advance(self, action, rng):
            self.x = rng.normal() * 2.0 ** int(rng.integers(-560, 500))
            return 0.0, False

        def observe(self, out):
            out[:2] = self.x, self.x**2

    with inline(Squares) as pool:
        bases, squares = pool.collect(30_000).observations.reshape(-1, 6).T[:2].tolist()
        assert pool.compiled
    assert squares == [each**2 for each in bases]


def as_each_type(real, whole):
    return real, np.float64(real), np.float32(real), whole, np.int64(whole), np.int32(whole), np.uint8(whole)


def test_a_power_has_pythons_last_digit_whatever_the_types_of_its_operands():
    class Powers(Walk):
        observation_space = spaces.Box(-np.inf, np.inf, (7, 6), np.float64)
        real: float = 1.0
        exponent: float = 1.0
        whole: int = 1

        def advance(self, action, rng):
            self.real = rng.uniform(0.1, 3)
            self.exponent = rng.uniform(-3, 3) if action else 0.5 * int(rng.integers(-2, 5))
            self.whole = int(rng.integers(1, 9))
            return 0.0, False

        def observe(self, out):
            real = self.real
            for row, each in enumerate(as_each_type(self.exponent, self.whole)):
                out[row, :3] = real**each, np.float64(real) ** each, np.float32(real) ** each
            for row, each in enumerate(as_each_type(real, 29 * self.whole)):
                exponent = self.exponent
                out[row, 3:] = each**exponent, each ** np.float64(exponent), each ** np.float32(exponent)

    with inline(Powers) as ours, inline(in_python(Powers)) as theirs:
        np.testing.assert_array_equal(ours.collect(2500).observations, theirs.collect(2500).observations)
        assert ours.compiled


def test_an_error_in_a_later_start_is_said_to_be_in_reset():
    class Unlucky(Walk):
        starts: int = 0

        def start(self, rng):
            self.starts += 1
            self.time = 1 // (5 - self.starts)

    with inline(Unlucky) as pool, pytest.raises(nbr.WorkerError, match=r"raised in reset\."):
        pool.collect(1000)


def test_scores_have_the_episodes_lengths():
    import keras

    policy = nbr.Categorical(keras.Sequential([keras.Input((6,)), keras.layers.Dense(2)]))
    candidates = np.random.default_rng(0).normal(size=(50, 14))
    with inline(Walk, policy) as pool:
        scores = pool.training.score(candidates, episodes=3, seed=0)
        assert pool.compiled
    np.testing.assert_array_equal(scores.lengths, -scores.returns)
    assert len(np.unique(scores.lengths)) > 3


def test_a_reason_ends_with_its_advice():
    class Ties(Walk):
        def observe(self, out):
            out[:] = np.argsort(np.zeros(6) + self.time)

    with inline(Ties) as pool, pytest.warns(nbr.WorkerWarning, match='too often. Give it kind="stable".\n'):
        pool.collect(300)


def test_replacing_out_is_refused():
    class Blind(Walk):
        def observe(self, out):
            out = np.full(6, self.time)
            out /= 2

    class Stuck(Walk):
        def legal(self, mask):
            mask = [1, 1]  # noqa: F841

    class Scales(Walk):
        def observe(self, out):
            out += 3
            out /= 2

    with pytest.raises(TypeError, match=r"observe must write into out, .* out\[:\] ="):
        Blind()
    with pytest.raises(TypeError, match=r"legal must write into mask"):
        Stuck()
    assert Scales().reset()[0].tolist() == [1.5] * 6
