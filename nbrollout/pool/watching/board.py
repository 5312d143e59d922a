"""Turns what the watched envs report into the state that the widget draws."""

from collections import deque
from time import monotonic
from typing import Any

from nbrollout.display.text import precise
from nbrollout.policy.transfer.sender import PolicyVersion
from nbrollout.rollout.watched_envs import Glimpse, Glimpses

_EPISODES_LISTED = 8
_SLOW_NOTE_SECONDS = 4.0
_SLOW = "This is slower than real time, since the env or the policy can't keep up on its share of the CPU."


class Scoreboard:
    """Remembers the latest finished episodes, with the versions of the policy that played them."""

    def __init__(self) -> None:
        self.next_number = 0
        self._finished: deque[list[str]] = deque(maxlen=_EPISODES_LISTED)
        self._first_versions: dict[int, int | None] = {}
        """For each episode on show, the version that began it. It is None once the episode is listed."""
        self._was_slow = False
        self._slow_until = 0.0

    def state(self, glimpses: Glimpses, version: PolicyVersion) -> dict[str, Any]:
        envs = glimpses.envs
        self.next_number = max(each.number for each in envs) + 1
        self._first_versions = {each.number: self._first_versions.get(each.number, version.number) for each in envs}
        for each in envs:
            first = self._first_versions[each.number]
            if each.has_ended and first is not None:
                self._first_versions[each.number] = None
                versions = f"{first}" if first == version.number else f"{first}–{version.number}"
                self._finished.appendleft([f"{each.number + 1:,}", versions, precise(each.score)])
        # A single late frame is no news, and a note that came and went with each frame would make the page jump.
        if glimpses.is_slow and self._was_slow:
            self._slow_until = monotonic() + _SLOW_NOTE_SECONDS
        self._was_slow = glimpses.is_slow
        notes = [each.scene.note for each in envs]
        if monotonic() < self._slow_until:
            notes.append(_SLOW)
        return {
            "envs": [_tile(each, is_alone=len(envs) == 1) for each in envs],
            "version": f"{version.number:,}",
            "is_random": version.config is None and version.function is None,
            "is_head": version.config is not None,
            "finished": list(self._finished),
            "note": "\n".join(dict.fromkeys(filter(None, notes))),
        }


def _tile(glimpse: Glimpse, *, is_alone: bool) -> dict[str, Any]:
    scene = glimpse.scene
    progress = f"Ended at step {glimpse.steps:,}" if glimpse.has_ended else f"Step {glimpse.steps:,}"
    if is_alone:
        progress = f"Episode {glimpse.number + 1:,}, {progress.lower()}"
    return {
        "picture": scene.picture,
        "size": scene.size,
        "text": scene.text,
        "score": precise(glimpse.score),
        "progress": progress,
        "has_ended": glimpse.has_ended,
    }
