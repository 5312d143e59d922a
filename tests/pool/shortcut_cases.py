"""The envs, heads and options over which every shortcut is held to the general way, and a plain loop as the oracle."""

from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import nbrollout as nbr
from nbrollout.envs import seeding

ENTRIES = 3
STATE = 2
LOG_STD = -0.5
EPSILON = 0.3


class Walk(nbr.CompiledEnv):
    """Its observations depend on its actions and on chance. Episodes end in both ways, and rewards aren't whole."""

    max_episode_steps = 12
    place: int = 0
    weather: int = 0

    def __init__(self, action_space, dtype):
        self.action_space = action_space
        self.observation_space = spaces.Box(0, 9, (ENTRIES,), dtype)

    def start(self, rng):
        self.place = int(rng.integers(0, 10))
        self.weather = 0

    def push(self, action):
        return action

    def advance(self, action, rng):
        push = self.push(action)
        self.place = (self.place + push + 20) % 10
        self.weather = int(rng.integers(0, 10))
        return 0.1 * push + rng.random(), rng.random() < 0.08

    def observe(self, out):
        out[0] = self.place
        out[1] = self.weather
        out[2] = 9 - self.place


class MaskedWalk(Walk):
    def legal(self, out):
        out[:] = 1
        out[self.place % 3] = 0


class ArrayWalk(Walk):
    def push(self, action):
        return int(3 * action[0] + action[1])


class Uncompiled(gym.Wrapper):
    """Hides a `CompiledEnv`, so that a pool takes it for an ordinary one."""

    unwrapped = property(lambda self: self)


class InDict(Uncompiled):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict({"seen": env.observation_space})

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return {"seen": observation}, info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return {"seen": observation}, *rest


class TwoWalkers(ParallelEnv):
    """Each agent has an env of its own, so one is often out of the game before the other."""

    possible_agents = ["left", "right"]

    def __init__(self, make):
        self.walks = {agent: make() for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.walks[agent].observation_space

    def action_space(self, agent):
        return self.walks[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        results = {}
        for number, agent in enumerate(self.agents):
            results[agent] = self.walks[agent].reset(seed=None if seed is None else 2 * seed + number)
        return [{agent: result[at] for agent, result in results.items()} for at in range(2)]

    def step(self, actions):
        results = {agent: self.walks[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, result in results.items() if not (result[2] or result[3])]
        return [{agent: result[at] for agent, result in results.items()} for at in range(5)]


@dataclass(frozen=True)
class Case:
    """`takes` names the shortcuts between the head and the env that must be taken. No other one may be."""

    takes: str
    head: str = "Categorical"
    actions: spaces.Space = field(default_factory=lambda: spaces.Discrete(5))
    hidden: tuple = ((18, "tanh"),)
    last: str | None = None
    dtype: type = np.float32
    num_envs: int = 3
    is_keras: bool = True
    is_compiled: bool = False
    is_dict: bool = False
    stepper: str | None = None
    """It is "game" or "batched" for envs of those kinds, whose own tests hold them to plain loops."""
    normalize: bool = False
    mask: bool = False
    critic: str | None = None
    """"separate", or "own" for a network that gives the value too."""
    state: bool = False
    persistence: float = 0.0
    width: int | None = None
    """The size of the network's output, if it isn't the usual one for the actions."""

    @property
    def sizes(self):
        """The number of choices in each part of a discrete action."""
        return np.ravel(self.actions.n if isinstance(self.actions, spaces.Discrete) else self.actions.nvec)

    def plain_env(self):
        cls = ArrayWalk if self.actions.shape else Walk
        return (MaskedWalk if self.mask else cls)(self.actions, self.dtype)

    def factory(self):
        make = self.plain_env
        if self.stepper == "game":
            return nbr.MultiAgent(lambda: TwoWalkers(make))
        if self.stepper == "batched":
            return nbr.Batched(lambda num_envs: gym.vector.SyncVectorEnv([lambda: Uncompiled(make())] * num_envs))
        wrapper = InDict if self.is_dict else Uncompiled
        return make if self.is_compiled else lambda: wrapper(make())

    def policy(self):
        net = self._network()
        options = {"Gaussian": {"log_std": LOG_STD}, "EpsilonGreedy": {"epsilon": EPSILON}}.get(self.head, {})
        if self.critic:
            options["critic"] = net if self.critic == "own" else nbr.NumpyMLP([ENTRIES, 4, 1], seed=1)
        if self.state:
            options["state"] = np.zeros(STATE)
        if self.persistence:
            options["persistence"] = self.persistence
        if self.mask:
            options["mask"] = "action_mask"
        if self.normalize:
            options["normalize"] = nbr.RunningNorm(clip=1.2)
            options["normalize"].update(np.random.default_rng(0).uniform(0, 9, (20, ENTRIES)))
        return getattr(nbr, self.head)(net, **options)

    def _network(self):
        is_box = isinstance(self.actions, spaces.Box)
        width = self.width or (self.actions.shape[0] if is_box else int(self.sizes.sum()))
        if not self.is_keras:
            return nbr.NumpyMLP([ENTRIES, *[units for units, _ in self.hidden], width], seed=0)
        from keras import Input, Model, layers

        seen = Input((ENTRIES,), name="seen")
        inputs = {"seen": seen} if self.is_dict else seen
        x = seen
        if self.state:
            inputs = [seen, Input((STATE,))]
            x = layers.Concatenate()(inputs)
        for units, activation in self.hidden:
            x = layers.Dense(units, activation)(x)
        outputs = [layers.Dense(width, self.last)(x)]
        if self.state:
            outputs.append(layers.Dense(STATE, "tanh")(x))
        if self.critic == "own":
            outputs.append(layers.Dense(1)(x))
        return Model(inputs, outputs if len(outputs) > 1 else outputs[0])


def check_against_a_plain_loop(case, policy, batch, seed):
    """Steps each env by hand with the batch's actions, and works out those from the network and the env's noise."""
    seen = batch.observations["seen"] if case.is_dict else batch.observations
    following = batch.next_observations["seen"] if case.is_dict else batch.next_observations
    outputs, states, values = _forward(case, policy, seen, batch.extras.get("state"))
    for index in range(case.num_envs):
        env = case.plain_env()
        rng = np.random.default_rng(seeding.sequence(seed, seeding.SeedUse.NOISE, index, 0))
        observation, info = env.reset(seed=seeding.env_seed(seed, index, 0))
        state = np.zeros(STATE)
        for t in range(batch.steps):
            at = t, index
            assert (seen[at] == observation).all()
            if case.state:
                np.testing.assert_allclose(batch.extras["state"][at], state, atol=1e-4)
                state = states[at]
            if case.mask:
                assert (batch.extras["mask"][at] == info["action_mask"]).all()
            action, log_prob = _sample(case, outputs[at], info.get("action_mask"), rng, batch.actions[at])
            np.testing.assert_allclose(batch.actions[at], action, atol=1e-3)
            if log_prob is not None:
                np.testing.assert_allclose(batch.extras["log_probs"][at], log_prob, atol=1e-3)
            action = batch.actions[at]
            if isinstance(case.actions, spaces.Box):
                action = np.clip(action, case.actions.low, case.actions.high)
            observation, reward, terminated, truncated, info = env.step(action)
            assert (following[at] == observation).all()
            assert (batch.rewards[at], batch.terminated[at], batch.truncated[at]) == (reward, terminated, truncated)
            if terminated or truncated:
                observation, info = env.reset()
                state = np.zeros(STATE)
    if case.critic:
        np.testing.assert_allclose(batch.extras["values"], values, atol=1e-4)
        np.testing.assert_allclose(batch.extras["next_values"], _forward(case, policy, following, states)[2], atol=1e-4)


def _forward(case, policy, observations, states):
    """The output, the new state and the value, from the user's own networks."""
    lead = observations.shape[:2]
    rows = observations.reshape(-1, ENTRIES).astype(np.float32)
    if case.normalize:
        rows = np.clip((rows - policy.normalize.mean) / np.sqrt(policy.normalize.var), -1.2, 1.2).astype(np.float32)
    inputs = [rows, states.reshape(-1, STATE)] if case.state else rows
    found = policy.net({"seen": inputs} if case.is_dict else inputs)
    found = found if isinstance(found, list) else [found]
    if case.critic == "separate":
        found.append(policy.critic(rows))
    found = [np.asarray(each, np.float64).reshape(*lead, -1) for each in found]
    return found[0], found[1] if case.state else None, found[-1][..., 0]


def _sample(case, output, mask, rng, taken):
    """One action and its log-probability, by the textbook's formulas."""
    space = case.actions
    if case.head in ("Gaussian", "SquashedGaussian"):
        mean, log_std = np.split(output, 2) if case.width else (output, np.full(len(output), LOG_STD))
        noise = rng.standard_normal(len(mean))
        sample = mean + np.exp(log_std) * noise
        log_prob = np.sum(-0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi))
        if case.head == "Gaussian":
            return sample, log_prob
        half = (space.high - space.low) / 2
        return space.low + half * (np.tanh(sample) + 1), log_prob - np.sum(np.log(half / np.cosh(sample) ** 2))
    if isinstance(space, spaces.MultiBinary):  # How a switch uses its noise is the head's own affair.
        return taken, np.sum(taken * output - np.logaddexp(0, output))
    if isinstance(space, spaces.Box):
        return output, None
    scores = np.log(output) if case.last == "softmax" else output
    scores = scores if mask is None else np.where(mask, scores, -np.inf)
    if case.head == "Deterministic":
        return scores.argmax() + space.start, None
    if case.head == "EpsilonGreedy":
        explores, which = rng.random(2)
        legal = np.flatnonzero(scores > -np.inf)
        action = legal[int(which * len(legal))] if explores < EPSILON else scores.argmax()
        return action + space.start, np.log(EPSILON / len(legal) + (1 - EPSILON if action == scores.argmax() else 0))
    parts = np.split(scores, np.cumsum(case.sizes)[:-1])
    picks = [(part + rng.gumbel(size=len(part))).argmax() for part in parts]
    log_prob = sum(part[pick] - np.logaddexp.reduce(part) for part, pick in zip(parts, picks))
    return np.reshape(picks, space.shape) + space.start, log_prob
