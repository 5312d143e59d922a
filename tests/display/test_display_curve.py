import math
import re
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from shown_html import Parsed
from support.waiting import until

from nbrollout.display import ageing, learning_curve
from nbrollout.display.charts import Series, chart_html
from nbrollout.display.learning_curve import LiveCurve, curve_html

HOSTILE = '<img src=x onerror="alert(1)">$x$'


def lines(html):
    page = Parsed(html)
    (chart,) = page.images
    return [path[1:].split() for path in page.paths(chart)]


def words(html):
    page = Parsed(html)
    return page.words(*page.images)


@pytest.fixture
def published(monkeypatch):
    sent = []

    def publish(bundle, _, **options):
        if not bundle["text/html"].startswith("<style>"):
            sent.append((bundle, options))

    publisher = SimpleNamespace(publish=publish)
    monkeypatch.setattr(learning_curve, "kernel_shell", lambda: SimpleNamespace(display_pub=publisher))
    monkeypatch.delenv("NBROLLOUT_PROGRESS", raising=False)
    return sent


def test_curve_has_a_line_per_series_with_axes_and_legend():
    html = curve_html(
        "CEM", [0, 1, 2], {"mean": [0, 5, 10], "best": [10, 10, 10]}, x_label="generation", y_label="return"
    )
    assert lines(html) == [["0,1000", "500,500", "1000,0"], ["0,0", "500,0", "1000,0"]]
    assert {"generation", "return", "mean", "best"} <= set(words(html))
    assert "<svg" not in html


@pytest.mark.parametrize(
    ("y", "drawn"),
    [([], 0), ([3.0], 1), ([math.nan], 0), ([None, 1.0, math.inf, 2.0, 3.0], 1), ([-1.7e308, 1.7e308], 1)],
)
def test_curve_tolerates_missing_and_scanty_data(y, drawn):
    html = curve_html("t", range(len(y)), {"mean": y}, x_label="x", y_label="y")
    assert len(lines(html)) == drawn
    assert ("nothing yet" in html) == (not drawn)


def test_long_curve_is_thinned_and_keeps_its_spike():
    y = np.zeros(200_000)
    y[123_457] = 10
    (line,) = lines(curve_html("t", np.arange(len(y)), {"mean": y}, x_label="x", y_label="y"))
    assert len(line) <= 1002
    assert "617,0" in line


def test_curve_shows_hostile_text_as_text():
    html = curve_html(HOSTILE, [0], {HOSTILE: [0]}, x_label=HOSTILE, y_label=HOSTILE)
    assert html.count("<img") == 1
    assert Parsed(html).text.count(HOSTILE) == 4


def test_a_series_with_few_values_has_dots_and_a_line_can_break_at_a_gap():
    y = [0, math.nan, math.nan, math.nan, 10]
    assert lines(curve_html("t", range(5), {"eval": y}, x_label="x", y_label="y"))[1] == ["0,1000h0M1000,0h0"]
    broken = chart_html([Series("a", range(5), [0, 0, math.nan, 10, 10], gaps=True)], x_label="x", y_label="y")
    assert lines(broken) == [["0,1000", "250,1000M750,0", "1000,0"]]


def test_live_curve_keeps_one_output_that_ends_on_the_last_update(published):
    x = []
    with LiveCurve("PPO", x_label="steps", y_label="return") as live:
        for step in range(1, 501):
            x.append(step)
            live.update(x, {"mean": x}, done=step, total=500, note=f"return {step}")
        x.append(501)
    live.close()
    assert 2 <= len(published) < 100
    assert [options["update"] for _, options in published] == [False] + [True] * (len(published) - 1)
    assert len({options["transient"]["display_id"] for _, options in published}) == 1
    last = published[-1][0]
    assert "500 of 500" in last["text/plain"] and "return 500" in last["text/html"]
    assert len(lines(last["text/html"])[0]) == 500


@pytest.fixture
def clock(monkeypatch):
    fake = SimpleNamespace(monotonic=lambda: 0, time=lambda: 0)
    monkeypatch.setattr(learning_curve, "time", fake)
    monkeypatch.setattr(learning_curve, "RateLimiter", lambda **_: SimpleNamespace(allows=lambda: True))
    monkeypatch.setattr(ageing, "PULSE_SECONDS", 0.01)
    return fake


def test_time_to_go_counts_from_where_a_run_resumed_and_is_not_promised_in_a_stall(published, clock):
    threads = set(threading.enumerate())
    with LiveCurve("PPO", x_label="steps", y_label="return") as live:
        live.update([], {}, done=900, total=1000)
        clock.monotonic = lambda: 5
        live.update([], {}, done=910, total=1000)
        assert "about 45 s to go" in published[-1][0]["text/plain"] and "Not live" in published[-1][0]["text/html"]
        clock.monotonic = lambda: 25
        until(lambda: "no progress for 20 s" in published[-1][0]["text/plain"], "the pulse to draw")
        assert "to go" not in published[-1][0]["text/html"]
    assert not re.search("Not live|to go|no progress", published[-1][0]["text/html"])
    until(lambda: set(threading.enumerate()) <= threads, "the pulse to end")


def test_a_curve_for_a_widget_goes_to_no_cell_and_its_clock_stands_still_in_a_pause(published, clock):
    frames = []
    with LiveCurve("PPO", x_label="steps", y_label="return", show=frames.append) as live:
        live.update([], {}, done=0, total=100)
        clock.monotonic = lambda: 10
        live.update([], {}, done=10, total=100)
        live.pause()
        assert "to go" not in frames[-1]
        clock.monotonic = lambda: 1000
        live.update([], {}, done=10, total=100)
        assert "10 of 100 · 10 s" in frames[-1] and "about 1 min 30 s to go" in frames[-1]
    assert not published and "Not live" not in "".join(frames)


def test_live_curve_is_a_bar_in_a_terminal(capsys, monkeypatch):
    monkeypatch.delenv("NBROLLOUT_PROGRESS", raising=False)
    with LiveCurve("CEM", x_label="generation", y_label="return") as live:
        live.update([1], {"mean": [9]}, done=1, total=4, note="mean 9")
        live.update([1, 2], {"mean": [9, 20]}, done=2, total=4, note="mean 20")
    out, err = capsys.readouterr()
    assert not out
    assert re.search(r"CEM: +50%.*2/4.*mean 20", err)


def test_live_curve_can_be_silenced(published, monkeypatch):
    monkeypatch.setenv("NBROLLOUT_PROGRESS", "0")
    with LiveCurve("CEM", x_label="x", y_label="y") as live:
        live.update([1], {"mean": [9]}, done=1, total=4, note="")
    assert not published


def test_live_curve_warns_once_and_never_raises(published):
    def misuse():
        with LiveCurve("CEM", x_label="x", y_label="y") as live:
            live.update([1, 2], {"mean": [9]}, done=1, total=4, note="")
            live.update([1], {"mean": ["nine"]}, done=1, total=4, note="")

    with pytest.warns(RuntimeWarning, match="could not draw") as caught:
        misuse()
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        misuse()
