"""`clone` fits any head to recorded episodes."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from learn_envs import Sampled

import nbrollout as nbr
from nbrollout import learn
from nbrollout.learn.parts.demonstrations import Demonstrations

QUICK = {"epochs": 3, "learning_rate": 0.05, "jit_compile": False, "progress": False, "seed": 0}


def dense(inputs, outputs, hidden=(), last=None):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, "tanh") for width in hidden]
    return keras.Sequential([keras.Input((inputs,)), *layers, keras.layers.Dense(outputs, last)])


def inline(env, policy=None):
    return nbr.RolloutPool(env, policy, num_envs=4, seed=0, backend="inline")


def described(head, observation_space, action_space):
    head.observation_space = observation_space
    head.action_space = action_space
    return head


@pytest.mark.slow
def test_three_games_of_mountain_car_are_enough_with_the_defaults():
    with inline("MountainCar-v0", lambda observations: np.where(observations[:, 1] < 0, 0, 2)) as pool:
        games = pool.episodes(3)
        pool.policy = nbr.Categorical(dense(2, 3, (64, 64)))
        history = learn.clone(pool, games, progress=False)
        assert all(each.terminated for each in pool.episodes(20))
    assert history["epochs"].tolist() == list(range(1, 21)) and history[-1]["held_out_loss"] < 0.2
    assert "loss against epochs" in history._repr_html_()


class Cue(gym.Env):
    """Shows a sign, and then nothing. From then on, the right action is that sign. Action 2 is never legal."""

    observation_space = spaces.Dict(cue=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.left = int(self.np_random.integers(5, 9))
        return {"cue": np.float32([2 * self.side - 1])}, {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        self.left -= 1
        reward = float(action == self.side) - 1
        return {"cue": np.float32([0])}, reward, not self.left, False, {"action_mask": np.int8([1, 1, 0])}


def played_by_hand(pool, count):
    """Episodes of `Cue` with the right actions, which have no extras, and their masks only in their infos."""
    episodes = pool.episodes(count)
    right = [np.full(len(each), int(each.observations["cue"][0, 0] > 0)) for each in episodes]
    return nbr.Episodes(dataclasses.replace(each, actions=actions) for each, actions in zip(episodes, right))


@pytest.mark.slow
def test_a_recurrent_head_learns_to_remember_across_its_sequences():
    import keras

    keras.utils.set_random_seed(0)
    cue, state = keras.Input((1,), name="cue"), keras.Input((8,))
    memory = keras.layers.Dense(8, "tanh")(keras.layers.Concatenate()([cue, state]))
    net = keras.Model([{"cue": cue}, state], [keras.layers.Dense(3)(memory), memory])
    with inline(Cue) as pool:
        games = played_by_hand(pool, 12)
        pool.policy = head = nbr.Categorical(net, state=np.zeros(8), mask="action_mask", normalize=nbr.RunningNorm())
        history = learn.clone(pool, games, **QUICK | {"sequence_length": 3, "learning_rate": 0.02})
        episodes = pool.episodes(20, deterministic=True)
        sampled = pool.episodes(1)[0]
    assert not episodes.returns.any() and history[-1]["held_out_loss"] < 0.05
    # The forbidden action took no part in the loss, so its bias is as it began.
    assert net.layers[-1].bias[2] == 0 and 0 < head.normalize.count < games.lengths.sum()
    rows = sampled.observations["cue"][:-1]
    chances = head.probabilities({"cue": rows}, mask=sampled.extras["mask"], state=sampled.extras["state"])
    np.testing.assert_allclose(
        np.log(chances[range(len(rows)), sampled.actions]), sampled.extras["log_probs"], atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("head", [nbr.Gaussian, nbr.SquashedGaussian, nbr.Deterministic])
def test_box_actions_are_cloned_even_at_the_bounds(head):
    wanted = np.float32([[-2], [0.8], [2]])
    with inline(Sampled(spaces.Discrete(3), spaces.Box(-2, 2, (1,))), wanted.__getitem__) as pool:
        games = pool.episodes(20)
        pool.policy = head(dense(3, 1))
        learn.clone(pool, games, **QUICK)
    np.testing.assert_allclose(pool.policy([0, 1, 2], deterministic=True), wanted, atol=0.05)
    # Far beyond this, tanh has no slope left for the next learner.
    assert np.abs(pool.policy.net(np.eye(3))).max() < 3.2


@pytest.mark.slow
@pytest.mark.parametrize("last", ["softmax", None])
def test_scores_are_fitted_so_that_the_best_is_the_commonest_action(last):
    def noisy(observations):
        return np.where(np.random.random(len(observations)) < 0.7, 2, 0)

    with inline(Sampled(spaces.Box(1, 1.01, (1,)), spaces.Discrete(3)), noisy) as pool:
        games = pool.episodes(60)
        net = dense(1, 3, last=last)
        pool.policy = nbr.Deterministic(net) if last else nbr.EpsilonGreedy(net, 0.1)
        history = learn.clone(pool, games, **QUICK | {"held_out": 0})
    share = np.mean(games.flatten()["actions"] == 2)
    assert pool.policy([1.0], deterministic=True) == 2 and "held_out_loss" not in history.columns
    assert history[-1]["loss"] == pytest.approx(-share * np.log(share) - (1 - share) * np.log(1 - share), abs=0.02)


@pytest.mark.slow
def test_a_stopped_run_goes_on_to_the_same_fit_and_other_episodes_are_another_experiment(tmp_path):
    import keras

    def new_head():
        keras.utils.set_random_seed(0)
        x = keras.Input((1,))
        net = keras.Model(x, [keras.layers.Dense(1)(x), keras.layers.Dense(1)(x)])
        return nbr.Hybrid(net, normalize=nbr.RunningNorm())

    def expert(observations):
        return observations > 0, observations / 2 + np.random.normal(0, 0.1, observations.shape)

    def stop(history):
        raise KeyboardInterrupt

    env = Sampled(spaces.Box(-1, 1, (1,)), spaces.Tuple([spaces.MultiBinary(1), spaces.Box(-1, 1, (1,))]))
    with inline(env, lambda observations: (expert(observations), {})) as pool:
        games = pool.episodes(50)
        pool.policy = head = new_head()
        whole = learn.clone(pool, games, **QUICK)
        assert np.exp(head.log_std.numpy()) == pytest.approx(0.1, abs=0.03)
        pool.policy = new_head()
        with pytest.raises(KeyboardInterrupt):
            learn.clone(pool, games, checkpoint=tmp_path, callback=stop, **QUICK)
        pool.policy = new_head()
        with pytest.raises(ValueError, match="another experiment:\n.*demonstrations was '150 steps"):
            learn.clone(pool, games[1:], checkpoint=tmp_path, **QUICK)
        resumed = learn.clone(pool, games, checkpoint=tmp_path, eval_every=3, **QUICK)
    np.testing.assert_array_equal(pool.policy.get_flat(), head.get_flat())
    np.testing.assert_array_equal(resumed["held_out_loss"], whole["held_out_loss"])
    assert resumed.best is not None


def test_whole_episodes_are_held_out_and_a_game_s_agents_stay_together():
    with inline(Cue) as pool:
        games = played_by_hand(pool, 6)
    head = described(nbr.Categorical(nbr.NumpyMLP([1, 3])), Cue.observation_space, Cue.action_space)
    pairs = [dataclasses.replace(games[at], agents={"a": games[at], "b": games[at + 1]}) for at in (0, 2, 4)]
    never_played = dataclasses.replace(games[0], infos=[{"no_turn": True}] * (len(games[0]) + 1))
    shown = Demonstrations.of([*pairs, never_played], head)
    np.testing.assert_array_equal(shown.steps["actions"], games.flatten()["actions"])
    game_of_row = np.repeat([0, 0, 1, 1, 2, 2], games.lengths)
    for share, count in ((0.01, 1), (0.99, 2)):
        is_held_out = shown.held_out(share, np.random.default_rng(0))
        assert len(set(game_of_row[is_held_out])) == count == 3 - len(set(game_of_row[~is_held_out]))
    assert Demonstrations.of(games[0], head).held_out(0.1, np.random.default_rng(0)).sum() == 1


def test_episodes_that_do_not_fit_are_refused():
    with inline(Cue) as pool:
        random_games = pool.episodes(3)
    with inline("CartPole-v1") as pool:
        other_games = pool.episodes(1)
        batch = pool.collect(1)
    head = nbr.Categorical(nbr.NumpyMLP([1, 3]), mask="action_mask")
    described(head, Cue.observation_space, Cue.action_space)
    for episodes, error, words in (
        (random_games, ValueError, r"episodes\[\d\] takes the action 2, which the mask 'action_mask' forbids"),
        (other_games, ValueError, r"episodes\[0\] is for the observation space Box"),
        (random_games[:0], ValueError, "no step to learn from"),
        (batch, TypeError, "episodes must be an nbr.Episodes"),
    ):
        with pytest.raises(error, match=words):
            Demonstrations.of(episodes, head)


def test_an_env_that_scales_by_running_statistics_is_refused():
    head = nbr.Categorical(nbr.NumpyMLP([4, 2]))
    with inline(lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), head) as pool:
        episodes = pool.episodes(1)
    with pytest.raises(ValueError, match="NormalizeObservation scales observations by running statistics"):
        Demonstrations.of(episodes, head)
