"""Emits calls of NumPy's own inner loops, for the functions whose rounding nothing else reproduces."""

import ctypes

import numpy as np

from nbrollout.envs.compiled.translator.builder import Builder
from nbrollout.envs.compiled.translator.emitter import Refusal, Word, is_known


class _UFunc(ctypes.Structure):
    """The start of `PyUFuncObject`, from NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts_and_identity", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_size_t)),
        ("data", ctypes.POINTER(ctypes.c_size_t)),
    )


def run(
    code: Builder, ufunc: np.ufunc, dtype: np.dtype, *, addresses: list[Word], sizes: list[Word], strides: list[Word]
) -> None:
    """Calls NumPy's own inner loop for this dtype."""
    position = ufunc.types.index(f"{dtype.char * ufunc.nin}->{dtype.char}")
    layout = _UFunc.from_address(id(ufunc))
    if list(layout.counts_and_identity[:3]) != [ufunc.nin, ufunc.nout, ufunc.nargs] or not layout.functions[position]:
        raise Refusal(f"np.{ufunc.__name__} doesn't compile with this version of NumPy. Use the math module.")
    pointers = [code.on_stack(*words) for words in (addresses, sizes, strides)]
    code.call_c(layout.functions[position], *pointers, layout.data[position] if layout.data else 0)


def call(code: Builder, ufunc: np.ufunc, dtype: np.dtype, words: list[Word], *, are_scalars: bool = False) -> Word:
    """Applies the ufunc to single numbers. Unless they `are_scalars`, they may be entries of arrays."""
    if ufunc is np.power and not are_scalars and not (is_known(words[1]) and words[1] not in (-1, 0.5, 2)):
        # NumPy has short cuts for these exponents, and whether it takes them depends on the operands' shapes.
        is_usual = code.both(*[code.compare("!=", words[1], each) for each in (-1.0, 0.5, 2.0)])
        code.guard(is_usual, "np.power has an exponent of -1, 0.5 or 2")
    # Each operand gets room to spare. If they were close enough to seem to overlap, NumPy would leave its vector
    # instructions for a plain loop, whose last digit can differ.
    addresses = [code.on_stack(0, 0, 0) for _ in range(len(words) + 1)]
    for address, word in zip(addresses, words):
        code.store(address, word, dtype)
    strides: list[Word] = [0 if are_scalars else dtype.itemsize] * len(addresses)
    run(code, ufunc, dtype, addresses=addresses, sizes=[1], strides=strides)
    return code.load(addresses[-1], dtype)
