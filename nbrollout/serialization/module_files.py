"""Reads what the files of the user's modules tell: their code, and whether pip put them there.

A worker that only collects needs none of this. It is apart from `modules.py`, because `pathlib` takes half a megabyte.
"""

import contextlib
import functools
import os
import sys
import warnings
from pathlib import Path
from types import CodeType

from nbrollout.serialization.modules import find_spec, is_user_location, is_user_module, location_of, package_of


def unloaded_code(name: str) -> CodeType | None:
    """The code of a user module, read from its file without importing it. None if the name is no such module's."""
    package = package_of(name)
    if package in sys.stdlib_module_names or (package in sys.modules and not is_user_module(package)):
        return None
    if (file := _source_file(name, tuple(sys.path))) is not None:
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            return _compiled(file, os.stat(file).st_mtime_ns)
    return None


@functools.lru_cache(4096)
def _source_file(name: str, path: tuple[str, ...]) -> str | None:
    """The file of a user module, found without importing its parent packages as `importlib.util.find_spec` would.

    `path` only serves as a part of the cache's key.
    """
    package, *submodules = name.split(".")
    spec = find_spec(list(sys.meta_path), package)[1]
    if spec is None:
        return None
    files = [] if submodules else [Path(spec.origin or "")]
    folders = spec.submodule_search_locations if submodules else None
    for folder in folders or ():
        files += [Path(folder, *submodules, "__init__.py"), Path(folder, *submodules[:-1], f"{submodules[-1]}.py")]
    return next((str(each) for each in files if each.suffix == ".py" and _is_users_file(each)), None)


def _is_users_file(file: Path) -> bool:
    return is_user_location(str(file)) and os.path.isfile(file)


@functools.lru_cache(256)
def _compiled(file: str, modified: int) -> CodeType:
    """Compile the file. `modified` only serves as a part of the cache's key."""
    with warnings.catch_warnings(action="ignore"):  # The real import will show these warnings.
        return compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)


def is_pip_installed(name: str) -> bool:
    """Whether pip put this user module where it is, as `pip install --target` does."""
    package = package_of(name)
    return is_in_pip_record(package, location_of(package) or "")


@functools.cache
def is_in_pip_record(package: str, location: str) -> bool:
    with contextlib.suppress(OSError, ValueError, IndexError):
        path = Path(location)
        folder = path.parents[1] if path.stem == "__init__" else path.parents[0]
        starts = f"{package}/", f"{package}."
        for record in folder.glob("*.dist-info/RECORD"):
            if any(line.startswith(starts) and ".pth," not in line for line in record.read_text("utf-8").splitlines()):
                return True
    return False
