"""The dashboard of a real pool, in JupyterLab, as Chromium shows it."""

import io
import json
import re

import numpy as np
import psutil
import pytest
from fake_reports import HOSTILE
from PIL import Image

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

WIDGET = "application/vnd.jupyter.widget-view+json"
MAKE_POOL = """
    import os, pathlib, time
    import numpy as np
    import nbrollout as nbr

    def policy(observations):
        time.sleep(0.2 if os.path.exists("slow") else 0.005)
        return np.zeros(len(observations), int)

    pool = nbr.RolloutPool("CartPole-v1", policy, num_envs=4, num_workers=2, seed=0)
    pool.collect(100)
    pool
"""
MISBEHAVE = f"""
    def rude(observations):
        print({HOSTILE!r})
        raise ValueError({HOSTILE!r})

    pool.policy = rude
    try:
        pool.collect(1)
    except nbr.WorkerError:
        pool.policy = policy
"""


@pytest.fixture(scope="module")
def notebook(lab):
    """Its first cell shows the pool."""
    opened = lab.create("live.ipynb")
    opened.run(MAKE_POOL)
    yield opened
    opened.close()


@pytest.fixture(scope="module")
def handed_in(lab):
    """A notebook saved with its pool still open, whose kernel has since gone."""
    opened = lab.create("saved.ipynb")
    opened.run(MAKE_POOL)
    opened.run(MISBEHAVE)
    opened.run("pool.collect(200);")
    opened.until(lambda: is_at_rest(opened), "the pool to rest")
    saved, total = opened.save(), steps(opened.text(0))
    opened.close()
    assert total >= 1200
    return saved, total


def steps(text):
    match = re.search(r"([\d,]+) steps in all", text)
    return int(match[1].replace(",", "")) if match else 0


def is_live(notebook):
    return notebook.output(0).locator(".nbr-fresh").first.is_visible()


def is_at_rest(notebook):
    return "on average" in notebook.text(0) and notebook.output(0).locator(".nbr-still").count() == 1


def cell_of(notebook, worker, column):
    rows = notebook.output(0).evaluate("out => [...out.querySelectorAll('tr')].map(row => row.innerText.split('\\t'))")
    return dict(zip(rows[0], rows[worker + 1])).get(column, "").strip() if rows else None


def see_it_move(notebook, cell):
    notebook.until(lambda: is_live(notebook), "a live frame")
    for _ in range(3):
        before = steps(notebook.text(0))
        notebook.until(lambda before=before: steps(notebook.text(0)) > before, "more steps")
    assert "*" in notebook.cell(cell).locator(".jp-InputPrompt").text_content()


def assert_hostile_text_is_text(page, dashboard):
    assert dashboard.inner_text().count(HOSTILE) >= 2
    assert dashboard.locator("script, [onerror], mjx-container, .MathJax").count() == 0
    assert page.evaluate("() => window.pwned") is None


def assert_shows_picture(page, total):
    dashboard = page.locator(".nbr-still")
    assert "Still picture, taken 20" in dashboard.inner_text()
    chart = dashboard.locator("img[alt^='steps/s']")
    chart.evaluate("image => image.decode()")
    assert chart.bounding_box()["width"] > 180 and chart.bounding_box()["height"] > 110
    assert dashboard.locator("img[alt*='iB against']").bounding_box()["y"] == chart.bounding_box()["y"]
    assert steps(dashboard.inner_text()) == total and dashboard.locator("tbody tr").count() == 2
    assert "model not found" not in page.locator("body").inner_text()
    assert_hostile_text_is_text(page, page.locator(".nbr-logs"))


def test_figures_move_during_one_blocking_call(notebook):
    cell = notebook.start("pool.collect(100_000)")
    try:
        see_it_move(notebook, cell)
        notebook.until(lambda: "of 400,000 steps" in notebook.text(0), "the call's progress")
        assert cell_of(notebook, 0, "state") == "running"
        notebook.until(lambda: "of 400,000 steps" in notebook.text(cell), "the progress bar")
    finally:
        notebook.interrupt(cell)
    notebook.until(lambda: is_at_rest(notebook), "a still after the interrupt")


def test_figures_move_while_the_learner_holds_a_stream(notebook, lab):
    cell = notebook.start("""
        batches = pool.stream(500)
        next(batches)
        pathlib.Path("slow").touch()
        print("learning", flush=True)
        time.sleep(600)
    """)
    try:
        notebook.until(lambda: "learning" in notebook.text(cell), "the first batch")
        see_it_move(notebook, cell)
    finally:
        (lab.folder / "slow").unlink(missing_ok=True)
        notebook.interrupt(cell)
        notebook.run("batches.close()")


def test_killed_worker_shows_as_failed_and_then_as_restarted(notebook):
    notebook.until(lambda: is_at_rest(notebook), "the pool to rest")
    pid = int(notebook.text(notebook.run("print(pool.workers[1].pid)")))
    assert cell_of(notebook, 1, "pid") == str(pid)
    psutil.Process(pid).kill()
    notebook.until(lambda: cell_of(notebook, 1, "state") == "failed", "the death")
    assert "Worker 1 has died" in notebook.text(0) and cell_of(notebook, 0, "state") == "idle"
    notebook.run("pool.collect(5);")
    notebook.until(lambda: cell_of(notebook, 1, "restarts") == "1", "the restart")
    assert cell_of(notebook, 1, "pid") != str(pid)


def test_hostile_output_and_traceback_stay_text_while_live(notebook):
    cell = notebook.start(f"{MISBEHAVE}\n    pool.collect(100_000)")
    try:
        notebook.until(lambda: is_live(notebook) and "Last error" in notebook.text(0), "the error")
        notebook.until(lambda: "Workers' output" in notebook.text(0), "the output")
        assert_hostile_text_is_text(notebook.page, notebook.output(0))
        notebook.until(lambda: "the workers have gone on since" in notebook.text(0), "the error to fade")
    finally:
        notebook.interrupt(cell)


def test_idle_dashboard_sends_nothing(notebook):
    def updates():
        return sum("nbr-table" in str(message) for message in notebook.messages)

    before = updates()
    notebook.run("pool.collect(100);")
    notebook.until(lambda: updates() > before and is_at_rest(notebook), "the pool to rest")
    rested = updates()
    notebook.run("time.sleep(1.5)")
    notebook.page.wait_for_timeout(2500)
    assert updates() == rested


def test_finished_progress_bar_leaves_nothing_to_see(notebook):
    cell = notebook.start("pool.collect(600);")
    notebook.until(lambda: "of 2,400 steps" in notebook.text(cell), "the bar")
    notebook.finish(cell)
    notebook.until(lambda: notebook.text(cell).strip() == "", "the bar to go")
    assert notebook.output(cell).locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
    assert notebook.output(cell).locator(".jp-OutputArea-output").evaluate_all(
        "all => all.map(e => e.offsetHeight)"
    ) == [0, 0]


@pytest.mark.parametrize("width", [768, 1000, 1200])
@pytest.mark.parametrize("sidebar", [False, True])
def test_table_keeps_its_last_column(notebook, width, sidebar):
    notebook.until(lambda: is_at_rest(notebook), "the pool to rest")
    try:
        notebook.resize(width, sidebar=sidebar)
        whole = notebook.output(0).locator(".nbr-still").bounding_box()
        last = notebook.output(0).locator("th", has_text="restarts").bounding_box()
        assert last["x"] + last["width"] <= whole["x"] + whole["width"] + 1 <= width
    finally:
        notebook.resize(1200)


def label_ink(picture):
    """The height in pixels of the label in a chart's top left corner, and its contrast with the background."""
    pixels = np.asarray(Image.open(io.BytesIO(picture.screenshot())).convert("RGB"))[1:17, 1:60] / 255
    luminance = ((pixels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05
    rows = np.flatnonzero(np.ptp(luminance, axis=1) > 0.03)
    return np.ptp(rows) + 1, luminance.max() / luminance.min()


def test_chart_labels_keep_their_size_in_a_narrow_window_and_are_bright_in_the_dark_theme(notebook):
    cell = notebook.run("""
        searched = nbr.RolloutPool("CartPole-v1", nbr.Categorical(nbr.NumpyMLP([4, 2])), backend="inline", seed=0)
        nbr.learn.cem(searched, generations=3, population=8, max_steps=20)
    """)
    notebook.until(lambda: "History of cem, finished" in notebook.text(cell), "the history")
    compared = notebook.run("nbr.learn.compare({'a': _})")
    pictures = [notebook.output(each).locator(".nbr-chart") for each in (cell, compared)]
    try:
        wide, _ = label_ink(pictures[0])
        notebook.resize(768, sidebar=True)
        notebook.set_theme(dark=True)
        for picture in pictures:
            narrow, contrast = label_ink(picture)
            assert picture.bounding_box()["width"] < 400
            assert narrow >= wide - 3 >= 6 and contrast > 5.5
    finally:
        notebook.set_theme(dark=False)
        notebook.resize(1200)


def test_rendered_episodes_show_their_animation(notebook):
    cell = notebook.run("pool.episodes(1, render=True, max_steps=5)")
    animation = notebook.output(cell).locator("img[src^='data:image/gif']")
    animation.evaluate("image => image.decode()")
    assert animation.bounding_box()["width"] > 200 and "±" not in notebook.text(cell)


def test_widget_in_a_layout_moves_and_ages_when_the_kernel_restarts(lab):
    opened = lab.create("layout.ipynb")
    opened.run(f"{MAKE_POOL}\n    import ipywidgets\n    ipywidgets.VBox([pool.dashboard])")
    opened.output(0).locator(".nbr-root.jupyter-widgets svg").first.wait_for()
    see_it_move(opened, opened.start("pool.collect(1_000_000)"))
    opened.restart_kernel()
    opened.until(lambda: "Not live since 20" in opened.text(0) and not is_live(opened), "the widget to age")
    opened.close()


def test_dashboard_bar_and_curve_say_since_when_they_are_not_live_after_a_restart(lab):
    opened = lab.create("restarted.ipynb")
    opened.run(MAKE_POOL)
    cell = opened.start("""
        from nbrollout.display.learning_curve import LiveCurve
        with LiveCurve("Learning", x_label="round", y_label="return") as curve:
            for done in range(3):
                curve.update(range(done), {"mean": range(done)}, done=done, total=9)
                time.sleep(1.1)
            pool.collect(1_000_000)
    """)
    see_it_move(opened, cell)
    opened.until(lambda: "steps/s · about" in opened.text(cell), "the bar")
    opened.until(lambda: "no progress for" in opened.text(cell), "the curve to say that it waits")
    assert "Not live" not in opened.text(cell)
    # Killing the kernel first keeps it from drawing a last picture as it shuts down.
    kernel = psutil.Process(int(cell_of(opened, 0, "pid"))).parent()
    assert psutil.Process() in kernel.parents(), "the worker was adopted by a process that this test didn't start"
    kernel.kill()
    opened.until(lambda: "Not live since 20" in opened.text(0), "the dashboard to age")
    assert "running" not in opened.text(0) and cell_of(opened, 0, "state") == "unknown"
    assert opened.output(0).locator("table").evaluate("table => getComputedStyle(table).filter") == "grayscale(1)"
    opened.until(
        lambda: opened.text(cell).count("Not live since 20") == 2 and "to go" not in opened.text(cell), "both to age"
    )
    opened.close()


def test_notebook_saved_during_a_run_shows_it_after_a_reload_as_a_copy_and_as_an_export(lab):
    from nbconvert import HTMLExporter

    opened = lab.create("running.ipynb")
    opened.run(MAKE_POOL)
    see_it_move(opened, opened.start("pool.collect(1_000_000)"))
    seen = steps(opened.text(0))
    saved = opened.save()
    assert WIDGET not in json.dumps(saved["cells"])

    page = lab.browser.new_page()
    page.route("**/*", lambda route: route.abort())
    page.set_content(HTMLExporter().from_filename(str(opened.path))[0])
    exported = page.locator(".nbr-root").inner_text()
    assert steps(exported) >= seen and "Not live since 20" in exported and "running" not in exported
    page.close()

    opened.reload()
    opened.until(lambda: "Not live since 20" in opened.text(0), "the saved frame")
    assert steps(opened.text(0)) >= seen and "model not found" not in opened.page.locator("body").inner_text()
    opened.command("notebook:interrupt-kernel")
    opened.page.wait_for_function("() => jupyterapp.shell.currentWidget.sessionContext.session.kernel.status == 'idle'")
    for step in ("after the reload", "after Clear Outputs"):
        cell = opened.start("pool.collect(100_000)")
        opened.until(lambda cell=cell: "of 400,000 steps" in opened.text(cell), f"a bar {step}")
        opened.interrupt(cell)
        opened.command("notebook:clear-all-cell-outputs")
    opened.close()

    (lab.folder / "untrusted.ipynb").write_text(json.dumps(saved).replace("seed=0", "seed=1"))
    copy = lab.open("untrusted.ipynb")
    assert copy.output(0).locator("style").count() == 0 and copy.output(0).locator("img[alt^='steps/s']").is_visible()
    assert steps(copy.text(0)) >= seen and "Not live since 20" in copy.text(0) and "running" not in copy.text(0)
    copy.close()


def test_executor_closed_in_the_middle_of_its_cell_leaves_a_picture(notebook):
    cell = notebook.run("""
        with nbr.Executor(1) as executor:
            display(executor)
            list(executor.map(time.sleep, [0.2] * 8))
    """)
    notebook.until(lambda: "8 tasks in all" in notebook.text(cell) and "1 closed" in notebook.text(cell), "the picture")
    assert notebook.output(cell).locator(".nbr-still img[alt^=CPUs]").count() == 1


def test_reopened_notebook_shows_its_picture(lab, handed_in):
    saved, total = handed_in
    assert WIDGET not in json.dumps(saved["cells"])
    opened = lab.open("saved.ipynb")
    assert_shows_picture(opened.page, total)
    assert opened.output(0).locator("style").count() == 1
    opened.close()


def test_untrusted_copy_shows_its_picture(lab, handed_in):
    saved, total = handed_in
    (lab.folder / "copy.ipynb").write_text(json.dumps(saved).replace("seed=0", "seed=1"))
    opened = lab.open("copy.ipynb")
    assert_shows_picture(opened.page, total)
    assert opened.output(0).locator("style").count() == 0, "The copy was trusted, so this shows nothing."
    opened.close()


def test_html_export_shows_its_picture_with_no_network(lab, handed_in):
    from nbconvert import HTMLExporter

    html, _ = HTMLExporter().from_filename(str(lab.folder / "saved.ipynb"))
    page = lab.browser.new_page()
    page.route("**/*", lambda route: route.abort())
    page.set_content(html)
    assert_shows_picture(page, handed_in[1])
    page.close()


def test_notebook_run_headless_keeps_its_pictures(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    learn = """
        from nbrollout.display.learning_curve import LiveCurve
        with LiveCurve("Learning", x_label="round", y_label="return") as curve:
            for done in (1, 2, 3):
                pool.collect(100)
                curve.update(range(done), {"mean": range(done)}, done=done, total=3)
    """
    ran = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in (MAKE_POOL, learn)])
    nbclient.execute(ran, cwd=str(tmp_path), kernel_name="python3")
    dashboard, curve = ([out.data for out in cell.outputs if "data" in out] for cell in ran.cells)
    curve = [data for data in curve if data["text/plain"]]
    dashboard = dashboard[1:]  # The first output is the stylesheet.
    assert len(dashboard) == 2 and len(curve) == 1 and "Still picture" in dashboard[0]["text/html"]
    assert steps(dashboard[0]["text/html"]) == 1600
    assert "3 of 3" in curve[0]["text/html"] and "data:image/svg+xml" in curve[0]["text/html"]
