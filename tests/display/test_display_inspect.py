"""The numbers and texts of `episode.inspect`, as its page holds them. test_display_player.py has the browser."""

import json
import re

import gymnasium as gym
import numpy as np
import pytest
from games.game_envs import Maze, Relay
from gymnasium import spaces
from keep import kept_policies
from keep.kept_policies import ACTIONS, BOX, Sampled

import nbrollout as nbr
from nbrollout.display import pictures
from nbrollout.display.player import page

SAME = "the same as when played"
OTHER = "differs from when played"


class Page:
    def __init__(self, player):
        self.html = player._repr_html_()
        self.data = json.loads(re.search(r'"application/json">(.*?)</script>', self.html)[1])
        self.markup = self.data["html"]

    def items(self, at, card, view=0):
        return self.data["shown"][at][1][view][card]

    def rows(self, at, card, view=0):
        return {item[1]: item[2] for item in self.items(at, card, view) if item[0] == "row"}

    def marked(self, mark, at, card=0):
        return [item[1] for item in self.items(at, card) if item[0] == "row" and item[4] == mark]


def played(env, policy=None, **options):
    with nbr.RolloutPool(env, policy, num_envs=1, seed=0, backend="inline") as pool:
        return pool.episodes(1, **options)[0]


def mlp(*sizes, seed=0):
    net = nbr.NumpyMLP(sizes, seed=seed)
    head = nbr.Deterministic(net)
    head.set_flat(np.random.default_rng(seed).normal(0, 0.5, head.get_flat().size))
    return net


def chance(text):
    return float(text.rpartition(" ")[2].strip("<>%")) / 100


def test_each_step_shows_what_the_workers_used_and_says_when_the_policy_has_changed(tmp_path):
    policy = nbr.Categorical(mlp(4, 8, 2), critic=mlp(4, 1), normalize=nbr.RunningNorm())
    with nbr.RolloutPool("CartPole-v1", policy, num_envs=1, seed=0, backend="inline") as pool:
        policy.normalize.update(pool.collect(50))
        pool.episodes(1).save(tmp_path / "a.zip")
    (episode,) = nbr.Episodes.load(tmp_path / "a.zip")
    then = policy.frozen()
    policy.set_flat(-policy.get_flat())
    shown = Page(
        episode.inspect({"then": then, "now": policy}, actions=("L", "R"), observations=["x", "v", "a", "w"], gamma=0.9)
    )
    assert re.findall(f"{SAME}|{OTHER}", shown.markup) == [SAME, OTHER]
    for t, action in enumerate(episode.actions):
        used = np.exp(episode.extras["log_probs"][t])
        value = episode.extras["values"][t]
        then_rows, now_rows, record, observation = (shown.rows(t, card) for card in range(4))
        assert shown.marked("taken", t) == ["LR"[action]]
        assert (
            chance(then_rows["LR"[action]]) == pytest.approx(used, abs=1e-3) == chance(record["chance of this action"])
        )
        assert chance(now_rows["R"]) == pytest.approx(policy.probabilities(episode.observations[t])[1], abs=1e-3)
        assert float(then_rows["value"]) == pytest.approx(value, rel=1e-3) == float(record["value"])
        following = sum(0.9**n for n in range(len(episode) - t))
        assert float(then_rows["return that followed"]) == pytest.approx(following, rel=1e-3)
        assert [float(observation[name]) for name in "xvaw"] == pytest.approx(episode.observations[t], rel=1e-3)
    assert "is over: terminated" in shown.items(len(episode), 0)[0][1] and "discounted by 0.9 " in shown.markup


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "multi-discrete", "epsilon", "nested", "recurrent"])
def test_keras_heads_and_their_frozen_copies_give_the_recorded_numbers(name):
    head = kept_policies.make_head(name)
    with kept_policies.pool_for(name, head) as pool:
        episode = pool.episodes(1)[0]
    assert Page(episode.inspect([head, head.frozen()])).markup.count(SAME) == 2
    episode.extras["log_probs"][-1] += 0.05
    assert OTHER in Page(episode.inspect(head)).markup


HYBRID = spaces.Dict(gear=spaces.Discrete(3, start=1), push=ACTIONS, lights=spaces.MultiBinary(2))


@pytest.mark.slow
@pytest.mark.parametrize("is_own_critic", [True, False])
def test_a_recurrent_critic_gets_the_state_of_each_step(is_own_critic):
    from keras import Input, Model, layers

    inputs = [Input((3,)), Input((6,))]
    hidden = layers.Dense(6, "tanh")(layers.Concatenate()(inputs))
    value = layers.Dense(1, name="value")(hidden)
    logits = layers.Dense(4)(hidden)
    net = Model(inputs, [logits, value, hidden] if is_own_critic else [logits, hidden])
    policy = nbr.Categorical(net, critic=net if is_own_critic else Model(inputs, value), state=np.ones(6))
    episode = played(Sampled(BOX, spaces.Discrete(4)), policy)
    shown = Page(episode.inspect([policy, policy.frozen()]))
    assert shown.markup.count(SAME) == 2
    for card in (0, 1):
        values = [float(shown.rows(t, card)["value"]) for t in range(len(episode))]
        assert values == pytest.approx(episode.extras["values"], rel=1e-3)


@pytest.mark.slow
def test_a_hybrid_head_shows_each_part_of_the_action():
    from keras import Input, Model, layers

    x = Input((3,))
    widths = {"gear": 3, "push": 2, "lights": 2}
    policy = nbr.Hybrid(Model(x, {name: layers.Dense(width, name=name)(x) for name, width in widths.items()}))
    episode = played(Sampled(BOX, HYBRID), policy)
    shown = Page(episode.inspect(policy))
    assert SAME in shown.markup
    for t in range(len(episode)):
        taken = [item[1] for item in shown.items(t, 0) if item[0] == "row" and item[4] == "taken"]
        discrete = [episode.actions["gear"][t], *episode.actions["lights"][t]]
        assert sorted(taken) == sorted(["push[0]", "push[1]", *map(str, discrete)])


@pytest.mark.parametrize("kind", [nbr.Gaussian, nbr.SquashedGaussian])
def test_a_gaussian_shows_its_mean_and_spread_beside_the_action(kind):
    policy = kind(mlp(3, 2), log_std=[-1.0, -0.5])
    episode = played(Sampled(BOX, ACTIONS), policy)
    shown = Page(episode.inspect(policy, actions=["steer", "gas"]))
    assert SAME in shown.markup
    for t in range(len(episode)):
        figures = np.array([item[3][:3] for item in shown.items(t, 0) if item[0] == "bell"])
        expected = [policy.net(episode.observations[t : t + 1])[0], np.exp([-1, -0.5]), episode.actions[t]]
        np.testing.assert_allclose(figures.T, expected, rtol=1e-4)
    policy.log_std = 0.0
    assert OTHER in Page(episode.inspect(policy)).markup


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_a_table_shows_its_action_values_and_the_mask(source):
    env = Maze(source, start=-1)
    states = (env.observation_space["state"] if source == "observation" else env.observation_space).n
    table = np.random.default_rng(0).normal(size=(states, 4))
    policy = nbr.EpsilonGreedy(table, 0.3, mask="legal")
    episode = played(env, policy)
    shown = Page(episode.inspect(policy))
    assert SAME in shown.markup and not episode.extras["mask"].all()
    visited = episode.observations["state"] if source == "observation" else episode.observations
    for t, legal in enumerate(episode.extras["mask"]):
        illegal = [str(each - 1) for each in np.flatnonzero(~legal)]
        assert shown.marked("illegal", t) == illegal == Page(episode.inspect()).marked("illegal", t)
        values = [float(text.split()[0]) for text in list(shown.rows(t, 0).values())[:4] if text != "illegal"]
        assert values == pytest.approx(table[visited[t], legal], rel=1e-3)
        assert float(shown.rows(t, 0)["best action value"]) == pytest.approx(max(values))


def test_a_deterministic_episode_claims_no_match_and_a_function_or_nan_gets_one_line():
    policy = nbr.Categorical(mlp(4, 2))
    episode = played("CartPole-v1", policy, deterministic=True)
    broken = nbr.Categorical(nbr.NumpyMLP([4, 2]))
    broken.net.weights[0][...] = np.nan
    shown = Page(episode.inspect([policy, nbr.Categorical(policy.net), policy.net, lambda x: 0, nbr.Random(), broken]))
    assert shown.markup.count("no chances were recorded") == 3 and shown.markup.count("no network to look into") == 2
    assert re.search("Policy 6: [^<]*NaN", shown.markup) and "has no frames" in shown.markup
    assert all(chance(shown.rows(t, 1)[str(action)]) >= 0.5 for t, action in enumerate(episode.actions))


@pytest.mark.filterwarnings("ignore:The policy was given an observation that holds NaN")
def test_nan_and_infinity_are_shown_as_such_at_their_own_steps():
    policy = nbr.Categorical(mlp(4, 2), critic=mlp(4, 1))
    episode = played("CartPole-v1", policy)
    episode.observations[2, :2] = np.nan, -np.inf
    episode.rewards[1] = np.inf
    episode.infos[2]["x"] = float("nan")
    shown = Page(episode.inspect(policy))
    assert list(shown.rows(2, 2).values())[:2] == ["NaN", "-inf"] and shown.rows(2, 3) == {"x": "NaN"}
    assert [shown.rows(t, 0)["0"] == "NaN" for t in (1, 2, 3)] == [False, True, False]
    assert shown.rows(1, 1)["reward for this action"] == "inf" == shown.rows(0, 0)["return that followed"]


def test_an_agent_that_joins_late_is_shown_beside_the_right_frames(tmp_path):
    policy = nbr.Categorical(mlp(2, 3), mask="legal")
    nbr.Episodes([played(nbr.MultiAgent(Relay), policy, render=True)]).save(tmp_path / "a.zip")
    (game,) = nbr.Episodes.load(tmp_path / "a.zip")
    shown = Page(game.inspect(policy, observations=["who", "t"]))
    assert shown.markup.count(SAME) == 4
    for view, agent in enumerate(game.agents.values()):
        times = {t: float(rows["t"]) for t in range(len(game) + 1) if (rows := shown.rows(t, 2, view))}
        assert list(times) == list(times.values()) == agent.observations[:, 1].tolist()


SPACES = [
    kept_policies.NESTED,
    HYBRID,
    spaces.Box(0, 255, (4, 24, 24), np.uint8),
    spaces.Box(-1, 1, (2, 24, 30, 3)),
    spaces.Box(0, 1, (6, 7, 2), np.int8),
    spaces.Box(-1, 1, (1000,)),
    spaces.Box(-1, 1, ()),
    spaces.Discrete(5000, start=3),
    spaces.MultiDiscrete([[2, 3], [4, 30]]),
    spaces.Tuple([spaces.Graph(BOX, None), spaces.Sequence(BOX), spaces.OneOf([BOX, spaces.Discrete(2)])]),
]


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
def test_any_space_has_something_to_show_even_where_the_episode_has_forgotten_it(space):
    episode = played(Sampled(space, space))
    for each in (episode, nbr.Episode(**vars(episode))):
        shown = Page(each.inspect())
        assert all(shown.items(t, card) for t in range(6) for card in range(3)) and len(shown.html) < 400_000
        assert shown.items(0, 2) != shown.items(1, 2) and any(
            shown.items(0, 0) != shown.items(t, 0) for t in range(1, 5)
        )


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"actions": ["left"]}, ValueError, "actions has 1 names, and needs 2"),
        ({"observations": "abcd"}, TypeError, "must be a list of names"),
        ({"observations": ["x"]}, ValueError, "needs 4"),
        ({"gamma": 2}, ValueError, "gamma"),
        ({"policy": "ppo"}, TypeError, "policy"),
    ],
)
def test_wrong_arguments_are_named(options, error, text):
    with pytest.raises(error, match=text):
        played("CartPole-v1").inspect(**options)


def test_a_policy_for_other_actions_is_refused():
    played(Sampled(gym.make("CartPole-v1").observation_space, spaces.Discrete(3)), policy := nbr.Categorical(mlp(4, 3)))
    with pytest.raises(ValueError, match=r"chooses from Discrete\(3\)"):
        played("CartPole-v1").inspect(policy)


def test_a_policy_for_other_observations_is_refused():
    played("FrozenLake8x8-v1", policy := nbr.Categorical(np.zeros((64, 4))), max_steps=1)
    episode = played("FrozenLake-v1")
    for each in (policy, policy.frozen()):
        with pytest.raises(ValueError, match=r"observation space Discrete\(64\), but this episode has Discrete\(16\)"):
            episode.inspect(each)


def test_the_wrong_object_or_ending_is_told_the_right_one(tmp_path):
    episodes = nbr.Episodes([played("CartPole-v1")])
    with pytest.raises(AttributeError, match=r"episodes\[0\]\.inspect"):
        episodes.inspect()
    player = episodes[0].inspect()
    with pytest.raises(ValueError, match=r"save_video.*'film\.html'"):
        player.save(tmp_path / "film.mp4")
    player.save(tmp_path / "page.htm")
    assert [each.name for each in tmp_path.iterdir()] == ["page.htm"]


@pytest.mark.slow
def test_a_new_head_takes_its_spaces_from_files_that_had_a_custom_space(tmp_path):
    pytest.importorskip("minigrid")
    import keras

    def new_head():
        image = keras.Input((7, 7, 3), name="image")
        return nbr.Categorical(keras.Model({"image": image}, keras.layers.Dense(7)(keras.layers.Flatten()(image))))

    policy = new_head()
    nbr.Episodes([played("minigrid:MiniGrid-Empty-5x5-v0", policy, max_steps=3)]).save(tmp_path / "episodes.zip")
    policy.save(tmp_path / "policy.zip")
    episode = nbr.Episodes.load(tmp_path / "episodes.zip")[0]
    assert OTHER in Page(episode.inspect(new_head())).html
    loaded = new_head()
    loaded.load(tmp_path / "policy.zip")
    assert SAME in Page(episode.inspect(loaded)).html


def test_a_long_episode_is_thinned_with_frames_and_numbers_in_step(monkeypatch):
    monkeypatch.setattr(page, "_MOST_BYTES", 100_000)
    frames = [f"frame {t}" for t in range(10_001)]
    episode = nbr.Episode(np.arange(10_001), np.zeros(10_000, int), np.ones(10_000), False, True, 0, frames)
    shown = Page(episode.inspect())
    steps = shown.data["steps"]
    assert f"one step in {steps[1]}" in shown.markup and steps[-1] == 10_000 and len(shown.html) < 200_000
    for at, step in enumerate(steps):
        assert (shown.data["shown"][at][0], shown.rows(at, 2)) == (f"frame {step}", {"state": str(step)})


@pytest.mark.parametrize(
    ("factor", "offset", "alone"), [(1, 0, []), (0, 0, []), (0.01, 0, ["b"]), (100, 0, ["b"]), (1, 500, ["b"])]
)
def test_a_line_that_would_look_flat_beside_the_others_gets_a_chart_of_its_own(factor, offset, alone):
    wave = np.sin(np.arange(21.0))
    observations = np.stack([wave, offset + factor * wave, -wave], 1)
    episode = nbr.Episode(observations, np.zeros(20, int), np.ones(20), True, False, 0)
    markup = Page(episode.inspect(observations=["a", "b", "c"])).markup
    assert re.findall(r">observation: (\w)<", markup) == alone


def test_an_episode_without_steps_shows_its_one_observation():
    policy = nbr.Categorical(mlp(4, 2))
    episode = nbr.Episode(played("CartPole-v1", policy).observations[:1], np.zeros(0, int), np.zeros(0), False, True, 0)
    shown = Page(episode.inspect(policy))
    assert len(shown.rows(0, 2)) == 4 and "NaN" not in shown.markup


def in_text(game):
    class Text(game):
        metadata = game.metadata | {"render_modes": ["ansi"]}

        def render(self):
            return "a board"

    return lambda render_mode=None: Text(render_mode=render_mode)


def test_games_that_render_only_text_show_it():
    from pettingzoo.classic.tictactoe.tictactoe import raw_env

    for env, policy in (
        (nbr.MultiAgent(in_text(Relay)), None),
        (nbr.TurnBased(in_text(raw_env)), nbr.Random("action_mask")),
    ):
        assert Page(played(env, policy, render=True).inspect()).data["shown"][1][0] == "a board"


def test_a_frame_of_text_keeps_its_colours_and_stays_text():
    html = pictures.text_html("<a\x1b[1;43m&\x1b[0m\x1b[2J|\x1b[38;2;0;41;1mb\x1b[39mc")
    assert html == (
        '&lt;a<span style="font-weight:bold;background-color:#e69f00">&amp;</span>|'
        '<span style="color:#2f86de">b</span><span style="color:inherit">c</span>'
    )
