"""Sets how this thread's calls of graphs are optimised and run, without changing that for the user's other calls.

TensorFlow's interface for this is private. Without it, graphs are called in the usual way.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any


def options_for(edit: Callable[[Any], None], executor: str = "") -> Any:
    """Options for `called_with`, or None. `edit` changes a copy of the present `ConfigProto`."""
    try:
        from tensorflow.python.eager.context import FunctionCallOptions, context

        config = copy.deepcopy(context().config)
        config.allow_soft_placement = True  # As for any tf.function, a device that isn't there is then no error.
        edit(config)
        options = FunctionCallOptions(executor, config)
        with called_with(options):
            return options
    except (ImportError, AttributeError, TypeError):
        return None


@contextlib.contextmanager
def called_with(options: Any) -> Iterator[None]:
    if options is None:
        yield
        return
    from tensorflow.python.eager.context import context

    usual = context().function_call_options
    try:
        context().function_call_options = options
        yield
    finally:
        context().function_call_options = usual


def unoptimized() -> contextlib.AbstractContextManager[None]:
    """For a graph that runs only a few times, on a few rows. Optimising it would take longer than all of those."""

    def edit(config: Any) -> None:
        config.graph_options.rewrite_options.disable_meta_optimizer = True

    return called_with(options_for(edit))
