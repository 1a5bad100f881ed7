"""Writes a snapshot of sharded tensors in a thread, while training changes the originals."""

import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import HuggingFaceStorageWriter, SavePlan, SavePlanner, WriteItem

from tenfold.modeling import fsdp
from tenfold.modeling.device import get_available_memory
from tenfold.modeling.shards import write_shards
from tenfold.utils.errors import TenfoldError

MAX_MEMORY_FRACTION = 0.5  # of a node's available host memory, for the snapshots of its ranks


class _SnapshotWriter(HuggingFaceStorageWriter):
    """Copies the shards to host memory during `save`, so that `write_files` needs no collective and no GPU."""

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future:
        self.plan = plan
        self.snapshot = {item.index: _copy_to_host(planner.resolve_data(item)) for item in plan.items}
        results: torch.futures.Future = torch.futures.Future()
        results.set_result([])
        return results

    def resolve_data(self, item: WriteItem) -> Tensor:
        """Act as the planner of `write_files`. Each tensor is freed after its file is written."""
        return self.snapshot.pop(item.index)

    def write_files(self) -> None:
        self.per_thread_copy_ahead = 0  # otherwise the writer synchronizes the trainer's CUDA stream
        planner: Any = self
        try:
            super().write_data(self.plan, planner).wait()
        finally:
            self.snapshot.clear()


def _copy_to_host(tensor: Any) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


class BackgroundWrite:
    """One rank's `write_shards`, in a thread. Every rank creates one; `node_rank_count` of them share this node.

    If host memory is too small for a snapshot, the constructor writes the files itself.
    """

    def __init__(self, tensors: dict[str, Tensor], directory: Path, node_rank_count: int) -> None:
        self._directory = directory
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None
        node_bytes = node_rank_count * sum(fsdp.get_local_tensor(tensor).nbytes for tensor in tensors.values())
        if node_bytes > MAX_MEMORY_FRACTION * get_available_memory(torch.device("cpu")):
            write_shards(tensors, directory)
            return
        writer = write_shards(tensors, directory, _SnapshotWriter)
        self._thread = threading.Thread(target=self._write_files, args=(writer,), name="shard-writer", daemon=True)
        self._thread.start()

    def _write_files(self, writer: _SnapshotWriter) -> None:
        try:
            writer.write_files()
        except Exception as error:
            self._error = error

    def is_finished(self) -> bool:
        """Return whether the write has succeeded or failed."""
        return not (self._thread and self._thread.is_alive())

    def raise_if_failed(self) -> None:
        """Raise the error of a finished write, if it had one."""
        if self._error:
            raise TenfoldError(f"Could not save weights to {self._directory}: {self._error}") from self._error
