"""The manual's scene in Chromium: each display works on what the one before it made."""

import pytest
from watching import scene

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def printed(notebook, expression):
    return float(notebook.text(notebook.run(f"print({expression})")))


def is_smooth(picture):
    return picture.evaluate("picture => getComputedStyle(picture).imageRendering") == "auto"


def test_a_game_by_keyboard_is_cloned_trained_in_view_and_stepped_through(lab):
    notebook = lab.create("scene.ipynb", width=1100)
    game = notebook.output(notebook.run(scene.PLAY)).locator(".nbr-widget")
    scene.drive(game)
    assert is_smooth(game.locator("img"))

    # Compiling the env takes seconds in each process. tests/test_docs.py runs the cell with it.
    notebook.run(
        scene.CLONE.replace('nbr.compiled("MountainCar-v0"), policy', '"MountainCar-v0", policy, num_workers=1')
    )
    agreement = "(clone.probabilities(game.episodes[0].observations[:-1]).argmax(1) == game.episodes[0].actions).mean()"
    assert printed(notebook, agreement) > 0.8

    training = notebook.output(notebook.run(scene.with_total_steps(10**9)))
    version = training.locator("[data-part=version]")
    notebook.until(lambda: version.inner_text().isdigit(), "the first frame")
    first = int(version.inner_text())
    notebook.until(lambda: int(version.inner_text()) > first + 1, "the watch to get new weights")
    assert is_smooth(training.locator(".nbr-watch img"))
    training.get_by_role("button", name="Stop").click()

    player = notebook.output(notebook.run(scene.INSPECT)).locator(".nbr-player")
    player.locator("canvas").click()
    notebook.page.keyboard.press("Shift+ArrowRight")
    speed = player.locator(".nbr-step-row", has_text="speed").locator(".nbr-step-value").inner_text()
    assert float(speed) == pytest.approx(printed(notebook, "episode.observations[10, 1]"), rel=1e-3)
    assert "differs from when played" in player.locator("section", has_text="clone: probabilities").inner_text()
    trained = player.locator("section", has_text="ppo: probabilities")
    assert "the same as when played" in trained.inner_text()
    assert trained.locator(".nbr-step-bar").first.bounding_box()["width"] > trained.bounding_box()["width"] / 4
    assert notebook.errors == []
    notebook.close()
