"""Runs a module on samples to learn what an export would get wrong without a word: its state, its draws, its rows."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from nbrollout.engines.base import Network
from nbrollout.engines.tensorflow.networks import is_keras_layer
from nbrollout.engines.torch import modules, structure
from nbrollout.platform import interrupts

_MISSING = object()


class _Unreadable:
    """Stands in for an attribute, so that a `forward` which reads it raises."""

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


@contextlib.contextmanager
def leaving_no_trace(net: Any) -> Iterator[None]:
    """Afterwards, the module's attributes and buffers and the global random generators are as they were."""
    attributes = [(vars(layer), dict(vars(layer))) for layer in net.modules()]
    attributes += [(layer._buffers, dict(layer._buffers)) for layer in net.modules()]
    buffers = [(each, each.detach().clone()) for each in net.buffers()]
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    device = modules.device_of(net)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        with interrupts.put_off():
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for present, before in attributes:
                for name in present.keys() - before.keys():
                    del present[name]
                present.update(before)
            for buffer, value in buffers:
                if not torch.equal(buffer, value):
                    buffer.data.copy_(value)


@contextlib.contextmanager
def with_other_weights(net: Any) -> Iterator[None]:
    """Moves every weight a little, for a block.

    That shows a weight which an export took for a constant, and a fault which a last layer of zeros would hide.
    """
    own = [(each, each.data) for _, each in modules.named_tensors(net) if each.is_floating_point()]
    generator = torch.Generator().manual_seed(0)
    try:
        for tensor, data in own:
            shares = (torch.rand(data.shape, generator=generator) * 0.4 - 0.2).to(data)
            # Signs stay, since a variance must be positive. Zeros among other numbers may be a mask, so they stay too.
            tensor.data = data * (1 + shares) if data.any() else shares.abs()
        yield
    finally:
        for tensor, data in own:
            tensor.data = data


def hidden_state(net: Any, run: Network, samples: Sequence[np.ndarray], name: str) -> str | None:
    """Says what the module's result depends on besides its inputs and its weights, if anything."""
    written = _written_attributes(net, run, samples)
    for layer, attribute, value in written:
        if _is_never_read(net, run, samples, layer, attribute):
            structure.scratch[layer] = structure.scratch.get(layer, frozenset()) | {attribute}
        elif _has_rows(value, len(samples[0])):
            raise ValueError(
                f"{name} keeps self.{attribute} from one call to the next, so it would carry one env's state into "
                "another's episodes. Write forward(observations, state) to return (output, new_state), and give the "
                "head state=."
            )
        else:
            return f"its forward changes self.{attribute}, and reads it again"
    with leaving_no_trace(net):
        before = structure.structure_of(net)
        buffers = {key: modules.array_of(each).tobytes() for key, each in net.named_buffers()}
        generators = _generators()
        first = run(samples)
        if _generators() != generators:
            return "its forward draws random numbers"
        for key, buffer in net.named_buffers():
            if modules.array_of(buffer).tobytes() != buffers.get(key):
                return f"its forward changes the buffer {key}"
        if not _are_same(first, run(samples)):
            return "it gives other results for the same observations"
        if structure.structure_of(net) != before:
            return "its forward changes a variable or a list"
    return None


def _written_attributes(net: Any, run: Network, samples: Sequence[np.ndarray]) -> list[tuple[Any, str, Any]]:
    """Each layer and name to which a call assigns, with the value."""
    before = [(layer, dict(vars(layer))) for layer in net.modules() if not is_keras_layer(layer)]
    with leaving_no_trace(net):
        run(samples)
        return [
            (layer, attribute, value)
            for layer, attributes in before
            for attribute, value in vars(layer).items()
            if value is not attributes.get(attribute, _MISSING) and attribute not in structure.BOOKKEEPING
        ]


def _is_never_read(net: Any, run: Network, samples: Sequence[np.ndarray], layer: Any, attribute: str) -> bool:
    with leaving_no_trace(net):
        expected = run(samples)
    with leaving_no_trace(net):
        vars(layer)[attribute] = _Unreadable()
        try:
            return _are_same(expected, run(samples)) and not isinstance(vars(layer)[attribute], _Unreadable)
        except Exception:
            return False


def keeps_rows(net: Any, rows: int) -> bool:
    """Whether a layer has an attribute with a row for each of so many observations."""
    return any(_has_rows(value, rows) for layer in net.modules() for value in vars(layer).values())


def _has_rows(value: Any, rows: int) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return any(modules.is_tensor(part) and rows in part.shape for part in parts)


def _generators() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])


def _are_same(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return all(np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True) for a, b in zip(first, second))


def refuse_row_mixing(net: Any, run: Network, samples: Sequence[np.ndarray], name: str) -> None:
    """Raises if a row's result changes with the other rows, as after a mean or a softmax over axis 0."""
    # A layer that takes the batch for a sequence leaves the first or the last row alone.
    middle = len(samples[0]) // 2
    copies = [np.repeat(part[middle][None], len(part), 0) for part in samples]
    results = []
    for batch in (samples, samples, copies):
        with leaving_no_trace(net):
            results.append([np.asarray(output[middle]) for output in run(batch)])
    among_others, again, among_copies = results
    if not _are_same(among_others, again):  # It draws from a generator of its own, so nothing can be told.
        return
    for first, second in zip(among_others, among_copies):
        sizes = np.abs(first[np.isfinite(first)])
        scale = np.median(sizes) if sizes.size else 0.0
        if not np.allclose(first, second, rtol=1e-4, atol=1e-7 + 1e-4 * scale, equal_nan=True):
            raise ValueError(
                f"{name} mixes the rows of a batch, so one env's action would depend on the other envs. Give each "
                "mean, sum, max or softmax its dim=, other than 0; an LSTM or attention layer batch_first=True; and "
                "BatchNorm its running statistics."
            )
