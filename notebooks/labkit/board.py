"""A tic-tac-toe board of buttons, on which you play against a policy."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import pettingzoo

_BLANK = "\N{NO-BREAK SPACE}"
"""A button that is given an empty text keeps its old one."""


class Board(widgets.VBox):
    """`agent` gets a PettingZoo observation, and returns its move. You and the agent take turns to begin."""

    def __init__(self, agent: Callable[[Any], Any]) -> None:
        self.agent = agent
        self.game = pettingzoo.make("aec", "classic/tictactoe_v3")
        self.seat = 1
        self.squares = [widgets.Button(layout={"width": "56px", "height": "56px"}) for _ in range(9)]
        for number, square in enumerate(self.squares):
            square.style.font_weight = "bold"
            square.on_click(lambda _, number=number: self._play(number))
        self.status, self.again = widgets.Label(), widgets.Button(description="New game")
        self.again.on_click(self._begin)
        grid = widgets.GridBox(self.squares, layout={"grid_template_columns": "repeat(3, 60px)"})
        super().__init__([grid, self.status, self.again])
        self._begin()

    def _begin(self, button: Any = None) -> None:
        self.seat = 1 - self.seat
        self.game.reset()
        self._answer()

    def _play(self, number: int) -> None:
        if not self.squares[number].disabled:  # A second click may arrive before the browser has heard of the first.
            self.game.step(number)
            self._answer()

    def _answer(self) -> None:
        game, you = self.game, self.game.possible_agents[self.seat]
        if game.agent_selection != you and not game.terminations[you]:
            game.step(int(self.agent(game.observe(game.agent_selection))))
        marks, has_ended = ("XO", "OX")[self.seat], game.terminations[you]
        for square, (yours, theirs) in zip(self.squares, game.observe(you)["observation"].reshape(9, 2)):
            square.description = marks[0] if yours else marks[1] if theirs else _BLANK
            square.button_style = "primary" if yours else "warning" if theirs else ""
            square.disabled = bool(yours or theirs or has_ended)
        outcomes = {1: "You won.", 0: "It is a draw.", -1: "The agent won."}
        self.status.value = outcomes[game.rewards[you]] if has_ended else f"Your move. You are {marks[0]}."
