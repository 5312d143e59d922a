"""Translates what the instructions refer to: constants, attributes, and the functions that they call."""

import contextlib
import enum
import functools
import inspect
import operator
import random
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.envs.compiled.layout import FixedValue, is_own_function, python_function_of
from nbrollout.envs.compiled.translator import allowed, arrays, indexing, lists, operators, primitives, scalars, values
from nbrollout.envs.compiled.translator.builder import Builder, Findings
from nbrollout.envs.compiled.translator.emitter import Refusal
from nbrollout.envs.compiled.translator.frames import Callee, Method
from nbrollout.envs.compiled.translator.primitives import Primitive
from nbrollout.envs.compiled.translator.values import NOTHING, Array, Composite, KnownObject, Scalar, Value, label_of

RNG = KnownObject(object())
"""Stands for the generator that `start` and `advance` are given."""
_MAX_FIXED_TUPLE = 32
"""A longer constant tuple is kept in memory like a list, since the code for each use would otherwise grow with it."""


class CallTranslator(Builder):
    """Finds out what a name or a call refers to. Subclasses inline functions, and know the env's own attributes."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self.constants: dict[int, tuple[object, Value]] = {}
        """The lists, arrays and so on that are compiled in, by their ids."""
        self.attributes_read: dict[tuple[int, str], tuple[object, FixedValue]] = {}
        """The attributes of objects outside the env that are compiled in, with their owners."""

    def own_attribute(self, owner: Value, name: str) -> Value | None:
        """The attribute's value if `owner` is the env, and otherwise None."""
        return None

    def assign_own_attribute(self, owner: Value, name: str, value: Value) -> None:
        raise Refusal("Only the env's own attributes can be assigned. Keep the value in a field, as self.name.")

    def _call_code(
        self, callee: Callee, arguments: Sequence[Value], keywords: dict[str, Value], named: object = None
    ) -> Value:
        """Inlines a call of a Python function. `named` is the function that an error message should name."""
        raise NotImplementedError

    def _super(self, arguments: Sequence[Value]) -> Value:
        """The result of `super(*arguments)` in the function that is being inlined."""
        raise NotImplementedError

    # Values from outside

    def constant(self, value: Any) -> Value:
        """The `Value` for a Python object that is compiled in."""
        if values.scalar_type(value):
            return scalars.known(value)
        if isinstance(value, slice | range):
            return Composite(type(value), tuple(map(self.constant, (value.start, value.stop, value.step))))
        if (type(value) is tuple and len(value) <= _MAX_FIXED_TUPLE) or values.is_named_tuple(type(value)):
            return Composite(type(value), tuple(map(self.constant, value)))
        if type(value) not in (np.ndarray, dict, tuple, frozenset, *values.CONTAINERS):
            return KnownObject(value)
        if id(value) not in self.constants:
            self.constants[id(value)] = value, self._constant_container(value)
        return self.constants[id(value)][1]

    def _constant_container(self, value: Any) -> Value:
        if isinstance(value, np.ndarray):
            return arrays.constant(self, value)
        if isinstance(value, dict):
            parts: dict[str, Any] = {"keys": value.keys(), "values": value.values()}
            columns = [
                lists.constant(self, tuple, list(map(self.constant, each)), (id(value), name))
                for name, each in parts.items()
            ]
            return Composite(dict, tuple(columns))
        container = set if isinstance(value, frozenset) else type(value)
        return lists.constant(self, container, list(map(self.constant, value)), id(value))

    def attribute(self, owner: Any, name: str) -> Value:
        own = self.own_attribute(owner, name)
        if own is not None:
            return own
        label = label_of(owner)
        if isinstance(owner, KnownObject) and owner is not RNG:
            return self._constant_attribute(owner.value, name)
        if values.is_named_tuple(label) and name in label._fields:
            return owner.items[label._fields.index(name)]
        if label is range and name in ("start", "stop", "step"):
            return owner.items[("start", "stop", "step").index(name)]
        if isinstance(owner, Array):
            if name in allowed.ARRAY_ATTRIBUTES:
                return self.call(KnownObject(allowed.ARRAY_ATTRIBUTES[name]), [owner])
            if name in ("dtype", "flat"):
                return KnownObject(owner.dtype) if name == "dtype" else Composite(np.flatiter, (owner,))
        if isinstance(owner, Scalar):
            owner = scalars.expect(self, owner)
            if name == "dtype":
                return primitives.dtype_of.emit(self, scalars.expect(self, owner, values.NUMPY_NUMBERS))
        kind: type | None
        if owner is RNG:
            kind = np.random.Generator
        elif isinstance(owner, Scalar):
            kind = np.generic
        elif values.is_tuple(owner):
            kind = tuple
        else:
            kind = values.python_type(owner)
        methods = allowed.METHODS.get(kind, {})
        if name in methods:
            return Composite(Method(methods[name]), (owner,))
        if isinstance(owner, Scalar) and not hasattr(np.float64, name) and not hasattr(int, name):
            self.doubt("a number has no such attribute")
        others = f" These do: {', '.join(sorted(methods))}." if methods else ""
        raise Refusal(f".{name} doesn't compile for {'rng' if owner is RNG else values.describe(owner)}.{others}")

    def _constant_attribute(self, owner: object, name: str) -> Value:
        is_space = isinstance(owner, spaces.Space)
        if isinstance(owner, np.random.Generator | random.Random) or (is_space and name == "sample"):
            raise Refusal(allowed.USE_RNG)
        # A property or a method of an unknown object could give something else each time, so it can't be compiled in.
        found = inspect.getattr_static(owner, name, None)
        runs_code = hasattr(found, "__get__") and not inspect.ismemberdescriptor(found)
        is_known_owner = isinstance(owner, ModuleType | np.dtype | enum.Enum | SimpleNamespace | type)
        if runs_code and not (is_known_owner or (is_space and name == "shape")):
            raise Refusal(
                f"A {type(owner).__name__}'s .{name} doesn't compile. Make it a method of the env, or a function."
            )
        if not hasattr(owner, name):
            self.doubt("an object has no such attribute")
        value = getattr(owner, name)
        if not (callable(value) or isinstance(value, ModuleType)):
            self.attributes_read[id(owner), name] = owner, FixedValue(value)
        return self.constant(value)

    # Calls

    def call(self, function: Value, arguments: Sequence[Value], keywords: dict[str, Value] | None = None) -> Value:
        keywords = keywords or {}
        label = label_of(function)
        if isinstance(function, Composite) and isinstance(label, Method):
            return self.call(KnownObject(label.function), [*function.items, *arguments], keywords)
        if isinstance(label, Callee):
            return self._call_code(label, arguments, keywords)
        if not isinstance(function, KnownObject):
            self.doubt("it calls something that is no function")
        target = function.value
        if not keywords:
            result = self._operate(target, arguments)
            if result is not None:
                return result
        if target is super:
            return self._super(arguments)
        if values.is_named_tuple(target):
            defaults = {name: self.constant(value) for name, value in target._field_defaults.items()}
            bound = self._bound(inspect.signature(target), arguments, keywords, target)
            return Composite(target, tuple([(defaults | bound)[name] for name in target._fields]))
        with contextlib.suppress(TypeError):  # It may be unhashable.
            target = allowed.FUNCTIONS.get(target, target)
        if isinstance(target, Primitive):
            self._bound(signature_of(target.emit), [self, *arguments], keywords, function.value)
            result = target.emit(self, *arguments, **keywords)
            return NOTHING if result is None else result
        target = python_function_of(target)
        if not is_own_function(target):
            raise Refusal(allowed.advice_for(target))
        return self._call_code(Callee(target.__code__, target), arguments, keywords, function.value)

    def _operate(self, function: Any, operands: Sequence[Any]) -> Value | None:
        """Applies an operator or a ufunc. It returns None if `function` is neither, or if a library must do the work.

        The commonest cases are emitted directly, which makes compiling quicker.
        """
        if function is operator.getitem and len(operands) == 2:
            return indexing.plain_item(self, operands[0], _as_number(operands[1]))
        if function == "assign item":
            return NOTHING if indexing.assign_plain_item(self, operands[1], operands[2], operands[0]) else None
        if function == "in place" and isinstance(operands[0], Scalar):
            return self._operate(operands[2].value, operands[:2])
        is_ufunc = isinstance(function, np.ufunc) and function in scalars.ALLOWED_UFUNCS
        if not (is_ufunc or function is operator.matmul or any(function is each for each in scalars.UFUNCS)):
            return None
        ufunc = function if is_ufunc else scalars.UFUNCS.get(function, np.matmul)
        if len(operands) != ufunc.nin:
            raise Refusal("A ufunc compiles without out. Assign its result instead.")
        operands = [_as_number(each) for each in operands]
        if all(isinstance(each, Scalar) for each in operands) and function is not operator.matmul:
            return scalars.apply(self, function, *operands)
        handlers = (operators.unary_ufunc, operators.binary_ufunc) if is_ufunc else (operators.unary, operators.binary)
        return self.call(KnownObject(handlers[len(operands) - 1]), [KnownObject(function), *operands])

    def _bound(
        self, signature: inspect.Signature, arguments: Sequence[object], keywords: dict[str, Value], function: object
    ) -> dict[str, Any]:
        """The arguments by the names of their parameters. A call that doesn't fit the signature is refused."""
        try:
            return signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            name = getattr(function, "__name__", "This function")
            raise Refusal(f"{name} doesn't compile with these arguments: {error}.") from None


def has_own_version(function: Value) -> bool:
    """Whether the translator has a version of its own of what is called."""
    label = label_of(function)
    target = label.function if isinstance(label, Method) else getattr(function, "value", None)
    if isinstance(target, FunctionType) and not Callee(target.__code__, target).is_users:
        return True
    known = [*allowed.FUNCTIONS, *scalars.UFUNCS, *scalars.ALLOWED_UFUNCS]
    return values.is_named_tuple(target) or any(target is each for each in known)


def _as_number(value: Value) -> Value:
    """A member of an `IntEnum` counts as its number in arithmetic and as an index."""
    if isinstance(value, KnownObject) and isinstance(value.value, enum.IntEnum):
        return scalars.known(int(value.value))
    return value


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """The function's signature. Only those of our libraries are cached, since the user's defaults may change."""
    if str(function.__module__).startswith(str(__package__)):
        return _library_signature(function)
    return inspect.signature(function, follow_wrapped=False)


_library_signature = functools.cache(inspect.signature)
