"""`play` with no browser: its episodes against a plain loop and a pool, its keys, and its worker's life."""

import gc
import os
import re
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from support.kernel import IMPORTS, Kernel
from support.waiting import is_running, until

import nbrollout as nbr
from nbrollout.core.spaces import FlatSpace, map_nested
from nbrollout.playing import controls, session
from nbrollout.playing.actions import KeyMap, checked_action, key_names
from nbrollout.playing.worker import EnvFacts
from nbrollout.rollout.episodes.scene import Camera

slow = pytest.mark.slow
MIXED = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    pedals=spaces.Tuple([spaces.Box(-0.4, 0.4, (2,)), spaces.MultiBinary(2)]),
    say=spaces.Text(5),
    turn=spaces.MultiDiscrete([3, 20], start=[1, 0]),
)


def make_walk():
    class Walk(gym.Env):
        """It reuses its observation's array, counts its resets, and has its mask in a method."""

        observation_space = spaces.Box(-99, 99, (2,))
        action_space = spaces.Discrete(4, start=-1)
        resets = 0

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.resets += 1
            self.at = np.array([0, self.resets + self.np_random.random()], np.float32)
            return self.at, {}

        def action_masks(self):
            return [self.at[0] > 0, True, True, True]

        def step(self, action):
            if action == 0 and self.at[0] == 1:
                os._exit(3)
            self.at[0] += action
            reward = 1 / int(self.at[0])
            return self.at, reward, bool(self.at[0] > 3), False, {"at": self.at}

    return Walk()


def facts(space, names=None, game=""):
    return EnvFacts("env", spaces.Discrete(1), space, names, None, game)


def finish(game, choose):
    """Plays one game from code, and returns what `reset` and each `step` gave."""
    given = [game.reset()]
    while len(given) == 1 or not (given[-1][2] or given[-1][3]):
        given.append(game.step(choose(given[-1][0], given[-1][-1])))
    return given


def assert_replays(episode, env):
    observation, _ = env.reset(seed=episode.seed)
    for t in range(len(episode) + 1):
        np.testing.assert_equal(observation, map_nested(lambda part, t=t: part[t], episode.observations))
        if episode.frames is not None and t in (0, len(episode)):
            np.testing.assert_array_equal(env.render(), episode.frames[t])
        if t < len(episode):
            observation, reward, terminated, truncated, _ = env.step(map_nested(lambda a, t=t: a[t], episode.actions))
            assert reward == episode.rewards[t]
            assert (terminated or truncated) == (t == len(episode) - 1)
    assert (terminated, truncated) == (episode.terminated, episode.truncated)


def workers():
    return [each for each in psutil.Process().children() if is_running(each) and "serve" in each.cmdline()]


@slow
def test_played_games_replay_from_their_seeds_and_can_be_saved_and_inspected(tmp_path):
    np.random.seed(1)
    rng = np.random.default_rng(0)
    with nbr.play("CartPole-v1", seed=np.int64(5)) as game:
        given = finish(game, lambda *_: rng.integers(2))
        game.step(0)
        finish(game, lambda *_: 1)
    assert np.random.random() == np.random.RandomState(1).random()
    with pytest.raises(RuntimeError, match="closed"):
        game.step(0)
    game.episodes.save(tmp_path / "mine.zip")
    loaded = nbr.Episodes.load(tmp_path / "mine.zip")
    with nbr.RolloutPool("CartPole-v1", num_envs=1, backend="inline") as pool:
        seeds = [each.seed for each in pool.episodes(3, seed=5)]
    assert [each.seed for each in loaded] == [seeds[0], seeds[2]], "the game that was left is not kept"
    np.testing.assert_array_equal(loaded[0].observations, [each[0] for each in given])
    for episode in loaded:
        assert len(episode.frames) == len(episode.infos) == len(episode) + 1
        assert_replays(episode, gym.make("CartPole-v1", render_mode="rgb_array"))
    assert loaded[0].inspect()._repr_html_().count("data:image/") > 1


@slow
def test_played_games_can_be_cloned():
    keras = pytest.importorskip("keras")
    with nbr.play("CartPole-v1", seed=0) as game:
        for _ in range(3):
            finish(game, lambda observation, _: int(observation[2] > 0))
    keras.utils.set_random_seed(0)
    policy = nbr.Categorical(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]), normalize=nbr.RunningNorm())
    with nbr.RolloutPool("CartPole-v1", policy, num_envs=1, backend="inline", engine="tensorflow", seed=0) as pool:
        nbr.learn.clone(pool, game.episodes, epochs=5, learning_rate=0.05, jit_compile=False, progress=False)
    played = game.episodes.flatten()
    assert (policy(played["observations"], deterministic=True) == played["actions"]).mean() > 0.9


@slow
def test_an_instance_is_copied_and_renders_without_a_window_and_a_box_is_clipped():
    env = gym.make("Pendulum-v1", max_episode_steps=3, render_mode="human")
    with nbr.play(env) as game:
        finish(game, lambda *_: [7.5])
    assert env.render_mode == "human" and env.unwrapped.screen is None and not hasattr(env.unwrapped, "state")
    assert game.episodes[0].actions.tolist() == [[2.0]] * 3 and game.episodes[0].frames.shape == (4, 500, 500, 3)
    assert_replays(game.episodes[0], gym.make("Pendulum-v1", max_episode_steps=3, render_mode="rgb_array"))


@slow
def test_a_compiled_env_is_played_with_its_mask_and_gymnasiums_names():
    with nbr.play(nbr.compiled("Taxi-v4", max_episode_steps=3)) as game:
        assert game._session.facts.action_names[4] == "pick up"
        with pytest.raises(ValueError, match="The action 5 is illegal now"):
            game.step(5)
        finish(game, lambda _, info: info["action_mask"].argmax())
    (episode,) = game.episodes
    np.testing.assert_array_equal(episode.extras["mask"], [info["action_mask"] for info in episode.infos[:-1]])
    assert_replays(episode, gym.make("Taxi-v4", max_episode_steps=3, render_mode="rgb_array"))


@slow
def test_errors_and_crashes_cost_only_the_game_under_way_and_every_game_has_a_new_env():
    with nbr.play(make_walk) as game:
        for action, message in [
            (-1, r"illegal now.*\[0, 1, 2\]"),
            (3, "outside"),
            (0.5, "can't hold"),
            ("a", "numbers"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                game.step(action)
        finish(game, lambda *_: 2)
        with pytest.raises(nbr.WorkerError, match=r"The env raised at step 0 (.|\n)*reward = 1 / int") as raised:
            game.step(0)
        assert isinstance(raised.value.__cause__, ZeroDivisionError) and "pool" not in str(raised.value)
        game.step(1)
        with pytest.raises(nbr.WorkerDied):
            game.step(0)
        finish(game, lambda *_: 1)
    assert game.episodes.lengths.tolist() == [2, 4]
    assert [info["at"][0] for info in game.episodes[1].infos[1:]] == [1, 2, 3, 4]
    assert game.episodes[0].extras["mask"].tolist() == [[False, True, True, True], [True] * 4]
    for episode in game.episodes:
        assert episode.frames is None
        assert_replays(episode, make_walk())


@slow
def test_a_game_with_lives_and_scaled_rewards_is_the_episode_that_a_pool_gives():

    class Lives(gym.Wrapper):
        is_over = True

        def reset(self, **options):
            if self.is_over or options.get("seed") is not None:
                self.last = self.env.reset(**options)
            return self.last

        def step(self, action):
            observation, reward, self.is_over, truncated, info = self.env.step(action)
            self.last = observation, {}
            return observation, reward / 4, True, truncated, info

    def make():
        return Lives(gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")))

    with nbr.play(make, seed=0) as game:
        finish(game, lambda *_: 1)
    with nbr.RolloutPool(make, nbr.Unbatched(lambda _: 1), num_envs=1, backend="inline") as pool:
        expected = pool.episodes(1, seed=0)
    assert game.episodes.returns == expected.returns == 4 * expected[0].rewards.sum() > 5
    np.testing.assert_equal(game.episodes.flatten(), expected.flatten())
    assert len(game.episodes[0].frames) == len(expected[0]) + 1, "a factory's env is made to render too"


@slow
def test_a_turn_based_game_says_who_won():
    pytest.importorskip("pettingzoo")

    def first_free(observation):
        return observation["action_mask"].argmax()

    env = nbr.TurnBased("classic/tictactoe_v3", first_free, seat=1)
    with nbr.play(env) as game:
        with pytest.raises(ValueError, match="The action 0 is illegal"):
            game.step(0)
        for action in [8, 7, *(1, 4, 7), *(1, 4, 6, 8)]:
            game.step(action)
    assert [outcome for _, outcome in game._session.finished] == ["You lost", "You won", "A draw"]
    assert game.episodes.returns.tolist() == [-1, 1, 0] and env.render_mode is None
    assert_replays(
        game.episodes[1],
        nbr.TurnBased("classic/tictactoe_v3", first_free, seat=1)._with_options({"render_mode": "rgb_array"}),
    )


@slow
def test_an_env_whose_rendering_aborts_is_played_without_it_and_aborts_only_once(capsys):
    class Aborts(gym.Wrapper):
        def render(self):
            print("no driver", flush=True)
            os._exit(1)

    with nbr.play(lambda: Aborts(gym.make("CartPole-v1"))) as game:
        for _ in range(2):
            finish(game, lambda *_: 0)
    assert [each.frames for each in game.episodes] == [None, None] and capsys.readouterr().out.count("no driver") == 1
    assert game._session.why_unrendered == "Rendering crashed this env, so its observation is shown."


@slow
def test_a_game_can_be_played_while_a_background_run_trains():
    with nbr.RolloutPool("CartPole-v1", nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0)), num_workers=1) as pool:
        job = nbr.learn.start(nbr.learn.cem, pool, generations=10**6, progress=False)
        with nbr.play("CartPole-v1") as game:
            until(lambda: job.history)
            finish(game, lambda *_: 0)
        assert not job.done()
        job.stop()
        job.result(30)
    assert_replays(game.episodes[0], gym.make("CartPole-v1", render_mode="rgb_array"))


@slow
def test_short_memory_costs_the_frames_first_and_then_ends_an_endless_game(monkeypatch):
    monkeypatch.setattr(session, "_SHARE_OF_FREE_MEMORY", 20_000 / session.resources.memory().free)
    with nbr.play("MountainCar-v0") as game:
        finish(game, lambda *_: 1)
    (episode,) = game.episodes
    assert episode.truncated and 5 < len(episode) < 100 and episode.frames is None
    assert "no frames" in game._session.position.scene.note and game._session.position.outcome == "Out of memory"


@slow
def test_a_dropped_or_refused_game_leaves_no_worker_or_thread():
    before = set(workers()), set(threading.enumerate())
    with pytest.raises(ValueError, match=r"The action for 'a' holds 2, which is outside Discrete\(2\)"):
        nbr.play("CartPole-v1", keys={"a": 2})
    gc.disable()
    try:
        nbr.play(make_walk).step(1)
    finally:
        gc.enable()
    until(lambda: set(workers()) <= before[0] and set(threading.enumerate()) <= before[1], seconds=10)


@slow
def test_running_the_cell_again_ends_the_old_game_and_keeps_its_episodes():
    cell = "game = nbr.play('FrozenLake-v1'); games.append(game); game"
    with Kernel() as kernel:
        kernel.run(f"{IMPORTS}\ngames = []")
        shown = kernel.run(cell)
        assert sum("application/vnd.jupyter.widget-view+json" in each for each in shown.displays) == 1
        moves = kernel.run("while len(game.episodes) < 3: game.step(1)")
        assert "Finished games: 3" in moves.displays[-1]["text/html"]
        threads = kernel.value("threading.active_count()")
        (old,) = kernel.descendants()
        kernel.run(cell)
        assert not is_running(old) and len(kernel.descendants()) == 1
        assert kernel.value("threading.active_count()") <= threads
        assert kernel.value("[len(each.episodes) for each in games], 'tensorflow' in sys.modules") == [[3, 0], False]
        (new,) = kernel.descendants()
        kernel.restart()
        until(lambda: not is_running(new), seconds=10)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (["CartPole-v1"], {}, "not a list"),
        (nbr.Batched(print), {}, "not a Batched"),
        (nbr.MultiAgent(print), {}, "MultiAgent.*TurnBased"),
        ("CartPole-v1", {"keys": {"up": 1}}, "Did you mean 'ArrowUp'"),
        ("CartPole-v1", {"keys": {"Tab": 1}}, "Tab leaves the game"),
        ("CartPole-v1", {"keys": {1: 1}}, "as text"),
        ("CartPole-v1", {"keys": {"a": 1, "A": 0}}, "twice"),
        ("CartPole-v1", {"keys": ["a", "d"]}, "must be a dict"),
        ("CartPole-v1", {"fps": 0}, "fps must be"),
    ],
)
def test_what_cannot_be_played_is_refused_by_name(env, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nbr.play(env, **settings)


CAR = spaces.Box(np.float32([-1, 0]), np.float32([1, 1]))
CAR_KEYS = {"a": [-1, 0], "d": [1, 0], "w": [0, 1]}


@pytest.mark.parametrize(
    ("env", "keys", "held", "expected"),
    [
        (facts(spaces.Discrete(3)), {"a": 0, "d": 2}, [], 1),
        (facts(spaces.Discrete(3, start=-1)), {"a": -1, "d": 1}, [], 0),
        (facts(spaces.Discrete(3), ["left", "NOOP", "right"]), {"d": 2}, [], 1),
        (facts(spaces.Discrete(3)), {"d": 2}, [], None),
        (facts(spaces.Discrete(2)), {"a": 0, "d": 1}, [], None),
        (facts(spaces.Discrete(3), game="nim"), {"a": 0, "d": 2}, [], None),
        (facts(spaces.Discrete(3)), {"a": 0, "d": 2, None: None}, [], None),
        (facts(spaces.Discrete(3)), {"d": 2, None: 0}, [], 0),
        (facts(spaces.Discrete(3)), {"A": 0, " ": 2}, ["Space", "a"], 0),
        (facts(spaces.Discrete(3)), {"a": 0, "d": 2}, ["a", "d"], 2),
        (facts(spaces.Discrete(4)), {"a": 0, "d": 2, ("d", "a"): 3}, ["a", "d"], 3),
        (facts(CAR), CAR_KEYS, [], [0, 0]),
        (facts(CAR), CAR_KEYS, ["w", "d", "a"], [-1, 1]),
        (facts(spaces.Box(1, 2)), {"a": 2}, [], [1]),
        (facts(spaces.MultiBinary(2)), {"a": [1, 0], "b": [0, 1]}, ["a", "b"], [1, 1]),
    ],
)
def test_held_keys_give_the_action_that_a_player_expects(env, keys, held, expected):
    first = next(KeyMap(key_names(keys), env).candidates(held), None)
    assert (first and first[0][0].tolist()) == expected


@pytest.mark.parametrize("action", [[2, 0], [0], [np.nan, 0]])
def test_a_keys_action_must_lie_in_its_box(action):
    with pytest.raises(ValueError, match="The action for 'a'"):
        KeyMap(key_names({"a": action}), facts(CAR))


def test_the_fields_of_a_nested_space_make_up_an_action_of_it():
    fields = controls.layout(facts(MIXED), None, 30)["fields"]
    assert [(field["label"], field["kind"], field.get("low"), field.get("high")) for field in fields] == [
        ("gear", "choice", -1, 1),
        ("pedals.0[0]", "slider", -0.4, 0.4),
        ("pedals.0[1]", "slider", -0.4, 0.4),
        ("pedals.1[0]", "choice", 0, 1),
        ("pedals.1[1]", "choice", 0, 1),
        ("say", "text", None, None),
        ("turn[0]", "choice", 1, 3),
        ("turn[1]", "slider", 0, 19),
    ]
    space = FlatSpace(MIXED)
    parts = checked_action(space, controls.action_from(space, [-1, 0.25, 0, 1, 0, "hi", 3, 19]), "The action")
    action = space.nest([part[0] for part in parts])
    assert action in MIXED
    np.testing.assert_equal(action, {"gear": -1, "pedals": ([0.25, 0], [1, 0]), "say": "hi", "turn": [3, 19]})


def test_an_env_without_pictures_shows_its_text_or_its_observation():
    lake = gym.make("FrozenLake-v1", render_mode="ansi")
    scene = Camera(lake, may_render=True).scene(*lake.reset())
    assert re.search(r"background-color[^>]*>S</span>FFF", scene.text) and not scene.note

    class Broken(gym.Env):
        render_mode = "rgb_array"

        def render(self):
            return 1 / 0

    scene = Camera(Broken(), may_render=True).scene({"pixels": np.zeros((32, 48, 3), np.uint8)}, {})
    assert scene.picture.startswith("data:image/png") and scene.size == (32, 48)
    assert "ZeroDivisionError" in scene.note and "return 1 / 0" in scene.note and "\n" not in scene.note
