"""Sends what a notebook defines to another process.

    object ── rules ──┬── pickler ──▶ Parcel ── open ──▶ an independent copy
                      └── fingerprint ──▶ has anything but a variable's value changed?

The pickler and the fingerprint take objects apart by the same rules, so they can't disagree on what an object holds.
`updates` uses both to keep a copy current, and `wire` uses the pickler only for what plain pickle would get wrong.
"""

from nbrollout.transfer.digest import fingerprint
from nbrollout.transfer.modules import local_modules
from nbrollout.transfer.parcel import Parcel, pack
from nbrollout.transfer.source import source_label
from nbrollout.transfer.streams import Streams
from nbrollout.transfer.updates import Receiver, Sender, Snapshot, Update
from nbrollout.transfer.wire import decode, encode

__all__ = [
    "Parcel",
    "Receiver",
    "Sender",
    "Snapshot",
    "Streams",
    "Update",
    "decode",
    "encode",
    "fingerprint",
    "local_modules",
    "pack",
    "source_label",
]
