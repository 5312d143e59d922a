"""Steps PettingZoo parallel envs in a worker. Each agent of each game has a column of the buffer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbrollout.envs import api_checks
from nbrollout.envs.group import user_code
from nbrollout.rollout.buffer import write_leaves
from nbrollout.rollout.stepper import EnvEpisode, EpisodeStepper
from nbrollout.spaces import FlatSpace
from nbrollout.task import CallerError, UserCodeError


@dataclass(eq=False)
class AgentEpisode:
    """One agent's part in the game that is under way."""

    name: Any
    is_alive: bool = False
    has_left: bool = False
    length: int = 0
    total: float = 0.0
    early_reward: float = 0.0
    """What it was paid in the step in which it joined. That step isn't its own, so its first step gets it."""


@dataclass(eq=False)
class GameEpisode(EnvEpisode):
    """A parallel env and the game that it is in."""

    agents: list[AgentEpisode] = field(default_factory=list)

    def reset(self, flat_space: FlatSpace, seed: int | None = None, options: Any = None) -> list[list[Any]]:
        self.seed, self.length, game = seed, 0, self.env
        with user_code(self.index, "in reset" if seed is None else f"in reset with seed {seed}"):
            observations, infos = api_checks.reset_with_seed(game, seed, options)
            present = _known(game, game.env.agents)
            if not present:
                raise ValueError("After reset(), the game's `agents` is empty. List the agents that begin.")
            self.agents = [AgentEpisode(name, name in present) for name in game.agents]
            self.infos = [infos.get(name) or {} for name in game.agents]
            # An agent that joins later has no observation yet, and a policy must be given a valid one all the same.
            shown = [name if name in present else present[0] for name in game.agents]
            return [flat_space.fit(observations[name], f"The observation of {name!r} from reset()") for name in shown]


class GameStepper(EpisodeStepper):
    """Steps each game in turn, with the actions of the agents that are in it. A game ends when all are out."""

    episodes: Sequence[GameEpisode]
    alive: np.ndarray

    def start(self) -> None:
        self._agents = [agent for game in self.episodes for agent in game.agents]
        self._width = len(self.episodes[0].agents)
        self.alive = np.zeros(self.buffer.flags.shape[1:], bool)
        self._rewards = np.zeros(self.buffer.flags.shape[1:])
        super().start()

    def step(self, actions: list[np.ndarray], t: int) -> list[int] | None:
        actions, restarted = self._clip(actions), list[int]()
        self.alive[t] = [agent.is_alive for agent in self._agents]
        for array in self.buffer.observations:  # An agent that is out keeps its last observation.
            array[t + 1] = array[t]
        if self.mask_reader:
            self.mask_reader.next_masks[t] = 0
        for number in range(len(self.episodes)):
            if number not in self.finished:
                self._stats.heartbeat += 1
                if self._stats.check_in_requested:
                    self._stats.check_in()
                try:
                    restarted += self._step_game(number, actions, t)
                except (UserCodeError, CallerError):
                    raise
                except (Exception, SystemExit) as error:
                    raise UserCodeError(*self.episodes[number].locate(t)) from api_checks.explained(error)
        if self.mask_reader:
            self._check_masks(t + 1)
        return restarted or None

    def idle(self) -> list[int]:
        return [column for column, agent in enumerate(self._agents) if not agent.is_alive]

    def finish(self, steps: int) -> np.ndarray:
        for game in self.episodes:
            game.length += steps
        return self._rewards[:steps]

    def locate(self, column: int, t: int) -> tuple[str, str]:
        who, when = self.episodes[column // self._width].locate(t)
        return who, f"for {self._agents[column].name!r} {when}"

    def _agent_name(self, column: int) -> Any:
        return self._agents[column].name

    def _step_game(self, number: int, actions: list[np.ndarray], t: int) -> list[int]:
        """Returns the columns in which an agent's episode begins with the next step."""
        game, nest, first = self.episodes[number], self._action_flat_space.nest, number * self._width
        columns = list(enumerate(game.agents, first))
        moves = {agent.name: nest([part[column] for part in actions]) for column, agent in columns if agent.is_alive}
        observations, rewards, terminations, truncations, infos = game.env.step(moves)
        present, begun = _known(game.env, game.env.env.agents), []
        for column, agent in columns:
            name = agent.name
            terminated, truncated = bool(terminations.get(name)), bool(truncations.get(name))
            has_ended = terminated or truncated
            if not agent.is_alive and (has_ended or name not in present):
                continue
            _check_agent(agent, name in observations, has_ended or name in present)
            parts = self._flat_space.fit(observations[name], f"The observation of {name!r} from step()")
            write_leaves(self.buffer.observations, (t + 1, column), parts)
            reward, info = api_checks.as_reward(rewards.get(name, 0.0)), infos.get(name) or {}
            game.infos[column - first] = info
            if self.mask_reader:
                mask = self.mask_reader.read(game.env, observations[name], info, has_ended=has_ended, agent=name)
                self.mask_reader.masks[t + 1, column] = self.mask_reader.next_masks[t, column] = mask
            if info and self._copy_info:
                self.infos[t * len(self._agents) + column] = self._copy_info(info)
            if not agent.is_alive:
                agent.is_alive, agent.early_reward = True, reward
                begun.append(column)
                continue
            self._rewards[t, column] = reward = reward + agent.early_reward
            agent.total, agent.length, agent.early_reward = agent.total + reward, agent.length + 1, 0.0
            if has_ended:
                agent.is_alive, agent.has_left = False, True
                self._record_end(t, column, terminated, truncated, agent.total, agent.length)
        if any(agent.is_alive for agent in game.agents):
            return begun
        if not self._autoreset:
            self._finish({number: t + 1})
            return []
        for column, parts in enumerate(game.reset(self._flat_space), first):
            write_leaves(self.buffer.observations, (t + 1, column), parts)
        game.length, self._agents[first : first + self._width] = -(t + 1), game.agents
        self._read_masks(t + 1, range(first, first + self._width))
        return list(range(first, first + self._width))


def _known(game: Any, present: Sequence[Any]) -> Sequence[Any]:
    for name in present:
        if name not in game.agents:
            raise ValueError(f"The agent {name!r} is not in possible_agents, so the batch has no column for it.")
    return present


def _check_agent(agent: AgentEpisode, has_observation: bool, is_accounted_for: bool) -> None:
    if agent.has_left:
        raise ValueError(
            f"{agent.name!r} is in `agents` after its episode ended. Remove it when it is terminated or truncated; "
            "an agent that comes back needs a new name in possible_agents."
        )
    if not is_accounted_for:
        raise ValueError(f"{agent.name!r} left `agents` without being terminated or truncated. Set one of the two.")
    if not has_observation:
        raise ValueError(f"step() gave no observation for {agent.name!r}. Give one in its last step too.")
