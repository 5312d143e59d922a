"""An env whose every step can be checked and that misbehaves on request, and the checks."""

import contextlib
import ctypes
import os
import signal
import time
from collections import deque
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import nbrollout as nbr

PRIME = 1_000_003


def misbehave(fault: str) -> None:
    if fault == "raise":
        raise ZeroDivisionError("the trap was sprung")
    if fault == "kill":
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "exit":
        os._exit(7)
    if fault == "hang":
        time.sleep(3600)  # Stands in Python.
    if fault == "hang in C":
        ctypes.PyDLL(None).sleep(3600)  # Stands in C, with the GIL.


class Ledger(gym.Env):
    """Observes the episode's random name, the step, and a checksum of the actions so far. Pays `bonus` + the action.

    The first env that finds the file `trap` removes it, and does what it says.
    """

    observation_space = gym.spaces.Box(0, 2.0**40, (3,), np.float64)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, trap: str | None = None) -> None:
        self.trap, self.bonus, self.pause = trap, 0.0, 0.0
        self.payload: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row = [int(self.np_random.integers(2**40)), 0, 0]
        return np.array(self.row, np.float64), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        name, t, checksum = self.row
        if t == 2 and self.trap and os.path.exists(self.trap):
            self.spring(Path(self.trap))
        if self.pause:
            time.sleep(self.pause)
        self.row = [name, t + 1, (31 * checksum + int(action) + 1) % PRIME]
        return np.array(self.row, np.float64), self.bonus + float(action), t == 2 + name % 20, False, {}

    def spring(self, trap: Path) -> None:
        fault = ""
        with contextlib.suppress(FileNotFoundError):
            fault = trap.rename(trap.with_name(f"sprung by {os.getpid()} {id(self)}")).read_text()
        misbehave(fault)


def set_trap(trap: str, fault: str) -> None:
    draft = Path(trap).with_suffix(".draft")
    draft.write_text(fault)
    draft.replace(trap)


def weights_for(action: int) -> np.ndarray:
    """For `always`: no weights, and a bias towards one action."""
    return np.concatenate([np.zeros(9), np.eye(3)[action]])


def always(action: int) -> Any:
    head = nbr.Deterministic(nbr.NumpyMLP([3, 3], seed=0))
    head.set_flat(weights_for(action))
    return head


def check_steps(before: np.ndarray, after: np.ndarray, actions: Any, rewards: Any, action: int, bonus: float) -> None:
    name, t, checksum = np.moveaxis(before, -1, 0)
    assert (actions == action).all(), f"a policy other than the current one acted: {np.unique(actions)}, not {action}"
    assert (rewards == bonus + action).all(), f"an env lacks the bonus {bonus}: it paid {np.unique(rewards)}"
    assert (after == np.stack([name, t + 1, (31 * checksum + action + 1) % PRIME], -1)).all(), "a wrong successor"


def check_episodes(episodes: Any, action: int, bonus: float) -> None:
    for episode in episodes:
        rows = episode.observations
        check_steps(rows[:-1], rows[1:], episode.actions, episode.rewards, action, bonus)
        assert not rows[0, 1:].any() and len(rows) == 4 + rows[0, 0] % 20, "an episode is not whole"


class Auditor:
    """Checks each of a pool's batches, and how it joins the one that was delivered before."""

    def __init__(self) -> None:
        self.transitions = 0
        self._last: tuple[np.ndarray, np.ndarray] | None = None
        self._openers: deque[float] = deque(maxlen=2000)

    def check(self, batch: Any, steps: int, action: int, bonus: float = 0.0) -> None:
        rows, successors, first = batch.observations, batch.next_observations, batch.first
        assert len(rows) == steps, f"{len(rows)} steps where {steps} were asked for"
        check_steps(rows, successors, batch.actions, batch.rewards, action, bonus)
        assert (batch.terminated == (rows[..., 1] == 2 + rows[..., 0] % 20)).all(), "a wrong end"
        assert (first == (rows[..., 1] == 0)).all(), "`first` and the starts of episodes disagree"
        assert (first[1:] == batch.terminated[:-1]).all(), "a gap inside a batch"
        assert (rows[1:] == successors[:-1])[~first[1:]].all(), "a row does not continue the one before"
        if self._last is None:
            assert first[0].all()
        else:
            assert (rows[0] == self._last[0])[~first[0]].all(), "a gap between batches is not marked"
            assert first[0][self._last[1]].all(), "an episode went on past its end"
        for name in rows[0, first[0], 0]:
            assert name not in self._openers, "an episode was delivered twice"
            self._openers.append(name)
        self._last = successors[-1], batch.terminated[-1]
        self.transitions += first.size
