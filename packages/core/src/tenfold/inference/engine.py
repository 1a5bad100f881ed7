"""The inference engine: continuous batching over a paged KV cache."""

from collections.abc import Collection, Iterator
from weakref import WeakSet

import torch

from tenfold.inference.base import BaseEngine
from tenfold.inference.block_manager import BlockManager
from tenfold.inference.model_runner import ModelRunner
from tenfold.inference.scheduler import PrefillBatch, Scheduler, SchedulerConfig
from tenfold.inference.sequence import EngineSequence
from tenfold.modeling.device import explain_out_of_memory, get_available_memory, get_memory_limit
from tenfold.modeling.language_model import LanguageModel
from tenfold.types.sampling import Completion, Request

# On a CPU each decode batch gathers its rows' keys and values, which costs a few steps' time.
SCHEDULER_DEFAULTS = {
    "cpu": SchedulerConfig(max_sequences=128, max_prefill_tokens=2048, max_decode_steps=32),
    "cuda": SchedulerConfig(max_sequences=512, max_prefill_tokens=8192, max_decode_steps=64),
}
GPU_CACHE_FRACTION = 0.8  # of the available memory; the rest is for activations and logits
CPU_CACHE_FRACTION = 0.2  # of the memory limit; decoding gathers a copy of about the same size
MAX_BLOCKS = 2**22

explain_sampling_out_of_memory = explain_out_of_memory(
    "sampling", "Lower sampler.max_rows, sampler.cache_gb or sampling.max_tokens."
)
_sleeping_engines: WeakSet[Engine] = WeakSet()


class Engine(BaseEngine):
    """The continuous-batching engine: a scheduler, a block manager and a model runner."""

    def __init__(self, model: LanguageModel, config: SchedulerConfig, cache_gb: float | None = None) -> None:
        super().__init__(model)
        self.config, self.cache_gb = config, cache_gb
        self.runner = ModelRunner(model, config.max_decode_steps)
        # Measured before training has grown the heap, which torch reuses but the system does not count as available.
        self._available_at_start = get_available_memory(model.device)
        self._block_count = 0
        self._unfinished: dict[int, EngineSequence] = {}  # by request id
        _sleeping_engines.add(self)

    def get_description(self) -> dict:
        features = [
            name.replace("_", " ").replace("cuda", "CUDA")
            for name, is_enabled in vars(self.runner.features).items()
            if is_enabled
        ]
        return super().get_description() | {"features": features}

    @explain_sampling_out_of_memory
    def wake_up(self, block_count: int | None = None) -> None:
        """Unshard the parameters and allocate the KV cache, by default from the available memory."""
        super().wake_up()
        block_count = block_count or self._choose_block_count()
        self._session.callback(self.runner.sleep)
        self.runner.wake_up(block_count)
        self.scheduler = Scheduler(self.config, BlockManager(block_count))
        self._finished_at_once: list[EngineSequence] = []
        self._batch_in_progress: Iterator[list[EngineSequence]] = iter(())
        for sequence in self._unfinished.values():
            sequence.reset_cache_state()
            self._enqueue_sequence(sequence)
        _sleeping_engines.discard(self)

    def sleep(self, kept_ids: Collection[int] = ()) -> dict[int, int]:
        # A decode batch's unread tokens are dropped. Their random values are reused, so this favors no length.
        self._batch_in_progress = iter(())
        self._unfinished = {key: sequence for key, sequence in self._unfinished.items() if key in kept_ids}
        super().sleep()
        _sleeping_engines.add(self)
        return {request_id: len(sequence.ids) for request_id, sequence in self._unfinished.items()}

    def _choose_block_count(self) -> int:
        device = self.model.device
        if self.cache_gb:
            cache_bytes = self.cache_gb * 2**30
        elif device.type == "cuda":  # a judge on the same GPU may wake up next
            cache_bytes = GPU_CACHE_FRACTION * get_available_memory(device) / max(1, len(_sleeping_engines))
            cache_bytes /= 1 if self.runner.features.paged_attention else 4  # the rest is for gathered copies
        else:
            # It shrinks only in halves, so that batches, and with them rounding, seldom depend on other processes.
            cache_bytes = CPU_CACHE_FRACTION * get_memory_limit(device)
            available = self._available_at_start
            while 2 * cache_bytes > max(available - self.runner.packed_linears.max_copy_bytes, available / 4):
                cache_bytes /= 2
        usable_count = min(MAX_BLOCKS, self.config.max_sequences * self.model.context_length)
        block_count = max(1, min(usable_count, int(cache_bytes / self.runner.cache.bytes_per_block)))
        # With an unchanged size, torch's allocator reuses the segments of the last generation phase.
        if not 0.9 * self._block_count <= block_count <= 1.5 * self._block_count:
            self._block_count = block_count
        return self._block_count

    def add_request(self, request_id: int, request: Request) -> None:
        self._unfinished[request_id] = EngineSequence(request_id, request)
        self._enqueue_sequence(self._unfinished[request_id])

    def _enqueue_sequence(self, sequence: EngineSequence) -> None:
        if sequence.finish_reason:  # it has a single choice
            self._finished_at_once.append(sequence)
        else:
            self.scheduler.add_sequence(sequence)

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    @torch.inference_mode()
    @explain_sampling_out_of_memory
    def step(self) -> dict[int, Completion]:
        """Run one prefill pass, or decode steps until a sequence finishes or its batch ends."""
        finished, self._finished_at_once = self._finished_at_once, []
        if not finished:
            if (result := next(self._batch_in_progress, None)) is None and self.scheduler.has_sequences():
                self._batch_in_progress = self._run_next_batch()
                result = next(self._batch_in_progress)
            finished = result or []
        for sequence in finished:
            del self._unfinished[sequence.request_id]
        return {sequence.request_id: sequence.to_completion() for sequence in finished}

    def _run_next_batch(self) -> Iterator[list[EngineSequence]]:
        batch = self.scheduler.schedule()
        if isinstance(batch, PrefillBatch):
            self.runner.prefill(batch.chunks)
            yield [chunk.sequence for chunk in batch.chunks if chunk.sequence.finish_reason]
        else:
            yield from self.runner.decode(batch.sequences)
        self.scheduler.update(batch)
