"""The methods of `rng`, in a form that the translator can inline. See `python_library` for how this code is run.

The numbers come from the C functions that NumPy's own methods call, which it exports for this use.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator import numpy_library, scalars
from nbrollout.envs.compiled.translator.array_primitives import new_array
from nbrollout.envs.compiled.translator.builder import Builder
from nbrollout.envs.compiled.translator.emitter import Refusal, Word, address_of_c_function
from nbrollout.envs.compiled.translator.primitives import is_scalar, primitive, refuse, require
from nbrollout.envs.compiled.translator.values import Scalar, scalar

_BAD = "a distribution gets a parameter that is out of range"
_BINOMIAL_WORDS = 24
"""Room for NumPy's `binomial_t`, in which it keeps what it has worked out for the last parameters."""


@functools.cache
def _address(name: str) -> int:
    try:
        return address_of_c_function(getattr(ctypes.CDLL(np.random._generator.__file__), f"random_{name}"))
    except (AttributeError, OSError):
        raise Refusal(f"This build of NumPy doesn't export random_{name}. Install NumPy from PyPI.") from None


def _call(code: Builder, name: str, *arguments: Word, gives_real: bool = False) -> Word:
    code.draws = True
    return code.call_c(_address(name), code.generator, *arguments, gives_real=gives_real)


@primitive
def _float(code: Builder, name: Scalar, *parameters: Scalar) -> Scalar:
    """Draws a float from the distribution that NumPy's C function of this name gives."""
    words = [scalars.real(code, each) for each in parameters]
    return scalar(float, _call(code, name.in_python, *words, gives_real=True))


@primitive
def _count(code: Builder, name: Scalar, parameter: Scalar) -> Scalar:
    return scalar(int, _call(code, name.in_python, scalars.real(code, parameter)))


@primitive
def _binomial(code: Builder, n: Scalar, chance: Scalar) -> Scalar:
    cache = code.on_stack(*[0] * _BINOMIAL_WORDS)
    return scalar(int, _call(code, "binomial", scalars.real(code, chance), scalars.index(code, n), cache))


@primitive
def _up_to(code: Builder, highest: Scalar) -> Scalar:
    """Draws a whole number from 0 to `highest` by the method that `integers` uses."""
    result = code.on_stack(0)
    # The arguments are the lowest number, the span, how many to draw, whether to use a mask, and where to put them.
    _call(code, "bounded_uint64_fill", 0, scalars.index(code, highest), 1, 0, result)
    return scalar(int, code.load(result))


@primitive
def _masked_up_to(code: Builder, highest: Scalar) -> Scalar:
    """Draws a whole number from 0 to `highest` by the method that `shuffle` uses, which takes other random bits."""
    return scalar(int, _call(code, "interval", scalars.index(code, highest)))


def _drawn(draw: Callable[[Any, Any], object], size: Any, dtype: type, a: Any = 0, b: Any = 0) -> Any:
    """`draw(a, b)`, once or for each element. The parameters may be arrays."""
    a = numpy_library.operand(a)
    b = numpy_library.operand(b)
    if is_scalar(a) and is_scalar(b):
        if size is None:
            return draw(a, b)
        result = new_array(size, dtype)
        require(result.size > 0, "it draws no numbers")
        for at in range(result.size):
            result.flat[at] = draw(a, b)
        return result
    shape = np.equal(a, b).shape if size is None else size
    firsts = np.full(shape, a)
    seconds = np.full(shape, b)
    result = new_array(shape, dtype)
    require(np.equal(a, b).ndim <= result.ndim, "a parameter has more dimensions than size")
    for at in range(result.size):
        result.flat[at] = draw(firsts.flat[at], seconds.flat[at])
    return result


def random(rng: np.random.Generator, size: Any = None) -> Any:
    return _drawn(lambda a, b: _float("standard_uniform"), size, float)


def standard_normal(rng: np.random.Generator, size: Any = None) -> Any:
    return _drawn(lambda a, b: _float("standard_normal"), size, float)


def _uniform(low: float, high: float) -> float:
    width = float(high) - float(low)
    require(width < np.inf, _BAD)
    return _float("uniform", low, _checked_scale(width))


def uniform(rng: np.random.Generator, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return _drawn(_uniform, size, float, low, high)


def _checked_scale(scale: float) -> float:
    require(scale >= 0 and math.copysign(1.0, scale) > 0, _BAD)  # NumPy refuses -0.0 too.
    return scale


def normal(rng: np.random.Generator, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _drawn(lambda a, b: _float("normal", a, _checked_scale(b)), size, float, loc, scale)


def lognormal(rng: np.random.Generator, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return _drawn(lambda a, b: _float("lognormal", a, _checked_scale(b)), size, float, mean, sigma)


def exponential(rng: np.random.Generator, scale: Any = 1.0, size: Any = None) -> Any:
    return _drawn(lambda a, b: _float("exponential", _checked_scale(a)), size, float, scale)


def gamma(rng: np.random.Generator, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _drawn(lambda a, b: _float("gamma", _checked_scale(a), _checked_scale(b)), size, float, shape, scale)


def _beta(a: float, b: float) -> float:
    require(a > 0 and b > 0, _BAD)
    return _float("beta", a, b)


def beta(rng: np.random.Generator, a: Any, b: Any, size: Any = None) -> Any:
    return _drawn(_beta, size, float, a, b)


def _poisson(rate: float, unused: float) -> int:
    require(_checked_scale(rate) < 1e18, _BAD)  # NumPy refuses a rate near 2**63, so Python decides about huge ones.
    return _count("poisson", rate)


def poisson(rng: np.random.Generator, lam: Any = 1.0, size: Any = None) -> Any:
    return _drawn(_poisson, size, int, lam)


def _geometric(chance: float, unused: float) -> int:
    require(0 < chance <= 1, _BAD)
    return _count("geometric", chance)


def geometric(rng: np.random.Generator, p: Any, size: Any = None) -> Any:
    return _drawn(_geometric, size, int, p)


def _checked_binomial(n: float, chance: float) -> int:
    require(n >= 0 and _checked_scale(chance) <= 1, _BAD)
    return _binomial(n, chance)


def binomial(rng: np.random.Generator, n: Any, p: Any, size: Any = None) -> Any:
    return _drawn(_checked_binomial, size, int, n, p)


def _integer(low: int, high: int) -> np.int64:
    span = range(low, high)
    require(len(span) > 0, "rng.integers gets an empty range")
    return np.int64(span.start + _up_to(len(span) - 1))


def integers(
    rng: np.random.Generator,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = np.int64,
    endpoint: bool = False,
) -> Any:
    if dtype is not int and dtype is not np.int64:
        refuse("rng.integers compiles only for int64. Draw that, and use astype.")
    start = 0 if high is None else low
    stop = low if high is None else high
    result = _drawn(lambda a, b: _integer(a, range(b).stop + 1 if endpoint else b), size, int, start, stop)
    return int(result) if dtype is int and is_scalar(result) else result


def shuffle(rng: np.random.Generator, x: Any) -> None:
    if not isinstance(x, (list, np.ndarray)):
        refuse("rng.shuffle compiles for a list or an array.")
    for at in range(len(x) - 1, 0, -1):
        other = _masked_up_to(at)
        kept = x[other].copy() if isinstance(x, np.ndarray) and x.ndim > 1 else x[other]
        x[other] = x[at]
        x[at] = kept


def permutation(rng: np.random.Generator, x: Any) -> Any:
    result = np.arange(x) if is_scalar(x) else np.array(x)
    shuffle(rng, result)
    return result


def _weighted(bounds: np.ndarray) -> int:
    """Draws a position, given the cumulative chances."""
    drawn = _float("standard_uniform")
    position = 0
    while bounds[position] <= drawn:
        position += 1
    return position


def _distinct(count: int, size: int) -> np.ndarray:
    """Draws `size` different numbers below `count`, by Floyd's algorithm and then a shuffle, just as NumPy does."""
    # Above 10,000, NumPy may use another algorithm.
    require(0 < size <= count <= 10_000, "rng.choice without replacement gets a size that is out of range")
    chosen = new_array(size, int)
    for at in range(size):
        highest = count - size + at
        drawn = _up_to(highest)
        chosen[at] = highest if any(chosen[earlier] == drawn for earlier in range(at)) else drawn
    for at in range(size - 1, 0, -1):
        other = _up_to(at)
        chosen[at], chosen[other] = chosen[other], chosen[at]
    return chosen


def choice(rng: np.random.Generator, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
    options = None if is_scalar(a) else np.asarray(a)
    count = range(a).stop if options is None else len(options)
    require(count > 0 and (size is None or is_scalar(size) or options is None), "rng.choice has nothing to pick from")
    if p is not None:
        weights = np.asarray(p)
        # These are a little stricter than NumPy's limits on the sum of `p`, so that Python decides any close case.
        tolerance = 1e-4 if isinstance(p, np.ndarray) and isinstance(weights[0], np.float32) else 1e-8
        bounds = np.cumsum(weights.astype(float))
        require(weights.shape == (count,) and weights.min() >= 0 and abs(bounds[-1] - 1) < tolerance, _BAD)
        require(replace, "rng.choice has both p and replace=False")
        bounds /= bounds[-1]
        picked = _drawn(lambda a, b: _weighted(bounds), size, int)
    elif replace:
        picked = _drawn(lambda a, b: _up_to(count - 1), size, int)
    else:
        picked = int(_distinct(count, 1)[0]) if size is None else _distinct(count, range(size).stop)
    if options is None:
        return picked
    return options[picked].copy() if size is None and options.ndim > 1 else options[picked]
