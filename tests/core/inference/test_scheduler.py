"""The scheduler and the block manager against a simulated cache, in which a block holds the prefix that wrote it."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenfold.inference.block_manager import BlockManager
from tenfold.inference.scheduler import PrefillBatch, Scheduler, SchedulerConfig
from tenfold.inference.sequence import EngineSequence
from tenfold.types.sampling import Request, SamplingParams
from tenfold.utils.errors import TenfoldError

END = 0
CHOICES = ((1, 1), (1, 2, 3, 1), (1, 2, 3, 2), (3,))


def predict_token(sequence):
    """A deterministic model with a small vocabulary, so that completions share prefixes too."""
    allowed = sequence.params.get_allowed_tokens(sequence.ids) or (END, *[1, 2] * 8)
    return random.Random(str((sequence.request.seed, sequence.token_ids))).choice(allowed)


def generate_alone(request):
    sequence = EngineSequence(0, request)
    while not sequence.finish_reason:
        sequence.append_sampled_tokens([predict_token(sequence)], [0.0])
    return sequence.ids


class Simulator:
    def __init__(self, config, block_count):
        self.scheduler = Scheduler(config, BlockManager(block_count))
        self.contents, self.computed_count = {}, 0

    def write(self, sequence, position):
        block = sequence.block_table[position]
        holders = [row for row in self.scheduler.running if block in row.block_table]
        prefix = sequence.token_ids[: position + 1]
        assert all(row.token_ids[: position + 1] == prefix for row in holders)
        self.contents[block] = prefix
        self.computed_count += 1

    def read(self, sequence, length):
        for position in range(length):
            assert self.contents[sequence.block_table[position]] == sequence.token_ids[: position + 1]

    def step(self, max_decode_steps=100):
        config, batch = self.scheduler.config, self.scheduler.schedule()
        self.assert_references_are_exact()
        assert len(self.scheduler.running) <= config.max_sequences
        if isinstance(batch, PrefillBatch):
            assert 0 < sum(chunk.end - chunk.start for chunk in batch.chunks) <= config.max_prefill_tokens
            for sequence, start, end, _ in batch.chunks:
                for position in range(start, end):
                    self.write(sequence, position)
            for sequence, _, end, is_last in batch.chunks:
                self.read(sequence, end)
                if is_last:
                    sequence.append_sampled_tokens([predict_token(sequence)], [0.0])
        else:
            for sequence in batch.sequences:
                new_blocks = sequence.block_table[sequence.cached_count :]
                assert len(new_blocks) and (self.scheduler.blocks.sequence_refs[new_blocks] == 1).all()
                assert not self.scheduler.blocks.prefix_refs[new_blocks].any()
                for _ in range(min(max_decode_steps, len(new_blocks))):
                    if not sequence.finish_reason:
                        self.write(sequence, sequence.length - 1)
                        self.read(sequence, sequence.length)
                        sequence.append_sampled_tokens([predict_token(sequence)], [0.0])
        self.scheduler.update(batch)
        self.assert_references_are_exact()

    def assert_references_are_exact(self):
        blocks = self.scheduler.blocks

        def count_references(tables):
            return np.bincount(np.concatenate([np.empty(0, int), *tables]), minlength=blocks.block_count)

        held = count_references(sequence.block_table for sequence in self.scheduler.running)
        cached = count_references(blocks._tables_by_prefix.values())
        assert (blocks.sequence_refs == held).all() and (blocks.prefix_refs == cached).all()
        assert blocks.available_count == (held == 0).sum()
        assert sorted(blocks._free_blocks[: blocks.free_count]) == np.flatnonzero(held + cached == 0).tolist()
        assert not any(len(sequence.block_table) for sequence in self.scheduler.waiting)

    def run(self, requests):
        sequences = [EngineSequence(index, request) for index, request in enumerate(requests)]
        for sequence in sequences:
            self.scheduler.add_sequence(sequence)
        while self.scheduler.has_sequences():
            self.step()
        return [sequence.ids for sequence in sequences]


requests = st.builds(
    Request,
    prompt=st.builds(
        list.__add__, st.sampled_from([[1], [1] * 9, [2, 1] * 4]), st.lists(st.integers(1, 2), max_size=3)
    ),
    params=st.builds(
        SamplingParams,
        max_tokens=st.integers(1, 30),
        end_ids=st.sampled_from([(), (END,)]),
        choices=st.sampled_from([(), (), CHOICES]),
    ),
    seed=st.integers(0, 2),
)
configs = st.builds(SchedulerConfig, st.integers(1, 8), st.integers(1, 20), st.integers(1, 6))


def test_no_block_leaks_or_is_shared_wrongly_under_preemption():
    preemption_counts = []

    @settings(max_examples=200)
    @given(
        configs,
        st.integers(42, 70),
        st.lists(st.tuples(requests, st.integers(0, 2)), min_size=6, max_size=14),
        st.integers(1, 6),
    )
    def check_property(config, block_count, arrivals, max_decode_steps):
        simulator, sequences = Simulator(config, block_count), []
        for request, steps_after_arrival in arrivals:
            sequences.append(EngineSequence(len(sequences), request))
            simulator.scheduler.add_sequence(sequences[-1])
            for _ in range(steps_after_arrival):
                if simulator.scheduler.has_sequences():
                    simulator.step(max_decode_steps)
        while simulator.scheduler.has_sequences():
            simulator.step(max_decode_steps)
        assert [sequence.ids for sequence in sequences] == [generate_alone(request) for request, _ in arrivals]
        assert sorted(simulator.scheduler.blocks.allocate(block_count)) == list(range(block_count))
        preemption_counts.append(simulator.scheduler.preemption_count)

    check_property()
    assert np.count_nonzero(preemption_counts) >= 20


def test_chunked_prefill_computes_a_groups_long_prompt_once():
    simulator = Simulator(SchedulerConfig(8, max_prefill_tokens=16, max_decode_steps=4), 400)
    simulator.run([Request([1, 2] * 50, SamplingParams(max_tokens=3), seed) for seed in range(8)])
    assert simulator.computed_count == 100 + 8 * 2


def test_admission_does_not_assume_the_maximum_length():
    simulator = Simulator(SchedulerConfig(8, 100, 4), 3000)
    for seed in range(8):
        simulator.scheduler.add_sequence(EngineSequence(seed, Request([seed], SamplingParams(max_tokens=2000), seed)))
    simulator.step()
    assert len(simulator.scheduler.running) == 8


@pytest.mark.parametrize(("prompt_length", "max_tokens"), [(21, 1), (10, 12)])
def test_sequence_larger_than_the_cache_names_the_key(prompt_length, max_tokens):
    with pytest.raises(TenfoldError, match=r"21 tokens does not fit.*20 tokens.*sampler\.cache_gb"):
        Simulator(SchedulerConfig(8, 100, 4), 20).run(
            [Request([1] * prompt_length, SamplingParams(max_tokens=max_tokens), 0)]
        )
