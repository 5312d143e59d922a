"""Makes docs/images/scene.webp from the cells at the top of docs/watching.md, run in a real JupyterLab.

PYTHONPATH=tests python tests/display/take_animation.py
"""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from support.browser import running_chromium, running_lab
from watching import scene

TARGET = Path(__file__).parents[2] / "docs" / "images" / "scene.webp"
PANEL = (640, 470)
"""The size of each of the two displays that a frame has side by side."""
CAPTION_HEIGHT = 56
MOST_TRAINING_FRAMES = 40


def shot(display):
    """A live display replaces its parts, so the page is photographed in its place."""
    box = display.evaluate("display => display.getBoundingClientRect().toJSON()")
    return Image.open(io.BytesIO(display.page.screenshot(clip=box))).convert("RGB")


def frame(caption, *panels):
    picture = Image.new("RGB", (2 * PANEL[0] + 60, CAPTION_HEIGHT + PANEL[1]), "white")
    ImageDraw.Draw(picture).text((20, 12), caption, "#1565c0", ImageFont.load_default(28))
    for at, panel in enumerate(panels):
        picture.paste(panel, (20 + at * (PANEL[0] + 20), CAPTION_HEIGHT))
    return picture


def scroll_to(display):
    display.evaluate("display => display.scrollIntoView({block: 'center'})")


def playing(notebook):
    """Like the other parts, it gives frames, each with the milliseconds for which it is shown."""
    cell = notebook.run(scene.PLAY)
    game = notebook.output(cell).locator(".nbr-widget")
    # A screenshot takes as long as several steps at full speed.
    game.get_by_label("Speed").select_option("0.5")
    scene.drive(game)
    scene.drive(game)
    game.get_by_label("Speed").select_option("0.25")
    shots = []
    scene.drive(game, lambda: shots.append(shot(game)))
    last = shot(game)
    cloning = notebook.output(notebook.run(scene.CLONE))
    scroll_to(cloning)
    caption = "1. Drive to the flag with the arrow keys"
    return [
        *((frame(caption, each), 3500 // len(shots)) for each in shots),
        (frame(caption, last), 700),
        (frame("2. Clone your games", last, shot(cloning)), 2000),
    ]


def training(notebook):
    output = notebook.output(notebook.run(scene.TRAIN))
    job, watch = (output.locator(".nbr-widget").nth(at) for at in range(2))
    watch.locator("img").wait_for()
    job.get_by_text("mean return").wait_for()
    scroll_to(output)
    frames = []
    while job.locator(".nbr-status").inner_text() == "running":
        frames.append(frame("3. Train in the background, and watch (sped up)", shot(job), shot(watch)))
    kept = frames[:: 1 + len(frames) // MOST_TRAINING_FRAMES]
    return [*((each, 6000 // len(kept)) for each in kept), (frames[-1], 1200)]


def stepping(notebook):
    notebook.resize(2 * PANEL[0] + 170)
    player = notebook.output(notebook.run(scene.INSPECT)).locator(".nbr-player")
    scroll_to(player)
    player.locator("canvas").click()
    box = player.bounding_box()
    first_row = (0, 0, box["width"], player.locator(".nbr-step-details").bounding_box()["y"] - box["y"] - 4)
    frames = []
    while "is over" not in player.inner_text():
        frames.append((frame("4. Step through an episode", shot(player).crop(first_row)), 170))
        for _ in range(4):
            notebook.page.keyboard.press("ArrowRight")
    return [*frames, (frames[-1][0], 1500)]


def record():
    with tempfile.TemporaryDirectory() as home, running_chromium() as browser, running_lab(browser, Path(home)) as lab:
        notebook = lab.create("scene.ipynb", width=PANEL[0] + 150, height=1300)
        return [*playing(notebook), *training(notebook), *stepping(notebook)]


def save(frames):
    pictures, durations = zip(*frames)
    # With one small palette and no key frames, each frame holds only what has changed, in few bits.
    sample = Image.fromarray(np.concatenate(pictures[::10]))
    palette = sample.quantize(64, Image.Quantize.MAXCOVERAGE, kmeans=1)
    first, *rest = (each.quantize(palette=palette, dither=Image.Dither.NONE).convert("RGB") for each in pictures)
    first.save(TARGET, save_all=True, append_images=rest, duration=durations, lossless=True, minimize_size=True)


if __name__ == "__main__":
    save(record())
