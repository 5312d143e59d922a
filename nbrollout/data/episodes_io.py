"""Writes and reads episode files in the notebook. One is a zip of a JSON manifest and arrays: see docs/data.md.

A change to what is written needs a new `VERSION`, and a reader for every older one stays.
"""

import contextlib
import json
import math
import os
import secrets
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from gymnasium.spaces import GraphInstance

FORMAT, VERSION = "nbrollout.episodes", 1
FIELDS = ("observations", "actions", "rewards", "terminated", "truncated", "seed", "frames", "fps")
_MANIFEST = "manifest.json"
_MAX_DEFLATION = 1032
"""No deflated byte stands for more than this many."""
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ArithmeticError),
    *(ValueError, TypeError, LookupError, AttributeError, SyntaxError, tokenize.TokenError),
)


def write(path: str | os.PathLike[str], episodes: Sequence[Mapping[str, Any]]) -> None:
    arrays: list[np.ndarray] = []
    described = [
        {name: _encoded(episode[name], arrays, f"Episode {at}'s {name}") for name in FIELDS}
        for at, episode in enumerate(episodes)
    ]
    manifest = json.dumps({"format": FORMAT, "version": VERSION, "episodes": described}, allow_nan=False)
    with _replacing(Path(path)) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        # Unlike `writestr`, `open` doesn't stamp the time, so equal episodes give equal files.
        with archive.open(_MANIFEST, "w", force_zip64=True) as entry:
            entry.write(manifest.encode())
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def read(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    shown = repr(os.fspath(path))
    foreign = ValueError(f"{shown} is not a file of episodes. Episodes.load reads what Episodes.save wrote.")
    with open(path, "rb") as file:
        start = file.read(30 + len(_MANIFEST))
        if not start:
            raise ValueError(f"{shown} is empty. Copy or save it again.")
        # The manifest is the first member, so even a file that was cut short says whose it is.
        if not start.endswith(_MANIFEST.encode()) and _MANIFEST not in _names(file):
            raise foreign
        with _blaming_the_file(shown):
            archive = zipfile.ZipFile(file)
            manifest = json.loads(archive.read(_MANIFEST))
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise foreign
        version = manifest.get("version")
        if isinstance(version, int) and version > VERSION:
            raise ValueError(
                f"{shown} has format {version}, from a newer nbrollout; this one reads up to format {VERSION}. "
                "Upgrade it: pip install --upgrade nbrollout"
            )
        with _blaming_the_file(shown):
            if version != 1:
                raise ValueError(f"its format is {version!r:.20}")
            size = os.fstat(file.fileno()).st_size
            episodes = [{name: _decoded(e[name], archive, size) for name in FIELDS} for e in manifest["episodes"]]
            if not all(isinstance(e["rewards"], np.ndarray) and e["rewards"].ndim == 1 for e in episodes):
                raise ValueError("an episode has no array of rewards")
            return episodes


def _names(file: IO[bytes]) -> list[str]:
    try:
        return zipfile.ZipFile(file).namelist()
    except _DAMAGE:
        return []


@contextlib.contextmanager
def _blaming_the_file(shown: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(
            f"{shown} is damaged or was cut short ({type(error).__name__}: {error}). Copy or save it again."
        ) from error


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Whatever happens, `path` is either as it was or complete."""
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder. Give the name of a file, such as 'episodes.zip'.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{str(path)!r} is not a regular file. Give the name of one, such as 'episodes.zip'.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(path.parent)!r} to save in. Make it first.")
    draft = target.with_name(f".nbrollout-{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _encoded(value: Any, arrays: list[np.ndarray], where: str) -> Any:
    def each(parts: Any) -> list[Any]:
        return [_encoded(part, arrays, where) for part in parts]

    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": [list(value.shape), each(value.flat)]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        arrays.append(np.asarray(value))
        return {"array" if isinstance(value, np.ndarray) else "scalar": len(arrays) - 1}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, GraphInstance):
        return {"graph": each(value)}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": each(value)}
    if isinstance(value, Mapping):
        return {"dict": [each(pair) for pair in value.items()]}
    raise TypeError(
        f"{where} holds a {type(value).__name__}, which only pickle could store, so nothing was saved. Turn it into "
        "arrays, numbers, strings, tuples, lists or dicts."
    )


def _decoded(node: Any, archive: zipfile.ZipFile, file_size: int) -> Any:
    def each(parts: list[Any]) -> list[Any]:
        return [_decoded(part, archive, file_size) for part in parts]

    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    match kind:
        case "array":
            return _array(archive, content, file_size)
        case "scalar":
            return _array(archive, content, file_size)[()]
        case "objects":
            return np.fromiter(each(content[1]), object).reshape(content[0])
        case "float":
            return float(content)
        case "graph":
            return GraphInstance(*each(content))
        case "tuple":
            return tuple(each(content))
        case "list":
            return each(content)
        case "dict":
            return dict(map(each, content))  # type: ignore[arg-type]
    raise ValueError(f"it holds a value of the unknown kind {kind!r:.40}")


def _array(archive: zipfile.ZipFile, number: int, file_size: int) -> np.ndarray:
    name, npy = f"{number}.npy", np.lib.format
    with archive.open(name) as entry:
        # NumPy would allocate whatever a damaged header asks for, and stop before the checksum if it asks too little.
        shape, _, dtype = (npy.read_array_header_1_0 if npy.read_magic(entry) == (1, 0) else npy.read_array_header_2_0)(
            entry
        )
        size = entry.tell() + math.prod(shape) * dtype.itemsize
        if size != archive.getinfo(name).file_size or size > _MAX_DEFLATION * file_size:
            raise ValueError(f"{name} doesn't hold the plain array that its header describes")
        entry.seek(0)
        return npy.read_array(entry, allow_pickle=False)
