"""One seed of two rows of `python -m benchmarks.learn`. The course's notebooks train with the other learners."""

from pathlib import Path

import pytest

NAMES = ["cma-keras", "ppo-pendulum"]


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
