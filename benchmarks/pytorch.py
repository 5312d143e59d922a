"""A PyTorch network in a pool, beside the same network and the same PPO on Gymnasium's `SyncVectorEnv`."""

import re
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, against_fastest, race, rate, seconds

STEPS = 128
TOTAL_STEPS = 60_000


def page() -> dict[str, Any]:
    """The names that the first cell of docs/pytorch.md defines."""
    text = (Path(__file__).parents[1] / "docs" / "pytorch.md").read_text(encoding="utf-8")
    names: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], names)
    return names


def sampler(net: torch.nn.Module) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """It leaves out `torch.distributions`, whose checks would double its time."""

    @torch.inference_mode()
    def sample(observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_probs = net(torch.from_numpy(observations)).log_softmax(1)
        actions = torch.multinomial(log_probs.exp(), 1)
        return actions[:, 0].numpy(), log_probs.gather(1, actions)[:, 0].numpy()

    return sample


def usual_sampler(net: torch.nn.Module) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """As CleanRL and most courses sample."""

    @torch.no_grad()
    def sample(observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distribution = torch.distributions.Categorical(logits=net(torch.from_numpy(observations)))
        actions = distribution.sample()
        return actions.numpy(), distribution.log_prob(actions).numpy()

    return sample


def collecting(repeats: int) -> Iterator[Row]:
    net = page()["mlp"](2)

    def with_new_weights(collect: Callable[[], Any]) -> Callable[[], float]:
        def call() -> None:
            for weight in net.parameters():
                weight.data += 1e-7
            collect()

        return rate(call, 8 * STEPS)

    with (
        nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), num_envs=8, engine="onnx") as pool,
        nbr.RolloutPool("CartPole-v1", num_envs=8) as without_network,
        nbr.RolloutPool(nbr.compiled("CartPole-v1"), nbr.Categorical(net), num_envs=8, engine="onnx") as compiled,
        closing(gym.make_vec("CartPole-v1", 8, "sync")) as envs,
    ):
        loops = {"nbrollout": lambda: pool.collect(STEPS), "Sync": setups.vector_loop(envs, sampler(net), STEPS)}
        loops["Sync with `torch.distributions`"] = setups.vector_loop(envs, usual_sampler(net), STEPS)
        loops["a pool with no network"] = lambda: without_network.collect(STEPS)
        loops["a pool of compiled envs"] = lambda: compiled.collect(STEPS)
        rates = race({name: with_new_weights(loop) for name, loop in loops.items()}, repeats)
        memory = max(psutil.Process(worker.pid).memory_full_info().pss for worker in pool.workers) / 1e6
    work = "`collect`, CartPole-v1, 8 envs, PyTorch, new weights each call"
    usual = rates.pop("Sync with `torch.distributions`")
    ours = rates["nbrollout"]
    yield Row(work, "steps/s", ours, "Sync with `torch.distributions`", usual, ours / usual, 4, 8)
    yield against_fastest(work, rates, ["Sync"], 4, 8)
    yield Row("an ONNX worker's memory (PSS)", "MB", memory, "the limit", 90, memory / 90, 1, 60 / 90, True)


def train_on_vector_env(names: dict[str, Any], seed: int) -> None:
    torch.manual_seed(seed)
    actor = names["mlp"](2)
    critic = names["mlp"](1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    with closing(gym.make_vec("CartPole-v1", 16, "sync", same_step)) as envs:
        collect = setups.vector_loop(envs, sampler(actor), STEPS + 1)
        for _ in range(0, TOTAL_STEPS, 16 * STEPS):
            observations, actions, log_probs, rewards, terminated, truncated = collect()
            with torch.no_grad():
                values = critic(torch.from_numpy(observations))[..., 0].numpy()
            extras = {"log_probs": log_probs[:-1], "values": values[:-1], "next_values": values[1:]}
            columns = {"observations": observations, "actions": actions, "rewards": rewards}
            columns |= {"terminated": terminated, "truncated": truncated}
            batch = SimpleNamespace(**{name: each[:-1] for name, each in columns.items()}, extras=extras)
            names["update"](actor, critic, optimizer, batch)


def training(seeds: int) -> Iterator[Row]:
    names = page()
    ours = []
    theirs = []
    scores = []
    for seed in range(seeds):
        ours.append(seconds(partial(names["train"], seed, TOTAL_STEPS, progress=False)))
        theirs.append(seconds(partial(train_on_vector_env, names, seed)))
        best = names["train"](seed, TOTAL_STEPS, progress=False, eval_every=TOTAL_STEPS).best
        with nbr.RolloutPool("CartPole-v1", best) as pool:
            scores.append(pool.episodes(20, seed=1000 + seed, deterministic=True).returns.mean())
    own = statistics.median(ours)
    peer = statistics.median(theirs)
    work = f"the manual's PPO in PyTorch, {TOTAL_STEPS:,} steps"
    yield Row(work, "s", own, "on Sync", peer, peer / own, others={"the first run, which exports": ours[0]})
    score = statistics.mean(scores)
    yield Row(f"its final score, over {seeds} seeds", "", score, "solved at", 475, score / 475, 1, None)


def rows(quick: bool) -> Iterator[Row]:
    torch.set_num_threads(1)  # For networks this small, more threads are slower.
    yield from training(1 if quick else 5)
    yield from collecting(3 if quick else 15)
