"""A table on Taxi, self-play at tic-tac-toe and a shared policy on simple_spread; and what a mask costs."""

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil

import nbrollout as nbr
from benchmarks.harness import Row, race, rate
from benchmarks.learn import HELD_OUT_SEED, keras_mlp


def taxi(seed: int) -> float:
    """The mean return."""
    q = np.zeros((500, 6))
    with nbr.RolloutPool("Taxi-v4", nbr.EpsilonGreedy(q, 0.3, mask="action_mask"), seed=seed) as pool:
        for _ in range(250):
            batch = pool.collect(50)
            for (s, a, r, s2, terminated, _), legal in zip(batch.transitions(), batch.flatten()["next_mask"]):
                q[s, a] += 0.8 * (r + (0 if terminated else 0.99 * q[s2][legal].max()) - q[s, a])
        return float(pool.episodes(1000, seed=HELD_OUT_SEED, deterministic=True).returns.mean())


class WatchedGame(nbr.TurnBased):
    def has_tensorflow(self) -> bool:
        return "tensorflow" in sys.modules


def tic_tac_toe(seed: int) -> float:
    """The share of games that the likeliest moves lose to random play, from either seat."""
    import keras  # Not at the top, because the workers import this file for `WatchedGame`.
    from keras import layers

    keras.utils.set_random_seed(seed)
    hidden = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(128, "relu")]
    policy = nbr.Categorical(keras.Sequential([keras.Input((3, 3, 2)), *hidden, layers.Dense(9)]), mask="action_mask")
    with nbr.RolloutPool(WatchedGame("classic/tictactoe_v3"), policy, num_envs=32, seed=seed) as pool:
        past: list[Any] = []

        def play_past_selves(history: Any) -> None:
            past.append(policy.frozen())
            pool.set_attr("opponent", [past[len(past) * env // 32] for env in range(32)])

        play_past_selves(None)
        nbr.learn.ppo(pool, total_steps=100_000, entropy_coef=0.05, callback=play_past_selves, progress=False)
        assert not any(pool.call("has_tensorflow"))
        pool.set_attr("opponent", None)
        return float(np.mean(pool.episodes(2000, seed=HELD_OUT_SEED, deterministic=True).returns < 0))


def spread(seed: int) -> tuple[float, float]:
    """The mean returns of the trained policy and of random play."""
    policy = nbr.Categorical(keras_mlp(18, 5, seed), normalize=nbr.RunningNorm())
    with nbr.RolloutPool(nbr.MultiAgent("mpe/simple_spread_v4"), policy, seed=seed) as pool:
        nbr.learn.ppo(pool, total_steps=200_000, gamma=0.9, progress=False)
        trained = pool.episodes(200, seed=HELD_OUT_SEED).returns.mean()
        pool.policy = None
        return float(trained), float(pool.episodes(200, seed=HELD_OUT_SEED).returns.mean())


def mask_cost(quick: bool) -> Row:
    net = keras_mlp(500, 6, 0)
    with (
        nbr.RolloutPool("Taxi-v4", nbr.Categorical(net, mask="action_mask")) as masked,
        nbr.RolloutPool("Taxi-v4", nbr.Categorical(net)) as plain,
    ):
        pools = {"masked": masked, "plain": plain}
        rates = race(
            {name: rate(functools.partial(pool.collect, 128), 1024) for name, pool in pools.items()}, 3 if quick else 41
        )
    ours, theirs = rates.values()
    return Row("`collect(128)`, 8 × Taxi-v4, with a mask", "steps/s", ours, "without", theirs, ours / theirs, 0.8, 0.95)


def teams(seed: int) -> Iterator[Row]:
    """Predators and prey train in turn. Each then plays the other trained team, as does its random self."""
    sides = {"predators": ["adversary_0", "adversary_1", "adversary_2"], "prey": ["agent_0"]}
    with contextlib.ExitStack() as held:
        pools = {}
        for (side, agents), inputs in zip(sides.items(), (16, 14)):
            policy = nbr.Categorical(keras_mlp(inputs, 5, seed))
            game = nbr.MultiAgent("mpe/simple_tag_v4", agents)
            pools[side] = held.enter_context(nbr.RolloutPool(game, policy, seed=seed))
        for _ in range(3):
            for side, other in itertools.permutations(sides):
                nbr.learn.ppo(pools[side], total_steps=30_000 * len(sides[side]), gamma=0.9, progress=False)
                pools[other].set_attr("others", pools[side].policy.frozen())
        for side, pool in pools.items():
            mapped = [each.path for worker in pool.workers for each in psutil.Process(worker.pid).memory_maps()]
            assert not any("libtensorflow" in path for path in mapped), "A worker has imported TensorFlow."
            trained = pool.episodes(300, seed=1).returns.mean()
            pool.policy = None
            random = pool.episodes(300, seed=1).returns.mean()
            ratio = trained / random if random > 0 else random / trained
            yield Row(
                f"{side} in simple_tag, seed {seed}", "return", trained, "their random selves", random, ratio, 1.2
            )


def rows(quick: bool) -> Iterator[Row]:
    yield mask_cost(quick)
    yield from teams(0)
    for seed in range(1 if quick else 3):
        began = time.perf_counter()
        mean, took = taxi(seed), {"seconds": time.perf_counter() - began}
        yield Row(f"Q-learning on Taxi-v4, seed {seed}", "return", mean, "the threshold", 7, mean / 7, 1, others=took)
        began = time.perf_counter()
        lost, took = 100 * tic_tac_toe(seed), {"seconds": time.perf_counter() - began}
        yield Row(
            f"self-play at tic-tac-toe, seed {seed}", "% lost", lost, "the limit", 5, lost / 5, 1, None, True, took
        )
        began = time.perf_counter()
        (trained, random), took = spread(seed), {"seconds": time.perf_counter() - began}
        yield Row(
            f"`ppo` on simple_spread, seed {seed}",
            "return",
            trained,
            "random",
            random,
            random / trained,
            1.15,
            others=took,
        )
