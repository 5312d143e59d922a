"""The player of `episode.inspect` in a real browser: from a file, in JupyterLab, in Notebook 7 and exported."""

import base64
import io

import numpy as np
import pytest
from games.game_envs import Relay
from PIL import Image
from support.browser import open_file

import nbrollout as nbr

pytestmark = pytest.mark.slow
HOSTILE = '</script><!--<script>\u2028<img src=x onerror="window.hacked=1">$x$ &amp;'


def step_of(player):
    return int(player.locator("[data-control=step]").text_content().replace(",", ""))


def value_of(player, label):
    row = player.locator(".nbr-step-row:visible", has=player.page.locator(".nbr-step-label", has_text=label))
    return row.first.locator(".nbr-step-value").text_content()


def picture_of(player):
    uri = player.locator("canvas").evaluate("canvas => canvas.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert("RGB"))


def test_a_saved_cartpole_page_is_small_and_follows_the_keys_and_the_mouse(chromium, tmp_path):
    policy = nbr.Categorical(nbr.NumpyMLP([4, 2]), critic=nbr.NumpyMLP([4, 1], seed=0))
    policy.set_flat([0, 10, 0, 50, 0, 500, 0, 100, 0, 0])
    with nbr.RolloutPool("CartPole-v1", policy, num_envs=1, seed=0, backend="inline") as pool:
        episode = pool.episodes(1, render=True)[0]
    episode.inspect(policy, actions=["left", "right"]).save(path := tmp_path / "episode.html")
    assert len(episode) == 500 and path.stat().st_size < 1e6

    page = open_file(chromium, path, width=768)
    player = page.locator(".nbr-player")
    page.keyboard.press("Tab")
    moves = [("ArrowLeft", 0), ("ArrowRight", 1), ("Shift+ArrowRight", 11), ("End", 500), ("ArrowLeft", 499)]
    for key, step in moves:
        page.keyboard.press(key)
        assert step_of(player) == step
    assert player.locator("[data-mark=taken]").text_content().startswith(["left", "right"][episode.actions[499]])
    assert float(value_of(player, "value")) == pytest.approx(episode.extras["values"][499], rel=1e-3)

    plot = player.locator(".nbr-plot").first
    plot.click(position={"x": plot.bounding_box()["width"] * 0.4, "y": 20})
    step = step_of(player)
    cursor = player.locator(".nbr-cursor").last.bounding_box()
    area = player.locator(".nbr-plot").last.bounding_box()
    assert abs(step - 200) <= 3 and (cursor["x"] - area["x"]) / area["width"] == pytest.approx(0.4, abs=0.01)
    page.wait_for_timeout(200)
    np.testing.assert_array_equal(picture_of(player), episode.frames[step])

    for key in ("ArrowUp", "ArrowUp", "ArrowUp", "Space"):
        page.keyboard.press(key)
    assert player.locator("[data-control=speed]").input_value() == "10"
    player.locator("[data-control=step]", has_text="500").wait_for()
    assert player.locator("[data-control=play]").text_content() == "Play" and "is over" in player.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 768 and page.fetched == []
    page.close()

    page = open_file(chromium, path, scripts=False)
    assert page.locator("img[src^='data:image/gif']").is_visible() and page.locator("button").count() == 0
    page.close()


def test_the_menu_of_a_game_shows_another_agent_at_the_same_step(chromium, tmp_path):
    policy = nbr.Categorical(nbr.NumpyMLP([2, 3], seed=0), mask="legal")
    with nbr.RolloutPool(nbr.MultiAgent(Relay), policy, num_envs=1, seed=0, backend="inline") as pool:
        pool.episodes(1)[0].inspect(policy, observations=["who", "time"]).save(tmp_path / "game.html")
    page = open_file(chromium, tmp_path / "game.html")
    player = page.locator(".nbr-player")
    assert value_of(player, "who") == "0"
    player.locator("[data-control=agent]").select_option("late")
    assert "not in the game" in player.inner_text()
    player.locator("[data-control=slider]").fill("2")
    assert (value_of(player, "who"), value_of(player, "time")) == ("3", "2")
    assert player.locator("[data-mark=illegal]:visible").count() == 1
    page.close()


CELL = f"""
    import numpy as np, nbrollout as nbr
    from IPython.display import display

    text = {HOSTILE!r}
    words = np.array([f"{{t}}{{text}}" for t in range(21)], object)
    infos = [{{text: text}}] * 21
    episode = nbr.Episode(words, np.arange(20) % 2, np.arange(20.0), True, False, 0, words.tolist(), 5, infos)
    player = episode.inspect({{text: print}}, actions=[text, "other"])
    pictured = nbr.Episode(**vars(episode) | {{"frames": np.zeros((21, 8, 8, 3), np.uint8)}}).inspect()
    display(player, player, pictured)
"""


def check_players(page):
    """Keys move only the player that was clicked, and the user's texts are shown as they are."""
    first, second, _ = (page.locator(".nbr-player").nth(at) for at in range(3))
    second.locator(".nbr-title").click()
    for key in ("ArrowRight", "ArrowRight", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    first.locator("[data-control=next]").click()
    assert (step_of(first), step_of(second)) == (1, 3)
    assert (value_of(first, "reward for"), value_of(second, "reward for")) == ("1", "3")
    assert second.locator("[data-control=speed]").input_value() == "0.5"
    # It is the frame, the observation, an action, an info's key and value, and a policy's name.
    assert second.text_content().count(HOSTILE) == 6 and page.evaluate("window.hacked") is None


def test_players_work_in_jupyterlab_notebook_7_and_an_export_and_are_animations_if_untrusted(lab):
    notebook = lab.create("inspect.ipynb", width=768)
    notebook.run(CELL)
    check_players(notebook.page)
    exported = notebook.export()
    notebook.close()
    assert notebook.errors == []

    page = open_file(lab.browser, exported)
    check_players(page)
    page.close()

    notebook = lab.open("inspect.ipynb", app="notebook")
    check_players(notebook.page)
    notebook.close()

    # Jupyter trusts a notebook by a signature of its content, which another person's copy doesn't have.
    (lab.folder / "handed_in.ipynb").write_text(notebook.path.read_text("utf-8").replace("other", "another"), "utf-8")
    notebook = lab.open("handed_in.ipynb")
    notebook.output(0).locator("img[src^='data:image/gif']").wait_for()
    assert notebook.page.locator(".nbr-player").count() == 0 and "Speed" not in notebook.text(0)
    notebook.close()
