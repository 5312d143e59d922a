"""Functions, their globals and closures, and modules."""

import builtins
import contextlib
import importlib
import itertools
import marshal
import sys
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from nbrollout.serialization import cell_source
from nbrollout.serialization.bytecode import identifiers, references
from nbrollout.serialization.context import Call, DumpContext, NotSerializable, Reduction, nothing, staged
from nbrollout.serialization.identity import token
from nbrollout.serialization.introspection import namespace_of, short_name
from nbrollout.serialization.modules import goes_by_name, is_importable, is_local
from nbrollout.serialization.reducers.eval_globals import guard_globals

_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")
_ENV_MAKERS = frozenset({"make", "make_vec", "spec", "make_vec_env", "make_atari_env", "RolloutPool"})


def note_code(walk: DumpContext, code: CodeType) -> None:
    """Record the modules and env ids that running `code` may ask for."""
    if id(code) in walk.codes:
        return
    found = references(code)
    walk.modules |= found.imports
    walk.names |= found.names
    walk.strings |= found.strings
    walk.codes.add(id(code))
    walk.rebinds |= found.rebinds
    walk.mutates |= found.mutates
    if found.evaluates or not {"getattr", "vars", "__dict__"}.isdisjoint(found.names):
        walk.names.update(filter(str.isidentifier, found.strings))
    walk.makes_envs |= not _ENV_MAKERS.isdisjoint(found.names)


def reduce_function(walk: DumpContext, function: FunctionType) -> Reduction:
    if goes_by_name(function):
        module = function.__module__
        walk.modules.add(module)
        walk.makes_envs |= function.__name__ in _ENV_MAKERS
        if is_local(module):
            walk.names.update(function.__qualname__.split("."))
            note_code(walk, function.__code__)
        return NotImplemented

    code, namespace = function.__code__, function.__globals__
    if library := _library_of(walk, function):
        walk.modules.add(library)
        if is_local(library):
            note_code(walk, code)
        new_namespace = walk.stand_in(namespace, _module_namespace, library)
    else:
        basics = tuple((key, namespace[key]) for key in ("__name__", "__package__", "__file__") if key in namespace)
        new_namespace = walk.stand_in(namespace, _new_namespace, basics)
        note_code(walk, code)
        walk.has_moving_parts |= references(code).assigns_globals
        if not walk.hashing and code.co_filename not in walk.sources:
            walk.sources[code.co_filename] = cell_source.lines_of(code.co_filename)

    cells = tuple(walk.stand_in(cell, _new_cell) for cell in function.__closure__ or ())
    steps = [
        Call(_set_attributes, function, {name: getattr(function, name) for name in _ATTRIBUTES}),
        Call(_set_defaults, function, _defaults_of(function), function.__kwdefaults__),
        Call(_fill_closure, function, closure_of(function)),
        Call(_set_attributes, function, vars(function)),
    ]
    if id(function) not in walk.methods:
        steps += globals_of(walk, function)
    return staged(_new_function, (code, new_namespace, cells), *steps)


def globals_of(walk: DumpContext, function: FunctionType) -> tuple[Call, ...]:
    """The steps that give the copy of `function` the globals it names."""
    if _library_of(walk, function):
        return ()
    found, namespace = references(function.__code__), function.__globals__
    values = {name: namespace[name] for name in found.globals if name in namespace}
    reached = [*values.values(), *closure_of(function).values(), *(function.__defaults__ or ())]
    texts = [value for value in reached if type(value) is str]
    walk.strings.update(texts)
    if found.evaluates:
        values |= {name: namespace[name] for name in identifiers([*found.strings, *texts]) if name in namespace}
    if "display" in found.globals and "display" not in namespace:  # IPython adds it to the builtins.
        values["display"] = _display
    steps = [Call(_fill_globals, function, values)]
    if not walk.hashing:
        steps[:0] = import_submodules(reached, found.names)
        if found.evaluates:
            steps.append(Call(guard_globals, function, " ".join(map(str, namespace))))
    return tuple(steps)


def _library_of(walk: DumpContext, function: FunctionType) -> str | None:
    """The installed module whose globals this closure uses: those are that library's business, not ours to copy."""
    name = function.__globals__.get("__name__", "")
    is_imported = is_importable(name) and namespace_of(sys.modules[name]) is function.__globals__
    return name if is_imported and (walk.shares_modules or not is_local(name)) else None


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # Not yet assigned.
            values[name] = cell.cell_contents
    return values


def _defaults_of(function: FunctionType) -> dict[str | int, Any]:
    """Last first, and by name so that an error can give it."""
    code = function.__code__
    names = itertools.chain(reversed(code.co_varnames[: code.co_argcount]), itertools.count())
    return dict(zip(names, reversed(function.__defaults__ or ())))  # type: ignore[arg-type]


def import_submodules(values: Iterable[object], names: Iterable[str]) -> tuple[Call, ...]:
    """After `import a.b`, code names only `a`, and importing that alone wouldn't give it `a.b`."""
    submodules = tuple(_submodules(values, names))
    return (Call(_import_all, submodules),) if submodules else ()


def _submodules(values: Iterable[object], names: Iterable[str]) -> Iterator[str]:
    pending = [namespace_of(value).get("__name__") for value in values if issubclass(type(value), ModuleType)]
    while pending:
        parent = pending.pop()
        children = sorted(child for name in names if is_importable(child := f"{parent}.{name}"))
        pending += children
        yield from children


def reduce_code(walk: DumpContext, code: CodeType) -> Reduction:
    return (nothing, (token(code),)) if walk.hashing else (marshal.loads, (marshal.dumps(code),))


def reduce_method(walk: DumpContext, method: MethodType) -> Reduction:
    if short_name(type(method.__func__)) == "cython_function_or_method":
        return getattr, (method.__self__, method.__name__)
    return _bind, (method.__func__, method.__self__)


def reduce_module(walk: DumpContext, module: ModuleType) -> Reduction:
    name = str(namespace_of(module).get("__name__", ""))
    if module is sys.modules.get("__main__"):
        raise NotSerializable("the notebook's whole namespace, __main__", "Name the variables that you need instead.")
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow is not None and module is vars(tensorflow).get("keras"):  # A lazy loader that renames itself.
        return getattr, (tensorflow, "keras")
    if sys.modules.get(name) is not module:
        name = next((key for key, other in list(sys.modules.items()) if other is module), name)
    is_lazy = type(module) is not ModuleType and name not in sys.modules
    if is_lazy or is_importable(name):
        walk.modules.add(name)
        walk.module_objects.append(module)
        return importlib.import_module, (name,)
    skipped = ("__builtins__", "__spec__", "__loader__")
    values = {key: value for key, value in namespace_of(module).items() if key not in skipped}
    return staged(ModuleType, (name,), Call(_set_attributes, module, values))


def _bind(function: Any, instance: object) -> MethodType:
    return MethodType(function, instance)


def _new_cell() -> CellType:
    return CellType()


def _new_namespace(basics: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return dict(basics, __builtins__=builtins)


def _module_namespace(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(name))


def _new_function(code: CodeType, namespace: dict[str, Any], cells: tuple[CellType, ...]) -> FunctionType:
    return FunctionType(code, namespace, closure=cells)


def _set_attributes(obj: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(obj, name, value)


def _set_defaults(function: FunctionType, positional: dict[str | int, Any], named: dict[str, Any] | None) -> None:
    function.__defaults__, function.__kwdefaults__ = tuple(reversed(positional.values())) or None, named


def _display(*objects: object, **options: object) -> None:
    print(*map(repr, objects), sep="\n")


def _fill_closure(function: FunctionType, values: dict[str, Any]) -> None:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if name in values:
            cell.cell_contents = values[name]


def _fill_globals(function: FunctionType, values: dict[str, Any]) -> None:
    function.__globals__.update(values)


def _import_all(names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(ImportError):  # An alias that only its package can make.
            importlib.import_module(name)
