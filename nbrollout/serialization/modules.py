"""Which modules a worker can import, which are the user's own, and which of those were reloaded."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from nbrollout.serialization.cell_source import shell
from nbrollout.serialization.identity import token
from nbrollout.serialization.introspection import attribute, module_name, namespace_of, qualified_name

TENSORFLOW = frozenset({"tensorflow", "keras", "tf_keras", "tensorflow_probability"})

_lock = threading.RLock()
_listing: tuple[object, list[str]] = None, []
_versions: dict[str, tuple[object, float | None]] = {}
_reloads: dict[str, int] = {}  # Made here by the user, numbered in order.
_followed: dict[tuple[str, str], int] = {}  # Made elsewhere and repeated here, by sender and module.
_findable: dict[tuple[str, str], bool] = {}


def package_of(name: str) -> str:
    return name.partition(".")[0]


def _location(name: str) -> str | None:
    namespace = namespace_of(sys.modules.get(name))
    location, spec = namespace.get("__file__"), namespace.get("__spec__")
    if location is None and spec is not None and attribute(spec, "origin") not in ("built-in", "frozen"):
        location = f"<{name}>"  # An import hook can make a module that has no file.
        with contextlib.suppress(Exception):
            location = next(iter(namespace["__path__"]))
    return location if issubclass(type(location), str) else None


@functools.cache
def _is_users(location: str) -> bool:
    parts = set(os.path.normcase(location).split(os.sep))
    standard = os.path.dirname(os.__file__) + os.sep
    return not (parts & {"site-packages", "dist-packages"} or location.startswith(standard))


def is_local(name: str) -> bool:
    package = package_of(name)
    if package in ("__main__", "__mp_main__", "nbrollout") or package in sys.stdlib_module_names:
        return False
    location = _location(package)
    return location is not None and _is_users(location)


def is_installed(name: str) -> bool:
    """Whether pip put this local module where it is, as `pip install --target` does."""
    package = package_of(name)
    return _is_recorded(package, _location(package) or "")


@functools.cache
def _is_recorded(package: str, location: str) -> bool:
    with contextlib.suppress(OSError, ValueError, IndexError):
        path = Path(location)
        folder = path.parents[path.stem == "__init__"]
        starts = f"{package}/", f"{package}."
        for record in folder.glob("*.dist-info/RECORD"):
            if any(line.startswith(starts) and ".pth," not in line for line in record.read_text("utf-8").splitlines()):
                return True
    return False


def local_modules() -> dict[str, ModuleType]:
    """The imported modules that are the user's own: not the standard library, an installed package or nbrollout."""
    global _listing
    modules = sys.modules
    try:
        state: object = len(modules), next(reversed(modules))
    except RuntimeError:  # Another thread is importing.
        state = object()
    if state != _listing[0]:
        names = [name for name in list(modules) if type(name) is str]
        packages = set(filter(is_local, set(map(package_of, names))))
        _listing = state, [name for name in names if package_of(name) in packages]
    return {name: module for name in _listing[1] if namespace_of(module := modules.get(name))}  # type: ignore[misc]


def find_spec(finders: Iterable[Any], name: str, path: Any = None) -> tuple[Any, Any]:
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
    location = _location(package)
    if location is None:
        return attribute(sys.modules.get(package), "__spec__") is not None
    if not _is_users(location):
        return True
    if (package, location) not in _findable:  # It may have been loaded straight from a file.
        _findable[package, location] = find_spec(list(sys.meta_path), package)[1] is not None
    return _findable[package, location]


def goes_by_name(obj: Any) -> bool:
    """Whether a worker can look this class or function up by its module and name."""
    module = module_name(obj)
    if not is_importable(module):
        return False
    found: Any = sys.modules[module]
    for part in qualified_name(obj).split("."):
        found = attribute(found, part)
    return found is obj


def _modules_held_by(name: str) -> Iterator[str]:
    for value in list(namespace_of(sys.modules.get(name)).values()):
        kind = type(value)
        if issubclass(kind, ModuleType):
            held = namespace_of(value).get("__name__")
        else:
            held = module_name(value if issubclass(kind, type | FunctionType) else kind)
        if held and type(held) is str:
            yield held


def lead_to_tensorflow(names: Iterable[str]) -> bool:
    """Whether importing these modules would import TensorFlow. Only the user's own are followed to any depth."""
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
        pending |= {other for other in held - seen if is_local(other) or package_of(other) in TENSORFLOW}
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
            spec, time = namespace_of(module).get("__spec__"), times.get(name)
            old_spec, old_time = _versions.get(name, (spec, time))
            if spec is not old_spec or (old_time is not None and time != old_time):
                changed.add(name)
            _versions[name] = spec, time
        # A reload moves a module to the end of sys.modules, which so keeps their order.
        for name in filter(changed.__contains__, list(sys.modules) if changed else ()):
            number = max(_reloads.values(), default=0) + 1
            _reloads.pop(name, None)
            _reloads[name] = number
        return tuple(_reloads.items())


def version_of(name: str) -> object:
    """Something that is different after the module was loaded again."""
    spec = namespace_of(sys.modules.get(name)).get("__spec__")
    return token(spec), _autoreload_times().get(name)


def follow_reloads(sender: str, made: Iterable[tuple[str, int]]) -> None:
    """Repeat the sender's reloads for the modules that are imported here. Imports nothing new."""
    with _lock:
        due = [(name, number) for name, number in made if _followed.get((sender, name), 0) < number]
        stale = {name for name, _ in due if name in sys.modules}
        if stale:
            importlib.invalidate_caches()
        for name, number in due:
            if name in stale:
                importlib.reload(sys.modules[name])
                _versions.pop(name, None)  # Or a reply would ask the sender to reload in turn.
            _followed[sender, name] = number
