"""That learners learn. `python -m benchmarks.learn` has the full tasks, and the course trains with the others."""

from pathlib import Path

import numpy as np
import pytest
from learn_envs import Homing

import nbrollout as nbr


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_cma_es_reaches_the_threshold_with_default_settings(monkeypatch):
    pytest.importorskip("cma")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.learn import TASKS

    task = TASKS["cma-keras"]
    outcome = task.train(seed=0, num_workers=1)
    assert min(outcome.sampled, outcome.deterministic) >= task.threshold


def mean_return_after(learner, env, head, sizes, **settings):
    """Of held-out episodes, with sampled actions, so that the spread must have been learnt too."""
    import keras

    inputs, outputs = sizes
    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(outputs)])
    with nbr.RolloutPool(env, head(net), seed=0, backend="inline") as pool:
        if learner is nbr.learn.sac:
            settings["critics"] = [nbr.learn.make_critic(pool, with_actions=True, hidden=[32], seed=n) for n in (0, 1)]
        untrained = pool.episodes(20, seed=1).returns.mean()
        learner(pool, progress=False, **settings)
        return np.array([untrained, pool.episodes(20, seed=1).returns.mean()])


@pytest.mark.slow
def test_ppo_balances_the_pole():
    untrained, trained = mean_return_after(nbr.learn.ppo, "CartPole-v1", nbr.Categorical, (4, 2), total_steps=30_720)
    assert untrained < 50 and trained > 250


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "head", "outputs", "settings"),
    [
        ("ppo", "Gaussian", 1, {"total_steps": 16_384, "batch_size": 512, "learning_rate": 3e-3}),
        ("sac", "SquashedGaussian", 2, {"total_steps": 3072, "learning_rate": 3e-3}),
    ],
)
def test_continuous_actions_are_learnt_from_a_reward_that_comes_later(learner, head, outputs, settings):
    learner = getattr(nbr.learn, learner)
    untrained, trained = mean_return_after(learner, Homing, getattr(nbr, head), (2, outputs), **settings)
    assert untrained < -0.5 and trained > -0.15
