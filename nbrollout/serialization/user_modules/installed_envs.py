"""Finds what a cell has patched in an installed env's module, and repeats that in a worker.

An installed package's variables aren't sent, since most of them are internal state. But people do set
`lunar_lander.FPS`, add to `frozen_lake.MAPS` or replace `CartPoleEnv.step`, and a worker's import would miss that.
"""

import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import numpy as np

from nbrollout.serialization.context import Call, DumpContext
from nbrollout.serialization.introspection import class_attribute, class_variables, module_name, mro, namespace_of
from nbrollout.serialization.loading import is_loading_in_worker
from nbrollout.serialization.modules import is_importable, is_user_module, package_of
from nbrollout.serialization.user_modules.bindings import bindings_in
from nbrollout.serialization.user_modules.digests import portable_digest
from nbrollout.serialization.user_modules.reachable_code import entry_points_in

_MISSING = object()
_MAX_NUMBERS = 1000  # A computed constant is sent even if it isn't patched, so it must be small.
_METHODS = ("reset", "step")  # A class with both of these counts as an env.

_ever_patched: dict[str, set[str]] = {}
"""Every path that the notebook has patched, by module. A worker must be told when such a patch is undone."""
_originals: dict[tuple[str, str], object] = {}
"""In a worker, what the import gave for each variable that is patched."""


def patch_steps(context: DumpContext) -> tuple[Call, ...]:
    """The loading steps for the modules of the envs that have been met so far. Each module is handled only once."""
    steps = []
    named = [*context.modules, *(module for module, _ in entry_points_in(context.strings))]
    loaded = [name for name in named if name in sys.modules]
    for module in sorted({each for name in loaded for each in _env_modules(name)} - context.env_modules):
        context.env_modules.add(module)
        patches = dict(_patches_in(module))
        known = _ever_patched.setdefault(module, set())
        known.update(patches)
        if known:
            steps.append(Call(_apply, module, patches, sorted(known - patches.keys())))
    return tuple(steps)


@functools.cache
def _env_modules(name: str) -> frozenset[str]:
    """The installed modules that define the env classes of this module, and their bases."""
    if not _is_installed(name):
        return frozenset()
    return frozenset(filter(_is_installed, [module_name(base) for cls in _env_classes(name) for base in mro(cls)]))


def _is_installed(name: str) -> bool:
    package = package_of(name)
    is_ours_or_pythons = package in ("__main__", "nbrollout") or package in sys.stdlib_module_names
    return not is_ours_or_pythons and is_importable(name) and not is_user_module(name)


def _env_classes(module: str) -> list[type]:
    values = list(namespace_of(sys.modules.get(module)).values())
    classes = [each for each in values if issubclass(type(each), type) and module_name(each) == module]
    return [each for each in classes if all(type(class_attribute(each, name)) is FunctionType for name in _METHODS)]


def _patches_in(module: str) -> Iterator[tuple[str, object]]:
    """The path and value of each function of the user's, and of each constant that may differ from the source's."""
    namespace = namespace_of(sys.modules.get(module))
    bindings = bindings_in(namespace.get("__file__"))
    scopes: dict[str, Mapping[str, object]] = {"": namespace}
    scopes |= {f"{cls.__name__}.": class_variables(cls) for cls in _env_classes(module) if cls.__name__ in namespace}
    for prefix, variables in scopes.items():
        for name, value in list(variables.items()):
            path = f"{prefix}{name}"
            if path in bindings.literals:
                may_differ = repr(value) != repr(bindings.literals[path])
            else:  # The source computes it, as from `np.pi`, so only running it again could tell. Sending is cheaper.
                may_differ = path in bindings.settings and path not in bindings.per_process and _is_numeric(value)
            if may_differ or _is_users_code(value):
                yield path, value


def _is_numeric(value: Any, depth: int = 3) -> bool:
    """Whether it is a few numbers. Text doesn't count, since it is often a path, which may differ on a Ray node."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype.kind in "biuf" and value.size <= _MAX_NUMBERS
    if kind in (tuple, list, dict):
        parts = value.values() if kind is dict else value
        has_plain_keys = kind is not dict or all(type(key) in (str, int) for key in value)
        is_small = depth > 0 and 0 < len(value) <= _MAX_NUMBERS
        return is_small and has_plain_keys and all(_is_numeric(part, depth - 1) for part in parts)
    return kind in (int, float, bool) or issubclass(kind, np.number)


def _is_users_code(value: object) -> bool:
    if type(value) is staticmethod or type(value) is classmethod:
        value = value.__func__
    elif type(value) is property:
        value = value.fget
    # `functools.wraps` gives a patch the module's name, but not its globals.
    home = str(value.__globals__.get("__name__")) if type(value) is FunctionType else None
    return home is not None and (home == "__main__" or is_user_module(home))


def _apply(module: str, patches: dict[str, object], undone: list[str]) -> None:
    """Set the patched variables in a worker, and put back the originals of those in `undone`."""
    if not is_loading_in_worker():
        return
    for path in [*patches, *undone]:
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        original = _originals.setdefault((module, path), vars(owner).get(name, _MISSING))
        value = patches.get(path, original)
        if _is_numeric(value) and portable_digest(value, module) == portable_digest(vars(owner).get(name), module):
            continue  # The values are equal, and other code may hold the object that is already there.
        if value is not _MISSING:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)
