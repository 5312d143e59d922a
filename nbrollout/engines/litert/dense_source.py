"""Writes a plain dense network as LLVM source that rounds as LiteRT does on an x86-64 CPU with fused multiply-adds.

LiteRT adds a layer's products up in the order of its inputs, and has polynomials of its own for tanh and exp. Their
coefficients are those of XNNPACK, the library that it computes with. `dense_code.py` checks the result against it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

ROWS = 4
"""So many rows go through the layers together, which keeps the CPU busy while each sum waits for its last term."""
MAX_SOFTMAX = 16
"""The order in which LiteRT adds up a wider softmax depends on the CPU."""

_TANH_LIMIT = 7.9807181358
_TANH_ABOVE = (1.4248920266e-08, 2.1235626264e-05, 3.5330520477e-03, 1.3412411511e-01, 1.0)
_TANH_BELOW = (8.1365948290e-07, 3.3472978976e-04, 2.6018999517e-02, 4.6745735407e-01, 1.0)
_EXP_LIMIT = -87.33654022216797
_EXP_TERMS = (0.008289291, 0.041897822, 0.16667652, 0.4999915, 0.9999997)
_LOG_2_PARTS = (0.69314575, 1.4286068e-06)
_ROUNDER = 1.5 * 2**23 + 127
"""Adding this rounds a float32 to a whole number, and leaves that power of 2's exponent in the lowest bits."""
_FLUSH_TO_ZERO = 0x8040
"""These bits of the CPU's control word make subnormal numbers count as zero, as they do in LiteRT."""

_FLOAT = ir.FloatType()
_INDEX = ir.IntType(32)
_WORD = ir.IntType(64)


class PlacedLayer(NamedTuple):
    """A `DenseLayer` whose kernel and bias are given by their offsets in a flat vector."""

    kernel: int
    bias: int
    activation: str
    adds_bias_last: bool
    height: int
    width: int


def source(layers: Sequence[PlacedLayer], lanes: int) -> str:
    """Defines `forward(words)`. The words are the addresses of the weights, inputs and outputs, and a count of blocks.

    Each block has `ROWS` rows, and `lanes` of a layer's outputs are added up at once.
    """
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(_WORD, [_WORD.as_pointer()]), "forward")
    code = _Writer(function.append_basic_block())
    *addresses, blocks = [code.load(code.at(function.args[0], word)) for word in range(4)]
    weights, inputs, outputs = [code.inttoptr(address, _FLOAT.as_pointer()) for address in addresses]
    between = [code.scratch(ROWS * layer.width) for layer in layers[:-1]]
    usual = code.control_word()
    code.set_control_word(code.or_(usual, _INDEX(_FLUSH_TO_ZERO)))
    block, _ = code.begin_loop([])
    first = code.at(inputs, code.mul(block, _WORD(ROWS * layers[0].height)))
    last = code.at(outputs, code.mul(block, _WORD(ROWS * layers[-1].width)))
    for layer, before, after in zip(layers, [first, *between], [*between, last]):
        for column in range(0, layer.width, lanes):
            sums = code.sums(layer, weights, before, range(column, min(column + lanes, layer.width)))
            for row, values in enumerate(sums):
                code.store_vector(getattr(code, layer.activation)(values), code.at(after, row * layer.width + column))
    code.end_loop(block, blocks, [])
    code.set_control_word(usual)
    code.ret(_WORD(0))
    return str(module)


class _Writer(ir.IRBuilder):
    """Writes arithmetic on vectors of float32."""

    def sums(self, layer: PlacedLayer, weights: Any, inputs: Any, columns: range) -> list[Any]:
        """For each row, these columns of `inputs @ kernel + bias`."""
        bias = self.load_vector(self.at(weights, layer.bias + columns.start), len(columns))
        kernel = self.at(weights, layer.kernel + columns.start)
        entry, sums = self.begin_loop([bias.type(0.0) if layer.adds_bias_last else bias] * ROWS)
        factors = self.load_vector(self.at(kernel, self.mul(entry, _WORD(layer.width))), len(columns))
        following = []
        for row, total in enumerate(sums):
            one = self.load_vector(self.at(self.at(inputs, row * layer.height), entry), 1)
            following.append(self.fused(self.picked(one, [0] * len(columns)), factors, total))
        self.end_loop(entry, _WORD(layer.height), list(zip(sums, following)))
        return [self.fadd(each, bias) for each in following] if layer.adds_bias_last else following

    def linear(self, x: Any) -> Any:
        return x

    def relu(self, x: Any) -> Any:
        return self.bounded(x, "<", 0.0)

    def tanh(self, x: Any) -> Any:
        x = self.bounded(self.bounded(x, ">", _TANH_LIMIT), "<", -_TANH_LIMIT)
        square = self.fmul(x, x)
        return self.fdiv(self.fmul(x, self.polynomial(_TANH_ABOVE, square)), self.polynomial(_TANH_BELOW, square))

    def softmax(self, x: Any) -> Any:
        width = x.type.count
        entries = [self.picked(x, [at] * width) for at in range(width)]
        highest = functools.reduce(lambda a, b: self.select(self.fcmp_ordered(">", a, b), a, b), entries)
        powers = self.exp(self.fsub(x, highest))
        terms = [self.picked(powers, [at] * width) for at in range(width)]
        for half in (8, 4, 2, 1):  # The upper half is added to the lower, until one term is left.
            terms = [functools.reduce(self.fadd, terms[at::half]) for at in range(min(half, width))]
        return self.fmul(powers, self.fdiv(x.type(1.0), terms[0]))

    def exp(self, x: Any) -> Any:
        """For `x` up to 0. It is split into a whole multiple of log 2, and a small rest that goes into a polynomial."""
        number = x.type
        whole = ir.VectorType(_INDEX, number.count)
        rounded = self.fused(x, number(1 / sum(_LOG_2_PARTS)), number(_ROUNDER))
        power = self.bitcast(self.shl(self.bitcast(rounded, whole), whole(23)), number)
        multiple = self.fsub(rounded, number(_ROUNDER))
        rest = x
        for part in _LOG_2_PARTS:
            rest = self.fused(multiple, number(-part), rest)
        result = self.fused(self.fmul(rest, power), self.polynomial(_EXP_TERMS, rest), power)
        return self.select(self.fcmp_ordered("<", x, number(_EXP_LIMIT)), number(0.0), result)

    def polynomial(self, coefficients: Sequence[float], x: Any) -> Any:
        return functools.reduce(lambda total, each: self.fused(total, x, each), map(x.type, coefficients))

    def bounded(self, x: Any, sign: str, bound: float) -> Any:
        """NaN stays NaN."""
        return self.select(self.fcmp_ordered(sign, x, x.type(bound)), x.type(bound), x)

    def fused(self, a: Any, b: Any, c: Any) -> Any:
        """`a * b + c`, rounded once."""
        return self.intrinsic(f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)

    def picked(self, x: Any, positions: list[int]) -> Any:
        return self.shuffle_vector(x, x, ir.VectorType(_INDEX, len(positions))(positions))

    def at(self, start: Any, offset: Any) -> Any:
        return self.gep(start, [_WORD(offset) if isinstance(offset, int) else offset])

    def load_vector(self, place: Any, count: int) -> Any:
        return self.load(self.bitcast(place, ir.VectorType(_FLOAT, count).as_pointer()), align=4)

    def store_vector(self, x: Any, place: Any) -> None:
        self.store(x, self.bitcast(place, x.type.as_pointer()), align=4)

    def scratch(self, count: int) -> Any:
        place = self.alloca(_FLOAT, count)
        place.align = 64
        return place

    def begin_loop(self, starts: list[Any]) -> tuple[Any, list[Any]]:
        """Gives the loop's counter, and a value for each of the `starts` that it carries from round to round."""
        before = self.block
        body = self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        carried = []
        for start in (_WORD(0), *starts):
            carried.append(self.phi(start.type))
            carried[-1].add_incoming(start, before)
        return carried[0], carried[1:]

    def end_loop(self, counter: Any, count: Any, carried: list[tuple[Any, Any]]) -> None:
        """`carried` pairs each value from `begin_loop` with what it is in the next round."""
        counted = self.add(counter, _WORD(1))
        for value, following in ((counter, counted), *carried):
            value.add_incoming(following, self.block)
        after = self.append_basic_block()
        self.cbranch(self.icmp_signed("<", counted, count), counter.parent, after)
        self.position_at_end(after)

    def control_word(self) -> Any:
        place = self.alloca(_INDEX)
        self.intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), place)
        return self.load(place)

    def set_control_word(self, word: Any) -> None:
        place = self.alloca(_INDEX)
        self.store(word, place)
        self.intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), place)

    def intrinsic(self, name: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in operands])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, kind, name), operands)
