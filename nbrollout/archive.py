"""The container of every file that nbrollout saves, in the notebook or a worker: a zip of a JSON manifest and arrays.

It holds no pickle, so reading a stranger's file runs none of their code. docs/data.md describes the format.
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
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from gymnasium.spaces import GraphInstance

from nbrollout.validation import TooLarge, check_fits_in_memory

T = TypeVar("T")
AnyPath = str | os.PathLike[str]

DRAFTS = ".nbrollout-*.part"
"""The names under which files are written before they are renamed. Only a killed process leaves one behind."""
_MANIFEST = "manifest.json"
_MAX_DEFLATION = 1032
"""No deflated byte stands for more than this many."""
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ArithmeticError, AssertionError),
    *(ValueError, TypeError, LookupError, AttributeError, SyntaxError, tokenize.TokenError),
)
_READERS = {
    "nbrollout.episodes": ("a file of episodes", "nbr.Episodes.load"),
    "nbrollout.policy": ("a policy file", "nbr.load_policy"),
    "nbrollout.checkpoint": ("a checkpoint", "a learner's checkpoint="),
}


@dataclass(frozen=True)
class FileFormat:
    """One kind of file. A change to what is written needs a new `version`, and every older one must stay readable."""

    name: str
    version: int
    compress: bool = True
    max_manifest_bytes: int = 1 << 30

    def write(self, path: AnyPath, content: Callable[["Encoder"], Mapping[str, Any]]) -> None:
        """`content` gives the manifest's entries, and uses the encoder for every value that isn't plain JSON."""
        encoder = Encoder()
        manifest = json.dumps({"format": self.name, "version": self.version, **content(encoder)}, allow_nan=False)
        method = zipfile.ZIP_DEFLATED if self.compress else zipfile.ZIP_STORED
        with _replacing(Path(path).expanduser()) as file, zipfile.ZipFile(file, "w", method) as archive:
            # Unlike `writestr`, `open` doesn't stamp the time, so equal content gives equal files.
            with archive.open(_MANIFEST, "w", force_zip64=True) as entry:
                entry.write(manifest.encode())
            for number, array in enumerate(encoder.arrays):
                with archive.open(f"{number}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)

    def read(self, path: AnyPath, parse: Callable[[dict[str, Any], "Decoder"], T]) -> T:
        """Gives what `parse` makes of the manifest. Any error in `parse` is reported as damage to the file."""
        shown, (kind, reader) = repr(os.fspath(path)), _READERS[self.name]
        with open(Path(path).expanduser(), "rb") as file:
            start = file.read(30 + len(_MANIFEST))
            if not start:
                raise ValueError(f"{shown} is empty. Copy or save it again.")
            # The manifest is the first member, so its name is there even in a file that was cut short.
            if start.endswith(_MANIFEST.encode()) or _MANIFEST in _names(file):
                with _blaming_the_file(shown):
                    archive = zipfile.ZipFile(file)
                    _check_sizes(archive, os.fstat(file.fileno()).st_size, self.max_manifest_bytes)
                    manifest = json.loads(archive.read(_MANIFEST))
            else:
                manifest = None
            found = str(manifest.get("format")) if isinstance(manifest, dict) else ""
            if found != self.name:
                hint = " It is {}, which {} reads.".format(*_READERS[found]) if found in _READERS else ""
                raise ValueError(f"{shown} is not {kind}, so {reader} can't read it.{hint}")
            version = manifest.get("version")
            if isinstance(version, int) and version > self.version:
                raise ValueError(
                    f"{shown} has format {version}, from a newer nbrollout; this one reads up to format "
                    f"{self.version}. Upgrade it: pip install --upgrade nbrollout"
                )
            with _blaming_the_file(shown):
                if version not in range(1, self.version + 1):
                    raise ValueError(f"its format is {version!r:.20}")
                return parse(manifest, Decoder(archive))


class Encoder:
    """Turns values into JSON for the manifest, and collects their arrays."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def __call__(self, value: Any, where: str) -> Any:
        """Raises a `TypeError` that names `where` if only pickle could store the value."""

        def each(parts: Any) -> list[Any]:
            return [self(part, where) for part in parts]

        if isinstance(value, np.ndarray) and value.dtype == object:
            return {"objects": [list(value.shape), each(value.flat)]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            self.arrays.append(np.asarray(value))
            return {"array" if isinstance(value, np.ndarray) else "scalar": len(self.arrays) - 1}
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
            f"{where} holds a {type(value).__name__}, which only pickle could store, so nothing was saved. Turn it "
            "into arrays, numbers, strings, tuples, lists or dicts."
        )


class Decoder:
    """The reverse of `Encoder`."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._read: set[str] = set()

    def __call__(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        match kind:
            case "array":
                return self._array(f"{content}.npy")
            case "scalar":
                return self._array(f"{content}.npy")[()]
            case "objects":
                return np.fromiter(map(self, content[1]), object).reshape(content[0])
            case "float":
                return float(content)
            case "graph":
                return GraphInstance(*map(self, content))
            case "tuple":
                return tuple(map(self, content))
            case "list":
                return list(map(self, content))
            case "dict":
                return {self(key): self(value) for key, value in content}
        raise ValueError(f"it holds a value of the unknown kind {kind!r:.40}")

    def _array(self, name: str) -> np.ndarray:
        # A manifest that named one array many times could fill the memory from a small file.
        if name in self._read:
            raise ValueError(f"it uses {name} twice")
        self._read.add(name)
        npy, size = np.lib.format, self._archive.getinfo(name).file_size
        with self._archive.open(name) as entry:
            read_header = npy.read_array_header_1_0 if npy.read_magic(entry) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(entry)
            # NumPy would allocate whatever the header asks for, and stop before the checksum if it asks too little.
            claimed = entry.tell() + math.prod(shape) * dtype.itemsize
            if not dtype.hasobject and max(claimed, math.prod(shape)) > size:
                raise TooLarge(f"{name} has {size:,} bytes, but is said to hold an array of shape {shape}")
            if claimed != size:
                raise ValueError(f"{name} doesn't hold the plain array that its header describes")
            entry.seek(0)
            return npy.read_array(entry, allow_pickle=False)


def _check_sizes(archive: zipfile.ZipFile, file_size: int, max_manifest_bytes: int) -> None:
    size = sum(member.file_size for member in archive.infolist())
    if size > _MAX_DEFLATION * file_size or archive.getinfo(_MANIFEST).file_size > max_manifest_bytes:
        raise TooLarge(f"its {file_size:,} bytes are said to unpack to {size:,}")
    check_fits_in_memory(size, "its contents")


def _names(file: IO[bytes]) -> list[str]:
    try:
        return zipfile.ZipFile(file).namelist()
    except _DAMAGE:
        return []


@contextlib.contextmanager
def _blaming_the_file(shown: str) -> Iterator[None]:
    try:
        yield
    except TooLarge as error:
        raise ValueError(f"{shown} is damaged, or too large to open: it claims an absurd size, as {error}.") from None
    except _DAMAGE as error:
        raise ValueError(
            f"{shown} is damaged or was cut short ({type(error).__name__}: {error!s:.300}). Copy or save it again."
        ) from error


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes a draft and then renames it, so that `path` is always either as it was or complete."""
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder. Give the name of a file, such as 'saved.zip'.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{str(path)!r} is not a regular file. Give the name of one, such as 'saved.zip'.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(path.parent)!r} to save in. Make it first.")
    draft = target.with_name(DRAFTS.replace("*", secrets.token_hex(8)))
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
