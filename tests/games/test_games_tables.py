"""NumPy tables as networks, one-hot inputs, and `batch.transitions()`."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from game_envs import inline
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import nbrollout as nbr
from nbrollout.core.spaces import leaves_of

DISCRETE = st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2))
MULTI = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(lambda n: spaces.MultiDiscrete(n, start=[1] * len(n)))


class Shows(gym.Env):
    action_space = spaces.Discrete(3)

    def __init__(self, space, shift=0):
        self.observation_space, self.shift = space, shift

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        observation = self.observation_space.sample()
        return observation + self.shift if self.shift else observation, 1.0, False, False, {}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(DISCRETE | MULTI | st.lists(DISCRETE | MULTI, min_size=1, max_size=3).map(spaces.Tuple))
@pytest.mark.slow
def test_a_table_is_indexed_by_the_observation_and_edits_in_place_are_seen(space):
    parts = space.spaces if isinstance(space, spaces.Tuple) else [space]
    sizes = np.concatenate([np.ravel(getattr(part, "n", getattr(part, "nvec", 0))) for part in parts])
    starts = np.concatenate([np.ravel(part.start) for part in parts])
    table, rng = np.zeros((*sizes, 3)), np.random.default_rng(0)
    with inline(Shows(space), table) as pool:
        for _ in range(2):
            table[...] = rng.normal(size=table.shape)
            for observation, action, *_ in pool.collect(5).transitions():
                assert {observation: 1} and all(type(each) is int for each in leaves_of((observation, action)))
                assert action == table[tuple(leaves_of(observation) - starts)].argmax() == pool.policy(observation)


def test_ties_are_broken_at_random_only_when_sampling_and_float64_is_kept():
    table = np.zeros((1, 3))
    with inline(Shows(spaces.Discrete(1)), nbr.EpsilonGreedy(table, 0.0)) as pool:
        assert np.bincount(pool.collect(300).actions.ravel()).min() > 250
        assert not pool.episodes(1, max_steps=20, deterministic=True)[0].actions.any()
        table[0] = [1, 1 + 1e-12, 1 + 1e-12]
        batch = pool.collect(50)
        assert set(batch.actions.flat) == {1, 2} and np.allclose(batch.extras["log_probs"], np.log(0.5))


def test_transitions_are_in_order_with_true_successors():
    with inline("Blackjack-v1") as pool, inline("CartPole-v1") as other:
        batch, cartpole = pool.collect(9), other.collect(2)
    for row, (observation, action, reward, following, terminated, truncated) in enumerate(batch.transitions()):
        at = divmod(row, 3)
        assert observation == tuple(part[at] for part in batch.observations)
        assert following == tuple(part[at] for part in batch.next_observations)
        assert (action, reward, terminated, truncated) == (
            batch.actions[at],
            batch.rewards[at],
            batch.terminated[at],
            False,
        )
    assert row == 26 and batch.alive.all() and batch.agents is None
    assert (cartpole.transitions()[4][0] == cartpole.observations[1, 1]).all()


@pytest.mark.filterwarnings("ignore:env 0 gave")
def test_mistakes_with_tables_are_named():
    for env, table, text in [
        ("FrozenLake-v1", np.zeros((4, 16)), r"shape \(4, 16\), but Discrete\(16\) needs shape \(16, actions\)"),
        ("FrozenLake-v1", np.zeros((16, 5)), "Change the table's shape"),
        ("CartPole-v1", np.zeros((4, 2)), "bin the observations"),
    ]:
        with pytest.raises(ValueError, match=text):
            inline(env, nbr.EpsilonGreedy(table, 0.1))
    with inline(Shows(spaces.Discrete(2), -2), np.zeros((2, 3))) as pool:
        with pytest.raises(nbr.WorkerError, match=r"observation \[-[12]\] is outside its space"):
            pool.collect(3)
        pool.policy = nbr.Categorical(np.zeros((2, 3)))
        with pytest.raises(TypeError, match="a table doesn't give"):
            nbr.learn.ppo(pool, total_steps=10)


@pytest.mark.slow
def test_a_table_is_a_critic_is_searched_and_is_saved(tmp_path):
    policy = nbr.EpsilonGreedy(np.zeros((16, 4)), 0.1, critic=np.arange(16))
    with inline("FrozenLake-v1", policy, env_kwargs={"is_slippery": False}) as pool:
        batch = pool.collect(20)
        assert (batch.extras["next_values"] == batch.next_observations).all()
        history = nbr.learn.cem(pool, generations=6, episodes=10, eval_every=6, eval_episodes=1, progress=False)
    assert history[-1]["eval_return"] == 1
    history.best.save(tmp_path / "table.zip")
    nbr.EpsilonGreedy(table := np.zeros((16, 4)), 0, critic=np.zeros(16)).load(tmp_path / "table.zip")
    assert (table == policy.net).all()
    assert (nbr.load_policy(tmp_path / "table.zip")(np.arange(16), deterministic=True) == table.argmax(1)).all()


@pytest.mark.slow
def test_q_learning_solves_taxi_without_tensorflow():
    code = """
import sys, numpy as np, nbrollout as nbr
q = np.zeros((500, 6))
pool = nbr.RolloutPool("Taxi-v4", nbr.EpsilonGreedy(q, 0.3, mask="action_mask"), num_workers=1, seed=0)
for _ in range(250):
    batch = pool.collect(50)
    for (s, a, r, s2, done, _), legal in zip(batch.transitions(), batch.flatten()["next_mask"]):
        q[s, a] = r + (0 if done else 0.99 * q[s2][legal].max())
print(pool.episodes(100, seed=0, deterministic=True).returns.mean() > 7, "tensorflow" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True False\n"


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["litert", "tensorflow", "numpy", "table"])
def test_an_input_of_n_gets_a_discrete_one_hot(engine):
    from keras import Input, Sequential, layers

    kernel = np.random.default_rng(0).normal(size=(5, 3)).astype("f4")
    net = nbr.NumpyMLP([5, 3]) if engine == "numpy" else Sequential([Input((5,)), layers.Dense(3)])
    net.set_weights([kernel, np.zeros(3)])
    head, options = nbr.Categorical(kernel if engine == "table" else net), {"engine": engine} if len(engine) > 5 else {}
    with inline(Shows(spaces.Discrete(5, start=-1)), head, **options) as pool:
        rows = pool.collect(20).flatten()
    logits = kernel[rows["observations"] + 1]
    expected = logits[np.arange(60), rows["actions"]] - np.log(np.exp(logits).sum(1))
    np.testing.assert_allclose(rows["log_probs"], expected, atol=1e-5)
    assert (np.asarray(head.to_keras()(np.arange(-1, 4))) == kernel.argmax(1)).all()
    if options:
        np.testing.assert_allclose(head.log_prob(rows["observations"], rows["actions"]), expected, atol=1e-5)
