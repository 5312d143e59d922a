import io
import json
import os
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from learn_envs import Sampled

import nbrollout as nbr

BOX = spaces.Box(-1, 1, (2,))
SPACES = {
    "float16": spaces.Box(-1, 1, (2, 3), np.float16),
    "start": spaces.Discrete(3, start=-1),
    "nested": spaces.Tuple([spaces.Dict({"a/b": BOX, "n": spaces.MultiDiscrete([2, 3])}), spaces.MultiBinary(2)]),
    "text": spaces.Text(5, min_length=0, charset='a"\\é\0\n'),
    "graph": spaces.Graph(BOX, spaces.Discrete(3)),
    "bare graph": spaces.Graph(BOX, None),
    "sequence": spaces.Sequence(spaces.Dict({"x": BOX, "word": spaces.Text(3)})),
    "stacked": spaces.Sequence(BOX, stack=True),
    "one of": spaces.OneOf([BOX, spaces.Discrete(2)]),
}


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, nbr.Episode):
        assert_same(
            *(vars(each) | {"frames": None if each.frames is None else np.asarray(each.frames)} for each in (a, b))
        )
    elif isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, list | tuple | nbr.Episodes) or (isinstance(a, np.ndarray) and a.dtype == object):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(a, b, strict=True)


def pool_of(space, **options):
    return nbr.RolloutPool(Sampled(space, space), num_envs=2, seed=0, backend="inline", **options)


def written_by_hand():
    """What format_1.zip holds. Neither may ever change."""
    graph = spaces.GraphInstance(np.ones((2, 1), "f4"), None, None)
    ragged = ["é\0", graph, (np.int64(1), [float("inf"), {3: None}])]
    observations = {"x": np.arange(6, dtype="f2").reshape(3, 2), "y": (np.fromiter(ragged, object),)}
    frames = np.arange(36, dtype="u1").reshape(3, 2, 2, 3)
    return nbr.Episodes(
        [
            nbr.Episode(observations, np.array([-1, 1]), np.array([0.5, 2.0]), True, False, 7, frames, 50.0),
            nbr.Episode(np.array([0, 1]), np.array([[0.25]], "f4"), np.array([-1.0]), False, True, 8),
        ]
    )


@pytest.fixture
def saved(tmp_path):
    written_by_hand().save(path := tmp_path / "episodes.zip")
    return path


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for each, content in members.items():
            archive.writestr(each, change(content) if each == name else content)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.integers(1, 9), st.integers(1, 3), st.floats(0, 1), st.floats(0, 1), st.integers(0, 999))
def test_gae_equals_the_sum_that_defines_it(steps, envs, gamma, lam, seed):
    rng = np.random.default_rng(seed)
    rewards, values, following = rng.normal(size=(3, steps, envs))
    terminated, truncated = rng.random((2, steps, envs)) < 0.25
    expected = np.zeros((steps, envs))
    for t, n in np.ndindex(steps, envs):
        for k in range(t, steps):
            delta = rewards[k, n] + (0 if terminated[k, n] else gamma * following[k, n]) - values[k, n]
            expected[t, n] += (gamma * lam) ** (k - t) * delta
            if terminated[k, n] or truncated[k, n]:
                break
    np.testing.assert_allclose(
        nbr.gae(rewards, values, following, terminated, truncated, gamma, lam), expected, atol=1e-9
    )


def test_gae_cuts_at_a_gap_and_ignores_the_value_after_a_termination():
    found = nbr.gae([1, 1, 1], [0, 0, 0], [10, 0, np.nan], [0, 0, 1], [0, 0, 0], 0.5, 1, first=[1, 1, 0])
    assert found.tolist() == [6, 1.5, 1]


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_gae_keeps_a_reward_that_is_not_finite_out_of_the_episode_before(odd):
    found = nbr.gae([1, 1, 1, odd], [0] * 4, [0] * 4, [0, 1, 0, 0], [0] * 4, 0.5, 1)
    np.testing.assert_array_equal(found, [1.5, 1, odd, odd])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("lam", "before"), [(0.5, np.inf), (0, 0)])
def test_gae_carries_an_infinite_reward_back_through_a_long_episode(lam, before):
    zeros = np.zeros(2500)
    found = nbr.gae([*zeros[1:], np.inf], zeros, zeros, zeros, zeros, 0.9, lam)
    assert found.tolist() == [before] * 2499 + [np.inf]


def test_gae_refuses_unequal_shapes_and_a_bad_gamma():
    right = np.zeros((3, 2))
    with pytest.raises(ValueError, match=r"values has shape \(3, 2, 1\), but rewards has shape \(3, 2\)"):
        nbr.gae(right, right[..., None], right, right, right)
    with pytest.raises(ValueError, match="gamma"):
        nbr.gae(right, right, right, right, right, gamma=99)


def test_flatten_gives_a_copy_with_a_row_per_transition():
    def policy(observations):
        extras = {"first": np.full(len(observations[1]), 5), "guess": observations[1]}
        return observations, extras

    with pool_of(SPACES["nested"], policy=policy) as pool:
        batch = pool.collect(4)
    rows = batch.flatten(order=np.arange(8).reshape(4, 2))
    assert rows["order"].tolist() == list(range(8))
    assert_same(rows["next_observations"][0]["n"][5], batch.next_observations[0]["n"][2, 1])
    assert_same(rows["guess"], rows["observations"][1])
    assert rows["first"].dtype == bool and rows["extras_first"].tolist() == [5] * 8
    rows["rewards"][:] = 99
    assert batch.rewards.max() < 99
    with pytest.raises(ValueError, match=r"order has shape \(2, 4\).*\(4, 2\)"):
        batch.flatten(order=np.zeros((2, 4)))


@pytest.mark.slow
def test_a_dataset_gives_each_transition_once_in_a_seeded_order():
    with pool_of(spaces.Dict({"word": spaces.Text(3), "rest": SPACES["nested"]})) as pool:
        batch = pool.collect(5)
    order, rows = np.arange(10).reshape(5, 2), batch.flatten()
    passes = [list(batch.to_dataset(4, shuffle=True, seed=1, order=order).as_numpy_iterator()) for _ in range(2)]
    seen, again = (np.concatenate([each["order"] for each in one]).tolist() for one in passes)
    assert seen == again != sorted(seen) == list(range(10))
    assert [len(each["rewards"]) for each in passes[0]] == [4, 4, 2]
    assert_same(passes[0][0]["actions"]["rest"][0]["a/b"], rows["actions"]["rest"][0]["a/b"][seen[:4]])
    assert (
        next(batch.to_dataset().as_numpy_iterator())["observations"]["word"].decode() == rows["observations"]["word"][0]
    )
    with pool_of(SPACES["graph"]) as pool, pytest.raises(ValueError, match="observations holds objects"):
        pool.collect(2).to_dataset()


def test_tables_have_a_row_per_episode_or_per_step():
    pytest.importorskip("pandas")
    image = spaces.Box(0, 255, (30, 30), np.uint8)
    with pool_of(spaces.Dict({"x": BOX, "word": spaces.Text(3), "image": image})) as pool:
        episodes = pool.episodes(2)
    table = episodes.to_dataframe()
    assert table["return"].tolist() == episodes.returns.tolist()
    assert table["seed"].tolist() == [each.seed for each in episodes]
    steps = episodes.to_dataframe(steps=True)
    assert steps["terminated"].tolist() == [False, False, True] * 2
    assert steps.groupby("episode")["reward"].sum().tolist() == pytest.approx(episodes.returns)
    assert steps["next_observation['x'][1]"][5] == episodes[1].observations["x"][3, 1]
    assert steps["action['word']"][3] == episodes[1].actions["word"][0]
    assert_same(steps["observation['image']"][1], episodes[0].observations["image"][1])
    assert len(episodes[:0].to_dataframe()) == len(episodes[:0].to_dataframe(steps=True)) == 0


@pytest.mark.parametrize("name", SPACES)
def test_episodes_come_back_as_they_were_saved(name, tmp_path):
    with pool_of(SPACES[name]) as pool:
        episodes = pool.episodes(3)
    episodes.save(str(tmp_path / "any name"))
    assert_same(nbr.Episodes.load(tmp_path / "any name"), episodes)
    assert os.listdir(tmp_path) == ["any name"]


@pytest.mark.slow
def test_rendered_frames_are_saved(tmp_path):
    pytest.importorskip("pygame")
    with nbr.RolloutPool(gym.spec("CartPole-v1"), num_envs=1, backend="inline") as pool:
        episodes = pool.episodes(1, max_steps=3, render=True)
    episodes.save(tmp_path / "film.zip")
    assert_same(nbr.Episodes.load(tmp_path / "film.zip"), episodes)
    assert (tmp_path / "film.zip").stat().st_size < episodes[0].frames.nbytes / 20


def test_no_episodes_can_be_saved(tmp_path):
    nbr.Episodes([]).save(tmp_path / "none.zip")
    assert len(nbr.Episodes.load(tmp_path / "none.zip")) == 0


def test_a_file_of_format_1_still_loads():
    assert_same(nbr.Episodes.load(Path(__file__).with_name("format_1.zip")), written_by_hand())


def test_no_cut_or_changed_byte_gives_wrong_data(saved):
    whole = saved.read_bytes()
    for size in range(43, len(whole), 37):
        saved.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="damaged or was cut short"):
            nbr.Episodes.load(saved)
    refused = 0
    for at in range(0, len(whole), 5):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            loaded = nbr.Episodes.load(saved)
        except ValueError as error:
            refused += "episodes.zip" in str(error)
        else:  # Zip repeats some fields, and reads only one copy.
            assert_same(loaded, written_by_hand())
    assert refused > len(whole) / 15


def test_foreign_empty_missing_and_newer_files_are_told_apart(saved, tmp_path):
    np.savez(tmp_path / "arrays.npz", x=np.ones(3))
    (tmp_path / "text.csv").write_text("episode,return\n0,1\n")
    (tmp_path / "empty").touch()
    for name, text in {"arrays.npz": "not a file of", "text.csv": "not a file of", "empty": "is empty"}.items():
        with pytest.raises(ValueError, match=text):
            nbr.Episodes.load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        nbr.Episodes.load(tmp_path / "missing")
    rewrite(saved, "manifest.json", lambda text: json.dumps(json.loads(text) | {"version": 99}))
    with pytest.raises(ValueError, match=r"format 99, from a newer nbrollout.*--upgrade"):
        nbr.Episodes.load(saved)


def test_a_pickled_array_in_a_file_is_not_unpickled(saved, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.save(pickled := io.BytesIO(), np.array([MakesFolder()]))
    rewrite(saved, "0.npy", lambda _: pickled.getvalue())
    with pytest.raises(ValueError, match="damaged"):
        nbr.Episodes.load(saved)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("fault", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_no_other(saved, monkeypatch, fault):
    def fail(*args, **options):
        raise fault

    before = saved.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(type(fault)):
        written_by_hand()[1:].save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_save_names_what_it_cannot_store_and_where_it_cannot_write(tmp_path):
    episodes = written_by_hand()
    with pytest.raises(FileNotFoundError, match="no folder"):
        episodes.save(tmp_path / "absent" / "episodes.zip")
    with pytest.raises(IsADirectoryError, match="name of a file"):
        episodes.save(tmp_path)
    episodes[1].actions = np.array([object()])
    with pytest.raises(TypeError, match="Episode 1's actions holds an? object"):
        episodes.save(tmp_path / "episodes.zip")
    assert not list(tmp_path.iterdir())
