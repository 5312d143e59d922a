"""`TurnBased`: a PettingZoo turn-based game as an ordinary env. It runs in the notebook or in a worker."""

import copy
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout import saved_spaces
from nbrollout.envs import factories, foreign
from nbrollout.policy.frozen import FrozenPolicy

_MAX_DEALS = 1000


class TurnBased(gym.Env):
    """A Gymnasium env in which the learner has one seat of a PettingZoo turn-based game, and `opponent` the others.

    A step is the learner's move and all the moves up to its next turn. Its reward is all that the learner earned in
    them. Each info has the learner's `seat`, and the game's `action_mask` if there is one, so give the head
    `mask="action_mask"`. For self-play, call `pool.set_attr("opponent", pool.policy.frozen())` now and then.

    Args:
        make: A function that returns the game, such as `tictactoe_v3.env`.
        opponent: A `FrozenPolicy`, a function from one observation to an action, or None for random legal moves.
        seat: The learner's seat, as an agent's name or its index. With None, it is drawn anew for each episode.

    Raises:
        TypeError: `make` doesn't give a turn-based game, or `opponent` can't be called.
        ValueError: There is no such seat, or the seats that the learner may get have different spaces.

    Example:
        >>> from pettingzoo.classic import tictactoe_v3
        >>> with nbr.RolloutPool(nbr.TurnBased(tictactoe_v3.env), nbr.Random(mask="action_mask"), seed=0) as pool:
        ...     sorted(set(pool.episodes(100).returns.tolist()))
        [-1.0, 0.0, 1.0]
    """

    def __init__(self, make: Callable[..., Any], opponent: Any = None, seat: Any = None) -> None:
        self._make = foreign.game_factory(make, "TurnBased")
        self._game: Any = None
        self._learner: Any = None
        """The learner's agent while an episode is under way."""
        self._rng: np.random.Generator | None = None
        self._options: dict[str, Any] = {}
        self._seats = tuple(self.game.possible_agents)
        self._seat = self._agent_of(seat)
        self.observation_space, self.action_space = map(copy.deepcopy, self._spaces_of(self._seat))
        self.metadata = {**getattr(self.game, "metadata", {}), "name": foreign.game_name(make)}
        self.render_mode = getattr(self.game, "render_mode", None)
        self.opponent = opponent

    @property
    def game(self) -> Any:
        """The PettingZoo env. A copy of this env makes its own, and must be reset before it is stepped."""
        if self._game is None:
            self._game = foreign.check_game(self._make(**self._options), "TurnBased")
        return self._game

    @property
    def opponent(self) -> Any:
        """What plays the other seats. It can be replaced at any time."""
        return self._opponent

    @opponent.setter
    def opponent(self, opponent: Any) -> None:
        if hasattr(opponent, "frozen"):
            raise TypeError("opponent is a head, whose weights would change under the env. Pass policy.frozen().")
        if not (opponent is None or callable(opponent)):
            raise TypeError(
                f"opponent must be a FrozenPolicy, a function of one observation, or None; not {opponent!r:.80}."
            )
        for agent in self._seats if isinstance(opponent, FrozenPolicy) else ():
            if agent != self._seat:
                saved_spaces.check_fit(opponent, *self._spaces_of(agent), "The opponent", f"the seat {agent!r}")
        self._opponent, self._states = opponent, dict[Any, Any]()

    @property
    def seat(self) -> Any:
        """The name of the learner's seat from the next episode on, or None if it is drawn for each."""
        return self._seat

    @seat.setter
    def seat(self, seat: Any) -> None:
        agent = self._agent_of(seat)
        if self._spaces_of(agent) != (self.observation_space, self.action_space):
            raise ValueError(f"The seat {agent!r} has other spaces than this env. Make a new TurnBased for it.")
        self._seat = agent

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts a game, and plays the opponent's moves up to the learner's first turn.

        Args:
            seed: Seeds the game, the choice of seat and the opponent's sampling.
            options: Passed on to the game's `reset`.

        Returns:
            The learner's observation and info.

        Raises:
            RuntimeError: The game keeps ending before the learner has had a turn.
        """
        super().reset(seed=seed)
        if seed is not None or self._rng is None:
            # The game gets the same seed, so our own draws need another stream than that seed gives.
            self._rng = self.np_random.spawn(1)[0]
        for _ in range(_MAX_DEALS):
            seed = int(self._rng.integers(2**31)) if seed is None else seed
            self.game.reset(seed=seed, **({} if options is None else {"options": options}))
            seats = [agent for agent in self._seats if agent in self.game.agents] or self._seats
            self._learner = seats[self._rng.integers(len(seats))] if self._seat is None else self._seat
            self._states, seed = {}, None
            observation, self._early_reward, terminated, truncated, info = self._play_until_learner()
            if not (terminated or truncated):
                return observation, info
        raise RuntimeError(f"{_MAX_DEALS} games in a row ended before the learner had a turn. Give it another seat=.")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Plays the learner's move, and then the opponent's until it is the learner's turn again.

        Args:
            action: The learner's move.

        Returns:
            The observation, reward, `terminated`, `truncated` and info, as the learner's seat sees them.

        Raises:
            gymnasium.error.ResetNeeded: No episode is under way.
            ValueError: The opponent made an illegal move.
        """
        if self._learner is None:
            raise gym.error.ResetNeeded("Call reset() before step(): no episode is under way.")
        self.game.step(action)
        observation, reward, terminated, truncated, info = self._play_until_learner()
        reward, self._early_reward = reward + self._early_reward, 0.0
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        """Draws the game.

        Returns:
            Whatever the game's `render` does for its `render_mode`.
        """
        return self.game.render()

    def close(self) -> None:
        """Closes the game."""
        if self._game is not None:
            self._game.close()

    def _play_until_learner(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        game, learner = self.game, self._learner
        while (agent := game.agent_selection) != learner and game.agents:
            observation, _, terminated, truncated, info = game.last()
            game.step(None if terminated or truncated else self._opponent_move(agent, observation, info))
        if not game.agents:
            self._learner = None
            raise RuntimeError(f"The game ended without giving {learner!r} a last turn, in which to see its reward.")
        observation, reward, terminated, truncated, info = game.last()
        if terminated or truncated:
            self._learner = None
        info = {**info, "seat": learner}
        if (mask := _mask_of(observation, info)) is not None:
            info["action_mask"] = copy.copy(mask)
        return observation, float(reward), bool(terminated), bool(truncated), info

    def _opponent_move(self, agent: Any, observation: Any, info: Mapping[str, Any]) -> Any:
        opponent, mask, space = self._opponent, _mask_of(observation, info), self.game.action_space(agent)
        assert self._rng is not None
        if isinstance(opponent, FrozenPolicy):
            action, self._states[agent] = opponent._sample(observation, mask, self._states.get(agent), self._rng)
            return action
        is_masked = mask is not None and isinstance(space, gym.spaces.Discrete)
        if opponent is not None:
            action = opponent(observation)
            if is_masked and not (space.contains(action) and mask[action - space.start]):
                legal = (np.flatnonzero(mask) + space.start).tolist()
                raise ValueError(f"The opponent played {action!r:.80} as {agent!r}, but the legal moves are {legal}.")
            return action
        if is_masked:
            if not len(moves := np.flatnonzero(mask)):
                raise ValueError(f"It is {agent!r}'s turn, but the game's action_mask allows it no move.")
            return moves[self._rng.integers(len(moves))] + space.start
        space.seed(int(self._rng.integers(2**31)))
        return space.sample(mask)

    def _agent_of(self, seat: Any) -> Any:
        if seat is None or seat in self._seats:
            return seat
        if isinstance(seat, numbers.Integral) and 0 <= int(seat) < len(self._seats):
            return self._seats[int(seat)]
        raise ValueError(f"seat must be one of {list(self._seats)}, an index into them, or None; not {seat!r:.80}.")

    def _spaces_of(self, agent: Any) -> tuple[Any, Any]:
        return foreign.common_spaces(self.game, self._seats if agent is None else [agent], "take turns as the learner")

    def _render_to_arrays(self) -> None:
        """Called by a pool on the copies that it makes for `render=True`."""
        if self.render_mode != "rgb_array" and factories.takes(self._make, "render_mode"):
            self.close()
            self._game, self._options, self.render_mode = None, {"render_mode": "rgb_array"}, "rgb_array"

    def __getstate__(self) -> dict[str, Any]:
        # PettingZoo's games pickle only their constructors' arguments, so a position would be lost without a word.
        return vars(self) | {"_game": None, "_learner": None, "_states": {}}


def _mask_of(observation: Any, info: Mapping[str, Any]) -> Any:
    is_observed = isinstance(observation, Mapping) and "action_mask" in observation
    return (observation if is_observed else info).get("action_mask")
