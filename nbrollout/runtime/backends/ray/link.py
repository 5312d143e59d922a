"""The link to a Ray worker: each worker is an actor, and a thread per link makes the calls to it.

    caller ── send, cancel ──▶ link thread ── send, cancel ──▶ actor ──▶ WorkerServer
                                    └── large parts, once for all links ──▶ object store ──▶ actor
    listener ◀──────────────── link thread ◀──── receive ───── actor ◀── replies, heartbeats, output

One call of `receive` is always pending, and its failure is how a death is noticed. The thread waits on futures and
never inside Ray, because the user's `ray.shutdown()` can crash the process while another thread is in a Ray call.
"""

import contextlib
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from nbrollout.errors import WorkerError
from nbrollout.platform import threads
from nbrollout.runtime.backends.base import Listener
from nbrollout.runtime.backends.ray import cluster, errors
from nbrollout.runtime.backends.ray.cluster import ray
from nbrollout.runtime.backends.ray.code_upload import CodeUpload
from nbrollout.runtime.backends.ray.errors import WorkerEnded
from nbrollout.runtime.process_usage import ProcessUsage, Usage
from nbrollout.worker import ray_actor, ray_log
from nbrollout.worker.protocol import HEARTBEAT_SECONDS, Counters, Frames, Packet, PacketKind, WorkerConfig

_START_SECONDS = 300.0
"""How long a new actor may take over each of its first two calls, so that one that never starts can't hang a pool."""
_FINAL_OUTPUT_SECONDS = 60.0
"""This is long enough for Ray to declare a node dead, which ends the wait if the worker's node has gone too."""
# As `kills_allowed`, this lets the calls that end an actor go ahead however often `kill` was called.
_IGNORE_KILLS = 1 << 30
_HEARTBEATS_PER_SECOND = 50
"""The most heartbeats that all workers together should send. Each is a call to Ray, and costs as much as a reply."""
_FIRST_HEARTBEAT_SECONDS = 1.0
"""A request that is answered within this time needs no heartbeat."""
_NEXT_HEARTBEAT_SECONDS = 0.3


class _StoredObject:
    """Data that several workers may need. The first link to send it puts it in Ray's object store."""

    def __init__(self, original: dict[str, bytes] | Frames) -> None:
        # Holding it also keeps its id, the key in `RayLinkFactory._stored`, from being reused.
        self._original = original
        self._lock = threading.Lock()
        self._ref: tuple[object, Any] = None, None

    def ref(self, session: object) -> Any:
        with self._lock:
            if self._ref[0] != session:
                value = self._original
                self._ref = session, ray.put(value if isinstance(value, dict) else ray_actor.as_arrays(value))
            return self._ref[1]


class RayLinkFactory:
    """Makes the Ray links of one set of workers, and holds the uploads that they share."""

    def __init__(self, settings: dict[str, str], *, gpu: bool) -> None:
        cluster.connect()
        self.settings = settings
        self.gpu = gpu
        self.versions = ray_actor.versions()
        self.size = 0
        self.placed: set[int] = set()
        self.code = CodeUpload()
        self._stored: weakref.WeakValueDictionary[int, _StoredObject] = weakref.WeakValueDictionary()
        self.files()

    def __call__(self, config: WorkerConfig, listener: Listener) -> "RayLink":
        self.size = max(self.size, config.index + 1)
        # The notebook's paths mean nothing on another node, and its environment variables may hold secrets.
        return RayLink(dataclasses.replace(config, path=(), cwd="", environ=self.settings), listener, self)

    def stored(self, original: dict[str, bytes] | Frames) -> _StoredObject:
        return self._stored.setdefault(id(original), _StoredObject(original))

    def files(self) -> _StoredObject:
        return self.stored(self.code.files())


class RayLink:
    """A link to a worker that is a Ray actor. Its public methods only queue actions for the link's thread."""

    def __init__(self, config: WorkerConfig, listener: Listener, factory: RayLinkFactory) -> None:
        self.host: str | None = None
        self._config = config
        self._listener = listener
        self._factory = factory
        self._session = cluster.session()
        self._actions: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._actor: Any = None
        self._node = ""
        self._folder = ""
        self._crash: int | None = None
        self._number = 0
        self._counters = Counters()
        self._files: _StoredObject | None = None
        self._parts_in_flight: list[list[bytes] | _StoredObject] = []
        self._usage = Usage()
        self._read_to = 0
        self._updated_at = monotonic()
        self._is_ready = False
        self._is_in_long_request = False
        self._is_stopping = False
        self._is_dead = False
        self._kills = 0
        self._thread = threads.start_daemon("ray", self._run)

    def send(self, packet: Packet) -> None:
        parts = [
            [bytes(frame) for frame in part] if packet._replace(parts=[part]).is_small else self._factory.stored(part)
            for part in packet.parts
        ]
        files = self._factory.files()
        self._number = packet.number
        self._actions.put(functools.partial(self._send_to_actor, packet.kind, packet.number, files, parts))

    def cancel(self, number: int) -> None:
        self._actions.put(lambda: self._actor.cancel.remote(number))

    def stop(self) -> None:
        self._is_stopping = True
        if not self._is_ready:
            return self.kill()
        self._actions.put(lambda: self._send_to_actor(PacketKind.STOP, 0, self._files, []))

    def kill(self) -> None:
        self._kills += 1
        self._actions.put(lambda: None)  # This only wakes the link's thread, which then sees the count.

    def join(self, seconds: float) -> bool:
        return threads.join(self._thread, seconds)

    def poll(self) -> Usage:
        if self._is_dead:
            # Ray can be slow to say why an actor died. Made-up heartbeats keep that from being reported as a timeout.
            self._counters = self._counters._replace(heartbeat=self._counters.heartbeat + 1, in_slow_section=True)
            self._listener.received(Packet(PacketKind.HEARTBEAT, self._number, (), self._counters))
        return self._usage

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                self._run_actor(cleanup)
        except WorkerEnded as ending:
            how = ending.how
            error = ending.error
        except WorkerError as placement_error:
            how = "could not be placed"
            error = placement_error.with_traceback(None)
        except Exception as other:
            how = f"could not be started or reached ({other})"
            error = None
        with cluster.shutdown_lock:  # Dropping an actor handle or an object reference also calls into Ray.
            self._actor = None
            self._files = None
            self._parts_in_flight = []
            self._actions = SimpleQueue()
        self._listener.ended(how, error)

    def _run_actor(self, cleanup: contextlib.ExitStack) -> None:
        factory = self._factory
        index = self._config.index
        is_replacement = index in factory.placed
        reservation = cluster.reserve(factory, index, gpu=factory.gpu, is_replacement=is_replacement, check=self._check)
        cleanup.callback(cluster.release, reservation, factory)
        factory.placed.add(index)
        with self._calling():
            self._actor = _remote(ray_actor.WorkerActor, self._session).options(
                num_cpus=0,  # The reservation holds the CPU, so several actors can share it.
                num_gpus=int(factory.gpu),
                max_concurrency=4,
                max_restarts=0,
                enable_task_events=False,
                runtime_env={"env_vars": factory.settings},  # Math libraries read these on import.
                scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(reservation.group),
            ).remote()  # fmt: skip
        try:
            self._start()
            while True:
                with contextlib.suppress(Empty):
                    action = self._actions.get(timeout=1.0)
                    with self._calling():
                        action()
                        del action
                self._check()
        except ray.exceptions.RayError as error:
            self._is_dead = True
            self._end_actor()
            self._fetch_final_output()
            with self._calling(self._kills):
                is_alive = not self._node or cluster.is_alive(self._node)
            is_death = isinstance(error, ray.exceptions.RayActorError)
            raise errors.failed(error, self.host, self._crash, is_death=is_death, is_node_alive=is_alive) from None
        except BaseException:
            # A worker that has gone silent in a request may be stuck in native code that holds the GIL. It can't send
            # the stack dump that says where, so that is fetched from its node.
            is_overdue = monotonic() - self._updated_at > self._heartbeat_seconds() + 2 * HEARTBEAT_SECONDS
            self._end_actor()
            if is_overdue and self._parts_in_flight:
                self._fetch_final_output()
            raise

    def _check(self, kills_allowed: int = 0) -> None:
        """Raises `WorkerEnded` if Ray was shut down, or if `kill` was called more than `kills_allowed` times."""
        if self._session is None or cluster.session() != self._session:
            advice = WorkerError("Ray has been shut down. Run ray.init() again, and the next call starts new workers.")
            raise WorkerEnded("ended when Ray was shut down", None if cluster.session() else advice)
        if self._kills > kills_allowed:
            raise WorkerEnded("was stopped")

    @contextlib.contextmanager
    def _calling(self, kills_allowed: int = 0) -> Iterator[None]:
        """Guards a call into Ray, so that it can't overlap `ray.shutdown()` or come after it."""
        with cluster.shutdown_lock:
            self._check(kills_allowed)
            yield

    def _result(self, call: Callable[[], Any], seconds: float, kills_allowed: int = 0) -> Any:
        """Makes a remote call and waits up to `seconds` for its result, without blocking inside Ray."""
        with self._calling(kills_allowed):
            future = call().future()
            deadline = monotonic() + seconds
        while not future.done():
            with contextlib.suppress(TimeoutError):
                future.exception(HEARTBEAT_SECONDS)
            self._check(kills_allowed)
            if not future.done() and monotonic() > deadline:
                raise TimeoutError(f"Ray gave no answer in {seconds:g} s")
        with cluster.shutdown_lock:
            return _future_result(future)

    def _start(self) -> None:
        found = self._result(lambda: self._actor.describe.remote(), _START_SECONDS)
        self.host = found["host"]
        self._node = found["node"]
        errors.refuse_other_versions(found["host"], found["versions"], self._factory.versions)
        self._folder = self._result(lambda: self._actor.start.remote(self._config, ProcessUsage), _START_SECONDS)
        self._actions.put(self._request_update)

    def _heartbeat_seconds(self) -> float:
        """Returns the time between heartbeats. It is longer than for local workers, but well inside `timeout`."""
        wanted = _NEXT_HEARTBEAT_SECONDS if self._is_in_long_request else _FIRST_HEARTBEAT_SECONDS
        affordable = min(max(wanted, self._factory.size / _HEARTBEATS_PER_SECOND), 2.0)
        return max(HEARTBEAT_SECONDS, min(affordable, (self._config.timeout or math.inf) / 4))

    def _when_done(self, ref: Any, action: Callable[[Future[Any]], object]) -> None:
        actions = self._actions
        ref.future().add_done_callback(lambda future: actions.put(functools.partial(action, future)))

    def _request_update(self) -> None:
        self._when_done(self._actor.receive.remote(self._heartbeat_seconds()), self._handle_update)

    def _send_to_actor(
        self, kind: int, number: int, files: _StoredObject | None, parts: list[list[bytes] | _StoredObject]
    ) -> None:
        new_files = None if files is self._files else files
        self._files = files
        # They are held until the reply, so that links which send the same parts later find them in the object store.
        self._parts_in_flight = parts or self._parts_in_flight
        contents = (new_files, *parts)
        arguments = [each.ref(self._session) if isinstance(each, _StoredObject) else each for each in contents]
        ref = self._actor.send.remote(int(kind), number, *arguments)
        if any(isinstance(each, _StoredObject) for each in contents):
            self._when_done(ref, _future_result)  # A living actor's `send` fails only in fetching or unpacking these.

    def _handle_update(self, future: Future[ray_actor.ActorUpdate]) -> None:
        update = _future_result(future)
        self._usage = update.usage
        self._updated_at = monotonic()
        self._pass_on_output(update.printed)
        for packet in update.packets:
            self._is_ready = True
            self._is_in_long_request = packet.kind == PacketKind.HEARTBEAT
            self._counters = Counters(*packet.counters) if packet.counters else self._counters
            if packet.kind != PacketKind.HEARTBEAT and packet.kind != PacketKind.READY:
                self._parts_in_flight = []
            self._listener.received(packet)
        if update.has_stopped:
            raise WorkerEnded("was stopped" if self._is_stopping else "ended")
        self._request_update()

    def _pass_on_output(self, entries: ray_log.OutputLines) -> None:
        self._read_to = entries.end
        for line in entries.lines:
            if isinstance(line, str):
                self._crash = errors.crash_in(line) or self._crash
                copies = f"{self._folder}/{ray_actor.MODULES}/"
                self._listener.printed(self._factory.code.with_notebook_paths(line, copies))
            else:
                self._listener.received(line)

    def _end_actor(self) -> None:
        with contextlib.suppress(Exception):
            with self._calling(_IGNORE_KILLS):
                ray.kill(self._actor)
            for _ in range(200 if self._is_ready else 0):
                # `ray.kill` doesn't wait, so the actor is called until a call fails, which shows that it is dead.
                self._result(lambda: self._actor.cancel.remote(0), 2.0, _IGNORE_KILLS)

    def _fetch_final_output(self) -> None:
        def ask() -> Any:
            there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(self._node, soft=False)
            task = _remote(ray_log.final_output, self._session)
            on_node = task.options(num_cpus=0, max_retries=0, scheduling_strategy=there)
            return on_node.remote(self._folder, self._read_to)

        if self._folder and not self._is_stopping:
            with contextlib.suppress(Exception):
                self._pass_on_output(self._result(ask, _FINAL_OUTPUT_SECONDS, self._kills))


def _future_result(future: Future[Any]) -> Any:
    # Ray links a reference and its future in a cycle, which would keep the reply in the object store.
    vars(future).pop("object_ref", None)
    return future.result()


@functools.lru_cache(maxsize=4)
def _remote(definition: Callable[..., object], session: object) -> Any:
    """Returns `ray.remote(definition)`, made once per session because Ray sends each new one to the whole cluster."""
    return ray.remote(definition)
