"""Tells when a notebook's cell is run again, so that what its last run started can be ended."""

from dataclasses import dataclass

from nbrollout.platform.ipython import kernel_shell


@dataclass(frozen=True)
class CellRun:
    """One run of a cell, as the front end asked for it."""

    request_id: str
    cell_id: str | None
    source: str

    def repeats(self, earlier: "CellRun") -> bool:
        """A front end that names its cells knows an edited one again. With any other, the source must be the same."""
        if self.request_id == earlier.request_id:  # A magic such as %%capture runs a cell inside the cell.
            return False
        if self.cell_id and earlier.cell_id:
            return self.cell_id == earlier.cell_id
        return self.source == earlier.source


def running_cell() -> CellRun | None:
    """Returns None outside a kernel, and in the handler of a widget."""
    get_parent = getattr(kernel_shell(), "get_parent", None)
    request = get_parent() if get_parent else {}
    source = request.get("content", {}).get("code")
    if source is None:
        return None
    metadata = request.get("metadata") or {}
    cell_id = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return CellRun(request["header"]["msg_id"], cell_id, source)
