"""The device: its precision, its memory, and transfers to it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from tenfold.types.model import Precision
from tenfold.utils.errors import TenfoldError

CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def get_default_device() -> torch.device:
    """Return the first visible GPU, or else the CPU."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def get_compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Resolve `Precision.auto` to bf16 where the hardware has instructions for it."""
    if precision != Precision.auto:
        return torch.bfloat16 if precision == Precision.bf16 else torch.float32
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if has_bf16 else torch.float32


def describe_device(device: torch.device) -> str:
    """Return a description of the hardware for the log."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} CPU, {torch.get_num_threads()} threads"


def configure_device(device: torch.device) -> None:
    """Apply the process-wide settings that suit batches of varying shapes."""
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan for each new shape, in about 0.5 s
    elif platform.libc_ver()[0] == "glibc":
        # By default glibc returns each large tensor to the kernel, which then zeroes the pages again.
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)


def get_memory_limit(device: torch.device) -> int:
    """Return the bytes that this process could use on an otherwise idle device."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return int(total * torch.cuda.get_per_process_memory_fraction(device))
    total = psutil.virtual_memory().total
    container_limit = CGROUP_MEMORY_LIMIT.read_text().strip() if CGROUP_MEMORY_LIMIT.exists() else "max"
    return total if container_limit == "max" else min(total, int(container_limit))


def get_available_memory(device: torch.device) -> int:
    """Return the bytes that this process can allocate now, including whole segments that torch has cached."""
    if device.type != "cuda":
        return min(psutil.virtual_memory().available, get_memory_limit(device))
    statistics = torch.cuda.memory_stats(device)
    in_use = sum(statistics.get(f"{name}_bytes.all.current", 0) for name in ("allocated", "inactive_split"))
    obtainable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(obtainable, get_memory_limit(device)) - in_use


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy host values to `device` without waiting for its queued work."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


@contextmanager
def explain_out_of_memory(activity: str, advice: str) -> Iterator[None]:
    """Convert an allocation failure into a `TenfoldError` that names the config keys to change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
            raise TenfoldError(f"Out of memory while {activity}. {advice}") from error
        raise
