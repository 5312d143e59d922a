"""PyTorch's global generator is seeded for each episode, and put back afterwards."""

import numpy as np
import pytest
from pool_envs import Counter, contents, inline, same, stories

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_a_policy_that_samples_with_torch_repeats_for_any_workers_and_leaves_collect_alone(torch):
    def policy(observations):
        return torch.randint(2, (len(observations),)).numpy()

    notebook_s = torch.get_rng_state()
    expected = stories(inline("CartPole-v1", policy).episodes(6, seed=1))
    assert torch.equal(torch.get_rng_state(), notebook_s)
    with inline("CartPole-v1", policy, backend="spawn", num_workers=2) as pool:
        undisturbed = [contents(pool.collect(20)) for _ in range(2)]
        pool.reset(seed=0)
        for batch in undisturbed:
            assert same(stories(pool.episodes(6, seed=1)), expected)
            assert same(contents(pool.collect(20)), batch)


@pytest.mark.parametrize("count", [1, 6])
def test_so_does_an_env_that_imports_torch_only_as_it_steps(torch, count):
    class Noisy(Counter):
        def step(self, action):
            import torch

            observation, _, *rest = super().step(action)
            return observation, torch.rand(()).item(), *rest

    expected = inline(Noisy).episodes(count, seed=1).returns
    assert len(np.unique(expected)) == count
    with inline(Noisy, backend="spawn", num_workers=1) as pool:
        assert same(pool.episodes(count, seed=1).returns, expected)


def test_a_generator_that_the_policy_carries_gets_a_stream_for_each_episode(torch):
    generator = torch.Generator().manual_seed(0)

    def policy(observations):
        return torch.randint(2, (len(observations),), generator=generator).numpy()

    expected = stories(inline("CartPole-v1", policy).episodes(6, seed=1))
    with inline("CartPole-v1", policy, backend="spawn", num_envs=2, num_workers=2) as pool:
        for _ in range(2):
            assert same(stories(pool.episodes(6, seed=1)), expected)
        actions = pool.collect(40).actions
    assert (actions[:, 0] != actions[:, 1]).any()
