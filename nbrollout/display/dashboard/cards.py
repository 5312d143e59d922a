"""Draws the dashboard's three charts, each under its headline figure."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nbrollout.core.status import StatusReport
from nbrollout.display.charts import Series, chart_html
from nbrollout.display.dashboard import style
from nbrollout.display.dashboard.series import SampleSeries, binned, is_remote, local_bytes
from nbrollout.display.markup import literal
from nbrollout.display.text import byte_unit, counted, limit_name, memory, number

_POINTS = 100
_small_chart = partial(chart_html, height=116, x_ticks=4, legend=False)


class Bands:
    """The workers' colours in the stacked charts. With over eight workers, neighbours share a colour and a band."""

    def __init__(self, count: int) -> None:
        self._size = max(1, -(-count // style.BANDS))
        self.starts = list(range(0, count, self._size))
        self.colors = style.band_colors(len(self.starts))
        ends = [min(start + self._size, count) - 1 for start in self.starts]
        self.labels = [f"{start}–{end}" if end > start else str(start) for start, end in zip(self.starts, ends)]

    def color_of(self, position: int) -> str:
        return self.colors[position // self._size]


class Card(NamedTuple):
    """A title, and the HTML of the figure and the chart under it."""

    title: str
    figure: str
    chart: str


class Cards:
    """The charts of throughput, of memory, and of episode return or, if no episode has ended, CPU use."""

    def __init__(self, report: StatusReport, series: SampleSeries, bands: Bands) -> None:
        self._report = report
        self._series = series
        self._bands = bands
        longest = series.seconds[-1] if len(series) else 0
        scale, unit = _time_unit(longest)
        self._time = series.seconds / scale
        # The first and last bins are moved to the ends of the run, so that the areas fill their charts.
        self._binned_time = binned(self._time, _POINTS)
        if len(series):
            self._binned_time[[0, -1]] = self._time[[0, -1]]
        x_label = f"time ({unit}){', pauses left out' if series.has_pauses else ''}"
        ends = self._time[[0, -1]].tolist() if len(series) else ()
        self._chart = partial(_small_chart, x_label=x_label, x_cover=ends)
        has_returns = np.isfinite(series.returns).any() or np.isfinite(series.evaluations).any()
        third = self._returns() if has_returns else self._cpu()
        # Remote workers don't share the kernel's limit, so what else runs beside the kernel is not piled under them.
        # A worker that is still starting passes for another process, which is too brief to be worth a band.
        lasts = report.other_bytes > 0 or np.count_nonzero(series.others) > len(series) / 4
        self._has_others = bool(lasts) and not is_remote(report)
        self._cards = [self._throughput(), self._memory(), third]

    def html(self) -> str:
        cards = "".join(
            f'<div class="nbr-fades" style="flex-grow:1;flex-basis:250px;min-width:0;padding:10px 12px 6px 12px;'
            f'border-radius:8px;background-color:{style.TINT}"><div style="font-weight:600">{title}</div>'
            f"{figure}{chart}</div>"
            for title, figure, chart in self._cards
        )
        names = [f"{style.swatch(color)}{label}" for color, label in zip(self._bands.colors, self._bands.labels)]
        key = [style.dim("workers" if len(names) > 1 else "worker"), *names, f"{style.swatch(style.KERNEL)}kernel"]
        if self._has_others:
            key.append(f"{style.swatch(style.OTHERS)}other pools and processes")
        return (
            f'<div style="display:flex;flex-wrap:wrap;column-gap:10px;row-gap:10px">{cards}</div>'
            f"{style.row(key, gap=12, style='font-size:12px;padding:7px 2px 0 2px')}"
        )

    def _throughput(self) -> Card:
        report = self._report
        series = self._series
        rate = series.shown_rates(report).sum()
        unit = f"{report.unit}/s"
        total = f"{sum(worker.steps for worker in report.workers):,} {report.unit} in all"
        rendered = sum(each.steps for each in report.timing.apart)
        if rendered:
            total += f", {rendered:,} rendered"
        figure = _figure(number(rate), unit if report.active else f"{unit} on average", total)
        chart = self._chart(self._layers(series.rate), y_label=unit, stacked=True)
        return Card("Throughput while working", figure, chart)

    def _memory(self) -> Card:
        report = self._report
        series = self._series
        totals = series.kernel + series.memory.sum(axis=1)
        now = report.kernel_bytes + sum(worker.memory_bytes for worker in report.workers)
        if self._has_others:
            totals = totals + series.others
            now += report.other_bytes
        peak = max(now, totals.max(initial=0))
        shown = peak if report.closed else now
        remote = is_remote(report)
        share = (local_bytes(report) if remote else shown) / max(report.memory_limit, 1)
        note = f"{'kernel: ' if remote else ''}{'under 1%' if share < 0.01 else f'{share:.0%}'} of {limit_name(report)}"
        amount, unit = memory(shown).split()
        # A limit far above the data would flatten the chart, so it is drawn only when near. The note always has it.
        near = not remote and peak > 0.3 * report.memory_limit
        scale, axis = byte_unit(max(peak, report.memory_limit) if near else peak)
        kernel = Series("kernel", self._binned_time, binned(series.kernel, _POINTS, peak=True) / scale, style.KERNEL)
        others = Series("others", self._binned_time, binned(series.others, _POINTS, peak=True) / scale, style.OTHERS)
        layers = [kernel, others] if self._has_others else [kernel]
        layers += self._layers(series.memory / scale, peak=True)
        limit = ("limit", report.memory_limit / scale) if near else None
        chart = self._chart(layers, y_label=axis, stacked=True, limit=limit)
        return Card("Memory", _figure(amount, f"{unit} at the peak" if report.closed else unit, note), chart)

    def _returns(self) -> Card:
        """Evaluations are a series of their own, since the likeliest actions score far from what training does."""
        ended = np.isfinite(self._series.returns)
        x = self._time[ended]
        y = self._series.returns[ended]
        evaluated = np.isfinite(self._series.evaluations)
        scores = self._series.evaluations[evaluated]
        evaluations = Series("evaluation", self._time[evaluated], scores, style.EVALUATION, dots=len(scores) <= 30)
        if not len(y):
            figure = _figure(number(scores[-1]), "last evaluation", _extent(scores))
            return Card("Episode return", figure, self._chart([evaluations], y_label="return"))
        window = max(1, len(y) // 15)
        smooth = np.convolve(y, np.ones(window))[: len(y)] / np.minimum(np.arange(1, len(y) + 1), window)
        lines = [Series("return", x, y, style.RETURN, faint=True), Series("moving mean", x, smooth, style.RETURN)]
        if not len(scores):
            figure = _figure(number(smooth[-1]), "moving mean", _extent(y))
            return Card("Episode return", figure, self._chart(lines, y_label="return"))
        key = f"{style.swatch(style.RETURN)}training · {style.swatch(style.EVALUATION, dot=True)}"
        figure = _figure(number(smooth[-1]), "moving mean", f"last evaluation {number(scores[-1])}", key_html=key)
        return Card("Episode return", figure, self._chart([*lines, evaluations], y_label="return"))

    def _cpu(self) -> Card:
        report = self._report
        series = self._series
        percent = sum(worker.cpu_percent for worker in report.workers) if report.active else series.mean_cpu.sum()
        note = "over all hosts" if is_remote(report) else f"of {counted(report.cpus, 'CPU')}"
        figure = _figure(f"{percent / 100:.1f}", "CPUs in use" if report.active else "CPUs on average", note)
        return Card("CPU", figure, self._chart(self._layers(series.cpu / 100), y_label="CPUs", stacked=True))

    def _layers(self, values: np.ndarray, *, peak: bool = False) -> list[Series]:
        bands = self._bands
        sums = binned(np.add.reduceat(values, bands.starts, axis=1), _POINTS, peak=peak)
        return [Series(name, self._binned_time, y, color) for name, color, y in zip(bands.labels, bands.colors, sums.T)]


def _time_unit(seconds: float) -> tuple[int, str]:
    if seconds > 3 * 3600:
        return 3600, "h"
    return (60, "min") if seconds > 300 else (1, "s")


def _extent(returns: np.ndarray) -> str:
    return f"lowest {number(returns.min())}, highest {number(returns.max())}"


def _figure(amount: str, unit: str, note: str, *, key_html: str = "") -> str:
    return (
        '<div style="white-space:nowrap;overflow:hidden;padding-bottom:8px">'
        f'<span style="font-size:28px;line-height:1.2;font-weight:600">{amount}</span> {style.dim(literal(unit))}'
        f'<div style="font-size:12px">{style.dim(key_html + literal(note))}</div></div>'
    )
