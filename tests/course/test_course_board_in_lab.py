"""Lab 8's board, as Chromium shows it."""

import pytest
from course_files import COURSE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def test_a_new_game_starts_on_a_clear_board(lab):
    notebook = lab.create("board.ipynb")
    notebook.run(f"import sys; sys.path.append({str(COURSE)!r}); from labkit.board import Board")
    board = notebook.output(notebook.run("Board(lambda observation: observation['action_mask'].argmax())"))
    squares = board.locator(".widget-gridbox button")

    def wait_for(marks):
        notebook.until(lambda: "".join(each.strip() or "." for each in squares.all_inner_texts()) == marks, marks)

    def play(moves):
        for square, marks in moves.items():
            squares.nth(square).click()
            wait_for(marks)

    wait_for(".........")
    play({8: "O.......X", 7: "OO.....XX", 6: "OO....XXX"})
    notebook.until(lambda: "You won." in board.inner_text(), "the result")
    board.get_by_role("button", name="New game").click()
    wait_for("X........")
    play({4: "XX..O....", 8: "XXX.O...O"})
    notebook.until(lambda: "The agent won." in board.inner_text(), "the result")
    board.get_by_role("button", name="New game").click()
    wait_for(".........")
    notebook.close()
