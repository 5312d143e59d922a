"""`python -m benchmarks.soak`: random faults in random calls, with every step checked; then many pools at once.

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
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import nbrollout as nbr
from benchmarks import ledger

CALLS = ("collect", "stream", "episodes", "evaluate", "set_attr", "big message")
FAULTS = {
    "interrupt": 40,
    "raise": 15,
    "SIGKILL": 14,
    "SIGKILL and interrupt": 8,
    "segfault": 9,
    "exit": 10,
    "hang": 2,
    "hang in C": 2,
}
_ERRORS = {"raise": nbr.WorkerError, "hang": nbr.WorkerTimeout, "hang in C": nbr.WorkerTimeout}
_HANG_SECONDS = 120
_MOST_GROWTH = 10 << 20


class Trial:
    """One pool of `Ledger`s, and what its answers must be."""

    def __init__(self, backend: str, folder: str, timeout: float) -> None:
        self.trap = os.path.join(folder, "trap")
        self.action, self.bonus, self.auditor = 0, 0.0, ledger.Auditor()
        self.counts: Counter[str] = Counter()
        make = functools.partial(ledger.Ledger, self.trap)
        options = {"num_envs": 5, "num_workers": 2, "seed": 0, "timeout": timeout, "progress": False}
        self.pool = nbr.RolloutPool(make, ledger.always(0), backend=backend, **options)
        self._reference = self.pool.episodes(12, seed=1)
        self._cargo = np.arange(1 << 19)
        self._unchecked: list[tuple[Callable[[Any], None], Any]] = []

    def suffer(self, call: str, fault: str, delay: float) -> None:
        """Makes calls of one kind until the fault has struck, and then shows that the pool is whole."""
        self.action = (self.action + 1) % 3
        self.pool.policy.set_flat(ledger.weights_for(self.action))
        restarts = sum(worker.restarts for worker in self.pool.workers)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            error = self._until_struck(call, fault, delay)
            expected = KeyboardInterrupt if "interrupt" in fault else _ERRORS.get(fault, type(None))
            assert type(error) is expected, f"{fault} in {call} gave {error!r}"
            self.check()
            if isinstance(error, KeyboardInterrupt) and call == "episodes":
                ledger.check_episodes(self.pool.partial or (), self.action, self.bonus)
            (self.bonus,) = set(self.pool.get_attr("bonus"))
            self.make("collect")
            self.check()
        replaced = sum(worker.restarts for worker in self.pool.workers) - restarts
        assert replaced == (fault not in ("interrupt", "raise")), f"{fault} in {call} replaced {replaced} workers"
        said = [str(each.message) for each in warned if each.category is nbr.WorkerWarning]
        assert len(said) == (0 if fault in _ERRORS else replaced), f"{fault} in {call} gave the warnings {said}"
        self.counts.update({fault: 1, "workers replaced": replaced})

    def _until_struck(self, call: str, fault: str, delay: float) -> BaseException | None:
        victim = psutil.Process(self.pool.workers[self.action % 2].pid)

        def strike() -> None:
            if "SIGKILL" in fault:
                victim.kill()
            if "interrupt" in fault:
                time.sleep(delay)  # Often into the replacement's start.
                os.kill(os.getpid(), signal.SIGINT)

        timer, hook, dropped = threading.Timer(delay, strike), sys.unraisablehook, []
        try:
            sys.unraisablehook = dropped.append
            if "SIGKILL" in fault or "interrupt" in fault:
                timer.start()
                while timer.is_alive() or "interrupt" in fault:
                    self.make(call)
                    if dropped:  # As Python does with any exception in a finaliser. A user would press Stop again.
                        self.counts["interrupts that Python dropped"] += 1
                        raise dropped.pop().exc_value
            else:
                ledger.set_trap(self.trap, fault)
                while os.path.exists(self.trap):
                    self.make("collect" if call in ("set_attr", "big message") else call)
        except (KeyboardInterrupt, nbr.WorkerError) as error:
            return error.with_traceback(None)
        finally:
            sys.unraisablehook = hook
            if timer.ident:
                timer.join()
        return None

    def make(self, call: str) -> None:
        """Answers are checked later, so that interrupts land in the calls and not in the checks."""
        pool, keep, action, bonus = self.pool, self._unchecked.append, self.action, self.bonus

        def batch(found: Any) -> None:
            self.auditor.check(found, 24, action, bonus)

        def episodes(found: Any) -> None:
            ledger.check_episodes(found, action, bonus)
            assert [each.observations[0, 0] for each in found] == [each.observations[0, 0] for each in self._reference]

        def returns(found: Any) -> None:
            assert np.allclose(found, (bonus + np.arange(3)) * self._reference.lengths.mean()), "wrong returns"

        def cargo(found: Any) -> None:
            assert all(each is None or np.array_equal(each, self._cargo) for each in found), "a spoilt message"

        if call == "stream":
            for count, found in enumerate(pool.stream(24)):
                keep((batch, found))
                if count == 3:  # By now a trap has been found, and its work is done.
                    break
        elif call == "collect":
            keep((batch, pool.collect(24)))
        elif call == "episodes":
            keep((episodes, pool.episodes(12, seed=1)))
        elif call == "evaluate":
            keep((returns, pool.evaluate([ledger.weights_for(each) for each in range(3)], episodes=12, seed=1)))
        elif call == "set_attr":
            pool.set_attr("bonus", (bonus + 1) % 50)
            self.bonus = (bonus + 1) % 50
        else:
            pool.set_attr("cargo", self._cargo)
            cargo(pool.get_attr("cargo"))
        self.counts["calls"] += 1

    def check(self) -> None:
        for check, found in self._unchecked:
            check(found)
        self._unchecked.clear()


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
    assert faults < 200 or (late - early < _MOST_GROWTH).all(), "memory grew"  # Fewer give too few low points.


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
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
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
