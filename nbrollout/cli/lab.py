"""The `nbrollout lab` command, which copies the course's notebooks into a folder and opens JupyterLab there."""

import argparse
import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from nbrollout.cli import handout
from nbrollout.display.text import counted
from nbrollout.errors import how_to_install

HELP = "Copy the course's notebooks into a folder, never over your edits, and open them in JupyterLab."
_PACKAGE = Path(__file__).resolve().parent.parent
_FIRST = "01_quickstart.ipynb"
# The modules that the course imports, each with the name by which an error asks for it.
_NEEDED = {
    "jupyterlab": "JupyterLab",
    "matplotlib": "matplotlib",
    "pygame": "pygame-ce",
    "cma": "cma",
    "numba": "Numba",
    "pettingzoo": "PettingZoo",
}
_RELEASED = """
687ffec2980c 9e28e5ab1cc9 829a45d464fd 589d496b797e 07f1ec4a8ac4 078269a3d1ca 8fe4d88dd2fc f9df6a99ccc8 88607482bc4a
67068591740b 7b974c8bee6f 70a3fa6e54bb 3c631b0fb41b cf2c7f58990c 5565e586e153 00c0807d056f 41fc0f25c32d 8d9bbbd49b8d
d7df50619d6a e8303ad5889a aec1bfbaf05b 840cd24d6e52 2391a86ae03b 2c8b3b870236 c7f0b5e373dc 644666a8372e fd582639aec0
02e78db9c704 fcb1acbd121b 2312c9646a5b 552c5c2e1c34 b6baa0a5d0f0 4ce62030b020
"""
"""The start of the SHA-256 of each file in earlier releases. A file that matches has no edits, so it is replaced."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", help="by default, the course that you are in, or else nbrollout-course")
    parser.add_argument("--copy-only", action="store_true", help="don't start JupyterLab")
    parser.add_argument("--no-solutions", action="store_true", help="leave out the solutions and the answers")
    parser.add_argument("--no-browser", action="store_true", help="print JupyterLab's address instead of opening it")
    parser.add_argument(
        "--jupyter", nargs=argparse.REMAINDER, default=[], help="pass the rest to JupyterLab, such as --port=8899"
    )


def run(options: argparse.Namespace) -> int:
    folder = Path(os.path.abspath(os.path.expanduser(options.folder or _default_folder())))
    try:
        _copy(_files_for(folder, no_solutions=options.no_solutions), folder)
    except OSError as error:
        advice = "Name a folder that you can write to."
        raise ValueError(f"Can't copy the course into {folder}: {error}. {advice}") from None
    if options.copy_only:
        return 0
    if missing := [name for module, name in _NEEDED.items() if importlib.util.find_spec(module) is None]:
        raise ValueError(f"The course needs {', '.join(missing)}. {how_to_install('lab')}")

    # -P keeps a student's random.py in the working folder from hiding the standard library's.
    command = [sys.executable, "-P", "-m", "jupyterlab", str(folder)]
    if options.no_browser:
        command.append("--no-browser")
    if not any("default_url" in argument for argument in options.jupyter):
        command.append(f"--LabApp.default_url=/lab/tree/{_FIRST}")
    command += options.jupyter
    sys.stdout.flush()
    if sys.platform == "win32":  # On Windows, exec would hand the terminal back while JupyterLab still runs.
        return subprocess.call(command)
    os.execv(sys.executable, command)


def _default_folder() -> Path:
    """A course is known by its notebooks, as `labkit` may be gone. One stray notebook in a parent doesn't count."""
    names = [each.name for each in course_folder().glob("*.ipynb")]
    for folder in (Path.cwd(), *Path.cwd().parents):
        found = sum((folder / name).exists() for name in names)
        if found > 1 or (found == 1 and (folder == Path.cwd() or (folder / "labkit").is_dir())):
            return folder
    return Path("nbrollout-course")


def course_folder() -> Path:
    """Returns the course's folder, which is inside the package in a wheel and beside it in a checkout."""
    for candidate in (_PACKAGE / "notebooks", _PACKAGE.parent / "notebooks"):
        if (candidate / _FIRST).is_file():
            return candidate
    raise ValueError(f"The notebooks are missing from {_PACKAGE}. Install nbrollout again.")


def _files_for(folder: Path, *, no_solutions: bool) -> dict[Path, bytes]:
    """The course's files by their place in it. A folder that was filled without the solutions stays without."""
    source = course_folder()
    paths = sorted([*source.glob("*.ipynb"), *source.glob("labkit/*.py")])
    files = {path.relative_to(source): path.read_bytes() for path in paths}
    if (folder / handout.NOTICE).exists():
        return handout.without_solutions(files)
    if no_solutions and any((folder / name).exists() for name in files):
        raise ValueError(f"{folder} has the course with its solutions. Name a new folder.")
    return handout.without_solutions(files) if no_solutions else files


def _copy(files: dict[Path, bytes], folder: Path) -> None:
    copied = 0
    edited = []
    for name, content in files.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        own = target.read_bytes() if target.is_file() and not target.is_symlink() else content
        if own != content and hashlib.sha256(own).hexdigest()[:12] in _RELEASED.split():
            target.unlink()
        if _create(target, content):
            copied += 1
        elif not (target.is_file() and target.read_bytes() == content):
            edited.append(name)
    print(f"Copied {counted(copied, 'file')} into {folder}" if copied else f"The course is already in {folder}")
    if edited:
        print("Kept your version of these. For a fresh copy of one, rename or delete it and run this again:")
        print(*(f"  {name}" for name in edited), sep="\n")


def _create(target: Path, content: bytes) -> bool:
    """Writes a new file and returns True, or returns False if something is there already."""
    if os.path.lexists(target):
        return False
    file = target.open("xb")
    try:
        with file:
            file.write(content)
    except BaseException:  # A half-written file would be taken for the student's own version from then on.
        target.unlink()
        raise
    return True
