"""Compares a converted network with TensorFlow: on samples of the space, on extreme inputs and on real observations."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from nbrollout.policy.engines import litert_convert
from nbrollout.policy.engines.litert import LiteGraph
from nbrollout.policy.engines.litert_convert import Unconvertible
from nbrollout.policy.engines.tf_tracing import Traced

_NUDGES = 4


def checked(program: LiteGraph, traced: Traced, samples: list[np.ndarray], expected: list[np.ndarray]) -> LiteGraph:
    """The program if it agrees with TensorFlow, set to run row by row if its results depend on the batch's size."""
    weights, rows = traced.weights(), len(samples[0])

    def run(program: LiteGraph) -> Callable[[int], list[np.ndarray]]:
        network = program.load(weights)
        return lambda count: network([sample[:count] for sample in samples])

    with litert_convert.quietly():
        by_rows = dataclasses.replace(program, by_rows=True)
        singly = run(by_rows)(rows)
        if program.by_rows:
            together, is_batch_invariant = singly, True
        else:
            batched = run(program)
            together = batched(rows)
            is_batch_invariant = all(_same(outputs, singly) for outputs in (together, batched(2), batched(7)))
    if (gap := _gap(together, expected)) is not None:
        raise Unconvertible(f"its results differ from TensorFlow's by up to {gap:.2g}")
    # A network that mixes the rows of a batch on purpose can't be run one row at a time.
    return program if is_batch_invariant or _gap(singly, expected) is not None else by_rows


def disagreement(program: LiteGraph, traced: Traced, inputs: list[np.ndarray]) -> str | None:
    """How the two engines differ on these inputs, with the present weights, by more than rounding can explain."""
    try:
        expected = traced.run_on_cpu(inputs)
    except Exception:  # The network itself rejects these inputs, so there is nothing to compare with.
        return None
    with litert_convert.quietly():
        found = program.load(traced.weights())(inputs)
    with np.errstate(all="ignore"):
        wrong = [_differs(ours, theirs, 1e-2) & np.isfinite(theirs) for ours, theirs in zip(found, expected)]
        # Where TensorFlow's own result jumps when an input moves by a few roundings, neither engine is the wrong one.
        rng = np.random.default_rng(0)
        for _ in range(_NUDGES if any(each.any() for each in wrong) else 0):
            nudged = [_nudged(part, rng) for part in inputs]
            for is_wrong, ours, theirs, moved in zip(wrong, found, expected, traced.run_on_cpu(nudged)):
                is_wrong &= ~(np.abs(ours - theirs) <= 10 * np.abs(moved - theirs))
    for is_wrong, ours, theirs in zip(wrong, found, expected):
        if is_wrong.any():
            return f"it gives {ours[is_wrong][0]:.4g} where TensorFlow gives {theirs[is_wrong][0]:.4g}"
    return None


def _nudged(part: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return part * (1 + rng.uniform(-2e-6, 2e-6, part.shape)) if part.dtype.kind == "f" else part


def _same(some: Sequence[np.ndarray], whole: Sequence[np.ndarray]) -> bool:
    return all(part.tobytes() == other[: len(part)].tobytes() for part, other in zip(some, whole))


def _gap(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float | None:
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape != theirs.shape:
            return np.inf
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        # Not the largest, which may be a mask of -1e9.
        scale = np.median(np.abs(theirs[np.isfinite(theirs)])) if np.isfinite(theirs).any() else 0.0
        differs = ~np.isclose(ours, theirs, rtol=1e-4, atol=1e-5 + 1e-4 * min(scale, 1e3), equal_nan=True)
        if differs.any():
            return float(np.abs(ours[differs] - theirs[differs]).max())
    return None


def _differs(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> np.ndarray:
    """Each row is judged on its own scale, because their inputs differ by many powers of ten."""
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    sizes = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).reshape(len(theirs), -1)
    scale = np.median(sizes, 1).clip(0.1, 1e6).reshape(-1, *[1] * (theirs.ndim - 1))
    return ~(np.abs(ours - theirs) <= tolerance * (np.abs(theirs) + scale))
