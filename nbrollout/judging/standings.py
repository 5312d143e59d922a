"""The result of a tournament: its ratings, its table, and the replay of any game."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbrollout.core import validation
from nbrollout.core.spaces import FlatSpace
from nbrollout.data.dataframes import dataframe
from nbrollout.data.episode import Episode, EpisodeOrigin
from nbrollout.display import crosstable
from nbrollout.envs import factories, foreign
from nbrollout.judging import ratings
from nbrollout.judging.games import turns
from nbrollout.policy.acting.masks import USUAL_NAME, as_flat_mask, find_mask
from nbrollout.policy.heads.samplers import Choices
from nbrollout.rollout.buffer import write_leaves

if TYPE_CHECKING:
    import pandas


class PlayedGame(NamedTuple):
    """One game of a tournament."""

    first: Any
    second: Any
    """The names of the players in the game's two seats."""
    score: float
    """That of `first`: 1 for a win, 0.5 for a draw and 0 for a loss."""
    forfeit: str
    """What the loser did, if the game wasn't played to its end."""
    seed: int
    moves: list[Any]


class Standings:
    """What `tournament` returns.

    Attributes:
        ratings: Each player's Elo by name, the best first. Their mean is 1500, and 400 more means odds of ten to one.
        games: For each game, its `first` and `second` player, the first one's `score`, the reason for a `forfeit`, its
            `seed` and its `moves`.
        seed: The seed that gives this tournament again.
    """

    def __init__(
        self, title: str, make: Callable[..., Any], names: Sequence[Any], games: list[PlayedGame], seed: int
    ) -> None:
        self._title = title
        self._make = make
        self.games = games
        self.seed = seed
        index = {name: at for at, name in enumerate(names)}
        fitted = ratings.fit(len(names), [(index[game.first], index[game.second], game.score) for game in games])
        order = np.argsort(-fitted.elo.round(6), kind="stable")
        self.ratings = {names[at]: float(fitted.elo[at]) for at in order}
        self._half_widths = fitted.half_width[order]
        place = {name: at for at, name in enumerate(self.ratings)}
        self._results = np.zeros((len(names), len(names), 3), int)
        """For each player against each other, in the order of the ratings: its wins, draws and losses."""
        self._forfeits: list[list[str]] = [[] for _ in names]
        for game in games:
            first = place[game.first]
            second = place[game.second]
            self._results[first, second, round(2 - 2 * game.score)] += 1
            self._results[second, first, round(2 * game.score)] += 1
            if game.forfeit:
                self._forfeits[second if game.score else first].append(game.forfeit)

    def to_dataframe(self) -> "pandas.DataFrame":
        """Gives a row for each player, the best first.

        Returns:
            The columns `player`, `rating`, the 95% interval's `low` and `high`, `wins`, `draws`, `losses`, `forfeits`
            (which count among the losses), and the first forfeit's `error`.

        Raises:
            ImportError: pandas is missing.
        """
        elo = np.array(list(self.ratings.values()))
        wins, draws, losses = self._results.sum(1).T
        columns = {"player": list(self.ratings), "rating": elo}
        columns |= {"low": elo - self._half_widths, "high": elo + self._half_widths}
        columns |= {"wins": wins, "draws": draws, "losses": losses, "forfeits": list(map(len, self._forfeits))}
        return dataframe(columns | {"error": [each[0] if each else "" for each in self._forfeits]})

    def replay(self, player: Any, opponent: Any, game: int = 0, *, render: bool = False) -> Episode:
        """Plays one game again from its recorded moves, in this process. No player's code runs.

        Args:
            player: The name of the player from whose seat it is seen.
            opponent: The other's name.
            game: Which of their games, from 0.
            render: Whether to keep a frame for each of the player's turns, and one for the end.

        Returns:
            The `Episode` that `TurnBased` would give, for `inspect` and the like. A forfeited game is truncated where
            that happened, and its last info has the reason as `forfeit`.

        Raises:
            ValueError: There is no such game, or it had no move at all.
        """
        theirs = [each for each in self.games if {each.first, each.second} == {player, opponent}]
        if not theirs:
            raise ValueError(f"{player!r} and {opponent!r} had no games. The players are {list(self.ratings)}.")
        played = theirs[validation.count("game", game, least=0, most=len(theirs) - 1)]
        can_render = render and factories.takes(self._make, "render_mode")
        made = factories.game_that_renders(self._make) if can_render else self._make()
        with contextlib.closing(foreign.ready_game(made, "TurnBased")):
            if render and getattr(made, "render_mode", None) is None:
                raise ValueError("This game can't render. Let the function that makes it take render_mode=.")
            return _replayed(made, played, made.possible_agents[played.first != player], render=render)

    def _rows(self) -> list[crosstable.Standing]:
        return [
            crosstable.Standing(str(name), elo, self._half_widths[at], self._results[at], self._forfeits[at])
            for at, (name, elo) in enumerate(self.ratings.items())
        ]

    def _repr_html_(self) -> str:
        return crosstable.as_html(self._title, self._rows())

    def __repr__(self) -> str:
        return crosstable.as_text(self._title, self._rows())


def _replayed(game: Any, played: PlayedGame, seat: Any, *, render: bool) -> Episode:
    observations = FlatSpace(game.observation_space(seat))
    actions = FlatSpace(game.action_space(seat))
    seen = []
    infos = []
    frames = []
    own_moves: list[Any] = []
    rewards = [0.0]

    def look() -> None:
        observation = copy.deepcopy(game.observe(seat))
        info = {**copy.deepcopy(game.infos.get(seat, {})), "seat": seat}
        mask = find_mask(USUAL_NAME, game, seat, observation, info)
        seen.append(observation)
        infos.append(info if mask is None else info | {USUAL_NAME: copy.copy(mask)})
        if render:
            frames.append(copy.copy(game.render()))

    game.reset(seed=played.seed)
    has_left = False
    for move, (agent, _, _) in zip(played.moves, turns(game)):
        if agent == seat:
            look()
            if own_moves:  # What it earned before its first move goes to its first step.
                rewards.append(0.0)
            own_moves.append(move)
        # A game without a mask refuses an illegal move by raising, which was a forfeit's last move.
        with contextlib.suppress(Exception) if played.forfeit else contextlib.nullcontext():
            game.step(move)
            rewards[-1] += float(game.rewards.get(seat, 0.0))
        if not has_left and (game.terminations.get(seat) or game.truncations.get(seat)):
            has_left = True
            terminated = bool(game.terminations[seat])
            look()
    if not own_moves:
        raise ValueError(f"The player had no move in this game. {played.forfeit}".strip())
    if not has_left:
        terminated = False
        look()
    if played.forfeit:
        infos[-1]["forfeit"] = played.forfeit
    episode = Episode(
        observations=_stacked(observations, seen),
        actions=_stacked(actions, own_moves),
        rewards=np.array(rewards),
        terminated=terminated,
        truncated=not terminated,
        seed=played.seed,
        frames=(frames if isinstance(frames[0], str) else np.array(frames)) if render else None,
        fps=getattr(game, "metadata", {}).get("render_fps", 2) if render else None,
        infos=infos,
    )
    choices = Choices.of(actions.space)
    if choices is not None and all(USUAL_NAME in info for info in infos):
        masks = np.array([as_flat_mask(info[USUAL_NAME], (choices.width,), "The mask") for info in infos]) != 0
        episode.extras = {"mask": masks[:-1], "next_mask": masks[1:]}
    episode._origin = EpisodeOrigin(observations.space, actions.space)
    return episode


def _stacked(space: FlatSpace, values: Sequence[Any]) -> Any:
    arrays = space.empty(len(values))
    for row, value in enumerate(values):
        write_leaves(arrays, row, space.fit(value, "A value of the game"))
    return space.nest(arrays)
