"""Stable-Baselines3's and sb3-contrib's learners, set up with the settings and network sizes of nbrollout's."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

Settings = dict[str, Any]


def envs(make: Callable[[], gym.Env], count: int, seed: int) -> Any:
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)  # For networks this small, more threads are slower.
    return make_vec_env(lambda: make(), count, seed=seed)


def mean_return(model: Any, make: Callable[[], gym.Env], episodes: int) -> float:
    from stable_baselines3.common.evaluation import evaluate_policy

    return evaluate_policy(model, envs(make, min(episodes, 10), 2**30), episodes)[0]


def _learning_rate(settings: Settings) -> Callable[[float], float]:
    return lambda left: settings["learning_rate"] * (left if settings.get("anneal") else 1)


def _small_cnn() -> Settings:
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class Features(BaseFeaturesExtractor):
        def __init__(self, space: gym.Space) -> None:
            super().__init__(space, 16 * 8 * 8)
            self.layers = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Flatten())

        def forward(self, images: Any) -> Any:
            return self.layers(images.permute(0, 3, 1, 2))

    return {"features_extractor_class": Features, "net_arch": [128]}


def dqn(env: Any, settings: Settings, seed: int, *, is_cnn: bool = False) -> Any:
    """Its target network is updated once a round, so it moves as far then as ours does over the round's steps."""
    from stable_baselines3 import DQN

    updates = round(settings["updates_per_step"] * settings["batch_size"])
    return DQN(
        "MlpPolicy",
        env,
        learning_rate=_learning_rate(settings),
        buffer_size=settings["buffer_size"],
        learning_starts=1000,
        batch_size=settings["minibatch_size"],
        tau=1 - (1 - settings["tau"]) ** updates,
        target_update_interval=settings["batch_size"],
        gamma=settings["gamma"],
        train_freq=settings["batch_size"] // env.num_envs,
        gradient_steps=updates,
        n_steps=settings["n_step"],
        exploration_fraction=settings["exploration_fraction"],
        exploration_initial_eps=settings["initial_epsilon"],
        exploration_final_eps=settings["final_epsilon"],
        max_grad_norm=settings["max_grad_norm"],
        policy_kwargs=_small_cnn() if is_cnn else None,
        seed=seed,
        device="cpu",
    )


def _on_policy(env: Any, settings: Settings, seed: int) -> Settings:
    from stable_baselines3.common.vec_env import VecNormalize

    return {
        "env": VecNormalize(env, norm_obs=False, norm_reward=settings["scale_rewards"], gamma=settings["gamma"]),
        "learning_rate": _learning_rate(settings),
        "n_steps": settings["batch_size"] // env.num_envs,
        "batch_size": settings["minibatch_size"],
        "gamma": settings["gamma"],
        "gae_lambda": settings["lam"],
        "seed": seed,
        "device": "cpu",
    }


def trpo(env: Any, settings: Settings, seed: int) -> Any:
    from sb3_contrib import TRPO

    return TRPO(
        "MlpPolicy",
        target_kl=settings["max_kl"],
        cg_max_steps=settings["cg_steps"],
        cg_damping=settings["damping"],
        line_search_max_iter=settings["line_search_steps"],
        n_critic_updates=settings["epochs"],
        **_on_policy(env, settings, seed),
    )


def recurrent_ppo(env: Any, settings: Settings, seed: int, *, memory: int) -> Any:
    """It has only an LSTM. The critic shares that, as ours reads the policy's state."""
    from sb3_contrib import RecurrentPPO

    sizes = {"lstm_hidden_size": memory, "net_arch": {"pi": [], "vf": [64, 64]}}
    return RecurrentPPO(
        "MlpLstmPolicy",
        n_epochs=settings["epochs"],
        clip_range=settings["clip_range"],
        policy_kwargs=sizes | {"shared_lstm": True, "enable_critic_lstm": False},
        **_on_policy(env, settings, seed),
    )
