"""Lets a worker import a light module of a package without the heavy ones that the package's `__init__` imports."""

import importlib.util
import sys
from typing import Any


def defer(package: str, names: frozenset[str]) -> None:
    """Imports `package`, but runs its `__init__` only once one of `names` is asked of it."""
    if package in sys.modules or (spec := importlib.util.find_spec(package)) is None or not (loader := spec.loader):
        return
    module = sys.modules[package] = importlib.util.module_from_spec(spec)

    def finish(name: str) -> Any:
        # Some libraries probe every loaded module for names of their own, in the middle of their own import.
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        del module.__getattr__
        loader.exec_module(module)
        return getattr(module, name) if hasattr(module, name) else importlib.import_module(f"{package}.{name}")

    vars(module)["__getattr__"] = finish
    parent, _, child = package.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
