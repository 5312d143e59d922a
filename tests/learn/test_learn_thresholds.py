"""One seed of one row of `python -m benchmarks.learn`. The course's notebooks train with the other learners."""

from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_cma_es_reaches_the_threshold_with_default_settings(monkeypatch):
    pytest.importorskip("cma")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.learn import TASKS

    task = TASKS["cma-keras"]
    outcome = task.train(seed=0, num_workers=1)
    assert min(outcome.sampled, outcome.deterministic) >= task.threshold
