"""`play` in Chromium: keys are pressed, buttons are clicked, and the page is read."""

import re

import pytest
from support.browser import DROP_THREAD_PUSHES, open_file

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

IMPORTS = "import os, time\nimport gymnasium as gym, numpy as np, nbrollout as nbr\n"
HOSTILE = "</script><img src=x onerror=alert(1)> $x$"
ECHO = f"""
class Echo(gym.Env):
    observation_space = gym.spaces.Text(99)
    action_space = gym.spaces.Dict(
        {{"gear": gym.spaces.Discrete(3, start=-1), {HOSTILE!r}: gym.spaces.Box(-2, 2, (1,))}}
    )

    def reset(self, *, seed=None, options=None):
        return {HOSTILE!r}, {{"note": {HOSTILE!r}}}

    def step(self, action):
        reward = action[{HOSTILE!r}][0] * (1 // int(action["gear"]))
        return "done", reward, True, False, {{}}

echo = nbr.play(Echo)
"""
SLOW = """
class Slow(gym.Wrapper):
    def get_action_meanings(self):
        return ["<b>left</b>", "NOOP", "right"]

    def step(self, action):
        time.sleep(0.05)
        while not os.path.exists(f"go-{os.getppid()}"):
            time.sleep(0.05)
        observation, reward, _, _, info = self.env.step(action)
        return observation, reward, os.path.exists(f"end-{os.getppid()}"), False, info

game = nbr.play(Slow(gym.make("MountainCar-v0")), keys={"a": 0, "ArrowDown": 2}, fps=500)
"""


class Shown:
    """The widget under a cell."""

    def __init__(self, notebook, source):
        self.notebook = notebook
        self.index = notebook.run(source)
        self.root = notebook.output(self.index).locator(".nbr-widget")
        self.part("banner").wait_for()

    def part(self, name):
        return self.root.locator(f"[data-part={name}]")

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def shows(self, name, text):
        self.part(name).filter(has_text=re.compile(f"^{text}$")).wait_for()

    @property
    def steps(self):
        return int(self.part("steps").inner_text().replace(",", ""))

    def is_silent(self):
        self.notebook.page.wait_for_timeout(1500)
        self.notebook.messages.clear()
        self.notebook.page.wait_for_timeout(1200)
        return self.notebook.messages == []


@pytest.fixture(scope="module")
def notebook(lab):
    notebook = lab.create("play.ipynb", width=768)
    notebook.run(IMPORTS)
    yield notebook
    notebook.close()


def value(notebook, expression):
    return notebook.text(notebook.run(f"print({expression})")).strip()


def test_mountain_car_is_driven_to_the_flag_by_keyboard(notebook):
    keyboard = notebook.page.keyboard
    source = (
        "car = nbr.play(gym.make('MountainCar-v0', max_episode_steps=2000), keys={'ArrowLeft': 0, 'ArrowRight': 2})"
    )
    car = Shown(notebook, source)
    assert car.part("banner").inner_text() == "Ready" and car.is_silent()
    assert car.root.evaluate("root => root.scrollWidth <= root.clientWidth")
    car.part("stage").click()
    held = "ArrowLeft"
    keyboard.down(held)
    while car.part("banner").inner_text() != "Game over":
        speed = float(re.search(r"(\S+)\]", car.part("details").text_content())[1])
        wanted = "ArrowRight" if speed > 0 else "ArrowLeft"
        if speed != 0 and wanted != held:
            keyboard.up(held)
            keyboard.down(wanted)
            held = wanted
        assert car.part("banner").inner_text() in ("Playing", "Game over")
        notebook.page.wait_for_timeout(30)
    keyboard.up(held)
    steps = car.steps
    assert car.part("score").inner_text() == f"-{steps:,}" and car.part("finished").inner_text() == "1"
    keyboard.press("Enter")
    car.shows("banner", "Ready")
    assert car.steps == 0 and car.is_silent()
    played = "car.episodes.lengths, car.episodes[0].terminated, car.episodes[0].observations[-1, 0] >= 0.5"
    assert value(notebook, played) == f"[{steps}] True True"


def test_moves_leave_the_tab_s_icon_still_and_a_cell_turns_it_busy(notebook, lab):
    page = notebook.page
    car = Shown(notebook, "still = nbr.play('MountainCar-v0', keys={'a': 0, 'd': 2})")
    busy_icon = page.locator("link.busy.favicon")
    busy_icon.evaluate("""icon => {
        window.swaps = 0;
        new MutationObserver(() => { window.swaps += icon.rel === "icon" }).observe(icon, {attributeFilter: ["rel"]});
    }""")
    car.part("stage").click()
    page.keyboard.press("a")
    notebook.until(lambda: car.steps >= 60, "the clock to run")
    page.keyboard.press("Escape")
    # Each step would make a swap or two. A stall of the machine, or the widget's coming to rest, may let one through.
    assert page.evaluate("swaps") < 30
    assert car.is_silent()
    waiting = notebook.start("while not os.path.exists('icon-seen'): time.sleep(0.05)")
    notebook.until(lambda: busy_icon.get_attribute("rel") == "icon", "the busy icon")
    (lab.folder / "icon-seen").touch()
    notebook.finish(waiting)
    notebook.until(lambda: busy_icon.get_attribute("rel") == "", "the idle icon")
    notebook.run("still.close()")


def test_two_games_of_tic_tac_toe_by_mouse_and_by_keyboard(notebook):
    keyboard = notebook.page.keyboard
    game = Shown(
        notebook, "nbr.play(nbr.TurnBased('classic/tictactoe_v3', lambda o: o['action_mask'].argmax(), seat=1))"
    )
    assert game.button("0").is_disabled() and game.button("1").is_enabled()
    board = game.part("picture").bounding_box()
    for count, across in enumerate([1 / 6, 3 / 6, 5 / 6], 1):
        game.part("picture").click(position={"x": across * board["width"], "y": board["height"] / 2})
        game.shows("steps", str(count))
    game.shows("banner", "You won")
    assert game.part("pads").locator("button:enabled").count() == 0

    keyboard.press("Enter")
    game.shows("banner", "Your move")
    assert game.part("pads").locator("button:enabled").count() == 8
    for count, tabs in enumerate([7, 1], 1):
        for _ in range(tabs):
            keyboard.press("Tab")
        keyboard.press("Enter")
        game.shows("steps", str(count))
    game.shows("banner", "You lost")
    assert game.part("latest").inner_text().splitlines() == ["#2 · You lost", "-1", "#1 · You won", "1", "Best", "1"]


def test_an_error_shows_with_its_line_and_text_stays_text(notebook):
    echo = Shown(notebook, ECHO)
    assert echo.part("text").inner_text() == HOSTILE and "can't render" in echo.part("note").inner_text()
    assert HOSTILE in echo.part("fields").inner_text() and HOSTILE in echo.part("details").text_content()
    echo.button("-1").click()
    echo.root.get_by_role("slider").press("End")
    echo.button("Move").focus()
    notebook.page.keyboard.down("Enter")
    echo.shows("score", "-2")
    notebook.page.keyboard.down("Enter")  # This is a repeat, which must not press New game.
    notebook.page.keyboard.up("Enter")
    assert echo.is_silent() and echo.part("banner").inner_text() == "Game over"
    echo.button("New game").click()
    echo.button("0").click()
    echo.button("Move").click()
    echo.shows("banner", "Stopped")
    assert re.search(r"Cell In\[\d+\], line 11, in step\s+reward = action", echo.root.get_by_role("alert").inner_text())
    echo.button("New game").click()
    echo.shows("banner", "Your move")
    assert echo.root.get_by_role("alert").is_hidden() and echo.part("finished").inner_text() == "1"
    assert notebook.output(echo.index).locator("img[src=x]").count() == 0


def test_a_dropped_game_is_still_playable_and_a_saved_notebook_keeps_its_picture(notebook, chromium):
    lake = Shown(notebook, "nbr.play(gym.make('FrozenLake-v1', is_slippery=False), keys={'d': 2, 's': 1}); None")
    lake.part("stage").click()
    for key in "dds":
        notebook.page.keyboard.press(key)
    lake.shows("steps", "3")
    lake.button("S down").click()
    lake.shows("steps", "4")
    lake.button("D right").press("Enter")
    lake.shows("banner", "Game over")
    notebook.until(lambda: "Step 5" in notebook.output(lake.index).text_content(), "the still picture")
    exported = open_file(chromium, notebook.export())
    assert "Game over · Return 0 · Step 5" in exported.inner_text("body")
    assert exported.get_by_alt_text("The last picture of the game").last.evaluate("img => img.naturalWidth") == 256
    exported.close()
    assert notebook.errors == []
    notebook.restart_kernel()
    notebook.until(lambda: "Not live since" in lake.root.inner_text(), "the widget to age")


@pytest.mark.parametrize("front_end", ["notebook", "colab"])
def test_taps_count_nothing_piles_up_and_losing_the_focus_pauses(front_end, request, chromium):
    server = request.getfixturevalue("colab" if front_end == "colab" else "lab")
    notebook = server.create(f"play-{front_end}.ipynb", app="lab" if front_end == "colab" else "notebook")
    if front_end == "colab":
        notebook.run(DROP_THREAD_PUSHES)
    kernel_pid = value(notebook, "__import__('os').getpid()")
    game = Shown(notebook, IMPORTS + SLOW)
    game.part("stage").click()
    for key in ("a", "x", "ArrowDown"):  # Jupyter would add a cell, cut this one, and go to the next.
        notebook.page.keyboard.press(key)
    # The first step has waited for this, so the last key was let go before its step, however slow the browser is.
    (server.folder / f"go-{kernel_pid}").touch()
    notebook.until(lambda: game.steps > 10, "the clock to run")
    game.button("A <b>left</b>").hover()
    notebook.page.mouse.down()
    pressed_at = game.steps
    notebook.until(lambda: game.steps > pressed_at + 2, "a held button to repeat")
    notebook.page.mouse.up()
    notebook.cell(game.index).locator(".cm-content").click()
    game.shows("banner", "Paused")
    paused_at = game.steps
    assert game.is_silent() and game.steps <= paused_at + 1
    notebook.run("open(f'end-{os.getpid()}', 'w').close(); game.step(2)")
    game.shows("banner", "Game over")
    assert re.match(r"021+00+1*2$", value(notebook, "''.join(map(str, game.episodes[0].actions))"))

    notebook.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", game.index)
    notebook.command("notebook:run-cell")
    game.shows("banner", "Ready")
    assert value(notebook, "len(__import__('psutil').Process().children())") == "1"
    notebook.close()
