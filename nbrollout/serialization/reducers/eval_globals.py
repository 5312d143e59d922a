"""Explains that a global is missing because only `eval` or `globals()` could have found it."""

import builtins
from types import FunctionType
from typing import Any

from nbrollout.errors import TransferError


class _GuardedNamespace(dict[str, object]):
    """A copy of a namespace that raises `TransferError` for a name which the notebook has but didn't send."""

    def __init__(self, namespace: dict[str, object], notebook_names: frozenset[str]) -> None:
        super().__init__(namespace)
        self._namespace = namespace
        self._notebook_names = notebook_names

    def __missing__(self, name: str) -> object:
        if name not in self._notebook_names:
            raise KeyError(name)
        raise TransferError(
            f"The notebook's variable `{name}` wasn't sent, because it is only reached through eval, exec or "
            f'globals(). Name it in the function, as in eval(text, {{"{name}": {name}}}) or {{"{name}": {name}}}[key].'
        )

    def __contains__(self, name: Any) -> bool:
        if name in self._notebook_names:
            self[name]  # This raises if the name wasn't sent, where `in` would wrongly answer False.
        return super().__contains__(name)

    def get(self, name: str, default: object = None) -> object:
        return self[name] if name in self else default  # noqa: SIM401

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, value)
        self._namespace[name] = value


def guard_globals(function: FunctionType, notebook_names: str) -> None:
    """Make `eval` and `globals()` in `function` raise `TransferError` for a global that wasn't sent.

    `notebook_names` has the names of all the notebook's globals, separated by spaces.
    """
    names = frozenset(notebook_names.split())
    namespace = function.__globals__
    # The builtins are the last place where `eval` looks for a name.
    namespace["__builtins__"] = _GuardedNamespace(dict(vars(builtins)), names)
    namespace.setdefault("globals", lambda: _GuardedNamespace(namespace, names))
