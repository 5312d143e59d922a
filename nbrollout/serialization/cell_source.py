"""Reads the source lines and labels of cells in the notebook, and makes those lines available in a worker."""

import linecache
import os
from collections.abc import Mapping

from nbrollout.platform.ipython import shell


def source_label(filename: str) -> str | None:
    """What the notebook calls the cell compiled under `filename`, such as "Cell In[4]"; None for other files."""
    compiler = getattr(shell(), "compile", None)
    number = getattr(compiler, "_filename_map", {}).get(filename)
    return None if number is None else f"Cell In[{number}]"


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
