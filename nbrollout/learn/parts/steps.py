"""Turns one gradient step into an update over many minibatches."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from nbrollout.core.spaces import leaves_of


def compile_steps(
    step: Callable[[Any], dict[str, Any]], *, jit_compile: bool = True
) -> Callable[..., dict[str, float]]:
    """Compiles a gradient step into a loop over minibatches, which is many times faster than a loop in Python.

    The step is traced again for a new minibatch size, and so is any `tf.function` that it calls. It is also traced
    again when something that it or your helpers read has changed: a global or an enclosing variable; a list, a dict, an
    array or an attribute of your own object; a head or a network, in more than its variables' values; or what an
    optimizer is to `follow`. A change inside any other object of a library isn't followed.

    Args:
        step: Takes a minibatch, changes variables, and returns a dict of scalars, such as losses. It is written as
            for a `tf.function`.
        jit_compile: Use XLA, unless it can't compile the step, or the step is very large or has convolutions, pooling,
            attention, a check from `tf.debugging` or a draw such as `tf.random.normal`.

    Returns:
        A function `update(data, rows)`. `data` is a dict or another nest of arrays, and `rows[i]` lists the indices
        into them that make up minibatch `i`. It returns the mean of each scalar over the minibatches, and raises
        `FloatingPointError` if the data holds NaN. An interrupt undoes the whole update. An array of objects, such as
        text, reaches `step` as rows of no numbers.

    Example:
        >>> import numpy as np, tensorflow as tf
        >>> total = tf.Variable(0.0)
        >>> update = nbr.learn.compile_steps(lambda rows: {"total": total.assign_add(tf.reduce_sum(rows["x"]))})
        >>> update({"x": np.float32([1, 2, 3, 4])}, [[0, 1], [2, 3]])
        {'total': 6.5}
    """
    import tensorflow as tf

    from nbrollout.learn.parts.loops import StepLoop

    loops: dict[int, StepLoop] = {}
    numbers = itertools.count()

    def update(data: Any, rows: Any) -> dict[str, float]:
        nonlocal jit_compile
        data = tf.nest.map_structure(_numbers, data)
        rows = _indices(rows)
        _check(data, rows)
        size = rows.shape[1]
        if size in loops and (loops[size].is_outdated() or not loops[size].takes(data)):
            # What a callback changes once, it often changes at every update, and XLA takes seconds to compile.
            jit_compile = False
            loops.clear()
        if size not in loops:
            loops[size] = StepLoop(step, data, size, allows_xla=jit_compile, number=next(numbers))
        return loops[size].run(data, rows.astype(np.int32, copy=False))

    return update


def _numbers(part: Any) -> np.ndarray:
    array = np.asarray(part)
    return np.zeros((*array.shape, 0), np.float32) if array.dtype.kind in "OUS" and array.ndim else array


def _indices(rows: Any) -> np.ndarray:
    sizes = sorted({np.size(row) for row in rows}) if isinstance(rows, list | tuple) else []
    if len(sizes) > 1:
        raise ValueError(
            f"The minibatches in rows must be of one size, but have {sizes} indices. Leave out the indices that are "
            "left over, or make another call for them."
        )
    indices = np.asarray(rows)
    if indices.size and indices.dtype.kind not in "iu":
        advice = "Turn a mask into indices with np.flatnonzero." if indices.dtype == bool else f"It is {rows!r:.60}."
        raise ValueError(f"rows must be a list or an array with a row of whole indices for each minibatch. {advice}")
    return indices


def _check(data: Any, rows: np.ndarray) -> None:
    """Checks the indices and the numbers. Under XLA, an index past the end would silently read another row."""
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"rows has shape {rows.shape}, but needs a row of indices for each minibatch.")
    lowest = rows.min()
    highest = rows.max()
    for name, value in data.items() if isinstance(data, dict) else [("data", data)]:
        for part in leaves_of(value):
            if not part.ndim:
                raise ValueError(f"{name} must hold arrays, but has the single value {part}. Give a list to np.array.")
            if lowest < 0 or highest >= len(part):
                raise ValueError(f"rows holds indices from {lowest} to {highest}, but {name} has shape {part.shape}.")
            if part.dtype.kind in "fc" and not np.isfinite(part).all():
                raise FloatingPointError(f"There is NaN or infinity in {name}, so nothing was trained on this batch.")
