"""Follows one network in the notebook: picks its engine, converts it when its architecture changes, reads weights."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout import serialization
from nbrollout.errors import WarnOnce
from nbrollout.platform import interrupts
from nbrollout.policy.engines import tf_inputs
from nbrollout.policy.engines.base import CompiledGraph, ModelUpdate, WeightLayout, WeightsUpdate
from nbrollout.policy.engines.numpy_mlp import MlpGraph, NumpyMLP
from nbrollout.policy.head_config import NetworkOutput
from nbrollout.policy.networks import is_network, keras_layers, require_tensorflow_backend, trainable_weights
from nbrollout.spaces import FlatSpace, leaves_of

_SAMPLE_ROWS = 19


@dataclass(frozen=True, eq=False)
class Architecture:
    engine: str
    outputs: Sequence[NetworkOutput]
    program: CompiledGraph | None = None
    traced: Any = None
    reads_state: bool = False
    trainable: WeightLayout = ()
    litert_fault: str | None = None
    """Why LiteRT can't run it, where it was asked to."""


@dataclass(frozen=True, eq=False)
class NetworkVersion:
    architecture: Architecture
    weights: tuple[np.ndarray, ...] = ()
    model: serialization.Snapshot | None = None

    def since(self, older: "NetworkVersion | None") -> WeightsUpdate | ModelUpdate | None:
        if older is self:
            return None
        if self.model is not None:
            known = older.model if older else None
            return ModelUpdate(self.model.since(known), self.architecture.traced.signature, known is None)
        if older is None or older.architecture.program is not self.architecture.program:
            return WeightsUpdate(self.architecture.program, dict(enumerate(self.weights)), self.architecture.trainable)
        changed = {at: new for at, (new, old) in enumerate(zip(self.weights, older.weights)) if new is not old}
        return WeightsUpdate(None, changed, self.architecture.trainable)


class NetworkSender:
    def __init__(self, name: str, engine: str) -> None:
        self._name, self._engine = name, engine
        self._models = serialization.Sender(name.removeprefix("The "))
        self._known: tuple[Any, Architecture] | None = None
        self._early: tuple[bytes, Any] | None = None
        self._latest: NetworkVersion | None = None
        self._warn_once = WarnOnce()

    def begin_converting(self, net: Any) -> None:
        """Does what it can before the spaces are known. Any fault will show again later, with more to say about it."""
        if self._engine != "tensorflow" and (own := tf_inputs.own_signature(net)):
            with _converting(), contextlib.suppress(Exception):
                from nbrollout.policy.engines import litert_convert, tf_tracing

                with tf_tracing.without_cudnn(net):
                    traced = tf_tracing.trace(net, own, self._name)
                self._early = serialization.fingerprint(net), traced
                litert_convert.converted(traced)

    def snapshot(self, net: Any, flat_space: FlatSpace, state: Any, *, is_critic: bool) -> NetworkVersion:
        """The same object as last time, if nothing has changed."""
        architecture = self.architecture(net, flat_space, state, is_critic)
        self._report(architecture)
        latest = self._latest
        is_same = latest is not None and latest.architecture is architecture
        if architecture.program is None:
            model = self._models.snapshot(net)
            if not (latest and is_same and model.since(latest.model) is None):
                self._latest = NetworkVersion(architecture, model=model)
        else:
            weights = tuple(net.get_weights() if architecture.traced is None else architecture.traced.weights())
            if latest and is_same:
                weights = tuple(old if _is_same(old, new) else new for old, new in zip(latest.weights, weights))
                is_same = all(a is b for a, b in zip(weights, latest.weights))
            if not is_same:
                self._latest = NetworkVersion(architecture, weights)
        assert self._latest is not None
        return self._latest

    def architecture(self, net: Any, flat_space: FlatSpace, state: Any, is_critic: bool) -> Architecture:
        shapes = None if state is None else [part.shape for part in leaves_of(state)]

        def key() -> Any:
            if isinstance(net, NumpyMLP):
                return [np.shape(weight) for weight in net.weights], net.activation, shapes
            return serialization.fingerprint(net), shapes

        if self._known is None or self._known[0] != key():
            if isinstance(net, NumpyMLP):
                architecture = self._numpy(net, flat_space, None if is_critic else state)
            else:
                with _converting():
                    architecture = self._tensorflow(net, flat_space, state, is_critic)
            self._known = key(), architecture  # Taken again, because the first call of a network builds it.
        return self._known[1]

    def check_on(self, inputs: list[np.ndarray]) -> None:
        """Gives the network to TensorFlow from now on, if LiteRT gets these inputs wrong."""
        if self._known is None or self._known[1].engine != "litert":
            return
        from nbrollout.policy.engines import litert_checks

        key, architecture = self._known
        program: Any = architecture.program
        if fault := litert_checks.disagreement(program, architecture.traced, inputs):
            fault = f"on an observation of the latest batch, {fault}, so don't trust that batch or those before it"
            self._known = key, dataclasses.replace(architecture, engine="tensorflow", program=None, litert_fault=fault)
            self._report(self._known[1])

    def _numpy(self, net: NumpyMLP, flat_space: FlatSpace, state: Any) -> Architecture:
        if type(net).__call__ is not NumpyMLP.__call__:
            raise TypeError("Workers run NumpyMLP's own arithmetic, not a subclass's. Make the policy a function.")
        if state is not None:
            raise ValueError(
                "NumpyMLP isn't recurrent, so it can't take state=. Use a Keras model with a recurrent cell."
            )
        width, leaf = net.weights[0].shape[0], flat_space.leaves[0]
        if not flat_space.is_single or leaf.is_ragged or math.prod(leaf.shape) != width:
            raise ValueError(
                f"{self._name}'s input has shape {(None, width)}, but an observation from {flat_space.space} has shape "
                f"{flat_space.space.shape}. Change sizes[0], or wrap the env in gymnasium.wrappers.FlattenObservation."
            )
        trainable = tuple((at, np.size(weight)) for at, weight in enumerate(net.weights))
        outputs = [NetworkOutput(net.weights[-1].shape)]
        return Architecture("python", outputs, MlpGraph(width, net.activation), trainable=trainable)

    def _tensorflow(self, net: Any, flat_space: FlatSpace, state: Any, is_critic: bool) -> Architecture:
        if keras_layers(net):
            require_tensorflow_backend()
        from nbrollout.policy.engines import tf_outputs, tf_tracing

        tf_tracing.refuse_stateful(net, self._name)
        options = list(tf_inputs.signatures(net, self._name, flat_space, state, state_is_optional=is_critic))
        samples = _samples(flat_space, state)
        traced, expected = self._first_that_runs(net, options, samples)
        if any(each.shape[:1] != (_SAMPLE_ROWS,) for each in expected):
            raise ValueError(
                f"{self._name} gave shape {[each.shape for each in expected]} for a batch of {_SAMPLE_ROWS}. "
                "Each output needs one row per observation."
            )
        reads_state = any(feed.source >= len(flat_space.leaves) for feed in traced.signature.feeds)
        found = Architecture("tensorflow", tf_outputs.describe(net, traced, expected), None, traced, reads_state)
        if self._engine == "tensorflow":
            return found
        from nbrollout.policy.engines import litert_checks, litert_convert

        try:
            traced, program = self._convert(net, traced)
            program = litert_checks.checked(program, traced, samples, expected)
            if (extremes := _extremes(flat_space, samples)) and (
                fault := litert_checks.disagreement(program, traced, extremes)
            ):
                raise litert_convert.Unconvertible(f"on very large or very small inputs, {fault}")
            trainable = _trainable(net, traced.function.variables)
        except Exception as error:
            return dataclasses.replace(
                found, litert_fault=litert_convert.precision_reason(traced) or litert_convert.reason(error)
            )
        return dataclasses.replace(found, engine="litert", program=program, traced=traced, trainable=trainable)

    def _first_that_runs(
        self, net: Any, options: Iterable[tf_inputs.Signature], samples: list[np.ndarray]
    ) -> tuple[Any, list[np.ndarray]]:
        from nbrollout.policy.engines import tf_tracing

        early, self._early = self._early, None
        is_for_litert, failures = self._engine != "tensorflow", []
        for option in options:
            try:
                is_traced = early and early[1].signature == option and early[0] == serialization.fingerprint(net)
                with tf_tracing.without_cudnn(net) if is_for_litert else contextlib.nullcontext():
                    traced = early[1] if early and is_traced else tf_tracing.trace(net, option, self._name)
                run = traced.run_on_cpu if is_for_litert else traced.run
                return dataclasses.replace(traced, signature=option), run(samples)
            except Exception as error:
                failures.append((option, error))
        option, cause = failures[0]
        shapes = ", ".join(str((None, *feed.shape)) for feed in option.feeds)
        raise ValueError(
            f"{self._name} can't be traced by TensorFlow on a batch of shape {shapes}. If it isn't made of TensorFlow "
            f"operations, make the policy a function that calls it. It raised {type(cause).__name__}: {cause}"
        ) from cause

    def _convert(self, net: Any, traced: Any) -> tuple[Any, Any]:
        from nbrollout.policy.engines import litert_convert, tf_tracing

        try:
            return traced, litert_convert.converted(traced)
        except litert_convert.Unconvertible:
            # A recurrent layer's loop converts only for a fixed batch size.
            if not any(kind.endswith("While") for kind in tf_tracing.operation_kinds(traced.function)):
                raise
        with tf_tracing.without_cudnn(net):
            single = tf_tracing.trace(net, traced.signature, self._name, batch=1)
        return single, litert_convert.converted(single)

    def _report(self, architecture: Architecture) -> None:
        """Says once what had to be assumed about the inputs, and why LiteRT isn't used."""
        texts = [architecture.traced and architecture.traced.signature.assumption]
        if architecture.litert_fault:
            problem = f"LiteRT can't run {self._name.lower()}: {architecture.litert_fault}."
            if self._engine == "litert":
                raise ValueError(f'{problem} Use engine="auto" or engine="tensorflow".')
            texts += [
                f'{problem} Workers will run it in TensorFlow, which is slower; engine="tensorflow" says so up front.'
            ]
        for text in filter(None, texts):
            self._warn_once(text)


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    """An interrupt inside a trace is lost in a finaliser of TensorFlow's, or leaves one of its imports half done."""
    try:
        with interrupts.put_off():
            yield
    except KeyboardInterrupt:
        if hasattr(convert := sys.modules.get("nbrollout.policy.engines.litert_convert"), "forget_failures"):
            convert.forget_failures()  # type: ignore[union-attr]
        raise


def _samples(flat_space: FlatSpace, state: Any) -> list[np.ndarray]:
    """Ordinary inputs for a network: the observation's leaves, then the state's."""
    # An unbounded Box may say so with the largest float, and its samples would overflow any network.
    samples = [
        np.where(np.abs(s) > 1e4, np.sin(s), s) if s.dtype.kind == "f" else s for s in flat_space.samples(_SAMPLE_ROWS)
    ]
    rng, parts = np.random.default_rng(0), [] if state is None else leaves_of(state)
    return samples + [rng.uniform(-1, 1, (_SAMPLE_ROWS, *part.shape)).astype("f4") for part in parts]


def _extremes(flat_space: FlatSpace, samples: list[np.ndarray]) -> list[np.ndarray] | None:
    """The samples, with each Box of floats running from 1e-8 to 1e4 in size, as far as its bounds allow."""
    boxes = {at: leaf.space for at, leaf in enumerate(flat_space.leaves) if leaf.dtype.kind == "f"}
    rng, extremes = np.random.default_rng(0), list(samples)
    for at, box in boxes.items():
        sizes = np.logspace(-8, 4, _SAMPLE_ROWS).reshape(-1, *[1] * len(box.shape))
        extremes[at] = np.clip(sizes * rng.uniform(-1, 1, samples[at].shape), box.low, box.high).astype(box.dtype)
    return extremes if boxes else None


def _trainable(net: Any, variables: Sequence[Any]) -> WeightLayout:
    """Which of the graph's variables each trainable weight is. One that can't be traced to them is an error."""
    from nbrollout.policy.engines import litert_convert, tf_tracing

    numbers = {id(variable): at for at, variable in enumerate(variables)}
    flat_space: list[tuple[int | None, int]] = []
    for weight in trainable_weights(net) if is_network(net) else []:
        own = getattr(weight, "_value", weight)  # A Keras variable holds a TensorFlow one.
        behind = [own] if id(own) in numbers else tf_tracing.variables_behind(weight)
        is_read = any(id(variable) in numbers for variable in behind)
        if not behind or (is_read and [variable.shape for variable in behind] != [weight.shape]):
            raise litert_convert.Unconvertible(f"its weight {weight.name!r} isn't one plain variable")
        flat_space.append((numbers[id(behind[0])] if is_read else None, math.prod(weight.shape)))
    return tuple(flat_space)


def _is_same(old: np.ndarray, new: np.ndarray) -> bool:
    """By bits, so that NaN equals itself. A weight that training has moved nearly always differs at its start."""
    a, b = old.reshape(-1).view(np.uint8), new.reshape(-1).view(np.uint8)
    return a[:4096].tobytes() == b[:4096].tobytes() and (len(a) <= 4096 or bool(np.array_equal(a, b)))
