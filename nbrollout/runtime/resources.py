"""Finds the CPUs and memory that the notebook may really use, which in a container are less than the machine's."""

import contextlib
import math
import os
import re
from dataclasses import dataclass

import psutil

from nbrollout.core.validation import parse_bytes
from nbrollout.platform import cgroups, scheduling
from nbrollout.runtime.child_memory import children

_CGROUP_ROOT = cgroups.ROOT
_MEMBERSHIP = cgroups.MEMBERSHIP


@dataclass(frozen=True)
class Memory:
    """A memory limit and what is free, both in bytes. `source` is "machine", "container" or "MEM_LIMIT"."""

    limit: int
    source: str
    free: int


def cpus() -> int:
    """Returns how many whole CPUs can be used: the least of affinity, cgroup quota and JupyterHub's `CPU_LIMIT`."""
    counts: list[float] = [len(scheduling.cpus_of(0)) or os.cpu_count() or 1]
    for group in cgroups.folders("cpu", _CGROUP_ROOT, _MEMBERSHIP):
        quota = cgroups.read(group / "cpu.max").split()
        if not quota:  # Version 1 of cgroups keeps the two numbers in separate files.
            quota = [cgroups.read(group / "cpu.cfs_quota_us"), cgroups.read(group / "cpu.cfs_period_us")]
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
    for group, limit in cgroups.memory_limits(_CGROUP_ROOT, _MEMBERSHIP):
        if limit < machine.total:
            used = cgroups.read(group / "memory.current") or cgroups.read(group / "memory.usage_in_bytes") or "0"
            # Cached files count as free, because the system drops them before it kills a process.
            stat = dict(re.findall(r"^(\w+_file) (\d+)$", cgroups.read(group / "memory.stat"), re.MULTILINE))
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


def show_bytes(count: float) -> str:
    """Formats a size for a message, in the units that `parse_bytes` reads."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:,.1f} {unit}" if unit == "GiB" else f"{count:,.0f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"
