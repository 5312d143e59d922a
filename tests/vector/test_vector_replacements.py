"""What a vector env's new worker takes over from a lost one, and which scores the dashboard is given."""

import types

import gymnasium as gym
import numpy as np
import psutil
import pytest
from vector_envs import Counter

import nbrollout as nbr

ONES = np.ones(2, int)


class Course(Counter):
    def __init__(self):
        super().__init__()
        self.level = 0
        self.settings = types.SimpleNamespace(weights={"speed": 1.0})

    def next_level(self):
        self.level += 1
        return self.level

    def weigh(self, name, weight):
        self.settings.weights[name] = weight

    def save(self, path):
        path.write_text(str(self.level))


@pytest.mark.slow
def test_new_envs_get_what_calls_have_changed_and_no_call_is_repeated(tmp_path):
    with nbr.ParallelVectorEnv([lambda: gym.Wrapper(Course())] * 2, num_workers=2, backend="spawn") as envs:
        envs.reset()
        envs.set_attr("level", 10)
        assert [envs.call("next_level") for _ in range(2)] == [(11, 11), (12, 12)]
        envs.call("weigh", "fuel", 0.5)
        envs.call("save", tmp_path / "level")
        (tmp_path / "level").unlink()
        for level in (12, 3):
            psutil.Process(envs.workers[1].pid).kill()
            with pytest.warns(nbr.WorkerWarning):
                envs.step(ONES)
            assert envs.get_attr("level") == (level, level)
            assert envs.get_attr("settings")[1].weights == {"speed": 1.0, "fuel": 0.5}
            envs.set_attr("level", 3)
    assert not (tmp_path / "level").exists()


@pytest.mark.slow
def test_a_monitor_s_file_outlives_its_worker(tmp_path):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.monitor import load_results

    options = {"vec_env_cls": nbr.sb3.ParallelVecEnv, "vec_env_kwargs": {"num_workers": 1, "backend": "spawn"}}
    with make_vec_env(Counter, 2, monitor_dir=str(tmp_path), **options) as env:
        env.reset()
        for _ in range(6):
            env.step(ONES)
        psutil.Process(env.workers[0].pid).kill()
        with pytest.warns(nbr.WorkerWarning):
            env.step(ONES)
        for _ in range(3):
            env.step(ONES)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.monitor.csv", "1.monitor.csv"]
    assert load_results(str(tmp_path))["l"].tolist() == [3] * 6
    times = np.loadtxt(tmp_path / "0.monitor.csv", delimiter=",", skiprows=2)[:, 2]
    assert len(times) == 3 and (np.diff(times) > 0).all()


@pytest.mark.slow
def test_so_does_the_file_of_a_monitor_that_the_factory_imports(tmp_path):
    def make():
        from stable_baselines3.common.monitor import Monitor

        return Monitor(Counter(), str(tmp_path / "log"))

    with nbr.sb3.ParallelVecEnv([make], backend="spawn") as env:
        env.reset()
        for _ in range(3):
            env.step(ONES[:1])
        psutil.Process(env.workers[0].pid).kill()
        with pytest.warns(nbr.WorkerWarning):
            env.step(ONES[:1])
        for _ in range(3):
            env.step(ONES[:1])
    assert np.loadtxt(tmp_path / "log.monitor.csv", delimiter=",", skiprows=2)[:, 1].tolist() == [3, 3]


class LifeForEachStep(gym.Wrapper):
    is_over = True

    def reset(self, **options):
        if self.is_over:
            self.latest = self.env.reset(**options)
        return self.latest

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        return observation, reward / 100, True, False, info


def test_the_dashboard_gets_the_recorded_scores_of_whole_games(monkeypatch):
    def make():
        return LifeForEachStep(gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=3)))

    scores = []
    with nbr.ParallelVectorEnv([make] * 2, backend="inline", autoreset_mode="SameStep") as envs:
        monkeypatch.setattr(envs._supervisor.monitor, "add_scores", scores.extend)
        envs.reset()
        for _ in range(6):
            envs.step(ONES)
    assert scores == [3.0] * 4
