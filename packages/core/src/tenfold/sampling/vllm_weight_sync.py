"""The driver's side of a weight sync. It passes bucket descriptions only; the weights go directly to the engines."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from tenfold.distributed.base import ObjectHandle, gather_results
from tenfold.distributed.futures import await_results
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.types.weight_sync import get_process_id

if TYPE_CHECKING:
    from tenfold.modeling.weight_sync import WeightSender
    from tenfold.sampling.vllm_engine import VllmEngine
    from tenfold.trainer.worker import TrainWorker

BUCKET_BYTES = 2**28  # the maximum size of the buffer that a process keeps on its device


class WeightSync:
    """Connects the ranks of `policy` to `engines`, each of which has `tensor_parallel` processes."""

    def __init__(
        self,
        policy: TrainWorkerGroup,
        engines: Sequence[ObjectHandle[VllmEngine]],
        tensor_parallel: int,
        is_colocated: bool,
    ) -> None:
        self._engines = engines
        self._senders = [rank.derive(_create_sender, BUCKET_BYTES) for rank in policy.ranks]
        process_ids = gather_results(
            worker.run(get_process_id) for worker in (policy.ranks[0].worker, engines[0].worker)
        )
        # With runner=local, calls run one at a time in one process, so a broadcast would never finish.
        self._uses_broadcast = not is_colocated and process_ids[0] != process_ids[1]
        if self._uses_broadcast:
            self._create_group(tensor_parallel)
        else:
            handles = gather_results(rank.call(lambda sender: sender.share_buffer) for rank in self._senders)
            gather_results(handle.call(lambda engine: engine.open_weight_buffer, handles) for handle in engines)
        self._adapter_config = self._senders[0].call(lambda sender: sender.get_adapter_config).result()

    def _create_group(self, tensor_parallel: int) -> None:
        root, receiver_count = self._senders[0], len(self._engines) * tensor_parallel
        address = root.call(lambda sender: sender.create_group, root.worker.address, receiver_count).result()
        calls = [root.call(lambda sender: sender.join_group, address)]
        for index, handle in enumerate(self._engines):
            first_rank = 1 + index * tensor_parallel
            calls.append(
                handle.call(lambda engine: engine.join_weight_group, address, first_rank, handle.worker.address)
            )
        gather_results(calls)

    async def send_weights(self) -> None:
        """Replace the suspended engines' weights with the policy's, which must not change meanwhile."""
        await await_results(handle.call(lambda engine: engine.start_weight_update) for handle in self._engines)
        while True:
            bucket = (await await_results(rank.call(lambda sender: sender.fill_bucket) for rank in self._senders))[0]
            calls: list[Future[None]] = [
                handle.call(lambda engine: engine.load_bucket, bucket) for handle in self._engines
            ]
            if self._uses_broadcast:
                calls.append(self._senders[0].call(lambda sender: sender.broadcast_bucket, bucket.byte_count))
            await await_results(calls)
            if bucket.is_last:
                break
        await await_results(
            handle.call(lambda engine: engine.finish_weight_update, self._adapter_config) for handle in self._engines
        )


def _create_sender(worker: TrainWorker, max_bucket_bytes: int) -> WeightSender:
    from tenfold.modeling.weight_sync import WeightSender

    return WeightSender(worker.model, max_bucket_bytes)
