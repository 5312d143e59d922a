"""A step in Numba's compilation, in a worker, that refuses or corrects what would silently differ from Python."""

import functools
import math
import operator
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import analysis, ir, ir_utils
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.errors import NumbaError, TypingError
from numba.core.untyped_passes import InlineClosureLikes
from numba.extending import intrinsic

from nbrollout.envs.compiled import numba_types

failures: dict[Any, Exception] = {}
"""The functions that didn't compile, with the reason. Those that others call come first."""


class EnvCompiler(CompilerBase):
    """Numba's usual pipeline with `MatchPython` in it."""

    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(MatchPython, InlineClosureLikes)
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        try:
            result = super().compile_extra(function)
        except Exception as error:
            failures[function] = error
            raise
        failures.pop(function, None)  # Numba tries a function with several types, and only one need work.
        return result


@register_pass(mutates_CFG=False, analysis_only=False)
class MatchPython(FunctionPass):
    """Replaces some statements of a function by calls that behave as Python does."""

    _name = "nbrollout_match_python"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        code = state.func_ir
        code._definitions = ir_utils.build_definitions(code.blocks)
        loop_starts = analysis.compute_cfg_from_blocks(code.blocks).loops()
        for label, block in code.blocks.items():
            statements, block.body = block.body, []
            is_for = any(getattr(getattr(each, "value", None), "op", "") == "iternext" for each in statements)
            if label in loop_starts and not is_for:
                _assign(block, _call(block, numba_types.poll_for_interrupt, [], block.loc))
            for statement in statements:
                if isinstance(statement, ir.SetAttr):
                    arguments = [statement.target, statement.value]
                    _assign(block, _call(block, _setter(statement.attr), arguments, statement.loc))
                    continue
                if isinstance(statement, ir.Assign):
                    statement.value = _corrected(code, block, statement.value)
                block.append(statement)
        code._definitions = ir_utils.build_definitions(code.blocks)
        return True


def _corrected(code: Any, block: Any, value: Any) -> Any:
    known, operation = _constant(code, value), getattr(value, "op", "")
    owner = getattr(known, "__self__", known)
    if known is random or known is np.random or isinstance(owner, random.Random | np.random.RandomState):
        raise TypingError("It draws from a global generator. Use the rng that start and advance are given.", value.loc)
    if operation == "binop" and value.fn is operator.pow:
        return _call(block, numba_types.power, [value.lhs, value.rhs], value.loc)
    if operation == "call":
        function = ir_utils.guard(ir_utils.get_definition, code, value.func)
        if _constant(code, function) is math.pow and len(value.args) == 2:
            base = _assign(block, _call(block, float, value.args[:1], value.loc))
            return _call(block, numba_types.power, [base, value.args[1]], value.loc)
        if getattr(function, "attr", "") == "integers" and len(value.args) == 1 and "high" not in dict(value.kws):
            value.args = [_assign(block, ir.Const(0, value.loc)), *value.args]  # Numba's version needs both ends.
    return value


def _constant(code: Any, value: Any) -> Any:
    """The object that a global, or an attribute of a global, stands for. Otherwise None."""
    if isinstance(value, ir.Global | ir.FreeVar):
        return value.value
    if getattr(value, "op", "") == "getattr":
        owner = _constant(code, ir_utils.guard(ir_utils.get_definition, code, value.value))
        return None if owner is None else getattr(owner, value.attr, None)
    return None


def _assign(block: Any, value: Any) -> Any:
    """Adds a statement that puts the value in a new variable, and returns that."""
    variable = ir.Var(block.scope, ir_utils.mk_unique_var("$added"), value.loc)
    block.append(ir.Assign(value, variable, value.loc))
    return variable


def _call(block: Any, function: Any, arguments: list[Any], location: Any) -> Any:
    return ir.Expr.call(_assign(block, ir.Global(function.__name__, function, location)), arguments, (), location)


class FieldError(NumbaError):
    """An assignment that can't be compiled. `compiler` finds it by this name in Numba's own message."""


@functools.cache
def _setter(name: str) -> Callable[..., Any]:
    """The function that replaces `self.name = value`. Numba itself would round a float, and overrun an array."""

    @intrinsic
    def set_field(typing_context: Any, record: Any, value: Any) -> Any:
        if name not in getattr(record, "assignable", ()):
            raise FieldError(f"{name} is assigned, so it must be an annotated field, as in `{name}: float = 0.0`.")
        field = record.typeof(name)
        is_array = isinstance(field, types.Array)
        own, given = (field.dtype, getattr(value, "dtype", None)) if is_array else (field, types.unliteral(value))
        is_flag = isinstance(own, types.Boolean) and getattr(value, "literal_value", None) in (0, 1)
        if not (_rank(given) <= _rank(own) or is_flag) or getattr(value, "ndim", 0) != getattr(field, "ndim", 0):
            raise FieldError(f"The field {name} holds {_words(field)}, and is given {_words(value)}.")

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            if not is_array:
                return context.get_setattr(name, signature)(builder, arguments) or context.get_dummy_value()
            view = context.get_getattr(record, name)(context, builder, record, arguments[0], name)
            return context.compile_internal(builder, _copy, types.none(field, value), [view, arguments[1]])

        return types.none(record, value), generate

    return set_field


def _copy(field: Any, value: Any) -> None:
    if field.shape != value.shape:
        raise ValueError("An array field must keep its shape.")
    whole = value.copy()  # The value may be a view of the field itself.
    for index in np.ndindex(field.shape):
        field[index] = whole[index]


def _rank(kind: Any) -> int:
    """A field can hold the kinds of number that rank no higher than its own."""
    kinds = (types.Boolean, types.Integer, types.Float, object)
    return next(rank for rank, each in enumerate(kinds) if isinstance(kind, each))


def _words(kind: Any) -> str:
    return f"a {kind.ndim}-D array of {kind.dtype}" if isinstance(kind, types.Array) else str(types.unliteral(kind))
