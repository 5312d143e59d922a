"""Adds advice to errors that may have arisen because workers get copies of an env instance."""

import contextlib
import dis
import re
from collections.abc import Iterator, Sequence
from functools import partial
from types import FunctionType

import gymnasium as gym

from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.errors import TransferError, WorkerDied, WorkerError, WorkerTimeout

_ADVICE = (
    "Workers get copies of your env instance, and a copy may lack a connection or a simulator that the original has. "
    "If the original works, pass a factory that makes a new env each time, such as lambda: MyEnv(...)."
)


class InstanceAdvice:
    """Knows which envs were given as instances, without keeping those alive, and suggests a factory when one fails."""

    def __init__(self, envs: Sequence[object]) -> None:
        distinct = {id(env): env for env in envs}
        is_copied = {address: _is_copied(env) for address, env in distinct.items()}
        self._indices = {index for index, env in enumerate(envs) if is_copied[id(env)]}

    def add_to(self, error: BaseException, *, is_sending_envs: bool = False) -> None:
        """Adds the advice to the text of an error that a copy may have caused."""
        if not self._indices or not isinstance(error, WorkerError | TransferError):
            return
        text = str(error)
        if named_env := re.match(r"env (\d+) ", text):
            applies = int(named_env[1]) in self._indices
        elif isinstance(error, TransferError):
            applies = is_sending_envs and "factory" not in text
        else:
            applies = isinstance(error, WorkerDied | WorkerTimeout)
        if applies and _ADVICE not in text:
            error.args = (f"{text}\n{_ADVICE}",)

    @contextlib.contextmanager
    def added_to_errors(self, *, is_sending_envs: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.add_to(error, is_sending_envs=is_sending_envs)
            raise


def is_env(candidate: object) -> bool:
    return not isinstance(candidate, type) and hasattr(candidate, "step") and hasattr(candidate, "reset")


def _is_copied(source: object) -> bool:
    """Whether `source` is an env instance, or a function such as `lambda: env` that refers to one."""
    held: list[object] = []
    if isinstance(source, partial):
        held = [*source.args, *source.keywords.values()]
    elif isinstance(source, FunctionType):
        names = [each.argval for each in dis.get_instructions(source) if each.opname == "LOAD_GLOBAL"]
        held = [*map(source.__globals__.get, names), *(source.__defaults__ or ())]
        for cell in source.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                held.append(cell.cell_contents)
    # A `TurnBased` makes a new game in each copy, and a `CompiledEnv` is only numbers, so a copy lacks nothing.
    is_instance = is_env(source) and not (hasattr(type(source), "_render_to_arrays") or isinstance(source, CompiledEnv))
    return is_instance or any(issubclass(type(each), gym.Env) for each in held)
