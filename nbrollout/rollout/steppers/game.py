"""Steps PettingZoo parallel envs in a worker. Each agent of each game has a column of the buffer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbrollout.core.spaces import FlatSpace, map_nested
from nbrollout.core.task import CallerError, UserCodeError
from nbrollout.data.fragment import NO_FINALS, FinalObservations
from nbrollout.envs import api_checks
from nbrollout.envs.group import user_code
from nbrollout.rollout.buffer import write_leaves
from nbrollout.rollout.steppers.base import EnvEpisode, EpisodeStepper
from nbrollout.rollout.steppers.late_rewards import LastStep, copy_row


@dataclass(eq=False)
class AgentEpisode:
    """One agent's part in the game that is under way."""

    name: Any
    is_alive: bool = False
    has_left: bool = False
    length: int = 0
    total: float = 0.0
    early_reward: float = 0.0
    """What it was paid up to the step in which it joined. Those steps aren't its own, so its first step gets it."""
    late_reward: float = 0.0
    """What it was paid after it left, which its last step gets."""
    last_step: LastStep | None = None


@dataclass(eq=False)
class GameEpisode(EnvEpisode):
    """A parallel env and the game that it is in."""

    agents: list[AgentEpisode] = field(default_factory=list)
    pays_late: bool = False
    """Whether the env has listed an agent that had left among its rewards, in this game or an earlier one."""
    try_late_pay: Callable[[], bool] = field(kw_only=True)
    """Plays a game on a copy of the env, and tells whether that paid an agent which had left."""

    def reset(self, flat_space: FlatSpace, seed: int | None = None, options: Any = None) -> list[list[Any]]:
        self.seed = seed
        self.length = 0
        game = self.env
        with user_code(self.index, "in reset" if seed is None else f"in reset with seed {seed}"):
            observations, infos = api_checks.reset_with_seed(game, seed, options)
            present = _present(game)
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

    def _set_up(self) -> None:
        self._agents = [agent for game in self.episodes for agent in game.agents]
        self._width = len(self.episodes[0].agents)
        self.alive = np.zeros(self.buffer.flags.shape[1:], bool)
        self._rewards = np.zeros(self.buffer.flags.shape[1:])
        self._last_steps: dict[tuple[int, int], LastStep] = {}
        """With `autoreset`, by step and column. They are written after the buffer's last step, with all they earned."""
        self._finals = NO_FINALS

    def step(self, actions: list[np.ndarray], t: int) -> list[int] | None:
        actions = self._clip(actions)
        restarted: list[int] = []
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
        if self._last_steps and t + 1 == len(self.alive):
            self._write_last_steps()
        return restarted or None

    def finals(self) -> FinalObservations:
        return self._finals

    def complete(self, actions: list[np.ndarray], extras: dict[str, Any]) -> np.ndarray:
        if any(step.is_from_earlier_batch for step in self._last_steps.values()):
            # Some of the arrays are read-only, or share their memory with others.
            extras.update({name: map_nested(np.array, value) for name, value in extras.items()})
        for (t, column), step in self._last_steps.items():
            if step.is_from_earlier_batch:
                step.put_choice(actions, extras, (t, column))
            elif self._agents[column].last_step is step:
                step.keep_choice(actions, extras, (t, column))
                if not step.was_sent:  # The steps before it break off here, as at a batch's end.
                    self.buffer.flags[2, t, column] = True
        return self.alive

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
        game = self.episodes[number]
        nest = self._action_flat_space.nest
        first = number * self._width
        columns = list(enumerate(game.agents, first))
        moves = {agent.name: nest([part[column] for part in actions]) for column, agent in columns if agent.is_alive}
        observations, rewards, terminations, truncations, infos = game.env.step(moves)
        present = _present(game.env)
        begun = []
        for column, agent in columns:
            name = agent.name
            terminated = bool(terminations.get(name))
            truncated = bool(truncations.get(name))
            has_ended = terminated or truncated
            if not agent.is_alive and (has_ended or name not in present):
                if name in rewards:
                    self._pay_absent(game, agent, api_checks.as_reward(rewards[name]), (t, column))
                continue
            _check_agent(agent, name in observations, has_ended or name in present)
            parts = self._flat_space.fit(observations[name], f"The observation of {name!r} from step()")
            write_leaves(self.buffer.observations, (t + 1, column), parts)
            reward = api_checks.as_reward(rewards.get(name, 0.0))
            info = infos.get(name) or {}
            game.infos[column - first] = info
            if self.mask_reader:
                mask = self.mask_reader.read(game.env, observations[name], info, has_ended=has_ended, agent=name)
                self.mask_reader.masks[t + 1, column] = self.mask_reader.next_masks[t, column] = mask
            if info and self._copy_info:
                self.infos[t * len(self._agents) + column] = self._copy_info(info)
            if not agent.is_alive:
                agent.is_alive = True
                agent.early_reward += reward
                begun.append(column)
                continue
            reward += agent.early_reward
            self._rewards[t, column] = reward
            agent.total += reward
            agent.length += 1
            agent.early_reward = 0.0
            if has_ended:
                self._leave(agent, terminated, truncated, (t, column))
        if any(agent.is_alive for agent in game.agents):
            return begun
        if not self._autoreset:
            self._finish({number: t + 1})
            return []
        for column, agent in columns:
            step = agent.last_step
            if step is not None and step.is_from_earlier_batch and (step.reward or not step.was_sent):
                self._last_steps[0, column] = step
        for column, parts in enumerate(game.reset(self._flat_space), first):
            write_leaves(self.buffer.observations, (t + 1, column), parts)
        game.length = -(t + 1)
        self._agents[first : first + self._width] = game.agents
        self._read_masks(t + 1, range(first, first + self._width))
        return list(range(first, first + self._width))

    def _leave(self, agent: AgentEpisode, terminated: bool, truncated: bool, at: tuple[int, int]) -> None:
        t, column = at
        agent.is_alive = False
        agent.has_left = True
        if not self._autoreset:
            self._record_end(t, column, terminated, truncated, agent.total, agent.length)
            return
        agent.last_step = self._last_steps[at] = LastStep(
            terminated=terminated,
            truncated=truncated,
            reward=self._rewards[at],
            total=agent.total,
            length=agent.length,
            observation=copy_row(self.buffer.observations, at),
            final_observation=copy_row(self.buffer.observations, (t + 1, column)),
            info=self.infos.get(t * len(self._agents) + column),
        )

    def _pay_absent(self, game: GameEpisode, agent: AgentEpisode, reward: float, at: tuple[int, int]) -> None:
        if not agent.has_left:
            agent.early_reward += reward
            return
        game.pays_late = True
        agent.late_reward += reward
        if agent.last_step is None:  # A whole game is being played, whose own rewards are the sums of these rows.
            self._rewards[at] = reward
        else:
            agent.last_step.reward += reward
            agent.last_step.total += reward

    def _write_last_steps(self) -> None:
        """Ends the episodes in the buffer, but takes out of it the last steps that may yet be paid."""
        written = []
        for at in sorted(self._last_steps):
            t, column = at
            step = self._last_steps[at]
            position = t * len(self._agents) + column
            if self._agents[column].last_step is step and self._pays_late(self.episodes[column // self._width]):
                self.alive[at] = False
                self._rewards[at] = 0.0
                self.infos.pop(position, None)
                continue
            if step.is_from_earlier_batch:
                self.alive[at] = True
                write_leaves(self.buffer.observations, at, step.observation)
                if step.info:
                    self.infos[position] = step.info
            self.buffer.flags[:2, t, column] = step.terminated, step.truncated
            self._rewards[at] = step.reward
            self.ended.append((t, column, step.total, step.length))
            step.reward = 0.0
            step.was_sent = True
            written.append(at)
        if written:
            observations = self._flat_space.empty(len(written))
            for row, at in enumerate(written):
                write_leaves(observations, row, self._last_steps[at].final_observation)
            steps, columns = np.array(written, np.intp).T
            self._finals = FinalObservations(steps, columns, observations)

    def _pays_late(self, game: GameEpisode) -> bool:
        # Waiting until the env is seen to pay late would be too late for the game in which it first does.
        if not game.pays_late and game.env.seems_to_pay_late is None:
            game.env.seems_to_pay_late = game.try_late_pay()
        return game.pays_late or game.env.seems_to_pay_late


def _present(game: Any) -> Sequence[Any]:
    present = game.present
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
