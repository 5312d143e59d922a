import dataclasses
import gc
import subprocess
import sys
import threading
import time
import warnings
import weakref
from types import SimpleNamespace

import pytest
from fake_reports import report, with_worker
from support.waiting import until

from nbrollout.display import observer
from nbrollout.display.dashboard import renderer
from nbrollout.display.dashboard.page import Page
from nbrollout.status import CallStatus, State

WIDGET = "application/vnd.jupyter.widget-view+json"


class FakeKernel:
    """A `DisplayObserver` of a report that the test sets, in a stand-in for the kernel's shell."""

    def __init__(self):
        self.report = with_worker(report(1, 3, active=False), 0, state=State.IDLE)
        self.looks, self.sent, self.hooks = 0, [], []
        self.observer = observer.DisplayObserver(self.look)
        self.events = SimpleNamespace(
            register=lambda *hook: self.hooks.append(hook), unregister=lambda *hook: self.hooks.remove(hook)
        )
        self.display_pub = SimpleNamespace(publish=lambda bundle, *_, **__: self.sent.append(bundle))

    def look(self):
        self.looks += 1
        return self.report

    def change(self, **changes):
        self.report = dataclasses.replace(self.report, **changes)

    def work(self, steps):
        self.report = with_worker(dataclasses.replace(self.report, active=True), 0, steps=steps, state=State.RUNNING)

    def fire(self, event):
        for name, hook in list(self.hooks):
            if name == event:
                hook(None)

    def widget_html(self):
        return "".join(child.value for child in self.observer.widget.children)

    def close(self):
        self.change(closed=True, active=False, call=None)
        self.observer.call_ended()


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.delenv("NBROLLOUT_PROGRESS", raising=False)
    monkeypatch.setattr(renderer, "SHORTEST_PAUSE", 0.01)
    monkeypatch.setattr(renderer, "SHARE_OF_A_CORE", 1)
    fake = FakeKernel()
    yield fake
    fake.close()


@pytest.fixture
def kernel(terminal, monkeypatch):
    monkeypatch.setattr(observer, "kernel_shell", lambda: terminal)
    return terminal


def dashboard_threads():
    return {thread for thread in threading.enumerate() if thread.name == "nbrollout_dashboard"}


def test_the_observer_imports_nothing_heavy():
    code = (
        "import sys, nbrollout.display.observer, nbrollout.display.summaries;"
        "import nbrollout.display.learning_curve, nbrollout.display.gif;"
        "print([name for name in ('ipywidgets', 'IPython', 'tqdm', 'PIL') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_output_is_the_widget_during_a_cell_and_a_snapshot_after_it(kernel):
    kernel.observer.display()
    assert kernel.sent[-1][WIDGET]["model_id"] == kernel.observer.widget.model_id
    kernel.fire("post_run_cell")
    assert WIDGET not in kernel.sent[-1]

    kernel.fire("pre_run_cell")
    kernel.work(111_111)
    until(lambda: WIDGET in kernel.sent[-1], "the widget")
    kernel.work(222_222)
    kernel.fire("post_run_cell")
    assert WIDGET not in kernel.sent[-1] and "222,222" in kernel.sent[-1]["text/html"]

    kernel.work(333_333)
    until(lambda: "333,333" in kernel.sent[-1]["text/html"], "work between cells to show")
    assert WIDGET not in kernel.sent[-1]


def test_ticks_draw_in_the_calling_thread(kernel):
    threads = []
    kernel.observer.widget.children[1].observe(lambda _: threads.append(threading.current_thread()), "value")

    def step():
        kernel.work(kernel.report.workers[0].steps + 1)
        kernel.observer.tick()
        return threading.current_thread() in threads

    until(step, "a redraw")


def test_slow_drawing_is_done_less_often(kernel, monkeypatch):
    monkeypatch.setattr(renderer, "SHARE_OF_A_CORE", 1e-9)
    kernel.observer.display()
    kernel.work(111_111)
    until(lambda: "111,111" in kernel.widget_html(), "a redraw")
    for steps in range(222_000, 222_010):
        kernel.work(steps)
        kernel.observer.tick()
        time.sleep(0.02)
    assert "111,111" in kernel.widget_html()


def test_idle_dashboard_sends_nothing_until_a_worker_dies(kernel):
    kernel.observer.display()
    kernel.fire("post_run_cell")
    sent, widget_html, looks = len(kernel.sent), kernel.widget_html(), kernel.looks
    kernel.change(kernel_bytes=2**33)
    kernel.fire("pre_run_cell")
    kernel.fire("post_run_cell")
    until(lambda: kernel.looks > looks + 2, "the thread to look")
    assert (len(kernel.sent), kernel.widget_html()) == (sent, widget_html)
    kernel.report = with_worker(kernel.report, 0, state=State.FAILED)
    until(lambda: "failed" in kernel.sent[-1]["text/html"], "the death to show")


def test_closing_leaves_a_snapshot_and_releases_thread_hooks_and_comms(kernel):
    from ipywidgets.widgets import widget

    known = widget._instances if hasattr(widget, "_instances") else widget.Widget.widgets
    threads, models = dashboard_threads(), set(known)
    kernel.observer.display()
    assert dashboard_threads() > threads and set(known) > models and kernel.hooks
    kernel.close()
    assert WIDGET not in kernel.sent[-1] and "peak memory" in kernel.sent[-1]["text/html"]
    until(lambda: dashboard_threads() <= threads, "the thread to end")
    assert set(known) <= models and not kernel.hooks

    kernel.sent.clear()
    kernel.observer.widget._ipython_display_()
    assert [set(bundle) for bundle in kernel.sent] == [{"text/plain", "text/html"}]
    dashboard = weakref.ref(kernel.observer.widget)
    kernel.observer = observer.DisplayObserver(kernel.look)
    gc.collect()
    assert dashboard() is None


def test_closing_in_the_middle_of_a_redraw_still_ends_on_a_snapshot(kernel, monkeypatch):
    def page_that_closes(shown, earlier):
        if not kernel.report.closed:
            kernel.close()
        return Page(shown, earlier)

    kernel.observer.display()
    monkeypatch.setattr(renderer, "Page", page_that_closes)
    kernel.work(1)
    until(lambda: not kernel.hooks, "the release")
    assert WIDGET not in kernel.sent[-1] and "peak memory" in kernel.sent[-1]["text/html"]


def test_fault_in_drawing_warns_once_and_never_raises(kernel, monkeypatch, capsys):
    monkeypatch.setattr(renderer, "Page", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="could not draw.*ZeroDivisionError") as caught:
        kernel.observer.display()
        kernel.work(1)
        kernel.observer.tick()
        kernel.fire("post_run_cell")
        kernel.close()
    assert len(caught) == 1 and not kernel.hooks
    assert "1 worker" in capsys.readouterr().out
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        observer.DisplayObserver(lambda: 1 / 0).tick()


def test_interrupt_during_a_tick_reaches_the_caller(terminal):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        observer.DisplayObserver(interrupted).tick()


def test_display_in_a_terminal_prints_the_table(terminal, capsys):
    terminal.observer.display()
    assert "4100" in capsys.readouterr().out


def test_long_call_gets_a_bar(terminal, capsys):
    terminal.change(call=CallStatus(1, "collect", 3.0, 250, 1000, "steps"))
    terminal.observer.tick()
    terminal.observer.call_ended()
    shown = capsys.readouterr().err
    assert "collect:  25%" in shown and "250/1000" in shown and shown.endswith("\r")


@pytest.mark.parametrize("reason", ["short call", "argument", "variable", "dashboard"])
def test_bar_stays_away(kernel, capsys, monkeypatch, reason):
    kernel.change(call=CallStatus(1, "collect", 0.5 if reason == "short call" else 3.0, 250, 1000, "steps"))
    kernel.observer.progress = reason != "argument"
    monkeypatch.setenv("NBROLLOUT_PROGRESS", "0" if reason == "variable" else "1")
    if reason == "dashboard":
        kernel.observer.display()
    kernel.observer.tick()
    assert not capsys.readouterr().err
