"""The ways in which users give a game, an opponent and a mask."""

import functools

import numpy as np
import pytest
from game_envs import inline, pettingzoo
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import nbrollout as nbr

LEGAL = nbr.Random("action_mask")


class Hands(pettingzoo.ParallelEnv):
    """Rock, paper, scissors. As in PettingZoo's tutorial, its action space takes the seed of the first reset."""

    metadata = {"name": "hands"}
    possible_agents = ["left", "right"]
    render_mode = None

    def __init__(self, rounds=3):
        self.rounds = rounds

    def observation_space(self, agent):
        return spaces.Discrete(4)

    def action_space(self, agent):
        return spaces.Discrete(3, seed=self.first_seed)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.first_seed = seed
        self.agents = list(self.possible_agents)
        self.played = 0
        return dict.fromkeys(self.agents, 3), {name: {} for name in self.agents}

    def step(self, actions):
        names = self.agents
        self.played += 1
        won = (actions["left"] - actions["right"] + 1) % 3 - 1
        self.agents = names if self.played < self.rounds else []
        observations = {"left": actions["right"], "right": actions["left"]}
        flags = dict.fromkeys(names, False), dict.fromkeys(names, not self.agents)
        return observations, {"left": won, "right": -won}, *flags, {name: {} for name in names}


def test_spaces_may_need_a_reset():
    paper = nbr.Unbatched(lambda observation: 1)
    with inline(nbr.MultiAgent(Hands), paper) as pool:
        assert pool.collect(3).episode_lengths.tolist() == [3] * 6
    with inline(nbr.TurnBased(lambda: parallel_to_aec(Hands()), lambda observation: 0), paper) as pool:
        assert pool.episodes(4).returns.tolist() == [3] * 4 and pool.collect(3).episode_returns.tolist() == [3] * 3


def test_a_new_opponent_plays_from_the_next_game():
    game = nbr.TurnBased("classic/connect_four_v3", lambda observation: 0, seat=0)
    with inline(game, nbr.Unbatched(lambda observation: 3), num_envs=1) as pool:
        pool.collect(1)
        pool.set_attr("opponent", lambda observation: 6)
        boards = pool.collect(4).next_observations["observation"][:, 0]
    assert [np.flatnonzero(board[..., 1].sum(0)).tolist() for board in boards] == [[0], [0], [0], [6]]


class Picky(pettingzoo.AECEnv):
    """Two players take six turns, and an illegal move raises. `form` and `source` say how it gives its mask."""

    metadata = {}
    possible_agents = ["a", "b"]
    FORMS = {
        "flat": np.concatenate,
        "bools": lambda parts: np.concatenate(parts).astype(bool).tolist(),
        "tuple": tuple,
        "list": lambda parts: [part.tolist() for part in parts],
        "rows": np.stack,
    }

    def __init__(self, form="flat", source="info", name="action_mask"):
        self.form, self.source, self.name = form, source, name
        if source == "method":
            setattr(self, name, lambda agent: self.FORMS[form](self.parts(agent)))

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.MultiDiscrete([3, 3], start=[1, 0])

    def observe(self, agent):
        return np.float32([self.moves])

    def parts(self, agent):
        return [np.int8(np.arange(3) != (self.moves + part + (agent == "b")) % 3) for part in range(2)]

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        self.moves = 0
        self.rewards, self._cumulative_rewards, self.truncations = (dict.fromkeys("ab", 0) for _ in range(3))
        self._show()

    def step(self, action):
        if action is None:
            self.agent_selection = "ab".replace(self.agent_selection, "")
            return
        first, second = self.parts(self.agent_selection)
        assert first[action[0] - 1] and second[action[1]], "an illegal move"
        self.moves += 1
        self._show()

    def _show(self):
        self.agent_selection = "ab"[self.moves % 2]
        self.terminations = dict.fromkeys("ab", self.moves == 6)
        self.infos = {name: {self.name: self.FORMS[self.form](self.parts(name))} for name in "ab"}
        if self.source == "method":
            self.infos = {"a": {}, "b": {}}


def last_legal(observation, mask):
    first, second = np.reshape(mask, (2, 3))
    return np.array([np.flatnonzero(first)[-1] + 1, np.flatnonzero(second)[-1]])


@pytest.mark.parametrize("source", ["info", "method"])
@pytest.mark.parametrize("form", Picky.FORMS)
def test_every_kind_of_opponent_keeps_to_a_mask_of_any_form(form, source):
    head = nbr.Categorical(nbr.NumpyMLP([1, 6], 0), mask="action_mask")
    with inline(nbr.TurnBased(functools.partial(Picky, form, source), seat="b"), head) as pool:
        opponents = [None, LEGAL, head.frozen(), last_legal, nbr.Unbatched(last_legal)]
        if source == "info":
            opponents.append(lambda observation, info: last_legal(observation, info["action_mask"]))
        for opponent in opponents:
            pool.set_attr("opponent", opponent)
            assert pool.episodes(4).lengths.tolist() == [3] * 4
        pool.set_attr("opponent", lambda observation: np.array([1, 0]))
        with pytest.raises(nbr.WorkerError, match=r"legal moves are \[\[2, 3\], \[0, 2\]\].*parameter, `mask`"):
            pool.episodes(1)


@pytest.mark.parametrize("source", ["info", "method"])
def test_an_opponent_finds_its_mask_under_its_own_name(source):
    head = nbr.Categorical(nbr.NumpyMLP([1, 6], 0), mask="legal")
    game = nbr.TurnBased(functools.partial(Picky, source=source, name="legal"), nbr.Random("legal"), seat="b")
    with inline(game, head) as pool:
        assert pool.episodes(4).lengths.tolist() == [3] * 4
        pool.set_attr("opponent", head.frozen())
        assert pool.collect(6).episode_lengths.tolist() == [3] * 6


def test_a_pool_s_function_is_given_the_mask_that_it_asks_for():
    def for_all(observations, mask):
        return np.stack([last_legal(None, row) for row in mask])

    for policy in (nbr.Unbatched(last_legal), for_all):
        with inline(nbr.TurnBased(Picky, seat="a"), policy) as pool:
            assert pool.collect(3).actions[:, 0].tolist() == [[3, 2], [2, 2], [3, 1]]
            assert pool.episodes(1)[0].actions.tolist() == [[3, 2], [2, 2], [3, 1]]
    with inline("Taxi-v4", nbr.Unbatched(lambda observation, mask: np.flatnonzero(mask)[-1])) as pool:
        assert pool.collect(50).rewards.min() == -1


def test_a_function_is_not_asked_for_a_move_in_a_game_that_is_over():
    pytest.importorskip("rlcard")

    def first_legal(observation):
        return np.flatnonzero(observation["action_mask"])[0]

    with inline(nbr.TurnBased("classic/leduc_holdem_v4"), nbr.Unbatched(first_legal)) as pool:
        lengths = pool.episodes(30, seed=0).lengths
    assert lengths.min() == 1 and lengths.max() > 2


TICTACTOE = "classic/tictactoe_v3"
SPREAD = "mpe/simple_spread_v4"


def test_a_game_may_be_given_by_id_spec_or_make_and_is_named_for_itself():
    found = []
    for make, title in [
        (TICTACTOE, "classic/tictactoe-v3"),
        ("classic/tictactoe", "classic/tictactoe-v3"),
        (pettingzoo.spec("aec", TICTACTOE), "classic/tictactoe-v3"),
        (functools.partial(pettingzoo.make, "aec", TICTACTOE), TICTACTOE),
        (lambda: pettingzoo.make("aec", TICTACTOE), "tictactoe_v3"),
    ]:
        with inline(game := nbr.TurnBased(make), LEGAL) as pool:
            found.append(pool.collect(10).flatten())
            assert game.metadata["name"] == title and pool._core.supervisor.monitor.title == title
        np.testing.assert_equal(found[-1], found[0])
    with inline(nbr.MultiAgent(SPREAD), env_kwargs={"N": 2, "max_cycles": 4}) as pool:
        assert pool.collect(4).episode_lengths.tolist() == [4] * 6
        assert pool._core.supervisor.monitor.title == "mpe/simple_spread-v4"
    with inline(nbr.TurnBased("classic/rps_v2"), env_kwargs={"max_cycles": 4, "num_actions": 5}) as pool:
        assert pool.episodes(2).lengths.tolist() == [4, 4] and pool.action_space == spaces.Discrete(5)


def test_a_wrong_use_of_an_id_says_the_right_one():
    for use, error, text in [
        (lambda: inline(TICTACTOE), ValueError, rf"Use nbr.TurnBased\('{TICTACTOE}'\)\.$"),
        (lambda: inline(SPREAD), ValueError, rf"nbr.MultiAgent\('{SPREAD}'\)"),
        (lambda: inline(pettingzoo.spec("aec", TICTACTOE)), TypeError, r"nbr.TurnBased\(spec\)"),
        (lambda: nbr.MultiAgent(TICTACTOE), TypeError, "Use nbr.TurnBased"),
        (lambda: nbr.TurnBased("tictactoe_v3"), ValueError, "Did you mean 'classic/tictactoe-v3'"),
        (lambda: nbr.TurnBased(TICTACTOE, lambda observation, one, two: 0), TypeError, "only `mask` and `info`"),
    ]:
        with pytest.raises(error, match=text):
            use()


@pytest.mark.slow
def test_workers_know_the_ids_that_the_notebook_has_registered():
    class Short(Hands):
        pass

    pettingzoo.register("parallel", "tests/short_v0", Short, kwargs={"rounds": 2})
    games = [nbr.MultiAgent("tests/short_v0"), nbr.MultiAgent(lambda: pettingzoo.make("parallel", "tests/short_v0"))]
    try:
        with inline(games, num_envs=2, num_workers=2, backend="spawn") as pool:
            assert pool.collect(2).episode_lengths.tolist() == [2] * 4
    finally:
        del pettingzoo.parallel_registry["tests/short-v0"]
