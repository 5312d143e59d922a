"""Tells quickly whether packing an object again would send anything new."""

import os
from collections.abc import Mapping

from nbrollout.serialization import modules
from nbrollout.serialization.hasher import Hasher
from nbrollout.serialization.recursion import retry_on_large_stack
from nbrollout.serialization.reducers.gymnasium_objects import registration_steps


def fingerprint(obj: object, *, stand_ins: Mapping[int, int] | None = None) -> bytes:
    """Hash what `pack` would send, except TensorFlow variables' values, generators' states and training state.

    Digests can be compared only within one process. `stand_ins` gives, by id, a number to hash in an object's place.
    """
    return _hash(obj, stand_ins)[0]


def reusable_fingerprint(obj: object) -> bytes | None:
    """The fingerprint, if an earlier copy of `obj` with the same one could be used in place of a new copy.

    It is None if `obj` holds TensorFlow variables or assigns globals, because a copy must share those with the other
    objects of its own payload.
    """
    digest, has_mutable_state = _hash(obj)
    return None if has_mutable_state else digest


def _hash(obj: object, stand_ins: Mapping[int, int] | None = None) -> tuple[bytes, bool]:
    """The fingerprint, and `DumpContext.has_mutable_state`."""
    from nbrollout.serialization.user_modules import variables  # Most workers never take one.

    def attempt() -> tuple[bytes, bool]:
        hasher = Hasher(stand_ins=stand_ins)
        hasher.dump(obj)
        context = hasher.context
        while steps := variables.variable_steps(context) or (context.makes_envs and registration_steps(context)):
            hasher.dump(steps)
        if any(map(modules.is_user_module, context.modules)):
            hasher.hash.update(repr(modules.reloads()).encode())
        return hasher.hash.digest(), context.has_mutable_state

    try:
        return retry_on_large_stack(attempt)
    except Exception:  # The object couldn't be read to the end, so it must count as changed.
        return os.urandom(32), True
