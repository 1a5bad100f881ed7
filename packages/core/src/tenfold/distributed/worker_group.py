"""The driver's handle to one model that is sharded over all workers."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenfold.distributed.base import ObjectHandle, Placement, gather_results
from tenfold.types.model import ModelConfig
from tenfold.types.prefix_tree import merge_partitions, partition_by_prefix
from tenfold.types.samples import TrainingSample
from tenfold.types.training import Objective, StepResult, TrainConfig

if TYPE_CHECKING:
    from tenfold.modeling.background_write import BackgroundWrite
    from tenfold.modeling.fsdp import ProcessGroup
    from tenfold.trainer.worker import TrainWorker


class TrainWorkerGroup:
    """One `TrainWorker` per worker process. Loading is asynchronous, and the first call waits for it.

    With `sharded=False`, each worker holds a full copy of the model.
    """

    def __init__(
        self,
        placement: Placement,
        model: ModelConfig,
        train_config: TrainConfig | None,
        seed: int = 0,
        sharded: bool = True,
    ) -> None:
        if sharded and len(placement.workers) > 1 and not placement.has_process_group:
            _initialize_process_group(placement)
        self.model, self.train_config = model, train_config
        self.version = 0  # incremented whenever the weights change
        self.ranks = [handle.create(_create_train_worker, model, train_config, seed) for handle in placement.workers]

    def _partition_samples(
        self, samples: Sequence[TrainingSample]
    ) -> tuple[list[list[int]], list[list[TrainingSample]]]:
        """Return each rank's indices into `samples`, and its samples."""
        partitions = partition_by_prefix([sample.input_ids for sample in samples], len(self.ranks))
        return partitions, [[samples[index] for index in partition] for partition in partitions]

    def log_description(self, log: Callable[[str], None]) -> str:
        """Log the model, devices and compute path. Return the hardware description."""
        descriptions = gather_results(rank.call(lambda worker: worker.get_description) for rank in self.ranks)
        return log_worker_descriptions("Model", self.model.name, descriptions, log)

    def compute_logprobs(self, samples: Sequence[TrainingSample], adapter: bool = True) -> list[Any]:
        """Return each sample's `TokenScores`, or the output of another head, without gradients.

        `adapter=False` disables the LoRA adapter.
        """
        partitions, shards = self._partition_samples(samples)
        results = gather_results(
            rank.call(lambda worker: worker.compute_logprobs, shard, adapter)
            for rank, shard in zip(self.ranks, shards, strict=True)
        )
        return merge_partitions(partitions, results)

    def train_step(self, samples: Sequence[TrainingSample], objective: Objective) -> StepResult:
        """Take one optimizer step on the sum of `objective` over `samples`."""
        partitions, shards = self._partition_samples(samples)
        results = gather_results(
            rank.call(lambda worker: worker.train_step, shard, objective)
            for rank, shard in zip(self.ranks, shards, strict=True)
        )
        self.version += 1
        scores = merge_partitions(partitions, [result.scores for result in results])
        return StepResult(results[0].loss, results[0].grad_norm, scores)

    def save_checkpoint(self, directory: Path) -> None:
        """Write the trainable weights and the optimizer state."""
        gather_results(rank.call(lambda worker: worker.save_checkpoint, directory) for rank in self.ranks)

    def start_checkpoint(self, directory: Path) -> list[ObjectHandle[BackgroundWrite]]:
        """As `save_checkpoint`, but return each rank's write once it has a snapshot.

        A finished write holds no tensors, so it need not be released, which would cost a garbage collection.
        """
        rank_counts = Counter(rank.worker.address for rank in self.ranks)
        writes = [
            rank.derive(_create_background_write, directory, rank_counts[rank.worker.address]) for rank in self.ranks
        ]
        gather_results(write.call(lambda write: write.is_finished) for write in writes)  # waits for the snapshots
        return writes

    def load_checkpoint(self, directory: Path) -> None:
        """Restore the output of `save_checkpoint`, which any number of workers may have written."""
        gather_results(rank.call(lambda worker: worker.load_checkpoint, directory) for rank in self.ranks)
        self.version += 1

    def release_model(self) -> None:
        """Free the model's memory on the workers."""
        gather_results(rank.release() for rank in self.ranks)

    def export_model(self, directory: Path, full_precision: bool = True) -> None:
        """Write the model or adapter in Hugging Face format: in fp32 if `full_precision`, else in the compute dtype."""
        gather_results(rank.call(lambda worker: worker.export_model, directory, full_precision) for rank in self.ranks)


def log_worker_descriptions(
    role: str, model_name: str, descriptions: list[dict[str, Any]], log: Callable[[str], None]
) -> str:
    """Log the workers' device, the paths in use and each rejected path's reason. Return the hardware."""
    first = descriptions[0]
    hardware = f"{len(descriptions)} x {first['device']}, {first['precision']}"
    features = f", with {', '.join(first['features'])}" if first["features"] else ""
    log(f"{role}: {model_name} on {hardware}{features}")
    if first["padded_fallback_reason"]:
        log(f"It takes the plain padded path, with no shared prefixes: {first['padded_fallback_reason']}.")
    for message in dict.fromkeys(line for description in descriptions for line in description["fallback_messages"]):
        log(message)
    return hardware


def _initialize_process_group(placement: Placement) -> None:
    workers = placement.workers
    members = [
        handle.create(_create_process_group, workers[0].address, rank, len(workers))
        for rank, handle in enumerate(workers)
    ]
    port = members[0].call(lambda member: member.listen).result()
    gather_results(handle.call(lambda member: member.join, port) for handle in members)
    placement.has_process_group = True


def _create_train_worker(model: ModelConfig, train_config: TrainConfig | None, seed: int) -> TrainWorker:
    from tenfold.trainer.worker import TrainWorker

    return TrainWorker(model, train_config, seed)


def _create_background_write(worker: TrainWorker, directory: Path, node_rank_count: int) -> BackgroundWrite:
    from tenfold.modeling.background_write import BackgroundWrite

    return BackgroundWrite(worker.optimizer.get_state(), directory, node_rank_count)


def _create_process_group(address: str, rank: int, world_size: int) -> ProcessGroup:
    from tenfold.modeling.fsdp import ProcessGroup

    return ProcessGroup(address, rank, world_size)
