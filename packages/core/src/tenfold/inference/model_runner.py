"""Runs the scheduler's batches on the device, and appends the sampled tokens to their sequences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from torch import Tensor

from tenfold.inference.cuda_graphs import DecodeGraphs, get_bucket_size
from tenfold.inference.decode_state import DecodeState
from tenfold.inference.scheduler import PrefillChunk
from tenfold.inference.sequence import NO_BLOCKS, EngineSequence
from tenfold.inference.token_sampler import append_next_tokens, invert_cdf, require_finite, sample_tokens
from tenfold.modeling.attention.gathered import GatheredDecodeAttention, GatheredPrefillAttention
from tenfold.modeling.attention.interface import AttentionBackend
from tenfold.modeling.attention.kv_cache import DecodeAttention, KVCache, OpaqueAttention, PrefillSpan
from tenfold.modeling.attention.paged import PagedDecodeAttention, PagedPrefillAttention, upload_block_tables
from tenfold.modeling.compilation import compile_function, mark_dynamic
from tenfold.modeling.cpu.packed_linear import PackedLinears
from tenfold.modeling.device import to_device
from tenfold.modeling.language_model import LanguageModel
from tenfold.modeling.logit_constraints import AllowedTokens

STEPS_PER_POLL = {"cpu": 1, "cuda": 8}  # decode steps between two reads of which rows have finished
MIN_ACTIVE_FRACTION = 7 / 8  # a decode batch ends early once fewer of its rows are active


@dataclass(frozen=True)
class RunnerFeatures:
    """The optimisations in use. The last two require the first."""

    paged_attention: bool = False
    compiled_layers: bool = False
    cuda_graphs: bool = False


class ModelRunner:
    """Runs the scheduler's prefill and decode batches on the model's device."""

    def __init__(self, model: LanguageModel, max_decode_steps: int) -> None:
        self.model, self.max_decode_steps = model, max_decode_steps
        self.cache = KVCache(model.layer_specs, model.device)
        self.packed_linears = PackedLinears(model)
        self.features = RunnerFeatures()
        self.graphs: DecodeGraphs | None = None
        self._graph_dependencies: tuple = ()

    def wake_up(self, block_count: int) -> None:
        """Allocate the KV cache. The parameters must be unsharded, and must not change before `sleep`."""
        self.cache.allocate(block_count)
        # The optimizer updates parameters in place, but FSDP reallocates them when it unshards.
        dependencies = (self.features, *(parameter.data_ptr() for parameter in self.model.parameters()))
        if dependencies != self._graph_dependencies:
            self.graphs = DecodeGraphs(self.run_paged_step) if self.features.cuda_graphs else None
            self._graph_dependencies = dependencies

    def sleep(self) -> None:
        self.cache.release()
        self.packed_linears.release()

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        """Cache the chunks' tokens, and sample the next token of each sequence that they complete."""
        model, computed = self.model, [chunk for chunk in chunks if chunk.end > chunk.start]
        model.set_images(chunk.sequence.request for chunk in computed)
        token_ids, positions = [], []
        for sequence, start, end, _ in chunks:
            if end > start:  # otherwise it equals the previous sequence
                sequence_positions = model.compute_positions(sequence.token_ids)
                token_ids.append(sequence.token_ids[start:end])
                positions.append(sequence_positions[..., start:end])
            sequence.position_offset = int(sequence_positions.max()) + 1 - sequence.length
        backend_class = PagedPrefillAttention if self.features.paged_attention else GatheredPrefillAttention
        backend = backend_class(
            self.cache, [PrefillSpan(row.block_table[:end], start) for row, start, end, _ in computed]
        )
        order = backend.token_order
        ordered_positions = to_device(np.concatenate(positions, -1).take(order, -1), model.device)
        hidden = self._run_model(np.concatenate(token_ids)[order], ordered_positions, backend)

        last_tokens = np.cumsum([chunk.end - chunk.start for chunk in chunks]) - 1
        last_rows = np.argsort(order)[last_tokens[[chunk.is_last for chunk in chunks]]]

        def compute_logits(indices: list[int], allowed: AllowedTokens | None) -> Tensor:
            if allowed:
                return model.head.compute_logits(hidden[to_device(last_rows[indices], model.device)], allowed)
            distinct_rows, inverse = np.unique(last_rows[indices], return_inverse=True)  # a group shares one row
            logits = model.head.compute_logits(hidden[to_device(distinct_rows, model.device)])
            return logits[to_device(inverse, model.device)]

        sequences = [chunk.sequence for chunk in chunks if chunk.is_last]
        append_next_tokens(sequences, compute_logits, model.head.vocab_size, model.device)

    def decode(self, sequences: Sequence[EngineSequence]) -> Iterator[list[EngineSequence]]:
        """Decode until the reserved blocks are used or enough rows finish. Yields sequences as they finish."""
        build_state = partial(
            DecodeState.build,
            step_count=self.max_decode_steps,
            vocab_size=self.model.head.vocab_size,
            device=self.model.device,
        )
        block_tables = [sequence.block_table for sequence in sequences]
        if self.features.paged_attention:
            _table_storage, addresses = upload_block_tables(block_tables, self.model.device)
            state = build_state(sequences, addresses, get_bucket_size(len(sequences)))
            state, run_step = (
                self.graphs.load_state(state) if self.graphs else (state, partial(self.run_paged_step, state))
            )
            yield from self._run_steps(sequences, state, run_step)
        else:
            backend = GatheredDecodeAttention(self.cache, block_tables, [row.cached_count for row in sequences])
            sequences = [sequences[index] for index in backend.row_order]
            state = build_state(sequences, NO_BLOCKS, len(sequences))
            yield from self._run_steps(sequences, state, partial(self._run_step, state, backend))
            backend.flush()

    def _run_steps(
        self, sequences: Sequence[EngineSequence], state: DecodeState, run_step: Callable[[], None]
    ) -> Iterator[list[EngineSequence]]:
        active_rows = np.arange(len(sequences))
        steps_left = max(len(sequence.block_table) - sequence.cached_count for sequence in sequences)
        while len(active_rows):
            stopped_rows = active_rows[:0]
            with self.packed_linears.substitute():
                while not len(stopped_rows):
                    for _ in range(step_count := min(steps_left, STEPS_PER_POLL[self.model.device.type])):
                        run_step()
                    steps_left -= step_count
                    is_active = state.lengths.cpu().numpy()[active_rows] > 0
                    active_rows, stopped_rows = active_rows[is_active], active_rows[~is_active]
            if len(active_rows) <= MIN_ACTIVE_FRACTION * len(sequences):
                active_rows, stopped_rows = active_rows[:0], np.concatenate([stopped_rows, active_rows])
            counts, ids, logprobs = (
                t.cpu().numpy() for t in (state.step_counts, state.output_ids, state.output_logprobs)
            )
            require_finite(logprobs[np.arange(logprobs.shape[1]) < counts[:, None]])
            for row in stopped_rows.tolist():
                sequences[row].append_sampled_tokens(
                    ids[row, : counts[row]].tolist(), logprobs[row, : counts[row]].tolist()
                )
            yield [sequences[row] for row in stopped_rows.tolist() if sequences[row].finish_reason]

    def run_paged_step(self, state: DecodeState) -> None:
        self._run_step(state, PagedDecodeAttention(self.cache, state.table_addresses, state.lengths))

    def _run_step(self, state: DecodeState, backend: DecodeAttention) -> None:
        """Generate one token for every active row. It reads nothing back to the host."""
        logits = self.model.head.compute_logits(self._run_model(state.token_ids, state.compute_positions(), backend))
        invert = _invert_cdf_compiled if self.features.compiled_layers else invert_cdf
        state.record_tokens(*sample_tokens(logits, state.sampling, state.step, invert))
        backend.end_step()

    def _run_model(self, token_ids: np.ndarray | Tensor, positions: Tensor, backend: AttentionBackend) -> Tensor:
        if not self.features.compiled_layers or len(token_ids) == 1:  # a size of 1 would compile another graph
            return self.model.run_packed(token_ids, positions, backend)
        with OpaqueAttention(backend, self.model.layer_specs) as opaque_backend:
            return self.model.run_packed(token_ids, positions, opaque_backend)


def _invert_cdf_compiled(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    for tensor in tensors:
        mark_dynamic(tensor, 0)
    return _get_compiled_invert_cdf()(*tensors)


@cache
def _get_compiled_invert_cdf() -> Callable[..., tuple[Tensor, Tensor]]:
    return compile_function(invert_cdf)
