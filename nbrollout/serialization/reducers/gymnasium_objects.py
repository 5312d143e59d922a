"""Reducers for Gymnasium's registry and specs, and for envs that hold a simulator.
Runs in the notebook and in workers.
"""

import importlib
import re
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from nbrollout.errors import TransferError
from nbrollout.serialization.context import Call, DumpContext, NotSerializable, Reduction, build_then, call_by_name
from nbrollout.serialization.introspection import attribute
from nbrollout.serialization.loading import load_context
from nbrollout.serialization.modules import is_importable, package_of
from nbrollout.serialization.reducers.native_handles import handles_of
from nbrollout.serialization.reducers.stdlib import reduce_instance

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec, WrapperSpec

_VERSION = re.compile(r"-v\d*$")
# A shorter string would match the start of too many ids to be taken for a part of one.
_SHORTEST_FRAGMENT = 3

_received_ids: set[str] = set()
_received_wrappers: set[str] = set()


def _registry() -> dict[str, "EnvSpec"] | None:
    """Gymnasium's registry of envs, or None if Gymnasium isn't imported."""
    return getattr(sys.modules.get("gymnasium.envs.registration"), "registry", None)


def is_env_registry(value: object) -> bool:
    return value is not None and value is _registry()


def registration_steps(context: DumpContext) -> tuple[Call, ...]:
    """The loading steps that register each env which the strings met so far could name. Each id is handled once."""
    if not (registry := _registry()):
        return ()
    ids = context.strings & registry.keys()
    if context.makes_envs:  # The id may lack its version, or be put together as in f"ALE/{game}-v5".
        fragments = {
            fragment for text in context.strings if len(text) < 100 for fragment in re.split(r"\{.*?\}|%[sd]|:", text)
        }
        fragments = {fragment for fragment in fragments if len(_VERSION.sub("", fragment)) >= _SHORTEST_FRAGMENT}
        starts = tuple(fragments)
        ends = tuple(filter(_VERSION.search, fragments))
        ids |= {env_id for env_id in registry if env_id.startswith(starts) or env_id.endswith(ends)}
    ids -= context.env_ids | _received_ids
    context.env_ids |= ids
    # An id that was only guessed is dropped if its spec can't be sent, so that a wrong guess causes no error.
    ids = {each for each in ids if each in context.strings or _can_be_sent(context, registry[each])}
    return tuple(Call(_register, {each: registry[each]}, _registering_package(registry[each])) for each in sorted(ids))


def _can_be_sent(context: DumpContext, spec: "EnvSpec") -> bool:
    return _registering_package(spec) is not None or context.pickling_error(spec) is None


def _registering_package(spec: "EnvSpec") -> str | None:
    """The package that may register `spec` itself when imported, and would warn if it found the id taken."""
    package = package_of(spec.entry_point.partition(":")[0]) if isinstance(spec.entry_point, str) else None
    return package if is_importable(package) else None


def _register(specs: dict[str, "EnvSpec"], package: str | None) -> None:
    from gymnasium import registry

    context = load_context.get()
    if context.same_process:
        return
    if package:
        importlib.import_module(package)
    for env_id, spec in specs.items():
        if context.refill or env_id not in _received_ids:
            registry[env_id] = spec
        _received_ids.add(env_id)


def _resolved(context: DumpContext, entry_point: object) -> object:
    """The object that a "module:name" entry point names, if a worker couldn't import it. Otherwise, the entry point."""
    if not isinstance(entry_point, str):
        return entry_point
    module, _, name = entry_point.partition(":")
    if module in sys.modules and not is_importable(module):
        found = attribute(sys.modules[module], name)
        return entry_point if found is None else found
    context.modules.add(module)
    context.strings.add(entry_point)  # The variables that this entry point's code reads are then sent too.
    return entry_point


def reduce_spec(context: DumpContext, spec: "EnvSpec") -> Reduction:
    state = dict(vars(spec))
    for name in ("entry_point", "vector_entry_point"):
        state[name] = _resolved(context, state.get(name))
    return object.__new__, (type(spec),), state


def reduce_wrapper_spec(context: DumpContext, spec: "WrapperSpec") -> Reduction:
    wrapper = _resolved(context, spec.entry_point)
    if isinstance(wrapper, str) or not spec.entry_point.startswith("__main__:"):
        return reduce_instance(context, spec)
    # Gymnasium takes a wrapper's entry point only as a string, so the class must be put where the string points.
    return build_then(
        type(spec), (spec.name, spec.entry_point, spec.kwargs), Call(_add_to_main, spec.entry_point, wrapper)
    )


def _add_to_main(entry_point: str, wrapper: type) -> None:
    main = sys.modules["__main__"]
    name = entry_point.partition(":")[2]
    if not load_context.get().same_process and (name in _received_wrappers or not hasattr(main, name)):
        setattr(main, name, wrapper)
        _received_wrappers.add(name)


def reduce_renderer(context: DumpContext, renderer: object) -> Reduction:
    """Leave out the windows and OpenGL contexts of MuJoCo's renderer, which opens them again when it needs them."""
    return object.__new__, (type(renderer),), vars(renderer) | {"viewer": None, "_viewers": {}}


def reduce_surface(context: DumpContext, surface: Any) -> Reduction:
    """Copy a pygame surface, which an env keeps once it has been rendered."""
    pygame = sys.modules["pygame"]
    if surface is pygame.display.get_surface():
        raise NotSerializable("a pygame window", 'Make the env with render_mode="rgb_array", or with none.')
    layout = "RGBA" if surface.get_flags() & pygame.SRCALPHA else "RGB"
    pixels = pygame.image.tobytes(surface, layout)
    return _new_surface, (pixels, surface.get_size(), layout, surface.get_colorkey(), pygame.font.get_init())


def _new_surface(pixels: bytes, size: tuple[int, int], layout: Any, key: Any, with_fonts: bool) -> object:
    import pygame

    # An env starts pygame only when it has no surface yet, so one that arrives with a surface would have no fonts.
    if with_fonts:
        pygame.font.init()
    surface = pygame.image.frombytes(pixels, size, layout)
    surface.set_colorkey(key)
    return surface


def reduce_clock(context: DumpContext, clock: object) -> Reduction:
    return call_by_name, ("pygame.time:Clock",)


def reduce_ezpickle(context: DumpContext, env: Any) -> Reduction:
    """Run an `EzPickle` env's constructor again to get a simulator, then copy every attribute that can be sent.

    `EzPickle` itself only runs the constructor, which would lose every change made to the env since.
    """
    cls = type(env)
    if cls.__getstate__.__qualname__ != "EzPickle.__getstate__" or "_ezpickle_args" not in vars(env):
        return reduce_instance(context, env)
    attributes = {}
    refused = {}
    handles = handles_of(env)  # These aren't copied, because the constructor opens new ones.
    for name, value in vars(env).items():
        if name in handles:
            continue
        error = context.pickling_error(value, env)
        if error is None:
            attributes[name] = value
        elif isinstance(error, NotSerializable):
            refused[name] = f"it is or holds {error.what}. {error.advice}"
    return build_then(
        object.__new__,
        (cls,),
        Call(_construct, env, env._ezpickle_args, env._ezpickle_kwargs),
        Call(_copy_attributes, env, attributes, refused),
    )


def _construct(env: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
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


def _copy_attributes(env: object, attributes: dict[str, object], refused: dict[str, str]) -> None:
    """Put the sent attributes on a new env. One that was refused is an error, unless the constructor has made it."""
    constructed = vars(env)
    for name, reason in refused.items():
        if constructed.get(name) is None:
            raise TransferError(f"Can't send {type(env).__name__} → {name}: {reason}")
    kept_simulator = any(name not in attributes for name in constructed)
    for name, value in attributes.items():
        old = constructed.get(name)
        is_view = kept_simulator and isinstance(old, np.ndarray) and old.base is not None and old.flags.writeable
        if is_view and isinstance(value, np.ndarray) and (old.shape, old.dtype) == (value.shape, value.dtype):  # type: ignore[union-attr]
            old[...] = value  # type: ignore[index]  # It may be the simulator's own memory.
        else:
            constructed[name] = value
