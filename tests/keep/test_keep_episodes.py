"""Episodes' infos, extras and options, `env_kwargs=`, and what episodes can be turned into."""

import collections
import dataclasses
import enum
import functools
import json
import os
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from kept_policies import BOX, NESTED, Sampled, make_head, pool_for
from samples import record

import nbrollout as nbr
from nbrollout.core.spaces import map_nested
from nbrollout.rollout.episodes import runner as episode_runner


class Walk(gym.Env):
    """Walks from `options["start"]` to `goal`. It reuses one info dict, and the list and the array in it."""

    observation_space, action_space = spaces.Box(0, 1000, (1,)), spaces.Discrete(2)

    def __init__(self, goal=3, more=dict):
        self.goal, self.more, self.info = goal, more, {"path": [], "square": np.zeros(1)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = options.pop("start") if options else 0
        self.info["path"].clear()
        return np.float32([self.position]), {"start": self.position}

    def step(self, action):
        self.position += 1
        self.info["path"].append(self.position)
        self.info["square"][0], self.info["half"] = self.position**2, np.float32(self.position / 2)
        return np.float32([self.position]), 1.0, self.position == self.goal, False, self.info | self.more()


def inline(env, policy=None, **options):
    return nbr.RolloutPool(env, policy, **{"backend": "inline", "seed": 0, "num_envs": 2, **options})


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, nbr.Episode):
        assert_same(vars(a), vars(b))
    elif isinstance(a, dict):
        assert a.keys() == b.keys()
        assert_same(list(a.values()), [b[key] for key in a])
    elif isinstance(a, list | tuple | nbr.Episodes):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(a, b, strict=True)


def replay(env, episode, **options):
    return [env.reset(seed=episode.seed, **options)[1], *[env.step(action)[4] for action in episode.actions]]


@pytest.mark.parametrize("backend", ["inline", "spawn"])
@pytest.mark.slow
def test_infos_are_the_reset_s_and_then_each_step_s_as_they_were(backend):
    with inline(Walk, backend=backend, env_kwargs={"goal": 300}) as pool:
        for episode in pool.episodes(3, options={"start": 1}):
            assert len(episode.infos) == 300 and episode.infos[0] == {"start": 1}
            for position, info in enumerate(episode.infos[1:], 2):
                path, square = list(range(2, position + 1)), np.float64([position**2])
                assert_same(info, {"path": path, "square": square, "half": np.float32(position / 2)})


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_a_real_env_s_infos_match_a_replay(mode):
    batched = nbr.Batched(lambda n: gym.make_vec("Taxi-v4", n, "sync", {"autoreset_mode": mode}))
    with inline("Taxi-v4" if mode is None else batched) as pool:
        for episode in pool.episodes(2):
            for ours, theirs in zip(episode.infos, replay(gym.make("Taxi-v4"), episode), strict=True):
                assert ours.keys() == theirs.keys() and (ours["action_mask"] == theirs["action_mask"]).all()


@pytest.mark.parametrize("name", ["numpy", pytest.param("recurrent", marks=pytest.mark.slow)])
def test_extras_are_those_of_a_batch_whatever_the_blocks(name, monkeypatch):
    head = make_head(name)
    with pool_for(name, head) as pool:
        whole = pool.episodes(4, seed=0)
        monkeypatch.setattr(episode_runner, "_BLOCK_STEPS", 2)
        assert_same(pool.episodes(4, seed=0), whole)
        assert whole.flatten().keys() == pool.collect(1).flatten().keys()
    rows = whole.flatten()
    if name == "recurrent":
        expected = head.log_prob(rows["observations"], rows["actions"], rows["state"])
        np.testing.assert_allclose(rows["log_probs"], expected, atol=1e-5)
    else:
        np.testing.assert_allclose(rows["values"], head.critic(rows["observations"])[:, 0])
        np.testing.assert_allclose(rows["next_values"], head.critic(rows["next_observations"])[:, 0])


def test_sets_in_infos_and_extras_are_kept_in_a_file(tmp_path):
    def policy(observations):
        return np.zeros(len(observations), int), {"seen": observations, "sets": np.array([{1}] * len(observations))}

    with inline(Walk, policy, env_kwargs={"more": lambda: {"set": {1}}}) as pool:
        episodes = pool.episodes(2)
    assert episodes[0].infos[1].keys() == {"path", "square", "half", "set"}
    episodes.save(tmp_path / "episodes.zip")
    assert_same(nbr.Episodes.load(tmp_path / "episodes.zip"), episodes)


def test_a_file_keeps_each_info_s_type_in_few_members(tmp_path):
    infos = [
        {"int": t, "big": 2**70 * t, "bool": t > 1, "nan": float("nan"), "f2": np.float16(t), "text": str(t), 3: None}
        | {"0d": np.array(t), "mixed": [1, 1.0, True][t % 3], "ragged": np.zeros(t % 2), "nested": {"t": (t,)}}
        for t in range(4)
    ]
    episodes = nbr.Episodes([nbr.Episode(np.zeros(4), np.zeros(3), np.ones(3), True, False, 0, infos=infos)])
    episodes.save(tmp_path / "odd.zip")
    assert_same(nbr.Episodes.load(tmp_path / "odd.zip"), episodes)
    with inline("Taxi-v4") as pool:
        (episodes := pool.episodes(1)).save(tmp_path / "taxi.zip")
    assert_same(nbr.Episodes.load(tmp_path / "taxi.zip"), episodes)
    assert len(np.load(tmp_path / "taxi.zip")) < 12 < len(episodes[0])


def test_a_file_of_format_2_still_loads():
    assert_same(nbr.Episodes.load(Path(record.__file__).with_name("episodes_2.zip")), record.episodes_by_hand())


def test_a_file_of_format_3_still_loads():
    loaded = nbr.Episodes.load(Path(record.__file__).with_name("episodes_3.zip"))
    loaded[2].frames = np.asarray(loaded[2].frames)
    assert_same(loaded, record.episodes_of_format_3())


@pytest.mark.parametrize("damage", [{"height": 10**15}, {"width": -1}, {"height": 1}, {"ends": None}])
def test_frames_that_are_not_what_the_file_says_are_refused(damage, tmp_path):
    sample = zipfile.ZipFile(Path(record.__file__).with_name("episodes_3.zip"))
    with sample, zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        manifest = json.loads(sample.read("manifest.json"))
        manifest["episodes"][2]["frames"] |= damage
        archive.writestr("manifest.json", json.dumps(manifest))
        for name in sample.namelist()[1:]:
            archive.writestr(name, sample.read(name))
    with pytest.raises(ValueError, match="is damaged"):
        nbr.Episodes.load(tmp_path / "a.zip")[2].frames[0]


def one_step(infos):
    return nbr.Episode(np.zeros((2, 4), "f4"), np.zeros(1, int), np.ones(1), True, False, 0, infos=infos)


def test_a_file_keeps_the_data_of_every_info_or_is_not_written(tmp_path):
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return np.float32([1, 2])

    point = dataclasses.make_dataclass("Point", ["x", "side"])(Tensor(), enum.Enum("Side", "LEFT").LEFT)
    info = {"point": point, "trail": collections.deque([1, 2]), "file": Path("a.txt"), "seen": {3}, "raw": b"\0"}
    nbr.Episodes([one_step([{}, info])]).save(path := tmp_path / "episodes.zip")
    expected = info | {"point": {"x": np.float32([1, 2]), "side": "LEFT"}, "trail": [1, 2], "file": "a.txt"}
    with pytest.raises(TypeError, match=r"infos\['body'\] holds a object.*nothing was saved.*remove that key"):
        nbr.Episodes([one_step([{}, {"body": object()}])]).save(path)
    assert_same(nbr.Episodes.load(path)[0].infos, [{}, expected])


def test_episodes_add_up_and_flatten_into_transitions():
    with inline(Walk) as pool, inline("CartPole-v1") as other:
        a, b = pool.episodes(1), pool.episodes(1, max_steps=2)
        with pytest.raises(ValueError, match="different spaces"):
            (a + other.episodes(1)).flatten()
    assert isinstance(a + b, nbr.Episodes) and (a + b).lengths.tolist() == [3, 2] and len(a) == 1
    rows = (a + b).flatten()
    assert rows["observations"].ravel().tolist() == [0, 1, 2, 0, 1]
    assert rows["next_observations"].ravel().tolist() == [1, 2, 3, 1, 2]
    flags = [np.flatnonzero(rows[name]).tolist() for name in ("first", "terminated", "truncated")]
    assert flags == [[0, 3], [2], [4]]
    assert_same(nbr.Episode(**vars(a[0])), a[0])


@pytest.mark.parametrize("is_batched", [False, True])
def test_reset_s_options_hold_for_that_reset_alone(is_batched):
    env = nbr.Batched(functools.partial(gym.make_vec, "CartPole-v1")) if is_batched else "CartPole-v1"
    with inline(env, env_kwargs={"max_episode_steps": 2}) as pool:
        pool.reset(options={"low": 0.125, "high": 0.125})
        batch = pool.collect(3)
        assert (batch.observations[0] == 0.125).all()
        assert is_batched or (np.abs(batch.observations[2]) <= 0.05).all()  # That simulator remembers them itself.
        assert batch.truncated[1].all()
        assert (pool.episodes(2, options={"low": 0.125, "high": 0.125})[1].observations[0] == 0.125).all()
        with pytest.raises(TypeError, match="options must be a dict"):
            pool.reset(options=3)


@pytest.mark.slow
def test_env_kwargs_reach_every_copy_and_mistakes_are_named():
    with inline("Pendulum-v1", env_kwargs={"g": np.float64(1.6)}, backend="spawn", num_workers=1) as pool:
        assert pool.get_attr("g") == (1.6, 1.6)
        episode = pool.episodes(1, max_steps=3, render=True)[0]
    env = gym.make("Pendulum-v1", g=1.6)
    env.reset(seed=episode.seed)
    assert (env.step(episode.actions[0])[0] == episode.observations[1]).all() and gym.spec("Pendulum-v1").kwargs == {}
    with pytest.raises(nbr.WorkerError, match="gravity"):
        inline("Pendulum-v1", env_kwargs={"gravity": 1})
    with pytest.raises(TypeError, match="made already"):
        inline(Walk(), env_kwargs={"goal": 1})
    with pytest.raises(TypeError, match="env_kwargs must be a dict"):
        inline(Walk, env_kwargs=[1])


@pytest.fixture
def minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return pytest.importorskip("minari")


@pytest.mark.slow
def test_minari_opens_the_dataset_and_recovers_the_env(minari, recwarn):
    with inline("Taxi-v4", env_kwargs={"max_episode_steps": 7}) as pool:
        episodes = pool.episodes(3)
    episodes.to_minari("taxi/random-v0", author="a model")
    assert not [each for each in recwarn if each.category is UserWarning]
    dataset = minari.load_dataset("taxi/random-v0")
    assert dataset.total_steps == 21 and dataset.recover_environment().spec.max_episode_steps == 7
    for theirs, ours in zip(dataset, episodes, strict=True):
        assert_same(
            [theirs.observations, theirs.actions, theirs.rewards], [ours.observations, ours.actions, ours.rewards]
        )
        assert theirs.truncations.tolist() == [False] * 6 + [True] and not theirs.terminations.any()
        assert (theirs.infos["action_mask"] == [info["action_mask"] for info in ours.infos]).all()
    assert [each["seed"] for each in dataset.storage.get_episode_metadata(range(3))] == [e.seed for e in episodes]
    for name, text in (("taxi/random-v0", "exists"), ("../outside-v0", "looks like"), ("no version", "looks like")):
        with pytest.raises(ValueError, match=text):
            episodes.to_minari(name)


@pytest.mark.slow
def test_minari_gets_nested_spaces_and_exact_images_from_a_loaded_file(minari, tmp_path):
    space = spaces.Dict({**NESTED, "camera": spaces.Box(0, 255, (40, 40, 3), np.uint8)})
    with inline(Sampled(space, spaces.Tuple([BOX, spaces.Discrete(2)]))) as pool:
        pool.episodes(2).save(tmp_path / "episodes.zip")
    episodes = nbr.Episodes(each for each in nbr.Episodes.load(tmp_path / "episodes.zip"))
    episodes.to_minari("nested-v0")
    theirs = minari.load_dataset("nested-v0")[1]
    map_nested(
        np.testing.assert_array_equal,
        (episodes[1].observations, episodes[1].actions),
        (theirs.observations, theirs.actions),
    )
    by_hand = nbr.Episodes([nbr.Episode(np.zeros((2, 4), "f4"), np.zeros(1, int), np.ones(1), True, False, 0)])
    with pytest.raises(ValueError, match="env="):
        by_hand.to_minari("bare-v0")
    with pytest.raises(gym.error.NameNotFound):
        by_hand.to_minari("bare-v0", env="Nothing-v0")
    assert os.listdir(tmp_path / "minari") == ["nested-v0"]
    assert by_hand.to_minari("bare-v0", env="CartPole-v1").total_steps == 1


@pytest.mark.parametrize("from_a_file", [False, True])
def test_a_minari_dataset_has_the_actions_that_the_env_got_and_replays(minari, tmp_path, from_a_file):
    with inline("MountainCarContinuous-v0", nbr.Gaussian(nbr.NumpyMLP([2, 1], 0))) as pool:
        episodes = pool.episodes(1, max_steps=50)
    if from_a_file:
        episodes.save(tmp_path / "episodes.zip")
        episodes = nbr.Episodes.load(tmp_path / "episodes.zip")
    dataset = episodes.to_minari("car/noisy-v0", **({"env": "MountainCarContinuous-v0"} if from_a_file else {}))
    env = dataset.recover_environment()
    env.reset(seed=episodes[0].seed)
    assert np.abs(episodes[0].actions).max() > 1 and all(action in env.action_space for action in dataset[0].actions)
    assert [env.step(action)[1] for action in dataset[0].actions] == dataset[0].rewards.tolist()


@pytest.mark.parametrize(
    ("entry_point", "kwargs", "recovers"),
    [(Walk, {"goal": 5}, True), (lambda: Walk(5), {}, False), (Walk, {"goal": 5, "more": dict}, False)],
    ids=["class", "lambda", "argument"],
)
def test_minari_takes_an_id_that_was_registered_with_code(minari, monkeypatch, entry_point, kwargs, recovers):
    monkeypatch.setitem(gym.registry, "Walk-v0", gym.envs.registration.EnvSpec("Walk-v0", entry_point, kwargs=kwargs))
    with inline("Walk-v0") as pool:
        pool.episodes(2).to_minari("walk-v0")
    dataset = minari.load_dataset("walk-v0")
    assert dataset.total_steps == 10
    assert dataset.recover_environment().unwrapped.goal == 5 if recovers else dataset.env_spec is None


def test_a_minari_dataset_has_every_info_or_is_not_made(minari):
    first = {"seeds": (1, 2), "path": [], "mode": "walk", 3: None}
    last = {"cost": 0.5, "path": [4], "mode": "rün", 3: {7}, "episode": {"r": 2.5, "l": 1}}
    infos = nbr.Episodes([one_step([first, last])]).to_minari("infos-v0", env="CartPole-v1")[0].infos
    assert [[json.loads(text) for text in infos.pop(key)] for key in ("path", "3")] == [[[], [4]], [None, [7]]]
    assert [text.decode() for text in infos.pop("mode")] == ["walk", "rün"]
    at_reset, at_step = np.array([True, False]), np.array([False, True])
    expected = {"seeds": np.array([[1, 2], [0, 0]]), "_seeds": at_reset, "cost": np.array([np.nan, 0.5])}
    expected |= {"_cost": at_step, "_episode": at_step}
    expected["episode"] = {"r": np.array([np.nan, 2.5]), "l": np.array([0, 1]), "_r": at_step, "_l": at_step}
    assert_same(infos, expected)
    with pytest.raises(TypeError, match=r"can't store infos\['body'\].*remove that key"):
        nbr.Episodes([one_step([{}, {"body": object()}])]).to_minari("other-v0", env="CartPole-v1")
    assert list(minari.list_local_datasets()) == ["infos-v0"]
