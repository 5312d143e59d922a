"""Errors for globals that stayed in the notebook because only `eval` or `globals()` could have found them."""

import builtins
from types import FunctionType
from typing import Any

from nbrollout.errors import TransferError


class _Guarded(dict[str, Any]):
    """A view of a namespace that can tell a name which was left behind from one that never existed."""

    def __init__(self, namespace: dict[str, Any], notebook_names: frozenset[str]) -> None:
        super().__init__(namespace)
        self._namespace, self._notebook_names = namespace, notebook_names

    def __missing__(self, name: str) -> Any:
        if name not in self._notebook_names:
            raise KeyError(name)
        raise TransferError(
            f"The notebook's variable `{name}` wasn't sent, because it is only reached through eval, exec or "
            f'globals(). Name it in the function, as in eval(text, {{"{name}": {name}}}) or {{"{name}": {name}}}[key].'
        )

    def __contains__(self, name: Any) -> bool:
        if name in self._notebook_names:
            self[name]
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._namespace[name] = value


def guard_globals(function: FunctionType, notebook_names: str) -> None:
    names, namespace = frozenset(notebook_names.split()), function.__globals__
    # The builtins are the last place where `eval` looks for a name.
    namespace["__builtins__"] = _Guarded(dict(vars(builtins)), names)
    namespace.setdefault("globals", lambda: _Guarded(namespace, names))
