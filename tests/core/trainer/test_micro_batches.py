"""The order of micro-batches. Run this file to print the simulated utilization of 8 ranks."""

import numpy as np
import pytest

import tiny
from tenfold.modeling import fsdp
from tenfold.modeling.language_model import ForwardPath
from tenfold.trainer.micro_batches import sort_micro_batches, split_micro_batches
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.prefix_tree import PrefixTree, partition_by_prefix


def simulate_utilization(seed, prompt_count, token_budget, rank_count=8, group_size=8):
    """Return the computed fraction of the ranks' time, unsorted and sorted, if a pass takes its largest token count.

    Prompts have 100 to 300 tokens. Response lengths are log-normal with median 2,000, and at most 8,192.
    """
    rng, sequences = np.random.default_rng(seed), []
    for _ in range(prompt_count):
        prompt = rng.integers(1000, size=rng.integers(100, 300)).tolist()
        lengths = rng.lognormal(np.log(2000) + rng.normal(0, 0.6), 0.6, group_size).clip(1, 8192).astype(int)
        sequences += [prompt + rng.integers(1000, size=length).tolist() for length in lengths]
    costs = np.zeros((2, rank_count, len(sequences)))
    for rank, indices in enumerate(partition_by_prefix(sequences, rank_count)):
        shard = [sequences[index] for index in indices]
        batches = split_micro_batches(shard, token_budget, ForwardPath.flex)
        for variant, order in enumerate((batches, sort_micro_batches(batches, shard, ForwardPath.flex))):
            costs[variant, rank, : len(order)] = [
                len(PrefixTree([shard[index] for index in batch]).tokens) for batch in order
            ]
    return costs.mean(axis=1).sum(axis=1) / costs.max(axis=1).sum(axis=1)


def test_sorting_raises_simulated_utilization():
    before, after = simulate_utilization(seed=0, prompt_count=16, token_budget=4096)
    assert after > before + 0.1


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_only_sharded_workers_sort_micro_batches(tiny_model, monkeypatch, share_prefixes):
    worker = TrainWorker(ModelConfig(tiny_model(), Precision.fp32, share_prefixes=share_prefixes))
    worker.micro_tokens, samples, token_counts = 60, tiny.create_random_samples(0, count=20), []
    embeddings = worker.model.hf_model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel()))
    expected = worker.compute_logprobs(samples)
    unsorted_counts = token_counts.copy()
    token_counts.clear()
    monkeypatch.setattr(fsdp, "is_sharded", lambda: True)
    monkeypatch.setattr(fsdp, "all_reduce_scalar", lambda value, _: value)
    np.testing.assert_array_equal(np.hstack(worker.compute_logprobs(samples)), np.hstack(expected))
    assert token_counts == sorted(unsorted_counts, reverse=True) != unsorted_counts


if __name__ == "__main__":
    for prompt_count, token_budget in [(16, 1024), (64, 1024), (64, 4096), (64, 8192), (64, 16384)]:
        before, after = np.mean([simulate_utilization(seed, prompt_count, token_budget) for seed in range(5)], axis=0)
        print(f"{prompt_count} prompts, train.micro_tokens={token_budget}: {before:.0%} unsorted, {after:.0%} sorted")
