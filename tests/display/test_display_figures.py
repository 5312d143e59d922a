"""The dashboard's figures for real workers, against a stopwatch around the calls."""

import ast
import re
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from shown_html import Parsed

import nbrollout as nbr
from nbrollout.display.dashboard.page import Page
from nbrollout.display.dashboard.series import SampleSeries
from nbrollout.display.dashboard.time_split import split_time


class Paced(gym.Env):
    """Rewards action 1. Drawing it takes fifty times as long as a step."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time.sleep(0.001)
        self.steps += 1
        return np.zeros(1, np.float32), float(action), self.steps == 20, False, {}

    def render(self):
        time.sleep(0.05)
        return np.zeros((8, 8, 3), np.uint8)


def report_of(owner):
    return owner._supervisor.monitor.report()


def text_of(owner):
    return Parsed(Page(report_of(owner)).figures_html()).text


def mean_rate(owner):
    return SampleSeries(report_of(owner)).mean_rate.sum()


def stopwatch(call, seconds, *, pause=0.0):
    """Repeats a call, and gives the time that each took."""
    times = []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        began = time.monotonic()
        call()
        times.append(time.monotonic() - began)
        time.sleep(pause)
    return np.array(times)


def shares_in(text):
    split = text[text.index("Where the time goes") :].removeprefix("Where the time goes")
    return {
        name: int(percent)
        for name, percent in re.findall(r"([a-z][a-z ]*) (\d+)%", split[: split.index("workerstate")])
    }


@pytest.mark.slow
def test_throughput_of_a_compiled_env_is_its_steps_over_the_time_inside_the_calls():
    head = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
    with nbr.RolloutPool(nbr.compiled("CartPole-v1"), head, num_envs=256, num_workers=2) as pool:
        assert "256 compiled envs" in text_of(pool) and "Where the time goesnothing yet" in text_of(pool)
        times = stopwatch(lambda: pool.collect(128), 2)
        series = SampleSeries(report_of(pool))
        assert series.mean_rate.sum() == pytest.approx(256 * 128 / times.mean(), rel=0.1)
        # The machine's speed may change meanwhile, so the latest samples are held to the calls of the same time.
        spans = np.diff(series.times)[-4:]
        recent = times[times.cumsum() > times.sum() - spans.sum()]
        shown = np.average(series.rate.sum(axis=1)[1:][-4:], weights=spans)
        assert shown == pytest.approx(256 * 128 / recent.mean(), rel=0.35)
        shares = shares_in(text_of(pool))
    assert sum(shares.values()) == 100 and shares["kernel"] > 0


@pytest.fixture(scope="module")
def pool():
    head = nbr.Categorical(nbr.NumpyMLP([1, 2], seed=0))
    head.set_flat([0, 0, 0, 0.01])
    with nbr.RolloutPool(Paced, head, num_envs=2, num_workers=2, seed=0) as made:
        yield made


@pytest.mark.slow
def test_pauses_and_rendering_leave_the_rate_alone(pool):
    began = time.monotonic()
    times = stopwatch(lambda: pool.collect(40), 1, pause=0.1)
    assert mean_rate(pool) == pytest.approx(2 * 40 / times.mean(), rel=0.1)
    split = split_time(report_of(pool))
    assert split.between_calls > 0.3 and sum(split) == pytest.approx(time.monotonic() - began - 0.1, rel=0.15)

    before = SampleSeries(report_of(pool))
    pool.episodes(1, render=True)
    after = SampleSeries(report_of(pool))
    assert after.mean_rate == pytest.approx(before.mean_rate, rel=0.02)
    # The rate that is kept is that of the last sample with steps, which spans about two calls.
    assert after.rate[-1].sum() == pytest.approx(2 * 40 / times[-2:].mean(), rel=0.5)
    assert split_time(report_of(pool))[:-1] == pytest.approx(split[:-1], abs=0.01)
    assert split_time(report_of(pool)).between_calls < split.between_calls + 0.8
    assert "steps in all, 20 rendered" in text_of(pool)


@pytest.mark.slow
def test_evaluations_are_a_series_of_their_own(pool):
    pool.collect(100)
    nbr.learn.cem(pool, generations=1, population=4, init_std=1e-4, extra_std=1e-4, eval_every=1, progress=False)
    pool.episodes(3, deterministic=True)
    series = SampleSeries(report_of(pool))
    assert np.nanmax(series.returns) < 17 and set(series.evaluations[np.isfinite(series.evaluations)]) == {20}
    assert "last evaluation 20" in text_of(pool)


@pytest.mark.slow
def test_a_stream_is_timed_by_its_workers_and_a_vector_env_by_its_calls():
    with nbr.RolloutPool(Paced, num_envs=1, backend="thread") as pool:
        for _ in zip(range(5), pool.stream(50)):
            time.sleep(0.2)
        assert 100 < mean_rate(pool) < 1000
    envs = nbr.ParallelVectorEnv([lambda: gym.make("CartPole-v1")] * 2, num_workers=1)
    envs.reset()
    true_rate = 2 / stopwatch(lambda: envs.step(np.zeros(2, int)), 0.7, pause=0.002).mean()
    assert envs.workers[0].steps and mean_rate(envs) == pytest.approx(true_rate, rel=0.15)
    envs.close()


@pytest.mark.slow
def test_no_text_of_the_package_gives_a_size_in_decimal_units():
    found = []
    for path in Path(nbr.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings
            if is_text and re.search(r"\b[kKMGT]B\b", node.value):
                found.append(f"{path.name}: {node.value}")
    assert found == []
