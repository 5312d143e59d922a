"""Lays out a `StatusReport` as the dashboard's HTML, for the notebook's live widget or for a static snapshot."""

from collections import Counter
from dataclasses import replace

from nbrollout.display.dashboard import style
from nbrollout.display.dashboard.advice import advise
from nbrollout.display.dashboard.cards import Bands, Cards
from nbrollout.display.dashboard.series import SampleSeries, parts, time_spent
from nbrollout.display.dashboard.table import state_html, time_bar, workers_html
from nbrollout.display.markup import literal
from nbrollout.display.text import duration, facts, shortened
from nbrollout.status import State, StatusReport

_OUTPUT_LINES = 50
_LINE_LETTERS = 400
_ERROR_LETTERS = 8000


class Page:
    """The dashboard's HTML for one report."""

    PARTS = ("summary", "workers", "error", "output")

    def __init__(self, report: StatusReport, earlier: "Page | None" = None) -> None:
        """Pass the `earlier` page of the same workers, if there is one, to avoid reading their old samples again."""
        self.report = report
        self._series: SampleSeries = SampleSeries(report, earlier._series if earlier else None)
        self._bands = Bands(len(report.workers))
        self._cards = Cards(report, self._series, self._bands)

    def parts(self, *, snapshot: bool) -> dict[str, str]:
        """Returns the HTML of each of `PARTS`. A snapshot has images where the widget has inline SVG."""
        report = self.report if snapshot else _without_idle_flicker(self.report)
        summary = self._header(report) + self._cards.html(snapshot=snapshot) + self._time() + self._advice()
        workers = workers_html(report, self._series, self._bands, snapshot=snapshot)
        pieces = zip(self.PARTS, (summary, workers, self._error(), self._output()))
        return {name: html and f'<div style="{style.TEXT}">{html}</div>' for name, html in pieces}

    def snapshot(self) -> str:
        """Returns the whole dashboard as HTML that shows without a kernel or scripts, also in an untrusted notebook."""
        pieces = self.parts(snapshot=True)
        pieces["workers"] = f'<div style="{style.SCROLL}">{pieces["workers"]}</div>'
        return f'<div class="nbr-root nbr-still">{style.STYLESHEET}{"".join(pieces.values())}</div>'

    def _header(self, report: StatusReport) -> str:
        call = report.call
        title = f'<span style="font-size:18px;font-weight:600">{literal(shortened(report.title, 80))}</span>'
        counts = Counter(worker.state for worker in report.workers)
        states = style.row(state_html(state, counts[state]) for state in State if counts[state])
        doing, share = "", 0.0
        # Calls shorter than a second are not named, because a loop of them would make this line flicker.
        if call is not None and call.seconds >= 1:
            amount = f" · {call.done:,} of {call.total:,} {call.unit}" if call.total else ""
            doing = literal(f"{call.name}{amount} · {duration(call.seconds)}")
            share = call.done / call.total if call.total else 0.0
        about = style.dim(literal(" · ".join(facts(report))))
        return (
            f"{style.spread(title, states, style='padding:6px 2px 0 2px')}"
            f"{style.spread(about, doing, style='padding:0 2px 7px 2px')}"
            f'<div style="padding-bottom:10px">{style.bar([(share, style.BLUE)], 3)}</div>'
        )

    def _time(self) -> str:
        spent = time_spent(self.report)
        total = sum(parts(spent))
        names = ["env", "policy", "transfer", "waiting for the learner"]
        if self.report.unit != "steps":
            names[0], names[3] = self.report.unit, "waiting for work"
        key = [
            f"{style.swatch(color)}{literal(name)} <b>{seconds / total:.0%}</b>"
            for name, color, seconds in zip(names, style.TIME_COLORS, parts(spent))
            if total and (seconds or name != "policy")
        ]
        title = '<span style="font-weight:600">Where the time goes</span>'
        legend = style.row(key, style="font-size:12px") if key else style.dim("nothing yet")
        heading = style.spread(title, legend, style="padding-bottom:5px")
        return f'<div style="padding:14px 2px 10px 2px">{heading}{time_bar(spent, 12)}</div>'

    def _advice(self) -> str:
        advice = advise(self.report, self._series)
        if advice is None:
            return ""
        edge, tint = (style.AMBER, "230,159,0") if advice.urgent else (style.BLUE, "47,134,222")
        return (
            f'<div class="nbr-advice" style="margin:2px 0 8px 0;padding:7px 12px;border-radius:4px;'
            f'border-left:3px solid {edge};background-color:rgba({tint},0.12)">{literal(advice.sentence)}</div>'
        )

    def _error(self) -> str:
        if not (error := self.report.last_error):
            return ""
        return _log("Last error", literal(shortened(error.rstrip(), _ERROR_LETTERS)), "rgba(224,69,58,0.1)", "column")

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


def _log(title: str, html: str, tint: str, direction: str) -> str:
    return (
        f'<div style="font-weight:600;padding:14px 2px 5px 2px">{title}</div>'
        f'<div style="display:flex;flex-direction:{direction};max-height:153px;overflow:auto;padding:8px 12px;'
        f'border-radius:8px;background-color:{tint}"><div style="font-family:monospace;font-size:12px;'
        f'white-space:pre-wrap;word-wrap:break-word">{html}</div></div>'
    )
