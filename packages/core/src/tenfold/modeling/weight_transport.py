"""The two ways in which a bucket reaches another process. Only this module depends on the device type.

Processes on one device map the same buffer: CUDA IPC on a GPU, shared memory on a CPU.
Processes on separate devices broadcast it: NCCL on GPUs, gloo on CPUs.
"""

import ctypes
import os
import pickle
import socket
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from tenfold.modeling import fsdp
from tenfold.types.weight_sync import BufferHandle, get_process_id
from tenfold.utils.errors import TenfoldError

MFD_CLOEXEC = 1
# By data pointer. CUDA cannot open an IPC handle in the process that created it.
_shared_buffers: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def _get_device_id(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()


def _map_file(path: str, byte_count: int) -> Tensor:
    return torch.from_file(path, shared=True, size=byte_count, dtype=torch.uint8)


def create_memory_file() -> tuple[int, str]:
    """Return the descriptor and path of an anonymous file in memory, which a killed process cannot leak."""
    # os.memfd_create is missing from Python's portable builds. /dev/shm has only 64 MB in a default container.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tenfold-weights", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"


def create_shared_buffer(byte_count: int, device: torch.device) -> tuple[Tensor, BufferHandle]:
    """Return a uint8 buffer, and a handle that is valid for as long as the buffer exists."""
    if device.type == "cuda":
        buffer = torch.empty(byte_count, dtype=torch.uint8, device=device)
        constructor = reduce_tensor(buffer)
    else:
        descriptor, path = create_memory_file()
        buffer, constructor = _map_file(path, byte_count), (_map_file, (path, byte_count))
        weakref.finalize(buffer, os.close, descriptor)
    _shared_buffers[buffer.data_ptr()] = buffer
    return buffer, BufferHandle(_get_device_id(device), get_process_id(), buffer.data_ptr(), pickle.dumps(constructor))


def open_shared_buffer(handles: list[BufferHandle], device: torch.device) -> Tensor:
    """Map the buffer that is on `device`, or else one on another GPU that this process can use."""
    handle_by_device = {handle.device_id: handle for handle in handles}
    gpu_count = torch.cuda.device_count() if device.type == "cuda" else 0
    for candidate in [device, *(torch.device("cuda", index) for index in range(gpu_count))]:
        if handle := handle_by_device.get(_get_device_id(candidate)):
            if handle.process_id == get_process_id():
                return _shared_buffers[handle.data_pointer]
            function, arguments = pickle.loads(handle.payload)
            if candidate.type == "cuda":  # argument 6 is the GPU's index, which differs between processes
                arguments = (*arguments[:6], candidate.index, *arguments[7:])
            buffer: Tensor = function(*arguments)
            return buffer
    raise TenfoldError(f"No worker shares the sampler's device {_get_device_id(device)}. Set sampler.colocate=false.")


class BroadcastGroup(fsdp.ProcessGroup):
    """A process group that is independent of the default one, which both the trainer and vLLM use."""

    def connect(self, port: int, local_address: str, device: torch.device) -> None:
        """Join through the store at `port`. All ranks must call this concurrently."""
        if self.rank:
            self.store = dist.TCPStore(self.host, port, self.size, False, fsdp.TIMEOUT)
        backend_class: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        if device.type == "cuda":
            options = backend_class.Options()
            if self.host.startswith("127."):
                os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        else:
            options = backend_class._Options()
            options._devices = [backend_class.create_device(hostname=local_address)]
        options._timeout = fsdp.TIMEOUT
        self._backend = backend_class(self.store, self.rank, self.size, options)

    def broadcast_tensor(self, tensor: Tensor) -> None:
        """Copy rank 0's `tensor` into that of every other rank."""
        self._backend.broadcast(tensor, 0).wait()
