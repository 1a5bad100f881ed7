"""Adam's settings, LoRA targets, offload and quantization on one worker."""

import asyncio

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

import tiny
from tenfold.inference.factory import create_engine
from tenfold.launch import compose
from tenfold.modeling import quantization
from tenfold.trainer.micro_batches import estimate_activation_bytes
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision, Quantization
from tenfold.types.sampling import Request, SamplingParams
from tenfold.types.training import TrainConfig
from tenfold.utils.errors import TenfoldError

SAMPLES = tiny.create_random_samples(0, count=4)


def sum_logprobs(samples, logprobs, entropy):
    return logprobs.sum()


def compute_stock_logprobs(model):
    return torch.cat([tiny.compute_stock_logprobs(model, sample)[0] for sample in SAMPLES])


def build_experiment(overrides):
    return compose.build_experiment(compose.compose_config(f"experiment=grpo {overrides}".split()))


def test_adam_settings_match_torch(tiny_model):
    config = TrainConfig(lr=1e-2, lora_rank=0, max_grad_norm=1e9, adam_beta1=0.5, adam_beta2=0.7, adam_epsilon=0.1)
    worker, model = TrainWorker(ModelConfig(tiny_model(), Precision.fp32), config), tiny.load_stock_model(tiny_model())
    adam = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.5, 0.7), eps=0.1, weight_decay=0)
    for _ in range(2):
        worker.train_step(SAMPLES, sum_logprobs)
        compute_stock_logprobs(model).sum().backward()
        adam.step()
        adam.zero_grad()
    expected = dict(model.named_parameters())
    torch.testing.assert_close(worker.optimizer.masters, expected, atol=2e-5, rtol=0, check_device=False)


@pytest.mark.parametrize("precision", [Precision.fp32, Precision.bf16])
def test_offloaded_optimizer_gives_same_state(tiny_model, precision, device):
    model, settings = (
        ModelConfig(tiny_model(), precision),
        {"lr": 1e-2, "lora_rank": 0, "weight_decay": 0.1, "warmup_steps": 3, "adam_beta2": 0.9},
    )
    states = []
    for offload in (True, False):
        worker = TrainWorker(model, TrainConfig(**settings, offload_optimizer=offload))
        for _ in range(2):
            worker.train_step(SAMPLES, sum_logprobs)
        states.append(worker.optimizer.get_state())
    assert {tensor.device.type for key, tensor in states[0].items() if key.startswith("exp_avg")} == {"cpu"}
    tolerance = 0 if device == "cpu" else 5e-2  # a GPU adds gradients up in no fixed order
    torch.testing.assert_close(*states, atol=tolerance, rtol=0, check_device=False)


def test_only_target_modules_get_an_adapter(tiny_model, tmp_path):
    experiment = build_experiment(
        f"model.name={tiny_model()} model.precision=fp32 train.lora_target_modules=[q_proj,mlp.up_proj]"
    )
    worker = TrainWorker(experiment.model, experiment.train)
    worker.train_step(SAMPLES, sum_logprobs)
    worker.export_model(tmp_path)
    assert {key.split(".")[-3] for key in load_file(tmp_path / "adapter_model.safetensors")} == {"q_proj", "up_proj"}
    expected = compute_stock_logprobs(PeftModel.from_pretrained(tiny.load_stock_model(tiny_model()), tmp_path))
    np.testing.assert_allclose(np.hstack(worker.compute_logprobs(SAMPLES))[0], expected, atol=2e-4)

    adapter = ModelConfig(str(tmp_path), Precision.fp32)
    assert TrainWorker(adapter, experiment.train).optimizer.masters.keys() == worker.optimizer.masters.keys()
    with pytest.raises(TenfoldError, match=r"adapter .* has no weights for v_proj"):
        TrainWorker(adapter, TrainConfig(lora_target_modules=["q_proj", "v_proj"]))


@pytest.mark.parametrize("name", ["qproj", "proj", "embed_tokens", "lm_head"])
def test_unknown_target_module_is_rejected(tiny_model, name):
    with pytest.raises(TenfoldError, match=f"lora_target_modules.*named {name}. It has down_proj, gate_proj"):
        TrainWorker(ModelConfig(tiny_model()), TrainConfig(lora_target_modules=["q_proj", name]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"adam_beta1": 1.0}, "adam_beta1"),
        ({"adam_beta2": -0.1}, "adam_beta2"),
        ({"adam_epsilon": 0.0}, "adam_epsilon"),
        ({"lora_target_modules": []}, "must list layer names"),
        ({"lora_target_modules": ["q_proj"], "lora_rank": 0}, "has no effect"),
    ],
)
def test_invalid_setting_is_rejected(settings, message):
    with pytest.raises(TenfoldError, match=message):
        TrainConfig(**settings)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.lora_rank=0", "needs LoRA"),
        ("train.offload_parameters=true", "cannot offload"),
        ("sampler=vllm", "sampler=torch"),
    ],
)
def test_invalid_quantization_is_rejected_by_config(overrides, message):
    with pytest.raises(TenfoldError, match=message):
        build_experiment(f"model.quantization=nf4 {overrides}")


@pytest.mark.slow
def test_vllm_rejects_adapter_on_experts(tmp_path):
    overrides = f"sampler=vllm model.name={tiny.save_family_model(tmp_path, 'qwen3_moe')}"
    with pytest.raises(TenfoldError, match="adapter on the experts"):
        asyncio.run(build_experiment(overrides).run(None, None))
    experiment = build_experiment(f"{overrides} train.lora_target_modules=[q_proj,k_proj,v_proj,o_proj]")
    experiment.check_adapter_support()
    assert all(".self_attn." in name for name in TrainWorker(experiment.model, experiment.train).optimizer.masters)


def test_parameter_offload_on_one_worker_is_rejected_before_loading(tmp_path):
    with pytest.raises(TenfoldError, match=r"runner\.workers=2"):
        build_experiment("train.offload_parameters=true")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(TenfoldError, match=r"runner\.workers=2"):
        TrainWorker(ModelConfig(str(tmp_path)), TrainConfig(offload_parameters=True))


@pytest.mark.parametrize(
    ("is_installed", "config", "message"),
    [
        (False, {"model_type": "llama"}, "needs bitsandbytes"),
        (True, {"model_type": "qwen3_moe"}, "cannot quantize the experts"),
        (True, {"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "already quantized"),
    ],
)
def test_unquantizable_model_is_rejected_without_weights(tmp_path, monkeypatch, is_installed, config, message):
    monkeypatch.setattr(quantization, "find_spec", lambda _: is_installed)
    transformers.AutoConfig.for_model(**config).save_pretrained(tmp_path)
    with pytest.raises(TenfoldError, match=message):
        TrainWorker(ModelConfig(str(tmp_path), quantization=Quantization.nf4))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [(Precision.fp32, 1e-3), (Precision.bf16, 0.15)])
def test_nf4_matches_peft_on_dequantized_weights(tmp_path, precision, tolerance, device):
    functional = pytest.importorskip("bitsandbytes.functional")
    directory = tiny.save_model(
        tmp_path / "model", "qwen2", hidden_size=128, intermediate_size=128, initializer_range=0.05
    )
    config = TrainConfig(lr=1e-2, lora_rank=2)
    worker = TrainWorker(ModelConfig(directory, precision, quantization=Quantization.nf4), config)
    assert worker.model.padded_fallback_reason is None
    unquantized = TrainWorker(ModelConfig(directory, precision), config)
    assert estimate_activation_bytes(worker.model, True) == estimate_activation_bytes(unquantized.model, True)

    base = tiny.load_stock_model(directory)
    for name, layer in base.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            packed = worker.model.hf_model.get_submodule(name).base_layer.weight
            assert packed.nbytes == layer.weight.numel() / 2
            restored = functional.dequantize_4bit(packed.data, packed.quant_state).float().cpu()
            assert 0.05 < (restored - layer.weight).norm() / layer.weight.norm() < 0.12  # NF4's error is about 0.09
            layer.weight.data = restored

    def assert_close(actual, expected):
        assert (torch.as_tensor(actual).cpu() - expected).norm() < tolerance * expected.std() * expected.numel() ** 0.5

    worker.train_step(SAMPLES, sum_logprobs)
    assert_close(np.hstack(worker.compute_logprobs(SAMPLES, use_adapter=False))[0], compute_stock_logprobs(base))
    worker.export_model(tmp_path / "adapter")
    model = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).base_model.model
    compute_stock_logprobs(model).sum().backward()
    worker.compute_gradients(SAMPLES, sum_logprobs)
    for name, master in worker.optimizer.masters.items():
        assert_close(master.grad, model.get_parameter(name).grad)

    engine, request = create_engine(worker.model), Request([5, 6, 7], SamplingParams(min_tokens=8, max_tokens=8), 0)
    engine.wake_up()
    (completion,) = engine.generate([request])
    sample = tiny.TrainingSample(request.prompt, completion.ids, request.params)
    expected = tiny.compute_stock_logprobs(model, sample)[0].detach()
    np.testing.assert_allclose(completion.logprobs, expected, atol=tolerance)
