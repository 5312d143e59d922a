"""Games whose rules are drawn from a number, and plain PettingZoo loops that say what each agent earns in them."""

import collections
import copy

import numpy as np
from game_envs import pettingzoo
from gymnasium import spaces


class Expedition(pettingzoo.ParallelEnv):
    """Agents join and leave at drawn times, and may be paid while they are away. No observation comes twice."""

    metadata = {"name": "expedition"}

    def __init__(self, rules):
        rng = np.random.default_rng(rules)
        self.possible_agents = [f"agent_{number}" for number in range(rng.integers(2, 5))]
        self.pays_absent = ("never", "at the end", "always")[rules % 3]
        self.longest = int(rng.integers(3, 12))

    def observation_space(self, agent):
        return spaces.Box(0, 99, (3,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.t = 0
        self.mark = self.rng.random()
        leader, quitter, *others = self.possible_agents
        self.stays = {leader: (0, self.longest), quitter: (0, int(self.rng.integers(1, self.longest)))}
        for name in others:
            self.stays[name] = sorted(self.rng.choice(self.longest + 1, 2, replace=False).tolist())
        self.agents = self._present()
        return self._shown(self.agents)

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.t += 1
        self.agents = self._present()
        shown = paid = sorted({*actions, *self.agents})
        if self.pays_absent == "always" or (self.pays_absent == "at the end" and not self.agents):
            paid = self.possible_agents
        rewards = {name: float(self.rng.integers(1, 100) + actions.get(name, 0)) for name in paid}
        terminations = {name: name not in self.agents and self.t % 2 == 0 for name in shown}
        truncations = {name: name not in self.agents and self.t % 2 == 1 for name in shown}
        observations, infos = self._shown(shown)
        return observations, rewards, terminations, truncations, infos

    def _present(self):
        return [name for name, (start, stop) in self.stays.items() if start <= self.t < stop]

    def _shown(self, names):
        observations = {name: np.float32([int(name[-1]), self.t, self.mark]) for name in names}
        return observations, {name: {"t": self.t, "legal": np.arange(3) != self.t % 3} for name in names}


Step = collections.namedtuple("Step", "observation action reward next_observation terminated truncated info")


def play_parallel(env, choose, seed=None):
    """Each agent's steps in one game. What it is paid before or after them goes to the first or the last."""
    observations, _ = env.reset(seed=seed)
    steps = collections.defaultdict(list)
    early = collections.Counter()
    while env.agents:
        actions = {name: choose(name, observations[name]) for name in env.agents}
        following, rewards, terminations, truncations, infos = env.step(actions)
        for name, action in actions.items():
            ending = terminations[name], truncations[name]
            steps[name].append(
                Step(observations[name], action, early.pop(name, 0), following[name], *ending, infos[name])
            )
        for name, reward in rewards.items():
            if name in steps:
                steps[name][-1] = steps[name][-1]._replace(reward=steps[name][-1].reward + reward)
            else:
                early[name] += reward
        observations = following
    return dict(steps)


class Table(pettingzoo.AECEnv):
    """Each move pays everybody. It may put a player out or end the game, and a drawn player moves next."""

    metadata = {"name": "table"}

    def __init__(self, rules):
        rng = np.random.default_rng(rules)
        self.possible_agents = [f"player_{number}" for number in range(rng.integers(2, 5))]
        self.end_chance, self.out_chance = rng.uniform(0.1, 0.4, 2)
        self.pays_absent = rules % 2 == 1
        self.board = np.zeros(2, np.float32)

    def observation_space(self, agent):
        return spaces.Box(0, 999, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return self.board

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.board[:] = 0, self.rng.random()
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self._skip_agent_selection = None
        self._pass_turn()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        assert self.infos[agent]["action_mask"][action], "an illegal move"
        self.board[0] += 1
        self._cumulative_rewards[agent] = 0.0
        paid = self.possible_agents if self.pays_absent else self.agents
        self.rewards = {name: float(self.rng.integers(-9, 9) + action) for name in paid}
        for name in self.agents:
            self._cumulative_rewards[name] += self.rewards[name]
        if self.rng.random() < self.end_chance:
            flags = self.terminations if self.rng.random() < 0.5 else self.truncations
            flags.update(dict.fromkeys(self.agents, True))
        elif self.rng.random() < self.out_chance:
            self.terminations[self.agents[self.rng.integers(len(self.agents))]] = True
        self._pass_turn()
        return self._deads_step_first()

    def _pass_turn(self):
        playing = [name for name in self.agents if not (self.terminations[name] or self.truncations[name])]
        self.agent_selection = playing[self.rng.integers(len(playing))] if playing else self.agents[0]
        legal = (np.arange(3) != self.board[0] % 3).astype(np.int8)
        self.infos = {name: {"action_mask": legal * (name in playing)} for name in self.agents}


def play_turns(env, seed, seat, actions, opponent):
    """The observations that a seat acts on, its reward for each move, and its last flags, in a plain loop.

    A seat that never moves has no observation and one reward.
    """
    env.reset(seed=seed)
    actions = iter(actions)
    observations, rewards, flags = [], [0.0], None
    for agent in env.agent_iter():
        observation, _, terminated, truncated, info = env.last()
        if terminated or truncated:
            if agent == seat:
                flags = terminated, truncated
            env.step(None)
            continue
        if agent == seat:
            if observations:
                rewards.append(0.0)
            observations.append(copy.deepcopy(observation))
        env.step(next(actions) if agent == seat else opponent(observation, info))
        rewards[-1] += env.rewards.get(seat, 0.0)
    return observations, rewards, flags
