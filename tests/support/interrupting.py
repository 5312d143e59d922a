"""Interrupts a call at each point in turn."""

import functools
import inspect
import itertools
import re
import signal
import sys
import time

import pytest

from nbrollout.platform import interrupts


@functools.cache
def _holds_state(filename):
    """Leaves out the thousands of points at which a message is only being pickled."""
    return (
        re.search(r"nbrollout/(?!serialization|spaces)|multiprocess|threading|contextlib|weakref", filename) is not None
    )


def interrupted_at(point, call, results):
    """Signals at the nth point where Python looks for one: as a function begins, or C returns. False if too late."""
    places = itertools.count()

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # Raised from here it would skip the generator's `finally`, which no real signal does.
        if event in ("call", "c_return") and _holds_state(frame.f_code.co_filename) and next(places) == point:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    interrupts.repeat_when_dropped()  # Or a pool that starts in here would put its hook over ours.
    hook, sys.unraisablehook = sys.unraisablehook, (dropped := []).append
    try:
        sys.setprofile(profile)
        results.append(call())
        sys.setprofile(None)
        if next(places) <= point:
            return False
        if not dropped:
            time.sleep(10)
            pytest.fail(f"The interrupt at point {point} was lost.")
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    return True
