"""Gives a worker the import hooks that the notebook added to `sys.meta_path`."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nbrollout.errors import TransferError
from nbrollout.serialization.introspection import attribute, module_name
from nbrollout.serialization.modules import find_spec, local_modules, package_of

_ADVICE = (
    "Put the module's folder on sys.path before making the pool or executor, install it with pip, "
    "or move what you need from it into a cell."
)

# The last result of `finders_needed`, after the finders and packages for which it holds.
_cache: tuple[object, dict[str, object]] = None, {}


def finders_needed(imports: Iterable[str]) -> dict[str, object]:
    """The added finder for each user package, and each package in `imports`, that the default finders wouldn't find."""
    global _cache
    finders = list(sys.meta_path)
    missing = {package_of(name) for name in imports if name and package_of(name) not in sys.modules}
    packages = missing | set(map(package_of, local_modules()))
    state = list(map(id, finders)), packages
    if state != _cache[0]:
        # A worker has the finders that were installed while Python started. Their modules come before `site` in
        # sys.modules, because `site` runs the .pth files and a module moves to the end when its import finishes.
        order = list(sys.modules)
        startup_modules = set(order[: order.index("site")] if "site" in order else ["_frozen_importlib_external"])
        default_finders = [each for each in finders if module_name(each) in startup_modules - {"__main__"}]
        found = _found_only_by_hooks(packages, finders, default_finders)
        _cache = state, found
    return _cache[1]


def _found_only_by_hooks(
    packages: set[str], finders: Sequence[object], default_finders: Sequence[object]
) -> dict[str, object]:
    """The finder of each package that the default finders would miss, or would find in another place."""
    found = {}
    if len(default_finders) < len(finders):
        for package in packages:
            finder, spec = find_spec(finders, package)
            default_spec = find_spec(default_finders, package)[1]
            if spec is not None and (
                default_spec is None or attribute(default_spec, "origin") != attribute(spec, "origin")
            ):
                found[package] = finder
    return found


class _NotebookFinder:
    """A worker's finder, which passes the imports of some packages on to copies of the notebook's finders."""

    def __init__(self) -> None:
        self.openers: dict[str, Callable[[], Any] | None] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (package := package_of(name)) not in self.openers:
            return None
        # The entry is removed for the duration, because the finder may itself ask sys.meta_path for this name.
        opener = self.openers.pop(package)
        spec = None
        try:
            with contextlib.suppress(Exception):
                spec = opener().find_spec(name, path, target) if opener else None
        finally:
            self.openers[package] = opener
        if spec is not None and spec.has_location and not os.path.exists(spec.origin):
            others = [each for each in sys.meta_path if each is not self]
            return find_spec(others, name, path)[1] or spec  # A Ray node has a copy of the file in another place.
        return spec


_notebook_finder = _NotebookFinder()


def install(openers: dict[str, Callable[[], Any] | None]) -> None:
    """Use the notebook's finders here. An opener loads the finder of a package, or is None if that couldn't be sent."""
    if openers:
        _notebook_finder.openers |= openers
        if not any(each is _notebook_finder for each in sys.meta_path):
            sys.meta_path.insert(0, _notebook_finder)


def is_from_hook(error: BaseException) -> bool:
    """Whether this is the failed import of a module that the notebook has through an import hook."""
    return issubclass(type(error), ModuleNotFoundError) and attribute(error, "name") in _notebook_finder.openers


def not_found(error: Any, what: str) -> TransferError:
    """The error to raise when `what` needs a module that the worker can't import."""
    if is_from_hook(error):
        cause = "The notebook found it through an import hook on sys.meta_path, which doesn't work in the worker."
    else:
        cause = "A worker has the sys.path that the notebook had when the workers were made."
    return TransferError(f"Can't send {what}: the module {error.name!r} can't be imported there. {cause} {_ADVICE}")
