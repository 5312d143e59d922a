"""`python -m nbrollout.worker` starts every local worker and the fork server, so none imports the user's script."""

import gc
import sys

from nbrollout.platform import system


def _main(arguments: list[str]) -> None:
    match arguments:
        case ["serve", requests, replies]:
            connections = system.inherited_connection(int(requests)), system.inherited_connection(int(replies))
            system.die_with_parent()
            gc.disable()  # Imports make many objects and little garbage, so collecting would only slow the start.
            from nbrollout.worker import process

            gc.freeze()
            gc.enable()
            process.run(*connections)
        case ["fork", socket, idle_seconds, *modules] if sys.platform == "linux":
            system.die_with_parent()
            from nbrollout.worker import forkserver

            forkserver.run(int(socket), float(idle_seconds), modules)
        case _:
            sys.exit("nbrollout starts this module itself. To see workers run, try: nbrollout demo")


if __name__ == "__main__":
    _main(sys.argv[1:])
