"""Compares a converted graph with the network that it came from: on samples, extreme inputs and real observations."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nbrollout.core.spaces import FlatSpace, leaves_of
from nbrollout.engines.base import CompiledGraph, Network, NetworkUse

SAMPLE_ROWS = 19
_PERTURBATIONS = 4
_Graph = TypeVar("_Graph", bound=Any)
"""A `CompiledGraph` that is a dataclass with the field `by_rows`."""


class Unconvertible(Exception):
    """Says why a network has no graph, in words that complete "LiteRT can't run this network: ..."."""


class Original(NamedTuple):
    """The network in its own library."""

    library: str
    run: Network
    weights: Callable[[], Sequence[np.ndarray]]
    """Gives its present weights, in the graph's order."""
    quietly: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Hides what the graph's runtime prints."""


def samples_for(use: NetworkUse) -> list[np.ndarray]:
    """Ordinary inputs for a network: each part of the observation, then of the state."""
    samples = use.observations.moderate_samples(SAMPLE_ROWS)
    rng = np.random.default_rng(0)
    parts = [] if use.state is None else leaves_of(use.state)
    return samples + [rng.uniform(-1, 1, (SAMPLE_ROWS, *part.shape)).astype("f4") for part in parts]


def on_samples(graph: _Graph, original: Original, samples: list[np.ndarray], expected: list[np.ndarray]) -> _Graph:
    """Raises `Unconvertible` unless the graph gives what the original gave for the samples.

    It returns the graph, set to run one row at a time if a row's result would otherwise depend on the batch's size.
    """
    weights = original.weights()
    rows = len(samples[0])

    def run(graph: CompiledGraph) -> Callable[[int], list[np.ndarray]]:
        network = graph.load(weights)
        return lambda count: network([sample[:count] for sample in samples])

    with original.quietly():
        by_rows = dataclasses.replace(graph, by_rows=True)
        singly = run(by_rows)(rows)
        if graph.by_rows:
            together = singly
            is_batch_invariant = True
        else:
            batched = run(graph)
            together = batched(rows)
            is_batch_invariant = all(_same(outputs, singly) for outputs in (together, batched(2), batched(7)))
    gap = _gap(together, expected)
    if gap is not None:
        raise Unconvertible(f"its results differ from {original.library}'s by up to {gap:.2g}")
    if not is_batch_invariant and _gap(singly, expected) is not None:
        raise Unconvertible("its result for a row depends on the size of the batch")
    return graph if is_batch_invariant else by_rows


def on_extremes(graph: CompiledGraph, original: Original, samples: list[np.ndarray], observations: FlatSpace) -> None:
    """Raises `Unconvertible` if the engines differ on floats from 1e-8 to 1e4 in size, within the space's bounds."""
    boxes = {at: leaf.space for at, leaf in enumerate(observations.leaves) if leaf.dtype.kind == "f"}
    rng = np.random.default_rng(0)
    extremes = list(samples)
    for at, box in boxes.items():
        sizes = np.logspace(-8, 4, len(samples[at])).reshape(-1, *[1] * len(box.shape))
        extremes[at] = np.clip(sizes * rng.uniform(-1, 1, samples[at].shape), box.low, box.high).astype(box.dtype)
    fault = disagreement(graph, original, extremes) if boxes else None
    if fault:
        raise Unconvertible(f"on very large or very small inputs, {fault}")


def disagreement(graph: CompiledGraph, original: Original, inputs: list[np.ndarray]) -> str | None:
    """Describes how the two engines differ on these inputs, if it is by more than rounding can explain."""
    try:
        expected = original.run(inputs)
    except Exception:  # The network itself rejects these inputs, so there is nothing to compare with.
        return None
    with original.quietly():
        found = graph.load(original.weights())(inputs)
    with np.errstate(all="ignore"):
        wrong = [_differs(ours, theirs, 1e-2) & np.isfinite(theirs) for ours, theirs in zip(found, expected)]
        # Where the original's own result jumps when an input moves by a few roundings, neither engine is the wrong one.
        rng = np.random.default_rng(0)
        for _ in range(_PERTURBATIONS if any(each.any() for each in wrong) else 0):
            perturbed = [_perturbed(part, rng) for part in inputs]
            for is_wrong, ours, theirs, moved in zip(wrong, found, expected, original.run(perturbed)):
                is_wrong &= ~(np.abs(ours - theirs) <= 10 * np.abs(moved - theirs))
    for is_wrong, ours, theirs in zip(wrong, found, expected):
        if is_wrong.any():
            return f"it gives {ours[is_wrong][0]:.4g} where {original.library} gives {theirs[is_wrong][0]:.4g}"
    return None


def _perturbed(part: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return part * (1 + rng.uniform(-2e-6, 2e-6, part.shape)) if part.dtype.kind == "f" else part


def _same(some: Sequence[np.ndarray], whole: Sequence[np.ndarray]) -> bool:
    return all(part.tobytes() == other[: len(part)].tobytes() for part, other in zip(some, whole))


def _gap(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float | None:
    """The largest difference between two lists of outputs, or None if they agree."""
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape != theirs.shape:
            return np.inf
        ours = ours.astype(np.float64)
        theirs = theirs.astype(np.float64)
        # The scale is the median and not the largest value, which may be a mask of -1e9.
        scale = np.median(np.abs(theirs[np.isfinite(theirs)])) if np.isfinite(theirs).any() else 0.0
        differs = ~np.isclose(ours, theirs, rtol=1e-4, atol=1e-5 + 1e-4 * min(scale, 1e3), equal_nan=True)
        if differs.any():
            return float(np.abs(ours[differs] - theirs[differs]).max())
    return None


def _differs(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> np.ndarray:
    """Marks the entries that differ. Each row has its own scale, because the rows' inputs span many powers of ten."""
    ours = ours.astype(np.float64)
    theirs = theirs.astype(np.float64)
    sizes = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).reshape(len(theirs), -1)
    scale = np.median(sizes, 1).clip(0.1, 1e6).reshape(-1, *[1] * (theirs.ndim - 1))
    return ~(np.abs(ours - theirs) <= tolerance * (np.abs(theirs) + scale))
