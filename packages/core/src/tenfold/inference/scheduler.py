"""Continuous batching: decides which sequences the next pass prefills or decodes. It holds no tensors."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tenfold.inference.block_manager import BlockManager
from tenfold.inference.sequence import EngineSequence
from tenfold.utils.errors import TenfoldError

# Admission reserves half of a sequence's remaining tokens, up to this many. Preemption handles longer completions.
MAX_RESERVED_TOKENS = 256


@dataclass(frozen=True)
class SchedulerConfig:
    """The limits on a scheduled batch."""

    max_sequences: int  # running at once
    max_prefill_tokens: int  # in one pass; a longer prompt is prefilled in chunks
    max_decode_steps: int  # between two scheduling decisions


class PrefillChunk(NamedTuple):
    """Tokens `start` to `end` of a sequence. It is empty if the sequence equals that of the chunk before it."""

    sequence: EngineSequence
    start: int
    end: int
    is_last: bool  # whether the pass samples the sequence's next token


class PrefillBatch(NamedTuple):
    """The prompt chunks of one forward pass."""

    chunks: list[PrefillChunk]


class DecodeBatch(NamedTuple):
    """Each sequence has blocks reserved for the tokens that it may generate in this batch."""

    sequences: list[EngineSequence]


class Scheduler:
    """Call `schedule`, run the batch, and pass it to `update`. Prefill has priority over decode."""

    def __init__(self, config: SchedulerConfig, blocks: BlockManager) -> None:
        self.config, self.blocks = config, blocks
        self.waiting: deque[EngineSequence] = deque()  # these hold no blocks
        self.running: list[EngineSequence] = []  # in order of admission; only the last can be partly prefilled
        self.preemption_count = 0

    def add_sequence(self, sequence: EngineSequence) -> None:
        self.waiting.append(sequence)

    def has_sequences(self) -> bool:
        return bool(self.waiting or self.running)

    def schedule(self) -> PrefillBatch | DecodeBatch:
        chunks = self._schedule_prefill()
        return PrefillBatch(chunks) if chunks else DecodeBatch(self._schedule_decode())

    def update(self, batch: PrefillBatch | DecodeBatch) -> None:
        """Release the blocks that the batch's sequences no longer need."""
        if isinstance(batch, PrefillBatch):
            sampled = [chunk.sequence for chunk in batch.chunks if chunk.is_last]
        else:
            sampled = batch.sequences
            for sequence in sampled:
                sequence.cached_count = sequence.length - 1
                self.blocks.release(sequence.block_table[sequence.cached_count :])
                sequence.block_table = sequence.block_table[: sequence.cached_count]
        # The forced tokens between two decisions of a choice take one prefill pass, so such a sequence is requeued.
        leaving = [sequence for sequence in sampled if sequence.finish_reason or sequence.params.choices]
        for sequence in sampled:
            sequence.is_decoding = True
        for sequence in leaving:
            self._release_sequence(sequence)
        self.running = [sequence for sequence in self.running if len(sequence.block_table)]
        requeued = (sequence for sequence in leaving if not sequence.finish_reason)
        self.waiting.extendleft(sorted(requeued, key=lambda sequence: sequence.token_ids, reverse=True))

    def _schedule_prefill(self) -> list[PrefillChunk]:
        chunks, token_budget = [], self.config.max_prefill_tokens
        if self.running and not self.running[-1].is_decoding:
            chunks.append(self._take_chunk(self.running[-1], token_budget))
            token_budget -= chunks[-1].end - chunks[-1].start
        reserved_count = sum(map(self._count_reserved_blocks, self.running)) if self.waiting else 0
        while self.waiting and len(self.running) < self.config.max_sequences:
            sequence = self.waiting[0]
            reserved_count += self._count_reserved_blocks(sequence)
            if chunks and chunks[-1].is_last and chunks[-1].sequence.token_ids == sequence.token_ids:
                if reserved_count > self.blocks.available_count:
                    break
                sequence.block_table, sequence.cached_count = chunks[-1].sequence.block_table, sequence.length
                self.blocks.acquire(sequence.block_table)
            elif not (token_budget and self._allocate_prompt(sequence, reserved_count if self.running else 0)):
                break
            self.running.append(self.waiting.popleft())
            chunks.append(self._take_chunk(sequence, token_budget))
            token_budget -= chunks[-1].end - chunks[-1].start
        if not self.running:
            raise self._create_capacity_error(self.waiting[0])
        return chunks

    def _count_reserved_blocks(self, sequence: EngineSequence) -> int:
        """At least one decode batch's worth, so that an admission does not cause a preemption at once."""
        remaining = 0 if sequence.params.choices else sequence.remaining_tokens
        return min(remaining, max(self.config.max_decode_steps + 1, min(remaining // 2, MAX_RESERVED_TOKENS)))

    def _allocate_prompt(self, sequence: EngineSequence, reserved_count: int) -> bool:
        # The last token is always computed, because the cache holds no hidden states.
        cached = self.blocks.match_prefix(np.array(sequence.token_ids[:-1], dtype=np.int64))
        new_count = sequence.length - len(cached)
        if self.blocks.count_unheld(cached) + new_count + reserved_count > self.blocks.available_count:
            return False
        self.blocks.acquire(cached)
        sequence.block_table = np.concatenate([cached, self.blocks.allocate(new_count)])
        sequence.cached_count = len(cached)
        return True

    def _take_chunk(self, sequence: EngineSequence, token_budget: int) -> PrefillChunk:
        start, sequence.cached_count = sequence.cached_count, min(sequence.length, sequence.cached_count + token_budget)
        if sequence.cached_count > start:
            # Later chunks of this batch can match it already: a layer writes all new keys before it reads any.
            self._cache_prefix(sequence)
        return PrefillChunk(sequence, start, sequence.cached_count, sequence.cached_count == sequence.length)

    def _schedule_decode(self) -> list[EngineSequence]:
        counts = [min(self.config.max_decode_steps, sequence.remaining_tokens) for sequence in self.running]
        while len(counts) > 1 and sum(counts) > self.blocks.available_count:
            counts.pop()
            self._release_sequence(preempted := self.running.pop())  # the newest has the least to recompute
            self.waiting.appendleft(preempted)
            self.preemption_count += 1
        if not self.blocks.available_count:
            raise self._create_capacity_error(self.running[0])
        counts[0] = min(counts[0], self.blocks.available_count)
        new_blocks = np.split(self.blocks.allocate(sum(counts)), np.cumsum(counts[:-1], dtype=int))
        for sequence, blocks in zip(self.running, new_blocks, strict=True):
            sequence.block_table = np.concatenate([sequence.block_table, blocks])
        return list(self.running)

    def _cache_prefix(self, sequence: EngineSequence) -> None:
        token_ids = np.array(sequence.token_ids[: sequence.cached_count], dtype=np.int64)
        self.blocks.insert_prefix(token_ids, sequence.block_table[: sequence.cached_count])

    def _release_sequence(self, sequence: EngineSequence) -> None:
        """Its tokens stay cached until they are evicted, for its next turn or its resumption."""
        if len(sequence.ids) > 1 and not sequence.params.choices:  # otherwise `_take_chunk` has cached them all
            self._cache_prefix(sequence)
        self.blocks.release(sequence.block_table)
        sequence.reset_cache_state()

    def _create_capacity_error(self, sequence: EngineSequence) -> TenfoldError:
        return TenfoldError(
            f"A sequence of {sequence.length} tokens does not fit in the KV cache of {self.blocks.block_count} tokens. "
            "Raise sampler.cache_gb, or lower sampling.max_tokens."
        )
