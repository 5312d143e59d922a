import base64
import math
import re
import warnings
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from nbrollout.display import learning_curve
from nbrollout.display.learning_curve import LiveCurve, curve_html

HOSTILE = '<img src=x onerror="alert(1)">$x$'
SVG = "{http://www.w3.org/2000/svg}"


def picture(html):
    return ElementTree.fromstring(base64.b64decode(re.search(r"base64,([^\"]+)", html)[1]))


def lines(html):
    return [path.get("d")[1:].split() for path in picture(html).find(f"{SVG}svg").iter(f"{SVG}path")]


def words(html):
    return [text.text for text in picture(html).iter(f"{SVG}text")]


@pytest.fixture
def published(monkeypatch):
    sent = []
    publisher = SimpleNamespace(publish=lambda bundle, _, **options: sent.append((bundle, options)))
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
    ("y", "drawn"), [([], 0), ([3.0], 1), ([math.nan], 0), ([None, 1.0, math.inf, 2.0], 1), ([-1.7e308, 1.7e308], 1)]
)
def test_curve_tolerates_missing_and_scanty_data(y, drawn):
    html = curve_html("t", range(len(y)), {"mean": y}, x_label="x", y_label="y")
    assert len(lines(html)) == drawn
    assert ("nothing yet" in words(html)) == (not drawn)


def test_long_curve_is_thinned_and_keeps_its_spike():
    y = np.zeros(200_000)
    y[123_457] = 10
    (line,) = lines(curve_html("t", np.arange(len(y)), {"mean": y}, x_label="x", y_label="y"))
    assert len(line) <= 1002
    assert "617,0" in line


def test_curve_shows_hostile_text_as_text():
    html = curve_html(HOSTILE, [0], {HOSTILE: [0]}, x_label=HOSTILE, y_label=HOSTILE)
    assert html.count("<img") == 1
    assert words(html).count(HOSTILE) == 3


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


def test_resumed_run_counts_its_time_to_go_from_where_it_resumed(published, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0, time=lambda: 0)
    monkeypatch.setattr(learning_curve, "time", clock)
    monkeypatch.setattr(learning_curve, "RateLimiter", lambda **_: SimpleNamespace(allows=lambda: True))
    with LiveCurve("PPO", x_label="steps", y_label="return") as live:
        live.update([], {}, done=900, total=1000)
        clock.monotonic = lambda: 5
        live.update([], {}, done=910, total=1000)
    assert "about 45 s to go · as of 19" in published[1][0]["text/plain"]
    assert "as of" not in published[2][0]["text/plain"]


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
