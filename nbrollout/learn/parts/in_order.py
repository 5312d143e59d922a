"""Has a plain graph's step run its operations one after the other, so that it gives the same bits every time.

Otherwise, the order in which a sum adds its terms depends on which other operations have ended. Each operation still
uses all cores. The options for calling a plain graph are here too.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nbrollout.engines.tensorflow.call_options import called_with, options_for

_EXECUTOR = "SINGLE_THREADED_EXECUTOR"


def in_order(step: Any) -> Callable[[Any], Any]:
    """Takes a concrete function, and gives what to call in its place while a loop over it is traced.

    Only the step gets the executor that does this, and not the loop around it. That executor blocks its thread at each
    call of another function, and waits for a second thread. In a worker or on Binder there is none.
    """
    # It can't run a graph that spans devices.
    if len(tf.config.list_logical_devices()) > 1 or _keeps_a_call(step):
        return step
    options = plain_graph_options(_EXECUTOR)
    if options is None:
        return step
    apart = tf.function(lambda rows: step(rows), autograph=False, experimental_attributes={"_noinline": True})

    def call(rows: Any) -> Any:
        traced = apart.get_concrete_function(rows)
        with called_with(options):
            return traced(rows)

    return call


def _keeps_a_call(step: Any) -> bool:
    """Whether it has a call that TensorFlow won't inline: one inside a loop or a branch, or one that is marked so."""
    graph = step.graph.as_graph_def()
    functions = {each.signature.name: each for each in graph.library.function}
    nodes = [*graph.node, *(node for each in functions.values() for node in each.node_def)]
    bodies = {
        function.name
        for node in nodes
        if not node.op.endswith("PartitionedCall")
        for value in node.attr.values()
        for function in (value.func, *value.list.func)
    }
    inside = [node.op for name in bodies & functions.keys() for node in functions[name].node_def]
    has_mark = any("_noinline" in each.attr for each in functions.values())
    return has_mark or any(kind.endswith("PartitionedCall") or kind in functions for kind in inside)


def plain_graph_options(executor: str = "") -> Any:
    """How to call a plain graph, or None if that can't be set."""

    def edit(config: Any) -> None:
        config.experimental.executor_type = executor  # Otherwise, loops are rewritten in a form that it can't run.
        # With these two rewrites, about one build in twelve of sac's step computed another loss than XLA's.
        rewrites = config.graph_options.rewrite_options
        rewrites.arithmetic_optimization = rewrites.OFF
        rewrites.dependency_optimization = rewrites.OFF

    return options_for(edit, executor)
