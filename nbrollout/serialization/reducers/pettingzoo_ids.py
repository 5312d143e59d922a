"""Gives a worker's PettingZoo the ids that sent code names."""

import importlib
import re
import sys
from typing import Any

from nbrollout.serialization.context import Call, DumpContext
from nbrollout.serialization.loading import load_context
from nbrollout.serialization.modules import is_importable, package_of

_REGISTRIES = ("aec_registry", "parallel_registry")
_VERSION = re.compile(r"[-_]v\d+$")


def registration_steps(context: DumpContext) -> tuple[Call, ...]:
    """The loading steps that register each game which the strings met so far name. Each id is handled once."""
    pettingzoo = sys.modules.get("pettingzoo")
    if not (context.makes_envs and hasattr(pettingzoo, _REGISTRIES[0])):
        return ()
    names = {_VERSION.sub("", text) for text in context.strings}
    steps = []
    for registry in _REGISTRIES:
        for game_id, spec in getattr(pettingzoo, registry).items():
            key = f"{registry}: {game_id}"
            if _VERSION.sub("", game_id) in names and key not in context.env_ids:
                context.env_ids.add(key)
                if context.pickling_error(spec) is None:  # The string may be no id at all, so this must not raise.
                    steps.append(Call(_register, registry, spec, _registering_package(spec)))
    return tuple(steps)


def _registering_package(spec: Any) -> str | None:
    """The package that may register `spec` itself when imported, and would warn if it found the id taken."""
    package = package_of(spec.entry_point.partition(":")[0]) if isinstance(spec.entry_point, str) else None
    return package if is_importable(package) else None


def _register(registry: str, spec: Any, package: str | None) -> None:
    if load_context.get().same_process:
        return
    if package:
        importlib.import_module(package)
    getattr(importlib.import_module("pettingzoo"), registry)[spec.id] = spec
