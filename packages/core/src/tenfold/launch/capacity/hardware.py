"""The memory and the GPUs of this machine or of a cluster's nodes, read without torch."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from tenfold.distributed.base import Runner
from tenfold.distributed.ray_runner import RayRunner
from tenfold.utils.machine import count_usable_cpus

PROBE_TIMEOUT_SECONDS = 60
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class NodeHardware:
    """One node's capacity, whatever other processes use now."""

    name: str
    cpu_count: int
    memory_bytes: int
    swap_bytes: int = 0
    has_cpu_bf16: bool = False
    gpu_count: int = 0
    gpu_name: str = ""
    gpu_memory_bytes: int | None = None  # of its largest GPU; None if nvidia-smi does not report it


def probe_local_node() -> NodeHardware:
    """Describe the machine of this process."""
    gpus = _query_gpus()
    gpu_memory_bytes, gpu_name = max(gpus, default=(0, ""))
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None:
        gpus = gpus[: sum(device not in ("", "-1") for device in visible_devices.split(","))]
    cpu_flags = CPU_INFO.read_text() if CPU_INFO.exists() else ""
    return NodeHardware(
        name=socket.gethostname(),
        cpu_count=count_usable_cpus(),
        memory_bytes=min([psutil.virtual_memory().total, *_read_cgroup_limits()]),
        # macOS creates swap files on demand.
        swap_bytes=shutil.disk_usage("/").free if sys.platform == "darwin" else psutil.swap_memory().total,
        has_cpu_bf16="avx512_bf16" in cpu_flags or "amx_bf16" in cpu_flags,
        gpu_count=len(gpus),
        gpu_name=gpu_name,
        gpu_memory_bytes=gpu_memory_bytes or None,
    )


def probe_nodes(runner: Runner) -> list[NodeHardware] | None:
    """Describe the nodes of `runner`'s open connection, or else this machine. Return None if one does not respond."""
    ray = sys.modules.get("ray")
    if not (isinstance(runner, RayRunner) and ray and ray.is_initialized()):
        return [probe_local_node()]
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    resources = {node_id: amounts for node_id, amounts in resources.items() if amounts.get("CPU")}
    driver_node_id = ray.get_runtime_context().get_node_id()
    probe = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(probe_local_node)
    tasks = {
        node_id: probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)).remote()
        for node_id in resources.keys() - {driver_node_id}
    }
    try:
        nodes = dict(zip(tasks, ray.get(list(tasks.values()), timeout=PROBE_TIMEOUT_SECONDS), strict=True))
    except ray.exceptions.RayError:
        return None
    nodes[driver_node_id] = probe_local_node()  # a task would have to start a process
    return [
        replace(nodes[node_id], cpu_count=int(amounts["CPU"]), gpu_count=int(amounts.get("GPU", 0)))
        for node_id, amounts in resources.items()
    ]


def _query_gpus() -> list[tuple[int, str]]:
    """Return each GPU's memory in bytes, or 0 if it has none of its own, and its name."""
    command = ["nvidia-smi", "--query-gpu=memory.total,name", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_TIMEOUT_SECONDS, check=True)
    except OSError, subprocess.SubprocessError:
        return []
    rows = (line.partition(", ") for line in result.stdout.splitlines())
    return [(int(mebibytes) * 2**20 if mebibytes.isdigit() else 0, name) for mebibytes, _, name in rows if name]


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, as containers and Slurm set them."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # cgroup v2, then v1
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            for directory in (group, *group.parents):
                with suppress(OSError, ValueError):  # no limit is "max"
                    yield int((CGROUP_ROOT / controllers / directory / file_name).read_text())
