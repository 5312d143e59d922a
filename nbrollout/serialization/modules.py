"""Tells which modules can be imported, which are the user's, and which were reloaded.
Runs in the notebook and in workers.
"""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from nbrollout.platform.ipython import shell
from nbrollout.serialization.identity import token
from nbrollout.serialization.introspection import attribute, module_name, namespace_of, qualified_name

TENSORFLOW = frozenset({"tensorflow", "keras", "tf_keras", "tensorflow_probability"})

_lock = threading.RLock()
# The names of the user modules, after the state of `sys.modules` for which they hold.
_user_module_names: tuple[object, list[str]] = None, []
_versions: dict[str, tuple[object, float | None]] = {}  # Each user module's last seen spec and %autoreload time.
_reloads: dict[str, int] = {}  # The reloads that the user made in this process, numbered in order.
_repeated: dict[tuple[str, str], int] = {}  # The number of the last reload repeated here, by sender and module.


def package_of(name: str) -> str:
    return name.partition(".")[0]


def location_of(name: str) -> str | None:
    namespace = namespace_of(sys.modules.get(name))
    location = namespace.get("__file__")
    spec = namespace.get("__spec__")
    if location is None and spec is not None and attribute(spec, "origin") not in ("built-in", "frozen"):
        location = f"<{name}>"  # An import hook can make a module that has no file.
        with contextlib.suppress(Exception):
            location = next(iter(namespace["__path__"]))
    return location if issubclass(type(location), str) else None


@functools.cache
def is_user_location(location: str) -> bool:
    parts = set(os.path.normcase(location).split(os.sep))
    standard = os.path.dirname(os.__file__) + os.sep
    return not (parts & {"site-packages", "dist-packages"} or location.startswith(standard))


def is_user_module(name: str) -> bool:
    """Whether the module is the user's own: not the standard library, site-packages, nbrollout or the notebook."""
    package = package_of(name)
    if package in ("__main__", "__mp_main__", "nbrollout") or package in sys.stdlib_module_names:
        return False
    location = location_of(package)
    return location is not None and is_user_location(location)


def local_modules() -> dict[str, ModuleType]:
    """The user modules that are imported in this process, by name."""
    global _user_module_names
    modules = sys.modules
    try:
        # An import changes the length or the last key, which are far cheaper to check than every module.
        state: object = len(modules), next(reversed(modules))
    except RuntimeError:  # Another thread is importing.
        state = object()
    if state != _user_module_names[0]:
        names = [name for name in list(modules) if type(name) is str]
        packages = set(filter(is_user_module, set(map(package_of, names))))
        _user_module_names = state, [name for name in names if package_of(name) in packages]
    found = {}
    for name in _user_module_names[1]:
        module = modules.get(name)
        if module is not None and namespace_of(module):
            found[name] = module
    return found


def find_spec(finders: Iterable[Any], name: str, path: Sequence[str] | None = None) -> tuple[object, Any]:
    """The first of `finders` that finds the module, and its spec; or two Nones."""
    for finder in finders:
        with contextlib.suppress(Exception):
            if (spec := finder.find_spec(name, path)) is not None:
                return finder, spec
    return None, None


def is_importable(name: object) -> bool:
    """Whether `import name` would give a worker the module that has this name here."""
    if type(name) is not str or name in ("__main__", "__mp_main__") or name not in sys.modules:
        return False
    package = package_of(name)
    if package == "nbrollout" or package in sys.stdlib_module_names:
        return True
    location = location_of(package)
    if location is None:
        return attribute(sys.modules.get(package), "__spec__") is not None
    return not is_user_location(location) or _has_finder(package, location)


@functools.cache
def _has_finder(package: str, location: str) -> bool:
    """False for a module that was loaded straight from a path. `location` only serves as a part of the cache's key."""
    return find_spec(list(sys.meta_path), package)[1] is not None


def is_found_by_name(obj: object) -> bool:
    """Whether a worker can look this class or function up by its module and name."""
    module = module_name(obj)
    if not is_importable(module):
        return False
    found: object = sys.modules[module]
    for part in qualified_name(obj).split("."):
        found = attribute(found, part)
    return found is obj and not is_disguised_patch(obj)


def is_disguised_patch(obj: object) -> bool:
    """Whether it is a function of the user's that has another module's name only from `functools.wraps`."""
    if type(obj) is not FunctionType:
        return False
    home = str(obj.__globals__.get("__name__"))
    if home == module_name(obj):
        return False
    return home == "__main__" or (is_user_module(home) and not is_user_module(module_name(obj)))


def _modules_held_by(name: str) -> Iterator[str]:
    for value in list(namespace_of(sys.modules.get(name)).values()):
        kind = type(value)
        if issubclass(kind, ModuleType):
            held = namespace_of(value).get("__name__")
        else:
            held = module_name(value if issubclass(kind, type | FunctionType) else kind)
        if held and type(held) is str:
            yield held


def would_import_tensorflow(names: Iterable[str]) -> bool:
    """Whether importing these modules would import TensorFlow. Only the imports of user modules are followed."""
    pending = set(names)
    seen = set()
    while pending:
        name = pending.pop()
        seen.add(name)
        package = package_of(name)
        if package in TENSORFLOW:
            return True
        if package in ("__main__", "nbrollout") or package in sys.stdlib_module_names:
            continue
        held = {*_modules_held_by(name), name.rpartition(".")[0] or name}
        pending |= {other for other in held - seen if is_user_module(other) or package_of(other) in TENSORFLOW}
    return False


def _autoreload_times() -> dict[str, float]:
    """The file times that %autoreload has acted on. It may patch functions in place and leave `__spec__` alone."""
    if "IPython.extensions.autoreload" not in sys.modules or shell() is None:
        return {}
    magics = shell().magics_manager.registry.get("AutoreloadMagics")
    return getattr(getattr(magics, "_reloader", None), "modules_mtimes", {})


def reloads() -> tuple[tuple[str, int], ...]:
    """The user's modules that were reloaded since they were first seen here, oldest reload first."""
    with _lock:
        times = _autoreload_times()
        changed = set()
        for name, module in local_modules().items():
            spec = namespace_of(module).get("__spec__")
            time = times.get(name)
            old_spec, old_time = _versions.get(name, (spec, time))
            if spec is not old_spec or (old_time is not None and time != old_time):
                changed.add(name)
            _versions[name] = spec, time
        if changed:
            # A reload moves a module to the end of sys.modules, so that gives the order of the reloads.
            for name in filter(changed.__contains__, list(sys.modules)):
                number = max(_reloads.values(), default=0) + 1
                _reloads.pop(name, None)
                _reloads[name] = number
        return tuple(_reloads.items())


def version_of(name: str) -> object:
    """A value that changes whenever the module is reloaded."""
    spec = namespace_of(sys.modules.get(name)).get("__spec__")
    return token(spec), _autoreload_times().get(name)


def repeat_reloads(sender: str, reloaded: Iterable[tuple[str, int]]) -> None:
    """Repeat the sender's reloads for the modules that are imported here. Imports nothing new."""
    with _lock:
        due = [(name, number) for name, number in reloaded if _repeated.get((sender, name), 0) < number]
        stale = {name for name, _ in due if name in sys.modules}
        if stale:
            importlib.invalidate_caches()
        for name, number in due:
            if name in stale:
                importlib.reload(sys.modules[name])
                _versions.pop(name, None)  # Otherwise the next reply would ask the sender to reload the module in turn.
            _repeated[sender, name] = number
