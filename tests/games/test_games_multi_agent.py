"""`MultiAgent`, against plain PettingZoo loops."""

import functools
import os
import signal
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
from game_envs import Relay, inline, pettingzoo
from support.marks import posix_only

import nbrollout as nbr
from nbrollout.envs import seeding
from nbrollout.rollout.episodes import runner as episode_runner

simple_spread = pytest.importorskip("mpe2.simple_spread_v4")


def spread():
    return simple_spread.parallel_env(max_cycles=7)


def head(inputs=2, actions=3, **options):
    return nbr.Categorical(nbr.NumpyMLP([inputs, actions], 0), critic=nbr.NumpyMLP([inputs, 1], 1), **options)


GAMES = {"relay": (Relay, head), "spread": (spread, functools.partial(head, 18, 5))}


@pytest.mark.parametrize("name", GAMES)
def test_a_batch_holds_what_a_plain_loop_gives(name):
    make, policy = GAMES[name][0], GAMES[name][1]()
    with inline(nbr.MultiAgent(make), policy, num_envs=2) as pool:
        batches = [pool.collect(steps) for steps in (1, 13, 20)]
    names = make().possible_agents
    assert batches[0].agents == tuple(names * 2) and pool.num_envs == 2 and batches[0].num_envs == 2 * len(names)
    for number in range(2):
        env, owed, seen = make(), {}, set()
        observations, _ = env.reset(seed=seeding.env_seed(0, number, 0))
        columns = {agent: number * len(names) + at for at, agent in enumerate(names)}
        for batch, t in [(each, t) for each in batches for t in range(each.steps)]:
            actions = {agent: batch.actions[t, columns[agent]] for agent in env.agents}
            following, rewards, terminations, truncations, infos = env.step(actions)
            for agent, column in columns.items():
                flags = [getattr(batch, flag)[t, column] for flag in ("alive", "first", "terminated", "truncated")]
                if agent not in actions:
                    owed[agent] = rewards.get(agent, 0)
                    assert not any(flags) and batch.rewards[t, column] == 0
                    continue
                assert flags == [True, agent not in seen, terminations[agent], truncations[agent]]
                assert batch.rewards[t, column] == rewards[agent] + owed.pop(agent, 0)
                assert (batch.observations[t, column] == observations[agent]).all()
                assert (batch.next_observations[t, column] == following[agent]).all()
                assert batch.extras["next_values"][t, column] == policy.critic(following[agent][None])[0, 0]
                np.testing.assert_equal(batch.infos[t][column], infos[agent])
            observations, seen = (following, seen | set(actions)) if env.agents else (env.reset()[0], set())
    batch = batches[-1]
    assert len(batch.flatten(extra=batch.rewards)["extra"]) == len(batch.transitions()) == batch.alive.sum()
    assert len(batch.episode_returns) == (batch.terminated | batch.truncated).sum()
    assert batch.alive.all() == (name == "spread")


@pytest.mark.parametrize("block", [128, 1, 2])
@pytest.mark.parametrize("name", GAMES)
def test_a_game_s_episode_has_an_ordinary_one_for_each_agent(name, block, monkeypatch, tmp_path):
    monkeypatch.setattr(episode_runner, "_BLOCK_STEPS", block)
    make, policy = GAMES[name][0], GAMES[name][1]()
    with inline(nbr.MultiAgent(make), policy) as pool:
        games = pool.episodes(5, seed=0)
        assert pool.evaluate([policy.get_flat()] * 2, episodes=5, seed=0)[1] == pytest.approx(games.returns.mean())
        assert all(each.truncated for each in pool.episodes(2, max_steps=1)[0].agents.values() if not each.terminated)
    games.save(tmp_path / "games.zip")
    for game, mean in zip([*games, *nbr.Episodes.load(tmp_path / "games.zip")], [*games.returns] * 2):
        env, steps = make(), 0
        observations, infos = env.reset(seed=game.seed)
        seen = {agent: [[observations[agent]], [infos[agent]], []] for agent in env.agents}
        moves = {agent: iter(own.actions) for agent, own in game.agents.items()}
        while env.agents:
            observations, rewards, _, _, infos = env.step({agent: next(moves[agent]) for agent in env.agents})
            steps += 1
            for agent in observations:
                for found, values in zip(seen.setdefault(agent, [[], [], []]), (observations, infos, rewards)):
                    found.append(values[agent])
        assert len(game) == steps and seen.keys() == game.agents.keys()
        assert mean == pytest.approx(np.mean([sum(rewards) for *_, rewards in seen.values()]))
        for agent, (observations, infos, rewards) in seen.items():
            own = game.agents[agent]
            np.testing.assert_equal(
                [own.observations, game.observations[agent], own.infos], [np.array(observations)] * 2 + [infos]
            )
            np.testing.assert_allclose(own.rewards, [sum(rewards[:2]), *rewards[2:]] if agent == "late" else rewards)
            assert (own.truncated, len(own.extras["log_probs"])) == (agent == "b" or name == "spread", len(own))
    total = sum(len(own) for game in games for own in game.agents.values())
    assert len(games.flatten()["rewards"]) == len(games.to_dataframe(steps=True)["agent"]) == total


def test_masks_normalisers_attributes_options_and_frames_work_in_games():
    policy = head(mask="legal", normalize=nbr.RunningNorm())
    with inline(nbr.MultiAgent(Relay), policy, env_kwargs={"fault": "masked"}) as pool:
        policy.normalize.update(batch := pool.collect(40))
        rows = batch.flatten()
        assert policy.normalize.count == batch.alive.sum() and np.allclose(
            policy.normalize.mean, rows["observations"].mean(0)
        )
        for states, masks in (("observations", "mask"), ("next_observations", "next_mask")):
            agent, t = rows[states].T
            assert (rows[masks].argmin(1) == (t + np.where(agent == 3, 4, 1)) % 3).all()
        pool.set_attr("bonus", 100.0)
        assert pool.get_attr("bonus") == (100.0,) * 3
        game = pool.episodes(2, render=True, options={})[0]
        assert game.frames[:, 0, 0, 0].tolist() == list(range(len(game) + 1)) and game.agents["a"].rewards.min() > 100
        assert "<img" in game._repr_html_()


@pytest.mark.slow
def test_a_recurrent_policy_starts_each_agent_s_episode_afresh():
    from keras import Input, Model, layers

    observation, count = Input((2,)), Input((1,))
    policy = nbr.Categorical(Model([observation, count], [layers.Dense(3)(observation), count + 1]), state=[0.0])
    with inline(nbr.MultiAgent(Relay), policy) as pool:
        for rows in (pool.collect(30).flatten(), pool.episodes(4).flatten()):
            agent, t = rows["observations"].T
            assert (rows["state"][:, 0] == t - 2 * (agent == 3)).all()


@pytest.mark.slow
@posix_only
def test_games_are_the_same_on_any_workers_and_survive_a_kill_and_stop():
    found = []
    for workers in (1, 2):
        with inline(nbr.MultiAgent(spread), head(18, 5), backend="spawn", num_workers=workers) as pool:
            found.append([pool.collect(20).flatten(), pool.episodes(4, seed=0).flatten()])
            psutil.Process(pool.workers[0].pid).kill()
            with pytest.warns(nbr.WorkerWarning):
                assert pool.collect(3).first[0, :3].all()
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                pool.collect(100_000)
            stream = pool.stream(2)
            assert next(stream).first[0].all()
            stream.close()
            assert sum(worker.envs for worker in pool.workers) == 3
    np.testing.assert_equal(*found)


def test_mistakes_in_games_are_named():
    tictactoe = functools.partial(pettingzoo.make, "aec", "classic/tictactoe_v3")
    for make, text in [
        (tictactoe, "nbr.TurnBased"),
        (lambda: gym.make("CartPole-v1"), "RolloutPool itself"),
        (lambda: Relay(fault="spaces"), r"'a' has Box.*'b' has Box.*supersuit.pad_observations_v0"),
    ]:
        with pytest.raises(nbr.WorkerError, match=text):
            inline(nbr.MultiAgent(make))
    with pytest.raises(TypeError, match="nbr.TurnBased"):
        nbr.MultiAgent(tictactoe())
    with pytest.raises(Exception, match=r"MultiAgent is for nbr\.RolloutPool"):
        nbr.ParallelVectorEnv([nbr.MultiAgent(Relay)], backend="inline")
    for fault, text in [
        ("vanishes", "without being terminated"),
        ("stays", "an action for an agent|after its episode ended"),
    ]:
        with pytest.raises(nbr.WorkerError, match=rf"(?s)env \d .*at step \d.*({text})"):
            inline(nbr.MultiAgent(Relay), env_kwargs={"fault": fault}).collect(20)


@pytest.mark.slow
def test_ppo_trains_on_the_rows_of_agents_that_are_in():
    from keras import Input, Sequential, layers

    # With weights of zero it starts by preferring action 0, and every run of the test is the same.
    net = Sequential([Input((2,)), layers.Dense(3, kernel_initializer="zeros")])
    policy = nbr.Categorical(net, normalize=nbr.RunningNorm())
    with inline(nbr.MultiAgent(Relay), policy) as pool:
        history = nbr.learn.ppo(pool, total_steps=6000, batch_size=1000, learning_rate=0.01, gamma=0.5, progress=False)
        assert 6000 <= history[-1]["steps"] == policy.normalize.count < 6012
        assert (pool.episodes(10, deterministic=True).flatten()["actions"] == 2).all()
