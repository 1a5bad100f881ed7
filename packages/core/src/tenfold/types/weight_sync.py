"""What the driver passes between the processes of a weight sync. The weights do not go through the driver."""

import os
import socket
from typing import NamedTuple


class TensorHeader(NamedTuple):
    """Describes one tensor of a weight stream."""

    name: str
    dtype: str  # an attribute of `torch`
    shape: tuple[int, ...]


class Bucket(NamedTuple):
    """Describes the next `byte_count` bytes of a weight stream."""

    headers: list[TensorHeader]  # in stream order; each precedes or accompanies its tensor's first byte
    byte_count: int
    is_last: bool


class BufferHandle(NamedTuple):
    """Lets another process on the same device map a sender's buffer."""

    device_id: str  # a GPU's UUID, or for host memory the host's name
    process_id: str  # the sender's `get_process_id`
    data_pointer: int  # in the sender's process
    payload: bytes  # the pickled function and arguments that map the buffer


class GroupAddress(NamedTuple):
    """The rendezvous of a broadcast group, whose rank 0 is the sender."""

    host: str
    port: int
    size: int
    buffer_bytes: int


def get_process_id() -> str:
    """Return a name of this process that is unique in the cluster."""
    return f"{socket.gethostname()}:{os.getpid()}"
