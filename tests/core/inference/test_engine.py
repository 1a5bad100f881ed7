import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from transformers import TopKLogitsWarper, TopPLogitsWarper

import tiny
from tenfold.inference.factory import create_engine
from tenfold.modeling.attention import length_buckets
from tenfold.modeling.cpu import packed_linear
from tenfold.modeling.loading import load_frozen_model
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import Request, SamplingParams
from tenfold.types.training import TrainConfig

pytestmark = pytest.mark.usefixtures("device")
MANY_ENDS = tuple(range(12))  # so that replies end at many lengths


def start_engine(directory, training=None, precision=Precision.fp32, **options):
    engine = create_engine(TrainWorker(ModelConfig(directory, precision), training).model, **options)
    engine.wake_up()
    return engine


def create_requests(params, seed=0, count=12):
    return [Request(row.prompt, params, index) for index, row in enumerate(tiny.create_random_samples(seed, count))]


def assert_logprobs_match(model, requests, completions, tolerance=3e-4):
    for request, completion in zip(requests, completions, strict=True):
        expected, _ = tiny.compute_stock_logprobs(model, TrainingSample(request.prompt, completion.ids, request.params))
        np.testing.assert_allclose(completion.logprobs, expected.detach(), atol=tolerance)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_sampling_matches_generate(tiny_model, architecture):
    model = tiny.load_stock_model(tiny_model(architecture))
    requests = create_requests(SamplingParams(temperature=0, max_tokens=40, end_ids=(0, 1, 2)), count=6)
    completions = start_engine(tiny_model(architecture)).generate(requests)
    for request, completion in zip(requests, completions, strict=True):
        ids = torch.tensor([request.prompt])
        expected = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=40,
            eos_token_id=[0, 1, 2],
        )
        assert completion.ids == expected[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_sampled_logprobs_match_model_at_temperature(tiny_model, architecture):
    requests = create_requests(
        SamplingParams(temperature=0.7, min_tokens=3, max_tokens=45, end_ids=MANY_ENDS), count=20
    )
    completions = start_engine(tiny_model(architecture), max_sequences=9).generate(requests)
    assert_logprobs_match(tiny.load_stock_model(tiny_model(architecture)), requests, completions)
    for completion in completions:
        assert not set(completion.ids[:-1]) & set(MANY_ENDS) and len(completion.ids) > 3
        assert completion.finish_reason == ("end" if completion.ids[-1] in MANY_ENDS else "length")
    assert len({completion.ids[-1] for completion in completions if completion.finish_reason == "end"}) > 1


@pytest.mark.parametrize("options", [{"max_sequences": 1}, {"max_sequences": 5}, {"cache_gb": 6e-5}], ids=str)
def test_completion_depends_on_seed_not_batch(tiny_model, options):
    requests = create_requests(SamplingParams(max_tokens=40, end_ids=MANY_ENDS))
    expected = [completion.ids for completion in start_engine(tiny_model()).generate(requests)]
    assert len(set(map(tuple, expected))) == len(requests)
    assert [completion.ids for completion in start_engine(tiny_model(), **options).generate(requests)] == expected


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_different_lengths_are_decoded_in_buckets(tiny_model, architecture, monkeypatch, device):
    monkeypatch.setitem(length_buckets.BUCKET_COST, device, 1600)
    prompts = [[(7 * at + length) % 200 for at in range(length)] for length in (3, 4, 40, 41, 42, 200)]
    requests = [
        Request(prompt, SamplingParams(max_tokens=40, end_ids=MANY_ENDS), seed)
        for prompt in prompts
        for seed in range(3)
    ]
    actual = length_buckets.split_into_buckets([request.prompt for request in requests], device, key_width=16)
    assert [sorted(bucket.rows) for bucket in actual] == [list(range(6)), list(range(6, 15)), [15, 16, 17]]
    completions = start_engine(tiny_model(architecture)).generate(requests)
    assert_logprobs_match(tiny.load_stock_model(tiny_model(architecture)), requests, completions)


def test_shared_and_cached_prefixes_are_computed_once(tiny_model):
    engine, params = start_engine(tiny_model()), SamplingParams(max_tokens=5)
    computed = []
    embeddings = engine.model.hf_model.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, inputs, output: computed.append(inputs[0].numel()))
    first = [Request(list(range(100)), params, seed) for seed in range(8)]
    replies = engine.generate(first)
    assert sum(computed) == 100 + 8 * 4
    computed.clear()
    second = [Request(list(range(100)) + reply.ids + [3, 4], params, 9) for reply in replies]
    completions = engine.generate(second)
    assert sum(computed) == 8 * (1 + 2 + 4)
    assert_logprobs_match(tiny.load_stock_model(tiny_model()), second, completions)


def test_choices_are_sampled_with_renormalized_probabilities(tiny_model):
    params = SamplingParams(choices=((7,), (8, 9), (8, 10, 11), (20,)), max_tokens=1)
    completions = start_engine(tiny_model()).generate([Request([5, 6], params, seed) for seed in range(1500)])
    counts, model = (
        Counter(tuple(completion.ids) for completion in completions),
        tiny.load_stock_model(tiny_model()),
    )
    probs = [
        tiny.compute_stock_logprobs(model, TrainingSample([5, 6], list(c), params))[0].sum().exp().item()
        for c in params.choices
    ]
    assert set(counts) == set(params.choices)
    assert chisquare([counts[c] for c in params.choices], np.array(probs) / sum(probs) * 1500).pvalue > 0.01


def test_tokens_are_sampled_with_model_probabilities(tmp_path):
    directory = tiny.save_model(tmp_path, vocab_size=384)  # in three blocks
    completions = start_engine(directory).generate(
        [Request([5, 6], SamplingParams(max_tokens=1), seed) for seed in range(6000)]
    )
    probs = tiny.load_stock_model(directory)(torch.tensor([[5, 6]])).logits[0, -1].double().softmax(0).detach().numpy()
    counts = np.bincount([completion.ids[0] for completion in completions], minlength=384)
    assert chisquare(counts, probs * 6000).pvalue > 0.01


def test_top_k_and_top_p_match_transformers(tiny_model):
    logits = tiny.load_stock_model(tiny_model())(torch.tensor([[5, 6]])).logits[:, -1].detach()
    expected = TopPLogitsWarper(0.6)(None, TopKLogitsWarper(10)(None, logits)).log_softmax(-1)[0]
    params = SamplingParams(top_k=10, top_p=0.6, max_tokens=1)
    completions = start_engine(tiny_model()).generate([Request([5, 6], params, seed) for seed in range(300)])
    actual = {completion.ids[0]: completion.logprobs[0] for completion in completions}
    assert actual == pytest.approx({int(i): float(expected[i]) for i in expected.isfinite().nonzero()}, abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_checkpoint_sampling_defaults_are_ignored(tiny_model, tmp_path, architecture):
    directory = tiny.save_model(tmp_path, architecture)
    defaults = {"do_sample": True, "top_k": 1, "temperature": 0.01, "repetition_penalty": 9.0}
    (Path(directory) / "generation_config.json").write_text(json.dumps(defaults))
    requests = create_requests(SamplingParams(max_tokens=10), count=3)
    assert start_engine(directory).generate(requests) == start_engine(tiny_model(architecture)).generate(requests)


@pytest.mark.parametrize("precision", [Precision.fp32, Precision.bf16])
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_engine_matches_trainer_after_update(tmp_path, lora_rank, precision, architecture):
    directory = tiny.save_model(tmp_path, architecture, hidden_size=128, intermediate_size=128, initializer_range=0.05)
    worker = TrainWorker(ModelConfig(directory, precision), TrainConfig(lora_rank=lora_rank, lr=3e-3))
    engine, requests = create_engine(worker.model), create_requests(SamplingParams(max_tokens=6))

    def sample():
        engine.wake_up()
        completions = engine.generate(requests)
        engine.sleep()
        samples = [TrainingSample(r.prompt, c.ids, r.params) for r, c in zip(requests, completions, strict=True)]
        return samples, np.hstack([completion.logprobs for completion in completions])

    worker.train_step(sample()[0], lambda samples, logprobs, entropy: -logprobs.sum())
    samples, sampled = sample()
    assert np.abs(sampled - np.hstack(worker.compute_logprobs(samples))[0]).max() < (
        1e-4 if precision == "fp32" else 0.05
    )
    assert (
        np.abs(sampled - np.hstack(TrainWorker(ModelConfig(directory, precision)).compute_logprobs(samples))[0]).max()
        > 0.2
    )


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.bfloat16])
def test_packed_copies_are_exact_and_stay_within_their_budget(tmp_path, monkeypatch, lora_rank, stored_dtype):
    directory = tiny.save_model(
        tmp_path / "base", "qwen2", hidden_size=256, intermediate_size=128, initializer_range=0.05
    )
    model = tiny.load_stock_model(directory)
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * name.endswith("bias")
    model.to(stored_dtype).save_pretrained(directory)
    model = tiny.load_stock_model(directory).float()
    size = sum(weight.nbytes for weight in model.parameters())
    if lora_rank:
        config = LoraConfig(r=lora_rank, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = get_peft_model(model, config)
        model.save_pretrained(directory := tmp_path / "adapter")
    monkeypatch.setattr(packed_linear, "get_memory_limit", lambda _: 1.5 * size)
    engine, requests = start_engine(str(directory), cache_gb=0.1), create_requests(SamplingParams(max_tokens=6))
    assert_logprobs_match(model, requests, engine.generate(requests), tolerance=5e-5)
    if groups := engine.runner.packed_linears.groups:
        half_products = engine.runner.packed_linears._half_products
        half_bytes = sum(
            group.weight_bytes / 2 for group, product in zip(groups, half_products, strict=True) if product
        )
        assert bool(half_bytes) == (stored_dtype == torch.bfloat16) and half_bytes <= 0.3 * size


def test_completion_can_fill_last_position(tiny_model):
    requests = [
        Request([5] * 510, SamplingParams(max_tokens=2), 0),
        *create_requests(SamplingParams(max_tokens=20), count=9),
    ]
    completions = start_engine(tiny_model("gpt2")).generate(requests)
    assert_logprobs_match(tiny.load_stock_model(tiny_model("gpt2")), requests, completions)


def test_step_returns_a_short_completion_before_the_long_ones_finish(tiny_model):
    engine = start_engine(tiny_model())
    for seed in range(20):
        engine.add_request(seed, Request([5, 6], SamplingParams(max_tokens=200 if seed else 3), seed))

    def step_until_finished():
        return next(list(finished) for finished in iter(engine.step, None) if finished)

    assert step_until_finished() == [0]
    assert all(len(sequence.ids) < 200 for sequence in engine.scheduler.running)
    engine.add_request(99, Request([7], SamplingParams(max_tokens=2), 0))
    assert step_until_finished() == [99] and engine.has_unfinished_requests()


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_preemption_and_chunked_prefill_change_no_token(tiny_model, architecture):
    model = load_frozen_model(ModelConfig(tiny_model(architecture), Precision.fp32))
    engine = create_engine(model)
    engine.config = replace(engine.config, max_prefill_tokens=7, max_decode_steps=4)
    engine.wake_up(block_count=130)
    for pool in (pool for layer in engine.runner.cache.layers for pool in layer):
        pool.fill_(torch.nan)  # as uninitialised memory can be
    requests = [Request([3, 4] * 9 + [seed // 2], SamplingParams(max_tokens=40), seed) for seed in range(5)]
    stock_model = tiny.load_stock_model(tiny_model(architecture))
    for request, completion in zip(requests, engine.generate(requests), strict=True):
        assert completion.ids == tiny.sample_with_stock_model(stock_model, request)[0]
    assert engine.scheduler.preemption_count


def test_cache_size_follows_the_available_memory(tiny_model, monkeypatch):
    model, block_counts = load_frozen_model(ModelConfig(tiny_model(), Precision.fp32)), []
    for available_bytes in (2**20, 2**22):
        monkeypatch.setattr("tenfold.inference.engine.get_available_memory", lambda _, value=available_bytes: value)
        engine = create_engine(model)
        engine.wake_up()
        block_counts.append(engine.scheduler.blocks.block_count)
        assert 0 < sum(pool.nbytes for layer in engine.runner.cache.layers for pool in layer) < available_bytes
    assert block_counts[1] > 2 * block_counts[0]
