"""Import hooks that were added to `sys.meta_path` after Python started. A worker gets a copy of those it needs."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from typing import Any

from nbrollout.errors import TransferError
from nbrollout.serialization.introspection import attribute, module_name
from nbrollout.serialization.modules import find_spec, local_modules, package_of

_WAY_OUT = (
    "Put the module's folder on sys.path before making the pool or executor, install it with pip, "
    "or move what you need from it into a cell."
)

_needed: tuple[object, dict[str, Any]] = None, {}


def needed(imports: Iterable[str]) -> dict[str, Any]:
    """The added finder behind each package that is imported here, or is in `imports`, and has no other source."""
    global _needed
    finders = list(sys.meta_path)
    missing = {package_of(name) for name in imports if name and package_of(name) not in sys.modules}
    packages = missing | set(map(package_of, local_modules()))
    if (state := (list(map(id, finders)), packages)) != _needed[0]:
        # A module moves to the end of sys.modules when its import ends, and `site` is what runs the .pth files.
        order = list(sys.modules)
        early = set(order[: order.index("site")] if "site" in order else ["_frozen_importlib_external"])
        usual = [each for each in finders if module_name(each) in early - {"__main__"}]
        found = {}
        for package in packages if len(usual) < len(finders) else ():
            finder, spec = find_spec(finders, package)
            usual_spec = find_spec(usual, package)[1]
            if spec is not None and (
                usual_spec is None or attribute(usual_spec, "origin") != attribute(spec, "origin")
            ):
                found[package] = finder
        _needed = state, found
    return _needed[1]


class _Received:
    """Passes the imports of some packages to copies of the notebook's finders."""

    def __init__(self) -> None:
        self.openers: dict[str, Callable[[], Any] | None] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (package := package_of(name)) not in self.openers:
            return None
        opener, spec = self.openers.pop(package), None  # The finder may itself ask the other finders for this name.
        try:
            with contextlib.suppress(Exception):
                spec = opener().find_spec(name, path, target) if opener else None
        finally:
            self.openers[package] = opener
        if spec is not None and spec.has_location and not os.path.exists(spec.origin):
            others = [each for each in sys.meta_path if each is not self]
            return find_spec(others, name, path)[1] or spec  # A Ray node has a copy of the file in another place.
        return spec


_received = _Received()


def install(openers: dict[str, Callable[[], Any] | None]) -> None:
    """Each opener gives the finder for its package. None stands for a finder that couldn't be sent."""
    if openers:
        _received.openers |= openers
        if not any(each is _received for each in sys.meta_path):
            sys.meta_path.insert(0, _received)


def is_from_hook(error: BaseException) -> bool:
    """Whether this is the failed import of a module that the notebook has through an import hook."""
    return issubclass(type(error), ModuleNotFoundError) and attribute(error, "name") in _received.openers


def not_found(error: Any, what: str) -> TransferError:
    if is_from_hook(error):
        cause = "The notebook found it through an import hook on sys.meta_path, which doesn't work in the worker."
    else:
        cause = "A worker has the sys.path that the notebook had when the workers were made."
    return TransferError(f"Can't send {what}: the module {error.name!r} can't be imported there. {cause} {_WAY_OUT}")
