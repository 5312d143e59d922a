"""Carries the source lines of cells to a worker, where they have no file."""

import linecache
import os
from collections.abc import Mapping


def lines_of(filename: str) -> list[str]:
    """The source lines of a cell or a file, or an empty list if they aren't known."""
    # Unrelated pieces of code share these two file names, so any lines cached under them could be the wrong ones.
    return [] if filename in ("<string>", "<stdin>") else linecache.getlines(filename)


def install(sources: Mapping[str, list[str]]) -> None:
    """Let tracebacks and AutoGraph find code that has no file here."""
    for filename, lines in sources.items():
        if lines and not os.path.exists(filename):
            # With no modification time, `linecache.checkcache` keeps the entry.
            linecache.cache[filename] = sum(map(len, lines)), None, lines, filename
