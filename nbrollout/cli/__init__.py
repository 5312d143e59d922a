"""The `nbrollout` command line, which passes each command to the module of that name."""

import argparse
import os
import sys
from collections.abc import Sequence

import nbrollout
from nbrollout.cli import demo, doctor, lab, mark

__all__ = ["main"]

# A command is a module with `add_arguments(parser)` and `run(options) -> int`, and a line of `HELP`.
_COMMANDS = {"demo": demo, "doctor": doctor, "lab": lab, "mark": mark}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nbrollout", description=nbrollout.__doc__)
    parser.add_argument("--version", action="version", version=f"nbrollout {nbrollout.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.HELP, description=command.HELP))
    options = parser.parse_args(arguments)
    if options.command is None:
        parser.print_help()
        return 0
    try:
        return _COMMANDS[options.command].run(options)
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130  # Shells report an end by SIGINT as 128 + 2.
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Redirecting keeps Python from complaining again when it flushes at
        # exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # Shells report an end by SIGPIPE as 128 + 13.
    except (ValueError, nbrollout.WorkerError) as error:
        print(f"nbrollout {options.command}: {error}", file=sys.stderr)
        return 1
