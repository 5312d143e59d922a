"""Reducers for functions, with their globals and closures, and for modules."""

import builtins
import contextlib
import importlib
import itertools
import marshal
import re
import sys
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType

from nbrollout.serialization import cell_source
from nbrollout.serialization.bytecode import references
from nbrollout.serialization.context import Call, DumpContext, NotSerializable, Reduction, build_then, noop
from nbrollout.serialization.introspection import namespace_of, short_name
from nbrollout.serialization.modules import is_found_by_name, is_importable, is_user_module
from nbrollout.serialization.reducers.eval_globals import guard_globals

_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")
# Code that names one of these may make an env from an id, which the worker must then have registered.
_ENV_MAKERS = frozenset({"make", "make_vec", "spec", "make_vec_env", "make_atari_env", "RolloutPool"})


def record_code(context: DumpContext, code: CodeType) -> None:
    """Record the modules, variables and env ids that running `code` may ask for."""
    if id(code) in context.codes:
        return
    found = references(code)
    context.include(found)
    context.codes.add(id(code))
    # Code that calls `eval`, `getattr` or the like may use any of its strings as the name of a variable.
    if found.evaluates or not {"getattr", "vars", "__dict__"}.isdisjoint(found.names):
        context.names.update(filter(str.isidentifier, found.strings))
    context.makes_envs |= not _ENV_MAKERS.isdisjoint(found.names)


def reduce_function(context: DumpContext, function: FunctionType) -> Reduction:
    """Send a function by name if a worker can import it, and otherwise by value, with the globals that it names."""
    if is_found_by_name(function):
        context.makes_envs |= function.__name__ in _ENV_MAKERS
        if context.record_name(function):
            record_code(context, function.__code__)
        return NotImplemented

    code = function.__code__
    namespace = function.__globals__
    if module := _shared_module(context, function):
        context.modules.add(module)
        if is_user_module(module):
            record_code(context, code)
        new_namespace = context.replacement_for(namespace, _module_namespace, module)
    else:
        identity = tuple((key, namespace[key]) for key in ("__name__", "__package__", "__file__") if key in namespace)
        new_namespace = context.replacement_for(namespace, _new_namespace, identity)
        record_code(context, code)
        context.has_mutable_state |= references(code).assigns_globals
        if not context.hashing and code.co_filename not in context.sources:
            context.sources[code.co_filename] = cell_source.lines_of(code.co_filename)

    # The function is built empty and then filled, because its closure and globals may refer to the function itself.
    cells = tuple(context.replacement_for(cell, CellType) for cell in function.__closure__ or ())
    steps = [
        Call(_set_attributes, function, {name: getattr(function, name) for name in _ATTRIBUTES}),
        Call(_set_defaults, function, _defaults_of(function), function.__kwdefaults__),
        Call(_fill_closure, function, closure_of(function)),
        Call(_set_attributes, function, vars(function)),
    ]
    if id(function) not in context.methods:
        steps += global_steps(context, function)
    return build_then(FunctionType, (code, new_namespace, None, None, cells), *steps)


def global_steps(context: DumpContext, function: FunctionType) -> tuple[Call, ...]:
    """The loading steps that give the copy of `function` the globals that it names."""
    if _shared_module(context, function):
        return ()
    found = references(function.__code__)
    namespace = function.__globals__
    values = {name: namespace[name] for name in found.globals if name in namespace}
    reached = [*values.values(), *closure_of(function).values(), *(function.__defaults__ or ())]
    texts = [value for value in reached if type(value) is str]
    context.strings.update(texts)
    if found.evaluates:
        words = {word for text in (*found.strings, *texts) for word in re.findall(r"[^\W\d]\w*", text)}
        values |= {name: namespace[name] for name in sorted(words) if name in namespace}
    # IPython adds `display` to the builtins, and a worker has no IPython.
    if "display" in found.globals and "display" not in namespace:
        values["display"] = _display
    steps = [Call(_fill_globals, function, values)]
    if not context.hashing:
        steps[:0] = import_submodules(reached, found.names)
        if found.evaluates:
            steps.append(Call(guard_globals, function, " ".join(map(str, namespace))))
    return tuple(steps)


def _shared_module(context: DumpContext, function: FunctionType) -> str | None:
    """The module whose namespace the copy of `function` should use as its globals, or None if they must be copied.

    A closure that a library made, such as a decorator's wrapper, must see the worker's own import of that library.
    """
    name = function.__globals__.get("__name__", "")
    is_imported = is_importable(name) and namespace_of(sys.modules[name]) is function.__globals__
    return name if is_imported and (context.imports_user_modules or not is_user_module(name)) else None


def closure_of(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values[name] = cell.cell_contents
    return values


def _defaults_of(function: FunctionType) -> dict[str | int, object]:
    """The positional defaults, last first. They are keyed by parameter so that an error message can name it."""
    code = function.__code__
    names = itertools.chain(reversed(code.co_varnames[: code.co_argcount]), itertools.count())
    return dict(zip(names, reversed(function.__defaults__ or ())))  # type: ignore[arg-type]


def import_submodules(values: Iterable[object], names: Iterable[str]) -> tuple[Call, ...]:
    """The step that imports the submodules of `values` that are among `names`.

    After `import a.b`, code has only the global `a`, and importing just that wouldn't give it `a.b`.
    """
    submodules = []
    pending = [namespace_of(value).get("__name__") for value in values if issubclass(type(value), ModuleType)]
    while pending:
        parent = pending.pop()
        children = sorted(filter(is_importable, [f"{parent}.{name}" for name in names]))
        pending += children
        submodules += children
    return (Call(_import_all, tuple(submodules)),) if submodules else ()


def reduce_code(context: DumpContext, code: CodeType) -> Reduction:
    """Use `marshal`, which keeps the file name that tracebacks and AutoGraph need to find a cell's lines."""
    return (noop, (context.token(code),)) if context.hashing else (marshal.loads, (marshal.dumps(code),))


def reduce_method(context: DumpContext, method: MethodType) -> Reduction:
    """Send a bound method's function too, unless Cython made it. Pickle sends only a name, which may not find it."""
    if short_name(type(method.__func__)) == "cython_function_or_method":
        return getattr, (method.__self__, method.__name__)
    return MethodType, (method.__func__, method.__self__)


def reduce_module(context: DumpContext, module: ModuleType) -> Reduction:
    """Send a module by name if a worker can import it, and otherwise with all of its variables."""
    name = str(namespace_of(module).get("__name__", ""))
    if module is sys.modules.get("__main__"):
        raise NotSerializable("the notebook's whole namespace, __main__", "Name the variables that you need instead.")
    tensorflow = sys.modules.get("tensorflow")
    # `tf.keras` is a lazy loader whose name changes once it has loaded, so it can't be imported by that name.
    if tensorflow is not None and module is vars(tensorflow).get("keras"):
        return getattr, (tensorflow, "keras")
    if sys.modules.get(name) is not module:
        name = next((key for key, other in list(sys.modules.items()) if other is module), name)
    is_lazy = type(module) is not ModuleType and name not in sys.modules
    if is_lazy or is_importable(name):
        context.modules.add(name)
        context.module_objects.append(module)
        return importlib.import_module, (name,)
    skipped = ("__builtins__", "__spec__", "__loader__")
    values = {key: value for key, value in namespace_of(module).items() if key not in skipped}
    return build_then(ModuleType, (name,), Call(_set_attributes, module, values))


def _new_namespace(identity: Iterable[tuple[str, object]]) -> dict[str, object]:
    return dict(identity, __builtins__=builtins)


def _module_namespace(name: str) -> dict[str, object]:
    return vars(importlib.import_module(name))


def _set_attributes(obj: object, values: dict[str, object]) -> None:
    for name, value in values.items():
        setattr(obj, name, value)


def _set_defaults(function: FunctionType, positional: dict[str | int, object], named: dict[str, object] | None) -> None:
    function.__defaults__ = tuple(reversed(positional.values())) or None
    function.__kwdefaults__ = named


def _display(*objects: object, **options: object) -> None:
    print(*map(repr, objects), sep="\n")


def _fill_closure(function: FunctionType, values: dict[str, object]) -> None:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if name in values:
            cell.cell_contents = values[name]


def _fill_globals(function: FunctionType, values: dict[str, object]) -> None:
    function.__globals__.update(values)


def _import_all(names: Iterable[str]) -> None:
    for name in names:
        # The name may be an alias in sys.modules that only its package can create.
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
