"""Compiles a `CompiledEnv`'s own methods with Numba, in a worker, with `self` a record of a structured array."""

import functools
import inspect
import linecache
import re
import warnings
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import models, overload_attribute, overload_method, register_model

from nbrollout.envs.compiled import kernels, numba_pass, numba_types
from nbrollout.envs.compiled.layout import (
    OWN_FIELDS,
    ClassCode,
    Layout,
    NotCompilable,
    function_of,
    is_own_function,
    is_own_module,
    names_in,
)
from nbrollout.serialization.reducers.functions import closure_of

_OPTIONS = {"boundscheck": True, "pipeline_class": numba_pass.EnvCompiler, "no_cfunc_wrapper": True}
_OPTIONS["no_cpython_wrapper"] = True
_ADVICE = {
    "Unknown attribute": "Numba doesn't know the attribute {}. Of self, it knows methods, numbers, tuples and arrays.",
    "Untyped global name": "Numba can't use {}. It knows functions, numbers, tuples and NumPy arrays.",
}


class Program:
    """The machine code for envs of one layout. It raises `NotCompilable` if Numba can't make it."""

    def __init__(self, layout: Layout, code: ClassCode) -> None:
        self.layout, self._copies = layout, dict[Any, Any]()
        self.may_draw_in_steps = code.may_draw_in_steps
        self.dtype = np.dtype([*OWN_FIELDS, *layout.fields], align=True)
        self.record = record = _record_type(self.dtype, layout.state)
        for name, member in code.methods.items():
            function = function_of(member)
            function = (
                _without_self(self._jitted(function)) if isinstance(member, staticmethod) else self._copy(function)
            )
            _register(overload_attribute if isinstance(member, property) else overload_method, record, name, function)
        for name, constant in layout.constants:
            _register(overload_attribute, record, name, _giving(constant.value))
        _register(overload_attribute, record, "np_random", _own_generator)
        self._place = function_of(code.methods["advance"]).__code__
        self.step = self.compiled(*kernels.step_kernel(layout, record))

    def compiled(self, kernel: Any, signature: Any) -> Callable[..., Any]:
        """Compiles a function that calls the env's methods on values of the type `record`."""
        numba_pass.failures.clear()
        try:
            with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning), numba_types.quick_errors():
                function = numba.njit(signature, nogil=True, no_cfunc_wrapper=True)(kernel)
        except Exception as error:
            raise NotCompilable(_reason(error)) from error
        # Compiled code has no frames. This one stands in for them in a traceback, and in the report of a timeout.
        call = functools.partial(
            lambda kernel, *arguments: kernel(*arguments), function.overloads[signature].entry_point
        )
        call.func.__code__ = call.func.__code__.replace(
            co_filename=self._place.co_filename,
            co_firstlineno=self._place.co_firstlineno,
            co_name=f"the compiled methods of {self.layout.cls.__name__}",
        )
        call.keeps = function  # type: ignore[attr-defined]
        return call

    def _copy(self, function: Any) -> Any:
        """The same code, with compiled versions of the functions that it calls. The user's objects stay as they are."""
        if function not in self._copies:
            names, outer = names_in(function.__code__), function.__globals__
            namespace = {key: outer[key] for key in ("__name__", "__builtins__") if key in outer}
            cells = {name: CellType() for name in function.__code__.co_freevars}
            self._copies[function] = copied = FunctionType(
                function.__code__, namespace, None, function.__defaults__, tuple(cells.values())
            )
            copied.__kwdefaults__ = function.__kwdefaults__
            namespace.update({name: self._usable(outer[name], names) for name in names if name in outer})
            for name, value in closure_of(function).items():
                cells[name].cell_contents = self._usable(value, names)
        return self._copies[function]

    def _jitted(self, function: Any) -> Any:
        copied = self._copy(function)
        return self._copies.setdefault(copied, numba.njit(**_OPTIONS)(copied))

    def _usable(self, value: Any, names: list[str]) -> Any:
        if is_own_module(value):
            module = ModuleType(value.__name__)
            for name in set(names) & vars(value).keys():
                setattr(module, name, self._usable(vars(value)[name], [each for each in names if each != name]))
            return module
        if isinstance(value, numba.core.dispatcher.Dispatcher):  # It is compiled again, with its bounds checked.
            value = value.py_func
        return self._jitted(value) if is_own_function(value) else value


def _record_type(dtype: np.dtype, assignable: list[str]) -> Any:
    """Numba's type for such a record, in a class of its own, to which one env's methods can be added."""
    plain, cls = numba.from_dtype(dtype), type("EnvRecord", (types.Record,), {"assignable": assignable})
    register_model(cls)(models.RecordModel)
    fields = [(name, {"type": field.type, "offset": field.offset}) for name, field in plain.fields.items()]
    return cls(fields, plain.size, plain.aligned)


def _register(overload: Any, record: Any, name: str, function: Any) -> None:
    def implementation(*args: Any, **kwargs: Any) -> Any:
        return function

    implementation.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    overload(type(record), name, strict=False, jit_options=_OPTIONS)(implementation)


def _giving(value: Any) -> Any:
    return lambda self: value


def _without_self(function: Any) -> Any:
    return lambda self, *arguments: function(*arguments)


def _own_generator(self: Any) -> Any:
    return numba_types.generator_at(self._generator)


def _reason(outermost: Exception) -> str:
    """Names the innermost line of the user's that didn't compile, with the first sentence of Numba's long message."""
    own = [each for each in numba_pass.failures.items() if each[0].__code__.co_filename != __file__]
    function, error = min(own, key=lambda each: _line_of(*each) is None, default=(None, outermost))
    text = re.sub(r"\x1b\[[\d;]*m", "", str(getattr(error, "msg", error)))
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in nopython")]
    what = lines[0] if lines else type(error).__name__
    if found := re.search(r"FieldError: (.*)", text):
        what = found[1]
    elif found := re.match(rf"({'|'.join(_ADVICE)}) ('\w+')", what):
        what = _ADVICE[found[1]].format(found[2])
    elif what.startswith("No implementation of function") and len(lines) > 1:
        what = f"Numba has no {lines[1].removeprefix('>>> ')}."
    what = re.sub(r" Raised from .*", "", what)
    what = re.sub(r"Record\(.*?;\d+;\w+\)", "self", what)[:300]
    if function is None:
        return f"Numba can't compile it. Each method must take and return what the manual says. {what}"
    file, line = function.__code__.co_filename, _line_of(function, error) or function.__code__.co_firstlineno
    source = linecache.getline(file, line).strip()
    return f'a line doesn\'t compile. {what}\n  File "{file}", line {line}, in {function.__name__}\n    {source}'


def _line_of(function: Any, error: Exception) -> int | None:
    """The line that the error points to, if that is in this function and not in one that it calls."""
    code, location = function.__code__, getattr(error, "loc", None)
    if getattr(location, "filename", None) == code.co_filename:
        line = location.line  # type: ignore[union-attr]
    else:
        found = re.search(rf"{re.escape(code.co_filename)} \((\d+)\)", str(error))
        line = int(found[1]) if found else 0
    return line if code.co_firstlineno <= line <= max(each or 0 for *_, each in code.co_lines()) else None
