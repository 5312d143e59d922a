"""Detects objects that hold a handle into a native library.

A handle such as a PyBullet client's id is a plain integer, so it would pickle. Its copies would then share one
simulation, or have none, or close the original's. It is recognised by what the class does with it: `__init__` gets it
from a library's `connect`, or a closing method passes it to a function that frees it.
"""

import dis
import re
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeGuard

from nbrollout.serialization.bytecode import calls_in, references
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

_FREEING_NAME = re.compile(
    r"(^|_)(disconnect|free|destroy|delete|dispose|release|close|shutdown)|[a-z](Free|Destroy|Delete|Close)"
)
_CLOSING_METHODS = ("__del__", "__exit__", "close", "disconnect")
FACTORY_ADVICE = (
    "Pass a factory in place of the instance, as in `lambda: MyEnv()`, so that each worker makes its own. "
    "Outside an env, create it in the code that runs in the worker."
)


class _HandleCall(NamedTuple):
    """A call that seems to open or free a handle, such as `pybullet.disconnect(self.client)`."""

    method: Any  # The method that makes the call. If it were a `FunctionType`, mypy would take it for a bound method.
    path: tuple[str, ...]  # The dotted name of the function that it calls.
    name: str  # The attribute that holds the handle, or "" for a connection whose number the instance doesn't keep.


_calls: IdentityMap[list[_HandleCall]] = IdentityMap()


def may_hold_handle(cls: type) -> bool:
    """Whether instances need `reduce_checking_handles`. A class that says how to pickle itself is trusted."""
    names = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return all(class_attribute(cls, name) is class_attribute(object, name) for name in names) and bool(_calls_of(cls))


def reduce_checking_handles(context: DumpContext, obj: object) -> Reduction:
    """Refuse an object that holds an open handle, unless a copy would open its own before it uses the number."""
    cls = type(obj)
    for name, function in handles_of(obj).items():
        if not _is_renewed(cls, name):
            part = f"whose `{name}` is" if name else "that has"
            what = f"a {short_name(cls)} {part} a handle to something in this process (see its call of {function})"
            raise NotSerializable(what, FACTORY_ADVICE)
    return reduce_instance(context, obj)


def handles_of(obj: object) -> dict[str, str]:
    """The attributes that look like open handles, each with the name of the function that opens or frees it."""
    found: dict[str, str] = {}
    for call in _calls_of(type(obj)):
        owner, function = _resolve(obj, call)
        is_native = type(function) is BuiltinFunctionType or class_attribute(type(function), "_restype_") is not None
        is_library = is_native or issubclass(type(owner), ModuleType)
        if is_library and _can_manage_handles(function) and _is_open(obj, call.name, owner):
            found.setdefault(call.name, ".".join(call.path))
    return found


def _resolve(obj: object, call: _HandleCall) -> tuple[object, object]:
    """The object that has the called function, and the function. Either is None if it can't be found."""
    root, *rest = call.path
    known = {**call.method.__globals__, **closure_of(call.method), call.method.__code__.co_varnames[0]: obj}
    owner = None
    function = known.get(root, sys.modules.get(root))
    for name in rest:
        owner = function
        function = _member(function, name)
    return owner, function


def _member(owner: object, name: str) -> Any:
    # This avoids `getattr`, because merely asking a PyBullet client for `disconnect` makes it forget its id.
    if class_attribute(type(owner), "_func_flags_") is not None:  # A ctypes library finds its functions on demand.
        return attribute(owner, name)
    return instance_variables(owner).get(name, class_attribute(type(owner), name))


def _can_manage_handles(function: object) -> bool:
    """Whether the function could be one that opens or frees a native handle, and isn't merely named like one.

    NumPy's functions, such as `np.delete`, aren't, and in the standard library only those of `os` and `ctypes` are.
    `plt.close` isn't either, because the figure's number that it takes works in any process.
    """
    bound_to = attribute(function, "__self__") if type(function) is BuiltinFunctionType else None
    package = package_of(module_name(function) or (module_name(type(bound_to)) if bound_to is not None else ""))
    is_standard = package in sys.stdlib_module_names and package not in ("posix", "nt", "ctypes")
    return function is not None and not is_standard and package not in ("numpy", "matplotlib")


def _is_open(obj: object, name: str, library: object) -> bool:
    if name:
        value = _member(obj, name)
        return type(value) is int and value >= 0
    is_connected = _member(library, "isConnected")  # PyBullet's default client is used without an id.
    return module_name(is_connected) == "pybullet" and bool(is_connected())


def _is_renewed(cls: type, name: str) -> bool:
    """Whether `reset` opens the handle again before it, or a method that it calls, uses the old number."""
    reset = class_attribute(cls, "reset")
    if not _is_method(reset):
        return False
    if not name:
        return "connect" in reset.__code__.co_names
    return _first_use(cls, reset, name, {"reset"}) == "STORE_ATTR"


def _first_use(cls: type, method: FunctionType, name: str, seen: set[str]) -> str | None:
    """The operation with which a method first touches an attribute, also by way of other methods."""
    for each in dis.get_instructions(method):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") and each.argval not in seen:
            if each.argval == name:
                return each.opname
            seen.add(each.argval)
            called = class_attribute(cls, each.argval)
            use = _first_use(cls, called, name, seen) if _is_method(called) else None
            if use:
                return use
    return None


def _is_method(value: object) -> TypeGuard[FunctionType]:
    return type(value) is FunctionType and value.__code__.co_argcount > 0


def _calls_of(cls: type) -> list[_HandleCall]:
    calls = _calls.get(cls)
    return _calls.put(cls, list(_find_calls(cls))) if calls is None else calls


def _find_calls(cls: type) -> Iterator[_HandleCall]:
    """The calls that free an attribute, in closing methods and their helpers; then those of `connect` in `__init__`."""
    closing = [class_variables(base).get(name) for base in mro(cls) for name in _CLOSING_METHODS]
    helpers = {name for each in closing if type(each) is FunctionType for name in references(each.__code__).names}
    for method in filter(_is_method, closing + [class_attribute(cls, name) for name in sorted(helpers)]):
        for path, passed, _ in calls_in(method.__code__):
            yield from (_HandleCall(method, path, name) for name in passed if _FREEING_NAME.search(path[-1]))
    for base in mro(cls):
        init = class_variables(base).get("__init__")
        if _is_method(init) and "connect" in init.__code__.co_names:
            yield from (
                _HandleCall(init, path, name) for path, _, name in calls_in(init.__code__) if path[-1] == "connect"
            )
