"""`pool.watch` as Chromium shows it."""

import pytest
from support.browser import DROP_THREAD_PUSHES, open_file

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SETUP = """
import os, time
import gymnasium as gym, nbrollout as nbr
from nbrollout.pool.watching import watch as watching

policy = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
pool = nbr.RolloutPool("CartPole-v1", policy, num_envs=1, seed=0, progress=False)

def train(until):
    def pause(history):
        time.sleep(0.2)
        return os.path.exists(until)

    nbr.learn.cem(pool, generations=10_000, population=4, max_steps=20, callback=pause, progress=False)
"""
LONG_CAPTION_FITS = """caption => {
    caption.lastElementChild.textContent = "Episode 1,234, ended at step 12,345";
    return caption.scrollWidth <= caption.clientWidth;
}"""
HOSTILE = "<img src=x onerror=alert(1)>$x$"
TEXT_ENV = f"""
class Shouts(gym.Wrapper):
    def render(self):
        return {HOSTILE!r} + self.env.render()

lake = nbr.RolloutPool(lambda: Shouts(gym.make("FrozenLake-v1", render_mode="ansi")), num_envs=1, backend="inline")
watch = lake.watch(2)
"""


def version(notebook):
    text = notebook.page.locator(".nbr-watch [data-part=version]").inner_text()
    return int(text) if text.isdigit() else -1


def picture(notebook):
    return notebook.page.locator(".nbr-watch img").get_attribute("src")


def corner(notebook):
    return notebook.page.locator(".nbr-widget .nbr-status").inner_text()


def moves(notebook):
    pictures = set()
    notebook.until(lambda: pictures.add(picture(notebook)) or len(pictures) > 3, "the picture to change")


def follows_training(notebook, file):
    """Watches a cell that trains, and gives the watch's own cell."""
    shown = notebook.start(f"{SETUP}\npool.watch()\ntrain({file.name!r})")
    notebook.until(lambda: version(notebook) >= 0, "the first frame")
    first = version(notebook)
    notebook.until(lambda: version(notebook) > first + 2, "the version to rise")
    moves(notebook)
    assert corner(notebook) == "playing"
    file.touch()
    notebook.finish(shown)
    return shown


def is_silent(notebook):
    notebook.messages.clear()
    notebook.page.wait_for_timeout(1500)
    return notebook.messages == []


def test_in_jupyterlab_it_follows_training_obeys_the_keyboard_rests_and_is_saved(lab, chromium):
    notebook = lab.create("watch.ipynb", width=768)
    page = notebook.page
    shown = follows_training(notebook, lab.folder / "watch-lab")
    assert page.locator(".nbr-watch").evaluate("watch => watch.scrollWidth <= watch.clientWidth")
    assert page.locator(".nbr-watch figcaption").evaluate(LONG_CAPTION_FITS)

    page.get_by_role("button", name="Pause").press("Space")
    notebook.until(lambda: corner(notebook) == "paused" and is_silent(notebook), "the pause")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Likeliest action", pressed=True).wait_for()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    moves(notebook)
    notebook.until(lambda: page.locator(".nbr-watch [role=cell]").count(), "a finished episode")

    notebook.run("watching.REST_SECONDS = 0")
    notebook.until(lambda: "Resting, since" in notebook.text(shown) and is_silent(notebook), "the rest")
    exported = open_file(chromium, notebook.export())
    assert exported.locator("img[alt='The last picture of the env']").get_attribute("src") == picture(notebook)
    assert f"Policy version {version(notebook)}" in exported.inner_text("body")
    exported.close()
    notebook.run("pool.close(); watching.REST_SECONDS = 60")
    notebook.until(lambda: "the pool is closed" in notebook.text(shown), "the still picture")

    shown = notebook.run(TEXT_ENV)
    notebook.until(lambda: notebook.text(shown).count(HOSTILE) == 2, "the text")
    assert notebook.output(shown).locator("img[src=x]").count() == 0
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.until(lambda: is_silent(notebook), "the watch to notice that nobody looks")
    asked = "watch._follower._supervisor.monitor.worked_at"
    assert "True" in notebook.text(notebook.run(f"at = {asked}; time.sleep(1); at == ({asked})"))
    assert notebook.errors == []
    notebook.close()


@pytest.mark.parametrize("front_end", ["notebook", "colab"])
def test_in_other_front_ends_it_moves_during_and_between_cells(front_end, request, chromium):
    server = request.getfixturevalue("colab" if front_end == "colab" else "lab")
    notebook = server.create(f"watch-{front_end}.ipynb", app="lab" if front_end == "colab" else "notebook")
    if front_end == "colab":
        notebook.run(DROP_THREAD_PUSHES)
    follows_training(notebook, server.folder / f"watch-{front_end}")
    moves(notebook)
    notebook.run("watching.REST_SECONDS = 4")
    notebook.until(lambda: corner(notebook) == "resting", "the rest")
    notebook.page.get_by_role("button", name="Go on").click()
    notebook.until(lambda: corner(notebook) == "playing", "the click")
    notebook.until(lambda: corner(notebook) == "resting", "the second rest")
    notebook.run("pool.collect(1); watching.REST_SECONDS = 60")
    moves(notebook)
    notebook.close()
