"""Adds an output to the notebook's running cell, and replaces its content later."""

import uuid
from typing import Any


class CellOutput:
    """One output with a display id of its own, because VS Code updates only the newest output of an id.

    It holds plain HTML and no widget, so a notebook that is saved at any moment keeps what was last sent.
    """

    def __init__(self, shell: Any) -> None:
        # The publisher is kept, because a later cell may replace the shell's for a while, as %%capture does.
        self._publisher = shell.display_pub
        self._display_id = uuid.uuid4().hex
        self._content: tuple[str, str] | None = None

    def send(self, html: str, text: str) -> None:
        """Adds the output at the first call, and later replaces it unless it is the same."""
        if (html, text) != self._content:
            bundle, transient = {"text/plain": text, "text/html": html}, {"display_id": self._display_id}
            self._publisher.publish(bundle, {}, transient=transient, update=self._content is not None)
            self._content = html, text


def cell_id(shell: Any) -> str | None:
    """Returns the front end's name for the running cell, which stays the same when the cell is run again."""
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}
    return (request.get("metadata") or {}).get("cellId")
