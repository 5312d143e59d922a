"""Connects the notebook to the user's Ray cluster, and reserves a CPU on it for each worker.

Most of Ray's functions start a cluster if there is none, and can crash the process while `ray.shutdown()` runs. So a
background thread calls one only while it holds `shutdown_lock`, after checking under the lock that `session()` is
unchanged.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbrollout.core import validation
from nbrollout.errors import WorkerError, how_to_install

try:
    import ray
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'backend="ray" needs Ray. {how_to_install("ray")}', name="ray") from error

shutdown_lock = getattr(ray._private.worker, "_connect_or_shutdown_lock", None) or threading.RLock()
"""Ray's own lock, which `ray.shutdown` takes. Never wait for a worker while holding it."""

_PLACEMENT_SECONDS = 20.0
"""How long a worker waits for a CPU on a full cluster before that is an error, unless NBROLLOUT_RAY_WAIT is set."""
_REPORT_SECONDS = 0.5
"""About how long Ray takes to count a CPU as free again."""


@dataclass(eq=False)
class Reservation:
    """A placement group with one CPU. It is given back when the last worker that uses it has ended."""

    group: Any
    session: object
    holders: list[object] = field(default_factory=list)


_lock = threading.RLock()
_reservations: list[Reservation] = []
_released_at = -_REPORT_SECONDS


def connect() -> None:
    if ray.is_initialized():
        return
    address = os.environ.get("RAY_ADDRESS", "").strip()
    if address in ("", "local"):  # Ray takes "local" to mean a new cluster.
        raise RuntimeError(
            'backend="ray" uses the Ray that you have opened, and starts none, because Ray opens network ports. '
            'To join a running cluster, first run: import ray; ray.init(address="auto")\n'
            "To start one on this machine: import ray; ray.init()\n"
            "Or set RAY_ADDRESS to the cluster's address."
        )
    ray.init(address=address)


def session() -> object | None:
    """Returns a value that identifies the current `ray.init`, or None if Ray is not running."""
    with shutdown_lock, contextlib.suppress(Exception):  # This raises while `ray.init` is still connecting.
        if ray.is_initialized():
            context = ray.runtime_context.get_runtime_context()  # `ray.get_runtime_context` could start a cluster.
            return context.get_job_id(), context.get_node_id()
    return None


def count_workers(asked: int | None, most: int | None, name: str) -> int:
    asked = None if asked is None else validation.count(name, asked)
    placement_seconds()  # A wrong NBROLLOUT_RAY_WAIT should raise here, and not later in a link's thread.
    connect()
    total = int(ray.cluster_resources().get("CPU", 0))
    if asked is None:
        time.sleep(max(0.0, _released_at + _REPORT_SECONDS - time.monotonic()))
        now = session()
        ours = sum(reservation.session == now for reservation in list(_reservations))
        asked = max(1, min(total, int(ray.available_resources().get("CPU", 0)) + ours))
    wanted = min(asked, most or asked)
    if wanted > total:
        raise ValueError(
            f"{name}={asked:,} is more than the Ray cluster can place: each worker needs a CPU, and it has {total:,}. "
            "Ask for fewer, or add nodes. To make an autoscaling cluster grow first, run "
            f"ray.autoscaler.sdk.request_resources(num_cpus={wanted})."
        )
    return wanted


def placement_seconds() -> float:
    text = os.environ.get("NBROLLOUT_RAY_WAIT", "").strip()
    try:
        return validation.number("NBROLLOUT_RAY_WAIT", float(text or _PLACEMENT_SECONDS), least=0)
    except ValueError:
        raise ValueError(f"NBROLLOUT_RAY_WAIT is {text!r}. Set it to a number of seconds, or unset it.") from None


def reserve(holder: object, index: int, *, gpu: bool, is_replacement: bool, check: Callable[[], None]) -> Reservation:
    """Waits for a free CPU and reserves it for `holder`. `check` raises if the wait should end.

    On a full cluster, the worker shares a CPU that this process has already reserved, as local workers would. That lets
    a cell run again while its old pool is alive, and lets a pool go on after it has lost a node.
    """
    with shutdown_lock:
        check()
        group = ray.util.placement_group([{"CPU": 1, "GPU": 1} if gpu else {"CPU": 1}])
        reservation = Reservation(group, session(), [holder])
    began = time.monotonic()
    limit = placement_seconds()
    try:
        while True:
            with shutdown_lock:
                check()
                report = ray.util.placement_group_table(reservation.group)
                if report.get("state") == "CREATED":
                    break
                waited = time.monotonic() - began
                state = report.get("stats", {}).get("scheduling_state")
                is_full = state in ("NO_RESOURCES", "INFEASIBLE") or waited > 5
                # A replacement waits longer before it shares, since the dead worker's CPU is about to be free.
                is_due = waited > min(limit, (4 if is_replacement else 1) * _REPORT_SECONDS)
                may_share = is_full and is_due and not gpu
                shared = _share(holder, reservation.session, is_replacement) if may_share else None
                if shared is not None:
                    release(reservation, holder)
                    return shared
                if is_full and waited > limit:
                    raise _placement_error(index, limit, gpu)
            time.sleep(min(0.01 + waited / 4, 0.5))
    except BaseException:
        release(reservation, holder)
        raise
    with _lock:
        _reservations.append(reservation)
    return reservation


def release(reservation: Reservation, holder: object) -> None:
    global _released_at
    with _lock:
        reservation.holders.remove(holder)
        if reservation.holders:
            return
        if reservation in _reservations:
            _reservations.remove(reservation)
    with shutdown_lock, contextlib.suppress(Exception):  # The cluster may be gone, and its reservations with it.
        if session() == reservation.session:
            ray.util.remove_placement_group(reservation.group)
            _released_at = time.monotonic()


def is_alive(node: str) -> bool:
    return any(each["NodeID"] == node and each["Alive"] for each in ray.nodes())


def _share(holder: object, now: object, with_same_holder: bool) -> Reservation | None:
    """Adds `holder` to the least used reservation of this session and returns it, or None if none can be shared."""
    with _lock:
        for reservation in sorted(_reservations, key=lambda each: (each.holders.count(holder), len(each.holders))):
            is_allowed = reservation.session == now and (with_same_holder or holder not in reservation.holders)
            if is_allowed and ray.util.placement_group_table(reservation.group).get("state") == "CREATED":
                reservation.holders.append(holder)
                return reservation
    return None


def _placement_error(index: int, seconds: float, gpu: bool) -> WorkerError:
    total = ray.cluster_resources()
    free = ray.available_resources()
    kinds = ("CPU", "GPU") if gpu else ("CPU",)
    counts = " and ".join(f"{free.get(kind, 0):g} of its {total.get(kind, 0):g} {kind}s" for kind in kinds)
    return WorkerError(
        f"The Ray cluster could not place worker {index} within {seconds:g} s: it needs a {' and a '.join(kinds)}, and "
        f"{counts} are free. Ask for fewer workers, end other work on the cluster, or add nodes. "
        "To wait longer, set NBROLLOUT_RAY_WAIT to a number of seconds."
    )
