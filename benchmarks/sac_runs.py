"""One run of SAC, in the venv of its library: `python sac_runs.py LIBRARY ENV WIDTH MINIBATCH STEPS`.

Each takes one gradient step for each env step after the first 1,000, with two hidden layers of ReLUs in the actor and
in both critics. It prints its seconds, which leave out the imports, and RLtools' compiling of C++.
"""

import sys
import time

import gymnasium as gym

WARM_UP = 1000
ENVS = 8
GAMMA = 0.98
TAU = 0.01


def nbrollout(env: str, width: int, minibatch: int, steps: int) -> float:
    import keras

    from nbrollout import RolloutPool, SquashedGaussian, learn

    began = time.perf_counter()
    with gym.make(env) as sample:
        shapes = sample.observation_space.shape, sample.action_space.shape
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    actor = keras.Sequential([keras.Input(shapes[0]), *hidden, keras.layers.Dense(2 * shapes[1][0])])
    with RolloutPool(env, SquashedGaussian(actor), num_envs=ENVS) as pool:
        critics = [learn.make_critic(pool, with_actions=True, hidden=(width,) * 2, activation="relu") for _ in range(2)]
        settings = {"minibatch_size": minibatch, "learning_starts": WARM_UP, "gamma": GAMMA, "tau": TAU}
        learn.sac(pool, total_steps=steps, critics=critics, progress=False, **settings)
        return time.perf_counter() - began


def sbx(env: str, width: int, minibatch: int, steps: int) -> float:
    """It collects and updates in blocks of the same size as ours, which is also its fastest way."""
    from sbx import SAC
    from stable_baselines3.common.env_util import make_vec_env

    began = time.perf_counter()
    settings = {"batch_size": minibatch, "learning_starts": WARM_UP, "gamma": GAMMA, "tau": TAU, "learning_rate": 1e-3}
    blocks = {"train_freq": 128 // ENVS, "gradient_steps": 128}
    model = SAC("MlpPolicy", make_vec_env(env, ENVS), policy_kwargs={"net_arch": [width] * 2}, **settings, **blocks)
    model.learn(steps)
    model.predict(model.env.reset())  # This waits for the last update.
    return time.perf_counter() - began


def rltools(env: str, width: int, minibatch: int, steps: int) -> float:
    from rltools import SAC

    sizes = {"ACTOR_HIDDEN_DIM": width, "CRITIC_HIDDEN_DIM": width}
    sizes |= {"ACTOR_BATCH_SIZE": minibatch, "CRITIC_BATCH_SIZE": minibatch}
    settings = {"STEP_LIMIT": steps, "N_WARMUP_STEPS": WARM_UP, "GAMMA": GAMMA, "CRITIC_POLYAK": 1 - TAU}
    module = SAC(lambda: gym.wrappers.RescaleAction(gym.make(env), -1, 1), enable_evaluation=False, **sizes, **settings)
    began = time.perf_counter()
    state = module.State(0)
    while not state.step():
        pass
    return time.perf_counter() - began


if __name__ == "__main__":
    library, env_id, *numbers = sys.argv[1:]
    print({"nbrollout": nbrollout, "sbx": sbx, "rltools": rltools}[library](env_id, *map(int, numbers)))
