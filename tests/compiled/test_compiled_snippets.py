"""Machine code that runs to its end gives Python's values, types and random numbers, with nothing redone in Python."""

import numpy as np
import pytest
import snippets

pytest.importorskip("numba")
pytestmark = pytest.mark.slow
ALLOWED = snippets.NUMBERS + snippets.CONTAINERS + snippets.ARRAYS + snippets.DRAWS


@pytest.mark.parametrize("start", range(0, len(ALLOWED), 11))
def test_what_is_allowed_agrees_with_python(start):
    faults, finished = snippets.compare(ALLOWED[start : start + 11], trials=30)
    assert faults == {}
    assert [snippet for snippet, count in finished.items() if count < 2] == []


def test_what_python_refuses_is_always_left_to_it():
    faults, finished = snippets.compare(snippets.REFUSED_BY_PYTHON, trials=10)
    assert faults == {} and not any(finished.values())


@pytest.mark.parametrize("seed", range(3))
def test_generated_envs_agree_with_python(seed):
    rng = np.random.default_rng(seed)
    faults, finished = snippets.compare([snippets.generated_snippet(rng) for _ in range(8)], trials=30, seed=seed)
    assert faults == {} and sum(finished.values()) > 40
