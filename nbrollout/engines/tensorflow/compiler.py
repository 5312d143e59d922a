"""Takes a TensorFlow network to an `Architecture`: traces it, converts it to LiteRT, and checks the result."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nbrollout import serialization
from nbrollout.core import shortcuts
from nbrollout.engines import checks
from nbrollout.engines.base import Architecture, NetworkUse, WeightLayout
from nbrollout.engines.litert import convert
from nbrollout.engines.litert.graph import LITERT, LiteGraph
from nbrollout.engines.signatures import Signature, signatures
from nbrollout.engines.tensorflow import networks, outputs, row_mixing, tracing
from nbrollout.engines.tensorflow.index_inputs import ExactInputs, exact_inputs
from nbrollout.engines.tensorflow.runtime import TracingLoader
from nbrollout.engines.tensorflow.tracing import Traced, TracedArchitecture
from nbrollout.serialization.identity import IdentityMap


class EarlyTrace(NamedTuple):
    """A trace that was made before the spaces were known, or for a pool. It holds while the network is unchanged."""

    fingerprint: bytes
    traced: Traced


_for_pools: IdentityMap[tuple[bytes, weakref.ref[Traced]]] = IdentityMap()
"""Each network's latest trace for a pool, which its losses use too. A trace holds on to its network, so both links are
weak."""


def convert_early(net: Any, signature: Signature, name: str) -> EarlyTrace | None:
    """Converts while the workers start. Any fault is ignored here, because it will show again with more to say."""
    early = None
    with contextlib.suppress(Exception):
        traced = tracing.trace(net, signature, name, for_cpu=True)
        early = EarlyTrace(serialization.fingerprint(net), traced)
        convert.converted(traced)  # The result is cached.
    return early


def compile_network(net: Any, use: NetworkUse, early: EarlyTrace | None) -> Architecture:
    tracing.refuse_stateful(net, use.name)
    options = list(signatures(net, use))
    samples = checks.samples_for(use)
    checked = None if use.wants_graph else _pools_trace(net)
    traced, expected = _first_that_runs(net, use, options, samples, checked or early)
    traced, exact = _taking_scaled_counts(net, use, traced, samples)
    feeds = traced.signature.feeds
    if any(each.shape[:1] != (checks.SAMPLE_ROWS,) for each in expected):
        raise ValueError(
            f"{use.name} gave shape {[each.shape for each in expected]} for a batch of {checks.SAMPLE_ROWS}. "
            "Each output needs one row per observation."
        )
    if checked is not None and traced.function is checked.traced.function:
        shortcuts.REUSED_TRACES.uses += 1
    else:
        row_mixing.refuse(net, traced, samples, use.name)
    on_tensorflow = TracedArchitecture(
        outputs.describe(net, traced, expected),
        loader=TracingLoader(traced.signature),
        found_weights=[(each.name, each) for each in traced.variables],
        traced=traced,
        reads_state=any(feed.source >= len(use.observations.leaves) for feed in feeds),
        indices=tuple(
            feed.source for at, feed in enumerate(feeds) if at in exact.positions or "float" not in feed.dtype
        ),
        mixed=tuple(feeds[at].source for at in exact.mixed),
    )
    if not use.wants_graph:
        return on_tensorflow
    _for_pools.put(net, (serialization.fingerprint(net), weakref.ref(traced)))
    try:
        traced, graph = _convert(net, traced, use.name)
        original = checks.Original("TensorFlow", traced.run_on_cpu, traced.weights, convert.quietly)
        graph = checks.on_samples(graph, original, samples, expected)
        checks.on_extremes(graph, original, samples, use.observations)
        trainable = _weight_layout(net, traced.variables)
    except Exception as error:
        reason = convert.precision_reason(traced) or convert.reason(error)
        return dataclasses.replace(on_tensorflow, graph_fault=LITERT.refusal(use.name, reason))
    return dataclasses.replace(
        on_tensorflow,
        graph=graph,
        read_weights=lambda net: traced.weights(),
        read_joined=traced.joined_reader(),
        shapes=tuple(tuple(variable.shape) for variable in traced.variables),
        trainable=trainable,
        find_fault=partial(checks.disagreement, graph, original),
    )


def _pools_trace(net: Any) -> EarlyTrace | None:
    entry = _for_pools.get(net) if shortcuts.REUSED_TRACES.is_on else None
    # A pool's trace is for the CPU, so it leaves out a GPU's own kernels.
    if entry is None or tf.config.get_visible_devices("GPU"):
        return None
    fingerprint, link = entry
    traced = link()
    return None if traced is None else EarlyTrace(fingerprint, traced)


def _first_that_runs(
    net: Any, use: NetworkUse, options: list[Signature], samples: list[np.ndarray], early: EarlyTrace | None
) -> tuple[Traced, list[np.ndarray]]:
    """Tries each way of calling the network, and gives the first trace that runs, with its results for `samples`."""
    errors = []
    for option in options:
        try:
            if early and early.traced.signature == option and early.fingerprint == serialization.fingerprint(net):
                traced = dataclasses.replace(early.traced, signature=option)
            else:
                traced = tracing.trace(net, option, use.name, for_cpu=use.wants_graph)
            is_on_cpu = use.wants_graph or not tf.config.get_visible_devices("GPU")
            return traced, traced.run_on_cpu(samples) if is_on_cpu else traced.run(samples)
        except Exception as error:
            errors.append(error)
    shapes = ", ".join(str((None, *feed.shape)) for feed in options[0].feeds)
    cause = errors[0]
    raise ValueError(
        f"{use.name} can't be traced by TensorFlow on a batch of shape {shapes}. If it isn't made of TensorFlow "
        f"operations, make the policy a function that calls it. It raised {type(cause).__name__}: {cause}"
    ) from cause


def _taking_scaled_counts(
    net: Any, use: NetworkUse, traced: Traced, samples: list[np.ndarray]
) -> tuple[Traced, ExactInputs]:
    """A trace that takes floats for the whole numbers that will be scaled, and the feeds that mustn't be scaled."""
    feeds = traced.signature.feeds
    leaves = {
        at: use.observations.leaves[feed.source] for at, feed in enumerate(feeds) if feed.source in use.quantities
    }
    if not leaves:
        return traced, ExactInputs([], [])
    exact = exact_inputs(traced.function, leaves)
    counts = [at for at, leaf in leaves.items() if leaf.dtype.kind != "f" and at not in exact.positions]
    whole = [at for at in counts if "float" not in feeds[at].dtype]
    if whole:
        floats = tuple(feed._replace(dtype="float32") if at in whole else feed for at, feed in enumerate(feeds))
        signature = dataclasses.replace(traced.signature, feeds=floats)
        # If one of its operations takes only whole numbers, the new trace fails, and they stay unscaled.
        with contextlib.suppress(ValueError):
            traced, _ = _first_that_runs(net, use, [signature], samples, None)
            exact = exact_inputs(traced.function, leaves)
    return traced, exact


def _convert(net: Any, traced: Traced, name: str) -> tuple[Traced, LiteGraph]:
    try:
        return traced, convert.converted(traced)
    except checks.Unconvertible:
        if not any(kind.endswith("While") for kind in tracing.operation_kinds(traced.function)):
            raise
    # A recurrent layer's loop converts only for a fixed batch size, so such a network runs one row at a time.
    single = tracing.trace(net, traced.signature, name, batch=1, for_cpu=True)
    return single, convert.converted(single)


def _weight_layout(net: Any, variables: Sequence[Any]) -> WeightLayout:
    """Finds each trainable weight among the graph's variables. One that can't be followed to them rules LiteRT out."""
    indices = {id(variable): at for at, variable in enumerate(variables)}
    layout: list[tuple[int | None, int]] = []
    for weight in networks.trainable_weights(net) if networks.is_model(net) else []:
        own = weight.value if networks.is_keras_variable(weight) else weight
        behind = [own] if id(own) in indices else tracing.variables_behind(weight)
        is_read = any(id(variable) in indices for variable in behind)
        if not behind or (is_read and [variable.shape for variable in behind] != [weight.shape]):
            raise checks.Unconvertible(f"its weight {weight.name!r} isn't one plain variable")
        layout.append((indices[id(behind[0])] if is_read else None, math.prod(weight.shape)))
    return tuple(layout)
