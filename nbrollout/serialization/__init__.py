"""Sends what a notebook defines to another process.

    object ── rules ──┬── pickler ──▶ Parcel ── open ──▶ an independent copy
                      └── fingerprint ──▶ has anything but a variable's value changed?

The pickler and the fingerprint take objects apart by the same rules, so they can't disagree on what an object holds.
`updates` uses both to keep a copy current, and `wire` uses the pickler only for what plain pickle would get wrong.
"""

from nbrollout.serialization.cell_source import source_label
from nbrollout.serialization.delta import Receiver, Sender, Snapshot, Update
from nbrollout.serialization.fingerprints import fingerprint
from nbrollout.serialization.frames import decode, encode
from nbrollout.serialization.modules import local_modules
from nbrollout.serialization.payload import Payload, pack
from nbrollout.serialization.reducers.rng import RngRegistry

__all__ = [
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
    "source_label",
]
