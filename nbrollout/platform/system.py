"""The system calls that differ between Linux, macOS and Windows.

The fork server runs only on Linux, and makes its own calls.
"""

import contextlib
import io
import os
import select
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

VIEWS_PER_WRITE = 128
_BYTES_PER_VIEW = 8 << 20
"""With `VIEWS_PER_WRITE`, this keeps one `writev` within what macOS takes: 1,024 views, and less than 2 GB."""
_BYTES_PER_READ = 1 << 30
"""macOS refuses to read 2 GB or more in one call."""
_BYTES_PER_WINDOWS_MESSAGE = 1 << 20
"""On Windows the reader holds a copy of each message, so large data is sent in pieces of this size."""
_READ_AHEAD_BYTES = 64 << 10
"""This is enough for most messages to be read, together with their size, in one system call."""
_SEND_BUFFER_BYTES = 4 << 20
"""The send buffer that `widen` asks for. Linux gives less if its own limit is lower."""
_START_TIME_FIELD = 19
"""Where /proc/PID/stat has the process's start time, counted from the first field after the program's name."""
_LOWEST_GROUP = 2
"""To `kill`, the group 0 means the caller's own, and 1 means every process that the user may signal."""


class _Closable(Protocol):
    """A file, a socket or a connection."""

    def close(self) -> None: ...


_File = TypeVar("_File", bound=_Closable)
_closed_in_forks: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def launch(
    command: Sequence[str], env: Mapping[str, str], handles: Sequence[int], sentinel: int, output: int
) -> subprocess.Popen[bytes]:
    """Starts a process that inherits only `handles`, has `sentinel` as its input and never sees the kernel's Ctrl-C."""
    common: dict[str, Any] = {"env": env, "stdin": sentinel, "stdout": output, "stderr": output}
    if sys.platform == "win32":
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        process = subprocess.Popen(
            command,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW,
            **common,
        )
        _put_in_job(process)
        return process
    return subprocess.Popen(command, pass_fds=handles, start_new_session=True, **common)


def inherited_connection(handle: int) -> "Connection":
    """Opens the worker's end of a `multiprocess.Pipe` from the handle that it inherited."""
    # Only bytes are sent, which the standard library frames in the same way. Importing `multiprocess` would also import
    # dill in every worker.
    import multiprocessing.connection

    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        return multiprocessing.connection.PipeConnection(handle)
    os.set_inheritable(handle, False)
    return multiprocessing.connection.Connection(handle)


def widen(connection: "Connection") -> int:
    """Asks for a large send buffer. Returns how many bytes the idle connection then takes in one system call.

    An interrupt can't cut a message that is written in one call. The result is 0 except on Linux, since macOS and
    Windows take only 8 KB at a time.
    """
    if sys.platform != "linux":
        return 0
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as copy:
        copy.setblocking(True)  # A default timeout would have made the shared descriptor non-blocking.
        copy.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        # Linux uses half of the buffer for its own bookkeeping, and the rest must hold a request twice, since one may
        # be sent again after an interrupt.
        return copy.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 4


def shutdown_connection(connection: "Connection") -> None:
    """Ends any read or write that another thread is blocked in, even if some process still holds the other end."""
    if sys.platform != "win32":
        # On Windows the worker's children don't inherit the other end, so it closes when the worker's job object does.
        with (
            contextlib.suppress(OSError),
            socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as copy,
        ):
            copy.shutdown(socket.SHUT_RDWR)


class MessageReader:
    """Reads what `write_message` sends. Nothing else may read the connection, since this reads ahead."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        if sys.platform != "win32":
            # The connection's own methods take two system calls for a message, and copy an image twice more.
            self._file = io.BufferedReader(io.FileIO(connection.fileno(), closefd=False), _READ_AHEAD_BYTES)

    def read_message(self) -> bytes:
        if sys.platform == "win32":
            return self._connection.recv_bytes()
        size = int.from_bytes(self._file.read(4))
        message = self._file.read(size)
        if not size or len(message) < size:
            raise EOFError
        return message

    def read_into(self, target: memoryview) -> None:
        while target:
            if sys.platform == "win32":
                count = self._connection.recv_bytes_into(target)
            else:
                count = self._file.readinto(target[:_BYTES_PER_READ])
            if not count:
                raise EOFError
            target = target[count:]


def write_message(connection: "Connection", message: bytes, bulk: Sequence[memoryview]) -> None:
    """Writes a message for `MessageReader.read_message` on the other side, and then raw bytes for `read_into`."""
    if sys.platform == "win32":
        connection.send_bytes(message)
        for view in bulk:
            for start in range(0, len(view), _BYTES_PER_WINDOWS_MESSAGE):
                connection.send_bytes(view[start : start + _BYTES_PER_WINDOWS_MESSAGE])
        return
    # All parts go in one system call if they can, because every further call would wake the reader once more.
    views: list[bytes | memoryview] = [len(message).to_bytes(4) + message]
    for view in bulk:
        views += [view[start : start + _BYTES_PER_VIEW] for start in range(0, len(view), _BYTES_PER_VIEW)]
    while views:
        count = os.writev(connection.fileno(), views[:VIEWS_PER_WRITE])
        while views and count >= len(views[0]):
            count -= len(views.pop(0))
        if count:
            views[0] = memoryview(views[0])[count:]


def die_with_parent(*, by_signal: bool = sys.platform == "linux") -> None:
    """Makes this process and its children die when the other end of standard input closes, as it does with the kernel.

    No Python runs for it, so it works while native code holds the GIL. `PR_SET_PDEATHSIG` would not do: it fires
    when the parent's *thread* ends, and it leaves grandchildren.
    """
    sentinel = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if sys.platform == "win32":
        return  # The job object made in `launch` does this.
    if os.getsid(0) != os.getpid():
        # The whole process group is killed, so it must hold nothing but this process and its children. It would hold
        # more if something other than `launch` had started this process.
        os.setsid()
    if sys.platform == "linux" and by_signal and os.getpgrp() >= _LOWEST_GROUP:
        with contextlib.suppress(OSError):
            _kill_when_other_end_closes(sentinel, os.getpgrp())
            with contextlib.suppress(BlockingIOError):
                os.read(sentinel, 1)
                exit_with_children()  # The other end closed before the signal was set up.
            return
    # Without that signal, a small shell waits for the pipe to close, and then kills the process group that it is in.
    guard = ["/bin/sh", "-c", "read line; kill -9 0"]
    os.posix_spawn(guard[0], guard, {}, file_actions=[(os.POSIX_SPAWN_DUP2, sentinel, 0)])


def kill_on_close(group: int) -> list[io.FileIO]:
    """Returns files whose closing kills a process group, also when this process dies. Off Linux there are none."""
    if sys.platform != "linux" or not _may_signal(group):
        return []
    # Both ends of the pipe get the signal set up, because a dying process may close either one first.
    ends = [closed_in_forks(io.FileIO(end, mode)) for end, mode in zip(os.pipe(), "rw")]
    for end in ends:
        _kill_when_other_end_closes(end.fileno(), group)
    return ends


def _kill_when_other_end_closes(end: int, group: int) -> None:
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def descendants(pid: int) -> list[int]:
    """Returns the ids of a process's children, of their children, and so on."""
    if sys.platform != "linux" or not os.path.exists("/proc/thread-self/children"):
        import psutil

        try:  # psutil reads every process of the machine for this, so it is used only if /proc can't list children.
            return [child.pid for child in psutil.Process(pid).children(recursive=True)]
        except psutil.Error:
            return []
    found = [pid]
    for parent in found:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with contextlib.suppress(OSError), io.FileIO(f"/proc/{parent}/task/{thread}/children") as children:
                    found += map(int, children.readall().split())
    return found[1:]


def groups_below(pid: int) -> set[int]:
    """Returns the process groups of a session leader's descendants, other than its own."""
    groups: set[int] = set()
    if sys.platform != "win32":  # On Windows, no descendant can leave the worker's job object.
        for each in descendants(pid):
            with contextlib.suppress(OSError):
                # A worker starts a session of its own. A process in our session is therefore no descendant of it, and
                # has only been given the id of one that has ended.
                if os.getsid(each) != os.getsid(0):
                    groups.add(os.getpgid(each))
    return set(filter(_may_signal, groups - {pid}))


def _may_signal(group: int) -> bool:
    """Returns whether a worker or one of its descendants can have made a process group of this number."""
    return sys.platform != "win32" and group >= _LOWEST_GROUP and group not in (os.getpgrp(), os.getsid(0))


def start_time(pid: int) -> float | None:
    """Returns a process's start time, which tells it from a later one with the same id, or None if there is none."""
    import psutil

    if sys.platform == "linux":
        # Linux counts ticks since the boot. Unlike psutil's time of day, they don't change when the clock is set.
        with contextlib.suppress(OSError, IndexError), io.FileIO(f"/proc/{pid}/stat") as stat:
            return float(stat.readall().rpartition(b")")[2].split()[_START_TIME_FIELD])
        return None
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).create_time()
    return None


def group_exists(group: int) -> bool:
    if sys.platform != "win32" and _may_signal(group):
        with contextlib.suppress(OSError):
            os.killpg(group, 0)
            return True
    return False


def prefer_for_oom_kill() -> None:
    """Asks Linux to kill this process, and not the notebook's, if memory runs out."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def release_free_memory() -> None:
    """Has glibc give back what it has kept of freed memory. After a worker's imports, that is about a megabyte."""
    if sys.platform == "linux":
        import ctypes

        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def exit_with_children() -> NoReturn:
    if sys.platform != "win32" and os.getsid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def kill_group(group: int, leader_started: float | None) -> None:
    """Ends the process group of a worker or of one of its descendants, given its leader's `start_time`.

    Once a group is empty, a stranger's process can get its number. That one has another start time, and is left alone.
    """
    if sys.platform != "win32" and _may_signal(group) and start_time(group) in (None, leader_started):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


def in_forked_children(action: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def closed_in_forks(file: _File) -> _File:
    """Arranges for `file` to be closed in forked children, and returns it.

    Another process learns of this one's death when the file closes. A child that the user forked must not keep it open.
    """
    _closed_in_forks.add(file)
    return file


def _close_after_fork() -> None:
    for file in list(_closed_in_forks):
        with contextlib.suppress(OSError):
            file.close()


in_forked_children(_close_after_fork)


def nameless_file(size: int) -> io.FileIO:
    """Returns an in-memory file of zeros that doesn't count against /dev/shm. Raises `OSError` except on Linux."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        raise OSError("This system has no nameless files.")
    file = io.FileIO(os.memfd_create("nbrollout"), "r+")
    os.fchmod(file.fileno(), 0o600)
    file.truncate(size)
    return file


def reopen(pid: int, descriptor: int, inode: int) -> io.FileIO:
    """Opens a file or pipe that a process of the same user holds, for reading and writing that never block."""
    if sys.platform != "linux":
        raise OSError("This system can't open another process's files.")
    file = io.FileIO(os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY), "r+")
    if os.fstat(file.fileno()).st_ino != inode:  # In another PID namespace, the path is some other process's file.
        file.close()
        raise OSError("The other process's file is not where it said.")
    return file


def readiness(descriptor: int) -> Callable[[float], object]:
    """Returns a function that waits up to so many milliseconds for a pipe, and gives a true value if it has data."""
    if sys.platform == "win32":
        raise OSError("This system can't poll a pipe.")
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return poller.poll


def describe_exit(code: int | None) -> str:
    if code is None:
        return "ended"
    if code < 0:
        with contextlib.suppress(ValueError):
            return f"was killed by signal {signal.Signals(-code).name} ({-code})"
        return f"was killed by signal {-code}"
    # Windows reports a crash by a large code, such as 0xc0000005, which people look up in hexadecimal.
    return f"exited with code {code:#x}" if code > 0xFFFF else f"exited with code {code}"


if sys.platform == "win32":

    def _put_in_job(process: Any) -> None:
        """Ties the process's tree to a handle that closes when `process` is dropped or this process dies."""
        import ctypes
        from ctypes import wintypes

        class ExtendedLimits(ctypes.Structure):
            _fields_ = (
                ("user_time_limits", ctypes.c_int64 * 2),
                ("flags", wintypes.DWORD),
                ("working_set_sizes", ctypes.c_size_t * 2),
                ("active_process_limit", wintypes.DWORD),
                ("affinity", ctypes.c_size_t),
                ("classes", wintypes.DWORD * 2),
                ("io_counters", ctypes.c_uint64 * 6),
                ("memory_limits", ctypes.c_size_t * 4),
            )

        kill_on_close = 0x2000
        extended_limit_information = 9
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = wintypes.HANDLE
        job = wintypes.HANDLE(kernel.CreateJobObjectW(None, None))
        limits = ExtendedLimits(flags=kill_on_close)
        kernel.SetInformationJobObject(job, extended_limit_information, ctypes.byref(limits), ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, wintypes.HANDLE(int(process._handle)))
        weakref.finalize(process, kernel.CloseHandle, job).atexit = False
