"""Has XLA compile a part of a gradient step into one kernel, on a CPU.

Left alone, XLA makes a kernel for each array that an optimizer writes, and each takes some 20 ms to compile. And
whenever more than eight kernels are ready to run, it hands half of them to another thread, which takes longer than they
do. One kernel avoids both, so a small network's step stays on one thread whatever TensorFlow's thread count is.

This is a part of the shortcut in rewrites.py.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

_MAX_NUMBERS = 1 << 16
"""A part that writes more numbers than this is better left to XLA's own kernels, which may use several threads."""

_MARKS = {"inlineable": "false", "xla_cpu_small_call": "true"}
"""XLA marks its own small loops in this way. Before TensorFlow 2.22, it runs the part as if it had no marks."""
_is_joining = ContextVar("is_joining", default=False)


@contextlib.contextmanager
def joining(is_on: bool) -> Iterator[None]:
    """Sets whether `joined` has any effect on what is traced in this block."""
    before = _is_joining.set(is_on and all(each.device_type == "CPU" for each in tf.config.list_logical_devices()))
    try:
        yield
    finally:
        _is_joining.reset(before)


def joined(part: Callable[[], Any], numbers: int) -> Any:
    """Gives `part()`, which writes so many numbers. It must have no sums or matrix products, and needs no gradient."""
    if not _is_joining.get() or numbers > _MAX_NUMBERS or tf.executing_eagerly():
        return part()
    # TensorFlow inlines calls before XLA sees them, but XLA makes a call out of a choice with one branch.
    done, result = tf.switch_case(tf.constant(0), [lambda: (tf.constant(True), part())])
    with contextlib.suppress(ImportError, AttributeError):  # TensorFlow's way to mark an operation is private.
        from tensorflow.compiler.xla.xla_data_pb2 import FrontendAttributes

        marks = FrontendAttributes(map=_MARKS).SerializeToString(deterministic=True)
        choice = done.op.inputs[0].op
        choice._set_attr("_XlaFrontendAttributes", tf.compat.v1.AttrValue(s=marks))
    return result
