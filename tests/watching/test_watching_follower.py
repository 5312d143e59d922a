"""The worker behind `pool.watch`, held to `pool.episodes`: with a fixed policy, both play the same games."""

import base64
import contextlib
import io
import time

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import nbrollout as nbr
from nbrollout.pool.watching.follower import PoolFollower
from nbrollout.pool.watching.pacing import Pacer
from nbrollout.rollout.episodes.scene import Scene
from nbrollout.rollout.watched_envs import Glimpse, Glimpses, PlayOn

pytestmark = pytest.mark.slow


class Dial(gym.Env):
    """Pays `pay` at each step, for ever. It can't render."""

    observation_space = gym.spaces.Dict(at=gym.spaces.Box(-np.inf, np.inf, (1,)))
    action_space = gym.spaces.Discrete(2)
    metadata = {"render_fps": 10}
    pay = 1.0
    delay = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"at": np.zeros(1, np.float32)}, {}

    def step(self, action):
        time.sleep(self.delay)
        return {"at": np.float32([action])}, self.pay, False, False, {}

    def double(self):
        self.pay *= 2


class Viewer:
    def __init__(self, follower, envs):
        self.follower = follower
        self.envs = envs
        self.next_number = 0

    def play(self, seconds, **settings):
        self.follower.update_at_once()
        settings = {"starts_anew": False, "deterministic": False, "may_render": True} | settings
        self.latest = self.follower.run(PlayOn(seconds, self.envs, self.next_number, **settings), lambda _: None)
        self.next_number = max(each.number for each in self.latest.envs) + 1
        return self.latest.envs[0]

    def finish(self, count, **settings):
        ended = {}
        while not ended.keys() >= set(range(count)):
            self.play(1000, **settings)
            ended |= {each.number: each for each in self.latest.envs if each.has_ended}
        return [ended[number] for number in range(count)]


@contextlib.contextmanager
def watched(env, policy=None, envs=1):
    pool = nbr.RolloutPool(env, policy, num_envs=2, seed=3, backend="inline")
    with pool, contextlib.closing(PoolFollower(pool._core, envs)) as follower:
        yield pool, Viewer(follower, envs)


def pixels(glimpse):
    data = base64.b64decode(glimpse.scene.picture.partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(data)))


def assert_same_games(pool, viewer, count=3, **settings):
    seen = viewer.finish(count, **settings)
    played = pool.episodes(count, seed=3, **settings)
    assert [each.steps for each in seen] == played.lengths.tolist()
    np.testing.assert_allclose([each.score for each in seen], played.returns, rtol=1e-9)
    return seen


def linear(inputs=4, outputs=2):
    return nbr.Categorical(nbr.NumpyMLP([inputs, outputs], seed=0))


def scaled():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


def recurrent_hybrid():
    import keras

    keras.utils.set_random_seed(0)
    actions = gym.spaces.Dict(gear=gym.spaces.Discrete(3), pedal=gym.spaces.Box(-1, 1))
    pendulum = gym.make("Pendulum-v1", max_episode_steps=20)
    env = gym.wrappers.TransformAction(pendulum, lambda action: action["gear"] * action["pedal"], actions)
    x = keras.Input((3,))
    state = keras.Input((3,))
    memory = keras.layers.Dense(3, "tanh")(keras.layers.Concatenate()([x, state]))
    parts = {"gear": keras.layers.Dense(3)(memory), "pedal": keras.layers.Dense(1)(memory)}
    return env, nbr.Hybrid(keras.Model([x, state], [parts, memory]), state=np.zeros(3))


KINDS = {
    "function": lambda: ("CartPole-v1", lambda observations: (observations[:, 2] > 0).astype(int)),
    "masked table": lambda: (
        gym.spec("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"),
        nbr.EpsilonGreedy(np.zeros((500, 6)), epsilon=0.5, mask="action_mask"),
    ),
    "recurrent hybrid": recurrent_hybrid,
    "compiled": lambda: (nbr.compiled("CartPole-v1"), linear()),
    "batched": lambda: (nbr.Batched(lambda n: gym.make_vec("CartPole-v1", n)), linear()),
    "board game": lambda: (nbr.TurnBased("classic/tictactoe_v3"), nbr.Random(mask="action_mask")),
    "many agents": lambda: (nbr.MultiAgent("mpe/simple_spread_v4"), None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_pool_is_shown_playing_its_own_episodes(kind):
    with watched(*KINDS[kind](), envs=3) as (pool, viewer):
        for glimpse in assert_same_games(pool, viewer):
            assert glimpse.scene.note == ""
            assert pixels(glimpse).std() > 5


def test_it_has_the_pools_statistics_and_shows_the_score_beneath_scaled_rewards():
    policy = linear()
    policy.set_flat(4 * np.arange(len(policy.get_flat())) % 7 - 3)
    with watched(scaled, policy) as (pool, viewer):
        before = pool.episodes(3, seed=3, deterministic=True).lengths
        pool.collect(200)
        seen = assert_same_games(pool, viewer, deterministic=True)
        assert [each.score for each in seen] == [each.steps for each in seen] != before.tolist()


def test_an_endless_episode_keeps_the_envs_time_and_follows_each_change_and_policy():
    with watched(Dial, lambda observations: np.zeros(len(observations["at"]), int)) as (pool, viewer):
        pool.set_attr("pay", 3.0)
        assert viewer.play(0).steps == 0
        glimpse = viewer.play(0.55)
        assert (glimpse.steps, glimpse.score) == (5, 15)
        assert "can't render" in glimpse.scene.note and "0.000" in glimpse.scene.text
        pool.call_everywhere("double")
        pool.policy = lambda observations: np.ones(len(observations["at"]), int)
        glimpse = viewer.play(0.2)
        assert (glimpse.number, glimpse.steps, glimpse.score) == (0, 7, 27)
        assert "1.000" in glimpse.scene.text
        assert viewer.play(0, starts_anew=True).number == 1
        assert viewer.play(0.15).score == 6
        pool.set_attr("delay", 0.06)
        assert viewer.play(100).steps < 5 and viewer.latest.is_slow


def test_it_writes_to_no_log_of_the_envs(tmp_path):
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    path = tmp_path / "run.monitor.csv"

    def make():
        env = gym.make("CartPole-v1", render_mode="rgb_array")
        return monitor.Monitor(gym.wrappers.TimeLimit(env, 5), str(path))

    with nbr.RolloutPool(make, num_envs=1, seed=0, backend="inline") as pool:
        pool.collect(20)
        log = path.read_text()
        with contextlib.closing(PoolFollower(pool._core, 1)) as follower:
            Viewer(follower, 1).finish(2)
        assert path.read_text() == log and log.count("\n") == 6


def test_frames_that_cost_more_come_more_seldom_while_the_pool_trains(monkeypatch):
    monkeypatch.setattr("nbrollout.runtime.resources.cpus", lambda: 2)
    glimpse = Glimpse(Scene("", (), "", "", ""), 0, 0, 0.0, False)

    def settled(cost, *, is_pool_busy):
        pacer = Pacer()
        for frame in range(60):
            glimpses = Glimpses([glimpse], 0.0, False, frame == 0, 5 + frame * cost)
            seconds = pacer.seconds_per_frame(glimpses, 0.0, is_pool_busy=is_pool_busy)
        return seconds

    assert settled(0.001, is_pool_busy=True) == settled(0.02, is_pool_busy=False) == 1 / 30
    assert settled(0.02, is_pool_busy=True) == pytest.approx(0.2, rel=0.01)
