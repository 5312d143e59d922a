"""The fast route between the notebook and one worker: shared memory, and a pipe each way to say that it is ready.

Neither has a name. A worker opens them through the caller's descriptors, which only the same user may do, and the
system frees them with the last process that holds them, however that ends. The messages in the pipes are small
enough to be written whole or not at all. Pickled tasks and results go in a part of the memory called the mailbox.
"""

import contextlib
import marshal
import mmap
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbrollout import serialization
from nbrollout.platform import system

REQUEST = struct.Struct("6q")
"""A request's number, the size of its task in the mailbox, and for size 0 the four fields of a `SharedStep`."""
REPLY = struct.Struct("2q")
"""The request's number, and the size of the result in the mailbox. Size 0 stands for None."""
END = -1
"""As a request's size, it ends the session. As a reply's, it says that the session with that number has ended."""
MAILBOX_BYTES = 4 << 20  # Only the pages that are used take memory.


@dataclass(frozen=True)
class ChannelAddress:
    """What a process needs to open a channel that the process `pid` holds."""

    pid: int
    descriptors: tuple[int, ...]
    """The memory, the pipe for requests and the pipe for replies."""
    inodes: tuple[int, ...]
    mailbox_at: int


class ShmChannel:
    """One end of a channel. The worker and the caller take turns, so one mailbox serves both directions."""

    def __init__(self, address: ChannelAddress, *, is_caller: bool = False) -> None:
        with contextlib.ExitStack() as close_on_error:
            wanted = zip(address.descriptors, address.inodes)
            files = [close_on_error.enter_context(system.reopen(address.pid, *each)) for each in wanted]
            self.memory = mmap.mmap(files[0].fileno(), 0)
            close_on_error.pop_all()
        self._files = files
        _, requests, replies = files
        self.outgoing = requests if is_caller else replies
        self.incoming = replies if is_caller else requests
        self.is_ready = system.readiness(self.incoming.fileno())
        self._mailbox_at = address.mailbox_at
        # `make_channels` closes the descriptors that it passed, so workers must be given these reopened ones.
        self.address = ChannelAddress(
            os.getpid(), tuple(file.fileno() for file in files), address.inodes, address.mailbox_at
        )

    def put(self, value: object, name: str) -> int | None:
        """Writes `value` into the mailbox and returns its size, or returns None if it doesn't fit."""
        frames = serialization.encode(value, name)
        # `marshal` adds a header to the list and to each frame, for which 16 bytes are more than enough.
        if sum(map(len, frames)) + 16 * (len(frames) + 1) > MAILBOX_BYTES:
            return None
        data = marshal.dumps(frames)  # type: ignore[arg-type]
        self.memory[self._mailbox_at : self._mailbox_at + len(data)] = data
        return len(data)

    def take(self, size: int) -> Any:
        return serialization.decode(marshal.loads(self.memory[self._mailbox_at : self._mailbox_at + size]))

    def close(self) -> None:
        for file in self._files:
            file.close()
        # If an array still points into the memory, it is freed with that array.
        with contextlib.suppress(BufferError):
            self.memory.close()


def make_channels(buffer_bytes: int, count: int) -> list[ShmChannel]:
    """Makes the caller's end of `count` channels, or returns [] if the system can't share memory in this way.

    They all map one file, which has the envs' buffers first and then a mailbox for each channel.
    """
    channels: list[ShmChannel] = []
    try:
        with system.nameless_file(buffer_bytes + count * MAILBOX_BYTES) as memory:
            for index in range(count):
                with _pipe() as requests, _pipe() as replies:
                    descriptors = memory.fileno(), requests, replies
                    inodes = tuple(os.fstat(each).st_ino for each in descriptors)
                    address = ChannelAddress(os.getpid(), descriptors, inodes, buffer_bytes + index * MAILBOX_BYTES)
                    channels.append(ShmChannel(address, is_caller=True))
    except OSError:
        close_all(channels)
    return channels


def close_all(channels: list[ShmChannel]) -> None:
    while channels:
        channels.pop().close()


@contextlib.contextmanager
def _pipe() -> Iterator[int]:
    ends = os.pipe()
    try:
        yield ends[0]
    finally:
        for end in ends:
            os.close(end)
