"""`PolicyFeed`: the newest whole version of a pool's policy, which any thread may read while a learner trains."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from nbrollout.core.spaces import FlatSpace
from nbrollout.policy.transfer.sender import PolicySender, PolicyVersion


class PolicyFeed:
    """Only the thread that trains can know when an update is whole, so it publishes, and others just read `newest`."""

    newest: PolicyVersion
    """It is replaced as a whole and never edited, so reading it needs no lock. Its `number` never goes down."""

    def __init__(self, sender: PolicySender, observations: FlatSpace, actions: FlatSpace) -> None:
        self._sender = sender
        self._spaces = observations, actions
        self._fork: PolicySender | None = None
        self._source: PolicyVersion | None = None
        self._used: PolicyVersion | None = None
        self._watchers: set[object] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Within this block, versions that no call of the pool has used are published too."""
        token = object()
        self._watchers.add(token)
        try:
            yield
        finally:
            self._watchers.discard(token)

    def publish(self, version: PolicyVersion, *, for_candidates: bool = False) -> None:
        """Takes the version that a call of the pool uses. One that is for candidates may have old weights."""
        if version is self._used or (for_candidates and self._used is not None):
            return
        with self._lock:
            self._used = version
            self._fork = None
            self._set_newest(version)

    def refresh(self, policy: Any) -> None:
        """Reads the policy as it is now, if anyone is watching. The caller must know that no update is under way."""
        if not self._watchers:
            return
        # A policy that is unusable for now keeps its last version here. The pool's next call reports the error.
        with self._lock, contextlib.suppress(Exception):
            # The pool's own sender would count this version, and so change `policy_version` in later batches.
            if self._fork is None:
                self._fork = self._sender.fork()
            self._set_newest(self._fork.snapshot(policy, *self._spaces))

    def _set_newest(self, version: PolicyVersion) -> None:
        if version is self._source:
            return
        number = version.number
        if self._source is not None:
            # After a search, the pool's own count is behind. Each of its new versions must still count as one more.
            rise = version.number - self._source.number
            number = self.newest.number + (rise if rise >= 0 else 1)
        self._source = version
        self.newest = version if number == version.number else dataclasses.replace(version, number=number)
