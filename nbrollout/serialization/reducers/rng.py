"""Reducers for the random generators that an env or a policy holds.

Copied with its state, a generator would give every worker the same numbers, and the same again after each update.
A `RngRegistry` replaces it with a seeded one. An `Executor`'s tasks get streams of their own from
`CopiedGenerators`. A library's global generator becomes the worker's own global one.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import hashlib
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbrollout.serialization.context import Call, DumpContext, Reduction, call_by_name, noop
from nbrollout.serialization.identity import this_process
from nbrollout.serialization.loading import load_context
from nbrollout.serialization.reducers.stdlib import reduce_instance, set_state

_SPAWN_KEY = 0x6E6272  # Keeps these seeds apart from any that the caller spawns from the same seed.
# `GeneratorUses` forgets the oldest generators beyond this many, or a long session would keep growing.
_MAX_COUNTED = 100_000


class _RngAdapter(NamedTuple):
    """How to create, seed, save and restore one kind of generator."""

    new: Callable[[Any], Any]  # Takes the `options` that the kind's reducer sends.
    seed: Callable[[Any, np.random.SeedSequence], object]
    save: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]


def _new_keras_generator(options: tuple[str, object]) -> object:
    # Without a seed, the constructor would draw one from `random`, and so change the numbers that user code gets.
    generator = call_by_name("keras:random.SeedGenerator", (0,), {"name": options[0]})
    generator._initial_seed = options[1]
    return generator


_TENSORFLOW = _RngAdapter(
    new=lambda algorithm: call_by_name("tensorflow:random.Generator.from_seed", (0,), {"alg": algorithm}),
    seed=lambda rng, seed: rng.state.assign(seed.generate_state(rng.state.shape[0], np.uint64).view(np.int64)),
    save=lambda rng: rng.state.numpy(),
    restore=lambda rng, state: rng.state.assign(state),
)
_ADAPTERS = {
    "bit_generator": _RngAdapter(
        new=lambda cls: cls(0),
        seed=lambda rng, seed: rng.__setstate__((type(rng)(seed).state, seed)),
        save=lambda rng: (rng.state, copy.copy(rng.seed_seq)),
        restore=lambda rng, state: rng.__setstate__(state),
    ),
    "random_state": _RngAdapter(
        new=lambda cls: np.random.RandomState(cls(0)),
        seed=lambda rng, seed: rng.set_state(type(rng._bit_generator)(seed).state | {"has_gauss": 0, "gauss": 0.0}),
        save=lambda rng: rng.get_state(legacy=False),
        restore=lambda rng, state: rng.set_state(state),
    ),
    "python": _RngAdapter(
        new=random.Random.__new__,
        seed=lambda rng, seed: random.Random.seed(rng, seed.generate_state(4).tobytes()),
        save=random.Random.getstate,
        restore=random.Random.setstate,
    ),
    "tensorflow": _TENSORFLOW,
    "keras": _TENSORFLOW._replace(
        new=_new_keras_generator,
        seed=lambda rng, seed: rng.state.assign((seed.generate_state(2) >> 2).astype(rng.state.dtype)),
    ),
    "torch": _RngAdapter(
        new=lambda device: call_by_name("torch:Generator", (device,)),
        seed=lambda rng, seed: rng.manual_seed(int(seed.generate_state(1)[0])),
        save=lambda rng: rng.get_state().numpy(),
        restore=lambda rng, state: rng.set_state(sys.modules["torch"].tensor(state)),
    ),
}


class RngRegistry:
    """The generators that replace those in loaded objects: one for each original, seeded in the order of loading."""

    def __init__(self, seed: np.random.SeedSequence) -> None:
        self._seed = seed
        self._generators: dict[tuple[tuple[str, int], str], tuple[_RngAdapter, Any]] = {}

    def reseed(self, seed: np.random.SeedSequence) -> None:
        """Restart every generator in place, as if this registry had been made with `seed`."""
        self._seed = seed
        self._seed_from(0)

    def states(self) -> list[object]:
        return [adapter.save(generator) for adapter, generator in self._generators.values()]

    @contextlib.contextmanager
    def borrowed(self, seed: np.random.SeedSequence) -> Iterator[None]:
        """Reseed for the length of the block, and restore every generator's state afterwards."""
        own_seed = self._seed
        saved = [(adapter, generator, adapter.save(generator)) for adapter, generator in self._generators.values()]
        try:
            self.reseed(seed)
            yield
        finally:
            self._seed = own_seed
            for adapter, generator, state in saved:
                adapter.restore(generator, state)
            self._seed_from(len(saved))

    def _seed_from(self, first: int) -> None:
        for index, (adapter, generator) in list(enumerate(self._generators.values()))[first:]:
            key = (*self._seed.spawn_key, _SPAWN_KEY, index)
            adapter.seed(generator, np.random.SeedSequence(self._seed.entropy, spawn_key=key))

    def replacement(self, original: tuple[str, int], kind: str, options: object) -> Any:
        """The generator for `original`, which is the sender's process id and its token for the generator."""
        if (original, kind) not in self._generators:
            self._generators[original, kind] = _ADAPTERS[kind], _ADAPTERS[kind].new(options)
            self._seed_from(len(self._generators) - 1)
        return self._generators[original, kind][1]


def _reduce(
    context: DumpContext, generator: object, kind: str, options: object, identity: object = None
) -> tuple[Any, ...]:
    """Reduce a generator of one of the kinds in `_ADAPTERS`. A fingerprint holds which one it is, but not its state."""
    number = context.token(generator if identity is None else identity)
    if context.hashing:
        return noop, (number,)
    state = _ADAPTERS[kind].save(generator)
    context.generators[number] = hashlib.sha256(pickle.dumps(state, 4)).digest()
    return _load_generator, ((this_process(), number), kind, options, state)


def _load_generator(original: tuple[str, int], kind: str, options: object, state: object) -> object:
    rngs = load_context.get().rngs
    if rngs is not None:
        return rngs.replacement(original, kind, options)
    generator = _ADAPTERS[kind].new(options)
    _ADAPTERS[kind].restore(generator, state)
    load_context.get().generators[original[1]] = kind, generator
    return generator


class GeneratorUses:
    """Counts, in the notebook, the calls that have been given a copy of each generator since its state last changed."""

    def __init__(self) -> None:
        self._counts: collections.OrderedDict[tuple[int, bytes], int] = collections.OrderedDict()
        self._lock = threading.RLock()

    def take(self, generators: Mapping[int, bytes], calls: int) -> dict[int, int]:
        """Count `calls` more calls for a payload's `generators`, and return how many came before them, by token."""
        earlier = {}
        with self._lock:
            for key in generators.items():
                earlier[key[0]] = self._counts.pop(key, 0)
                self._counts[key] = earlier[key[0]] + calls
            while len(self._counts) > _MAX_COUNTED:
                self._counts.popitem(last=False)
        return earlier


class CopiedGenerators:
    """Reseeds the generators that a loaded payload holds, so that the calls of one task don't all draw the same."""

    def __init__(self, digests: Mapping[int, bytes], loaded: Mapping[int, tuple[str, object]]) -> None:
        self._digests = digests
        self._loaded = loaded

    def start_call(self, earlier: Mapping[int, int], offset: int = 0) -> None:
        """Prepare the generators for one call. `earlier` is the result of `GeneratorUses.take`.

        The first call that gets a generator draws from the state that it was sent with. Each later call gets a seed
        that is made from that state and the call's number.
        """
        for number, (kind, generator) in self._loaded.items():
            call = earlier[number] + offset if number in earlier else 0
            if call:
                seed = np.random.SeedSequence(int.from_bytes(self._digests[number]), spawn_key=(_SPAWN_KEY, call))
                _ADAPTERS[kind].seed(generator, seed)


def is_generator(value: object) -> bool:
    return issubclass(type(value), np.random.Generator | np.random.RandomState | random.Random)


def reduce_generator(context: DumpContext, generator: np.random.Generator) -> Reduction:
    return type(generator), (generator.bit_generator,), getattr(generator, "__dict__", None)


def global_bit_generator() -> Any:
    return np.random.mtrand._rand._bit_generator


def reduce_bit_generator(context: DumpContext, bits: Any) -> Reduction:
    if bits is global_bit_generator():
        return global_bit_generator, ()
    # A token needs a weak reference, which NumPy's generators don't allow. Each has a lock of its own that does.
    return _reduce(context, bits, "bit_generator", type(bits), identity=bits.lock)


def reduce_space(context: DumpContext, space: object) -> Reduction:
    """Give a Gymnasium space that has no generator yet a seeded one, or it would make one that no seed can repeat."""
    reduction = reduce_instance(context, space)
    state = reduction[2] if len(reduction) > 2 else None
    if type(state) is not dict or state.get("_np_random", True) is not None:
        return reduction
    generator = Call(_space_generator, (this_process(), context.token(space)))
    return *reduction[:2], state | {"_np_random": generator}, *reduction[3:]


def _space_generator(original: tuple[str, int]) -> np.random.Generator | None:
    rngs = load_context.get().rngs
    if rngs is None:
        return None
    return np.random.Generator(rngs.replacement(original, "bit_generator", np.random.PCG64))


def reduce_random_state(context: DumpContext, generator: Any) -> Reduction:
    if generator is np.random.mtrand._rand:
        return getattr, (np.random.mtrand, "_rand")
    bits = generator._bit_generator
    return _reduce(context, generator, "random_state", type(bits), identity=bits.lock)


def reduce_python_random(context: DumpContext, generator: random.Random) -> Reduction:
    if generator is random._inst:  # type: ignore[attr-defined]
        return getattr, (random, "_inst")
    if isinstance(generator, random.SystemRandom):
        return type(generator), ()
    attributes = {name: value for name, value in vars(generator).items() if name != "gauss_next"}
    return *_reduce(context, generator, "python", type(generator)), attributes, None, None, set_state


def reduce_tensorflow_generator(context: DumpContext, generator: Any) -> Reduction:
    module = sys.modules["tensorflow.python.ops.stateful_random_ops"]
    if generator is module.global_generator:
        return module.get_global_generator, ()
    return _reduce(context, generator, "tensorflow", generator.algorithm)


def reduce_seed_generator(context: DumpContext, generator: Any) -> Reduction:
    return _reduce(context, generator, "keras", (generator.name, generator._initial_seed))


def reduce_torch_generator(context: DumpContext, generator: Any) -> Reduction:
    torch = sys.modules["torch"]
    if generator is torch.default_generator:
        return getattr, (torch, "default_generator")
    return _reduce(context, generator, "torch", str(generator.device))
