"""`sweep`, which hands its runs to an `Executor`'s workers as CPUs and memory allow."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from functools import partial
from typing import Any, cast

from nbrollout import serialization
from nbrollout.display.host import progress_wanted
from nbrollout.display.learning_curve import LiveCurve
from nbrollout.errors import warn
from nbrollout.executor import Executor
from nbrollout.learn.run.history import Ending, History
from nbrollout.learn.sweeping.folder import SweepFolder
from nbrollout.learn.sweeping.grid import Trial, trials_of
from nbrollout.learn.sweeping.result import Sweep, summary_of
from nbrollout.learn.sweeping.trial_task import CurveSoFar, NoHistory, run_trial
from nbrollout.platform import interrupts, tracebacks
from nbrollout.platform.ipython import kernel_shell
from nbrollout.runtime import backends, resources
from nbrollout.runtime.task_future import TaskFuture

_BYTES_PER_RUN = {True: 900 << 20, False: 150 << 20}
"""By whether it needs TensorFlow, what a run with a small network takes together with its pool's worker."""
_SECONDS_PER_LOOK = 0.25


def sweep(
    train: Callable[..., History],
    *,
    seeds: int | Sequence[int] = 3,
    folder: str | os.PathLike[str] | None = None,
    num_workers: int | None = None,
    backend: str = "auto",
    **settings: Any,
) -> Sweep:
    """Calls `train(seed=..., **one_choice)` for each seed and each combination of settings, in worker processes.

    It draws the comparison as the runs go on. A run that fails is reported, and the others go on.

    Args:
        train: A function that makes a network and a pool, trains, and returns the learner's history.
        seeds: How many seeds each choice gets, counted from 0; or a list of them.
        folder: A folder that keeps each finished run, so that it is not repeated. It belongs to one `train`: you may
            add seeds and settings, but a change to its code, or to the variables that it reads, is refused.
        num_workers: The most runs at once. By default the CPUs that you were granted. Fewer run if memory is short.
        backend: As for an `Executor`. With "inline", the runs take place in this process, one after the other.
        **settings: For each keyword of `train`, a list of the values to try. Anything but a list goes to every run.

    Returns:
        The comparison, with `histories` by label, the `best` settings, the failed runs' `errors` and `to_dataframe()`.

    Raises:
        TypeError: `train` doesn't take these keywords, or has returned something other than a history.
        ValueError: A list is empty or has a value twice, or the folder is from another `train`.
        KeyboardInterrupt: The sweep was stopped. The runs that had finished are in `sweep.partial`, and in the folder.
        Exception: Every run has failed, and this is the first one's error.

    Example:
        >>> def train(seed, population):
        ...     with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed), seed=seed) as pool:
        ...         return nbr.learn.cem(pool, generations=2, population=population, max_steps=20)
        >>> list(nbr.learn.sweep(train, seeds=1, population=[5, 10]).histories)
        ['population=5', 'population=10']
    """
    trials = trials_of(train, seeds, settings)
    sweeper = _Sweeper(train, trials, None if folder is None else SweepFolder(folder, train))
    try:
        sweeper.run(num_workers, backend)
    except BaseException as error:
        if sweeper.outcomes or isinstance(error, KeyboardInterrupt):
            vars(sweep)["partial"] = sweeper.result()
        if isinstance(error, KeyboardInterrupt):
            count = sum(isinstance(each, History) for each in sweeper.outcomes.values())
            places = "nbr.learn.sweep.partial" + ("" if folder is None else f", and in {os.fspath(folder)!r}")
            tracebacks.show_as_one_line(error, f"{count:,} of {len(trials):,} runs had finished. They are in {places}.")
        raise
    vars(sweep)["partial"] = None
    result = sweeper.result()
    if not result.histories:
        (label, seed), first = next(iter(result.errors.items()))
        first.add_note(f"Every run of the sweep has failed. This is the error of {label}, seed {seed}.")
        raise first
    return result


vars(sweep)["partial"] = None


class _Sweeper:
    """Starts the runs, gathers how they end, and draws them."""

    def __init__(self, train: Callable[..., History], trials: list[Trial], folder: SweepFolder | None) -> None:
        self.outcomes: dict[Trial, History | BaseException] = {}
        self._train = train
        self._trials = trials
        self._folder = folder
        self._running: dict[Trial, TaskFuture] = {}
        self._curve = LiveCurve("sweep", x_label="", y_label="", unit="runs")
        self._largest_worker = 0
        for trial in trials:
            kept = None if folder is None else folder.read(trial)
            if kept is not None:
                self.outcomes[trial] = kept
        self._kept = len(self.outcomes)
        self._result = Sweep(trials, self.outcomes)

    def result(self) -> Sweep:
        self._result._drawn_in = self._curve.run_id
        return self._result

    def run(self, num_workers: int | None, backend: str) -> None:
        waiting = deque(trial for trial in self._trials if trial not in self.outcomes)
        with self._curve:
            try:
                if waiting:
                    self._run_all(waiting, *self._workers_for(waiting, num_workers, backend))
            finally:
                self._running = {}
                self._draw()

    def _workers_for(self, trials: Sequence[Trial], asked: int | None, backend: str) -> tuple[int, str]:
        # What can't be sent raises here, before any worker starts.
        payload = serialization.pack((self._train, [trial.settings for trial in trials]), "train")
        needs_tensorflow = payload.needs_tensorflow
        backend = backends.resolve(backend, needs_tensorflow=needs_tensorflow)
        most = len(trials)
        if backend in backends.IN_PROCESS:
            most = 1  # Runs in one process would draw from each other's global generators.
        elif backend != "ray":
            most = min(most, max(1, resources.memory().free // _BYTES_PER_RUN[needs_tensorflow]))
        return backends.count_workers(asked, backend=backend, most=most, needs_tensorflow=needs_tensorflow), backend

    def _run_all(self, waiting: deque[Trial], workers: int, backend: str) -> None:
        cpus = 1 if backend == "ray" else max(1, resources.cpus() // workers)
        executor = Executor(workers, backend)
        try:
            executor._dispatcher.announce("The sweep's workers", len(waiting))
            self._draw()
            if kernel_shell() is not None and progress_wanted():
                executor._ipython_display_()
            while waiting or self._running:
                while waiting and len(self._running) < workers and self._has_room(executor):
                    trial = waiting.popleft()
                    future = executor.submit(run_trial, self._train, trial.seed, trial.settings, cpus)
                    self._running[trial] = cast(TaskFuture, future)
                TaskFuture.wait_for_any(self._running.values(), _SECONDS_PER_LOOK)
                self._take_ended()
                self._draw()
        except KeyboardInterrupt:
            self._take_ended()
            raise
        finally:
            executor.close()

    def _has_room(self, executor: Executor) -> bool:
        """Whether another run may start. Those so far may have turned out larger than was allowed for."""
        if not self._running or executor.backend == "ray":
            return True
        sizes = [worker.memory_bytes for worker in executor.workers]
        self._largest_worker = max(self._largest_worker, *sizes)
        # Each busy worker, and the one that would be next, may grow to the size of the largest.
        growing = sorted(sizes, reverse=True)[: len(self._running) + 1]
        return sum(self._largest_worker - size for size in growing) <= resources.memory().free

    def _take_ended(self) -> None:
        for trial, future in list(self._running.items()):
            if future.done() and not future.cancelled():
                with interrupts.put_off():
                    del self._running[trial]
                    self._take(trial, future.exception() or future.result())

    def _take(self, trial: Trial, outcome: History | NoHistory | BaseException) -> None:
        if isinstance(outcome, NoHistory):
            raise TypeError(
                f"train must return its learner's history, as in `return nbr.learn.ppo(pool, ...)`. For {trial}, it "
                f"returned {outcome.text}."
            )
        if isinstance(outcome, BrokenExecutor):
            raise outcome
        self.outcomes[trial] = outcome
        self._result = Sweep(self._trials, self.outcomes)
        if isinstance(outcome, BaseException):
            warn(f"The run with {trial} has failed, and the sweep goes on. {summary_of(outcome)}")
        elif self._folder is not None and outcome.ending not in (Ending.INTERRUPTED, Ending.FAILED):
            self._folder.write(trial, outcome)

    def _draw(self) -> None:
        running = {trial: CurveSoFar.read(each.news) if each.news else None for trial, each in self._running.items()}
        result = self._result
        notes = []
        if self._kept and self._folder is not None:
            notes.append(f"{self._kept:,} from {self._folder.name!r}")
        if result.errors:
            notes.append(f"{len(result.errors):,} failed")
        draw = partial(result._picture, running)
        self._curve.update_picture(draw, done=len(self.outcomes), total=len(self._trials), note=", ".join(notes))
