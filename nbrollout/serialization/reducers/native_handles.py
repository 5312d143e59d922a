"""Objects that hold a number which only means something to a library in this process, such as a PyBullet client's id.

The number would pickle, and its copies would then share one simulation, or have none, and close the original's.
Such a number is known by what the class does with it: it gets it from a library's `connect`, or gives it to a function
that frees it.
"""

import dis
import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from nbrollout.errors import warn
from nbrollout.serialization.bytecode import references, start_of
from nbrollout.serialization.context import DumpContext, NotSerializable, Reduction
from nbrollout.serialization.identity import IdentityMap
from nbrollout.serialization.introspection import (
    attribute,
    class_attribute,
    class_variables,
    instance_variables,
    module_name,
    mro,
    short_name,
)
from nbrollout.serialization.modules import package_of
from nbrollout.serialization.reducers.functions import closure_of
from nbrollout.serialization.reducers.stdlib import reduce_instance

_FREES = re.compile(
    r"(^|_)(disconnect|free|destroy|delete|dispose|release|close|shutdown)|[a-z](Free|Destroy|Delete|Close)"
)
_CLOSING_METHODS = ("__del__", "__exit__", "close", "disconnect")
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
FACTORY = (
    "Pass a factory in place of the instance, as in `lambda: MyEnv()`, so that each worker makes its own. "
    "Outside an env, create it in the code that runs in the worker."
)


@dataclass(frozen=True)
class _HandleUse:
    """A call in `method`, of a function that is reached by `path`, with or for the instance's attribute `name`."""

    method: FunctionType
    path: tuple[str, ...]
    name: str  # Empty for a connection whose number the instance doesn't keep.


_uses: IdentityMap[tuple[_HandleUse, ...]] = IdentityMap()
_warned: IdentityMap[bool] = IdentityMap()


def may_hold_handle(cls: type) -> bool:
    """False for a class that says how to pickle itself, since its author has seen to the handle."""
    names = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return all(class_attribute(cls, name) is class_attribute(object, name) for name in names) and bool(_uses_in(cls))


def reduce_holder(walk: DumpContext, obj: Any) -> Reduction:
    cls = type(obj)
    for name, (function, is_certain) in handles_of(obj).items():
        part = f"whose `{name}` is" if name else "that has"
        what = f"a {short_name(cls)} {part} a handle to something in this process (see its call of {function})"
        if is_certain:
            raise NotSerializable(what, FACTORY)
        if not walk.hashing and not _warned.get(cls):
            _warned.put(cls, True)
            warn(f"Workers get a copy of what may be {what}. If so, the copies share it or lack it. {FACTORY}")
    return reduce_instance(walk, obj)


def handles_of(obj: object) -> dict[str, tuple[str, bool]]:
    """The attributes that look like open handles, each with the function that shows it, and whether that is certain."""
    found: dict[str, tuple[str, bool]] = {}
    reset = class_attribute(type(obj), "reset")
    renewed = {each.argval for each in _instructions(reset) if each.opname == "STORE_ATTR"}
    if type(reset) is FunctionType and "connect" in reset.__code__.co_names:
        renewed.add("")
    for use in _uses_in(type(obj)):
        if (called := _called(obj, use)) is None or not _is_open(obj, use.name, called[0]):
            continue
        owner, function = called
        is_native = type(function) is BuiltinFunctionType or class_attribute(type(function), "_restype_") is not None
        is_library = issubclass(type(owner), ModuleType)
        if is_native or is_library:
            # An env whose `reset` connects again may never use the old number.
            is_certain = (is_native or use.path[-1] == "disconnect") and use.name not in renewed
            if is_certain or use.name not in found:
                found[use.name] = ".".join(use.path), is_certain
    return found


def _is_open(obj: object, name: str, library: object) -> bool:
    if name:
        return type(value := _member(obj, name)) is int and value >= 0
    is_connected = _member(library, "isConnected")  # PyBullet's default client needs no id.
    return module_name(is_connected) == "pybullet" and bool(is_connected())


def _called(obj: object, use: _HandleUse) -> tuple[Any, Any] | None:
    """The function that is called and the object that has it; None for one that can't be freeing a handle."""
    root, *rest = use.path
    known = {**use.method.__globals__, **closure_of(use.method), use.method.__code__.co_varnames[0]: obj}
    owner, function = None, known[root] if root in known else sys.modules.get(root)
    for name in rest:
        owner, function = function, _member(function, name)
    bound_to = attribute(function, "__self__") if type(function) is BuiltinFunctionType else None
    home = package_of(module_name(function) or (module_name(type(bound_to)) if bound_to is not None else ""))
    is_standard = home in sys.stdlib_module_names and home not in ("posix", "nt", "ctypes")
    return None if function is None or is_standard or home == "numpy" else (owner, function)


def _member(owner: object, name: str) -> Any:
    # Not `getattr`: merely asking a PyBullet client for `disconnect` makes it forget its id.
    if class_attribute(type(owner), "_func_flags_") is not None:  # A ctypes library finds its functions on demand.
        return attribute(owner, name)
    return instance_variables(owner).get(name, class_attribute(type(owner), name))


def _uses_in(cls: type) -> tuple[_HandleUse, ...]:
    if (uses := _uses.get(cls)) is None:
        closing = [class_variables(base).get(name) for base in mro(cls) for name in _CLOSING_METHODS]
        names = {name for each in closing if type(each) is FunctionType for name in references(each.__code__).names}
        closing += [class_attribute(cls, name) for name in sorted(names)]
        making = [class_variables(base).get("__init__") for base in mro(cls)]
        uses = (*(use for each in closing for use in _freed(each)), *(use for each in making for use in _opened(each)))
        _uses.put(cls, uses)
    return uses


def _instructions(method: Any) -> list[dis.Instruction]:
    is_method = type(method) is FunctionType and method.__code__.co_argcount
    return list(dis.get_instructions(method.__code__)) if is_method else []


def _calls(method: Any) -> Iterator[tuple[tuple[str, ...], list[str], dis.Instruction]]:
    """For each call: the path to its function, the attributes of `self` among its arguments, and what comes next."""
    instructions = _instructions(method)
    paths: dict[object, list[str]] = {}  # By where the expression begins.
    for each, following in itertools.pairwise(instructions):
        if each.opname.startswith(_NAME_LOADS):
            paths.pop(start_of(each), None)
            paths[start_of(each)] = [each.argval if type(each.argval) is str else each.argval[-1]]
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and start_of(each) in paths:
            paths[start_of(each)].append(each.argval)
        elif each.opname in ("CALL", "CALL_KW") and start_of(each) in paths:
            later = list(paths.values())[list(paths).index(start_of(each)) + 1 :]
            own = [path[1] for path in later if len(path) == 2 and path[0] == method.__code__.co_varnames[0]]
            yield tuple(paths[start_of(each)]), own, following


def _freed(method: Any) -> Iterator[_HandleUse]:
    for path, own, _ in _calls(method):
        yield from (_HandleUse(method, path, name) for name in own if _FREES.search(path[-1]))


def _opened(method: Any) -> Iterator[_HandleUse]:
    if type(method) is FunctionType and "connect" in method.__code__.co_names:
        instructions = _instructions(method)
        for path, _, following in _calls(method):
            store = instructions[min(instructions.index(following) + 1, len(instructions) - 1)]
            is_kept = following.opname.startswith("LOAD_") and store.opname == "STORE_ATTR"
            if path[-1] == "connect":
                yield _HandleUse(method, path, store.argval if is_kept else "")
