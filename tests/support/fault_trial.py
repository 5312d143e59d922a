"""Strikes a pool of `Ledger`s with faults in the middle of its calls, and checks every answer."""

import functools
import os
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

import nbrollout as nbr
from support import ledger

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
        self._payload = np.arange(1 << 19)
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

        def payload(found: Any) -> None:
            assert all(each is None or np.array_equal(each, self._payload) for each in found), "a spoilt message"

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
            pool.set_attr("payload", self._payload)
            payload(pool.get_attr("payload"))
        self.counts["calls"] += 1

    def check(self) -> None:
        for check, found in self._unchecked:
            check(found)
        self._unchecked.clear()
