"""`runner=local`: the worker's objects live in the driver process, for breakpoints and quick tests."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tenfold.distributed.base import Placement, PlacementFactory, ReplicaSpec, Runner, WorkerHandle, WorkerProcess
from tenfold.distributed.environment import override_environment
from tenfold.utils.errors import require
from tenfold.utils.machine import count_usable_cpus


@dataclass
class LocalRunner(Runner):
    """Executes every call synchronously in the driver process."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.workers == 1, f"runner=local is one process. For {self.workers} workers, use runner=ray.")

    @contextmanager
    def reserve_resources(self, replicas: dict[str, ReplicaSpec]) -> Iterator[PlacementFactory]:
        import torch

        engine_count = sum(spec.count for spec in replicas.values())
        require(engine_count <= 1, "runner=local has one vLLM engine. For more, use runner=ray.")
        require(not self.gpus or torch.cuda.is_available(), "This run asks for 1 GPU, and the machine has 0.")
        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(self.cpus or count_usable_cpus())
        try:
            with override_environment({"CUDA_VISIBLE_DEVICES": ""} if self.gpus == 0 else {}):
                yield partial(_start_workers, list(replicas))
        finally:
            torch.set_num_threads(previous_thread_count)


@contextmanager
def _start_workers(sampler_roles: list[str]) -> Iterator[Placement]:
    process = WorkerProcess()

    def submit(method: Callable[..., Any], *arguments: Any) -> Future:
        future: Future = Future()
        future.set_result(method(process, *arguments))
        return future

    try:
        yield Placement([WorkerHandle(submit)], {role: [WorkerHandle(submit)] for role in sampler_roles})
    finally:
        process.objects.clear()
