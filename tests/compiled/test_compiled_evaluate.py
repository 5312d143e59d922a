"""`evaluate` on compiled envs gives the returns and the errors of the same envs in Python."""

from fractions import Fraction
from functools import cache, partial

import numpy as np
import pytest
from compiled_envs import Corridor, Maze, assert_same_batches, in_python, inline, maze_policy
from gymnasium import spaces

import nbrollout as nbr
from nbrollout.envs.compiled.episode_arrays import KernelNetwork
from nbrollout.rollout.episodes import compiled_evaluate

pytest.importorskip("numba")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:This CompiledEnv")]


@pytest.fixture
def quick_runs(monkeypatch):
    """For each task that tried the compiled loop, whether it got to the end there."""
    runs, run = [], compiled_evaluate.CompiledEvaluation.run

    def noting(*arguments):
        runs.append((returns := run(*arguments)) is not None)
        return returns

    monkeypatch.setattr(compiled_evaluate.CompiledEvaluation, "run", noting)
    return runs


def test_evaluate_with_a_mask_and_envs_that_differ():
    makes = [lambda cost=cost: Maze(cost) for cost in (0.1, 0.3, 0.7)]
    candidates = np.random.default_rng(0).normal(size=(20, len(maze_policy().get_flat())))
    with (
        inline(makes, maze_policy(), num_envs=3) as ours,
        inline(list(map(in_python, makes)), maze_policy(), num_envs=3) as theirs,
    ):
        np.testing.assert_array_equal(ours.evaluate(candidates, episodes=7), theirs.evaluate(candidates, episodes=7))


@cache
def dense_kernel_from_python():
    """Only compiled code can call the kernel's functions."""
    from numba import njit

    from nbrollout.envs.compiled.dense_kernel import UNSURE, choose, load

    return njit(lambda *arguments: load(*arguments)), njit(lambda *arguments: choose(*arguments)), UNSURE


@pytest.mark.parametrize("sizes", [[4, 64, 64, 2], [3, 83, 17, 2], [5, 150, 1, 2]])
def test_the_quick_network_stays_well_within_its_own_error_bound(sizes):
    """Noise that makes the engine's two scores equal must always be too close to call, and a little more must not."""
    load, choose, unsure = dense_kernel_from_python()
    rng, net, count = np.random.default_rng(0), nbr.NumpyMLP(sizes), 2000
    offsets = np.cumsum([0, *[weight.size for weight in net.weights]])
    layers = np.array([[*offsets[2 * at : 2 * at + 2], *sizes[at : at + 2], at < 2] for at in range(3)])
    for scale in (0.01, 0.2, 1, 5):
        weights, inputs = (
            rng.normal(0, scale, offsets[-1]).astype("f4"),
            rng.normal(size=(count, sizes[0])).astype("f4"),
        )
        nbr.Categorical(net).set_flat(weights)
        scratch = np.zeros((2, 166), "f4")
        loaded = KernelNetwork(np.empty_like(weights), layers, np.empty((3, 2)), scratch)
        load(weights, loaded)
        for lead in (0, 0.01 * max(1, scale**3)):
            for row, noise in zip(inputs, np.array([0, lead]) - net(inputs)):
                scratch[0, : len(row)] = row
                assert choose(loaded, noise, np.zeros(0, "i1")) == (1 if lead else unsure)


class Dice(Corridor):
    """Its steps draw random numbers, and its rewards are not whole, so that the order of a sum shows."""

    max_episode_steps = 900
    fails_at: int = -1
    legal_until: int = 10**6
    age: int = 0

    def start(self, rng):
        self.position, self.age = 0, 0

    def advance(self, action, rng):
        self.position, self.age = rng.integers(0, 5) + action, self.age + 1
        if self.age == self.fails_at:
            raise ValueError("Bad luck.")
        return rng.normal() + action, rng.random() < 0.004 * (1 + action)

    def legal(self, out):
        out[0], out[1] = self.age < self.legal_until, self.position > 0 and self.age < self.legal_until


def dice_candidates(policy):
    """The first has equal outputs, so that when it doesn't sample, the engine takes each of its steps."""
    candidates = np.random.default_rng(0).normal(size=(12, len(policy.get_flat())))
    candidates[0] = 0
    return candidates


@pytest.mark.parametrize("mask", [None, "action_mask"])
def test_evaluate_over_several_blocks_leaves_collect_s_data_alone(mask):
    policy = nbr.Categorical(nbr.NumpyMLP([1, 7, 2], seed=0), mask=mask)
    with inline(Dice, policy) as ours, inline(in_python(Dice), policy) as theirs, inline(Dice, policy) as untouched:
        for options in ({"episodes": 9}, {"episodes": 4, "deterministic": True}, {"episodes": 2, "max_steps": 300}):
            returns = [pool.evaluate(dice_candidates(policy), **options) for pool in (ours, theirs)]
            np.testing.assert_array_equal(*returns)
            assert ours.workers[0].steps == theirs.workers[0].steps
        assert_same_batches(ours.collect(50), untouched.collect(50))


@pytest.mark.parametrize("field, text", [("fails_at", 'ValueError."Bad luck'), ("legal_until", "no action")])
def test_evaluate_reports_a_fault_at_its_step(field, text):
    policy = nbr.Categorical(nbr.NumpyMLP([1, 7, 2], seed=0), mask="action_mask")
    with inline(lambda: Dice(**{field: 40}), policy) as pool, pytest.raises(nbr.WorkerError, match=text) as caught:
        pool.evaluate(dice_candidates(policy), episodes=5, seed=1, deterministic=True)
    assert f"at step {39 if field == 'fails_at' else 40} of the episode with seed" in str(caught.value)


class DrawsFromSelf(Corridor):
    def roll(self):
        return self.np_random.random()

    def advance(self, action, rng):
        return self.roll() + action, False


class DrawsInAClosure(Corridor):
    def advance(self, action, generator):
        def roll():
            return generator.random()

        return roll() + action, False


@pytest.mark.parametrize("env", [DrawsFromSelf, DrawsInAClosure, Corridor])
def test_each_candidate_gets_the_same_random_numbers_however_the_env_draws_them(env):
    """Jobs share a generator only if their steps draw nothing, like the corridor's."""
    policy = nbr.Categorical(nbr.NumpyMLP([1, 7, 2], seed=0))
    with inline(env, policy) as ours, inline(in_python(env), policy) as theirs:
        assert ours.compiled
        np.testing.assert_array_equal(*[pool.evaluate(dice_candidates(policy), episodes=5) for pool in (ours, theirs)])


def test_evaluate_follows_set_attr():
    policy = nbr.Categorical(nbr.NumpyMLP([1, 2], seed=0))
    with inline(Corridor, policy) as pool:
        for length in (10, 4, 7):
            pool.set_attr("length", length)
            assert -length <= pool.evaluate([[0, 0, 0, 9]], deterministic=True)[0] <= 2 - length
        with pytest.warns(nbr.WorkerWarning, match="runs in Python"):
            pool.set_attr("length", Fraction(9, 2))
        assert pool.evaluate([[0, 0, 0, 9]], episodes=30, deterministic=True)[0] < -3.5


class Gauge(nbr.CompiledEnv):
    """Its readings are far from zero, and it writes only one of them at a time. Its rewards can be made odd."""

    observation_space = spaces.Box(-np.inf, np.inf, (2, 2), np.float64)
    action_space = spaces.Discrete(3, start=-1)
    max_episode_steps = 300
    level: float = 0.0
    scale: float = 1.0
    flag: int = 1

    def start(self, rng):
        self.level = rng.normal()

    def advance(self, action, rng):
        self.level += 0.3 * action + 0.01
        return self.scale * (action + 2), abs(self.level) > 6

    def observe(self, out):
        out[0, 0], out[1, int(self.level > 0)] = 1e9 + self.level, self.level

    def legal(self, out):
        out[int(self.level > 0)], out[2] = 1, self.flag if self.level > 2 else 1


def gauge_policy(**options):
    policy = nbr.Categorical(nbr.NumpyMLP([4, 9, 3], seed=0), **options)
    if policy.normalize:
        policy.normalize.update(np.random.default_rng(0).normal(size=(50, 2, 2)) + np.array([[1e9, 0], [0, 0]]))
    return policy, np.random.default_rng(1).normal(size=(45, len(policy.get_flat())))


@pytest.mark.parametrize("scale", [1.0, 0.1, 1e15 + 1])
@pytest.mark.parametrize("clip", [None, 0.7])
@pytest.mark.parametrize("mask", [None, "action_mask"])
def test_evaluate_normalizes_and_adds_up_as_python_does(scale, clip, mask, quick_runs):
    policy, candidates = gauge_policy(normalize=nbr.RunningNorm(clip=clip), mask=mask)
    make = partial(Gauge, scale=scale)
    with inline(make, policy) as ours, inline(in_python(make), policy) as theirs:
        for seed in range(2):  # The second call knows how quick the jobs are, and gives more of them to a task.
            returns = ours.evaluate(candidates, episodes=7, seed=seed)
        assert quick_runs and all(quick_runs) and len(set(returns)) > 30
        np.testing.assert_array_equal(returns[:15], theirs.evaluate(candidates[:15], episodes=7, seed=1))
        np.testing.assert_array_equal(returns[-3:], theirs.evaluate(candidates[-3:], episodes=7, seed=1))


def test_evaluate_warns_of_rewards_and_refuses_masks_and_outputs_that_are_wrong():
    policy, candidates = gauge_policy(normalize=nbr.RunningNorm(), mask="action_mask")
    with (
        inline(Gauge(scale=np.inf), policy) as pool,
        pytest.warns(nbr.WorkerWarning, match="env 0 gave the reward inf"),
    ):
        assert np.isinf(pool.evaluate(candidates)).all()
    with inline(Gauge(flag=2), policy) as pool, pytest.raises(nbr.WorkerError, match="must hold 1 for each legal"):
        pool.evaluate(candidates)
    with inline(Gauge, policy) as pool, pytest.raises(nbr.WorkerError, match="The network gave infinity"):
        pool.evaluate(np.full_like(candidates, 1e38))


def test_evaluate_refuses_an_episode_without_end():
    policy = nbr.Categorical(nbr.NumpyMLP([1, 2], seed=0))
    with inline(Corridor, policy) as pool:
        pool.set_attr("max_episode_steps", None)
        with pytest.raises(ValueError, match="has not ended after 200,"):
            pool.evaluate([[0, 0, 0, 9], [0, 0, 9, 0]], deterministic=True)
