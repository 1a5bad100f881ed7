import itertools

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import tiny
from tenfold.modeling import export, fused_logprobs, lm_head
from tenfold.modeling.attention import blockwise
from tenfold.modeling.cpu import attention as cpu_attention
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams
from tenfold.types.training import TrainConfig
from tenfold.utils.errors import TenfoldError

pytestmark = pytest.mark.usefixtures("device")


def create_worker(directory, precision=Precision.fp32, share_prefixes=True, **training):
    return TrainWorker(
        ModelConfig(directory, precision, share_prefixes=share_prefixes), TrainConfig(**{"lora_rank": 0} | training)
    )


def compute_loss(samples, logprobs, entropy):
    """Not linear, so that a token's terms cannot be merged without changing the result."""
    return (logprobs / 4).exp().sum() + 0.3 * entropy.sum()


def get_gradients(worker, samples):
    worker.compute_gradients(samples, compute_loss)
    actual = {name: master.grad.cpu() for name, master in worker.optimizer.masters.items()}
    worker.optimizer.zero_grad()
    return actual


def assert_scores_match(scores, model, samples, tolerance=2e-4):
    for row, actual in zip(samples, scores, strict=True):
        expected = torch.stack(tiny.compute_stock_logprobs(model, row)).detach()
        np.testing.assert_allclose(np.stack(actual), expected, atol=tolerance)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_logprobs_and_gradients_match_separate_samples(tiny_model, architecture, monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_SIZE", {"cpu": 16, "cuda": 16})
    monkeypatch.setattr(lm_head, "CHUNK_LOGITS", dict.fromkeys(["cpu", "cuda"], 20 * tiny.VOCAB_SIZE))
    monkeypatch.setattr(fused_logprobs, "SLICE_LOGITS", dict.fromkeys(["cpu", "cuda"], 7 * tiny.VOCAB_SIZE))
    monkeypatch.setattr(cpu_attention, "MAX_SAVED_KEYS", 16)
    worker, model = create_worker(tiny_model(architecture)), tiny.load_stock_model(tiny_model(architecture))
    assert (worker.get_description()["padded_fallback_reason"] is None) == (architecture in tiny.TREE_ARCHITECTURES)
    for seed in range(3):
        samples = tiny.create_random_samples(seed)
        assert_scores_match(worker.compute_logprobs(samples), model, samples)
        model.zero_grad()
        sum(compute_loss([row], *tiny.compute_stock_logprobs(model, row)) for row in samples).backward()
        expected = {name: parameter.grad for name, parameter in model.named_parameters()}
        torch.testing.assert_close(get_gradients(worker, samples), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(
    "change",
    [{"micro_tokens": 1}, {"micro_tokens": 60}, {"gradient_checkpointing": True}, {"share_prefixes": False}],
    ids=str,
)
def test_gradient_is_independent_of_compute_path(tiny_model, change, lora_rank):
    samples = tiny.create_random_samples(7)
    expected = get_gradients(create_worker(tiny_model(), lora_rank=lora_rank), samples)
    actual = get_gradients(create_worker(tiny_model(), lora_rank=lora_rank, **change), samples)
    assert any(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("max_scores", [0, 2**24], ids=["fused attention", "products"])
def test_bf16_gradients_are_close_to_fp32(tiny_model, monkeypatch, max_scores):
    monkeypatch.setattr(cpu_attention, "MAX_SCORES", max_scores)
    samples, directory = tiny.create_random_samples(5), tiny_model("qwen3")
    actual = get_gradients(create_worker(directory, Precision.bf16), samples)
    for name, expected in get_gradients(create_worker(directory), samples).items():
        assert (actual[name] - expected).norm() < 0.1 * expected.norm(), name


def test_adapter_gradient_matches_peft(tiny_model, tmp_path):
    worker, samples = create_worker(tiny_model("qwen2"), lora_rank=4, lr=1e-2), tiny.create_random_samples(3)
    worker.train_step(samples, compute_loss)
    worker.export_model(tmp_path)
    model = PeftModel.from_pretrained(tiny.load_stock_model(tiny_model("qwen2")), tmp_path, is_trainable=True)
    sum(compute_loss([row], *tiny.compute_stock_logprobs(model, row)) for row in samples).backward()
    expected = {name: value.grad for name, value in model.base_model.model.named_parameters() if value.requires_grad}
    torch.testing.assert_close(get_gradients(worker, samples), expected, atol=2e-3, rtol=1e-3)


def test_head_adapter_applies_to_choices(tiny_model, tmp_path):
    adapter = LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    model = get_peft_model(tiny.load_stock_model(tiny_model("qwen2")), adapter)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    samples = [TrainingSample([5, 6], [7], SamplingParams(choices=((7,), (8,), (9,))))]
    assert_scores_match(
        TrainWorker(ModelConfig(str(tmp_path), Precision.fp32)).compute_logprobs(samples), model, samples
    )


def test_train_steps_match_plain_training_loop(tiny_model):
    worker = create_worker(tiny_model(), lr=1e-3, weight_decay=0.1, warmup_steps=2, max_grad_norm=0.5)
    model, samples = tiny.load_stock_model(tiny_model()), tiny.create_random_samples(1)
    adam = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    for rate in (5e-4, 1e-3, 1e-3):
        adam.param_groups[0]["lr"] = rate
        loss = sum(compute_loss([row], *tiny.compute_stock_logprobs(model, row)) for row in samples)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        adam.step()
        adam.zero_grad()
        result = worker.train_step(samples, compute_loss)
        assert (result.loss, result.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert_scores_match(worker.compute_logprobs(samples), model, samples, 1e-3)


def test_end_token_equal_to_pad_token_is_scored(tiny_model):
    samples = [
        TrainingSample([5, 6], [7, 0], SamplingParams(end_ids=(0,))),
        TrainingSample([5, 6, 7, 8, 9], [0], SamplingParams(end_ids=(0,))),
    ]
    scores = create_worker(tiny_model(), share_prefixes=False).compute_logprobs(samples)
    assert_scores_match(scores, tiny.load_stock_model(tiny_model()), samples)


def test_updates_below_bf16_precision_accumulate(tiny_model):
    worker = create_worker(tiny_model(), Precision.bf16, lr=2e-4)
    weight = worker.model.hf_model.model.norm.weight  # all 1, where bf16 moves in steps of 0.004 or more
    assert weight.dtype == torch.bfloat16
    samples = tiny.create_random_samples(0, count=2)
    worker.train_step(samples, compute_loss)
    assert (weight == 1).all()
    for _ in range(30):
        worker.train_step(samples, compute_loss)
    assert (weight != 1).float().mean() > 0.5


@pytest.mark.parametrize("precision", [Precision.fp32, Precision.bf16])
def test_lora_preserves_base_weights_and_can_be_disabled(tiny_model, precision):
    worker, samples = create_worker(tiny_model(), precision, lora_rank=4, lr=1e-2), tiny.create_random_samples(2)
    frozen = {name: p.clone() for name, p in worker.model.named_parameters() if "lora_" not in name}
    before = worker.compute_logprobs(samples)
    for _ in range(2):
        worker.train_step(samples, compute_loss)
    assert all(torch.equal(worker.model.get_parameter(name), value) for name, value in frozen.items())
    np.testing.assert_array_equal(np.hstack(worker.compute_logprobs(samples, use_adapter=False)), np.hstack(before))
    assert np.abs(np.hstack(worker.compute_logprobs(samples)) - np.hstack(before)).max() > 0.05


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("precision", [Precision.fp32, Precision.bf16])
def test_load_checkpoint_reproduces_next_step(tiny_model, tmp_path, lora_rank, precision, device):
    settings = {"lora_rank": lora_rank, "lr": 1e-2, "warmup_steps": 5}
    first, second = (create_worker(tiny_model(), precision, **settings) for _ in range(2))
    first.train_step(tiny.create_random_samples(0), compute_loss)
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    for worker in (first, second):
        worker.train_step(tiny.create_random_samples(1), compute_loss)
    tolerance = 0 if device == "cpu" else 1e-2  # a GPU adds gradients up in no fixed order
    torch.testing.assert_close(second.optimizer.get_state(), first.optimizer.get_state(), atol=tolerance, rtol=0)
    assert {path.suffix for path in tmp_path.iterdir()} == {".safetensors"}


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_export_loads_in_transformers_peft_and_tenfold(tiny_model, tmp_path, architecture, lora_rank, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 40_000 if architecture == "qwen2" else 2**30)
    directory, samples = tiny_model(architecture), tiny.create_random_samples(3)
    worker = create_worker(directory, lora_rank=lora_rank, lr=1e-2)
    worker.train_step(samples, compute_loss)
    worker.export_model(tmp_path)
    scores = worker.compute_logprobs(samples)
    assert_scores_match(scores, tiny.load_stock_model(tmp_path), samples)
    if lora_rank:
        assert_scores_match(scores, PeftModel.from_pretrained(tiny.load_stock_model(directory), tmp_path), samples)
    again = TrainWorker(ModelConfig(str(tmp_path), Precision.fp32)).compute_logprobs(samples)
    np.testing.assert_allclose(np.hstack(again), np.hstack(scores), atol=1e-5)


def test_non_finite_loss_leaves_weights_unchanged(tiny_model):
    worker, samples = create_worker(tiny_model()), tiny.create_random_samples(0)
    before = np.hstack(worker.compute_logprobs(samples))
    with pytest.raises(TenfoldError, match="not finite"):
        worker.train_step(samples, lambda samples, logprobs, entropy: logprobs.sum() * torch.nan)
    np.testing.assert_array_equal(np.hstack(worker.compute_logprobs(samples)), before)


def test_out_of_memory_error_names_config_key(tiny_model):
    with pytest.raises(TenfoldError, match=r"Out of memory.*train\.micro_tokens"):
        create_worker(tiny_model()).train_step(
            tiny.create_random_samples(0), lambda samples, logprobs, _: logprobs.new_empty(2**48)
        )


def test_missing_weights_are_rejected(tmp_path):
    directory = tiny.save_model(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3'))
    with pytest.raises(TenfoldError, match="lack 9 weights"):
        create_worker(directory)


def test_out_of_memory_halves_a_derived_micro_batch_and_keeps_the_gradient(tiny_model, monkeypatch):
    worker, samples = create_worker(tiny_model()), tiny.create_random_samples(0, count=60, max_length=100)
    monkeypatch.setattr("tenfold.trainer.worker.choose_token_budget", lambda *_, **__: 1024)
    expected, call_count = get_gradients(worker, samples), itertools.count()

    def fail_in_second_micro_batch(*arguments):
        if next(call_count) == 1:
            raise torch.OutOfMemoryError
        return compute_loss(*arguments)

    worker.compute_gradients(samples, fail_in_second_micro_batch)
    actual = {name: master.grad.cpu() for name, master in worker.optimizer.masters.items()}
    assert worker.micro_tokens == 512
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=1e-3)
