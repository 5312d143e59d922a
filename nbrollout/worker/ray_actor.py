"""A worker as a Ray actor: its request loop runs in a thread, and the actor's methods feed and drain that loop."""

import contextlib
import faulthandler
import importlib
import importlib.metadata
import os
import shutil
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import psutil
import ray

import nbrollout
from nbrollout.platform import threads
from nbrollout.worker import process
from nbrollout.worker.protocol import Counters, Frames, Packet, PacketKind, WorkerConfig
from nbrollout.worker.ray_log import OutputFile, OutputLines

_VERSIONED = (
    "ai-edge-litert",
    "ale-py",
    "cloudpickle",
    "dill",
    "gymnasium",
    "keras",
    "mujoco",
    "numpy",
    "onnxruntime",
    "tensorflow",
    "torch",
)
"""A Ray node must have the notebook's version of each, or objects may not unpickle and seeds may give other data."""

_IDLE_SECONDS = 2.0
"""An idle actor holds a call of `receive` this long, so that the notebook doesn't keep Ray busy by asking again."""
MODULES = "modules"
"""The subfolder of a worker's folder that has the copies of the user's modules."""


class ActorUpdate(NamedTuple):
    """What an actor has to report since the notebook last asked: output, packets, usage, and whether it stopped."""

    printed: OutputLines
    packets: list[Packet]
    usage: Any
    """A `Usage`. That class is in `runtime`, which this layer must not import."""
    has_stopped: bool


def versions() -> dict[str, str]:
    found = {"Python": "{}.{}".format(*sys.version_info), "nbrollout": nbrollout.__version__}
    for library in _VERSIONED:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found


def as_arrays(frames: Frames) -> list[np.ndarray]:
    """Wraps each frame in an array, because Ray moves an array's memory without pickling it."""
    return [np.frombuffer(frame, np.uint8) for frame in frames]


class WorkerActor:
    """The actor that the notebook calls.

    The work is in `_ActorState`, because Ray wraps every method of an actor, and its wrappers would show in the user's
    tracebacks.
    """

    def describe(self) -> dict[str, Any]:
        """Returns the host, node and versions, in plain types since the two sides may turn out to differ in version."""
        return {"host": socket.gethostname(), "node": ray.get_runtime_context().get_node_id(), "versions": versions()}

    def start(self, config: WorkerConfig, usage_class: Callable[[int], Any]) -> str:
        """Starts the request loop, and returns the folder for the worker's output and the user's modules."""
        self._state = _ActorState(config, usage_class)
        return self._state.folder

    def send(self, kind: int, number: int, files: Mapping[str, bytes] | None, *parts: Frames) -> None:
        """Queues a packet, after writing the user's `files`. Ray has already fetched any stored arguments."""
        if files is not None:
            self._state.unpack(files)
        self._state.inbox.put(Packet(kind, number, parts))

    def cancel(self, number: int) -> None:
        self._state.cancels.put(number)

    def receive(self, pause: float) -> ActorUpdate:
        """Returns at once if there is a reply, after `pause` if there are only heartbeats, and when idle after 2 s."""
        return self._state.receive(pause)


class _ActorState:
    """The inside of a `WorkerActor`: the thread that runs requests, and the queues to and from it."""

    def __init__(self, config: WorkerConfig, usage_class: Callable[[int], Any]) -> None:
        os.environ.update(config.environ)  # Ray has overwritten some of these variables.
        self.folder = tempfile.mkdtemp(prefix="nbrollout-", dir=_session_folder())
        self._modules = os.path.join(self.folder, MODULES)
        os.mkdir(self._modules)
        sys.path.insert(0, self._modules)
        self._output = OutputFile(self.folder)
        self._usage = usage_class(os.getpid())
        self.inbox: SimpleQueue[Packet] = SimpleQueue()
        self.cancels: SimpleQueue[int] = SimpleQueue()
        self._outbox: list[Packet] = []
        self._has_urgent = threading.Event()
        self._has_activity = threading.Event()
        self._lock = threading.Lock()
        self._delivered = threading.Event()
        self._has_stopped = False
        self._reported_slow_section = True
        # This also turns off Ray's own crash report, which would push the user's lines out of view.
        faulthandler.disable()
        threads.start_daemon("worker", self._serve, config)

    def receive(self, pause: float) -> ActorUpdate:
        with self._lock:
            if not self._reported_slow_section:
                self._delivered.set()  # The notebook asks again only after it has received the last update.
        is_idle = not self._has_urgent.wait(pause) and not self._has_activity.is_set()
        if is_idle and self._has_activity.wait(_IDLE_SECONDS):
            self._has_urgent.wait(pause)  # Work has just begun, and waiting for its reply may save a round trip.
        self._has_urgent.clear()
        self._has_activity.clear()
        has_stopped = self._has_stopped
        with self._lock:
            packets = self._outbox
            self._outbox = []
            if packets and packets[-1].counters:
                self._reported_slow_section = Counters(*packets[-1].counters).in_slow_section
        # A heartbeat is dropped if any packet follows it, since that has newer counters.
        packets = [packet for packet in packets if packet.kind != PacketKind.HEARTBEAT or packet is packets[-1]]
        update = ActorUpdate(self._output.read_new(), packets, self._usage.read(), has_stopped)
        if has_stopped:
            shutil.rmtree(self.folder, ignore_errors=True)
        return update

    def _serve(self, config: WorkerConfig) -> None:
        try:
            process.serve(config, self.inbox.get, self._write, self._next_cancel)
        except BaseException:
            traceback.print_exc()
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        self._has_stopped = True
        self._has_urgent.set()
        self._has_activity.set()

    def _write(self, packet: Packet) -> None:
        if packet.kind == PacketKind.OUTPUT:
            self._output.write(packet)
            return self._has_activity.set()
        packet = packet._replace(parts=[as_arrays(part) for part in packet.parts])
        is_heartbeat = packet.kind == PacketKind.HEARTBEAT
        with self._lock:
            self._outbox.append(packet)
            # When a slow section ends, this waits until the notebook has heard so. The code that runs next may hang
            # while holding the GIL, and the notebook must know by then that `timeout` applies again.
            was_slow = is_heartbeat and self._reported_slow_section
            ends_slow_section = was_slow and not Counters(*packet.counters).in_slow_section
            if ends_slow_section:
                self._delivered.clear()
        if ends_slow_section or not is_heartbeat:
            self._has_urgent.set()
        self._has_activity.set()
        if ends_slow_section:
            self._delivered.wait(_IDLE_SECONDS)

    def _next_cancel(self, seconds: float) -> int | None:
        try:
            return self.cancels.get(timeout=seconds)
        except Empty:
            return None

    def unpack(self, files: Mapping[str, bytes]) -> None:
        for name, contents in files.items():
            path = Path(self._modules, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        # Cached bytecode would hide an edit that kept the file's length and came within the same second.
        for cache in list(Path(self._modules).rglob("__pycache__")):
            shutil.rmtree(cache, ignore_errors=True)
        importlib.invalidate_caches()


def _session_folder() -> str | None:
    """Returns the folder of Ray's logs, so that what a killed worker leaves behind is cleared away with them."""
    context = ray.get_runtime_context()
    with contextlib.suppress(AttributeError):  # Older versions of Ray don't say.
        folder = os.path.join(context.get_temp_dir(), context.get_session_name())
        if os.path.isdir(folder):
            return folder
    return None
