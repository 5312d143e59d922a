"""`policy.probabilities` gives the chances with which workers sample."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import nbrollout as nbr

MASKS = np.int8([[1, 1, 1, 1], [0, 1, 1, 1], [1, 0, 0, 1]])
TIES = np.array([[0, 2, 2, 1], [5, 1, 1, 1], [0, 0, 0, -np.inf]])


class Rooms(gym.Env):
    """Visits three states at random, each with its own legal actions."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(4, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {"legal": MASKS[0]}

    def step(self, action):
        room = self.np_random.integers(3)
        return room, 0.0, False, False, {"legal": MASKS[room]}


HEADS = {
    "logits": lambda: nbr.Categorical(nbr.NumpyMLP([3, 4], seed=0)),
    "masked logits": lambda: nbr.Categorical(nbr.NumpyMLP([3, 4], seed=0), mask="legal"),
    "masked chances": lambda: nbr.Categorical(np.tile([0.1, 0.2, 0.3, 0.4], (3, 1)), mask="legal"),
    "epsilon": lambda: nbr.EpsilonGreedy(nbr.NumpyMLP([3, 4], seed=0), 0.3, mask="legal"),
    "ties": lambda: nbr.EpsilonGreedy(TIES.copy(), 0.3),
    "masked ties": lambda: nbr.EpsilonGreedy(TIES.copy(), 0.3, mask="legal"),
    "deterministic": lambda: nbr.Deterministic(TIES.copy(), mask="legal"),
    "the action itself": lambda: nbr.Deterministic(np.array([[2.0], [-1.0], [0.0]])),
    "hybrid": lambda: nbr.Hybrid(nbr.NumpyMLP([3, 4], seed=0)),
}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.slow
def test_they_are_the_workers_frequencies_and_log_probs(name):
    head = HEADS[name]()
    with nbr.RolloutPool(Rooms, head, seed=0, backend="inline") as pool:
        batch = pool.collect(600)
    mask = batch.extras.get("mask")
    chances = head.probabilities(batch.observations, mask=mask)
    assert chances.shape == (600, 8, 4)
    np.testing.assert_array_equal(head.frozen().probabilities(batch.observations, mask=mask), chances)
    if "log_probs" in batch.extras:
        taken = np.take_along_axis(chances, batch.actions[..., None] + 1, 2)[..., 0]
        np.testing.assert_allclose(np.log(taken), batch.extras["log_probs"], atol=1e-5)
    for room in range(3):
        single = head.probabilities(room, mask=None if mask is None else MASKS[room])
        counts = np.bincount(batch.actions[batch.observations == room] + 1, minlength=4)
        np.testing.assert_allclose(single, counts / counts.sum(), atol=0.04, strict=True)
        assert ((single == 0) == (counts == 0)).all()


@pytest.mark.parametrize(("env", "head"), [("Pendulum-v1", nbr.Gaussian), ("Pendulum-v1", nbr.Deterministic)])
def test_other_actions_are_refused(env, head):
    with nbr.RolloutPool(env, head(nbr.NumpyMLP([3, 1])), backend="inline") as pool:
        for policy in (pool.policy, pool.policy.frozen()):
            with pytest.raises(ValueError, match=r"probabilities is for Discrete actions, but .* Box"):
                policy.probabilities(np.zeros(3))
