"""The fastest CUDA paths against plain transformers and peft."""

import numpy as np
import pytest
import torch
from peft import PeftModel

import tiny
from tenfold.inference.factory import create_engine
from tenfold.modeling import lm_head
from tenfold.modeling.language_model import ForwardPath
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import Request, SamplingParams
from tenfold.types.training import TrainConfig


def compute_loss(samples, logprobs, entropy):
    return (logprobs / 4).exp().sum() + 0.3 * entropy.sum()


def load_exported(worker, base_directory, directory):
    worker.export_model(directory)
    if not worker.config.lora_rank:
        return tiny.load_stock_model(directory)
    return PeftModel.from_pretrained(
        tiny.load_stock_model(base_directory), directory, is_trainable=True
    ).base_model.model


def create_requests():
    """A group, a branch of its prompt and unrelated prompts, with every kind of sampling parameter."""
    prompt, end_ids = list(range(20, 90)), tuple(range(40))
    return [
        *(Request(prompt, SamplingParams(0.7, min_tokens=2, max_tokens=7, end_ids=end_ids), seed) for seed in range(3)),
        Request([*prompt[:30], 5, 6], SamplingParams(temperature=0, max_tokens=5), 3),
        Request([7], SamplingParams(choices=((7,), (8, 9), (8, 10, 11))), 4),
        Request([9, 8, 7], SamplingParams(top_k=5, top_p=0.8, max_tokens=4), 5),
    ]


def assert_completions_match(stock_model, requests, completions):
    """Each token is the inverse CDF of the stock model's distribution at the request's own random stream."""
    for request, completion in zip(requests, completions, strict=True):
        expected_ids, expected_logprobs = tiny.sample_with_stock_model(stock_model, request)
        assert completion.ids == expected_ids
        np.testing.assert_allclose(completion.logprobs, expected_logprobs, atol=1e-3)


# `make test-gpu` selects the slow cases too.
@pytest.mark.parametrize(
    ("architecture", "lora_rank"),
    [
        ("gemma3_text", 0),
        ("qwen3", 4),
        *(pytest.param(name, 0, marks=pytest.mark.slow) for name in ("llama", "qwen2", "qwen3")),
        *(pytest.param(name, 4, marks=pytest.mark.slow) for name in ("llama", "qwen2", "gemma3_text")),
    ],
)
def test_training_and_sampling_match_transformers(gpu, model_directory, architecture, lora_rank, tmp_path, monkeypatch):
    monkeypatch.setattr(lm_head, "CHUNK_LOGITS", dict.fromkeys(["cpu", "cuda"], 40 * tiny.VOCAB_SIZE))
    directory, samples, requests = (
        model_directory(architecture),
        tiny.create_random_samples(1, count=10),
        create_requests(),
    )
    config = TrainConfig(lr=1e-2, lora_rank=lora_rank, gradient_checkpointing=architecture == "qwen3")
    worker = TrainWorker(ModelConfig(directory, Precision.fp32), config)
    engine = create_engine(worker.model, cache_gb=0.01)
    assert worker.fallback_messages == engine.fallback_messages == []
    assert worker.model.path == ForwardPath.compiled and engine.runner.features.compiled_layers
    assert engine.runner.features.cuda_graphs == (gpu == "cuda")
    if gpu == "cuda":  # captures the graphs before the update
        engine.wake_up()
        engine.generate(requests)
        engine.sleep()
    graphs = engine.runner.graphs

    worker.train_step(samples, compute_loss)
    stock_model = load_exported(worker, directory, tmp_path)
    _, scores = worker.compute_gradients(samples, compute_loss)
    for sample, actual in zip(samples, scores, strict=True):
        expected = tiny.compute_stock_logprobs(stock_model, sample)
        compute_loss([sample], *expected).backward()
        np.testing.assert_allclose(np.stack(actual), torch.stack(expected).detach(), atol=5e-4)
    actual_gradients = {name: master.grad.cpu() for name, master in worker.optimizer.masters.items()}
    expected_gradients = {name: value.grad for name, value in stock_model.named_parameters() if value.requires_grad}
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=5e-3, rtol=1e-3)

    engine.wake_up()
    assert_completions_match(stock_model, requests, engine.generate(requests))
    assert engine.runner.graphs is graphs


@pytest.mark.cuda
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bf16_sampler_and_trainer_agree_on_long_sequences(tmp_path, lora_rank):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
    directory = tiny.save_model(tmp_path, "gemma3_text", sliding_window=300, **sizes)
    worker = TrainWorker(ModelConfig(directory, Precision.bf16), TrainConfig(lr=1e-3, lora_rank=lora_rank))
    engine = create_engine(worker.model, cache_gb=0.01)  # about 10,000 tokens, so sequences are preempted
    assert worker.fallback_messages == engine.fallback_messages == []
    rng, params = np.random.default_rng(0), SamplingParams(min_tokens=900, max_tokens=900, end_ids=(0,))
    prompts = [rng.integers(2, 250, length).tolist() for length in (3, 130, 700, 1100)]
    requests = [Request(prompt, params, seed) for prompt in prompts for seed in range(8)]
    for _ in range(2):
        engine.wake_up()
        completions = engine.generate(requests)
        assert engine.scheduler.preemption_count
        engine.sleep()
        samples = [
            TrainingSample(request.prompt, c.ids, params) for request, c in zip(requests, completions, strict=True)
        ]
        sampled = np.hstack([completion.logprobs for completion in completions])
        with worker.model.use_reference_path():
            expected = np.hstack(worker.compute_logprobs(samples))[0]
        trained = np.hstack(worker.train_step(samples, compute_loss).scores)[0]
        assert np.abs(sampled - expected).mean() < 0.02 and np.abs(trained - expected).mean() < 0.02


def test_fsdp_matches_an_unsharded_worker(gpu, model_directory, enable_fsdp):
    model, requests = ModelConfig(model_directory("qwen3"), Precision.fp32), create_requests()[3:]
    config = TrainConfig(lr=1e-3, lora_rank=4, gradient_checkpointing=True)

    def train_and_sample():
        worker = TrainWorker(model, config)
        engine, results = create_engine(worker.model, cache_gb=0.01), []
        assert worker.fallback_messages == engine.fallback_messages == []
        for seed in range(2):
            results.append(worker.train_step(tiny.create_random_samples(seed, count=4), compute_loss).grad_norm)
            engine.wake_up()
            results += [logprob for completion in engine.generate(requests) for logprob in completion.logprobs]
            engine.sleep()
        return results

    expected = train_and_sample()
    enable_fsdp()
    assert train_and_sample() == pytest.approx(expected, rel=1e-3, abs=2e-3)
