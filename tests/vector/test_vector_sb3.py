"""Stable-Baselines3's `DummyVecEnv` is the oracle here. Everything is slow, because importing torch is."""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, NoAsyncCallError
from vector_envs import Counter, Sampler, assert_same

import nbrollout as nbr

pytestmark = pytest.mark.slow
ONES = np.ones(3, int)


@pytest.fixture(scope="module")
def sb3():
    module = pytest.importorskip("stable_baselines3")
    import stable_baselines3.common.env_util
    import stable_baselines3.common.evaluation  # noqa: F401

    return module


@pytest.fixture
def make(sb3):
    made = []

    def make(env, count=3, **settings):
        ours = {"vec_env_cls": nbr.sb3.ParallelVecEnv, "vec_env_kwargs": {"num_workers": 2, "start_method": "fork"}}
        made.append(sb3.common.env_util.make_vec_env(env, count, **ours, **settings))
        return made[-1]

    yield make
    for env in made:
        env.close()


@pytest.mark.parametrize(
    ("space", "infos"),
    [
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), "none"),
        (spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(4)), "numbers"),
        (spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(4)]), "mixed"),
    ],
)
def test_gives_dummys_values(sb3, space, infos):
    env_fns = [partial(Sampler, space, spaces.Box(-1, 1, (2,)), infos)] * 3
    oracle = sb3.common.vec_env.DummyVecEnv(env_fns)

    def plain(observations):
        return dict(observations) if isinstance(observations, dict) else observations

    with nbr.sb3.ParallelVecEnv(env_fns, num_workers=2) as env:
        for each in (env, oracle):
            each.seed(5)
            each.set_options([{"x": 1}, {}, {"x": 3}])
        ends = 0
        for number, actions in enumerate(np.random.default_rng(0).random((40, 3, 2))):
            if number % 20 == 0:
                assert_same(env.reset(), plain(oracle.reset()))
            ours, theirs = env.step(actions), oracle.step(actions)
            assert_same(ours[0], plain(theirs[0]))
            assert_same((ours[1].astype(np.float32), ours[2]), theirs[1:3])
            for own, other in zip(ours[3], theirs[3], strict=True):
                assert own.pop("TimeLimit.truncated") == other.pop("TimeLimit.truncated")
                assert_same(own, other)
            assert_same(env.reset_infos, oracle.reset_infos)
            ends += ours[2].sum()
        assert ends > 10


def test_envs_are_reached_by_index(sb3, make):
    class Mine(gym.Wrapper):
        pass

    env = make(Counter, env_kwargs={"render_mode": "rgb_array"}, wrapper_class=Mine)
    env.reset()
    assert env.env_method("apply", lambda env, gain: setattr(env, "gain", gain), indices=[2, 0], gain=4) == [None] * 2
    assert env.get_attr("gain") == [4, 1, 4]
    assert env.get_attr("gain", [2, 1, 1, -3]) == [4, 1, 1, 4]
    assert env.get_attr("gain", np.int64(1)) == [1] and env.get_attr("gain", []) == []
    assert not env.has_attr("label")
    env.set_attr("label", "a", indices=1)
    assert env.get_attr("label", 1) == ["a"] and not env.has_attr("label") and env.has_attr("apply")
    with pytest.raises(AttributeError, match="label"):
        env.get_attr("label")
    with pytest.raises(IndexError, match="no env 3"):
        env.get_attr("gain", 3)
    assert env.env_is_wrapped(sb3.common.monitor.Monitor) == env.env_is_wrapped(Mine) == [True] * 3
    assert env.env_is_wrapped(gym.wrappers.TimeLimit, 0) == [False]

    env.step_async(ONES)
    assert [image.max() for image in env.get_images()] == [1, 1, 1]
    assert env.step_wait()[1].tolist() == [4, 1, 4]
    assert env.render().shape == (8, 12, 3)
    with pytest.raises(NoAsyncCallError):
        env.step_wait()
    env.step_async(ONES)
    assert env.reset()[:, 0].tolist() == [0, 0, 0]
    env.close()
    with pytest.raises(ClosedEnvironmentError):
        env.reset()


def test_workers_import_torch_only_when_an_env_asks_for_it(make, tmp_path):
    env = make(Counter, 1, monitor_dir=str(tmp_path))
    env.reset()
    assert [env.step(ONES[:1])[3][0].get("episode", {}).get("l") for _ in range(3)] == [None, None, 3]
    assert env.env_method("apply", lambda env: "torch" in sys.modules) == [False]

    def use_all_of_it(env):
        from stable_baselines3.common.atari_wrappers import ClipRewardEnv

        import stable_baselines3  # isort: skip
        from stable_baselines3.common.vec_env import VecNormalize

        return ClipRewardEnv.__name__, VecNormalize.__name__, stable_baselines3.PPO.__name__, "torch" in sys.modules

    assert env.env_method("apply", use_all_of_it) == [("ClipRewardEnv", "VecNormalize", "PPO", True)]
    env.close()
    assert (tmp_path / "0.monitor.csv").read_text().splitlines()[2].startswith("3.0,3,")


def test_a_lost_workers_envs_are_done_and_can_be_bootstrapped(make):
    env = make(Counter)
    env.reset()
    env.step(ONES)
    psutil.Process(env.workers[1].pid).kill()
    with pytest.warns(nbr.WorkerWarning, match="was replaced"):
        observations, _, dones, infos = env.step(ONES)
    assert dones.tolist() == [False, False, True] and observations[:, 0].tolist() == [2, 2, 0]
    assert infos[2]["worker_lost"] and infos[2]["TimeLimit.truncated"]
    assert infos[2]["terminal_observation"].tolist() == [1, 1, 1]
    assert env.step(ONES)[0][2, 0] == 1


@pytest.mark.timeout(400)
def test_ppo_learns_on_it(sb3, make):
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        env = make("CartPole-v1", 8, seed=0)
        settings = {"n_steps": 64, "batch_size": 256, "learning_rate": 2e-3, "gae_lambda": 0.8, "gamma": 0.98}
        model = sb3.PPO("MlpPolicy", sb3.common.vec_env.VecCheckNan(env), seed=0, **settings).learn(20_000)
        mean, _ = sb3.common.evaluation.evaluate_policy(model, env, 8)
    finally:
        torch.set_num_threads(threads)
    assert mean > 100  # Random actions get about 22.
