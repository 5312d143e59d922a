"""Random generators that an object carries along.

Copied with its state, a generator would give every worker the same numbers, and the same again after each update.
"""

from __future__ import annotations

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from nbrollout.serialization.context import Call, DumpContext, Reduction, load_context, nothing
from nbrollout.serialization.identity import this_process, token
from nbrollout.serialization.reducers.stdlib import reduce_instance

_BRANCH = 0x6E6272  # Keeps these streams apart from any that the caller spawns from the same seed.


class _RngAdapter(Protocol):
    """How to make, seed, save and restore one library's generators."""

    def new(self, detail: Any) -> Any: ...
    def seed(self, generator: Any, seed: np.random.SeedSequence) -> None: ...
    def save(self, generator: Any) -> Any: ...
    def restore(self, generator: Any, state: Any) -> None: ...


class _Bits:
    def new(self, detail: Any) -> Any:
        return detail(0)

    def seed(self, generator: Any, seed: np.random.SeedSequence) -> None:
        generator.__setstate__((type(generator)(seed).state, seed))

    def save(self, generator: Any) -> Any:
        return generator.state, copy.copy(generator.seed_seq)

    def restore(self, generator: Any, state: Any) -> None:
        generator.__setstate__(state)


class _RandomState:
    def new(self, detail: Any) -> Any:
        return np.random.RandomState(detail(0))

    def seed(self, generator: Any, seed: np.random.SeedSequence) -> None:
        generator.set_state(type(generator._bit_generator)(seed).state | {"has_gauss": 0, "gauss": 0.0})

    def save(self, generator: Any) -> Any:
        return generator.get_state(legacy=False)

    def restore(self, generator: Any, state: Any) -> None:
        generator.set_state(state)


class _Python:
    def new(self, detail: Any) -> Any:
        return random.Random.__new__(detail)

    def seed(self, generator: Any, seed: np.random.SeedSequence) -> None:
        random.Random.seed(generator, seed.generate_state(4).tobytes())

    def save(self, generator: Any) -> Any:
        return random.Random.getstate(generator)

    def restore(self, generator: Any, state: Any) -> None:
        random.Random.setstate(generator, state)


class _TensorFlow:
    def new(self, detail: Any) -> Any:
        import tensorflow as tf

        return tf.random.Generator.from_seed(0, alg=detail)

    def seed(self, generator: Any, seed: np.random.SeedSequence) -> None:
        state = generator.state
        state.assign(seed.generate_state(state.shape[0], np.uint64).view(np.int64))

    def save(self, generator: Any) -> Any:
        return generator.state.numpy()

    def restore(self, generator: Any, state: Any) -> None:
        generator.state.assign(state)


class _Keras(_TensorFlow):
    def new(self, detail: Any) -> Any:
        import keras

        name, first_seed = detail
        generator = keras.random.SeedGenerator(0, name=name)  # With no seed it would draw one from `random`.
        generator._initial_seed = first_seed
        return generator

    def seed(self, generator: Any, seed: np.random.SeedSequence) -> None:
        generator.state.assign((seed.generate_state(2) >> 2).astype(generator.state.dtype))


class _Torch:
    def new(self, detail: Any) -> Any:
        import torch

        return torch.Generator(detail)

    def seed(self, generator: Any, seed: np.random.SeedSequence) -> None:
        generator.manual_seed(int(seed.generate_state(1)[0]))

    def save(self, generator: Any) -> Any:
        return generator.get_state().numpy()

    def restore(self, generator: Any, state: Any) -> None:
        generator.set_state(sys.modules["torch"].tensor(state))


_KINDS: dict[str, _RngAdapter] = {
    "bits": _Bits(),
    "state": _RandomState(),
    "python": _Python(),
    "tensorflow": _TensorFlow(),
    "keras": _Keras(),
    "torch": _Torch(),
}


class RngRegistry:
    """The generators that take the place of carried ones: one for each original, seeded in the order they are met."""

    def __init__(self, seed: np.random.SeedSequence) -> None:
        self._seed = seed
        self._live: dict[tuple[str, int], tuple[_RngAdapter, Any]] = {}

    def reseed(self, seed: np.random.SeedSequence) -> None:
        """Restart every generator, in place, as if these streams had been made with `seed`."""
        self._seed = seed
        self._seed_from(0)

    def states(self) -> list[Any]:
        return [kind.save(generator) for kind, generator in self._live.values()]

    @contextlib.contextmanager
    def borrowed(self, seed: np.random.SeedSequence) -> Iterator[None]:
        """Reseed for the length of the block, then carry on as if it had not happened."""
        own_seed = self._seed
        saved = [(kind, generator, kind.save(generator)) for kind, generator in self._live.values()]
        try:
            self.reseed(seed)
            yield
        finally:
            self._seed = own_seed
            for kind, generator, state in saved:
                kind.restore(generator, state)
            self._seed_from(len(saved))

    def _seed_from(self, first: int) -> None:
        for index, (kind, generator) in list(enumerate(self._live.values()))[first:]:
            key = (*self._seed.spawn_key, _BRANCH, index)
            kind.seed(generator, np.random.SeedSequence(self._seed.entropy, spawn_key=key))

    def _generator(self, original: tuple[str, int], kind: _RngAdapter, detail: Any) -> Any:
        if original not in self._live:
            self._live[original] = kind, kind.new(detail)
            self._seed_from(len(self._live) - 1)
        return self._live[original][1]


def _carried(walk: DumpContext, generator: Any, kind: str, detail: Any, anchor: object = None) -> tuple[Any, ...]:
    number = token(generator if anchor is None else anchor)
    if walk.hashing:
        return nothing, (number,)
    return _arrive, ((this_process(), number), kind, detail, _KINDS[kind].save(generator))


def _arrive(original: tuple[str, int], kind_name: str, detail: Any, state: Any) -> Any:
    kind, rngs = _KINDS[kind_name], load_context.get().rngs
    if rngs is not None:
        return rngs._generator(original, kind, detail)
    generator = kind.new(detail)
    kind.restore(generator, state)
    return generator


def reduce_generator(walk: DumpContext, generator: np.random.Generator) -> Reduction:
    return type(generator), (generator.bit_generator,), getattr(generator, "__dict__", None)


def global_bits() -> Any:
    return np.random.mtrand._rand._bit_generator


def reduce_bit_generator(walk: DumpContext, bits: Any) -> Reduction:
    if bits is global_bits():
        return global_bits, ()
    # NumPy's generators can't be weakly referenced, but each has a lock of its own that can.
    return _carried(walk, bits, "bits", type(bits), anchor=bits.lock)


def reduce_space(walk: DumpContext, space: Any) -> Reduction:
    """A Gymnasium space makes its generator on first use, from the system's entropy, which no seed could repeat."""
    reduction = reduce_instance(walk, space)
    state = reduction[2] if len(reduction) > 2 else None
    if type(state) is not dict or state.get("_np_random", True) is not None:
        return reduction
    generator = Call(_stream_if_any, (this_process(), token(space)))
    return *reduction[:2], state | {"_np_random": generator}, *reduction[3:]


def _stream_if_any(original: tuple[str, int]) -> Any:
    rngs = load_context.get().rngs
    return rngs and np.random.Generator(rngs._generator(original, _KINDS["bits"], np.random.PCG64))


def reduce_random_state(walk: DumpContext, generator: Any) -> Reduction:
    if generator is np.random.mtrand._rand:
        return getattr, (np.random.mtrand, "_rand")
    bits = generator._bit_generator
    function, args = _carried(walk, generator, "state", type(bits), anchor=bits.lock)
    if walk.hashing:
        return function, args
    (process, number), *rest = args
    return function, ((f"{process}/legacy", number), *rest)  # Not to be taken for the bit generator inside it.


def reduce_python_random(walk: DumpContext, generator: random.Random) -> Reduction:
    if generator is random._inst:  # type: ignore[attr-defined]
        return getattr, (random, "_inst")
    if isinstance(generator, random.SystemRandom):
        return type(generator), ()
    attributes = {name: value for name, value in vars(generator).items() if name != "gauss_next"}
    return *_carried(walk, generator, "python", type(generator)), attributes, None, None, _set_attributes


def _set_attributes(generator: object, attributes: dict[str, Any]) -> None:
    vars(generator).update(attributes)


def reduce_tensorflow_generator(walk: DumpContext, generator: Any) -> Reduction:
    module = sys.modules["tensorflow.python.ops.stateful_random_ops"]
    if generator is module.global_generator:
        return module.get_global_generator, ()
    return _carried(walk, generator, "tensorflow", generator.algorithm)


def reduce_seed_generator(walk: DumpContext, generator: Any) -> Reduction:
    return _carried(walk, generator, "keras", (generator.name, generator._initial_seed))


def reduce_torch_generator(walk: DumpContext, generator: Any) -> Reduction:
    torch = sys.modules["torch"]
    if generator is torch.default_generator:
        return getattr, (torch, "default_generator")
    return _carried(walk, generator, "torch", str(generator.device))
