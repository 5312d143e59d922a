"""Gathers the files of the user's own modules for Ray nodes that don't share the notebook's disk."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

from nbrollout import serialization
from nbrollout.serialization.introspection import namespace_of
from nbrollout.serialization.modules import reloads

# Every worker is sent these files, so a folder of data beside the notebook must not go along with the code.
_MAX_BYTES = 20 << 20
_MAX_FILES = 2000


class CodeUpload:
    """The files to send: the user's imported modules, and those beside the notebook, which a task may import later."""

    def __init__(self) -> None:
        self._state: object = None
        self._files: dict[str, bytes] = {}
        self._origins: dict[str, Path] = {}

    def files(self) -> dict[str, bytes]:
        """Returns each file's contents by its path from the import root. It is the same object until a file changes."""
        imported = serialization.local_modules()
        state = tuple(imported), reloads()
        if state != self._state:
            # A file that has since been deleted is kept, because a replacement worker still needs it.
            files = dict(self._files)
            for name, path in {**dict(_beside_the_notebook()), **dict(_imported(imported))}.items():
                with contextlib.suppress(OSError):
                    files[name] = path.read_bytes()
                    self._origins[name] = path
            self._files = self._files if files == self._files else files
            self._state = state
        return self._files

    def with_notebook_paths(self, line: str, copies: str) -> str:
        """Replaces paths under `copies` in a line of a stack dump with the originals, whose source can be shown."""
        return re.sub(f'{re.escape(copies)}([^"]+)', lambda match: str(self._origins.get(match[1], match[0])), line)


def _imported(modules: dict[str, ModuleType]) -> Iterator[tuple[str, Path]]:
    for name, module in modules.items():
        if "." in name:
            continue
        namespace = namespace_of(module)
        if folders := list(namespace.get("__path__", ())):
            members = [
                namespace_of(each).get("__file__") for key, each in modules.items() if key.partition(".")[0] == name
            ]
            # Compiled code is built for its machine, so such a package has to be installed on the nodes.
            if not any(str(member).endswith(tuple(EXTENSION_SUFFIXES)) for member in members):
                for folder in map(Path, reversed(folders)):
                    used = [Path(member) for member in members if member and Path(member).is_relative_to(folder)]
                    yield from _named(name, folder, [*_package_files(folder), *used])
        elif str(namespace.get("__file__")).endswith(".py"):
            yield f"{name}.py", Path(namespace["__file__"])


def _beside_the_notebook() -> Iterator[tuple[str, Path]]:
    searched = {os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)}
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_script = script and getattr(sys.modules["__main__"], "__spec__", None) is None
    room = _MAX_BYTES
    folders = [os.getcwd()]
    if is_script:
        folders.append(os.path.dirname(os.path.abspath(str(script))))
    for folder in folders:
        if folder not in searched:
            continue
        for path in _listing(folder):
            name = path.name.removesuffix(".py")
            if not name.isidentifier() or name in sys.modules or name in sys.stdlib_module_names:
                continue
            if path.suffix == ".py":
                found = [(path.name, path)]
            else:
                found = _named(name, path, _package_files(path)) if os.path.isfile(path / "__init__.py") else []
            size = sum(_size(file) for _, file in found)
            if size <= room:
                room -= size
                yield from found


def _package_files(package: Path) -> list[Path]:
    """Returns all of a package's files, or only its .py files if that is too much, or none if it has compiled code."""
    files = list(itertools.islice(_walk(package), _MAX_FILES))
    if any(file.name.endswith(tuple(EXTENSION_SUFFIXES)) for file in files):
        return []
    for choice in (files, [file for file in files if file.suffix == ".py"]):
        if sum(map(_size, choice)) <= _MAX_BYTES:
            return choice
    return []


def _walk(package: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(package):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        yield from filter(os.path.isfile, paths)


def _named(package: str, folder: Path, files: list[Path]) -> list[tuple[str, Path]]:
    return [(f"{package}/{file.relative_to(folder).as_posix()}", file) for file in files]


def _listing(folder: str) -> list[Path]:
    try:
        return sorted(Path(folder).iterdir())
    except OSError:
        return []


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0
