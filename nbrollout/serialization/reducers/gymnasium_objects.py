"""Gymnasium's registry, its specs, and envs that pickle as their constructor's arguments."""

import importlib
import re
import sys
from typing import Any

import numpy as np

from nbrollout.errors import TransferError
from nbrollout.serialization.context import Call, DumpContext, NotSerializable, Reduction, load_context, staged
from nbrollout.serialization.introspection import attribute
from nbrollout.serialization.modules import is_importable, package_of
from nbrollout.serialization.reducers.native_handles import handles_of
from nbrollout.serialization.reducers.stdlib import reduce_instance

_VERSION = re.compile(r"-v\d*$")
_SHORTEST_FRAGMENT = 3

_received_ids: set[str] = set()
_received_wrappers: set[str] = set()


def registrations(walk: DumpContext, done: set[str]) -> tuple[Call, ...]:
    """The steps that register every env which the strings met so far could name, other than those `done`."""
    registry = getattr(sys.modules.get("gymnasium.envs.registration"), "registry", None)
    if not registry:
        return ()
    ids = walk.strings & registry.keys()
    if walk.makes_envs:  # The id may lack its version, or be put together as in f"ALE/{game}-v5".
        pieces = {piece for text in walk.strings if len(text) < 100 for piece in re.split(r"\{.*?\}|%[sd]|:", text)}
        pieces = {piece for piece in pieces if len(_VERSION.sub("", piece)) >= _SHORTEST_FRAGMENT}
        starts, ends = tuple(pieces), tuple(filter(_VERSION.search, pieces))
        ids |= {env_id for env_id in registry if env_id.startswith(starts) or env_id.endswith(ends)}
    ids -= done | _received_ids
    done |= ids
    # A guess must not stop the whole object from travelling.
    ids = {each for each in ids if each in walk.strings or _can_travel(walk, registry[each])}
    return tuple(Call(_register, {each: registry[each]}, _registrar(registry[each])) for each in sorted(ids))


def _can_travel(walk: DumpContext, spec: Any) -> bool:
    return _registrar(spec) is not None or walk.trouble_with(spec, None) is None


def _registrar(spec: Any) -> str | None:
    """The package that may register `spec` itself when imported, and would warn if it found the id taken."""
    package = package_of(spec.entry_point.partition(":")[0]) if isinstance(spec.entry_point, str) else None
    return package if is_importable(package) else None


def _register(specs: dict[str, Any], registrar: str | None) -> None:
    from gymnasium import registry

    this = load_context.get()
    if this.at_home:
        return
    if registrar:
        importlib.import_module(registrar)
    for env_id, spec in specs.items():
        if this.refill or env_id not in _received_ids:
            registry[env_id] = spec
        _received_ids.add(env_id)


def _resolved(walk: DumpContext, entry_point: Any) -> Any:
    """The object that "module:name" stands for, if a worker couldn't look it up."""
    if not isinstance(entry_point, str):
        return entry_point
    module, _, name = entry_point.partition(":")
    if module in sys.modules and not is_importable(module):
        found = attribute(sys.modules[module], name)
        return entry_point if found is None else found
    walk.modules.add(module)
    return entry_point


def reduce_spec(walk: DumpContext, spec: Any) -> Reduction:
    state = dict(vars(spec))
    for name in ("entry_point", "vector_entry_point"):
        state[name] = _resolved(walk, state.get(name))
    return object.__new__, (type(spec),), state


def reduce_wrapper_spec(walk: DumpContext, spec: Any) -> Reduction:
    wrapper = _resolved(walk, spec.entry_point)
    if isinstance(wrapper, str) or not spec.entry_point.startswith("__main__:"):
        return reduce_instance(walk, spec)
    # Gymnasium takes a wrapper's entry point only as a string.
    return staged(type(spec), (spec.name, spec.entry_point, spec.kwargs), Call(_publish, spec.entry_point, wrapper))


def _publish(entry_point: str, wrapper: type) -> None:
    main, name = sys.modules["__main__"], entry_point.partition(":")[2]
    if not load_context.get().at_home and (name in _received_wrappers or not hasattr(main, name)):
        setattr(main, name, wrapper)
        _received_wrappers.add(name)


def reduce_renderer(walk: DumpContext, renderer: Any) -> Reduction:
    """MuJoCo's renderer opens its windows and contexts again when it needs them."""
    return object.__new__, (type(renderer),), vars(renderer) | {"viewer": None, "_viewers": {}}


def reduce_surface(walk: DumpContext, surface: Any) -> Reduction:
    """An env that has been drawn once keeps its pygame canvas."""
    pygame = sys.modules["pygame"]
    if surface is pygame.display.get_surface():
        raise NotSerializable("a pygame window", 'Make the env with render_mode="rgb_array", or with none.')
    layout = "RGBA" if surface.get_flags() & pygame.SRCALPHA else "RGB"
    pixels = pygame.image.tobytes(surface, layout)
    return _new_surface, (pixels, surface.get_size(), layout, surface.get_colorkey(), pygame.font.get_init())


def _new_surface(pixels: bytes, size: tuple[int, int], layout: Any, key: Any, with_fonts: bool) -> Any:
    import pygame

    if with_fonts:  # Envs start pygame only when they find no canvas.
        pygame.font.init()
    surface = pygame.image.frombytes(pixels, size, layout)
    surface.set_colorkey(key)
    return surface


def reduce_clock(walk: DumpContext, clock: object) -> Reduction:
    return _new_clock, ()


def _new_clock() -> Any:
    import pygame

    return pygame.time.Clock()


def reduce_ezpickle(walk: DumpContext, env: Any) -> Reduction:
    """Run the constructor, for the simulator that it makes; then copy every attribute that can travel."""
    cls = type(env)
    if cls.__getstate__.__qualname__ != "EzPickle.__getstate__" or "_ezpickle_args" not in vars(env):
        return reduce_instance(walk, env)
    attributes, refused = {}, {}
    handles = handles_of(env)  # The constructor opens the copy's own.
    for name, value in vars(env).items():
        if name in handles and handles[name][1]:
            continue
        trouble = walk.trouble_with(value, env)
        if trouble is None:
            attributes[name] = value
        elif isinstance(trouble, NotSerializable):
            refused[name] = f"it is or holds {trouble.what}. {trouble.advice}"
    return staged(
        object.__new__,
        (cls,),
        Call(_construct, env, env._ezpickle_args, env._ezpickle_kwargs),
        Call(_overlay, env, attributes, refused),
    )


def _construct(env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # The arguments are those of whichever class called EzPickle.__init__, which a subclass need not take.
    errors = []
    for cls in type(env).__mro__:
        if "__init__" in vars(cls) and hasattr(cls, "__setstate__") and cls.__name__ != "EzPickle":
            try:
                return vars(cls)["__init__"](env, *args, **kwargs)
            except TypeError as error:
                errors.append(error)
    if errors:
        raise errors[0]


def _overlay(env: Any, attributes: dict[str, Any], refused: dict[str, str]) -> None:
    own = vars(env)
    for name, reason in refused.items():
        if own.get(name) is None:
            raise TransferError(f"Can't send {type(env).__name__} → {name}: {reason}")
    kept_simulator = any(name not in attributes for name in own)
    for name, value in attributes.items():
        old = own.get(name)
        is_view = kept_simulator and isinstance(old, np.ndarray) and old.base is not None and old.flags.writeable
        if is_view and isinstance(value, np.ndarray) and (old.shape, old.dtype) == (value.shape, value.dtype):  # type: ignore[union-attr]
            old[...] = value  # type: ignore[index]  # It may be the simulator's own memory.
        else:
            own[name] = value
