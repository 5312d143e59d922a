"""Takes a TensorFlow network to an `Architecture`, in the notebook: traces it, converts it, and checks the result."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nbrollout import serialization
from nbrollout.policy.engines.base import Architecture, NetworkUse, WeightLayout
from nbrollout.policy.engines.litert import checks, convert
from nbrollout.policy.engines.litert.graph import LiteGraph
from nbrollout.policy.engines.tensorflow import networks, outputs, tracing
from nbrollout.policy.engines.tensorflow.signatures import Signature, signatures
from nbrollout.policy.engines.tensorflow.tracing import Traced
from nbrollout.spaces import leaves_of

_SAMPLE_ROWS = 19


class EarlyTrace(NamedTuple):
    """A trace that was made before the spaces were known. It can be used if the network hasn't changed since."""

    fingerprint: bytes
    traced: Traced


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
    samples = _samples(use)
    traced, expected = _first_that_runs(net, use, options, samples, early)
    if any(each.shape[:1] != (_SAMPLE_ROWS,) for each in expected):
        raise ValueError(
            f"{use.name} gave shape {[each.shape for each in expected]} for a batch of {_SAMPLE_ROWS}. "
            "Each output needs one row per observation."
        )
    on_tensorflow = Architecture(
        "tensorflow",
        outputs.describe(net, traced, expected),
        traced=traced,
        reads_state=any(feed.source >= len(use.observations.leaves) for feed in traced.signature.feeds),
        assumption=traced.signature.assumption,
    )
    if use.choice == "tensorflow":
        return on_tensorflow
    try:
        traced, graph = _convert(net, traced, use.name)
        graph = checks.on_samples(graph, traced, samples, expected)
        checks.on_extremes(graph, traced, samples, use.observations)
        trainable = _weight_layout(net, traced.variables)
    except Exception as error:
        reason = convert.precision_reason(traced) or convert.reason(error)
        return dataclasses.replace(on_tensorflow, litert_fault=reason)
    return dataclasses.replace(
        on_tensorflow,
        engine="litert",
        graph=graph,
        read_weights=lambda net: traced.weights(),
        read_joined=traced.joined_reader(),
        shapes=tuple(tuple(variable.shape) for variable in traced.variables),
        trainable=trainable,
        find_fault=partial(checks.disagreement, graph, traced),
    )


def _samples(use: NetworkUse) -> list[np.ndarray]:
    """Ordinary inputs for the network: each part of the observation, then of the state."""
    samples = use.observations.moderate_samples(_SAMPLE_ROWS)
    rng, parts = np.random.default_rng(0), [] if use.state is None else leaves_of(use.state)
    return samples + [rng.uniform(-1, 1, (_SAMPLE_ROWS, *part.shape)).astype("f4") for part in parts]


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
                traced = tracing.trace(net, option, use.name, for_cpu=use.choice != "tensorflow")
            return traced, traced.run(samples) if use.choice == "tensorflow" else traced.run_on_cpu(samples)
        except Exception as error:
            errors.append(error)
    shapes, cause = ", ".join(str((None, *feed.shape)) for feed in options[0].feeds), errors[0]
    raise ValueError(
        f"{use.name} can't be traced by TensorFlow on a batch of shape {shapes}. If it isn't made of TensorFlow "
        f"operations, make the policy a function that calls it. It raised {type(cause).__name__}: {cause}"
    ) from cause


def _convert(net: Any, traced: Traced, name: str) -> tuple[Traced, LiteGraph]:
    try:
        return traced, convert.converted(traced)
    except convert.Unconvertible:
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
        own = getattr(weight, "_value", weight)  # A Keras variable holds a TensorFlow one.
        behind = [own] if id(own) in indices else tracing.variables_behind(weight)
        is_read = any(id(variable) in indices for variable in behind)
        if not behind or (is_read and [variable.shape for variable in behind] != [weight.shape]):
            raise convert.Unconvertible(f"its weight {weight.name!r} isn't one plain variable")
        layout.append((indices[id(behind[0])] if is_read else None, math.prod(weight.shape)))
    return tuple(layout)
