"""Draws the table of workers in the dashboard."""

from collections.abc import Sequence

import numpy as np

from nbrollout.core.status import State, StatusReport
from nbrollout.display import ageing
from nbrollout.display.charts import sparkline
from nbrollout.display.dashboard import style
from nbrollout.display.dashboard.cards import Bands
from nbrollout.display.dashboard.series import SampleSeries, binned
from nbrollout.display.dashboard.time_split import split_time
from nbrollout.display.markup import literal
from nbrollout.display.text import memory, number

_SPARK_POINTS = 30


def workers_html(report: StatusReport, series: SampleSeries, bands: Bands) -> str:
    """Returns the table. Idle workers show mean rates instead of zeros, and closed ones show their peak memory."""
    workers = report.workers
    mean = "" if report.active else "mean "
    rates = series.shown_rates(report).tolist()
    cpus = [worker.cpu_percent for worker in workers] if report.active else series.mean_cpu.tolist()
    sizes = series.memory.max(axis=0, initial=0).tolist() if report.closed else [w.memory_bytes for w in workers]
    colors = [bands.color_of(position) for position in range(len(workers))]
    columns: list[list[str]] = []

    def add(name: str, width: int, cells: Sequence[object], *, align: str = "right", needs: int = 0) -> None:
        """`needs` is the dashboard's width in pixels below which the stylesheet hides this column."""
        hide = f' class="nbr-from-{needs}"' if needs else ""
        head = f'<th scope="col"{hide} style="width:{width}px;font-size:12px;text-align:{align}">{style.dim(name)}</th>'
        attributes = hide + (' style="text-align:left"' if align == "left" else "")
        columns.append([head, *(f"<td{attributes}>{cell}</td>" for cell in cells)])

    def add_sparks(name: str, values: np.ndarray, least_top: float = 0) -> None:
        values = binned(values, _SPARK_POINTS)
        top = float(values.max(initial=least_top))
        add("", 60, [sparkline(each, top, color, name) for each, color in zip(values.T.tolist(), colors)], needs=940)

    has_hosts = any(worker.host for worker in workers)
    add("worker", 46, [f"{style.swatch(color)}{worker.index}" for worker, color in zip(workers, colors)], align="left")
    add("state", 82, [_state_cell(worker.state, report.active) for worker in workers], align="left")
    if has_hosts:
        add("host", 80, [literal(worker.host or "–") for worker in workers], align="left", needs=540)
    add("pid", 48, [style.dim(str(worker.pid or "–")) for worker in workers], needs=740 if has_hosts else 540)
    if any(worker.envs for worker in workers):
        add("envs", 34, [worker.envs for worker in workers], needs=740)
    add(literal(report.unit), 72, [f"{worker.steps:,}" for worker in workers], needs=420)
    add(f"{mean}{literal(report.unit)}/s", 84, [number(rate) for rate in rates])
    add_sparks("throughput over time", series.rate)
    add(f"{mean}CPU", 62, [f"{cpu:.0f}%" for cpu in cpus], needs=420)
    add_sparks("CPU over time", series.cpu, 100)
    add("peak memory" if report.closed else "memory", 70, [memory(size) if size else "–" for size in sizes])
    add_sparks("memory over time", series.memory)
    add("time split", 60, _time_bars(report), needs=740)
    add("restarts", 48, [f"<b>{worker.restarts}</b>" if worker.restarts else style.dim("0") for worker in workers])

    heading, *rows = (f"<tr>{''.join(cells)}</tr>" for cells in zip(*columns))
    classes = "nbr-table nbr-fades nbr-hosts" if has_hosts else "nbr-table nbr-fades"
    return (
        f'<table class="{classes}" style="width:100%;margin:0;table-layout:auto;'
        f'border-collapse:collapse;font-size:13px;color:inherit"><thead>{heading}</thead>'
        f"<tbody>{''.join(rows)}</tbody></table>"
    )


def state_html(state: State, count: int | None = None) -> str:
    color = style.STATE_COLORS[state]
    words = f"{state}" if count is None else f"{count} {state}"
    if state in (State.FAILED, State.STALLED):
        words = f'<b style="color:{color}">{words}</b>'
    return f'<span style="white-space:nowrap">{style.swatch(color, dot=True)}{words}</span>'


def _state_cell(state: State, is_live: bool) -> str:
    """Once a live frame has aged, nobody knows what the worker is doing."""
    return ageing.either(state_html(state), style.dim("unknown")) if is_live else state_html(state)


def _time_bars(report: StatusReport) -> list[str]:
    """Returns a bar of each worker's time, on one scale. What a bar leaves empty, its worker spent waiting."""
    work = report.timing.counted(report.workers)
    total = max(sum(split_time(report)), *(each.seconds for each in work))
    bars = []
    for each in work:
        seconds = {"env": each.env, "policy": each.policy, "transfer": each.transfer} if each.steps else {}
        bars.append(
            style.bar([(amount / (total or 1), style.TIME_COLORS[name]) for name, amount in seconds.items()], 8)
        )
    return bars
