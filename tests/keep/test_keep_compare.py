import base64
import re
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pytest

from nbrollout.learn import History, compare
from nbrollout.learn.run.comparison import mean_and_interval
from nbrollout.learn.run.history import Ending


def history(x, y, unit="steps"):
    made = History("made up", unit)
    made._rows = [{unit: at, "seconds": 0.0, "mean_return": value} for at, value in zip(x, y)]
    made.ending = Ending.FINISHED
    return made


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_the_band_is_student_s_interval_of_the_mean(count, t):
    values = np.random.default_rng(0).normal(size=(count, 4))
    _, mean, half_width = mean_and_interval("a", [history([1, 2, 3, 4], row) for row in values], "mean_return")
    np.testing.assert_allclose([mean, half_width], [values.mean(0), t * values.std(0, ddof=1) / count**0.5], rtol=1e-3)


def test_runs_are_interpolated_and_never_extended():
    runs = [history([0, 10, 20, 30], [np.nan, 1, np.nan, 3]), history([5, 15, 25], [0, 0, 0])]
    x, mean, _ = mean_and_interval("a", runs, "mean_return")
    assert x.tolist() == [10, 15, 25] and mean.tolist() == [0.5, 0.75, 1.25]


def test_the_picture_has_a_band_per_label_with_seeds_and_labels_stay_text():
    label = "<b>lr</b> & $x$"
    picture = compare({label: (history([1, 2], [seed, 2]) for seed in range(3)), 0.1: history([1, 2], [0, 1])})
    html = picture._repr_html_()
    svg = ElementTree.fromstring(base64.b64decode(re.search(r"base64,([^\"]*)", html)[1]))
    assert unescape(re.sub("<[^>]*>", "", html)).count(label) == 2 and "<b>" not in html
    assert sum(each.get("d", "").endswith("z") for each in svg.iter()) == 1
    assert repr(picture) == f"{label}: 2 ± 0 after 2 steps, 3 runs\n0.1: 1 after 2 steps, 1 run"


def test_mistakes_are_named():
    one = history([1], [1])
    for runs, options, text in [
        ([one], {}, "a dict from labels"),
        ({"a": []}, {}, "'a' has"),
        ({"a": [one]}, {"column": "eval_return"}, "Run 0 of 'a' has no values of 'eval_return'"),
        ({"a": one, "b": history([1], [1], "generations")}, {}, "generations and steps"),
        ({"a": [one, history([5], [1])]}, {}, "ended before another"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            compare(runs, **options)
