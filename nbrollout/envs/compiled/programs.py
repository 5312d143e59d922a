"""Finds the compiled program for a worker's envs. A class is compiled once per process for each form of its fields."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbrollout import serialization
from nbrollout.core.task import WorkerStats
from nbrollout.envs.compiled import storage
from nbrollout.envs.compiled.base import CompiledEnv, is_compiled_env
from nbrollout.envs.compiled.layout import ClassCode, Layout, NotCompilable, code_of, is_storable, layout_of
from nbrollout.envs.compiled.records import Redos
from nbrollout.errors import how_to_install
from nbrollout.serialization.identity import IdentityMap

if TYPE_CHECKING:
    from nbrollout.envs.compiled.compiler import Program
_MAX_FORMS = 16
_lock = threading.Lock()
_programs: dict[tuple[Layout, bytes], list["Program"]] = {}
"""By layout, and by the fingerprint of the class's code."""


class EnvsDiffer(NotCompilable):
    """Each of the envs may compile, but no one program steps them all."""


class ProgramFinder:
    """One worker's view of the programs. It reads a class's code once, until `forget` is called."""

    def __init__(self, stats: WorkerStats) -> None:
        self._stats = stats
        self._codes: dict[type, tuple[ClassCode, bytes]] = {}
        self._found: IdentityMap[Program] = IdentityMap()
        self._failures: dict[Any, str] = {}
        self.redos = Redos(stats)
        self.kernel_fault = ""
        """Why `evaluate`'s own loop can't be compiled, once that has been tried in vain."""

    def forget(self) -> None:
        """Call this when the user's code may have changed a global that an env's methods read."""
        self._codes.clear()
        self._found = IdentityMap()

    def try_again(self) -> None:
        """Call this when the envs have been changed, which may have removed the cause of a fallback."""
        self.redos = Redos(self._stats)

    def program_of(self, env: Any) -> "Program":
        """Like `find` for one env, which it looks at only once. Methods that compile can't change an env's layout."""
        program = self._found.get(env) or self._found.put(env, self.find([env]))
        if reason := self.redos.fallback or program.fault:
            raise NotCompilable(reason)
        return program

    def find(self, envs: Sequence[Any]) -> "Program":
        """The one `Program` that steps all of these envs. It raises `NotCompilable` if there is none."""
        if self.redos.fallback:
            raise NotCompilable(self.redos.fallback)
        for env in envs:
            if is_compiled_env(env) and not isinstance(env, CompiledEnv):
                raise NotCompilable(f"it is wrapped in {type(env).__name__}. Give the pool the class itself")
        cls = type(envs[0])
        if not issubclass(cls, CompiledEnv) or any(type(env) is not cls for env in envs):
            raise EnvsDiffer("the pool's envs are not all of one class")
        if cls not in self._codes:
            code = code_of(cls)
            self._codes[cls] = code, serialization.fingerprint(code.inputs)
        code, fingerprint = self._codes[cls]
        layout = layout_of(envs[0], code)
        if any(layout_of(env, code) != layout for env in envs[1:]):
            raise EnvsDiffer(
                "the pool's envs differ in the shape of an array, or in a constant such as a dict. A tuple may differ "
                "if it is an annotated field"
            )
        return self._program_for(envs, layout, code, fingerprint)

    def _program_for(
        self, envs: Sequence[CompiledEnv], layout: Layout, code: ClassCode, fingerprint: bytes
    ) -> "Program":
        placeholders = code.placeholders if any(env._np_random is None for env in envs) else set()
        programs = _programs.setdefault((layout, fingerprint), [])
        if found := _fitting(programs, envs, placeholders):
            return found
        names = [field.name for field in layout.fields if field.dtype is None and field.name not in placeholders]
        samples = {name: [storage.value_of(env, name) for env in envs] for name in names}
        types = frozenset((name, type(value), is_storable(value)) for name in names for value in samples[name])
        key = layout, fingerprint, types
        if key in self._failures:
            raise NotCompilable(self._failures[key])
        with self._stats.slow_section(), _lock:
            if found := _fitting(programs, envs, placeholders):  # Another thread has just made it.
                return found
            try:
                programs.append(_compiled(layout, code, samples, programs))
            except NotCompilable as error:
                self._failures[key] = str(error)
                raise
        _check_fit(programs[-1], envs, placeholders)
        return programs[-1]


def _check_fit(program: "Program", envs: Sequence[CompiledEnv], placeholders: set[str]) -> None:
    if program.fault:
        raise NotCompilable(program.fault)
    claims = program.claims()
    for env in envs:
        program.storage.encode(env, 0, claims, placeholders)


def _fitting(programs: list["Program"], envs: Sequence[CompiledEnv], placeholders: set[str]) -> "Program | None":
    programs[:] = [program for program in programs if program.is_current()]
    for program in reversed(programs):
        try:
            _check_fit(program, envs, placeholders)
        except storage.OtherKind:
            continue
        return program
    return None


def _compiled(layout: Layout, code: ClassCode, samples: dict[str, list[Any]], earlier: list["Program"]) -> "Program":
    try:
        import numba  # noqa: F401  # It brings LLVM, sets that up for this system, and compiles `evaluate`'s loop.
    except ImportError as error:
        raise NotCompilable(f"Numba can't be imported ({error}). {how_to_install('fast')}") from None
    except Exception as error:  # An installation that doesn't fit this system or this NumPy may raise anything.
        raise NotCompilable(f"importing Numba failed with {error!r:.200}") from error
    if len(earlier) >= _MAX_FORMS:
        raise NotCompilable("its fields keep changing their types")
    for _, constant in layout.constants:
        _ = constant.contents  # The layout must keep these as they are now, whatever happens to the env.
    try:
        from nbrollout.envs.compiled import compiler

        return compiler.Program(layout, code, samples, earlier[-1] if earlier else None)
    except NotCompilable:
        raise
    except Exception as error:  # Python gives the right data whatever has gone wrong here.
        raise NotCompilable(f"the compiler failed with {error!r:.200}") from error
