"""Teaches Numba, in a worker, what compiled envs need besides records: generators by address, and NumPy's results."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, imputils
from numba.extending import intrinsic, overload, overload_method, register_jitable
from numba.np import arrayobj

_GENERATOR = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
_LOOPS_PER_POLL = 1 << 22


@intrinsic
def generator_at(typing_context: Any, address: Any) -> Any:
    """A generator from the address of NumPy's `bitgen_t`. Unlike one from a list, it costs nothing until it is used."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        generator = cgutils.create_struct_proxy(_GENERATOR)(context, builder)
        bits = cgutils.create_struct_proxy(generator._datamodel.get_type("bit_generator"))(context, builder)
        words = builder.inttoptr(arguments[0], context.get_value_type(types.uintp).as_pointer())
        for at, name in enumerate(("state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double")):
            setattr(bits, name, builder.load(cgutils.gep(builder, words, at)))
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()

    return _GENERATOR(types.uintp), generate


@intrinsic
def uncounted(typing_context: Any, array: Any) -> Any:
    """The same array without a reference count, which would cost more per view than a simple env's step does."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        view.meminfo = cgutils.get_null_value(view.meminfo.type)
        return view._getvalue()

    return array(array), generate


@intrinsic
def not_none(typing_context: Any, value: Any) -> Any:
    """The value of an optional argument. Numba converts it as it passes it in."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return imputils.impl_ret_borrowed(context, builder, value.type, arguments[0])

    return value.type(value.type), generate


@intrinsic
def floats_at(typing_context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.float32)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.uintp), generate


@intrinsic
def call_object_at(typing_context: Any, address: Any) -> Any:
    """Calls the Python object that has this `id`, without arguments."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python = context.get_python_api(builder)
        lock = python.gil_ensure()
        result = python.call_function_objargs(builder.inttoptr(arguments[0], python.pyobj), [])
        python.decref(result)
        python.gil_release(lock)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(types.uintp), generate


@intrinsic
def poll_for_interrupt(typing_context: Any) -> Any:
    """Lets Python handle signals now and then, so that Stop ends an endless loop on the notebook's own thread."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        counter = cgutils.alloca_once(builder, word, zfill=False)
        with builder.goto_entry_block():
            builder.store(word(1), counter)
        count = builder.load(counter)
        builder.store(builder.add(count, word(1)), counter)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.urem(count, word(_LOOPS_PER_POLL)))):
            python = context.get_python_api(builder)
            lock = python.gil_ensure()
            check = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(ir.IntType(32), []), "PyErr_CheckSignals"
            )
            has_raised = cgutils.is_not_null(builder, builder.call(check, []))
            python.gil_release(lock)
            with builder.if_then(has_raised):
                context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(), generate


@intrinsic
def _library_power(typing_context: Any, base: Any, exponent: Any) -> Any:
    kind = types.float32 if base == types.float32 and exponent != types.float64 else types.float64

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number = context.get_value_type(kind)
        name = "powf" if kind == types.float32 else "pow"
        # Under another name, LLVM doesn't recognise it, and so can't turn it into a product either.
        binding.add_symbol(f"nbrollout_{name}", binding.address_of_symbol(name))
        form = ir.FunctionType(number, [number, number])
        return builder.call(cgutils.get_or_insert_function(builder.module, form, f"nbrollout_{name}"), arguments)

    return kind(kind, kind), generate


@contextlib.contextmanager
def quick_errors() -> Iterator[None]:
    """Numba takes seconds to compile its message for `a[:] = b` with unequal shapes. Users get Python's anyway."""
    original = vars(arrayobj).get("raise_with_shape_context")
    arrayobj.raise_with_shape_context = _unequal_shapes
    try:
        yield
    finally:
        arrayobj.raise_with_shape_context = original


@register_jitable
def _unequal_shapes(source: Any, target: Any) -> None:
    raise ValueError("An array doesn't have the shape of the slice that it is assigned to.")


@overload(float, strict=False)
def _float_of_flag(value: Any) -> Any:
    """Numba lacks `float(a > b)`, which is a usual way to write a reward."""
    return (lambda value: 1.0 if value else 0.0) if isinstance(value, types.Boolean) else None


def power(base: Any, exponent: Any) -> Any:
    """`**` as Python does it. Numba would multiply, which now and then differs in the last bit."""
    return operator.pow(base, exponent)


@overload(power, strict=False)
def _power(base: Any, exponent: Any) -> Any:
    def of_whole_numbers(base: Any, exponent: Any) -> Any:
        if exponent < 0:
            raise ValueError("A whole number to a negative power is no whole number. Make the base a float.")
        return base**exponent

    if isinstance(base, types.Integer) and isinstance(exponent, types.Integer):
        return of_whole_numbers
    if isinstance(base, types.Float | types.Integer) and isinstance(exponent, types.Float | types.Integer):
        return lambda base, exponent: _library_power(base, exponent)
    return lambda base, exponent: base**exponent


@overload_method(types.NumPyRandomGeneratorType, "choice", strict=False, jit_options={"boundscheck": True})
def _choice(rng: Any, a: Any, p: Any = None) -> Any:
    """One draw, made from the same random numbers as NumPy's."""
    is_count = isinstance(a, types.Integer)
    if not is_count and getattr(a, "ndim", 1) != 1:
        return None
    if p is None or isinstance(p, types.NoneType | types.Omitted):
        return (lambda rng, a, p=None: rng.integers(0, a)) if is_count else lambda rng, a, p=None: a[rng.choice(len(a))]

    def weighted(rng: Any, a: Any, p: Any = None) -> Any:
        total, uniform, so_far = 0.0, rng.random(), 0.0
        for chance in p:
            total += chance if chance >= 0 else np.nan
        if len(p) != a or not abs(total - 1) < 1e-4:
            raise ValueError("p must hold a chance for each choice, and they must add up to 1.")
        for index in range(a):
            so_far += p[index]
            if so_far / total > uniform:
                return index
        return a - 1

    return weighted if is_count else lambda rng, a, p=None: a[rng.choice(len(a), p)]
