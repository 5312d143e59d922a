"""Sends what a notebook defines to a worker, and the worker's results back.

    object ── reducers ──┬── Pickler ──▶ Payload ── open ──▶ an independent copy
                         └── Hasher ───▶ fingerprint: has anything but a TensorFlow variable's value changed?

The pickler and the hasher take objects apart with the same reducers, so they can't disagree on what an object holds.
There are three ways in:

- `pack` copies an object once.
- `Sender` and `Receiver` keep a copy up to date, and use the fingerprint to avoid packing it again.
- `encode` and `decode` handle requests and replies, with plain pickle wherever that is correct.

A "user module" is one that the user may be editing: any but the standard library, site-packages and nbrollout.
"""

from nbrollout.serialization.delta import Receiver, Sender, Snapshot, Update
from nbrollout.serialization.fingerprints import fingerprint
from nbrollout.serialization.frames import Compact, decode, encode
from nbrollout.serialization.modules import local_modules
from nbrollout.serialization.payload import Payload, pack
from nbrollout.serialization.reducers.rng import RngRegistry

__all__ = [
    "Compact",
    "Payload",
    "Receiver",
    "RngRegistry",
    "Sender",
    "Snapshot",
    "Update",
    "decode",
    "encode",
    "fingerprint",
    "local_modules",
    "pack",
]
