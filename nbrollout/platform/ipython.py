"""Finds the IPython shell of the notebook, without importing IPython. In a worker there is none."""

import sys
from typing import Any


def shell() -> Any:
    """Returns the running IPython shell, in a Jupyter kernel or in a terminal, or None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def kernel_shell() -> Any:
    """Returns the IPython shell if this process is a Jupyter kernel, or None."""
    return shell() if getattr(shell(), "kernel", None) is not None else None
