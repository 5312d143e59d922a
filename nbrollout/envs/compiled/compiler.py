"""Compiles a `CompiledEnv`'s methods, or says why each line that doesn't compile was refused."""

import ctypes
import functools
import linecache
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np

from nbrollout.envs.compiled import storage
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.compiled.interface import BRANCH_WORDS
from nbrollout.envs.compiled.layout import ClassCode, FixedValue, Layout, NotCompilable, function_of, is_storable
from nbrollout.envs.compiled.translator import kernels
from nbrollout.envs.compiled.translator.emitter import Place
from nbrollout.envs.compiled.translator.fields import EnvFindings, EnvTranslator
from nbrollout.envs.compiled.translator.values import CONTAINERS, MISSING, UNKNOWN, Scalar, Value
from nbrollout.platform.machine_code import compile_source

_MAX_PASSES = 60
"""Ordinary envs need a few passes. If a field's kind is still growing after this many, it would grow for ever."""


class Program:
    """The machine code for envs of one layout, whose fields hold values like the `samples`.

    Making one raises `NotCompilable` if the env's methods can't be translated.
    """

    def __init__(
        self, layout: Layout, code: ClassCode, samples: Mapping[str, Sequence[Any]], earlier: "Program | None"
    ) -> None:
        self.layout = layout
        self.checked = np.zeros(BRANCH_WORDS, np.int64)
        """A bit for each branch on which Python has given the same results."""
        self.fault = ""
        """How its results differed from Python's, if they ever have."""
        findings = EnvFindings()
        if earlier:
            # With all the types that the earlier program allowed, this one can take its place for every env.
            for name, kind in earlier.kinds.items():
                if isinstance(kind, Scalar):
                    findings.admit(name, kind)
        translator = self._translated(findings, _admit_samples(findings, samples))
        self.kinds: dict[str, Value] = findings.kinds
        changed = findings.edited_fields | {name for _, name in findings.assigned}
        changed |= set(filter(findings.has_edited_lists, findings.kinds))
        self.storage = storage.Storage(layout, findings.kinds, findings.edited_fields, changed)
        self.may_draw_in_steps = translator.draws_in_steps
        self._doubts = {number: doubt for doubt, number in translator.doubts.items()}
        self._attributes_read = {
            key: (owner, fixed.contents) for key, (owner, fixed) in translator.attributes_read.items()
        }
        editable = [value for value, _ in translator.constants.values() if _is_editable(value)]
        self._editable_constants = [(value, FixedValue(value).contents) for value in editable]
        self._kept = (translator.kept, translator.constants)
        """The machine code holds the addresses of these objects, so they must live as long as it does."""
        self._outside = _outside_objects(layout.cls, [value for value, _ in translator.constants.values()])
        kernels.emit_kernels(translator)
        self._address_of = compile_source(translator.source())
        self.call = _stand_in_frame(function_of(code.methods["advance"]).__code__, layout.cls)
        self.step_all = self._function("step_all", 1)
        self.replay = self._function("replay", 1)
        self.move = self._function("move", 5)
        self.restart = self._function("restart", 4)
        self.move_address = self._address_of("move")

    def _translated(self, findings: EnvFindings, reasons: list[str]) -> EnvTranslator:
        """Translates again and again, until a pass finds no new kind of value that a field or a list may hold."""
        refusals: dict[Place | None, list[str]] = {}
        try:
            for _ in range(_MAX_PASSES):
                before = findings.summary()
                translator = EnvTranslator(self.layout, findings, self.checked)
                translator.translate()
                refusals |= translator.refusals
                if findings.summary() == before:
                    break
            else:
                raise RecursionError
        except RecursionError:
            reasons.append("A tuple or a list comes to hold others without end. Use one flat list.")
        places = sorted(refusals, key=lambda place: place or Place("", 0, ""))
        reasons += [" ".join(refusals[place]) + _shown(place) for place in places]
        if reasons:
            start = "of this:" if len(reasons) == 1 else f"of these {len(reasons)} things:"
            raise NotCompilable("\n".join([start, *[f"- {reason}" for reason in reasons]]))
        return translator

    def _function(self, name: str, parameters: int) -> Callable[..., int]:
        form = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)
        return functools.partial(self.call, form(self._address_of(name)))

    def has_edited_constants(self) -> bool:
        """Whether Python has changed a global list or array that is compiled in."""
        return any(FixedValue(value).contents != contents for value, contents in self._editable_constants)

    def is_current(self) -> bool:
        """Whether the attributes of other objects that are compiled in still have those values."""
        read = self._attributes_read.items()
        return all(FixedValue(getattr(owner, name, None)).contents == contents for (_, name), (owner, contents) in read)

    def claims(self) -> storage.Claims:
        return storage.Claims(self._outside)

    def explain(self, doubt: int) -> str:
        """Says why the env runs in Python, once the doubt with this number has come up too often."""
        place, cause = self._doubts[doubt]
        event, _, advice = cause.partition(". ")
        ending = f" {advice}." if advice else ""
        return f"Python has to take a step whenever {event}, and that happens too often.{ending}{_shown(place)}"


def _stand_in_frame(place: CodeType, cls: type) -> Callable[..., Any]:
    """A function that calls machine code, and whose frame looks like that of the user's method.

    Machine code has no frames, so a traceback or the report of a timeout would otherwise not show the env at all.
    """
    # A lambda has just one line, which can be made the line of the user's `def`.
    call = lambda function, *arguments: function(*arguments)  # noqa: E731
    call.__code__ = call.__code__.replace(
        co_filename=place.co_filename,
        co_firstlineno=place.co_firstlineno,
        co_name=f"the compiled methods of {cls.__name__}",
    )
    return call


def _is_editable(value: object) -> bool:
    return value.flags.writeable if isinstance(value, np.ndarray) else isinstance(value, CONTAINERS)


def _admit_samples(findings: EnvFindings, samples: Mapping[str, Sequence[Any]]) -> list[str]:
    """Tells `findings` what kinds of values the fields hold, and returns the reasons why any can't be stored."""
    reasons = {}
    for name, values in samples.items():
        for value in values:
            if value is MISSING or is_storable(value):
                findings.admit(name, storage.kind_for(value, findings, name))
            else:
                findings.admit(name, UNKNOWN)
                reasons[name] = (
                    f"The field {name} is {value!r:.40}. A field can hold numbers of up to 64 bits, strings, None and "
                    "arrays of up to 64 MiB, and tuples, lists, sets and deques of those, with no maxlen."
                )
    return list(reasons.values())


def _outside_objects(cls: type[CompiledEnv], constants: list[object]) -> dict[int, object]:
    """The arrays and lists of the class and of its module, by their ids. An env's field may be one of them."""
    members = [member for each in cls.__mro__ if each not in CompiledEnv.__mro__ for member in vars(each).values()]
    namespaces = {id(each.__globals__): each.__globals__ for each in members if hasattr(each, "__globals__")}
    found = [*constants, *members]
    for namespace in namespaces.values():
        found += [value for name, value in list(namespace.items()) if not name.startswith("_") or name.isupper()]
    found += [each.base for each in found if isinstance(each, np.ndarray)]
    return {id(each): each for each in found if type(each) in (np.ndarray, list, set)}


def _shown(place: Place | None) -> str:
    if place is None:
        return ""
    source = linecache.getline(place.file, place.line).strip()
    return f'\n  File "{place.file}", line {place.line}, in {place.function}\n    {source}'.rstrip()
