"""Finds the compiled program for a worker's envs. Each class is compiled and checked once per process and layout."""

import threading
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from nbrollout import serialization
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.compiled.check import check
from nbrollout.envs.compiled.layout import ClassCode, Layout, NotCompilable, code_of, layout_of
from nbrollout.serialization.identity import IdentityMap
from nbrollout.task import WorkerStats

_lock = threading.Lock()
_programs: dict[tuple[Layout, bytes], Any] = {}
"""By layout and by the fingerprint of the class's code: the program, or else why there is none."""
_checked: set[tuple[Layout, bytes]] = set()


def is_compiled_env(env: Any) -> bool:
    """Whether it is a `CompiledEnv`, or wraps one."""
    return isinstance(env, gym.Env) and isinstance(env.unwrapped, CompiledEnv)


class ProgramFinder:
    """One worker's view of the programs. It reads a class's code once, until `forget` is called."""

    def __init__(self, stats: WorkerStats) -> None:
        self._stats = stats
        self._codes: dict[type, tuple[ClassCode, bytes]] = {}
        self._found: IdentityMap[Any] = IdentityMap()

    def forget(self) -> None:
        """Call this when the user's code may have changed a global that an env's methods read."""
        self._codes.clear()
        self._found = IdentityMap()

    def program_of(self, env: Any) -> Any:
        """Like `find` for one env, which it looks at only once. Methods that compile can't change an env's layout."""
        return self._found.get(env) or self._found.put(env, self.find([env]))

    def find(self, envs: Sequence[Any]) -> Any:
        """The one `Program` that steps all of these envs. It raises `NotCompilable` if there is none."""
        for env in envs:
            if is_compiled_env(env) and not isinstance(env, CompiledEnv):
                raise NotCompilable(f"it is wrapped in {type(env).__name__}. Give the pool the class itself")
        cls = type(envs[0])
        if not issubclass(cls, CompiledEnv) or any(type(env) is not cls for env in envs):
            raise NotCompilable("the pool's envs are not all of one class")
        if cls not in self._codes:
            self._codes[cls] = (code := code_of(cls)), serialization.fingerprint(code.inputs)
        code, fingerprint = self._codes[cls]
        key = (layout := layout_of(envs[0], code)), fingerprint
        if any(layout_of(env, code) != layout for env in envs[1:]):
            raise NotCompilable("the pool's envs differ in the shape or type of a field, or in a tuple or a string")
        if key not in _programs:
            with self._stats.slow_section(), _lock:
                _programs[key] = _programs.get(key) or _compile(layout, code)
        if key not in _checked and not isinstance(_programs[key], str):
            try:
                check(_programs[key], envs[0], self._heartbeat)
            except NotCompilable as error:
                _programs[key] = str(error)
            _checked.add(key)
        if isinstance(_programs[key], str):
            raise NotCompilable(_programs[key])
        return _programs[key]

    def _heartbeat(self) -> None:
        self._stats.heartbeat += 1
        if self._stats.check_in_requested:
            self._stats.check_in()


def _compile(layout: Layout, code: ClassCode) -> Any:
    try:
        from nbrollout.envs.compiled.compiler import Program
    except ImportError as error:
        return f'Numba can\'t be imported ({error}). Install it with: pip install "nbrollout[fast]"'
    try:
        return Program(layout, code)
    except NotCompilable as error:
        return str(error)
