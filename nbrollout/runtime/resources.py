"""Finds the CPUs and memory that the notebook may really use, which in a container are less than the machine's."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from nbrollout.runtime.child_memory import children

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


@dataclass(frozen=True)
class Memory:
    """A memory limit and what is free, both in bytes. `source` is "machine", "container" or "MEM_LIMIT"."""

    limit: int
    source: str
    free: int


def cpus() -> int:
    """Returns how many whole CPUs can be used: the least of affinity, cgroup quota and JupyterHub's `CPU_LIMIT`."""
    counts: list[float] = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu", _CGROUP_ROOT, _MEMBERSHIP):
        quota = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):
            counts.append(int(quota[0]) / int(quota[1]))
    with contextlib.suppress(ValueError):
        counts.append(float(os.environ.get("CPU_LIMIT", "")))
    return max(1, math.floor(min(count for count in counts if count > 0) + 0.5))


def worker_cap() -> int | None:
    """Returns the most workers that `NBROLLOUT_MAX_WORKERS` allows, or None if it is not set."""
    text = os.environ.get("NBROLLOUT_MAX_WORKERS", "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"NBROLLOUT_MAX_WORKERS is {text!r}. Set it to a whole number of at least 1, or unset it.")
    return int(text)


def memory(kernel_bytes: int | None = None) -> Memory:
    """Returns the lowest memory limit, and the least that is free under any limit.

    `kernel_bytes` is this process's own memory, if the caller has already measured it.
    """
    machine = psutil.virtual_memory()
    found = [Memory(machine.total, "machine", machine.available)]
    for group, limit in _memory_limits(_CGROUP_ROOT, _MEMBERSHIP):
        if limit < machine.total:
            used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or "0"
            # Cached files count as free, because the system drops them before it kills a process.
            stat = dict(re.findall(r"^(\w+_file) (\d+)$", _read(group / "memory.stat"), re.MULTILINE))
            cache = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("inactive_file", "active_file"))
            found.append(Memory(limit, "container", limit - int(used) + cache))
    with contextlib.suppress(ValueError):
        limit = parse_bytes(os.environ.get("MEM_LIMIT", ""), "MEM_LIMIT")
        ours = psutil.Process().memory_info().rss if kernel_bytes is None else kernel_bytes
        # The operating system doesn't know JupyterHub's `MEM_LIMIT`, so what is used of it has to be added up here.
        children.measure_if_due()
        found.append(Memory(limit, "MEM_LIMIT", limit - ours - children.total()))
    tightest = min(found, key=lambda each: each.limit)
    return Memory(tightest.limit, tightest.source, max(0, min(each.free for each in found)))


def parse_bytes(value: float | str, name: str) -> int:
    """Reads a number of bytes, or text such as "500MB" or "2G". Units are powers of 1024, as in JupyterHub."""
    match = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e\+?\d\d?)?)\s*([KMGT]?)(?:i?B)?\s*", str(value), re.IGNORECASE)
    if not match or (count := int(float(match[1]) * 1024 ** _UNITS[match[2].upper()])) < 1:
        raise ValueError(f'{name} must be a positive number of bytes or text such as "500MB", not {value!r}.')
    return count


def show_bytes(count: float) -> str:
    """Formats a size for a message, in the units that `parse_bytes` reads."""
    for unit in ("bytes", "KB", "MB", "GB"):
        if count < 1024:
            return f"{count:,.1f} {unit}" if unit == "GB" else f"{count:,.0f} {unit}"
        count /= 1024
    return f"{count:,.1f} TB"


@functools.cache
def _memory_limits(root: Path, membership: Path) -> list[tuple[Path, int]]:
    groups = _cgroups("memory", root, membership)
    texts = [(group, _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")) for group in groups]
    return [(group, int(text)) for group, text in texts if text.isdecimal()]


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """Yields the folder of this process's cgroup (version 1 or 2) and its ancestors, since a limit on any applies."""
    for line in _read(membership).splitlines():
        _, controllers, where = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            base = root / (controller if (root / controller).exists() else controllers) if controllers else root
            relative = Path(where.lstrip("/"))
            yield from (base / each for each in (relative, *relative.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
