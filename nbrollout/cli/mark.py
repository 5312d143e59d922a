"""The `nbrollout mark` command, which scores a folder of policy files and prints CSV."""

import argparse
import contextlib
import csv
import importlib
import io
import sys
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbrollout.core import validation
from nbrollout.display.text import counted

HELP = "Score every policy file in a folder on the same seeded episodes, and print CSV."
_COLUMNS = ("file", "mean_return", "std", "episodes", "error")
_MOST_STRAYS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", help="an id such as Acrobot-v1, or module:name for an env, a class or a function of your own")
    add("folder", help="the submissions, in any subfolders")
    add("--episodes", type=int, default=20, help="episodes for each file (20)")
    add("--seed", type=int, default=0, help="picks the episodes; keep yours secret (0)")
    add("--sample", action="store_true", help="sample actions, in place of taking the likeliest")
    add("--max-steps", type=int, help="cut each episode off after so many steps")
    add("--timeout", type=float, default=10, help="seconds for one step (10)")
    add("--time-limit", type=float, default=300, help="seconds for one file (300)")
    add("--memory-limit", default="2GB", help="for each process that runs a file (2GB)")
    add("--workers", type=int, help="files at a time (your CPUs, up to 8)")


def run(options: argparse.Namespace) -> int:
    from nbrollout.judging import submissions  # The other commands start without NumPy and Gymnasium.

    folder = Path(options.folder).expanduser()
    if not folder.is_dir():
        raise ValueError(f"{_shown(str(folder))} is not a folder. If it is the platform's zip, unpack that first.")
    paths, strays = submissions.find(folder)
    _tell_of_strays([path.relative_to(folder).as_posix() for path in strays])
    if not paths:
        raise ValueError(f"There is no policy file in {_shown(str(folder))}.")
    rows = []
    # Only the CSV may reach standard output, whatever an env prints.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        marking = submissions.Marking(
            env=_env(options.env),
            episodes=validation.count("--episodes", options.episodes),
            seed=validation.count("--seed", options.seed, least=0),
            deterministic=not options.sample,
            max_steps=None if options.max_steps is None else validation.count("--max-steps", options.max_steps),
            step_seconds=validation.number("--timeout", options.timeout, least=0.1),
            file_seconds=validation.number("--time-limit", options.time_limit, least=1),
            memory_bytes=validation.parse_bytes(options.memory_limit, "--memory-limit"),
        )
        try:
            marking.check_env()
        except TypeError as error:
            advice = "A function in a file of yours can return any env that a pool takes: name it as module:function."
            raise ValueError(f"{error} {advice}") from None
        for path, (returns, reason) in zip(paths, marking.marks(paths, options.workers), strict=True):
            name = _as_text(path.relative_to(folder).as_posix())
            if returns is None:
                rows.append([name, "", "", 0, _as_text(reason)])
            else:
                rows.append([name, _rounded(returns.mean()), _rounded(returns.std()), len(returns), ""])
    _print(rows)
    return 0


def _env(text: str) -> Any:
    """`module:name` is that module's attribute, or else, as in Gymnasium, an id that the module registers."""
    module, _, name = text.rpartition(":")
    if not module:
        return text
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = importlib.import_module(module.removesuffix(".py"))
    except Exception as error:
        raise ValueError(f"Can't import {module} from this folder: {type(error).__name__}: {error}") from None
    if hasattr(found, name):
        return getattr(found, name)
    import gymnasium

    if not any(each == name or each.startswith(f"{name}-v") for each in gymnasium.registry):
        raise ValueError(f"{module} defines no {name!r}, and registers no env with that id.")
    return f"{found.__name__}:{name}"


def _tell_of_strays(names: Sequence[str]) -> None:
    if names:
        more = " and more" if len(names) > _MOST_STRAYS_SHOWN else ""
        listed = ", ".join(map(_shown, names[:_MOST_STRAYS_SHOWN]))
        print(f"Left out {counted(len(names), 'file')} that can't be a policy: {listed}{more}", file=sys.stderr)


def _shown(text: str) -> str:
    """Spells out control characters. An accent, which macOS writes apart, is joined to its letter."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in unicodedata.normalize("NFC", text))


def _as_text(text: str) -> str:
    """A spreadsheet takes `=1` for a formula and `007` for a number, unless a quote comes first."""
    text = _shown(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    is_number = text[:1].isdigit() and not any(map(str.isalpha, text.lower().replace("e", "", 1)))
    return f"'{text}" if is_formula or is_number else text


def _rounded(value: float) -> float:
    return float(f"{value:.10g}")


def _print(rows: Sequence[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerow(_COLUMNS)
    # With quotes around every text, a spreadsheet that splits at semicolons can't cut a formula out of a name.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    # Excel reads accents rightly only after a byte order mark.
    encoding = "utf-8" if text.getvalue().isascii() or sys.stdout.isatty() else "utf-8-sig"
    sys.stdout.flush()
    sys.stdout.buffer.write(text.getvalue().encode(encoding))
    sys.stdout.buffer.flush()
