import dataclasses
import math
import re

import numpy as np
import pytest
from fake_reports import HOSTILE, MIB, TIME, error, report, with_worker, worker
from hypothesis import given, settings
from hypothesis import strategies as st
from shown_html import Parsed

from nbrollout.core.status import CallStatus, Sample, State, TimeSpent, Timing, Work
from nbrollout.display import summaries
from nbrollout.display.dashboard import style
from nbrollout.display.dashboard.advice import advise
from nbrollout.display.dashboard.page import Page
from nbrollout.display.dashboard.series import SampleSeries, binned
from nbrollout.display.dashboard.time_split import percentages
from nbrollout.display.text import duration, memory, moment, number, precise, report_text

THROUGHPUT = "steps/s"


def whole(page):
    return page.figures_html() + page.logs_html()


def snapshot(shown):
    return Parsed(whole(Page(shown)))


def test_each_worker_has_a_row_of_its_figures():
    shown = with_worker(report(3), 1, state=State.STALLED, steps=1234567, cpu_percent=51.2)
    page = snapshot(with_worker(shown, 1, memory_bytes=1536 * MIB, restarts=2))
    assert len(page.rows) == 4
    expected = {"worker": "1", "state": "stalled", "pid": "4101", "envs": "4", "steps": "1,234,567"}
    expected |= {"steps/s": "10k", "CPU": "51%", "memory": "1.5 GiB", "restarts": "2"}
    assert page.row(1).items() >= expected.items()
    assert "host" not in page.row(1)
    assert "2 running" in page.text and "1 stalled" in page.text
    assert all(f'"{name} over time"' in whole(Page(shown)) for name in ("throughput", "CPU", "memory"))


@pytest.mark.parametrize("state", State)
def test_every_state_is_named(state):
    assert snapshot(with_worker(report(samples=2, active=False), 0, state=state)).row(0)["state"] == state.value


def test_worker_between_two_short_calls_is_running_while_the_page_is_live():
    shown = with_worker(with_worker(report(), 0, state=State.IDLE), 1, state=State.IDLE, steps_per_second=0)
    table = Parsed(Page(shown).parts()["workers"])
    assert [table.row(0)["state"], table.row(1)["state"]] == ["running", "idle"]
    assert snapshot(dataclasses.replace(shown, active=False)).row(0)["state"] == "idle"


def test_charts_have_units_and_stack_the_workers():
    page = snapshot(report(2))
    assert {"steps/s", "time (s)", "20k"} <= set(page.words(THROUGHPUT))
    assert "MiB" in page.words("MiB") and "return" in page.words("return")
    assert len(page.paths(THROUGHPUT)) == 2 and len(page.paths("MiB")) == 3
    assert "time (min)" in snapshot(report(spacing=20)).words(THROUGHPUT)


def test_memory_includes_the_kernel_and_names_the_limit():
    near = snapshot(report(2, memory_limit=1024 * MIB, memory_limit_source="container"))
    assert "520 MiB51% of the container's 1 GiB" in near.text
    assert "limit" in near.words("GiB")
    assert "limit" not in snapshot(report(2)).words("MiB")


def test_remote_workers_show_their_host_and_do_not_count_against_the_local_limit():
    shown = with_worker(report(backend="ray", memory_limit=800 * MIB, cpus=1), 1, host="node-b", memory_bytes=2**33)
    page = snapshot(shown)
    assert page.row(1)["host"] == "node-b"
    assert "kernel: 50% of the machine's 800 MiB" in page.text
    assert advise(shown, SampleSeries(shown)) is None


def test_executor_shows_tasks_and_cpu_and_no_envs():
    shown = report(1, unit="tasks", engine=None, title="Executor")
    samples = tuple(dataclasses.replace(sample, episode_return=None) for sample in shown.samples)
    page = snapshot(
        with_worker(dataclasses.replace(shown, samples=samples), 0, envs=0, time_spent=TimeSpent(3, 0, 0, 1))
    )
    assert "tasks 75%" in page.text and "tasks/s" in page.images
    assert "CPUs" in page.images and "return" not in page.images
    assert not re.search("step|env|policy|learner", page.text)


def test_time_and_the_call_under_way_are_shown():
    timing = Timing(call_seconds=17, awaited_seconds=11, between_seconds=3)
    shown = report(1, call=CallStatus(1, "collect", 65, 2500, 10_000, "steps"), timing=timing)
    text = snapshot(with_worker(shown, 0, time_spent=TimeSpent(5, 2, 1, 12))).text
    assert "env 25%policy 10%transfer 5%kernel 30%other 15%between calls 15%" in text
    assert "collect · 2,500 of 10,000 steps · 1 min 5 s" in text


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=7).filter(lambda amounts: sum(amounts) > 1e-9))
def test_shares_add_up_to_100(amounts):
    shares = percentages(amounts)
    assert sum(shares) == 100 and shares == pytest.approx([100 * each / sum(amounts) for each in amounts], abs=1)


def test_closed_pool_shows_the_run_and_not_its_final_zeros():
    shown = with_worker(report(1, active=False, closed=True), 0, steps_per_second=0, memory_bytes=0, state=State.CLOSED)
    page = snapshot(shown)
    assert page.row(0).items() >= {"mean steps/s": "10k", "peak memory": "60 MiB"}.items()
    assert "10k steps/s on average" in page.text and "460 MiB at the peak" in page.text


def test_a_pause_neither_squeezes_the_charts_nor_lowers_the_mean():
    shown = report(1)
    later = [dataclasses.replace(sample, time=sample.time + 3600) for sample in shown.samples[20:]]
    shown = dataclasses.replace(shown, samples=(*shown.samples[:20], *later))
    history = SampleSeries(shown)
    assert history.seconds[-1] == pytest.approx(20) and history.mean_rate == pytest.approx([10_000])
    assert "time (s), pauses left out" in snapshot(shown).words(THROUGHPUT)


def test_brief_run_is_timed_by_its_workers():
    shown = with_worker(report(1, 2), 0, time_spent=TimeSpent(0.1, 0.1, 0.05, 9))
    assert SampleSeries(shown).mean_rate == pytest.approx([40_000])


def run_of(rows, **changes):
    """Each row is a time and then, for each worker, the changes to its status."""
    base = report(len(rows[0]) - 1, 0, cpus=64)
    samples = [
        Sample(seconds, tuple(worker(index, **each) for index, each in enumerate(workers)), 400 * MIB, None)
        for seconds, *workers in rows
    ]
    return dataclasses.replace(base, samples=tuple(samples), workers=samples[-1].workers, **changes)


def worked(steps, seconds, state=State.IDLE, waiting=0):
    return {"steps": steps, "time_spent": TimeSpent(seconds, 0, 0, waiting), "state": state}


@pytest.mark.parametrize("active", [True, False])
def test_throughput_of_short_calls_with_pauses_is_that_of_the_workers_clocks(active):
    rows = [(3 * call + n / 4, *[worked(700 * call, 0.1 * call)] * 2) for call in range(1, 8) for n in range(4)]
    shown = run_of(rows, active=active)
    assert "14k steps/s" in snapshot(shown).text
    assert SampleSeries(shown).rate == pytest.approx(np.full((28, 2), 7000))


def test_throughput_with_a_straggler_is_what_both_make_together():
    shown = run_of([(n, worked(1000 * n, 0.1 * n, waiting=0.4 * n), worked(1000 * n, 0.5 * n)) for n in range(1, 5)])
    series = SampleSeries(shown)
    assert series.rate[-1].sum() == pytest.approx(4000) == series.mean_rate.sum()
    timed = dataclasses.replace(shown, timing=Timing(call_seconds=2, awaited_seconds=2))
    assert "env 60%waiting for other workers 40%" in snapshot(timed).text


def test_live_throughput_is_over_the_calls_even_if_they_straddle_samples_and_pause():
    """A call of 0.2 s begins in every fourth sample and ends in the next. The worker's own clock sees half of it."""
    shown = run_of([(n / 4, worked(1000 * (n // 4), 0.1 * (n // 4))) for n in range(3, 40)])
    timings = [Timing(call_seconds=0.2 * (n // 4) + (0.15 if n % 4 == 3 else 0)) for n in range(3, 40)]
    samples = tuple(dataclasses.replace(each, timing=timing) for each, timing in zip(shown.samples, timings))
    assert SampleSeries(dataclasses.replace(shown, samples=samples)).rate[1:] == pytest.approx(np.full((36, 1), 5000))


def test_throughput_holds_through_a_long_step_and_falls_to_nothing_in_a_stall():
    slow = [(n, *[worked((n + lag) // 4, (n + lag) // 4 * 4, State.RUNNING) for lag in (0, 2)]) for n in range(4, 20)]
    assert SampleSeries(run_of(slow)).rate[-1] == pytest.approx([0.25, 0.25])
    stalled = [(n, worked(4, 16, State.STALLED), worked(5, 20, State.STALLED)) for n in range(20, 24)]
    assert SampleSeries(run_of(slow + stalled)).rate[-1].tolist() == [0, 0]


def test_memory_counts_other_processes_and_its_chart_ends_on_its_headline():
    shown = report(2, 300, memory=lambda index, seconds: (200 if seconds < 150 else 50) * MIB, memory_limit=1000 * MIB)
    samples = tuple(dataclasses.replace(sample, other_bytes=300 * MIB) for sample in shown.samples)
    page = snapshot(dataclasses.replace(shown, samples=samples, other_bytes=300 * MIB))
    assert "800 MiB80% of the machine's" in page.text and "other pools and processes" in page.text
    top_of_axis = float(page.words("GiB")[2])
    height = 1000 - int(re.search(r"\b1000,(\d+)", page.paths("GiB")[-1])[1])
    assert top_of_axis * height / 1000 == pytest.approx(800 / 1024, rel=0.01)


def test_still_says_that_it_is_one_and_a_live_frame_can_say_that_it_has_aged():
    still, live = snapshot(report(active=False)).text, snapshot(report()).text
    assert f"Still picture, taken {moment(TIME)}" in still and "Not live" not in still
    assert f"Not live since {moment(TIME)}" in live and "Still picture" not in live


def test_slowly_drawn_frame_stays_fresh_until_its_successor_is_late():
    assert float(re.search(r"--nbr-life:(\d+)s", Page(report(), None, 20).figures_html())[1]) > 20


@pytest.mark.parametrize("has_recovered", [False, True])
def test_last_error_has_its_time_and_is_red_only_until_work_goes_on(has_recovered):
    html = Page(report(last_error=error("boom", has_recovered=has_recovered))).logs_html()
    assert f"Last error {moment(TIME - 60)}" in Parsed(html).text
    assert (style.ERROR_TINT in html) != has_recovered == ("gone on since" in html)


def leaking(*indices, workers=2, after=0, samples=40):
    return report(
        workers, samples, memory=lambda i, seconds: (60 + 10 * max(0, seconds - after) * (i in indices)) * MIB
    )


def test_leak_is_paced_by_the_real_time_when_calls_have_pauses():
    rows = [(3 * call + n / 4, {"memory_bytes": (60 + 20 * call) * MIB}) for call in range(1, 16) for n in range(4)]
    pace = int(re.search(r"by (\d+) MiB a minute", snapshot(run_of(rows)).text)[1])
    assert pace == pytest.approx(400, rel=0.1)


def in_state(state, *indices, workers=4, base=None):
    shown = base or report(workers)
    for index in indices:
        shown = with_worker(shown, index, state=state)
    return shown


def test_many_workers_share_eight_bands():
    page = snapshot(report(64, 300))
    assert len(page.rows) == 65 and len(page.paths(THROUGHPUT)) == 8
    assert "56–63" in page.text
    assert max(path.count(",") for path in page.paths(THROUGHPUT)) <= 200


def test_page_built_on_an_earlier_one_is_the_same_page():
    full = report()
    start = dataclasses.replace(full, samples=full.samples[:10])
    thinned = dataclasses.replace(full, samples=full.samples[::2])
    for earlier, later in [(start, full), (full, start), (start, thinned), (report(samples=0), full)]:
        assert whole(Page(later, Page(earlier))) == whole(Page(later))


def test_hostile_text_stays_text():
    names = dict.fromkeys(["backend", "engine", "memory_limit_source"], HOSTILE) | {"last_error": error(HOSTILE)}
    shown = report(title=HOSTILE[:70], output=((0, HOSTILE),), call=CallStatus(1, HOSTILE, 5, 1, 2, HOSTILE), **names)
    page = Parsed("".join(Page(with_worker(shown, 0, host=HOSTILE)).parts().values()))
    assert "script" not in page.tags and "onerror" not in page.attributes
    assert page.text.count(HOSTILE) == 8 and page.text.startswith(HOSTILE[:70])


def test_floods_and_unprintable_output_are_tamed():
    output = tuple((0, f"\x1b[31mline {n}\x00\ud800" + "x" * 100_000) for n in range(200))
    html = whole(Page(report(output=output, last_error=error("start" + "y" * 10**6 + "end"))))
    assert len(html.encode()) < 100_000
    assert "line 199\ufffd\ufffd" in html and "starty" in html and "yend" in html and "\x1b" not in html


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.integers(1, 11),
    st.lists(st.none() | st.floats(-1e200, 1e200) | st.sampled_from([math.nan, math.inf]), max_size=6),
    st.booleans(),
)
def test_any_returns_and_worker_count_can_be_drawn(workers, returns, active):
    shown = report(workers, len(returns), active=active)
    samples = tuple(dataclasses.replace(sample, episode_return=value) for sample, value in zip(shown.samples, returns))
    page = snapshot(dataclasses.replace(shown, samples=samples))
    assert len(page.rows) == workers + 1
    assert not re.search(r"\b(nan|inf)\b", page.text + str([page.paths(chart) for chart in page.images]))


def test_binning_keeps_means_and_peaks():
    values = np.array([[1.0], [3], [5], [9], [4]])
    assert binned(values, 3).tolist() == [[2], [7], [4]]
    assert binned(values[:4], 3).tolist() == [[2], [5], [9]]
    assert binned(values, 3, peak=True).tolist() == [[3], [9], [4]]


def spending(*seconds, **changes):
    return with_worker(report(1, **changes), 0, time_spent=TimeSpent(*seconds))


@pytest.mark.parametrize(
    ("shown", "said"),
    [
        (with_worker(report(), 1, state=State.FAILED), "Worker 1 has died"),
        (with_worker(report(), 1, state=State.STALLED), "Worker 1 has stopped"),
        (report(memory_limit=560 * MIB, memory_limit_source="MEM_LIMIT"), "93% of the 560 MiB MEM_LIMIT"),
        (report(memory=lambda index, seconds: (60 + 10 * seconds * index) * MIB), "memory of worker 1 .*600 MiB a min"),
        (in_state(State.FAILED, 0, 1, 2, 3), "All 4 workers have died"),
        (in_state(State.STALLED, 0, 1, workers=2), "Both workers have stopped"),
        (in_state(State.STALLED, 1, base=in_state(State.FAILED, 0, 3)), "Workers 0 and 3 have died.*Worker 1 has stop"),
        (in_state(State.FAILED, *range(9), workers=12), "Workers 0, 1, 2, 3 and 5 more have died"),
        (leaking(0, 1, 2, workers=3), "memory of all 3 workers keeps growing, by 1.76 GiB a minute between them"),
        (leaking(0, 2, workers=3), "memory of workers 0 and 2 keeps growing"),
        (leaking(1, after=50, samples=130), "memory of worker 1 keeps growing, by 600 MiB a minute"),
        (run_of([(9, *[worked(90, seconds) for seconds in (3, 9, 3, 6)])]), "Workers 1 and 3 take up to 3.0 times"),
        (report(4, cpus=2), "4 workers share 2 CPUs"),
        (with_worker(report(3), 2, time_spent=TimeSpent(36, 3, 0, 0)), "Worker 2 takes 3.0 times"),
        (spending(1, 9, 0, 0, engine="tensorflow"), "policy takes 90%.*LiteRT"),
        (spending(3, 1, 6, 0), "Moving data takes 60%"),
        (spending(3, 1, 0, 36), "wait for the notebook 90%.*stream"),
    ],
)
def test_advice_names_what_stands_out(shown, said):
    assert re.search(said, snapshot(shown).text)


@pytest.mark.parametrize(
    "shown",
    [
        report(8),
        report(samples=0),
        report(memory=lambda index, seconds: (900 if seconds > 10 else 60) * MIB),
        report(memory=lambda index, seconds: (60 + seconds / 10) * MIB),
        with_worker(report(3), 2, time_spent=TimeSpent(36, 3, 0, 0), steps=600_000),
        report(2, 200, memory=lambda index, seconds: (60 + 10 * min(seconds, 30)) * MIB),
        report(2, 200, memory=lambda index, seconds: (60 + 50 * (seconds % 3)) * MIB),
        spending(1, 9, 0, 0),
        spending(0.1, 0.9, 0, 0, engine="tensorflow"),
        spending(0.1, 0.1, 0, 30),
        run_of([(n / 2, {"memory_bytes": 10 * n * MIB, "steps": 0, "state": State.STARTING}) for n in range(1, 60)]),
        run_of([(n / 2, {"memory_bytes": 10 * min(n, 50) * MIB, "steps": max(0, n - 50)}) for n in range(1, 56)]),
        run_of(
            [(9, worked(9000, 1), worked(9500, 30))],
            timing=Timing(call_seconds=1, apart=(Work(0, 0, 0, 0), Work(500, 29, 0, 0))),
        ),
    ],
    ids=[
        "healthy",
        "new",
        "one allocation",
        "drift",
        "given more",
        "filled",
        "freed",
        "fast engine",
        "too soon",
        "typing",
        "starting",
        "slow first call",
        "rendering",
    ],
)
def test_advice_is_silent_when_nothing_stands_out(shown):
    assert advise(shown, SampleSeries(shown)) is None


def test_figures_read_well():
    values = [0, 0.25, 41.66, 9120, 48_200, 999_999, -1.31e6]
    assert [number(value) for value in values] == ["0", "0.25", "41.7", "9,120", "48.2k", "1M", "-1.31M"]
    assert [precise(value) for value in (0.0625, 136.24, 999.96, -14_450.2)] == ["0.0625", "136.2", "1,000", "-14,450"]
    assert summaries.spread(np.array([7010.0, 21_890])) == "14,450 ± 7,440 (from 7,010 to 21,890)"
    assert [memory(35 * MIB), memory(2560 * MIB)] == ["35 MiB", "2.5 GiB"]
    assert [duration(5.9), duration(125), duration(7260)] == ["5 s", "2 min 5 s", "2 h 1 min"]


def test_text_form_has_a_line_per_worker_and_the_last_error():
    title, heading, _, second, *rest = report_text(report(last_error=error("\x1b[2Jboom"))).splitlines()
    assert title == "CartPole-v1: 2 workers, 8 envs, spawn backend, litert engine"
    assert dict(zip(heading.split(), second.split())).items() >= {"pid": "4101", "steps": "200,000"}.items()
    assert rest == [f"Last error, at {moment(TIME - 60)}:", "boom"]


def test_summary_table_shows_names_and_values_as_text():
    table = Parsed(summaries.table(HOSTILE, [(HOSTILE, HOSTILE), ("steps", "128")]))
    assert table.rows == [[HOSTILE, HOSTILE], ["steps", "128"]]
    assert table.text.startswith(HOSTILE) and "script" not in table.tags
