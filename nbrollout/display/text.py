"""Formats numbers, sizes and the workers' status as plain text, for the notebook or a terminal."""

import math
import time

from nbrollout.core.status import StatusReport
from nbrollout.display.markup import printable


def number(value: float) -> str:
    """Formats a number with three or four significant figures: 0.25, 41.7, 9,120, 48.2k, 1.31M."""
    size = abs(value)
    if not math.isfinite(value) or size >= 999.5e12:
        return f"{value:.3g}"
    for scale, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if size >= 0.9995 * scale:
            return f"{value / scale:.3g}{suffix}"
    if size >= 9999.5:
        return f"{value / 1e3:.3g}k"
    return f"{value:,.0f}" if size >= 100 else f"{value:.3g}"


def precise(value: float, figures: int = 4) -> str:
    """Formats a result with so many significant figures, or all of its whole part: 0.0625, 136.2, 14,450."""
    if math.isfinite(value) and 999.5 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:.{figures}g}"


def byte_unit(size: float) -> tuple[int, str]:
    return (2**30, "GiB") if size >= 1000 * 2**20 else (2**20, "MiB")


def memory(size: float) -> str:
    scale, unit = byte_unit(size)
    return f"{number(size / scale)} {unit}" if scale > 2**20 else f"{size / scale:.0f} {unit}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def moment(seconds: float) -> str:
    """Formats seconds since the epoch. The zone is named, because a hub's kernel may be in another than its user."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, most: int) -> str:
    """Cuts the middle out of a long text, since a traceback says where at its start and what at its end."""
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def limit_name(report: StatusReport) -> str:
    size = memory(report.memory_limit)
    source = report.memory_limit_source
    return f"the {size} MEM_LIMIT" if source == "MEM_LIMIT" else f"the {source}'s {size}"


def facts(report: StatusReport) -> list[str]:
    """Returns a few phrases that describe the workers, such as "2 workers" and "spawn backend"."""
    envs = sum(worker.envs for worker in report.workers)
    hosts = {worker.host for worker in report.workers if worker.host}
    phrases = [
        counted(len(report.workers), "worker"),
        counted(len(hosts), "host") if hosts else "",
        counted(envs, "compiled env" if report.is_compiled else "env") if envs else "",
        f"{report.backend} backend",
        f"{report.engine} engine" if report.engine else "",
    ]
    return [phrase for phrase in phrases if phrase]


def report_text(report: StatusReport) -> str:
    """Returns the table of workers and the last error as plain text."""
    return f"{workers_text(report)}\n{error_text(report)}".rstrip()


def error_text(report: StatusReport) -> str:
    error = report.last_error
    return printable(f"Last error, at {moment(error.time)}:\n{error.text.rstrip()}") if error else ""


def workers_text(report: StatusReport) -> str:
    """Returns the table of workers as plain text."""
    rows = [["worker", "state", "host", "pid", "envs", report.unit, f"{report.unit}/s", "CPU", "memory", "restarts"]]
    for each in report.workers:
        who = [str(each.index), str(each.state), each.host or "", str(each.pid or "-"), str(each.envs or "")]
        work = [f"{each.steps:,}", number(each.steps_per_second), f"{each.cpu_percent:.0f}%"]
        rows.append([*who, *work, memory(each.memory_bytes), str(each.restarts)])
    columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in zip(*rows) if any(column[1:])]
    lines = [f"{report.title}: {', '.join(facts(report))}", *("  ".join(row) for row in zip(*columns))]
    return printable("\n".join(lines))
