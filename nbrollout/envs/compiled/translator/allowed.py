"""The list of all the functions and methods that an env's compiled methods may call.

To add a function, write it in one of the libraries, list it here, and add lines for it to the tests' snippets.
"""

import copy
import itertools
import math
import operator
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator import (
    array_primitives,
    container_library,
    numpy_library,
    numpy_math,
    operators,
    primitives,
    python_library,
    random_library,
    sequence_primitives,
)
from nbrollout.envs.compiled.translator.values import DTYPES

_OF_THE_C_LIBRARY: list[Callable[..., float]] = [
    math.sin,
    math.cos,
    math.tan,
    math.asin,
    math.acos,
    math.atan,
    math.atan2,
    math.sinh,
    math.cosh,
    math.tanh,
    math.exp,
    math.expm1,
    math.log2,
    math.log10,
    math.sqrt,
    math.pow,
    math.fabs,
    math.copysign,
    math.fmod,
]
"""Python passes these straight on to the C library, so machine code that calls that too gets the same digits."""

FUNCTIONS: dict[object, object] = {
    # The instructions for which Python has no function.
    "in place": operators.in_place,
    "in": container_library.contains,
    "assign item": operators.assign_item,
    "new list": sequence_primitives.list_of,
    "new set": container_library.set_of,
    "new dict": container_library.dict_of,
    "new dict with keys": container_library.dict_with_keys,
    "add one": container_library.add_one,
    "add all": container_library.add_all,
    operator.getitem: operators.item_of,
    operator.delitem: container_library.delete_item,
    operator.is_: primitives.is_same,
    operator.not_: primitives.negation,
    # Python's own functions.
    all: python_library.all_true,
    any: python_library.any_true,
    bool: primitives.to_bool,
    copy.copy: operators.shallow_copy,
    deque: container_library.to_deque,
    divmod: python_library.quotient_and_rest,
    enumerate: python_library.numbered,
    float: primitives.to_float,
    int: primitives.to_int("trunc"),
    isinstance: primitives.is_instance,
    iter: sequence_primitives.iterator,
    itertools.product: python_library.pairs_of,
    len: sequence_primitives.length,
    list: container_library.to_list,
    map: python_library.mapped,
    max: python_library.largest,
    min: python_library.smallest,
    next: python_library.first,
    pow: python_library.power,
    range: sequence_primitives.make_range,
    reversed: python_library.backward,
    round: python_library.rounded,
    set: container_library.to_set,
    slice: sequence_primitives.make_slice,
    sorted: python_library.in_order,
    sum: python_library.total,
    tuple: container_library.to_tuple,
    zip: python_library.zipped,
    **{each: primitives.math_function(each) for each in _OF_THE_C_LIBRARY},
    **{each: primitives.python_function(each) for each in (math.hypot, math.log1p, math.erf, math.gamma)},
    math.ceil: primitives.to_int("ceil"),
    math.degrees: python_library.degrees,
    math.dist: python_library.distance,
    math.floor: primitives.to_int("floor"),
    math.isfinite: python_library.is_finite,
    math.isinf: python_library.is_infinite,
    math.isnan: python_library.is_nan,
    math.log: python_library.logarithm,
    math.radians: python_library.radians,
    # NumPy's, besides `scalars.ALLOWED_UFUNCS`.
    **{dtype.type: primitives.to_numpy_type(dtype.type) for dtype in DTYPES},
    np.all: numpy_math.all_true,
    np.amax: numpy_math.largest,
    np.amin: numpy_math.smallest,
    np.any: numpy_math.any_true,
    np.append: numpy_library.append,
    np.arange: numpy_library.arange,
    np.argmax: numpy_math.argmax,
    np.argmin: numpy_math.argmin,
    np.argsort: numpy_math.argsort,
    np.argwhere: numpy_library.argwhere,
    np.array: numpy_library.array,
    np.array_equal: numpy_math.array_equal,
    np.asarray: numpy_library.asarray,
    np.clip: numpy_math.clip,
    np.concatenate: numpy_library.concatenate,
    np.copy: numpy_library.copy_function,
    np.count_nonzero: numpy_math.count_nonzero,
    np.cumsum: numpy_math.cumsum,
    np.delete: numpy_library.delete,
    np.diag: numpy_library.diagonal,
    np.diagonal: numpy_library.diagonal,
    np.dot: numpy_math.dot,
    np.empty: numpy_library.zeros,
    np.empty_like: numpy_library.zeros_like,
    np.eye: numpy_library.eye,
    np.flatnonzero: numpy_library.flatnonzero,
    np.flip: numpy_library.flip,
    np.fliplr: numpy_library.fliplr,
    np.flipud: numpy_library.flipud,
    np.full: numpy_library.full,
    np.full_like: numpy_library.full_like,
    np.hstack: numpy_library.hstack,
    np.linalg.norm: numpy_math.norm,
    np.max: numpy_math.largest,
    np.mean: numpy_math.mean,
    np.std: numpy_math.std,
    np.var: numpy_math.var,
    np.min: numpy_math.smallest,
    np.nonzero: numpy_library.nonzero,
    np.ones: numpy_library.ones,
    np.ones_like: numpy_library.ones_like,
    np.pad: numpy_library.pad,
    np.ravel: numpy_library.ravel,
    np.reshape: numpy_library.reshape_function,
    np.roll: numpy_library.roll,
    np.rot90: numpy_library.rot90,
    np.round: python_library.numpy_round,
    np.sort: numpy_math.sort,
    np.stack: numpy_library.stack,
    np.sum: numpy_math.total,
    np.trace: numpy_math.trace,
    np.transpose: numpy_library.transpose,
    np.unravel_index: numpy_library.unravel_index,
    np.where: numpy_library.where,
    np.zeros: numpy_library.zeros,
    np.zeros_like: numpy_library.zeros_like,
}

_OF_SEQUENCES = {"count": container_library.count, "index": container_library.index_of}
_OF_CONTAINERS = {
    "clear": container_library.clear,
    "copy": container_library.copy_of,
    "remove": container_library.remove,
}
_OF_QUEUES = (
    _OF_SEQUENCES
    | _OF_CONTAINERS
    | {"append": container_library.append, "extend": container_library.extend, "insert": container_library.insert}
)
_DRAWS = [
    "beta",
    "binomial",
    "choice",
    "exponential",
    "gamma",
    "geometric",
    "integers",
    "lognormal",
    "normal",
    "permutation",
    "poisson",
    "random",
    "shuffle",
    "standard_normal",
    "uniform",
]

METHODS: dict[type | None, dict[str, Any]] = {
    tuple: _OF_SEQUENCES,
    list: _OF_QUEUES
    | {
        "pop": container_library.pop,
        "reverse": container_library.reverse_in_place,
        "sort": container_library.sort_in_place,
    },
    deque: _OF_QUEUES
    | {
        "pop": container_library.pop_right,
        "popleft": container_library.pop_left,
        "appendleft": container_library.append_left,
    },
    set: _OF_CONTAINERS | {"add": container_library.append, "discard": container_library.discard},
    dict: {
        "get": container_library.get,
        "items": container_library.pairs,
        "keys": container_library.keys,
        "values": container_library.values,
    },
    np.generic: {"item": numpy_library.item},
    np.random.Generator: {name: getattr(random_library, name) for name in _DRAWS},
    np.ndarray: {
        "all": numpy_math.all_true,
        "any": numpy_math.any_true,
        "argmax": numpy_math.argmax,
        "argmin": numpy_math.argmin,
        "argsort": numpy_math.argsort,
        "astype": numpy_library.astype,
        "clip": numpy_math.clip_method,
        "copy": numpy_library.copy,
        "cumsum": numpy_math.cumsum,
        "diagonal": numpy_library.diagonal,
        "dot": numpy_math.dot,
        "fill": numpy_library.fill,
        "flatten": numpy_library.flatten,
        "item": numpy_library.item,
        "max": numpy_math.largest,
        "mean": numpy_math.mean,
        "std": numpy_math.std,
        "var": numpy_math.var,
        "min": numpy_math.smallest,
        "nonzero": numpy_library.nonzero,
        "ravel": numpy_library.ravel,
        "reshape": numpy_library.reshape,
        "round": python_library.numpy_round,
        "sort": numpy_math.sort_in_place,
        "sum": numpy_math.total,
        "tolist": numpy_library.tolist,
        "trace": numpy_math.trace,
        "transpose": numpy_library.transpose,
    },
}

ARRAY_ATTRIBUTES = {
    "shape": array_primitives.shape_of,
    "ndim": numpy_library.ndim,
    "size": numpy_library.size,
    "T": numpy_library.transpose,
}


USE_RNG = (
    "It draws from a global generator, or from one of its own. Use the rng that start and advance are given, "
    "as in rng.integers(n), rng.random() or rng.choice(options)."
)


def advice_for(function: object) -> str:
    """Says that a function doesn't compile, and what to write instead."""
    name = getattr(function, "__name__", f"A call of a {type(function).__name__}")
    module = str(getattr(function, "__module__", ""))
    if isinstance(getattr(function, "__self__", None), random.Random | np.random.RandomState) or "random" in module:
        return USE_RNG
    if function is print:
        return "print doesn't compile. Step the env in a cell to debug it, and leave the line out for the pool."
    if function is copy.deepcopy:
        return "deepcopy doesn't compile. Use array.copy(), or [row[:] for row in rows]."
    if function in (dict, str):
        return f"{name} doesn't compile. Use numbers, in an array or a list."
    if isinstance(function, type):
        return f"An object of the class {name} doesn't compile. Keep its numbers in fields, tuples or arrays."
    prefix = "np." if module.startswith("numpy") or isinstance(function, np.ufunc) else ""
    return f"{prefix}{name} doesn't compile. Write it with a loop, or with the functions that the manual lists."
