"""`tournament`: a round robin of a two-player game. This file schedules the games, and `games.py` plays them."""

import contextlib
import hashlib
import itertools
import secrets
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbrollout import serialization
from nbrollout.core import validation
from nbrollout.envs import foreign
from nbrollout.errors import WorkerDied, WorkerTimeout
from nbrollout.executor import Executor
from nbrollout.judging.games import Fixture, Match, Outcome, read_journal
from nbrollout.judging.standings import PlayedGame, Standings
from nbrollout.platform import tracebacks
from nbrollout.policy.acting.opponents import check_opponent
from nbrollout.runtime import backends

_GAMES_PER_MATCH = 50
_HANGS_IN_A_ROW = 3
"""A player that hangs or crashes in so many games in a row forfeits the rest, or it would cost hours."""
_WITHDRAWN = f"It had hung or crashed in {_HANGS_IN_A_ROW} games in a row"


def tournament(
    make: str | Callable[..., Any],
    players: Mapping[Any, Any],
    *,
    games: int = 100,
    seed: int | None = None,
    timeout: float | None = 5,
    num_workers: int | None = None,
) -> Standings:
    """Lets every player play every other in a two-player turn-based game, in worker processes, and rates them.

    The seat with the higher return wins a game. An illegal move, an error, a crash or a timeout loses it. A player that
    hangs or crashes in three games in a row forfeits the rest.

    Args:
        make: The game's id in PettingZoo, such as "classic/tictactoe_v3", or a function that returns the game.
        players: By name, what `TurnBased` takes as `opponent`: a `FrozenPolicy`, a function from one observation to
            an action, or None for random legal moves.
        games: How many games each pair plays. They swap seats after each.
        seed: The same seed gives the same games, for any number of workers and any order of `players`.
        timeout: The seconds that one move may take, or None for no limit.
        num_workers: By default, the CPUs that you were granted, up to 8.

    Returns:
        The standings, which a notebook shows as a table. They have `ratings`, a dict from name to Elo with the best
        first; `to_dataframe()`; the list `games`; and `replay(player, opponent, game=0)`, which gives an `Episode`.

    Raises:
        TypeError: `make` gives no turn-based game, or a player is something else than those above.
        ValueError: There are fewer than two players, the game has not two seats, or a number is out of range.
        WorkerError: The game itself hung or crashed.
        KeyboardInterrupt: It was stopped. The standings after its last whole round are in `tournament.partial`.

    Example:
        >>> players = {"random": None, "first free square": lambda observation, mask: mask.argmax()}
        >>> list(nbr.tournament("classic/tictactoe_v3", players, seed=0).ratings)
        ['first free square', 'random']
    """
    make = foreign.game_factory(make, "TurnBased")
    with contextlib.closing(foreign.ready_game(make(), "TurnBased")) as game:
        if len(game.possible_agents) != 2:
            raise ValueError(f"A tournament is for a game of two, and this one has {list(game.possible_agents)}.")
        title = foreign.game_name(make) or foreign.own_name(game)
    if not isinstance(players, Mapping):
        raise TypeError(f'players must be a dict such as {{"ada": policy, "random": None}}, not {players!r:.80}.')
    if len(players) < 2:
        raise ValueError('A tournament needs two players or more. Add "random": None to have one to beat.')
    for name, player in players.items():
        check_opponent(player, f"players[{name!r}]")
    games = validation.count("games", games)
    seed = secrets.randbelow(2**31) if seed is None else validation.count("seed", seed, least=0)
    names = sorted(players, key=str)
    payloads = [serialization.pack(players[name], f"players[{name!r}]") for name in names]
    matches = len(names) // 2 * -(-games // _GAMES_PER_MATCH)
    needs_tensorflow = any(each.needs_tensorflow for each in payloads)
    backend = backends.resolve("auto", needs_tensorflow=needs_tensorflow)
    workers = backends.count_workers(num_workers, backend=backend, most=matches, needs_tensorflow=needs_tensorflow)
    with (
        tempfile.TemporaryDirectory(prefix="nbrollout-", ignore_cleanup_errors=True) as folder,
        contextlib.closing(Executor(workers, backend, timeout=timeout)) as executor,
    ):
        referee = _Referee(executor, serialization.pack(make, "make"), payloads, Path(folder), timeout)
        played: list[PlayedGame] = []
        vars(tournament)["partial"] = None
        try:
            for pairs in _rounds(len(names)):
                pending = [each for pair in pairs for each in _matches(pair, names, games, seed)]
                referee.play_round(pending)
                played += [game for each in pending for game in each.as_games(names)]
        except KeyboardInterrupt as error:
            line = "No round had finished."
            if played:
                vars(tournament)["partial"] = Standings(f"{title} (cut short)", make, names, played, seed)
                line = f"The {len(played):,} games of the rounds that had finished are in nbr.tournament.partial."
            tracebacks.show_as_one_line(error, line)
            raise
    return Standings(title, make, names, played, seed)


vars(tournament)["partial"] = None


@dataclass
class _Pairing:
    """Some games between two players, and how those have gone that were played so far."""

    players: tuple[int, int]
    fixtures: list[Fixture]
    outcomes: list[Outcome] = field(default_factory=list)

    def loser_of(self, number: int) -> int:
        return self.players[self.fixtures[number].first ^ int(self.outcomes[number].score)]

    def hanging_player(self) -> int | None:
        """The player who has hung in each of the latest few games, if there is one."""
        latest = range(len(self.outcomes))[-_HANGS_IN_A_ROW:]
        losers = [self.loser_of(number) for number in latest if self.outcomes[number].has_hung]
        return losers[0] if len(losers) == _HANGS_IN_A_ROW and len(set(losers)) == 1 else None

    def forfeit_the_rest(self, absent: set[int]) -> None:
        """If both players are absent, the one who would have begun loses."""
        for fixture in self.fixtures[len(self.outcomes) :]:
            self.outcomes.append(Outcome([], float(self.players[fixture.first] not in absent), _WITHDRAWN))

    def as_games(self, names: Sequence[Any]) -> Iterator[PlayedGame]:
        for (first, seed), outcome in zip(self.fixtures, self.outcomes, strict=True):
            seated = names[self.players[first]], names[self.players[1 - first]]
            yield PlayedGame(*seated, outcome.score, outcome.forfeit, seed, outcome.moves)


def _rounds(count: int) -> Iterator[list[tuple[int, int]]]:
    """Every pair once, in rounds in which nobody has two opponents. One player stays put, and the rest go round."""
    circle: deque[int | None] = deque([*range(1, count), *[None] * (count % 2)])
    for _ in range(len(circle)):
        places = [0, *circle]
        facing = zip(places[: len(places) // 2], reversed(places))
        yield [(min(a, b), max(a, b)) for a, b in facing if a is not None and b is not None]
        circle.rotate()


def _matches(pair: tuple[int, int], names: Sequence[Any], games: int, seed: int) -> Iterator[_Pairing]:
    """A game's seed follows from the two names, so that a further player changes nobody else's games."""
    fixtures = []
    for number in range(games):
        key = ascii([seed, number, *[str(names[each]) for each in pair]])
        fixtures.append(Fixture(number % 2, int.from_bytes(hashlib.sha256(key.encode()).digest()[:4]) >> 1))
    for start in range(0, games, _GAMES_PER_MATCH):
        yield _Pairing(pair, fixtures[start : start + _GAMES_PER_MATCH])


class _Referee:
    """Has the workers play, and goes on after a player has cost one of them its life."""

    def __init__(
        self,
        executor: Executor,
        make: serialization.Payload,
        players: Sequence[serialization.Payload],
        folder: Path,
        timeout: float | None,
    ) -> None:
        self._executor = executor
        self._make = make
        self._players = players
        self._journals = (folder / str(number) for number in itertools.count())
        self._timeout = timeout
        self._withdrawn: set[int] = set()

    def play_round(self, pairings: Sequence[_Pairing]) -> None:
        """A player is withdrawn only from later rounds, so that it doesn't matter which match finishes first."""
        running: deque[tuple[_Pairing, Path, Future[None]]] = deque()
        for pairing in pairings:
            if self._withdrawn.isdisjoint(pairing.players):
                running.append(self._start(pairing))
            else:
                pairing.forfeit_the_rest(self._withdrawn)
        while running:
            pairing, journal, future = running.popleft()
            pairing.outcomes += self._outcomes(journal, future)
            hanging = pairing.hanging_player()
            if hanging is not None:
                self._withdrawn.add(hanging)
                pairing.forfeit_the_rest({hanging})
            elif len(pairing.outcomes) < len(pairing.fixtures):
                running.append(self._start(pairing))

    def _start(self, pairing: _Pairing) -> tuple[_Pairing, Path, "Future[None]"]:
        first, second = (self._players[each] for each in pairing.players)
        journal = next(self._journals)
        match = Match(self._make, (first, second), pairing.fixtures[len(pairing.outcomes) :], journal)
        return pairing, journal, self._executor.submit(match)

    def _outcomes(self, journal: Path, future: "Future[None]") -> list[Outcome]:
        try:
            future.result()
        except (WorkerTimeout, WorkerDied) as error:
            failure = "It crashed its worker, or used too much memory"
            if isinstance(error, WorkerTimeout):
                failure = f"It took more than {self._timeout:g} s for a move"
            outcomes, was_a_players_turn = read_journal(journal, failure)
            if not was_a_players_turn:
                raise
        else:
            outcomes, _ = read_journal(journal, None)
        journal.unlink()
        return outcomes
