"""The container of every file that nbrollout saves: a zip of a JSON manifest and arrays.

It holds no pickle, so reading a stranger's file runs none of their code. docs/data.md describes the format.
"""

import contextlib
import errno
import json
import math
import os
import secrets
import stat
import time
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from gymnasium.spaces import GraphInstance

from nbrollout.core.validation import TooLarge, check_fits_in_memory

T = TypeVar("T")
AnyPath = str | os.PathLike[str]
Json = Any
"""What `json` reads and writes. What a file holds is checked by using it, since any error then counts as damage."""

DRAFTS = ".nbrollout-*.part"
"""The names under which files are written before they are renamed. Only a killed process leaves one behind."""
_MANIFEST = "manifest.json"
_MAX_DEFLATION = 1032
"""One byte of deflated data never unpacks to more than this many, so an archive that claims more is false."""
_JSON_GROWTH = 30
"""Once it is parsed into Python's objects, JSON takes up to about this many times its size as text."""
_ZIP_HEADER_BYTES = 30
"""In a zip file, the name of the first member follows a header of this size."""
_RETRY_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 1.0, 2.0)
"""The pauses between tries to replace a file that something else holds open."""
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    ArithmeticError,
    AssertionError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)
"""The errors that `zipfile`, `json`, NumPy and our own parsers raise when they read a damaged file."""
_READERS = {
    "nbrollout.episodes": ("a file of episodes", "nbr.Episodes.load"),
    "nbrollout.policy": ("a policy file", "nbr.load_policy"),
    "nbrollout.checkpoint": ("a checkpoint", "a learner's checkpoint="),
    "nbrollout.sweep": ("a run of a sweep", "a sweep's folder="),
}
"""For each format, what an error message calls such a file, and what reads it."""


@dataclass(frozen=True)
class FileFormat:
    """One kind of file. A change to what is written needs a new `version`, and every older one must stay readable."""

    name: str
    version: int
    compress: bool = True
    max_manifest_bytes: int = 1 << 30

    def write(self, path: AnyPath, content: Callable[["Encoder"], Mapping[str, Json]]) -> None:
        """`content` gives the manifest's entries, and uses the encoder for every value that isn't plain JSON."""
        encoder = Encoder()
        manifest = json.dumps({"format": self.name, "version": self.version, **content(encoder)}, allow_nan=False)
        method = zipfile.ZIP_DEFLATED if self.compress else zipfile.ZIP_STORED
        with replacing(path) as file, zipfile.ZipFile(file, "w", method) as archive:
            # Unlike `writestr`, `open` doesn't stamp the time, so equal content gives equal files.
            with archive.open(_MANIFEST, "w", force_zip64=True) as entry:
                entry.write(manifest.encode())
            for number, array in enumerate(encoder.arrays):
                with archive.open(f"{number}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)

    def read(self, path: AnyPath, parse: Callable[[dict[str, Json], "Decoder"], T]) -> T:
        """Gives what `parse` makes of the manifest. Any error in `parse` is reported as damage to the file."""
        shown = repr(os.fspath(path))
        kind, reader = _READERS[self.name]
        with open(Path(path).expanduser(), "rb") as file:
            start = file.read(_ZIP_HEADER_BYTES + len(_MANIFEST))
            if not start:
                raise ValueError(f"{shown} is empty. Copy or save it again.")
            # The manifest is the first member, so its name is there even in a file that was cut short.
            if start.endswith(_MANIFEST.encode()) or _MANIFEST in _names(file):
                with _blaming_the_file(shown):
                    archive = zipfile.ZipFile(file)
                    _check_sizes(archive, os.fstat(file.fileno()).st_size, self.max_manifest_bytes)
                    with archive.open(_MANIFEST) as entry:
                        # Without a size, `read` unpacks all that is there, however little the archive declares.
                        manifest = json.loads(entry.read(archive.getinfo(_MANIFEST).file_size))
            else:
                manifest = None
            found = str(manifest.get("format")) if isinstance(manifest, dict) else ""
            if found != self.name:
                hint = ""
                if found in _READERS:
                    found_kind, found_reader = _READERS[found]
                    hint = f" It is {found_kind}, which {found_reader} reads."
                raise ValueError(f"{shown} is not {kind}, so {reader} can't read it.{hint}")
            version = manifest.get("version")
            if isinstance(version, int) and version > self.version:
                raise ValueError(
                    f"{shown} has format {version}, from a newer nbrollout; this one reads up to format "
                    f"{self.version}. Upgrade it: in a newer clone, run pip install --upgrade ."
                )
            with _blaming_the_file(shown):
                if version not in range(1, self.version + 1):
                    raise ValueError(f"its format is {version!r:.20}")
                return parse(manifest, Decoder(archive))


class Encoder:
    """Turns values into JSON for the manifest, and collects their arrays."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def __call__(self, value: object, where: str) -> Json:
        """Raises a `TypeError` that names `where` if only pickle could store the value."""

        def each(parts: Iterable[object]) -> list[Json]:
            return [self(part, where) for part in parts]

        if isinstance(value, np.ndarray) and value.dtype == object:
            return {"objects": [list(value.shape), each(value.flat)]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
            self.arrays.append(np.asarray(value))
            return {"array" if isinstance(value, np.ndarray) else "scalar": len(self.arrays) - 1}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": self(np.frombuffer(value, np.uint8), where)}
        if isinstance(value, complex):
            return {"complex": each([value.real, value.imag])}
        if isinstance(value, set | frozenset):
            # A set's own order changes from one process to the next, and equal content should give equal files.
            return {"set" if isinstance(value, set) else "frozenset": each(sorted(value, key=repr))}
        if isinstance(value, GraphInstance):
            return {"graph": each(value)}
        if isinstance(value, tuple | list):
            return {"tuple" if isinstance(value, tuple) else "list": each(value)}
        if isinstance(value, Mapping):
            return {"dict": [each(pair) for pair in value.items()]}
        raise TypeError(
            f"{where} holds a {type(value).__name__}, which only pickle could store, so nothing was saved. Turn it "
            "into arrays, numbers, strings, tuples, lists, sets or dicts."
        )


class Decoder:
    """Turns JSON from the manifest back into the values that `Encoder` was given."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._read: set[str] = set()

    def __call__(self, node: Json) -> Any:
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
            case "bytes":
                return self(content).tobytes()
            case "complex":
                return complex(*map(self, content))
            case "set":
                return set(map(self, content))
            case "frozenset":
                return frozenset(map(self, content))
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
        npy = np.lib.format
        size = self._archive.getinfo(name).file_size
        with self._archive.open(name) as entry:
            # Later versions of .npy allow headers of up to 4 GB, which NumPy would read. No plain array needs one.
            if npy.read_magic(entry) != (1, 0):
                raise ValueError(f"{name} doesn't hold a plain array")
            shape, _, dtype = npy.read_array_header_1_0(entry)
            # If the header claims too much, NumPy would allocate it all. If it claims too little, NumPy would stop
            # reading before the end, where `zipfile` tests the checksum.
            claimed = entry.tell() + math.prod(shape) * dtype.itemsize
            if not dtype.hasobject and max(claimed, math.prod(shape)) > size:
                raise TooLarge(f"{name} has {size:,} bytes, but is said to hold an array of shape {shape}")
            if claimed != size:
                raise ValueError(f"{name} doesn't hold the plain array that its header describes")
            entry.seek(0)
            return npy.read_array(entry, allow_pickle=False)


def _check_sizes(archive: zipfile.ZipFile, file_size: int, max_manifest_bytes: int) -> None:
    # `zipfile` unpacks bzip2 and LZMA without any limit, and a few hundred bytes of those can stand for gigabytes.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise ValueError("it is compressed by another method than deflate, which nbrollout never does")
    size = sum(member.file_size for member in archive.infolist())
    manifest_size = archive.getinfo(_MANIFEST).file_size
    if size > _MAX_DEFLATION * file_size or manifest_size > max_manifest_bytes:
        raise TooLarge(f"its {file_size:,} bytes are said to unpack to {size:,}")
    check_fits_in_memory(max(size, _JSON_GROWTH * manifest_size), "its contents")


def _names(file: IO[bytes]) -> list[str]:
    try:
        return zipfile.ZipFile(file).namelist()
    except _DAMAGE:
        return []


@contextlib.contextmanager
def _blaming_the_file(shown: str) -> Iterator[None]:
    """Turns any error from reading a file into a `ValueError` that says that the file, named `shown`, is damaged."""
    try:
        yield
    except TooLarge as error:
        raise ValueError(f"{shown} is damaged, or too large to open: it claims an absurd size, as {error}.") from None
    except MemoryError:
        raise ValueError(f"{shown} is damaged, or too large to open in the memory that is left.") from None
    except _DAMAGE as error:
        raise ValueError(
            f"{shown} is damaged or was cut short ({type(error).__name__}: {error!s:.300}). Copy or save it again."
        ) from error


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[IO[bytes]]:
    """Writes a draft and then renames it, so that `path` is always either as it was or complete."""
    path = Path(path).expanduser()
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder. Give the name of a file in it.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{str(path)!r} is not a regular file. Give the name of one.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(path.parent)!r} to save in. Make it first.")
    draft = target.with_name(DRAFTS.replace("*", secrets.token_hex(8)))
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None

    def create(name: str, flags: int) -> int:
        return os.open(name, flags, 0o666 if mode is None else mode | stat.S_IWUSR)

    try:
        with open(draft, "xb", opener=create) as file:
            if mode is not None:
                # This gives back what the umask took away. Many network shares refuse it, as they have no modes.
                with contextlib.suppress(OSError):
                    os.chmod(draft, mode)
            yield file
            _write_through(file)
        _rename(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _write_through(file: IO[bytes]) -> None:
    """Makes sure that what was written has reached the disk, so that a power cut can't leave an empty file."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        # Some network shares don't support `fsync`. Any other error, such as a full disk, means that data is missing.
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP):
            raise


def _rename(draft: Path, target: Path) -> None:
    """Renames, and tries again for some seconds, since Windows refuses while a virus scanner has either file open."""
    for pause in (*_RETRY_SECONDS, None):
        try:
            return os.replace(draft, target)
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno != errno.EBUSY:
                raise
            if pause is None:
                advice = "If another program has it open, close that; or save under another name"
                raise PermissionError(error.errno, f"The file can't be replaced. {advice}", str(target)) from error
            time.sleep(pause)
