"""FSDP2 over the workers' process group. With one worker, these functions change nothing."""

import math
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tenfold.modeling.decoder_layer import find_decoder_layers
from tenfold.modeling.device import get_default_device

TIMEOUT = timedelta(hours=2)  # ranks wait for the slowest rank's whole pass


class ProcessGroup:
    """Created in two steps, because rank 0 must bind a free port before the other ranks can join."""

    def __init__(self, host: str, rank: int, size: int) -> None:
        self.host, self.rank, self.size = host, rank, size

    def listen(self) -> int:
        """Start the rendezvous store on rank 0, and return its port."""
        # By default the store would listen on every interface.
        listener = socket.create_server((self.host, 0))
        port = listener.getsockname()[1]
        self.store = dist.TCPStore(
            self.host, port, self.size, True, TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, port: int) -> None:
        """Initialize torch.distributed through the store at `port`."""
        if self.rank:
            self.store = dist.TCPStore(self.host, port, self.size, False, TIMEOUT)
        if self.host.startswith("127."):
            for library in ("GLOO", "NCCL"):
                os.environ[f"{library}_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        backend = "cpu:gloo,cuda:nccl" if get_default_device().type == "cuda" else "gloo"
        dist.init_process_group(backend, store=self.store, rank=self.rank, world_size=self.size, timeout=TIMEOUT)


def is_sharded() -> bool:
    """Return whether this process belongs to a process group, over which models are sharded."""
    return get_world_size() > 1


def get_world_size() -> int:
    """Return the number of workers over which models are sharded."""
    return dist.get_world_size() if dist.is_initialized() else 1


def is_rank_zero() -> bool:
    """Return whether this is rank 0, or the only worker."""
    return not is_sharded() or dist.get_rank() == 0


def shard_model(model: Any, replicated: Sequence[nn.Module], offload: bool) -> None:
    """Every rank keeps the whole of the `replicated` modules, and can run them without collectives.

    With `offload`, the shards and their gradients stay in host memory.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload_policy = CPUOffloadPolicy(pin_memory=model.device.type == "cuda") if offload else OffloadPolicy()
    modules = [*find_decoder_layers(model.hf_model), model]
    ignored = {parameter for module in replicated for parameter in module.parameters()}
    for previous, module in pairwise([modules[0], *modules]):
        sharded: Any = fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision,
            offload_policy=offload_policy,
            reshard_after_forward=True,
            ignored_params=ignored,
        )
        # Losses are already divided by the count over all ranks, so gradients are summed.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        # By default prefetching follows the earlier forward passes, which can differ between ranks.
        sharded.set_modules_to_backward_prefetch([previous])


@contextmanager
def unshard_parameters(model: Any) -> Iterator[None]:
    """Keep the full parameters on every rank, for passes that the ranks do not make together."""
    modules: list[Any] = [model, *find_decoder_layers(model.hf_model)] if is_sharded() else []
    for module in modules:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    try:
        yield
    finally:
        for module in modules:
            module.reshard()
            module.set_reshard_after_forward(True, recurse=False)


def reset_after_error(model: Any) -> None:
    """Discard the state of a pass that raised on every rank."""
    if is_sharded():
        model.reset_iter_state()


def get_full_tensor(tensor: Any) -> Tensor:
    """Gather a sharded tensor, which every rank must do together. Return any other tensor unchanged."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def get_local_tensor(tensor: Any) -> Tensor:
    """Return this rank's shard of a sharded tensor, or any other tensor unchanged."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def get_local_rows(tensor: Any) -> slice:
    """Return the rows of the full tensor that this rank holds. FSDP splits dimension 0 as `torch.chunk` does."""
    if not hasattr(tensor, "device_mesh"):
        return slice(None)
    start = min(len(tensor), dist.get_rank() * math.ceil(len(tensor) / dist.get_world_size()))
    return slice(start, start + len(tensor.to_local()))


@torch.no_grad()
def assign_full_tensor(target: Any, value: Tensor) -> None:
    """Copy `value`, which every rank holds in full, into a tensor that may be sharded."""
    if hasattr(target, "device_mesh"):
        target, value = target.to_local(), value.expand(target.shape)[get_local_rows(target)]
    target.copy_(value)


def all_reduce_scalar(value: float, operation: Any) -> float:
    """Reduce a Python number over all ranks."""
    if not is_sharded():
        return value
    tensor = torch.tensor(float(value), dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return tensor.item()
