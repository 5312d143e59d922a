"""Lays out a `StatusReport` as the dashboard's HTML, for cells or for its widget."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

from nbrollout.core.status import State, StatusReport
from nbrollout.display import ageing
from nbrollout.display.dashboard import style
from nbrollout.display.dashboard.advice import advise
from nbrollout.display.dashboard.cards import Bands, Cards
from nbrollout.display.dashboard.series import SampleSeries
from nbrollout.display.dashboard.table import state_html, workers_html
from nbrollout.display.dashboard.time_split import percentages, split_time
from nbrollout.display.markup import literal
from nbrollout.display.text import duration, facts, moment, shortened

_OUTPUT_LINES = 50
_LINE_LETTERS = 400
_ERROR_LETTERS = 8000
_TIME_NAMES = {"slower_workers": "waiting for other workers", "between_calls": "between calls"}


class Page:
    """The dashboard's HTML for one report."""

    PARTS = ("summary", "workers", "error", "output")

    def __init__(self, report: StatusReport, earlier: "Page | None" = None, seconds_to_next: float = 1.0) -> None:
        """Pass the `earlier` page of the same workers, if there is one, to avoid reading their old samples again.

        The page of an active report is live, and ages unless another replaces it in about `seconds_to_next`.
        """
        self.report = report
        self._seconds_to_next = seconds_to_next
        self._series: SampleSeries = SampleSeries(report, earlier._series if earlier else None)
        self._bands = Bands(len(report.workers))
        self._cards = Cards(report, self._series, self._bands)

    def parts(self) -> dict[str, str]:
        """Returns the HTML of each of `PARTS`."""
        return dict(zip(self.PARTS, (*self._figures, *self._logs())))

    def figures_html(self) -> str:
        """Returns all but the logs, as HTML that shows without a kernel or scripts, also in an untrusted notebook."""
        summary, workers = self._figures
        kind = "nbr-saved" if self.report.active else "nbr-still"
        return f'<div class="nbr-root {kind}">{summary}<div style="overflow:auto">{workers}</div></div>'

    def logs_html(self) -> str:
        """Returns the last error and the workers' output, or nothing if there is neither."""
        html = "".join(self._logs())
        return html and f'<div class="nbr-root nbr-logs">{html}</div>'

    @cached_property
    def _figures(self) -> list[str]:
        report = _without_idle_flicker(self.report)
        summary = self._header(report) + self._cards.html() + self._time() + self._advice()
        pieces = [_text(summary), _text(workers_html(report, self._series, self._bands))]
        return [ageing.live_frame(html, self._seconds_to_next) for html in pieces] if report.active else pieces

    def _logs(self) -> list[str]:
        return [_text(self._error()), _text(self._output())]

    def _header(self, report: StatusReport) -> str:
        call = report.call
        title = f'<span style="font-size:18px;font-weight:600">{literal(shortened(report.title, 80))}</span>'
        counts = Counter(worker.state for worker in report.workers)
        states = style.row(state_html(state, counts[state]) for state in State if counts[state])
        doing = ""
        share = 0.0
        if report.active:
            states = ageing.status_html(states, report.time)
        else:
            doing = ageing.still_html(report.time)
        # Calls shorter than a second are not named, because a loop of them would make this line flicker.
        if report.active and call is not None and call.seconds >= 1:
            amount = f" · {call.done:,} of {call.total:,} {call.unit}" if call.total else ""
            doing = literal(f"{call.name}{amount} · {duration(call.seconds)}")
            share = call.done / call.total if call.total else 0.0
        about = style.dim(literal(" · ".join(facts(report))))
        return (
            f"{style.spread(title, states, style='padding:6px 2px 0 2px')}"
            f"{style.spread(about, doing, style='padding:0 2px 7px 2px')}"
            f'<div class="nbr-fades" style="padding-bottom:10px">{style.bar([(share, style.BLUE)], 3)}</div>'
        )

    def _time(self) -> str:
        split = split_time(self.report)
        names = _TIME_NAMES
        if self.report.unit != "steps":
            names = {"env": self.report.unit, "between_calls": "waiting for work"}
        shares = dict(zip(split._fields, percentages(split))) if sum(split) else {}
        key = [
            f"{style.swatch(style.TIME_COLORS[field])}{literal(names.get(field, field))} <b>{percent}%</b>"
            for field, percent in shares.items()
            if percent
        ]
        title = '<span style="font-weight:600">Where the time goes</span>'
        legend = style.row(key, style="font-size:12px") if key else style.dim("nothing yet")
        heading = style.spread(title, legend, style="padding-bottom:5px")
        bar = style.bar([(percent / 100, style.TIME_COLORS[field]) for field, percent in shares.items()], 12)
        return f'<div style="padding:14px 2px 10px 2px">{heading}{bar}</div>'

    def _advice(self) -> str:
        advice = advise(self.report, self._series)
        if advice is None:
            return ""
        edge = style.AMBER if advice.urgent else style.BLUE
        tint = "230,159,0" if advice.urgent else "47,134,222"
        return (
            f'<div class="nbr-advice" style="margin:2px 0 8px 0;padding:7px 12px;border-radius:4px;'
            f'border-left:3px solid {edge};background-color:rgba({tint},0.12)">{literal(advice.sentence)}</div>'
        )

    def _error(self) -> str:
        error = self.report.last_error
        if error is None:
            return ""
        when = moment(error.time)
        if error.has_recovered:
            when += " · the workers have gone on since"
        text = literal(shortened(error.text.rstrip(), _ERROR_LETTERS))
        tint = style.TINT if error.has_recovered else style.ERROR_TINT
        return _log(f"Last error {style.dim(literal(when))}", text, tint, "column")

    def _output(self) -> str:
        lines = [
            f"{style.dim(f'[{index}]')} {literal(shortened(line, _LINE_LETTERS))}"
            for index, line in self.report.output[-_OUTPUT_LINES:]
        ]
        # A reversed flex column starts scrolled to its end, where the newest lines are.
        return _log("Workers' output", "\n".join(lines), style.TINT, "column-reverse") if lines else ""


def _without_idle_flicker(report: StatusReport) -> StatusReport:
    """Shows workers that have just worked as running, since in a loop of short calls most redraws fall between two."""
    workers = [
        replace(worker, state=State.RUNNING) if worker.state == State.IDLE and worker.steps_per_second else worker
        for worker in report.workers
    ]
    return replace(report, workers=tuple(workers)) if report.active else report


def _text(html: str) -> str:
    return html and f'<div style="{style.TEXT}">{html}</div>'


def _log(title: str, html: str, tint: str, direction: str) -> str:
    return (
        f'<div style="font-weight:600;padding:14px 2px 5px 2px">{title}</div>'
        f'<div style="display:flex;flex-direction:{direction};max-height:153px;overflow:auto;padding:8px 12px;'
        f'border-radius:8px;background-color:{tint}"><div style="font-family:monospace;font-size:12px;'
        f'white-space:pre-wrap;word-wrap:break-word">{html}</div></div>'
    )
