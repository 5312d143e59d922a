"""A program written for a release keeps working, and its seeds keep giving the same data."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from record import POOLS, parameters, public_objects, seeded_data

RELEASES = sorted(Path(__file__).parent.glob("*.json"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
# Their constructors are not in the reference: only pools make them.
MADE_BY_US = {"Batch"}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
@pytest.mark.parametrize("with_sb3", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_released_call_is_still_accepted(release, with_sb3):
    if with_sb3:
        pytest.importorskip("stable_baselines3")
    objects = public_objects(with_sb3=with_sb3)
    released = {
        name: rows for name, rows in json.loads(release.read_text()).items() if name.startswith("sb3.") == with_sb3
    }
    assert released and released.keys() <= objects.keys()
    for name in released.keys() - MADE_BY_US:
        then, now = released[name], parameters(objects[name])
        assert [row for row in then if row not in now] == [], name
        by_position = [row for row in then if row[1] in POSITIONAL]
        assert now[: len(by_position)] == by_position, name
        assert all(default is not None or "VAR" in kind for _, kind, default in (e for e in now if e not in then)), name


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
@pytest.mark.parametrize("name", [pytest.param(e, marks=pytest.mark.slow) if e == "keras" else e for e in POOLS])
@pytest.mark.slow
def test_a_seed_gives_the_released_data(release, name):
    with np.load(release.with_suffix(".npz")) as stored:
        expected = {key.partition("/")[2]: stored[key] for key in stored if key.startswith(f"{name}/")}
    found = seeded_data(name)
    assert len(expected) > 8
    for field, array in expected.items():
        # Another kind of CPU rounds differently.
        np.testing.assert_allclose(found[field], array, rtol=1e-3, atol=1e-3, strict=True, err_msg=field)


@pytest.mark.parametrize(
    ("module", "name"),
    [("pool", "RolloutPool"), ("vector", "ParallelVectorEnv"), ("vector", "make_vec"), ("executor", "Executor")],
)
def test_the_modules_that_a_program_may_have_imported_from_are_still_there(module, name):
    assert getattr(importlib.import_module(f"nbrollout.{module}"), name) is public_objects()[name]
