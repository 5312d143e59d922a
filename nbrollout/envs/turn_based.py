"""`TurnBased`: a PettingZoo turn-based game as an ordinary env."""

import copy
import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from nbrollout.envs import factories, foreign
from nbrollout.envs.multi_agent import NO_TURN
from nbrollout.files import saved_spaces
from nbrollout.policy.acting.masks import USUAL_NAME, find_mask
from nbrollout.policy.acting.opponents import MAX_MOVES_WITHOUT_LEARNER, Opponent, check_opponent
from nbrollout.policy.heads.samplers import Choices
from nbrollout.policy.keeping.frozen import FrozenPolicy


class _Turn(NamedTuple):
    """What the learner's seat is shown when the game comes round to it."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


class TurnBased(gym.Env):
    """A Gymnasium env in which the learner has one seat of a PettingZoo turn-based game, and `opponent` the others.

    A step is the learner's move and all the moves up to its next turn. Its reward is all that the learner earned in
    them. Each info has the learner's `seat`, and the game's `action_mask` if there is one, so give the head
    `mask="action_mask"`. For self-play, call `pool.set_attr("opponent", pool.policy.frozen())` now and then.

    A game that is over before the learner's first turn is an episode of one step, which ignores its action and pays
    the game's result. Its infos have `no_turn`, and a pool's batch has `alive` false for it, so learners skip it.

    Args:
        make: The game's id in PettingZoo, such as "classic/tictactoe_v3", or a function that returns the game.
        opponent: A `FrozenPolicy`, a function from one observation to an action, or None for random legal moves.
            A function is also given the seat's `mask` and `info` if it has parameters of those names.
        seat: The learner's seat, as an agent's name or its index. With None, it is drawn anew for each episode.

    Raises:
        TypeError: `make` doesn't give a turn-based game, or `opponent` can't be called.
        ValueError: There is no such id or seat, or the seats that the learner may get have different spaces.

    Example:
        >>> game = nbr.TurnBased("classic/tictactoe_v3")
        >>> with nbr.RolloutPool(game, nbr.Random(mask="action_mask"), seed=0) as pool:
        ...     sorted(set(pool.episodes(100).returns.tolist()))
        [-1.0, 0.0, 1.0]
    """

    def __init__(self, make: str | Callable[..., Any], opponent: Any = None, seat: Any = None) -> None:
        self._make = foreign.game_factory(make, "TurnBased")
        self._game: Any = None
        self._learner: Any = None
        """The learner's agent while an episode is under way."""
        self._first_turn: _Turn | None = None
        """The learner's first turn, which `reset` played up to. It is kept until a step has paid out its reward."""
        self._playing: Opponent | None = None
        """The opponent in the game that is under way."""
        self._rng: np.random.Generator | None = None
        self._options: dict[str, Any] = {}
        self._take_seats(opponent, seat)

    @property
    def game(self) -> Any:
        """The PettingZoo env. A copy of this env makes its own, and must be reset before it is stepped."""
        if self._game is None:
            self._game = foreign.ready_game(self._make(**self._options), "TurnBased")
        return self._game

    @property
    def opponent(self) -> Any:
        """What plays the other seats from the next episode on."""
        return self._opponent

    @opponent.setter
    def opponent(self, opponent: Any) -> None:
        check_opponent(opponent)
        if isinstance(opponent, FrozenPolicy):
            for agent in self._seats:
                if agent != self._seat:
                    saved_spaces.check_fit(opponent, *self._spaces_of(agent), "The opponent", f"the seat {agent!r}")
        self._opponent = opponent
        self._is_opponent_new = True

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
        """
        super().reset(seed=seed)
        if seed is not None or self._rng is None:
            # The game gets the same seed, so our own draws need another stream than that seed gives.
            self._rng = self.np_random.spawn(1)[0]
        if seed is None:
            seed = int(self._rng.integers(2**31))
        if options is None:
            self.game.reset(seed=seed)
        else:
            self.game.reset(seed=seed, options=options)
        seats = [agent for agent in self._seats if agent in self.game.agents] or self._seats
        self._learner = seats[self._rng.integers(len(seats))] if self._seat is None else self._seat
        if self._playing is None or self._is_opponent_new:
            self._playing = Opponent(self._opponent)
            self._is_opponent_new = False
        self._playing.start_game()
        turn = self._play_until_learner()
        self._first_turn = turn
        if not turn.is_last:
            return turn.observation, turn.info
        turn.info[NO_TURN] = True
        return self._with_every_action_allowed(turn)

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
        first = self._first_turn
        self._first_turn = None
        if first is not None and first.is_last:
            turn = first
        else:
            self.game.step(action)
            turn = self._play_until_learner()
            if first is not None:
                turn = turn._replace(reward=turn.reward + first.reward)
        if turn.is_last:
            self._learner = None
        return turn.observation, turn.reward, turn.terminated, turn.truncated, turn.info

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

    def _take_seats(self, opponent: Any, seat: Any) -> None:
        """Sets the seats, the spaces and all the other attributes that depend on the game."""
        self._seats: tuple[Any, ...] = tuple(self.game.possible_agents)
        self._seat = self._agent_of(seat)
        self.observation_space, self.action_space = map(copy.deepcopy, self._spaces_of(self._seat))
        name = foreign.game_name(self._make) or foreign.own_name(self.game)
        self.metadata = {**getattr(self.game, "metadata", {}), "name": name}
        self.render_mode = getattr(self.game, "render_mode", None)
        self.opponent = opponent

    def _play_until_learner(self) -> _Turn:
        game = self.game
        learner = self._learner
        assert self._rng is not None
        while game.agent_selection != learner and game.agents:
            self._play_other_seat(self._rng)
        if not game.agents:
            self._learner = None
            raise RuntimeError(f"The game ended without giving {learner!r} a last turn, in which to see its reward.")
        observation, reward, terminated, truncated, info = game.last()
        info = {**info, "seat": learner}
        mask = find_mask(USUAL_NAME, game, learner, observation, info)
        if mask is not None:
            info[USUAL_NAME] = copy.copy(mask)
        turn = _Turn(observation, float(reward), bool(terminated), bool(truncated), info)
        if turn.is_last and self._has_players():
            turn = copy.deepcopy(turn)  # The game may go on changing the arrays that it has shown.
            return turn._replace(reward=turn.reward + self._play_out(self._rng.spawn(1)[0]))
        return turn

    def _play_other_seat(self, rng: np.random.Generator) -> bool:
        """Takes the present turn. It returns False if that only removed an agent which was out."""
        game = self.game
        observation, _, terminated, truncated, info = game.last()
        if terminated or truncated:
            game.step(None)
            return False
        assert self._playing is not None
        game.step(self._playing.move(game, game.agent_selection, observation, info, rng))
        return True

    def _has_players(self) -> bool:
        game = self.game
        return not all(game.terminations[agent] or game.truncations[agent] for agent in game.agents)

    def _play_out(self, rng: np.random.Generator) -> float:
        """Plays the rest of a game that the learner is out of, and returns what it is still paid, as one of a team."""
        game = self.game
        earned = 0.0
        for _ in range(MAX_MOVES_WITHOUT_LEARNER):
            if not self._has_players():
                break
            if self._play_other_seat(rng):
                earned += float(game.rewards.get(self._learner, 0.0))
        return earned

    def _with_every_action_allowed(self, turn: _Turn) -> tuple[Any, dict[str, Any]]:
        """The turn's observation and info, with a mask that allows every action.

        The mask of a game that is over allows nothing, but the policy still has to choose an action for the one step.
        """
        observation = copy.deepcopy(turn.observation)
        info = dict(turn.info)
        choices = Choices.of(self.action_space)
        if choices is not None:
            info[USUAL_NAME] = _all_ones(info.get(USUAL_NAME, np.ones(sum(choices.sizes), np.int8)))
            if isinstance(observation, Mapping) and USUAL_NAME in observation:
                observation = {**observation, USUAL_NAME: _all_ones(observation[USUAL_NAME])}
        return observation, info

    def _agent_of(self, seat: Any) -> Any:
        if seat is None or seat in self._seats:
            return seat
        if isinstance(seat, numbers.Integral) and 0 <= int(seat) < len(self._seats):
            return self._seats[int(seat)]
        raise ValueError(f"seat must be one of {list(self._seats)}, an index into them, or None; not {seat!r:.80}.")

    def _spaces_of(self, agent: Any) -> tuple[gym.Space, gym.Space]:
        return foreign.common_spaces(self.game, self._seats if agent is None else [agent], "take turns as the learner")

    def _render_to_arrays(self) -> None:
        """Called by a pool on the copies that it makes for `render=True`."""
        mode = factories.render_mode_for(self)
        if self.render_mode != mode and factories.takes(self._make, "render_mode"):
            self.close()
            self._game = None
            self._options = {"render_mode": mode}
            self.render_mode = mode

    def _with_options(self, options: Mapping[str, Any]) -> "TurnBased":
        """Called by a pool for its `env_kwargs`, which go to the game."""
        other = copy.copy(self)
        other._make = partial(self._make, **options)
        other._take_seats(self._opponent, self._seat)
        return other

    def __getstate__(self) -> dict[str, Any]:
        # PettingZoo's games pickle only their constructors' arguments, so a copy would silently be at the start of a
        # game. It gets no game at all, and so refuses to step until it is reset.
        return vars(self) | dict.fromkeys(["_game", "_learner", "_first_turn", "_playing"]) | {"_is_opponent_new": True}


def _all_ones(mask: Any) -> Any:
    """A mask of the same form that allows every action."""
    if isinstance(mask, tuple | list):
        return type(mask)(map(_all_ones, mask))
    return np.ones_like(mask) if isinstance(mask, np.ndarray) else 1
