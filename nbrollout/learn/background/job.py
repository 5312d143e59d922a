"""`start`, and the `TrainingJob` that it returns."""

import contextlib
import contextvars
import inspect
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any

from nbrollout.core import validation
from nbrollout.display.host import SuppressDrawErrors, progress_wanted
from nbrollout.errors import warn
from nbrollout.learn.background import endings
from nbrollout.learn.background.controls import Controls
from nbrollout.learn.background.host import JobHost
from nbrollout.learn.background.view import JobView
from nbrollout.learn.run.history import Ending, History
from nbrollout.learn.run.host import this_thread
from nbrollout.learn.run.requirements import check_pool
from nbrollout.platform import interrupts, threads, tracebacks
from nbrollout.platform.ipython import kernel_shell
from nbrollout.policy.turns import Turns
from nbrollout.pool import RolloutPool
from nbrollout.runtime.worker_errors import with_cell_names

_SECONDS_TO_STOP = 60.0
_SECONDS_PER_WAIT = 0.02
"""Waiting sleeps, because in some releases of Python an interrupt during `Thread.join` marks the thread as ended."""


def start(learner: Callable[..., History], pool: RolloutPool, /, *arguments: Any, **settings: Any) -> "TrainingJob":
    """Runs `learner(pool, *arguments, **settings)` in the background, with the result that it would have in a cell.

    A notebook shows the job as its curve, with buttons, and with whatever it prints, warns of or fails with. Other
    cells may use `pool.episodes`, `pool.watch` and the policy meanwhile, and see only whole updates. A call that would
    spoil the run, such as `pool.collect`, raises. The job stops, and saves its checkpoint, when its cell is run again,
    when the pool is closed, and when the program ends.

    Args:
        learner: A learner such as `ppo`, or a function of your own that trains in a `Run` and returns its history.
        pool: A pool whose policy is a head.
        *arguments: What else the learner takes by position, such as the episodes of `clone`.
        **settings: The learner's settings. With `progress=False`, the cell shows only errors and printed text.

    Returns:
        At once, a job with `history`, `pause()`, `resume()`, `stop()`, `done()` and `result(timeout=None)`.

    Raises:
        TypeError: `learner` is no function, `pool` is no pool with a head, or a setting is unknown or missing. A
            setting's wrong value fails the job a moment later.
        RuntimeError: The pool is closed, or another learner is training it.

    Example:
        >>> with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed=0), seed=0) as pool:
        ...     job = nbr.learn.start(nbr.learn.cem, pool, generations=3, population=10, progress=False)
        ...     meanwhile = pool.episodes(2)
        ...     job.result()["generations"].tolist()
        [1, 2, 3]
    """
    if not callable(learner):
        raise TypeError(
            f"start takes the learner itself, as in start(ppo, pool, total_steps=100_000); not {learner!r:.80}."
        )
    name = getattr(getattr(learner, "func", learner), "__name__", type(learner).__name__)
    check_pool(name, pool)
    try:
        signature = inspect.signature(learner)
        # A misspelt setting is named first, and not the required one that it leaves missing.
        signature.bind_partial(pool, *arguments, **settings)
        signature.bind(pool, *arguments, **settings)
    except TypeError as error:
        raise TypeError(f"{name} can't be started with these settings: {error}.") from None
    job = TrainingJob(name, pool)
    job._start(partial(learner, pool, *arguments, **settings), pool)
    if kernel_shell() is not None:
        job._show(with_curve=bool(settings.get("progress", True)) and progress_wanted())
    return job


class TrainingJob:
    """A learner that runs in the background. A notebook shows it as the learning curve, with buttons."""

    _nbrollout_stays = True  # The pickler refuses to send such an object to a worker.

    def __init__(self, name: str, pool: RolloutPool) -> None:
        self._name = name
        self._controls = Controls()
        self._view = JobView(name, self._controls)
        # With the cell's context variables, what the run displays goes to this cell, where the kernel can tell.
        run = partial(contextvars.copy_context().run, self._run)
        self._thread = threading.Thread(target=run, name=threads.JOB_NAME, daemon=True)
        self._turns = Turns(name, self._thread, pool.training.policy_reader(), rest=self._controls.rest, stop=self.stop)
        self._host = JobHost(name, self._controls, self._turns, self._view.set_curve)
        self._learn: Callable[[], object] = lambda: None
        """It holds the pool, and so is dropped at the end. As a local variable, an error's traceback would keep it."""
        self._cleanups = contextlib.ExitStack()
        self._result: Any = None
        self._error: BaseException | None = None
        self._traceback: TracebackType | None = None

    @property
    def history(self) -> History:
        """The history so far, which grows while the job runs."""
        return self._host.history

    def pause(self) -> None:
        """Has the job wait after the update that is under way, and returns when it does. That time doesn't count."""
        self._controls.ask_to_pause(True)
        if self._turns.is_guest:
            controls = self._controls
            controls.wait_until(lambda: controls.is_paused or not controls.wants_pause or self.done(), math.inf)

    def resume(self) -> None:
        """Goes on after a pause.

        Raises:
            RuntimeError: The job was stopped or has failed, and so only a new one can go on.
        """
        if self._error is not None:
            raise RuntimeError(f"{self._name} has failed, and can't go on. Its result() raises the error.")
        if self._controls.wants_stop and self.history.ending in (Ending.RUNNING, Ending.INTERRUPTED):
            raise RuntimeError(
                f"{self._name} was stopped, and resume() only ends a pause. To train on, start another job with "
                "resume=job.result()."
            )
        self._controls.ask_to_pause(False)

    def stop(self) -> None:
        """Ends the run as Stop does in a cell, and waits until it has saved itself. `result` then gives the history."""
        self._controls.ask_to_stop()
        self._wait_for_end(_SECONDS_TO_STOP)

    def done(self) -> bool:
        """Tells whether the job has ended.

        Returns:
            True if it has finished, was stopped or has failed. The pool is then free.
        """
        return not self._thread.is_alive()

    def result(self, timeout: float | None = None) -> History:
        """Waits for the job's end. Stop ends only the wait, and the job goes on.

        Args:
            timeout: The most seconds to wait. With None, there is no limit.

        Returns:
            The history, also of a job that was stopped.

        Raises:
            TimeoutError: The job is still running after `timeout`.
            RuntimeError: The job is paused, so a wait without a limit would never end.
            Exception: Whatever the learner raised.
        """
        seconds = math.inf if timeout in (None, math.inf) else validation.number("timeout", timeout, least=0)
        if not self._turns.is_guest:
            raise RuntimeError(f"{self._name} can't wait for its own result. In a callback, return True to end it.")
        if timeout is None and self._controls.wants_pause and not (self._controls.wants_stop or self.done()):
            raise RuntimeError(f"{self._name} is paused, so it would never finish. Call resume() or stop() first.")
        deadline = time.monotonic() + seconds
        try:
            while not self.done() and time.monotonic() < deadline:
                time.sleep(_SECONDS_PER_WAIT)
        except KeyboardInterrupt as error:
            line = f"{self._name} goes on in the background. To end it, press its own Stop button or call stop()."
            tracebacks.show_as_one_line(error, line)
            raise
        if not self.done():
            raise TimeoutError(f"{self._name} is still running after {timeout:g} s. It goes on in the background.")
        if self._error is not None:
            raise self._error.with_traceback(self._traceback)
        return self.history if self._result is None else self._result

    def __repr__(self) -> str:
        history = self.history
        done = history[-1][history.unit] if history else 0
        status = history.ending if self.done() else self._controls.status
        return f"<Job of {history.name}, {status}: {done:,} {history.unit}>"

    def _ipython_display_(self, **_: Any) -> None:
        if kernel_shell() is None:
            print(repr(self))
        else:
            self._view.show()

    def _show(self, *, with_curve: bool) -> None:
        """A job shows itself as it starts, as a learner does, or an error in one that is never shown would be lost."""
        with SuppressDrawErrors():
            if with_curve:
                self._view.show()
            else:
                self._view.show_only_text()

    def _start(self, learn: Callable[[], object], pool: RolloutPool) -> None:
        self._learn = learn
        with interrupts.put_off_all():
            pool.training.claim_for_job(self._turns)
            try:
                self._cleanups.callback(pool.training.release_from_job, self._turns)
                self._cleanups.callback(endings.forget, endings.follow(self._controls.ask_to_stop, self._wait_for_end))
                self._thread.start()
            except BaseException:
                self._cleanups.close()
                raise

    def _run(self) -> None:
        this_thread.host = self._host
        ending = Ending.FINISHED
        with self._cleanups as cleanups:
            if kernel_shell() is not None:
                cleanups.enter_context(self._view.printed.capturing())
            try:
                with interrupts.polling(self._controls.cut_off_if_overdue):
                    self._result = self._learn()
            except KeyboardInterrupt:
                ending = Ending.INTERRUPTED
            except BaseException as error:
                ending = Ending.FAILED
                self._keep_error(error)
            self._learn = lambda: None
            if isinstance(self._result, History):
                self._host.history = self._result
            elif ending is Ending.FAILED or self.history.ending is Ending.RUNNING:
                self.history.ending = ending
        # Only now is the pool free for whoever sees that the job has ended.
        self._view.end(self.history.ending, self._error)

    def _keep_error(self, error: BaseException) -> None:
        self._error = error
        assert error.__traceback__ is not None
        self._traceback = error.__traceback__.tb_next
        error.with_traceback(self._traceback)
        # The frames' variables would keep the pool's workers and the replay buffer alive for as long as the job.
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        if not hasattr(error, "_render_traceback_"):
            vars(error)["_render_traceback_"] = _render_plain_traceback
        if kernel_shell() is None:
            print(f"{self._name} has failed in the background. {type(error).__name__}: {error}", file=sys.stderr)

    def _wait_for_end(self, seconds: float) -> None:
        if not self._turns.is_guest:
            return
        self._controls.wait_until(self.done, seconds)
        if not self.done():
            warn(f"{self._name} is still busy in a callback or other code of yours. It stops once that returns.")


def _render_plain_traceback() -> list[str]:
    """IPython's own traceback reads the frames' variables, and complains at each frame that has lost them."""
    error = sys.exception() or sys.last_value
    lines = [line for line in traceback.format_exception(error) if "interactiveshell.py" not in line]
    return [with_cell_names("".join(lines).rstrip())]
