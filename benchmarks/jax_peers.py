"""Runs in a peer's own venv: `python jax_peers.py gymnax|rejax SIZE ENV`. It prints a figure per line of input."""

import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def gymnax_rate(envs: int, env_id: str) -> Callable[[], float]:
    """Steps a second, in one jitted scan of 128 steps that samples from a 64×64 tanh network and keeps the batch."""
    import gymnax

    env, params = gymnax.make(env_id)
    is_discrete = env_id == "CartPole-v1"
    key = jax.random.PRNGKey(0)
    sizes = [(4, 64), (64, 64), (64, 2)] if is_discrete else [(3, 64), (64, 64), (64, 1)]
    weights = [(jax.random.normal(key, size) / size[0] ** 0.5, jnp.zeros(size[1])) for size in sizes]

    @jax.jit
    def collect(weights: Any, carry: Any) -> Any:
        def step(carry: Any, _: Any) -> Any:
            key, observations, states = carry
            key, for_actions, for_envs = jax.random.split(key, 3)
            logits = observations
            for number, (kernel, bias) in enumerate(weights):
                logits = (jnp.tanh(logits) if number else logits) @ kernel + bias
            if is_discrete:
                actions = jax.random.categorical(for_actions, logits)
                log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), actions[:, None], 1)
            else:
                noise = jax.random.normal(for_actions, logits.shape)
                actions = logits + noise
                log_probs = (-0.5 * noise**2 - 0.918939).sum(1)
            following, states, *outcome, _ = jax.vmap(env.step, (0, 0, 0, None))(
                jax.random.split(for_envs, envs), states, actions, params
            )
            return (key, following, states), (observations, actions, log_probs, *outcome)

        return jax.lax.scan(step, carry, None, 128)

    carry = collect(weights, (key, *jax.vmap(env.reset, (0, None))(jax.random.split(key, envs), params)))[0]

    def measure() -> float:
        nonlocal carry
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < 0.25:
            carry, count = jax.block_until_ready(collect(weights, carry))[0], count + 1
        return count * 128 * envs / elapsed

    return measure


def rejax_seconds(steps: int, env_id: str) -> Callable[[], float]:
    """Trains PPO with `nbrollout.learn.ppo`'s default sizes, and no evaluation. The first call includes compiling."""
    import rejax

    sizes = {"num_envs": 16, "num_steps": 128, "num_epochs": 10, "num_minibatches": 16}
    settings = {"learning_rate": 1e-3, "gamma": 0.98, "max_grad_norm": 0.5, "agent_kwargs": {"activation": "tanh"}}
    ppo = rejax.PPO.create(env=env_id, total_timesteps=steps, eval_freq=steps, **sizes, **settings)
    train, seeds = jax.jit(ppo.replace(eval_callback=lambda *_: jnp.zeros(())).train), iter(range(1000))

    def measure() -> float:
        began = time.perf_counter()
        jax.block_until_ready(train(jax.random.PRNGKey(next(seeds))))
        return time.perf_counter() - began

    return measure


if __name__ == "__main__":
    measure = {"gymnax": gymnax_rate, "rejax": rejax_seconds}[sys.argv[1]](int(sys.argv[2]), sys.argv[3])
    print("ready", flush=True)
    for _ in sys.stdin:
        print(measure(), flush=True)
