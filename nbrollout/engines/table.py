"""The engine for a NumPy array as a head's network: a table with a row for each observation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from nbrollout.engines.base import (
    PYTHON,
    Architecture,
    CompiledGraph,
    Engine,
    Network,
    NetworkChooser,
    NetworkOutput,
    NetworkUse,
    Runtime,
    sums_to_one,
)


@dataclass(frozen=True)
class TableGraph(CompiledGraph):
    """The `CompiledGraph` of a table. Its one weight is the table."""

    runtime: ClassVar[Runtime] = PYTHON
    sources: tuple[int, ...]
    """The leaves of the observation that index the table."""
    starts: tuple[int, ...]
    sizes: tuple[int, ...]

    def load(self, weights: Sequence[np.ndarray]) -> Network:
        rows = weights[0].reshape(math.prod(self.sizes), -1).astype(np.float64, copy=False)
        return partial(self._look_up, rows, 0)

    def load_many(self, weights: Sequence[Sequence[np.ndarray]]) -> NetworkChooser:
        count = math.prod(self.sizes)
        rows = np.concatenate([table.reshape(count, -1) for (table,) in weights], dtype=np.float64)
        return lambda owners: partial(self._look_up, rows, count * np.array(owners))

    def to_record(self) -> dict[str, Any]:
        return {"engine": "table", **vars(self)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TableGraph":
        return cls(*(tuple(map(int, record[name])) for name in ("sources", "starts", "sizes")))

    def _look_up(self, rows: np.ndarray, offsets: int | np.ndarray, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        count = len(leaves[0])
        columns = [column for at in self.sources for column in leaves[at].reshape(count, -1).T]
        indices = [column - start if start else column for column, start in zip(columns, self.starts)]
        try:
            # Unlike plain indexing, this doesn't take a negative number to count from the end.
            return [rows[np.ravel_multi_index(indices, self.sizes) + offsets]]
        except ValueError:
            outside = np.any([(index < 0) | (index >= size) for index, size in zip(indices, self.sizes)], 0).argmax()
            found = [int(column[outside]) for column in columns]
            raise IndexError(f"The observation {found} is outside its space, so the table has no row for it.") from None


class TableEngine(Engine):
    """The engine for NumPy arrays."""

    subject = "A table"
    runtimes = (PYTHON,)
    graph_types: ClassVar[Mapping[str, type[CompiledGraph]]] = {"table": TableGraph}

    def accepts(self, net: Any) -> bool:
        return isinstance(net, np.ndarray)

    def trainable_weights(self, net: np.ndarray) -> list[np.ndarray]:
        if net.dtype.kind != "f":
            raise TypeError(f"A table of {net.dtype} can't hold trained weights. Make it of floats.")
        return [net]

    def named_weights(self, net: np.ndarray) -> list[tuple[str, np.ndarray]]:
        return [("table", net)]

    def structure(self, net: np.ndarray, earlier: object) -> object:
        # A table that is filled with probabilities in place is compiled again, so that its head reads them as such.
        # It then counts as probabilities for as long as no entry is negative.
        had_chances = isinstance(earlier, tuple) and earlier == (net.shape, net.dtype, True)
        has_chances = bool(net.min() >= 0) if had_chances else _holds_chances(net)
        return net.shape, net.dtype, has_chances

    def compile(self, net: np.ndarray, use: NetworkUse, prepared: None) -> Architecture:
        if net.dtype.kind not in "biuf":
            raise TypeError(f"{use.name} is a table of {net.dtype}, but must hold numbers.")
        if use.state is not None and not use.is_critic:
            raise ValueError("A table isn't recurrent, so it can't take state=.")
        starts = list[int]()
        sizes = list[int]()
        for leaf in (use.observations.leaves[at] for at in use.needed_leaves):
            if not leaf.is_discrete:
                raise ValueError(
                    f"{use.name} is a table, which needs Discrete or MultiDiscrete observations or a Tuple of them; "
                    f"but {leaf.name('the observation')} is {leaf.space}. Use a network, or bin the observations."
                )
            counts = leaf.space.n if isinstance(leaf.space, spaces.Discrete) else getattr(leaf.space, "nvec", 2)
            starts += np.broadcast_to(getattr(leaf.space, "start", 0), leaf.shape).ravel().tolist()
            sizes += np.broadcast_to(counts, leaf.shape).ravel().tolist()
        if list(net.shape[: len(sizes)]) != sizes:
            needed = ", ".join(map(str, sizes if use.is_critic else [*sizes, "actions"]))
            raise ValueError(
                f"{use.name} is a table of shape {net.shape}, but {use.observations.space} needs shape ({needed})."
            )
        sample = net.reshape(math.prod(sizes), -1).copy() if net.size and net.min() >= 0 else None
        outputs = [NetworkOutput(net.shape[len(sizes) :], sample=sample, has_ties=True)]
        graph = TableGraph(use.needed_leaves, tuple(starts), tuple(sizes))
        return Architecture(
            outputs, graph, read_weights=lambda net: [np.array(net, order="C")], trainable=((0, net.size),)
        )


def _holds_chances(table: np.ndarray) -> bool:
    """Whether each row adds up to 1, or is all zeros as for a state in which an episode has ended."""
    if not table.size or not table.ndim or table.dtype.kind not in "biuf":
        return False
    rows = table.reshape(-1, table.shape[-1])
    # The first few rows rule out most tables of action values, which are checked at every call.
    return all(sums_to_one(some[some.any(1)]) for some in (rows[:16], rows)) and bool(rows.any() and rows.min() >= 0)
