"""The base of the live widgets, with a counter as the widget, as Chromium shows it."""

import pytest
from fake_reports import HOSTILE
from support.browser import DROP_THREAD_PUSHES, open_file

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SCRIPT = """
export function mount({ root, send }) {
  root.innerHTML = "<output></output><button>add</button><button>break</button>";
  for (const button of root.querySelectorAll("button")) button.onclick = () => send(button.textContent, 100000);
  return { draw: (state) => { root.firstChild.textContent = state.count; } };
}
"""
COUNTER = f"""
import os, threading, time
from nbrollout.display import assets
from nbrollout.display.live_widget import LiveWidget

assets.read = lambda name, read=assets.read: {SCRIPT!r} if name == "counter.js" else read(name)

class Counter(LiveWidget):
    SCRIPT = "counter.js"
    count = 0

    def still_html(self, state):
        return f"counted to {{state['count']}}."

    def handle(self, name, amount):
        if name == "break":
            raise ValueError({HOSTILE!r})
        self.add(amount)

    def add(self, amount):
        self.count += amount
        self.update(count=self.count)

    def run(self, until):
        self.go_live("counting", pace=0.05)
        while not os.path.exists(until):
            self.add(1)
            time.sleep(0.05)
        self.rest("done")

counter = Counter({HOSTILE!r}, state={{"count": 0}})
"""


def count(notebook):
    return int(notebook.page.locator(".nbr-widget output").inner_text())


def corner(notebook):
    return notebook.page.locator(".nbr-widget .nbr-status").inner_text()


def moves(notebook):
    first = count(notebook)
    notebook.until(lambda: count(notebook) > first + 10, "the counter to move")


@pytest.mark.parametrize("front_end", ["notebook", "colab"])
def test_a_widget_moves_during_and_between_cells_then_rests_in_silence(front_end, request, chromium):
    server = request.getfixturevalue("colab" if front_end == "colab" else "lab")
    notebook = server.create(f"counter-{front_end}.ipynb", app="lab" if front_end == "colab" else "notebook")
    if front_end == "colab":
        notebook.run(DROP_THREAD_PUSHES)
        versions = "import anywidget as a, ipykernel as k, ipywidgets as w; [m.__version__ for m in (a, k, w)]"
        assert notebook.text(notebook.run(versions)).endswith("['0.9.21', '6.17.1', '7.7.1']")
    shown = notebook.start(COUNTER + "display(counter)\ncounter.run('first')")
    moves(notebook)
    assert corner(notebook) == "counting" and "counted to" not in notebook.text(shown)
    (server.folder / "first").touch()
    notebook.finish(shown)

    notebook.run("threading.Thread(target=counter.run, args=['second']).start()")
    moves(notebook)
    (server.folder / "second").touch()
    notebook.until(lambda: corner(notebook) == "done", "the last frame")
    notebook.page.wait_for_timeout(1000)
    notebook.messages.clear()
    notebook.page.wait_for_timeout(2500)
    assert notebook.messages == []

    before = count(notebook)
    notebook.page.get_by_role("button", name="add", exact=True).press("Enter")
    notebook.until(lambda: count(notebook) == before + 100_000, "the click's frame")
    notebook.page.get_by_role("button", name="break", exact=True).press("x")
    notebook.page.keyboard.press("Enter")
    notebook.until(lambda: "ValueError" in notebook.text(shown), "the handler's error")
    assert notebook.output(shown).locator("script, img").count() == 0

    notebook.run("counter.close()")
    notebook.until(lambda: f"counted to {before + 100_000}." in notebook.text(shown), "the still picture")
    assert "Still picture" in notebook.text(shown) and notebook.page.locator(".nbr-widget").count() == 0

    if front_end == "notebook":
        notebook.run("Counter('resting', status='ready', state={'count': 0})")
        notebook.until(lambda: corner(notebook) == "ready", "a second widget")
        notebook.restart_kernel()
        notebook.until(lambda: corner(notebook).startswith("Not live since"), "a widget at rest to age")
    notebook.close()


def test_a_widget_ages_when_its_kernel_dies_and_a_saved_notebook_keeps_its_picture(lab, chromium):
    notebook = lab.create("counter-dies.ipynb")
    shown = notebook.run(COUNTER + "counter.add(7)\ncounter.go_live('thinking', pace=60)\ncounter")
    notebook.until(lambda: count(notebook) == 7, "the widget")
    notebook.start("time.sleep(6); os._exit(0)")
    notebook.page.wait_for_timeout(5500)
    assert corner(notebook) == "thinking"
    body = notebook.page.locator(".nbr-widget > .nbr-fades")
    look = "body => [getComputedStyle(body).filter, body.parentNode.getAnimations({subtree: true}).length]"
    assert body.evaluate(look) == ["none", 0]  # A waiting animation would make every frame slow to draw.
    notebook.until(lambda: corner(notebook).startswith("Not live since"), "the widget to age")
    assert body.evaluate(look) == ["grayscale(1)", 0]

    exported = open_file(chromium, notebook.export())
    assert "counted to 7." in exported.inner_text("body") and "Not live since" in exported.inner_text("body")
    exported.close()
    notebook.reload()
    notebook.page.get_by_text("model not found").wait_for(state="attached")
    assert "counted to 7." in notebook.text(shown) and "Not live since" in notebook.text(shown)
    assert "model not found" not in notebook.text(shown)
    notebook.close()
