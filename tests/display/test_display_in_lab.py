"""The dashboard of a real pool, in JupyterLab, as Chromium shows it."""

import json
import re

import psutil
import pytest
from fake_reports import HOSTILE
from support.browser import running_lab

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
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as running:
        yield running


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
    return notebook.output(0).locator(".nbr-root.jupyter-widgets svg").count() > 0


def is_at_rest(notebook):
    return "on average" in notebook.text(0) and notebook.output(0).locator(".nbr-still").count() == 1


def cell_of(notebook, worker, column):
    rows = notebook.output(0).evaluate("out => [...out.querySelectorAll('tr')].map(row => row.innerText.split('\\t'))")
    return dict(zip(rows[0], rows[worker + 1])).get(column, "").strip() if rows else None


def see_it_move(notebook, cell):
    notebook.until(lambda: is_live(notebook), "the widget")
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
    chart = dashboard.locator("img[alt=Throughput]")
    chart.evaluate("image => image.decode()")
    assert chart.bounding_box()["width"] > 200 and chart.bounding_box()["height"] > 150
    assert dashboard.locator("img[alt=Memory]").bounding_box()["y"] == chart.bounding_box()["y"]
    assert steps(dashboard.inner_text()) == total and dashboard.locator("tbody tr").count() == 2
    assert "model not found" not in page.locator("body").inner_text()
    assert_hostile_text_is_text(page, dashboard)


def test_figures_move_during_one_blocking_call(notebook):
    cell = notebook.start("pool.collect(100_000)")
    try:
        see_it_move(notebook, cell)
        notebook.until(lambda: "of 400,000 steps" in notebook.text(0), "the call's progress")
        assert cell_of(notebook, 0, "state") == "running"
        assert notebook.text(cell) == ""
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


def test_hostile_output_and_traceback_stay_text_in_the_widget(notebook):
    cell = notebook.start(f"{MISBEHAVE}\n    pool.collect(100_000)")
    try:
        notebook.until(lambda: is_live(notebook) and "Last error" in notebook.text(0), "the error")
        notebook.until(lambda: "Workers' output" in notebook.text(0), "the output")
        assert_hostile_text_is_text(notebook.page, notebook.output(0))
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


def test_executor_closed_in_the_middle_of_its_cell_leaves_a_picture(notebook):
    cell = notebook.run("""
        with nbr.Executor(1) as executor:
            display(executor)
            list(executor.map(time.sleep, [0.2] * 8))
    """)
    notebook.until(lambda: "8 tasks in all" in notebook.text(cell) and "1 closed" in notebook.text(cell), "the picture")
    assert notebook.output(cell).locator(".nbr-still img[alt=CPU]").count() == 1


def test_reopened_notebook_shows_its_picture(lab, handed_in):
    saved, total = handed_in
    assert WIDGET not in json.dumps(saved["cells"])
    opened = lab.open("saved.ipynb")
    assert_shows_picture(opened.page, total)
    assert opened.page.locator(".nbr-still style").count() == 1
    opened.close()


def test_untrusted_copy_shows_its_picture(lab, handed_in):
    saved, total = handed_in
    (lab.folder / "copy.ipynb").write_text(json.dumps(saved).replace("seed=0", "seed=1"))
    opened = lab.open("copy.ipynb")
    assert_shows_picture(opened.page, total)
    assert opened.page.locator(".nbr-still style").count() == 0, "The copy was trusted, so this shows nothing."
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
    assert len(dashboard) == len(curve) == 1 and WIDGET not in dashboard[0]
    assert steps(dashboard[0]["text/html"]) == 1600
    assert "3 of 3" in curve[0]["text/html"] and "data:image/svg+xml" in curve[0]["text/html"]
