"""Tells whether a method of an env may do more than change that env, in which case no copy should repeat the call.

A method that writes a log and then clears it would, on a new copy, write an empty log over the real one.
"""

import inspect
import re
from collections.abc import Iterable
from types import FunctionType

from nbrollout.envs.group import wrapper_chain
from nbrollout.serialization.bytecode import references
from nbrollout.serialization.describing.code import is_written_by_user
from nbrollout.serialization.describing.passing_state import methods_of

_OUTPUT = re.compile(
    r"(^|_)(open|write\w*|save\w*|imsave|mimsave|dump|export|flush|close|send\w*|post|upload|commit|execute|unlink|"
    r"rename|rmtree|mkdir|makedirs|subprocess|system|wandb|recording)($|_)|^to_(csv|json|parquet|pickle|excel|hdf|sql)$"
)
"""Matches the names that code uses when it writes to a file, a database or the network."""


def may_write_out(env: object, name: str) -> bool:
    """Whether the method, or any method or function of the user's that it names, uses a name that is for output."""
    methods = [method for layer in wrapper_chain(env) for method in methods_of(type(layer))]
    names = {name}
    waiting = _named(methods, names)
    seen: set[FunctionType] = set()
    while waiting:
        function = waiting.pop()
        if function not in seen:
            seen.add(function)
            found = references(function.__code__)
            names |= found.names
            helpers = [function.__globals__.get(each) for each in found.globals]
            waiting += [each for each in helpers if inspect.isfunction(each) and is_written_by_user(each)]
            waiting += _named(methods, found.names)
    return any(_OUTPUT.search(each) for each in names)


def _named(methods: Iterable[FunctionType], names: set[str]) -> list[FunctionType]:
    return [method for method in methods if method.__name__ in names]
