"""`Executor`: runs any function from the notebook on the same kind of workers as a pool's."""

import concurrent.futures
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any, ParamSpec, TypeVar

from nbrollout import serialization
from nbrollout.core import validation
from nbrollout.core.status import TASK_TERMS
from nbrollout.core.task import SyncTask
from nbrollout.lifetime.owner import WorkerOwner
from nbrollout.platform.ipython import kernel_shell
from nbrollout.runtime import backends
from nbrollout.runtime.executor_queue import Dispatcher, Job
from nbrollout.runtime.task_future import TaskFuture
from nbrollout.serialization.reducers.rng import GeneratorUses
from nbrollout.worker import executor_tasks

__all__ = ["Executor"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_map_numbers = itertools.count()
_generator_uses = GeneratorUses()


class Executor(WorkerOwner, concurrent.futures.Executor):
    """A `concurrent.futures.Executor` for functions defined in cells, with or without TensorFlow.

    >>> with nbr.Executor(2) as executor:
    ...     list(executor.map(lambda x: x * x, range(4)))
    [0, 1, 4, 9]

    Args:
        max_workers: How many tasks run at once. The default is the number of CPUs that you were granted, up to 8.
        backend: As for `RolloutPool`. "auto" spawns, and moves to the fork server when a task needs TensorFlow.
        initializer: A function that each worker, replacements included, calls before its first task. Tasks see the
            globals that it assigns or changes.
        initargs: The arguments for `initializer`.
        timeout: Seconds that one call may take before its worker is replaced and it fails with `WorkerTimeout`.
        memory_limit: Bytes per worker, or text such as "500MB". A worker that grows past it is replaced.
        gpu: Whether workers may see the GPU, which is otherwise hidden from them.

    Raises:
        TypeError, ValueError: An argument is wrong, or `initargs` was given without `initializer`.
        TransferError: The initializer or its arguments can't be sent.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        backend: str = "auto",
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        timeout: float | None = None,
        memory_limit: float | str | None = None,
        gpu: bool = False,
    ) -> None:
        self._anchor = None
        needs_tensorflow = False
        self._setup: tuple[SyncTask, ...] = ()
        arguments = {"initargs": list(initargs)}
        if initializer is not None:
            _check_callable("initializer", initializer)
            self._anchor = executor_tasks.anchor_for(initializer)
            payload = serialization.pack((self._anchor, initializer, arguments), "initializer")
            self._setup = (SyncTask("initialized", True, executor_tasks.Initialize(payload)),)
            needs_tensorflow = payload.needs_tensorflow
        elif arguments["initargs"]:
            raise ValueError("initargs was given without an initializer to pass them to.")
        chosen = backends.resolve(backend, needs_tensorflow=needs_tensorflow)
        self._dispatcher = Dispatcher(
            backends.count_workers(
                max_workers, backend=chosen, most=None, needs_tensorflow=needs_tensorflow, name="max_workers"
            ),
            is_auto=backend == "auto",
            # A script waits for its futures, as with any executor. A kernel's restart must not.
            holds_exit=kernel_shell() is None,
            backend=chosen,
            title="Executor",
            terms=TASK_TERMS,
            timeout=timeout,
            memory_limit=memory_limit,
            gpu=gpu,
        )
        with self._starting(self._dispatcher.supervisor, when_dropped=self._dispatcher.finish):
            pass  # The workers need nothing more until the first task.

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> concurrent.futures.Future[_T]:
        """Schedules `fn(*args, **kwargs)`, with the arguments and the globals that `fn` reads as they are now.

        Args:
            fn: The function to call in a worker.
            *args, **kwargs: Its arguments, of which the worker gets copies.

        Returns:
            A `Future`. If `fn` raises, the future has that exception, with the worker's traceback as its cause.

        Raises:
            TypeError: `fn` is not callable.
            TransferError: The function, an argument or a global that it reads can't be sent.
            RuntimeError: The executor was shut down.
        """
        _check_callable("The first argument of submit", fn)
        self._dispatcher.refuse_if_finishing()
        payload = serialization.pack((self._anchor, fn, {"args": list(args), "kwargs": kwargs}), "the task")
        environ = self._supervisor.environ.current()
        future = TaskFuture(self._observer.tick)
        task = executor_tasks.Invoke(payload, _generator_uses.take(payload.generators, 1))
        self._dispatcher.add([Job(future, task, self._setup, payload.needs_tensorflow, environ)])
        return future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """Calls `fn` on each item, like the built-in `map`. `fn` is pickled once, and sent once to each worker.

        Args:
            fn: The function to call in the workers.
            *iterables: One iterable for each of its arguments.
            timeout: Seconds, from now, after which asking for a result that isn't there raises `TimeoutError`.
            chunksize: How many items a worker gets at a time. Raise it for very short calls.
            buffersize: How many chunks may be ahead of the caller. By default the iterables are read at once.

        Returns:
            An iterator over the results, in the order of the items. It raises what a call of `fn` raised.

        Raises:
            TypeError, ValueError: `fn` is not callable, or a size is not a positive whole number.
            TransferError: The function, an item or a global that it reads can't be sent.
            RuntimeError: The executor was shut down.
        """
        _check_callable("The first argument of map", fn)
        chunksize = validation.count("chunksize", chunksize)
        buffersize = None if buffersize is None else validation.count("buffersize", buffersize)
        deadline = None if timeout is None else monotonic() + timeout
        dispatcher = self._dispatcher
        anchor = self._anchor
        tick = self._observer.tick
        dispatcher.refuse_if_finishing()
        function = serialization.pack((anchor, fn), "the task")
        sync_tasks = (*self._setup, SyncTask("function", next(_map_numbers), executor_tasks.LoadMapFunction(function)))
        items = zip(*iterables)
        environ = self._supervisor.environ.current()
        futures: deque[TaskFuture] = deque()

        def add(most: int | None) -> None:
            """Queues up to `most` more chunks, or all that are left if it is None."""
            jobs = []
            chunks = iter(lambda: list(itertools.islice(items, chunksize)), [])  # This ends at the first empty one.
            for chunk in itertools.islice(chunks, most):
                payload = serialization.pack((anchor, {"items": chunk}), "the task")
                needs_tensorflow = function.needs_tensorflow or payload.needs_tensorflow
                function_uses = _generator_uses.take(function.generators, len(chunk))
                task = executor_tasks.Chunk(payload, _generator_uses.take(payload.generators, 1), function_uses)
                jobs.append(Job(TaskFuture(tick), task, sync_tasks, needs_tensorflow, environ, calls=len(chunk)))
            if jobs:
                futures.extend(job.future for job in jobs)
                dispatcher.add(jobs)

        # While items are still to be read, this holds the executor, which would shut down if it were dropped.
        def results(kept_alive: Executor | None) -> Iterator[_T]:
            try:
                while futures:
                    chunk = futures[0].result(None if deadline is None else deadline - monotonic())
                    futures.popleft()
                    if kept_alive is not None:
                        add(1)
                    yield from chunk
            except KeyboardInterrupt:
                dispatcher.abandon(futures)
                raise
            finally:
                for future in futures:
                    future.cancel()

        add(buffersize)
        return results(self if buffersize else None)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks, and ends the workers after the last one. The end of `with` does the same.

        Args:
            wait: Whether to return only once the workers have ended.
            cancel_futures: Whether to cancel the tasks that have not started yet.

        Raises:
            KeyboardInterrupt: The wait was interrupted. The workers are then ended at once, as by `close`.
        """
        try:
            self._dispatcher.finish(cancel_waiting=cancel_futures)
            while wait and not self._dispatcher.wait_for_end(0.1):
                self._observer.tick()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Ends the workers now. Waiting futures are cancelled, and running ones fail with `CancelledError`."""
        self._dispatcher.close()

    def __exit__(self, *exception: object) -> None:
        if isinstance(exception[1], KeyboardInterrupt):
            self.close()
        else:
            self.shutdown()

    def __repr__(self) -> str:
        state = ", closed" if self._supervisor.closed else ""
        return f"<Executor: max_workers={self._supervisor.size}, backend={self.backend!r}{state}>"


def _check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}. Pass f itself, and not f(...).")
