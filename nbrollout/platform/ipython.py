"""Finds the running IPython shell, without importing IPython."""

import sys
from typing import Any


def shell() -> Any:
    """Returns the running IPython shell, in a Jupyter kernel or in a terminal, or None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def kernel_shell() -> Any:
    """Returns the IPython shell if this process is a Jupyter kernel, or None."""
    return shell() if getattr(shell(), "kernel", None) is not None else None


def cell_label(filename: str) -> str | None:
    """Returns the name of the cell compiled under `filename`, such as "Cell In[4]"; None for other files."""
    compiler = getattr(shell(), "compile", None)
    number = getattr(compiler, "_filename_map", {}).get(filename)
    return None if number is None else f"Cell In[{number}]"
