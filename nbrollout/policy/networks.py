"""Follows one network in the notebook: picks its engine, converts it when its architecture changes, reads weights."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout import transfer
from nbrollout.errors import warn
from nbrollout.policy import signature
from nbrollout.policy.engine import FlatLayout, ModelUpdate, Program, WeightsUpdate
from nbrollout.policy.mlp import MlpProgram, NumpyMLP
from nbrollout.policy.weights import is_network, trainable_weights
from nbrollout.spaces import Layout, leaves_of


@dataclass(frozen=True, eq=False)
class Architecture:
    engine: str
    outputs: Sequence[tuple[int, ...]]
    """The shape of one row of each."""
    program: Program | None = None
    traced: Any = None
    reads_state: bool = False
    softmax: bool = False
    trainable: FlatLayout = ()


@dataclass(frozen=True, eq=False)
class NetworkVersion:
    architecture: Architecture
    weights: tuple[np.ndarray, ...] = ()
    model: transfer.Snapshot | None = None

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
        self._models = transfer.Sender(name.removeprefix("The "))
        self._known: tuple[Any, Architecture] | None = None
        self._early: tuple[bytes, Any] | None = None
        self._latest: NetworkVersion | None = None
        self._warned: set[str] = set()

    def begin_converting(self, net: Any) -> None:
        """Does what it can before the spaces are known. Any fault will show again later, with more to say about it."""
        if self._engine != "tensorflow" and (own := signature.own_signature(net)):
            from nbrollout.policy import convert, tracing

            try:
                traced = tracing.trace(net, own, self._name)
                self._early = transfer.fingerprint(net), traced
                convert.converted(traced)
            except Exception:
                return

    def snapshot(self, net: Any, layout: Layout, state: Any, *, is_critic: bool) -> NetworkVersion:
        """The same object as last time, if nothing has changed."""
        architecture = self.architecture(net, layout, state, is_critic)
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

    def architecture(self, net: Any, layout: Layout, state: Any, is_critic: bool) -> Architecture:
        shapes = None if state is None else [part.shape for part in leaves_of(state)]

        def key() -> Any:
            if isinstance(net, NumpyMLP):
                return [np.shape(weight) for weight in net.weights], net.activation, shapes
            return transfer.fingerprint(net), shapes

        if self._known is None or self._known[0] != key():
            if isinstance(net, NumpyMLP):
                architecture = self._numpy(net, layout, None if is_critic else state)
            else:
                architecture = self._tensorflow(net, layout, state, is_critic)
            self._known = key(), architecture  # Taken again, because the first call of a network builds it.
        return self._known[1]

    def _numpy(self, net: NumpyMLP, layout: Layout, state: Any) -> Architecture:
        if type(net).__call__ is not NumpyMLP.__call__:
            raise TypeError("Workers run NumpyMLP's own arithmetic, not a subclass's. Make the policy a function.")
        if state is not None:
            raise ValueError(
                "NumpyMLP isn't recurrent, so it can't take state=. Use a Keras model with a recurrent cell."
            )
        width, leaf = net.weights[0].shape[0], layout.leaves[0]
        if not layout.is_single or leaf.is_ragged or math.prod(leaf.shape) != width:
            raise ValueError(
                f"{self._name}'s input has shape {(None, width)}, but an observation from {layout.space} has shape "
                f"{layout.space.shape}. Change sizes[0], or wrap the env in gymnasium.wrappers.FlattenObservation."
            )
        trainable = tuple((at, np.size(weight)) for at, weight in enumerate(net.weights))
        return Architecture("python", [net.weights[-1].shape], MlpProgram(width, net.activation), trainable=trainable)

    def _tensorflow(self, net: Any, layout: Layout, state: Any, is_critic: bool) -> Architecture:
        from nbrollout.policy import convert, tracing

        tracing.refuse_stateful(net, self._name)
        state_parts = [] if state is None else leaves_of(state)
        options = signature.signatures(net, self._name, layout, state, state_is_optional=is_critic)
        samples = layout.samples(convert.CHECKED_ROWS) if not any(e.is_ragged for e in layout.leaves) else []
        # An unbounded Box may say so with the largest float, and its samples would overflow any network.
        samples = [np.where(np.abs(s) > 1e4, np.sin(s), s) if s.dtype.kind == "f" else s for s in samples]
        rng = np.random.default_rng(0)
        samples += [rng.uniform(-1, 1, (convert.CHECKED_ROWS, *part.shape)).astype("f4") for part in state_parts]
        traced, expected = self._first_that_runs(net, list(options), samples)
        if any(each.shape[:1] != (convert.CHECKED_ROWS,) for each in expected):
            raise ValueError(
                f"{self._name} gave shape {[each.shape for each in expected]} for a batch of {convert.CHECKED_ROWS}. "
                "Each output needs one row per observation."
            )
        found = Architecture(
            "tensorflow",
            [each.shape[1:] for each in expected],
            traced=traced,
            reads_state=any(feed.source >= len(layout.leaves) for feed in traced.signature.feeds),
            softmax=not is_critic and tracing.ends_in_softmax(traced, len(expected) - len(state_parts)),
        )
        if self._engine == "tensorflow":
            return found
        try:
            traced, program = self._convert(net, traced)
            program = convert.checked(program, traced.weights(), samples, expected)
        except convert.Unconvertible as reason:
            self._fall_back(str(reason))
            return found
        trainable = _trainable(net, traced.function.variables)
        return dataclasses.replace(found, engine="litert", program=program, traced=traced, trainable=trainable)

    def _first_that_runs(
        self, net: Any, options: Iterable[signature.Signature], samples: list[np.ndarray]
    ) -> tuple[Any, list[np.ndarray]]:
        from nbrollout.policy import tracing

        early, self._early = self._early, None
        failures = []
        for option in options:
            try:
                is_traced = early and early[1].signature == option and early[0] == transfer.fingerprint(net)
                traced = early[1] if early and is_traced else tracing.trace(net, option, self._name)
                return traced, traced.run(samples)
            except Exception as error:
                failures.append((option, error))
        option, cause = failures[0]
        shapes = ", ".join(str((None, *feed.shape)) for feed in option.feeds)
        raise ValueError(
            f"{self._name} can't be traced by TensorFlow on a batch of shape {shapes}. If it isn't made of TensorFlow "
            f"operations, make the policy a function that calls it. It raised {type(cause).__name__}: {cause}"
        ) from cause

    def _convert(self, net: Any, traced: Any) -> tuple[Any, Any]:
        from nbrollout.policy import convert, tracing

        try:
            return traced, convert.converted(traced)
        except convert.Unconvertible:
            # A recurrent layer's loop converts only for a fixed batch size.
            if not any(operation.type.endswith("While") for operation in traced.function.graph.get_operations()):
                raise
        single = tracing.trace(net, traced.signature, self._name, batch=1)
        return single, convert.converted(single)

    def _fall_back(self, reason: str) -> None:
        problem = f"LiteRT can't run {self._name.lower()}: {reason}."
        if self._engine == "litert":
            raise ValueError(f'{problem} Use engine="auto" or engine="tensorflow".')
        if reason not in self._warned:
            self._warned.add(reason)
            warn(f'{problem} Workers will run it in TensorFlow, which is slower; engine="tensorflow" says so up front.')


def _trainable(net: Any, variables: Sequence[Any]) -> FlatLayout:
    numbers = {id(variable): at for at, variable in enumerate(variables)}
    listed = trainable_weights(net) if is_network(net) else []
    return tuple((numbers.get(id(getattr(each, "_value", each))), math.prod(each.shape)) for each in listed)


def _is_same(old: np.ndarray, new: np.ndarray) -> bool:
    """By bits, so that NaN equals itself. A weight that training has moved nearly always differs at its start."""
    a, b = old.reshape(-1).view(np.uint8), new.reshape(-1).view(np.uint8)
    return a[:4096].tobytes() == b[:4096].tobytes() and (len(a) <= 4096 or bool(np.array_equal(a, b)))
