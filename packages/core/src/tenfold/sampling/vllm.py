"""`sampler=vllm`: replicas of vLLM's engine, which load the trainer's weights after each update."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tenfold.distributed.base import Placement, ReplicaSpec, gather_results
from tenfold.distributed.futures import await_results
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.sampling.base import POLICY
from tenfold.sampling.chat import ChatRenderer
from tenfold.sampling.engine_client import EngineRouter
from tenfold.sampling.engine_sampler import EngineSampler
from tenfold.sampling.vllm_settings import EngineSettings
from tenfold.sampling.vllm_weight_sync import WeightSync
from tenfold.types.model import ModelConfig
from tenfold.utils.errors import require

if TYPE_CHECKING:
    from tenfold.sampling.vllm_engine import VllmEngine

SHARED_MEMORY_FRACTION, EXCLUSIVE_MEMORY_FRACTION = 0.5, 0.9


def require_vllm() -> None:
    """Raise if vLLM cannot be imported in this process."""
    require(
        find_spec("vllm"),
        "sampler=vllm needs vLLM, which is not installed where the sampler runs. Install the extra with "
        "`pip install '.[vllm]'` in Tenfold's checkout (`make setup` does so on a GPU machine), or use sampler=torch.",
    )


@dataclass(eq=False)
class VllmSampler(EngineSampler):
    """Samples with vLLM replicas, each in its own process."""

    tensor_parallel: int = field(default=1, compare=False)  # devices per replica
    # Number of engines. By default as many as fit on the workers' devices if `colocate`, else 1.
    replicas: int | None = field(default=None, compare=False)
    # Whether to time-share the workers' devices. False reserves additional devices.
    colocate: bool = field(default=True, compare=False)
    # vLLM's gpu_memory_utilization. By default 0.5 on a device that another model uses, else 0.9.
    memory_share: float | None = field(default=None, compare=False)
    max_rows: int = field(default=256, compare=False)  # maximum decode batch size per replica
    options: dict[str, Any] = field(default_factory=dict)  # additional vLLM EngineArgs

    def __post_init__(self) -> None:
        for key in ("tensor_parallel", "replicas", "max_rows"):
            require(getattr(self, key) is None or getattr(self, key) >= 1, f"sampler.{key} must be at least 1.")
        require(self.memory_share is None or 0 < self.memory_share <= 1, "sampler.memory_share must be in (0, 1].")

    def plan_replicas(self, workers: int) -> ReplicaSpec:
        count = self.replicas or (max(1, workers // self.tensor_parallel) if self.colocate else 1)
        require(
            not self.colocate or count * self.tensor_parallel <= workers,
            f"sampler.replicas x sampler.tensor_parallel is {count} x {self.tensor_parallel} devices, but they share "
            f"those of runner.workers={workers}. Raise that, or reserve separate devices with sampler.colocate=false.",
        )
        return ReplicaSpec(count, self.tensor_parallel, self.colocate)

    def start(self, model: ModelConfig, placement: Placement, policy: TrainWorkerGroup | None) -> None:
        processes = placement.replicas[self.role]
        gather_results(process.run(require_vllm) for process in processes)
        self.model, self.placement, self.policy = model, placement, policy
        self.renderer = ChatRenderer(model)
        self.concurrency = self.max_rows * len(processes)
        self.shares_devices = self.colocate and (policy is not None or self.role != POLICY)
        self.version = 0  # the policy version in the engines; the trainer loads the same files
        self.sync_seconds = 0.0  # since the last `pop_metrics`
        trainer = policy if policy and policy.train_config else None
        is_loopback = all(process.address.startswith("127.") for process in placement.workers)
        settings = EngineSettings(
            model,
            self.renderer.context_length,
            policy.train_config.lora_rank if policy and policy.train_config else 0,
            self.tensor_parallel,
            self.memory_share or (SHARED_MEMORY_FRACTION if self.shares_devices else EXCLUSIVE_MEMORY_FRACTION),
            self.max_rows,
            self.shares_devices,
            self.options,
            self.is_asynchronous,
            receives_weights=trainer is not None,
            uses_network=trainer is not None and not self.colocate and not is_loopback,
        )
        self._free_worker_memory()
        self.engines = [process.create(_create_engine, settings) for process in processes]
        self.router = EngineRouter(self.engines)
        gather_results(handle.call(lambda engine: engine.sleep, ()) for handle in self.engines)
        self.weight_sync = trainer and WeightSync(trainer, self.engines, self.tensor_parallel, self.colocate)

    def log_description(self, log: Callable[[str], None]) -> str:
        devices = gather_results(handle.call(lambda engine: engine.get_description) for handle in self.engines)
        hardware = f"{len(self.engines) * self.tensor_parallel} x {devices[0]}"
        log(f"Model: {self.model.name} in vLLM on {hardware}")
        return hardware

    @asynccontextmanager
    async def generation_session(self) -> AsyncIterator[None]:
        """Sync the weights and wake the engines. No other method does either."""
        if self.router.is_running and self.policy and self.policy.version != self.version:
            await self.router.suspend()
        if not self.router.is_running:
            await self._wake_engines()
        async with self.router.run_engines(self.policy_version):
            yield
        if self.shares_devices or not self.is_asynchronous:  # on its own devices it samples during the update too
            await self.router.suspend()

    def pop_metrics(self) -> dict[str, float]:
        sync_seconds, self.sync_seconds = self.sync_seconds, 0.0
        return {"time/weight_sync": sync_seconds}

    async def _wake_engines(self) -> None:
        """The weights are loaded before the KV cache is allocated, because the transfer needs free memory."""
        self._free_worker_memory()
        needs_weights = await await_results(handle.call(lambda engine: engine.wake_weights) for handle in self.engines)
        if self.policy and self.weight_sync and (any(needs_weights) or self.policy.version != self.version):
            start_time, version = time.perf_counter(), self.policy.version
            await self.weight_sync.send_weights()
            self.version = version
            self.sync_seconds += time.perf_counter() - start_time
            self._free_worker_memory()
        await await_results(handle.call(lambda engine: engine.wake_up) for handle in self.engines)

    def _free_worker_memory(self) -> None:
        """Release the memory that torch has cached in the workers, which the engines' processes cannot use."""
        if self.shares_devices:
            gather_results(process.run(_empty_cuda_cache) for process in self.placement.workers)


def _create_engine(settings: EngineSettings) -> VllmEngine:
    from tenfold.sampling.vllm_engine import VllmEngine

    return VllmEngine(settings)


def _empty_cuda_cache() -> None:
    import torch

    torch.cuda.empty_cache()
