"""Adds an output to the notebook's running cell, and replaces its content later."""

import uuid
from typing import Any

from nbrollout.platform import cells


class CellOutput:
    """One output with a display id of its own, because VS Code updates only the newest output of an id.

    A notebook that is saved at any moment keeps the HTML that was last sent.
    """

    def __init__(self, shell: Any, *, style: str = "") -> None:
        """`style` goes in an output of its own, because a browser restyles the whole page for each new `<style>`."""
        self._style = style
        self._style_output = CellOutput(shell) if style else None
        # The publisher is kept, because a later cell may replace the shell's for a while, as %%capture does.
        self._publisher = shell.display_pub
        cells.clock.follow_cells()
        self._display_id = uuid.uuid4().hex
        self._bundle: dict[str, Any] | None = None

    def send(self, html: str, text: str, *, again: bool = False) -> None:
        """Adds the output at the first call, and later replaces it, unless it is the same and `again` is false."""
        if self._style_output is not None:
            self._style_output.send(self._style if html else "", "")
        bundle = {"text/plain": text, "text/html": html}
        if again or bundle != self._bundle:
            self.send_bundle(bundle, {})

    def send_bundle(self, bundle: dict[str, Any], metadata: dict[str, Any]) -> None:
        options = {"transient": {"display_id": self._display_id}, "update": self._bundle is not None}
        if self._bundle is None:
            self._publisher.publish(bundle, metadata, **options)
        else:
            # An update must name the cell that is running, or a headless run ignores it. ipykernel 7 reads that from
            # context variables, which a background thread lacks.
            cells.clock.context.copy().run(self._publisher.publish, bundle, metadata, **options)
        self._bundle = bundle


def cell_id(shell: Any) -> str | None:
    """Returns the front end's name for the running cell, which stays the same when the cell is run again."""
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}
    return (request.get("metadata") or {}).get("cellId")
