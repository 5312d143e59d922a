"""Finds the attributes that an env or a layer changes as it runs, so that they aren't mistaken for settings.

An instance that was tried out in a cell is still the same env, wherever those random steps have left it.
"""

import functools
import inspect
from types import FunctionType
from typing import NamedTuple

from nbrollout.serialization.bytecode import references
from nbrollout.serialization.describing.code import is_written_by_user, summary_of
from nbrollout.serialization.introspection import class_variables, instance_variables, module_name, mro, short_name
from nbrollout.serialization.modules import package_of

# Running an env or a layer begins at these methods, so whatever they write, or have others write, is passing state.
_RUNNERS = frozenset({"reset", "step", "render", "close", "start", "advance", "call", "forward", "__call__"})


class Running(NamedTuple):
    """What the objects that hold an object, such as an env's wrappers, call and write on it as they run."""

    used: frozenset[str]
    """The names in their code, among which are the methods that they call."""
    written: frozenset[str]
    """The attributes that they write on the objects that they hold."""


STILL = Running(frozenset(), frozenset())
"""For an object that nothing else calls or writes to, such as the outermost one."""


class PassingState(NamedTuple):
    """What the objects of one class write as they run."""

    running: Running
    """What they call and write on the objects that they hold."""
    written: frozenset[str]
    renewed: frozenset[str]
    """Those of the written attributes that every reset sets anew."""
    arguments: frozenset[str]
    """The names that the constructor takes. Such an attribute says where the object starts from, as a level does."""

    def left_out(self, instance: object) -> frozenset[str]:
        """The attributes that say nothing about which env or layer this is."""
        has_been_reset = instance_variables(instance).get("_np_random") is not None
        return (self.written - self.arguments) | (self.renewed if has_been_reset else frozenset())


@functools.lru_cache(maxsize=256)
def passing_state(cls: type, outer: Running) -> PassingState:
    """What instances of `cls` write as they run. `outer` is what the objects that hold them call and write."""
    # A library's own `__call__` leads to methods such as `build`, whose attributes are settings.
    is_layer = any(package_of(module_name(base)) in ("keras", "torch") for base in mro(cls))
    waiting = [each for each in methods_of(cls, users_only=is_layer) if each.__name__ not in ("__init__", "build")]
    used = set(outer.used | _RUNNERS)
    written = set(outer.written)
    written_inside = set(outer.written)
    renewed: set[str] = set()
    while reached := [method for method in waiting if method.__name__ in used]:
        for method in reached:
            waiting.remove(method)
            summary = summary_of(method.__code__)
            used |= references(method.__code__).names
            written |= summary.written
            written_inside |= summary.written_inside
            if method.__name__ in ("reset", "start"):
                renewed |= summary.renewed
    constructors = [each for each in methods_of(cls) if each.__name__ == "__init__"]
    arguments = {name for each in constructors for name in inspect.signature(each).parameters}
    if any(short_name(base) == "CompiledEnv" for base in mro(cls)):  # Its constructor takes any field by name.
        arguments |= {name for base in mro(cls) for name in inspect.get_annotations(base)}
    running = Running(frozenset(used), frozenset(written_inside))
    return PassingState(running, frozenset(written), frozenset(renewed), frozenset(arguments - outer.written))


def methods_of(cls: type, *, users_only: bool = False) -> list[FunctionType]:
    bases = [base for base in mro(cls) if not users_only or is_written_by_user(base)]
    found = [inspect.unwrap(each) for base in bases for each in class_variables(base).values() if is_method(each)]
    return [each for each in found if isinstance(each, FunctionType)]


def is_method(value: object) -> bool:
    return isinstance(value, FunctionType) or hasattr(type(value), "python_function")
