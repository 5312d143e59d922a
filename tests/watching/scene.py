"""The cells at the top of docs/watching.md, and what stands in for the person who runs them."""

import re
from pathlib import Path

_PAGE = (Path(__file__).parents[2] / "docs" / "watching.md").read_text(encoding="utf-8")
PLAY, CLONE, TRAIN, INSPECT = re.findall(r"```python\n(.*?)```", _PAGE, re.DOTALL)[:4]
_DRIVE_FROM_CODE = """
observation = [0, 0]
while not game.episodes:
    observation, *_ = game.step(2 if observation[1] >= 0 else 0)
"""


def with_total_steps(steps):
    cell, count = re.subn(r"total_steps=\w+", f"total_steps={steps}", TRAIN)
    assert count == 1
    return cell


def without_a_player(cell):
    """Gives a cell of the page in a form that needs no keyboard and little time."""
    return {PLAY: PLAY + _DRIVE_FROM_CODE, TRAIN: with_total_steps(4096)}.get(cell, cell)


def drive(game, meanwhile=lambda: None):
    """Plays one game in the widget `game`, by holding the arrow key that points the way the car moves."""
    keyboard = game.page.keyboard
    banner = game.locator("[data-part=banner]")
    finished = game.locator("[data-part=finished]")
    before = finished.inner_text()
    if banner.inner_text() != "Ready":
        game.get_by_role("button", name="New game").click()
        banner.get_by_text("Ready").wait_for()
    game.locator("[data-part=stage]").click()
    held = "ArrowLeft"
    keyboard.down(held)
    while finished.inner_text() == before:
        speed = float(re.search(r"(\S+)\]", game.locator("[data-part=details]").text_content())[1])
        wanted = "ArrowRight" if speed > 0 else "ArrowLeft"
        if speed != 0 and wanted != held:
            keyboard.up(held)
            keyboard.down(wanted)
            held = wanted
        meanwhile()
        game.page.wait_for_timeout(30)
    keyboard.up(held)
