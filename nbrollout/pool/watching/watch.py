"""`Watch`, whose thread has a follower of the pool play, and draws that in a widget.

pool.feed ─▶ PoolFollower ─▶ its worker ─▶ Glimpses ─▶ Scoreboard ─▶ WatchWidget ─▶ the browser
                  ▲                            │                          │
                  └─── Watch's thread ◀─ Pacer ┘ ◀──────── clicks ────────┘
"""

import contextlib
import threading
from enum import StrEnum
from time import monotonic, thread_time
from typing import Any

from nbrollout.errors import WorkerDied, WorkerError
from nbrollout.platform import cells, reruns, threads
from nbrollout.platform.ipython import kernel_shell
from nbrollout.pool.core import PoolCore
from nbrollout.pool.watching.board import Scoreboard
from nbrollout.pool.watching.follower import PoolFollower
from nbrollout.pool.watching.pacing import SHORTEST_SECONDS, Pacer
from nbrollout.rollout.watched_envs import PlayOn
from nbrollout.runtime.worker_errors import without_pool_advice

MOST_ENVS = 16
REST_SECONDS = 60.0
"""The watch rests when neither the pool nor the user has done anything for so long."""
_BUSY_SECONDS = 5.0
"""The pool counts as training for so long after its workers' last task."""
_POLL_SECONDS = 0.25
_FIRST_FRAME_SECONDS = 5.0
_STUCK_SECONDS = 5.0
_SPEEDS = (0.25, 0.5, 1, 2, 4, 8)


class WatchMode(StrEnum):
    """What a watch is doing. The value is the word in the widget's corner."""

    PLAYING = "playing"
    PAUSED = "paused"
    RESTING = "resting"
    FAILED = "stopped"
    CLOSED = "closed"


class Watch:
    """What `pool.watch` returns. It doesn't refer to the pool, so that a pool which is dropped still ends."""

    _nbrollout_stays = True  # The pickler refuses to send such an object to a worker.

    def __init__(self, core: PoolCore, envs: int) -> None:
        self._core = core
        self._envs = envs
        self._title = core.supervisor.monitor.title
        self._follower = PoolFollower(core, envs)
        self._scoreboard = Scoreboard()
        self._pacer = Pacer()
        self._lock = threading.RLock()
        """Held to change the mode or to draw, and never while the worker is waited for."""
        self._mode = WatchMode.CLOSED
        self._cleanups = contextlib.ExitStack()
        self._wakeup = threading.Event()
        self._has_drawn = threading.Event()
        self._thread: threading.Thread | None = None
        self._made_in = reruns.running_cell()
        self._shown_in = cells.clock.run_id
        self._active_at = monotonic()
        self._seen = self._follower.newest()
        self._failed_with = self._seen
        self._frame_times: tuple[float, float] | None = None
        """When the latest frame was asked for, and when the next is due. It is None while the envs' clock stands."""
        self._pace = SHORTEST_SECONDS
        self._announced_pace = SHORTEST_SECONDS
        self._speed = 1.0
        self._deterministic = False
        self._starts_anew = False
        self._may_render = True
        self._has_rendered = False

    def close(self) -> None:
        """Ends the watch and its worker, and leaves the last picture in the notebook."""
        with self._lock:
            if self._mode is not WatchMode.CLOSED:
                self._mode = WatchMode.CLOSED
                self._widget.rest("the pool is closed" if self._core.supervisor.closed else "")
                self._cleanups.close()
        self._wakeup.set()
        self._follower.close()
        if self._thread is not None:
            threads.join(self._thread, _STUCK_SECONDS)

    def __repr__(self) -> str:
        return f"<Watch of {self._title}: {self._mode}>"

    def _ipython_display_(self, **_: Any) -> None:
        if self._thread is None:
            print(repr(self))
        elif not cells.is_running(self._shown_in):  # Otherwise `pool.watch` has just shown it.
            self._widget._ipython_display_()

    def _show(self) -> None:
        shell = kernel_shell()
        if shell is None:
            print("pool.watch() shows nothing outside a notebook. pool.episodes(1, render=True) gives frames to save.")
            return
        from nbrollout.display.watch_widget import WatchWidget  # Only a notebook needs ipywidgets.

        self._widget = WatchWidget(self._title, self._envs, _SPEEDS, self._handle)
        self._mode = WatchMode.RESTING
        self._cleanups.callback(self._widget.close)
        try:
            self._start(shell)
        except BaseException:
            self.close()
            raise
        # The worker then starts before any training does, and a notebook that ends here is saved with a picture.
        self._has_drawn.wait(_FIRST_FRAME_SECONDS)

    def _start(self, shell: Any) -> None:
        self._cleanups.enter_context(self._core.feed.watched())
        for event, callback in (("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell)):
            shell.events.register(event, callback)
            self._cleanups.callback(shell.events.unregister, event, callback)
        self._core.publish_policy()
        self._enter(WatchMode.PLAYING)
        self._widget._ipython_display_()
        self._thread = threads.start_daemon("watch", self._run)

    def _before_cell(self, *_: Any) -> None:
        cell = reruns.running_cell()
        if cell is not None and self._made_in is not None and cell.repeats(self._made_in):
            self.close()

    def _after_cell(self, *_: Any) -> None:
        if self._core.supervisor.closed:
            self.close()
            return
        self._core.publish_policy()
        self._follower.update_at_once()
        with self._lock:
            # A retry at each new version would start one worker after another for as long as training goes on.
            if self._mode is WatchMode.FAILED and self._follower.newest() != self._failed_with:
                self._go_on()
            self._follow_activity()  # Colab would lose this news if it came from the watch's own thread.

    def _handle(self, name: str, payload: Any) -> None:
        with self._lock:
            if name == "pause":
                self._enter(WatchMode.PAUSED)
                return
            if name == "speed" and payload in _SPEEDS:
                self._speed = payload
            elif name == "deterministic":
                self._deterministic = bool(payload)
            elif name == "new":
                self._starts_anew = True
            self._active_at = monotonic()
            self._widget.update(speed=self._speed, deterministic=self._deterministic)
            if name in ("play", "new"):
                self._go_on()

    def _go_on(self) -> None:
        self._active_at = monotonic()
        self._enter(WatchMode.PLAYING)

    def _enter(self, mode: WatchMode, error: str = "") -> None:
        if self._mode is WatchMode.CLOSED:
            return
        self._mode = mode
        self._widget.update(mode=mode.value)
        self._widget.show_error(error)
        if mode is WatchMode.PLAYING:
            self._widget.go_live(mode.value, pace=self._announced_pace)
        else:
            self._widget.rest(mode.value)
        self._wakeup.set()

    def _follow_activity(self) -> None:
        newest = self._follower.newest()
        if newest != self._seen:
            self._seen = newest
            self._active_at = monotonic()
        is_idle = monotonic() - max(self._active_at, self._core.supervisor.monitor.worked_at) > REST_SECONDS
        if self._mode is WatchMode.PLAYING and is_idle:
            self._enter(WatchMode.RESTING)
        elif self._mode is WatchMode.RESTING and not is_idle:
            self._enter(WatchMode.PLAYING)

    def _run(self) -> None:
        while self._mode is not WatchMode.CLOSED and not self._core.supervisor.closed:
            with self._lock:
                self._follow_activity()
                self._wakeup.clear()
            seconds = _POLL_SECONDS
            if self._mode is WatchMode.PLAYING and self._widget.is_watched:
                try:
                    seconds = self._play_on()
                except Exception as error:
                    self._fail(error)
                self._has_drawn.set()
            else:
                self._frame_times = None
            if self._mode is WatchMode.RESTING:
                self._follower.release()
            if self._mode is not WatchMode.CLOSED:
                self._wakeup.wait(seconds)
        self._has_drawn.set()
        self.close()

    def _play_on(self) -> float:
        """Draws one frame, and returns the seconds until the next."""
        began = monotonic()
        cpu_began = thread_time()
        asked_at, due_at = self._frame_times or (began, began)
        with self._lock:
            task = PlayOn(
                # After a delay, such as a slow import, the envs go on from where they were and skip nothing.
                seconds=(min(began, due_at + _POLL_SECONDS) - asked_at) * self._speed,
                envs=self._envs,
                next_number=self._scoreboard.next_number,
                starts_anew=self._starts_anew,
                deterministic=self._deterministic,
                may_render=self._may_render,
            )
            self._starts_anew = False
        glimpses = self._follower.run(task, self._note_wait)
        self._has_rendered |= self._may_render
        state = self._scoreboard.state(glimpses, self._follower.version)
        with self._lock:
            if self._mode is WatchMode.PLAYING:
                self._widget.update(**state)
                if glimpses.is_first:
                    self._widget.refresh_still()
        is_pool_busy = began - self._core.supervisor.monitor.worked_at < _BUSY_SECONDS
        seconds = self._pacer.seconds_per_frame(glimpses, thread_time() - cpu_began, is_pool_busy=is_pool_busy)
        seconds = max(seconds, min(glimpses.seconds_to_next / self._speed, 1.0))
        self._announce_pace(seconds)
        if glimpses.is_first:
            began = monotonic()
        self._frame_times = began, began + seconds
        return max(0.0, began + seconds - monotonic())

    def _announce_pace(self, seconds: float) -> None:
        """A browser asks for frames at this pace when none come by themselves, so it shouldn't be much too quick."""
        self._pace += 0.1 * (min(seconds, _POLL_SECONDS) - self._pace)
        with self._lock:
            if self._mode is WatchMode.PLAYING and not 2 / 3 < self._pace / self._announced_pace < 3 / 2:
                self._announced_pace = self._pace
                self._widget.go_live(self._mode.value, pace=self._pace)

    def _note_wait(self, seconds: float) -> None:
        if self._core.supervisor.closed:
            self.close()
        elif seconds > _STUCK_SECONDS and self._mode is WatchMode.PLAYING:
            self._widget.update(note=f"Waiting for the env or the policy, which has been busy for {seconds:.0f} s.")

    def _fail(self, error: Exception) -> None:
        self._follower.release()
        self._frame_times = None
        # Without a graphics driver, a simulator may abort at its first frame. Its observations can still be shown.
        if isinstance(error, WorkerDied) and self._may_render and not self._has_rendered:
            self._may_render = False
            return
        self._may_render = True
        if isinstance(error, WorkerError):
            self._core.envs.advice.add_to(error)
        text = without_pool_advice(f"{type(error).__name__}: {error}").replace(" (worker 0)", "", 1)
        with self._lock:
            self._failed_with = self._follower.newest()
            self._widget.update(note="")
            self._enter(WatchMode.FAILED, text.replace("worker 0", "the watch's worker", 1))
