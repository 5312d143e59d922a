"""A quick answer to "would packing this again send anything new?"."""

import os

from nbrollout.serialization import modules
from nbrollout.serialization.hasher import Hasher
from nbrollout.serialization.recursion import with_room
from nbrollout.serialization.reducers import gymnasium_objects
from nbrollout.serialization.user_modules import variables


def fingerprint(obj: object) -> bytes:
    """A digest of all that `pack` would send, but for variables' values, generators' states and training records.

    Digests can be compared only within one process.
    """

    return _examine(obj)[0]


def lasting_fingerprint(obj: object) -> bytes | None:
    """The fingerprint, unless `obj` leads to variables or assigns globals, which tie a copy to its own message."""
    digest, has_moving_parts = _examine(obj)
    return None if has_moving_parts else digest


def _examine(obj: object) -> tuple[bytes, bool]:
    def attempt() -> tuple[bytes, bool]:
        hasher = Hasher()
        hasher.dump(obj)
        walk = hasher.walk
        registered: set[str] = set()
        applied: set[tuple[str, str]] = set()
        while steps := variables.steps(walk, applied) or (
            walk.makes_envs and gymnasium_objects.registrations(walk, registered)
        ):
            hasher.dump(steps)
        if any(map(modules.is_local, walk.modules)):
            hasher.hash.update(repr(modules.reloads()).encode())
        return hasher.hash.digest(), walk.has_moving_parts

    try:
        return with_room(attempt)
    except Exception:  # It can't be read to the end, so it may have changed.
        return os.urandom(32), True
