"""How soon a key press in `play` is a frame on the page, in JupyterLab and Chromium. It needs the `test` extra."""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row

CELL = "import nbrollout as nbr\ngame = nbr.play('CartPole-v1', keys={'a': 0, 'd': 1}, fps=1, seed=0)"
# This game never ends, and runs by the clock at CartPole's own 50 steps a second.
RUNNING_CELL = """
import gymnasium as gym

class Endless(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = self.env.reset()
        return observation, reward, False, False, info

game.close()
game = nbr.play(lambda: Endless(gym.make("CartPole-v1", render_mode="rgb_array")), keys={"a": 0, None: 1}, seed=0)
"""
# The time runs from the key's event until the new picture is decoded, after which the next refresh shows it.
STOPWATCH = """stage => {
    let pressedAt;
    const picture = stage.querySelector("img");
    stage.addEventListener("keydown", event => { pressedAt = event.timeStamp });
    window.nextFrame = () => new Promise(done => {
        picture.onload = () => picture.decode().then(() => done(performance.now() - pressedAt));
    });
}"""


def rows(quick: bool) -> Iterator[Row]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support import browser

    with (
        tempfile.TemporaryDirectory() as home,
        browser.running_chromium() as chromium,
        browser.running_lab(chromium, Path(home)) as lab,
    ):
        notebook = lab.create("play.ipynb")
        notebook.run(CELL)
        page = notebook.page
        stage = page.locator("[data-part=stage]")
        stage.click()
        stage.evaluate(STOPWATCH)

        def rate(pause_ms: int) -> float:
            milliseconds = []
            for press in range(20 if quick else 100):
                if page.locator("[data-part=banner]").inner_text() == "Game over":
                    page.keyboard.press("Enter")
                    page.get_by_text("Ready", exact=True).wait_for()
                    page.wait_for_timeout(200)
                page.wait_for_timeout(pause_ms)
                page.evaluate("() => { window.frameTime = nextFrame() }")
                page.keyboard.press("ad"[press % 2])
                milliseconds.append(page.evaluate("() => window.frameTime"))
            return 1000 / statistics.median(milliseconds)

        rates = {"ten presses a second": rate(100), "presses back to back": rate(0)}
        output = notebook.output(notebook.run(RUNNING_CELL))
        output.locator("[data-part=stage]").click()
        page.keyboard.press("a")

        def steps_per_second() -> float:
            before = int(output.locator("[data-part=steps]").inner_text())
            began = time.perf_counter()
            page.wait_for_timeout(2000)
            return (int(output.locator("[data-part=steps]").inner_text()) - before) / (time.perf_counter() - began)

        running = statistics.median(steps_per_second() for _ in range(1 if quick else 7))
        notebook.close()
    for how, each in rates.items():
        work = f"`play`, CartPole-v1, a key press to its frame, {how}"
        yield Row(work, "frames/s", each, "the target", 30, each / 30, 1, 2)
    work = "`play`, CartPole-v1, running by its clock of 50 steps a second"
    yield Row(work, "frames/s", running, "the target", 30, running / 30, 1, 1.6)
