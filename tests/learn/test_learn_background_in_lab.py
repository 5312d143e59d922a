"""A background job's display, as Chromium shows it."""

import pytest
from support.browser import DROP_THREAD_PUSHES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

START = """
import time, warnings, nbrollout as nbr

def slowly(history):
    time.sleep(0.05)
    if len(history) == 3:
        warnings.warn("<i>three</i> generations")

pool = nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed=0), num_workers=1, seed=0)
job = nbr.learn.start(nbr.learn.cem, pool, generations=5000, population=6, max_steps=50, callback=slowly, eval_every=5)
"""


@pytest.mark.parametrize("front_end", ["lab", "colab"])
def test_the_buttons_work_from_the_keyboard(front_end, request):
    notebook = request.getfixturevalue(front_end).create(f"job-{front_end}.ipynb", width=768)
    if front_end == "colab":
        notebook.run(DROP_THREAD_PUSHES)
    first = notebook.run(START)
    widget = notebook.output(first).locator(".nbr-widget")
    keyboard = notebook.page.keyboard

    def wait_for(status):
        notebook.until(lambda: status in widget.locator(".nbr-status").inner_text(), f"the job to be {status}")

    def rows():
        return int(notebook.text(notebook.run("print(len(job.history))")))

    notebook.until(lambda: "<i>three</i> generations" in widget.inner_text(), "the warning")
    widget.get_by_role("button", name="Pause").focus()
    keyboard.press("Enter")
    wait_for("paused")
    keyboard.press("Space")  # The focus has moved to Resume.
    wait_for("running")
    keyboard.press("Enter")
    wait_for("paused")

    paused_at = rows()
    assert f"{paused_at} of 5,000" in widget.inner_text()
    sent = len(notebook.messages)
    notebook.page.wait_for_timeout(1500)
    assert len(notebook.messages) == sent and rows() == paused_at

    widget.get_by_role("button", name="Resume").click()
    notebook.until(lambda: f"{paused_at} of 5,000" not in widget.inner_text(), "the curve to move")
    keyboard.press("Tab")
    keyboard.press("Enter")
    wait_for("interrupted")
    assert not widget.get_by_role("button", name="Stop").is_visible()

    failing = notebook.run("job = nbr.learn.start(nbr.learn.cem, pool, generations=5, population=1)")
    notebook.until(lambda: "ValueError: population" in notebook.text(failing), "the error")
    assert notebook.errors == []
    notebook.close()
