"""`python tests/soak.py`: random faults in random calls, with every step checked; then many pools at once.

It ends with an error at the first hang, wrong transition, leftover or growth in memory. Linux only.
"""

import argparse
import contextlib
import faulthandler
import functools
import gc
import os
import random
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from support import ledger
from support.fault_trial import CALLS, FAULTS, Trial

import nbrollout as nbr

_HANG_SECONDS = 120
_MAX_GROWTH = 10 << 20


class Holdings(NamedTuple):
    processes: int
    threads: int
    descriptors: int
    segments: int


def holdings() -> Holdings:
    gc.collect()
    me = psutil.Process()
    segments = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm" in line or "memfd" in line
    ]
    return Holdings(len(me.children(recursive=True)), threading.active_count(), me.num_fds(), len(segments))


@contextlib.contextmanager
def leaving_nothing() -> Iterator[None]:
    before = holdings()
    yield
    deadline = time.monotonic() + 3
    while (after := holdings()) != before and time.monotonic() < deadline:
        time.sleep(0.1)
    assert after == before, f"{before} became {after}"


def resident(pool: Any) -> np.ndarray:
    gc.collect()
    return np.array([psutil.Process(pid).memory_info().rss for pid in (os.getpid(), *[w.pid for w in pool.workers])])


def soak(backend: str, faults: int, rng: random.Random, timeout: float) -> None:
    with leaving_nothing(), tempfile.TemporaryDirectory() as folder:
        trial = Trial(backend, folder, timeout)
        sizes = []
        with trial.pool, open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            for call in CALLS * 3:  # So that every buffer exists before memory is compared.
                trial.make(call)
            trial.check()
            for fault in rng.choices(list(FAULTS), list(FAULTS.values()), k=faults):
                faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
                trial.suffer(rng.choice(CALLS), fault, rng.uniform(0.001, 0.04))
                sizes.append(resident(trial.pool))
        faulthandler.cancel_dump_traceback_later()
    # The allocator keeps or returns a few big messages' worth as it likes, so the low points are compared.
    fifth = max(1, faults // 5)
    early, late = np.min(sizes[fifth : 2 * fifth] or sizes, 0), np.min(sizes[-fifth:], 0)
    print(f"{backend}: {faults:,} faults, {trial.auditor.transitions:,} transitions of batches checked")
    print("  " + ", ".join(f"{name} {count:,}" for name, count in sorted(trial.counts.items())))
    print(f"  MB in the caller and each worker: {early >> 20} in the second fifth, {late >> 20} in the last")
    assert faults < 200 or (late - early < _MAX_GROWTH).all(), "memory grew"  # Fewer give too few low points.


def crowd(count: int) -> None:
    def use(pool: Any) -> int:
        auditor = ledger.Auditor()
        for _ in range(20):
            auditor.check(pool.collect(50), 50, 1)
        return auditor.transitions

    faulthandler.dump_traceback_later(10 * _HANG_SECONDS, exit=True)
    with leaving_nothing(), contextlib.ExitStack() as held, ThreadPoolExecutor(count) as threads:
        make = functools.partial(nbr.RolloutPool, ledger.Ledger, ledger.always(1), num_workers=2, progress=False)
        pools = [held.enter_context(make(seed=seed)) for seed in range(count)]
        transitions = sum(threads.map(use, pools))
        workers = [worker for pool in pools for worker in pool.workers]
        assert not any(worker.restarts for worker in workers)
    faulthandler.cancel_dump_traceback_later()
    print(f"{count} pools at once: {len(workers)} workers, {transitions:,} transitions checked, no restart")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python tests/soak.py", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="split between the backends")
    parser.add_argument("--backends", nargs="+", default=["spawn", "forkserver"], choices=["spawn", "forkserver"])
    parser.add_argument("--pools", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=2.0, help="the pools' timeout; raise it on a busy machine")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    rng = random.Random(options.seed)
    for backend in options.backends:
        nbr.RolloutPool(ledger.Ledger, backend=backend).close()  # A fork server is meant to stay.
        soak(backend, max(1, options.faults // len(options.backends)), rng, options.timeout)
    if options.pools:
        crowd(options.pools)
    print("No hang, no wrong transition, and no process, thread, descriptor or segment left.")


if __name__ == "__main__":
    main()
