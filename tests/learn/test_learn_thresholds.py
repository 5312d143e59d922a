"""One seed of each row of `python -m benchmarks.learn`."""

from pathlib import Path

import pytest

NAMES = ["cem-keras", "cem-numpy", "cma-keras", "cma-numpy", "ppo-cartpole", "ppo-pendulum", "sac-pendulum"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", NAMES)
def test_default_settings_reach_the_threshold(name, monkeypatch):
    if name.startswith("cma"):
        pytest.importorskip("cma")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.learn import TASKS

    outcome = TASKS[name].train(seed=0, num_workers=1)
    assert min(outcome.sampled, outcome.deterministic) >= TASKS[name].threshold
