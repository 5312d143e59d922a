"""Chooses what an operator does by the types of its operands. See `python_library` for how this code is run."""

import operator
from collections import deque
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator import container_library, numpy_library, numpy_math
from nbrollout.envs.compiled.translator.array_primitives import can_hold
from nbrollout.envs.compiled.translator.numpy_library import operand
from nbrollout.envs.compiled.translator.primitives import elementwise, is_scalar, refuse, require


def unary(function: Any, a: Any) -> Any:
    return elementwise(function, a)


def binary(function: Any, a: Any, b: Any) -> Any:
    if function is operator.matmul:
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            refuse("@ compiles only for two arrays of one dimension.")
        return numpy_math.dot(a, b)
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return elementwise(function, operand(a), operand(b))
    if function is operator.eq:
        return container_library.are_equal(a, b)
    if function is operator.ne:
        return not container_library.are_equal(a, b)
    if function is operator.lt or function is operator.le or function is operator.gt or function is operator.ge:
        return container_library.compared(function, a, b)
    if function is operator.add and isinstance(a, (list, tuple)):
        return container_library.concatenated(a, b)
    if function is operator.mul and isinstance(a, (list, tuple)):
        return container_library.repeated(a, b)
    if function is operator.mul and isinstance(b, (list, tuple)):
        require(not isinstance(a, np.generic), "one of NumPy's numbers is multiplied by a list")
        return container_library.repeated(b, a)
    return elementwise(function, a, b)


def in_place(a: Any, b: Any, function: Any) -> Any:
    if isinstance(a, np.ndarray):
        result = function(a, b)
        require(isinstance(result, np.ndarray) and can_hold(a, result), "an array can't hold the result")
        a[...] = result
    elif isinstance(a, (list, deque)) and function is operator.add and not isinstance(b, np.ndarray):
        container_library.extend(a, b)
    elif isinstance(a, (list, deque, set, dict)):
        refuse("This operator doesn't compile for a list or a set. Use its methods, such as extend or add.")
    else:
        return function(a, b)
    return a


def unary_ufunc(function: Any, a: Any) -> Any:
    return elementwise(function, operand(a))


def binary_ufunc(function: Any, a: Any, b: Any) -> Any:
    return elementwise(function, operand(a), operand(b))


def item_of(items: Any, index: Any) -> Any:
    library = numpy_library if isinstance(items, np.ndarray) else container_library
    return library.item_of(items, index)


def assign_item(value: Any, items: Any, index: Any) -> None:
    library = numpy_library if isinstance(items, np.ndarray) else container_library
    library.assign_item(value, items, index)


def shallow_copy(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return numpy_library.array(x)
    if isinstance(x, (list, deque, set)):
        return container_library.copy_of(x)
    if not (is_scalar(x) or isinstance(x, tuple)):
        refuse("Only arrays, lists, deques and sets can be copied.")
    return x
