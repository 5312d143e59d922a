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

from nbrollout.core.status import CallStatus, State
from nbrollout.display import observer, progress
from nbrollout.display.dashboard import renderer
from nbrollout.display.dashboard.page import Page
from nbrollout.platform import cells


class FakeKernel:
    """A `DisplayObserver` of a report that the test sets, in a stand-in for the kernel's shell."""

    def __init__(self):
        self.report = with_worker(report(1, 3, active=False), 0, state=State.IDLE)
        self.looks, self.sent, self.hooks = 0, [], []
        self.observer = observer.DisplayObserver(self.look)
        self.events = SimpleNamespace(
            register=lambda *hook: self.hooks.append(hook), unregister=lambda *hook: self.hooks.remove(hook)
        )
        self.display_pub = self
        self.outputs = {}
        self.styles = {}
        self.cell_id = None

    def publish(self, bundle, metadata, *, transient, update):
        assert update == (transient["display_id"] in self.outputs | self.styles) and set(bundle) == {
            "text/plain",
            "text/html",
        }
        if bundle["text/html"].startswith("<style>") or transient["display_id"] in self.styles:
            self.styles[transient["display_id"]] = bundle["text/html"]
            return
        assert "<style" not in bundle["text/html"], "A stylesheet in each frame makes the browser restyle the page."
        self.outputs[transient["display_id"]] = bundle["text/html"]
        self.sent.append(bundle)

    def get_parent(self):
        return {"metadata": {"cellId": self.cell_id}}

    def html(self, index=0):
        return list(self.outputs.values())[index]

    def look(self):
        self.looks += 1
        return self.report

    def change(self, **changes):
        self.report = dataclasses.replace(self.report, **changes)

    def work(self, steps):
        self.report = with_worker(dataclasses.replace(self.report, active=True), 0, steps=steps, state=State.RUNNING)

    def fire(self, event):
        cells.clock.cell_began() if event == "pre_run_cell" else cells.clock.cell_ended()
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
    monkeypatch.setattr(cells, "clock", cells.CellClock())
    monkeypatch.setattr(progress, "_cell_bar", progress._CellBar())
    fake = FakeKernel()
    yield fake
    fake.close()


@pytest.fixture
def kernel(terminal, monkeypatch):
    monkeypatch.setattr(observer, "kernel_shell", lambda: terminal)
    monkeypatch.setattr(progress, "kernel_shell", lambda: terminal)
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


def test_output_is_live_during_work_and_a_still_as_soon_as_the_cell_ends(kernel):
    kernel.observer.display()
    kernel.work(111_111)
    until(lambda: "111,111" in kernel.html() and "Still picture" not in kernel.html(), "a live frame")
    kernel.report = with_worker(kernel.report, 0, steps=222_222, state=State.IDLE)
    kernel.fire("post_run_cell")
    assert "222,222" in kernel.html() and "Still picture" in kernel.html()

    kernel.work(333_333)
    until(lambda: "333,333" in kernel.html() and "Still picture" not in kernel.html(), "work between cells to show")


def test_each_showing_has_its_own_display_id_and_all_follow_the_work(kernel):
    kernel.observer.display()
    kernel.observer.display()
    kernel.work(111_111)
    assert len(kernel.outputs) == 4
    until(lambda: "111,111" in kernel.html(0) and "111,111" in kernel.html(2), "both to move")


def test_running_one_cell_many_times_does_not_crowd_out_another_cells_showing(kernel):
    for kernel.cell_id in ["first", *["second"] * 20]:
        kernel.fire("pre_run_cell")
        kernel.observer.display()
        kernel.fire("post_run_cell")
    kernel.work(111_111)
    until(lambda: "111,111" in kernel.html(0) and "111,111" in kernel.html(-2), "both cells to move")
    assert sum("111,111" in html for html in kernel.outputs.values()) == 2


def test_logs_are_not_sent_again_while_the_figures_change(kernel):
    kernel.change(output=((0, "hello"),))
    kernel.observer.display()
    kernel.work(111_111)
    until(lambda: "111,111" in kernel.html(), "a redraw")
    assert sum("hello" in bundle["text/html"] for bundle in kernel.sent) == 1


def test_memory_that_a_cell_takes_shows_on_an_idle_dashboard_but_later_drift_sends_nothing(kernel, monkeypatch):
    monkeypatch.setattr(renderer, "_SETTLING_SECONDS", 0)
    kernel.observer.display()
    kernel.change(kernel_bytes=2**33)
    until(lambda: "50% of the" in kernel.html(), "the memory to show")
    kernel.fire("post_run_cell")
    sent, looks = len(kernel.sent), kernel.looks
    kernel.change(kernel_bytes=2**32)
    until(lambda: kernel.looks > looks + 2, "the thread to look")
    assert len(kernel.sent) == sent


def test_ticks_draw_in_the_calling_thread(kernel):
    threads = []
    kernel.observer.widget.children[1].observe(lambda _: threads.append(threading.current_thread()), "value")

    def step():
        kernel.work(kernel.report.workers[0].steps + 1)
        kernel.observer.tick()
        return threading.current_thread() in threads

    until(step, "a redraw")


def test_slow_drawing_is_done_less_often(kernel, monkeypatch):
    kernel.widget_html()
    monkeypatch.setattr(renderer, "SHARE_OF_A_CORE", 1e-9)
    kernel.observer.display()
    kernel.work(111_111)
    until(lambda: "111,111" in kernel.widget_html(), "a redraw")
    for steps in range(222_000, 222_010):
        kernel.work(steps)
        kernel.observer.tick()
        time.sleep(0.02)
    # A redraw may have begun before the first one's cost was known.
    assert any(steps in kernel.widget_html() for steps in ("111,111", "222,000", "222,001"))


def test_idle_dashboard_sends_nothing_until_a_worker_dies(kernel):
    kernel.observer.display()
    kernel.widget_html()
    kernel.fire("post_run_cell")
    sent, widget_html, looks = len(kernel.sent), kernel.widget_html(), kernel.looks
    kernel.change(kernel_bytes=kernel.report.kernel_bytes + 2**25, time=kernel.report.time + 9)
    kernel.fire("pre_run_cell")
    kernel.fire("post_run_cell")
    until(lambda: kernel.looks > looks + 2, "the thread to look")
    assert (len(kernel.sent), kernel.widget_html()) == (sent, widget_html)
    kernel.report = with_worker(kernel.report, 0, state=State.FAILED)
    until(lambda: "failed" in kernel.html(), "the death to show")


def test_closing_leaves_a_snapshot_and_releases_thread_hooks_and_comms(kernel):
    from ipywidgets.widgets import widget

    known = widget._instances if hasattr(widget, "_instances") else widget.Widget.widgets
    threads, models = dashboard_threads(), set(known)
    kernel.observer.display()
    assert set(known) <= models
    kernel.widget_html()
    assert dashboard_threads() > threads and set(known) > models and kernel.hooks
    kernel.close()
    assert "peak memory" in kernel.html()
    until(lambda: dashboard_threads() <= threads, "the thread to end")
    assert set(known) <= models and not kernel.hooks

    kernel.sent.clear()
    kernel.observer.widget._ipython_display_()
    assert len(kernel.sent) == 2 and "peak memory" in kernel.html(2)
    dashboard = weakref.ref(kernel.observer.widget)
    kernel.observer = observer.DisplayObserver(kernel.look)
    gc.collect()
    assert dashboard() is None


def test_closing_in_the_middle_of_a_redraw_still_ends_on_a_snapshot(kernel, monkeypatch):
    def page_that_closes(shown, *others):
        if not kernel.report.closed:
            kernel.close()
        return Page(shown, *others)

    kernel.observer.display()
    monkeypatch.setattr(renderer, "Page", page_that_closes)
    kernel.work(1)
    until(lambda: not kernel.hooks, "the release")
    assert "peak memory" in kernel.html()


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


@pytest.mark.parametrize("reason", ["short call", "argument", "variable"])
def test_bar_stays_away(kernel, capsys, monkeypatch, reason):
    kernel.change(call=CallStatus(1, "collect", 0.5 if reason == "short call" else 3.0, 250, 1000, "steps"))
    kernel.observer.progress = reason != "argument"
    monkeypatch.setenv("NBROLLOUT_PROGRESS", "0" if reason == "variable" else "1")
    kernel.observer.tick()
    assert not capsys.readouterr().err and not kernel.sent


def test_long_call_gets_a_bar_beside_the_dashboard_and_leaves_nothing(kernel, capsys):
    kernel.observer.display()
    kernel.change(call=CallStatus(1, "collect", 3.0, 250, 1000, "steps"))
    kernel.observer.tick()
    assert "collect · 250 of 1,000 steps" in kernel.html(2) and "about 9 s to go" in kernel.html(2)
    kernel.observer.call_ended()
    assert kernel.html(2) == "" and not capsys.readouterr().err


def test_bar_promises_no_time_while_a_worker_is_stalled(kernel):
    kernel.change(call=CallStatus(1, "collect", 9.0, 250, 1000, "steps"))
    kernel.report = with_worker(kernel.report, 0, state=State.STALLED)
    kernel.observer.tick()
    assert "stalled" in kernel.html() and "to go" not in kernel.html()
    kernel.observer.call_ended()
    assert list(kernel.styles.values()) == [""]


def test_bars_of_a_long_cell_come_back_in_a_new_output_but_use_few(kernel, monkeypatch):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now.seconds, time=time.time))
    for now.seconds in range(0, 3600, 3):
        progress._cell_bar.draw(CallStatus(now.seconds, "collect", 3.0, 250, 1000, "steps"))
    assert 5 < len(kernel.outputs) < 12 and sum(map(bool, kernel.outputs.values())) == 1
