"""Stops workers, and gives them time to close what they hold."""

import contextlib
import math
from collections.abc import Sequence
from time import monotonic

from nbrollout.core.status import Terms
from nbrollout.errors import warn
from nbrollout.runtime.backends.base import Link
from nbrollout.runtime.worker_handle import WorkerHandle

# A busy worker gets only this long to leave its task, so that closing doesn't wait for work that nobody wants.
_BUSY_SECONDS = 0.3
_IDLE_SECONDS = 5.0
"""An idle worker that has not begun to close after this long is taken to be frozen."""
_POLL_SECONDS = 0.05
"""How long to wait for one worker before checking whether any has run out of time."""


def stop_all(workers: Sequence[WorkerHandle], reason: str, grace: float | None, terms: Terms) -> None:
    """Asks the workers to stop, and kills those that take over `grace` seconds, or all of them at an interrupt.

    A worker that is busy and doesn't leave its task is killed much sooner. `reason` becomes each worker's
    `stop_reason`.
    """
    links = {worker: worker.link for worker in workers if worker.link is not None}
    left = list(links)
    try:
        for worker, link in links.items():
            if worker.how_ended is None:
                worker.stop_reason = reason
                worker.cancel()
                # A worker that is still starting up has nothing to close, and would not see the request for a while.
                if worker.busy and worker.in_slow_section:
                    link.kill()
                else:
                    link.stop()
        began = monotonic()
        cut_short = []
        while left:
            waited = monotonic() - began
            for worker in [worker for worker in left if waited >= _seconds_allowed(worker, grace)]:
                if not links[worker].join(0):
                    if worker.how_ended is None and (worker.is_closing or waited >= _IDLE_SECONDS):
                        cut_short.append(worker)
                    links[worker].kill()
                left.remove(worker)
            if left and _has_ended(links[left[0]]):
                del left[0]
    except BaseException:
        cut_short = [worker for worker in left if worker.is_closing and worker.how_ended is None]
        for worker in left:
            links[worker].kill()
        with contextlib.suppress(Warning):  # Where warnings are errors, this warning must not replace the interrupt.
            _warn_of_unclosed(cut_short, terms, "at an interrupt", "")
        raise
    for link in links.values():
        link.join(2.0)
    if grace is None or grace > _BUSY_SECONDS:
        # A shorter grace is a request to kill the workers, which needs no warning.
        when = f"after {monotonic() - began:.0f} s"
        _warn_of_unclosed(cut_short, terms, when, " If closing takes that long, raise timeout=.")


def _seconds_allowed(worker: WorkerHandle, grace: float | None) -> float:
    if worker.is_closing:
        most = math.inf
    elif worker.busy:
        most = _BUSY_SECONDS
    else:
        most = _IDLE_SECONDS
    return most if grace is None else min(most, grace)


def _has_ended(link: Link) -> bool:
    if link.join(_POLL_SECONDS):
        return True
    with contextlib.suppress(OSError):
        link.poll()  # Polling notices a death even while the worker's children hold its connection open.
    return False


def _warn_of_unclosed(workers: Sequence[WorkerHandle], terms: Terms, when: str, advice: str) -> None:
    if workers:
        who = " and ".join(f"worker {worker.index}" for worker in workers)
        warn(
            f"{who} had not finished closing {'its' if len(workers) == 1 else 'their'} {terms.held}, and had to be "
            f"stopped {when}. {terms.written_at_close} may be incomplete.{advice}"
        )
