"""What the tests of PyTorch networks share."""

import warnings

import gymnasium as gym
import numpy as np
import pytest

import nbrollout as nbr

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn


def mlp(inputs=4, outputs=2, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


class Net(nn.Module):
    """A module from a function of itself and its arguments, and from its attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def sampling(observation_space, action_space=None):
    """An env whose observations are samples of the space, and whose episodes have five steps."""

    class Sampling(gym.Env):
        def __init__(self):
            self.observation_space = observation_space
            self.action_space = action_space or gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.steps = 0
            return self.observe(), {}

        def observe(self):
            self.observation_space.seed(int(self.np_random.integers(2**31)))
            return self.observation_space.sample()

        def step(self, action):
            self.steps += 1
            return self.observe(), 1.0, self.steps == 5, False, {}

    return Sampling


def pool_of(env, policy, **options):
    """A warning is an error here, so that no network falls back on PyTorch unnoticed."""
    with warnings.catch_warnings(action="error", category=nbr.WorkerWarning):
        return nbr.RolloutPool(env, policy, **{"num_envs": 3, "seed": 0, "backend": "inline", **options})


def assert_sampled_from(batch, logits):
    """`logits` are what plain PyTorch gives for the batch's observations."""
    actions = torch.tensor(batch.actions)
    expected = torch.distributions.Categorical(logits=logits.reshape(*actions.shape, -1)).log_prob(actions)
    np.testing.assert_allclose(batch.extras["log_probs"], expected.detach(), rtol=1e-4, atol=1e-5)


def rows(observations):
    return torch.tensor(observations).flatten(0, 1)
