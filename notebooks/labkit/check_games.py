"""The self-checks of lab 8."""

import itertools

import numpy as np

from labkit import solutions
from labkit.comparing import Answer, Wrong, call, compare, described, numbers, shown, varied

_LINES = {
    "row": [(0, 1, 2), (3, 4, 5), (6, 7, 8)],
    "column": [(0, 3, 6), (1, 4, 7), (2, 5, 8)],
    "diagonal": [(0, 4, 8), (2, 4, 6)],
}


def masked_chances(answer: Answer) -> None:
    def softmax(scores: np.ndarray, axis: int | None = 1) -> np.ndarray:
        return np.exp(scores) / np.exp(scores).sum(axis, keepdims=True)

    rng = np.random.default_rng(0)
    for shape, kind in itertools.product([(2, 4), (1, 9), (3, 3), (40, 9)], range(4)):
        logits, mask = varied(rng, shape, kind) / 4, rng.random(shape) < 0.5
        mask[np.arange(shape[0]), rng.integers(shape[1], size=shape[0])] = True
        legal = np.where(mask, logits, -np.inf)
        with np.errstate(all="ignore"):
            mistakes = {
                "The mask isn't used, so illegal moves keep their chances.": softmax(logits),
                "A logit of 0 is an ordinary score, not a chance of 0. Mask after the exponential, or with -inf.": (
                    softmax(logits * mask),
                    softmax(logits * mask) * mask,
                ),
                "The chances no longer add up to 1. Divide by their sum after masking.": (
                    softmax(logits) * mask,
                    np.exp(legal),
                ),
                "The mask is inside out: True marks a legal move.": softmax(np.where(mask, -1e9, logits)),
                "Each row is a position of its own. Sum with axis=1 and keepdims=True.": (
                    softmax(legal, None),
                    softmax(legal, 0),
                ),
                "The logits aren't used: that is random play among the legal moves.": mask / mask.sum(1, keepdims=True),
                "Those are still logits. Turn them into chances with a softmax.": (legal, logits * mask),
            }
        chances = numbers(call(answer, logits, mask))
        compare(chances, softmax(legal), mistakes, described(logits=logits, mask=mask))
        if chances[~mask].any():
            raise Wrong(
                f"An illegal move has a chance of {chances[~mask].max():.1g}, which is small, but not 0. Give it a "
                "logit of -np.inf, or mask after the exponential."
            )


def _wins(squares: np.ndarray, player: int = 1) -> dict[int, str]:
    """The empty squares that complete one of a player's lines, each with the kind of line."""
    lines = [(kind, list(line)) for kind, lines in _LINES.items() for line in lines]
    return {line[np.argmin(abs(squares[line]))]: kind for kind, line in lines if squares[line].sum() == 2 * player}


def winning_move(answer: Answer) -> None:
    """It tries every board on which neither side has won, and neither is more than a move ahead."""
    boards = np.array(list(itertools.product((0, 1, -1), repeat=9)))
    sums = boards[:, np.concatenate(list(_LINES.values()))].sum(2)
    boards = boards[(abs(boards.sum(1)) <= 1) & (abs(sums) < 3).all(1) & ~boards.all(1)]
    for squares in boards[np.argsort(abs(boards).sum(1), kind="stable")]:
        wins = _wins(squares)
        advice = "Return the number of the square that wins, or -1 if there is none."
        move = numbers(call(answer, squares.reshape(3, 3), if_none=advice))
        if move.ndim:
            raise Wrong("Return one number, which is 3 * row + column, or -1.")
        if move.item() in (wins or [-1]):
            continue
        if move == -1:
            hint = f"It misses square {min(wins)}, which completes a {wins[min(wins)]}."
        elif move.item() not in range(9):
            hint = "A move is a whole number from 0 to 8, or -1."
        elif squares[int(move)]:
            hint = "That square is taken. A line can only be completed on an empty one."
        elif int(move) in _wins(squares, -1):
            hint = "That square completes the opponent's line. Yours are marked 1."
        else:
            hint = "That square completes no line." + " If no square does, return -1." * (not wins)
        raise Wrong(f"For board={shown(squares.reshape(3, 3))} it gives {move:g}. {hint}")


def outcome_shares(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    games = [np.array([1.0, 1, 1, 1, 0, -1, -1]), np.zeros(3), np.ones(1), np.array([-1.0, 0, 0]), np.array([1.0, -1])]
    for returns in (*games, *(rng.choice([1.0, 0, -1], size, p=rng.dirichlet([1, 1, 1])) for size in (10, 200, 500))):
        right = np.array(solutions.outcome_shares(returns))
        won, drawn, lost = right
        mistakes = {
            "Those are counts. Divide by the number of games.": right * len(returns),
            "Those are percentages. Return shares, from 0 to 1.": right * 100,
            "The order is won, drawn, lost.": tuple(map(np.array, itertools.permutations(right))),
            "A draw is counted twice. A win is above 0, and a loss below it.": (
                np.array([won + drawn, drawn, lost]),
                np.array([won, drawn, lost + drawn]),
            ),
            "A share is never negative. Count the losses, don't add up their returns.": np.array([won, drawn, -lost]),
            "That is the mean return, in which wins and losses cancel. Give the three shares.": returns.mean(),
        }
        compare(call(answer, returns), right, mistakes, described(returns=returns))
