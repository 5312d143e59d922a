"""Finds the processes whose memory keeps growing."""

from typing import NamedTuple

import numpy as np

_LEAST_GROWTH = 48 * 2**20
_LEAST_SAMPLES = 16
_LEAST_SECONDS = 12.0
_LONGEST_PAUSE = 120.0
"""A longer time between samples is a break in the user's work, and counts as only this long."""


class Leak(NamedTuple):
    """Steady growth in the latest samples."""

    bytes_per_minute: dict[int, float]
    """The pace of each column that grows."""
    seconds: float
    """How far back the growth was followed."""


def find_leak(times: np.ndarray, sizes: np.ndarray) -> Leak | None:
    """Looks for steady growth in `sizes`, which has a row for each of `times` and a column for each process."""
    times = np.minimum(np.diff(times, prepend=0.0), _LONGEST_PAUSE).cumsum()
    # The first fifth of the run is ignored as warm-up. Shorter and shorter ends of the rest are tried, because a leak
    # may have begun at any time. The shortest that shows a leak gives its pace, since it has the least time before it.
    count = len(times) * 4 // 5
    paces = dict[int, float]()
    seconds = 0.0
    while count >= _LEAST_SAMPLES and times[-1] - times[-count] >= _LEAST_SECONDS:
        span = times[-1] - times[-count]
        if found := _paces(times[-count:], sizes[-count:]):
            paces = paces | found
            seconds = max(seconds, span)
        count = count * 3 // 4
    return Leak(dict(sorted(paces.items())), seconds) if paces else None


def _paces(times: np.ndarray, sizes: np.ndarray) -> dict[int, float]:
    # A leak raises the minimum of every quarter, which a single large allocation doesn't.
    quarters = np.arange(4) * len(times) // 4
    floors = np.minimum.reduceat(sizes, quarters)
    growth = floors[-1] - floors[0]
    is_steady = (np.diff(floors, axis=0) > growth / 8).all(axis=0) & (growth > 0)
    is_large = is_steady & (growth > np.maximum(_LEAST_GROWTH, floors[0] / 10))
    if not is_large.any():
        return {}
    # Processes that grow nearly as fast are named too, so that the advice doesn't blame the first to pass the mark.
    columns = np.flatnonzero(is_large | (is_steady & (growth > growth[is_large].max() / 2)))
    # The pace is the slope of a fitted line. It leaves out the first quarter, in which the leak may have begun.
    offsets = times[quarters[1] :] - times[quarters[1] :].mean()
    slopes = offsets @ sizes[quarters[1] :, columns] / max(offsets @ offsets, 1e-9)
    return {int(column): 60 * float(slope) for column, slope in zip(columns, slopes) if slope > 0}
