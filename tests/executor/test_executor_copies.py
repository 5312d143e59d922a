"""What a task's copies of the notebook's random generators and array views behave like."""

import random

import gymnasium as gym
import numpy as np
import pytest

import nbrollout as nbr
from nbrollout import serialization


def cell(code, **values):
    namespace = {"__name__": "__main__", **values}
    exec(code, namespace)
    return namespace


@pytest.fixture(scope="module")
def executor():
    with nbr.Executor(2) as executor:
        yield executor


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_tasks_that_read_one_generator_never_draw_the_same_and_repeat_with_its_seed(executor, make):
    def draws(chunksize):
        draw = cell("def draw(_): return rng.random()", rng=make(0))["draw"]
        mapped = list(executor.map(draw, range(6), chunksize=chunksize))
        return mapped + [executor.submit(draw, None).result() for _ in range(2)]

    first = draws(1)
    assert len(set(first)) == 8 and first[0] == make(0).random()
    assert draws(4) == first


def test_generators_of_their_own_reach_tasks_as_they_are(executor):
    draw = cell("def draw(rng): return rng.random()")["draw"]
    assert (
        list(executor.map(draw, [np.random.default_rng(1) for _ in range(3)]))
        == [np.random.default_rng(1).random()] * 3
    )


def test_tasks_that_get_one_env_play_other_episodes(executor):
    (env := gym.make("CartPole-v1")).reset(seed=0)
    start = cell("def start(env): return float(env.reset()[0][0])")["start"]
    assert len({executor.submit(start, env).result() for _ in range(4)}) == 4


KEEPS_A_GENERATOR = """
import os, time
def keep(given):
    global rng, level
    rng, level = given, given.random()
def draw(_):
    time.sleep(0.1)
    return os.getpid(), level, rng.random()
"""


def test_initializers_set_up_alike_and_the_generator_that_they_keep_then_differs():
    notebook = cell(KEEPS_A_GENERATOR)
    found = []
    with nbr.Executor(2, initializer=notebook["keep"], initargs=[np.random.default_rng(0)]) as executor:
        while len({pid for pid, _, _ in found}) < 2:
            found += executor.map(notebook["draw"], range(2))
    _, levels, draws = zip(*found)
    assert set(levels) == {np.random.default_rng(0).random()} and len(set(draws)) == len(draws)


@pytest.mark.parametrize("other", ["base", "view"])
def test_a_view_of_a_large_array_still_shares_its_memory(other):
    base = np.zeros(100_000)
    view, shared = serialization.pack([base[5:9], base if other == "base" else base[:7]], "arrays").open()
    view[0] = 1
    assert shared[5] == 1


def test_views_that_share_nothing_travel_without_their_large_base():
    table = np.zeros((1000, 1000))
    assert serialization.pack([table[:, 0], table[:, 1]], "columns").nbytes < 20_000
