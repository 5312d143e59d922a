"""The `TensorOps` of TensorFlow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def rows_of(value: Any, shape: Sequence[int], name: str, dtype: Any) -> tuple[Any, list[Any]]:
    tensor = _converted(value)
    if tensor.shape.rank is None:
        raise ValueError(f"The rank of {name} is unknown. Give the tf.function an input_signature that has one.")
    lead = tensor.shape.rank - len(shape)
    if lead < 0 or not tensor.shape[lead:].is_compatible_with(shape):
        raise ValueError(f"{name} has shape {tensor.shape}, but must end in {tuple(shape)}, as one from the pool does.")
    sizes = [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape[:lead])]
    return reshape(tf.cast(tensor, dtype), [-1, *shape]), sizes


def reshape(x: Any, shape: Sequence[Any]) -> Any:
    """Adds no operation where the shape is known to stay as it is. Each takes time to trace."""
    own = x.shape.as_list() if tf.is_tensor(x) and x.shape.is_fully_defined() else None
    wanted = list(_known(shape))
    if own and wanted in (own, [-1, *own[1:]]):
        return tf.convert_to_tensor(x)
    return tf.reshape(x, shape)


def check_same_rows(name: str, sizes: Sequence[Any], expected: Sequence[Any]) -> None:
    own = _known(sizes)
    other = _known(expected)
    if not tf.TensorShape(own).is_compatible_with(other):
        raise ValueError(f"The leading axes of {name} are {own}, but the observations' are {other}.")


def _known(sizes: Sequence[Any]) -> tuple[int | None, ...]:
    """In a trace, a size may be a tensor, whose value isn't known yet."""
    return tuple(size if isinstance(size, int) else None for size in sizes)


def _converted(value: Any) -> Any:
    # Converted straight to a tensor, a list of Python floats would be rounded to float32.
    return tf.convert_to_tensor(value if tf.is_tensor(value) or hasattr(value, "numpy") else np.asarray(value))


class TensorFlowOps:
    """Most are TensorFlow's own functions under the names that heads use."""

    def tensor(self, value: Any, dtype: str = "float32") -> Any:
        return tf.cast(_converted(value), dtype)

    rows_of = staticmethod(rows_of)
    check_same_rows = staticmethod(check_same_rows)
    reshape = staticmethod(reshape)
    concat = staticmethod(tf.concat)
    where = staticmethod(tf.where)
    equal = staticmethod(tf.equal)
    exp = staticmethod(tf.exp)
    log = staticmethod(tf.math.log)
    abs = staticmethod(tf.abs)
    square = staticmethod(tf.square)
    tanh = staticmethod(tf.tanh)
    atanh = staticmethod(tf.atanh)
    softplus = staticmethod(tf.nn.softplus)
    log_softmax = staticmethod(tf.nn.log_softmax)
    maximum = staticmethod(tf.maximum)
    clip = staticmethod(tf.clip_by_value)
    sum = staticmethod(tf.reduce_sum)
    any = staticmethod(tf.reduce_any)
    all = staticmethod(tf.reduce_all)
    argmax = staticmethod(tf.argmax)
    one_hot = staticmethod(tf.one_hot)
    zeros_like = staticmethod(tf.zeros_like)
