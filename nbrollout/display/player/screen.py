"""An episode's frames in the form in which the player's page holds them."""

from typing import Any

import numpy as np

from nbrollout.display import pictures
from nbrollout.display.gif import Video

_LONGEST_EXACT_SIDE = 800
_LONGEST_JPEG_SIDE = 480


class Screen:
    """Gives each frame as a picture and the place at which it is drawn over the first frame.

    A drawing, such as CartPole's, is kept exactly, as the rectangle in which it differs from the first frame. A scene
    for which that takes much more room, such as MuJoCo's, is kept as JPEGs.
    """

    def __init__(self, frames: Video) -> None:
        self._frames = frames
        self._first = np.array(frames[0])
        trials = np.linspace(0, len(frames) - 1, 5).astype(int).tolist()
        self.is_exact = max(self._first.shape) <= _LONGEST_EXACT_SIDE and (
            sum(len(self._difference(t)[0]) for t in trials) < 2 * sum(len(self._whole(t)[0]) for t in trials)
        )

    def background(self) -> str:
        return pictures.data_uri(self._first, is_exact=True) if self.is_exact else self._whole(0)[0]

    def __call__(self, t: int) -> list[Any]:
        return self._difference(t) if self.is_exact else self._whole(t)

    def _whole(self, t: int) -> list[Any]:
        return [pictures.data_uri(self._frames[t], longest_side=_LONGEST_JPEG_SIDE), 0, 0]

    def _difference(self, t: int) -> list[Any]:
        frame = self._frames[t]
        differs = (frame != self._first).reshape(len(frame), -1)
        rows = np.flatnonzero(differs.any(1)).tolist() or [0]
        columns = (np.flatnonzero(differs.any(0)) // 3).tolist() or [0]
        changed = frame[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return [pictures.data_uri(changed, is_exact=True), columns[0], rows[0]]
