"""`sampler=torch`: Tenfold's engine on every worker, reading the trainer's weights or a frozen model of its own."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tenfold.distributed.base import ObjectHandle, Placement, gather_results
from tenfold.distributed.futures import await_results
from tenfold.distributed.worker_group import TrainWorkerGroup, log_worker_descriptions
from tenfold.sampling.chat import ChatRenderer
from tenfold.sampling.engine_client import EngineRouter
from tenfold.sampling.engine_sampler import EngineSampler
from tenfold.types.model import ModelConfig
from tenfold.types.prefix_tree import merge_partitions, partition_by_prefix
from tenfold.types.sampling import Completion, Request
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import require
from tenfold.utils.timeouts import suspend_timeout

if TYPE_CHECKING:
    from tenfold.inference.base import BaseEngine
    from tenfold.modeling.language_model import LanguageModel
    from tenfold.trainer.worker import TrainWorker

EPISODES_PER_WORKER = {"cpu": 256, "cuda": 1024}  # twice the default `max_rows`, so that some are always waiting


@dataclass(eq=False)
class TorchSampler(EngineSampler):
    """Samples with one inference engine per worker."""

    # Maximum decode batch size. By default 128 on a CPU and 512 on a GPU.
    max_rows: int | None = field(default=None, compare=False)
    # KV cache size in GB. By default derived from the available memory.
    cache_gb: float | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for key in ("max_rows", "cache_gb"):
            require(getattr(self, key) is None or getattr(self, key) > 0, f"sampler.{key} must be above 0.")

    def start(self, model: ModelConfig, placement: Placement, policy: TrainWorkerGroup | None) -> None:
        if policy:
            models = [rank.derive(_get_model) for rank in policy.ranks]
        else:
            models = [handle.create(_load_frozen_model, model) for handle in placement.workers]
        self.engines: Sequence[ObjectHandle[BaseEngine]] = list(map(self.create_engine, models))
        self.renderer = ChatRenderer(model)
        self.model_name = model.name
        self.descriptions = gather_results(
            handle.call(lambda engine: engine.get_description) for handle in self.engines
        )
        device_type = self.descriptions[0]["device_type"]
        self.is_deterministic = device_type == "cpu" and not self.is_asynchronous
        self.router = EngineRouter(self.engines)
        self.concurrency = EPISODES_PER_WORKER[device_type] * len(self.engines)

    def create_engine(self, model: ObjectHandle[LanguageModel]) -> ObjectHandle[BaseEngine]:
        """Create an engine for `model` in its worker process."""
        return model.derive(_create_engine, self.max_rows, self.cache_gb)

    def log_description(self, log: Callable[[str], None]) -> str:
        return log_worker_descriptions("Sampler", self.model_name, self.descriptions, log)

    @asynccontextmanager
    async def generation_session(self) -> AsyncIterator[None]:
        await await_results(handle.call(lambda engine: engine.wake_up) for handle in self.engines)
        async with self.router.run_engines(self.policy_version):
            yield
        await self.router.suspend()

    async def complete(self, request: Request) -> Completion:
        """If `is_deterministic`, requests are submitted as one batch when every episode is waiting."""
        if not self.is_deterministic:
            return await super().complete(request)
        future = await deterministic_batching.submit_to_batch(self.submit_batch, request)
        with suspend_timeout():
            return await future

    async def submit_batch(self, requests: list[Request]) -> list[asyncio.Future[Completion]]:
        """Partition `requests` over the engines by shared prefix, and return one future per request."""
        assert self.router.is_running, "a request needs a generation_session"
        partitions = partition_by_prefix([request.prompt for request in requests], len(self.engines))
        futures = [
            [client.submit(requests[index]) for index in partition]
            for client, partition in zip(self.router.clients, partitions, strict=True)
        ]
        return merge_partitions(partitions, futures)


def _get_model(worker: TrainWorker) -> LanguageModel:
    return worker.model


def _load_frozen_model(model: ModelConfig) -> LanguageModel:
    from tenfold.modeling.loading import load_frozen_model

    return load_frozen_model(model)


def _create_engine(model: LanguageModel, max_sequences: int | None, cache_gb: float | None) -> BaseEngine:
    from tenfold.inference.factory import create_engine

    return create_engine(model, max_sequences, cache_gb)
