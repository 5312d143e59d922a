"""Lets a worker import a light module of a package without the heavy ones that the package's `__init__` imports."""

import importlib.util
import sys


def defer(package: str, names: frozenset[str]) -> None:
    """Imports `package`, but runs its `__init__` only once one of `names` is asked of it."""
    if package in sys.modules:
        return
    spec = importlib.util.find_spec(package)
    if spec is None or spec.loader is None:
        return
    loader = spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[package] = module

    def finish(name: str) -> object:
        # Some libraries, as they are imported, ask every loaded module for names of their own. That must not set off
        # this package's import.
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        del module.__getattr__
        loader.exec_module(module)
        return getattr(module, name) if hasattr(module, name) else importlib.import_module(f"{package}.{name}")

    vars(module)["__getattr__"] = finish
    parent, _, child = package.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
