"""Plays a tournament's games in a worker.

A player may hang or crash the worker, which then can't report. So the worker writes each event to a journal file as it
happens, and the notebook reads from that which games were finished, and whose turn it was.
"""

import contextlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from nbrollout import serialization
from nbrollout.envs import foreign, seeding
from nbrollout.files import saved_spaces
from nbrollout.policy.acting.masks import USUAL_NAME, find_mask, in_parts
from nbrollout.policy.acting.opponents import Opponent
from nbrollout.policy.heads.samplers import Choices
from nbrollout.policy.keeping.frozen import FrozenPolicy
from nbrollout.worker import executor_tasks

MAX_MOVES = 10_000
"""A game that has no end of its own is scored as it stands after so many moves."""


class Fixture(NamedTuple):
    """A game that is to be played between two players."""

    first: int
    """Which of the two has the first seat: 0 or 1."""
    seed: int


class Outcome(NamedTuple):
    """How a game went."""

    moves: list[Any]
    score: float
    """That of the first seat: 1, 0.5 or 0."""
    forfeit: str = ""
    """What the loser did, if the game wasn't played to its end."""
    has_hung: bool = False


class _Forfeit(Exception):
    """The player whose turn it is has lost, for the reason in the text."""


@dataclass(frozen=True)
class Match:
    """Some games between two players, as a task for an `Executor`."""

    make: serialization.Payload
    players: tuple[serialization.Payload, serialization.Payload]
    fixtures: Sequence[Fixture]
    journal: Path

    def __call__(self) -> None:
        context = executor_tasks.running_in.get()
        generators = serialization.RngRegistry(np.random.SeedSequence(0))
        global_generators = seeding.GlobalRngs(context.isolation)
        with context.stats.slow_section():
            game = foreign.ready_game(self.make.open(generators)(), "TurnBased")
            players = [each.open(generators) for each in self.players]
        with contextlib.closing(game), self.journal.open("wb", buffering=0) as journal:

            def note(*event: Any) -> None:
                context.stats.heartbeat += 1
                _write(journal, event)

            for first, seed in self.fixtures:
                for_globals, for_generators, for_moves = np.random.SeedSequence(seed).spawn(3)
                global_generators.seed(for_globals)
                generators.reseed(for_generators)
                game.reset(seed=seed)
                seated = players[::-1] if first else players
                note("end", *_play(game, seated, np.random.default_rng(for_moves), note))


def _write(journal: IO[bytes], event: tuple[Any, ...]) -> None:
    journal.write(pickle.dumps(event))


def _play(game: Any, players: Sequence[Any], rng: np.random.Generator, note: Callable[..., None]) -> tuple[float, str]:
    """The first seat's score, and the reason if one seat has forfeited."""
    seats = list(game.possible_agents)
    movers: dict[Any, Opponent] = {}
    totals: dict[Any, float] = defaultdict(float)
    for _, (agent, observation, info) in zip(range(MAX_MOVES), turns(game)):
        seat = seats.index(agent)
        mask = find_mask(USUAL_NAME, game, agent, observation, info)
        note("turn", seat)
        try:
            with _as_forfeit():
                if agent not in movers:
                    movers[agent] = _seated(players[seat], game, agent)
                move = _checked(movers[agent].move(game, agent, observation, info, rng), game.action_space(agent), mask)
            note("move", move)
            # A game without a mask can tell an illegal move only by raising.
            with _as_forfeit() if mask is None else contextlib.nullcontext():
                game.step(move)
        except _Forfeit as forfeit:
            return float(seat), str(forfeit)
        for name, reward in game.rewards.items():
            totals[name] += float(reward)
    lead = totals[seats[0]] - totals[seats[1]]
    if np.isnan(lead):
        raise ValueError("The game gave a reward of NaN, so it has no winner.")
    return 0.5 + 0.5 * float(np.sign(lead)), ""


def turns(game: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The agent that is to move, with its observation and info. The caller must step the game after each."""
    while game.agents:
        observation, _, terminated, truncated, info = game.last()
        if terminated or truncated:
            game.step(None)
        else:
            yield game.agent_selection, observation, info


def _seated(player: Any, game: Any, agent: Any) -> Opponent:
    if isinstance(player, FrozenPolicy):
        own = game.observation_space(agent), game.action_space(agent)
        saved_spaces.check_fit(player, *own, "The policy", f"the seat {agent!r}")
    return Opponent(player, "It")


def _checked(move: Any, space: spaces.Space[Any], mask: Any) -> Any:
    choices = Choices.of(space)
    if choices is None:
        return move
    is_legal = space.contains(move)
    if is_legal and mask is not None:
        indices = np.ravel(move) - (0 if choices.start is None else choices.start.ravel())
        is_legal = all(part[index] for part, index in zip(in_parts(mask, choices), indices))
    if not is_legal:
        raise ValueError(f"It played {move!r:.80}, which is no legal move.")
    return np.array(move) if choices.shape else int(move)


@contextlib.contextmanager
def _as_forfeit() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise _Forfeit(f"{type(error).__name__}: {error!s:.300}") from None


def read_journal(path: Path, failure: str | None) -> tuple[list[Outcome], bool]:
    """The games in a journal. `failure` says how its worker ended, if it didn't finish.

    A player who was to move then has lost that game. The second result is False if no player was to move.
    """
    outcomes = []
    moves: list[Any] = []
    to_move = None
    with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as journal:
        while True:
            kind, *details = pickle.load(journal)
            to_move = details[0] if kind == "turn" else None
            if kind == "move":
                moves.append(details[0])
            elif kind == "end":
                outcomes.append(Outcome(moves, *details))
                moves = []
    if failure is not None and to_move is not None:
        outcomes.append(Outcome(moves, float(to_move), failure, has_hung=True))
    return outcomes, to_move is not None
