"""Keeps a worker's copy of an object up to date by sending only what changed.

The `Sender` runs in the notebook, and the `Receiver` in the worker. "Variables" here are TensorFlow's and Keras's.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbrollout.serialization.fingerprints import fingerprint
from nbrollout.serialization.loading import LoadContext
from nbrollout.serialization.payload import Payload, pack_with_variables, unpack
from nbrollout.serialization.reducers.cached_functions import FunctionCaches
from nbrollout.serialization.reducers.rng import RngRegistry
from nbrollout.serialization.reducers.tf_objects import read_variable


@dataclass(frozen=True, eq=False)
class Update:
    """The difference between two snapshots. A variable is known by its index in `Snapshot.variables`."""

    payload: Payload | None  # This is None if only the values of variables changed.
    values: Mapping[int, np.ndarray] = field(repr=False)  # The values that the receiver lacks.
    kept_values: Mapping[int, int] = field(default_factory=dict, repr=False)  # Maps a new index to the old one.
    kept_blobs: tuple[bytes, ...] = field(default=(), repr=False)  # The keys of large arrays that it already has.


@dataclass(frozen=True, eq=False)
class Snapshot:
    """An object as it was at one moment. Later changes in the notebook don't affect it."""

    _payload: Payload
    variables: tuple[Any, ...] = field(repr=False)
    _values: tuple[np.ndarray, ...] = field(repr=False)

    @property
    def needs_tensorflow(self) -> bool:
        return self._payload.needs_tensorflow

    def since(self, older: "Snapshot | None") -> Update | None:
        """The update that takes a receiver from `older` to this snapshot, or None if the two are the same."""
        payload = self._payload
        values = dict(enumerate(self._values))
        if older is None:
            return Update(payload, values)
        if older._payload is payload:
            changed = {index: value for index, value in values.items() if not _same(value, older._values[index])}
            return Update(None, changed) if changed else None

        old_index = {id(variable): index for index, variable in enumerate(older.variables)}
        kept_values = {}
        for index, variable in enumerate(self.variables):
            old = old_index.get(id(variable))
            if old is not None and _same(values[index], older._values[old]):
                kept_values[index] = old
                del values[index]
        new_blobs = {key: data for key, data in payload.blobs.items() if key not in older._payload.blobs}
        kept_blobs = tuple(key for key in payload.blobs if key not in new_blobs)
        return Update(dataclasses.replace(payload, blobs=new_blobs), values, kept_values, kept_blobs)


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    if a is b:
        return True
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    # Comparing bytes makes a NaN equal to itself.
    return bool(np.array_equal(a, b)) if a.dtype.hasobject else a.tobytes() == b.tobytes()


class Sender:
    """Takes snapshots of an object such as the policy, and packs it again only when its fingerprint has changed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._latest: tuple[bytes, Snapshot] | None = None

    def snapshot(self, obj: object) -> Snapshot:
        digest = fingerprint(obj)
        if self._latest is not None and self._latest[0] == digest:
            latest = self._latest[1]
            payload = latest._payload
            variables = latest.variables
            # Unchanged values keep their old array, so that `since`, which runs for each worker, compares by identity.
            values = tuple(
                old if _same(old, new) else new for old, new in zip(latest._values, map(read_variable, variables))
            )
        else:
            payload, variables = pack_with_variables(obj, self._name, incremental=True)
            values = tuple(map(read_variable, variables))
        snapshot = Snapshot(payload, variables, values)
        self._latest = digest, snapshot
        return snapshot


class Receiver:
    """A worker's copy of an object, held as `value`. Each update must be made `since` the snapshot last applied."""

    def __init__(self, rngs: RngRegistry | None) -> None:
        self.value: Any = None
        self.variables: tuple[Any, ...] = ()
        self._rngs = rngs
        self._caches = FunctionCaches(fingerprint)
        self._loaded: LoadContext | None = None

    def apply(self, update: Update) -> bool:
        """Return True if `value` is a new object, and False if its variables were only assigned in place."""
        if self._loaded is None and (update.payload is None or update.kept_values or update.kept_blobs):
            raise ValueError("This update builds on one that was never applied. Send snapshot.since(None) first.")
        if update.payload is None:
            assert self._loaded is not None
            self._loaded.redo_overwritten()
            for index, value in update.values.items():
                self.variables[index].assign(value)
            return False
        old_blobs = self._loaded.blobs if self._loaded else {}
        blobs = {**update.payload.blobs, **{key: old_blobs[key] for key in update.kept_blobs}}
        values = {
            **update.values,
            **{new: read_variable(self.variables[old]) for new, old in update.kept_values.items()},
        }
        payload = dataclasses.replace(update.payload, blobs=blobs)
        in_order = [values[index] for index in range(len(values))]
        loaded = unpack(payload, self._rngs, refill=True, values=in_order, caches=self._caches)
        self.value, self.variables, self._loaded = loaded
        return True
