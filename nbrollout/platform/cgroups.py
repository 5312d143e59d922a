"""Reads the limits that Linux's control groups (cgroups) put on a container."""

import functools
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


@functools.cache
def memory_limits(root: Path, membership: Path) -> list[tuple[Path, int]]:
    """The folder and the limit in bytes of each cgroup that limits this process's memory."""
    groups = folders("memory", root, membership)
    texts = [(group, read(group / "memory.max") or read(group / "memory.limit_in_bytes")) for group in groups]
    return [(group, int(text)) for group, text in texts if text.isdecimal()]


def folders(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """Yields the folder of this process's cgroup (version 1 or 2) and its ancestors, since a limit on any applies."""
    for line in read(membership).splitlines():
        _, controllers, where = line.split(":", 2)
        if not controllers:  # Version 2 has one tree for all controllers.
            base = root
        elif controller not in controllers.split(","):
            continue
        elif (root / controller).exists():
            base = root / controller
        else:  # Controllers that share a tree may have only a joint folder, such as "cpu,cpuacct".
            base = root / controllers
        relative = Path(where.lstrip("/"))
        yield from (base / each for each in (relative, *relative.parents))


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
