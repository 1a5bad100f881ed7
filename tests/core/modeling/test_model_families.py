"""Mixture-of-experts, hybrid and multimodal models, against plain transformers and peft."""

import functools
import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import tiny
from tenfold.distributed.base import gather_results
from tenfold.distributed.ray_runner import RayRunner
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.inference.factory import create_engine
from tenfold.modeling import fsdp
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision, Quantization
from tenfold.types.samples import WeightedSample
from tenfold.types.sampling import Request, SamplingParams
from tenfold.types.training import TrainConfig, sum_weighted_logprobs
from tenfold.utils.errors import TenfoldError

SAMPLES = [
    WeightedSample(**vars(sample), weight=np.sin(index + 1))
    for index, sample in enumerate(tiny.create_random_samples(0, count=8))
]


@pytest.fixture(scope="module")
def family_model(tmp_path_factory):
    return functools.cache(lambda name: tiny.save_family_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def placement():
    with RayRunner(workers=2, cpus=1, gpus=0).reserve_resources({}) as start_workers, start_workers() as placement:
        yield placement


def load_stock_model(model_type, directory):
    model, report = tiny.get_family_loader(model_type).from_pretrained(directory, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval()


def load_tensors(directory):
    return {key: tensor for path in Path(directory).glob("*.safetensors") for key, tensor in load_file(path).items()}


def get_gradients(trainer, samples=SAMPLES):
    """Return the full gradients of a worker, or of a group in which rank 0 has 3 of the samples."""

    def gather_gradients(worker, shard):
        worker.compute_gradients(shard, sum_weighted_logprobs)
        masters = worker.optimizer.masters.items()
        return {name: fsdp.get_full_tensor(master.grad) for name, master in masters if master.grad is not None}

    if isinstance(trainer, TrainWorker):
        return gather_gradients(trainer, samples)
    shards = zip(trainer.ranks, (samples[:3], samples[3:]), strict=True)
    handles = [rank.derive(gather_gradients, shard) for rank, shard in shards]
    return gather_results(handle.call(lambda gradients: gradients.copy) for handle in handles)[0]


def assert_logprobs_match(trainer, stock_model):
    expected = torch.cat([tiny.compute_stock_logprobs(stock_model, sample)[0] for sample in SAMPLES]).detach()
    np.testing.assert_allclose(np.hstack(trainer.compute_logprobs(SAMPLES))[0], expected, atol=5e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("model_type", tiny.FAMILIES)
def test_two_workers_train_and_export_like_one(placement, family_model, tmp_path, model_type, lora_rank):
    directory = family_model(model_type)
    model = ModelConfig(directory, Precision.fp32)
    config = TrainConfig(lr=1e-2, lora_rank=lora_rank, micro_tokens=60, gradient_checkpointing=not lora_rank)
    worker, group = TrainWorker(model, config), TrainWorkerGroup(placement, model, config)
    assert_logprobs_match(group, load_stock_model(model_type, directory))
    group.train_step(SAMPLES, sum_weighted_logprobs)
    group.save_checkpoint(tmp_path / "checkpoint")
    worker.load_checkpoint(tmp_path / "checkpoint")

    for name, trainer in (("two", group), ("one", worker)):
        trainer.export_model(tmp_path / name)
    exported = load_tensors(tmp_path / "two")
    torch.testing.assert_close(exported, load_tensors(tmp_path / "one"), atol=0, rtol=0)
    if lora_rank:
        assert not [key for key in exported if "vis" in key]
        stock_model = PeftModel.from_pretrained(
            load_stock_model(model_type, directory), tmp_path / "two", is_trainable=True
        ).base_model.model
    else:
        original = load_tensors(directory)
        assert exported.keys() == original.keys()
        assert all(torch.equal(exported[key], original[key]) for key in original if "vis" in key)
        stock_model = load_stock_model(model_type, tmp_path / "two")
    assert_logprobs_match(group, stock_model)
    assert_logprobs_match(
        TrainWorkerGroup(placement, ModelConfig(str(tmp_path / "two"), Precision.fp32), None), stock_model
    )

    sum(sample.weight * tiny.compute_stock_logprobs(stock_model, sample)[0].sum() for sample in SAMPLES).backward()
    expected = {name: value.grad for name, value in stock_model.named_parameters() if value.grad is not None}
    for trainer in (worker, group):
        actual = get_gradients(trainer)
        assert actual.keys() == expected.keys()
        for name, gradient in expected.items():
            assert (actual[name] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-5, name

    # Only one rank samples, so this would hang if sampling needed the other.
    requests = [Request(sample.prompt, SamplingParams(max_tokens=4), seed) for seed, sample in enumerate(SAMPLES[:3])]
    engines = [rank.derive(getattr, "model").derive(create_engine) for rank in group.ranks]
    gather_results(engine.call(lambda engine: engine.wake_up) for engine in engines)
    completions = engines[1].call(lambda engine: engine.generate, requests).result(120)
    gather_results(engine.call(lambda engine: engine.sleep) for engine in engines)
    expected_ids = [tiny.sample_with_stock_model(stock_model, request)[0] for request in requests]
    assert [completion.ids for completion in completions] == expected_ids


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("model_type", tiny.FAMILIES)
def test_sharded_bf16_step_is_close_to_one_worker(placement, family_model, model_type, lora_rank):
    model, config = ModelConfig(family_model(model_type), Precision.bf16), TrainConfig(lora_rank=lora_rank)
    expected = TrainWorker(model, config).train_step(SAMPLES, sum_weighted_logprobs)
    actual = TrainWorkerGroup(placement, model, config).train_step(SAMPLES, sum_weighted_logprobs)
    assert actual.grad_norm == pytest.approx(expected.grad_norm, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("save_options", [{"save_original_format": False}, {"max_shard_size": 20_000}], ids=str)
def test_sharded_export_keeps_layout_and_prediction_head(placement, tmp_path, save_options, monkeypatch):
    """Checkpoints store their experts either stacked or separately, and the model uses no `mtp` weight."""
    monkeypatch.setitem(tiny.FAMILIES["qwen3_5_moe"][0], "num_experts", 12)  # "10" sorts before "2"
    directory = Path(tiny.save_family_model(tmp_path / "model", "qwen3_5_moe", **save_options))
    path = next(directory.glob("*.safetensors"))
    save_file(load_file(path) | {"mtp.fc.weight": torch.randn(4, 4)}, path, {"format": "pt"})
    if (index_path := directory / "model.safetensors.index.json").exists():
        index = json.loads(index_path.read_text())
        index["weight_map"]["mtp.fc.weight"] = path.name
        index_path.write_text(json.dumps(index))
    group = TrainWorkerGroup(placement, ModelConfig(str(directory), Precision.fp32), TrainConfig(lora_rank=0))
    assert_logprobs_match(group, load_stock_model("qwen3_5_moe", directory))
    group.export_model(tmp_path / "export")
    torch.testing.assert_close(load_tensors(tmp_path / "export"), load_tensors(directory), atol=0, rtol=0)


@pytest.mark.slow
def test_sharded_loading_reads_only_local_rows(placement, family_model):
    def count_read_values(directory):
        from tenfold.modeling import sharded_loading

        stock_open, counts = sharded_loading.safe_open, []

        class CountingSlice:
            def __init__(self, stored):
                self.stored, self.get_shape = stored, stored.get_shape

            def __getitem__(self, rows):
                counts.append(self.stored[rows].numel())
                return self.stored[rows]

        class CountingFile(nullcontext):
            def __init__(self, *arguments):
                super().__init__(self)
                self.file = stock_open(*arguments)

            def get_slice(self, key):
                return CountingSlice(self.file.get_slice(key))

        with mock.patch.object(sharded_loading, "safe_open", CountingFile):
            TrainWorker(ModelConfig(directory, Precision.fp32))
        return sum(counts)

    directory = family_model("qwen3_moe")
    TrainWorkerGroup(placement, ModelConfig(directory), None).release_model()  # creates the process group
    counts = gather_results(handle.run(count_read_values, directory) for handle in placement.workers)
    assert sum(counts) == sum(tensor.numel() for tensor in load_tensors(directory).values())
    assert max(counts) < 0.6 * sum(counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "stored_name"),
    [("olmo_hybrid", tiny.LINEAR_ATTENTION, "q_conv1d"), ("hrm_text", dict(tiny.SIZES, head_dim=8), "gqkv_proj")],
)
def test_sharded_loading_concatenates_and_splits(placement, tmp_path, monkeypatch, model_type, settings, stored_name):
    monkeypatch.setitem(tiny.FAMILIES, model_type, (settings, None))
    directory = tiny.save_family_model(tmp_path, model_type)
    assert any(stored_name in key for key in load_tensors(directory))
    group = TrainWorkerGroup(placement, ModelConfig(directory, Precision.fp32), None)
    assert_logprobs_match(group, load_stock_model(model_type, directory))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.layers.1.mlp.experts.1.up_proj.weight", None, "have 2 of the 3 experts"),
        ("model.norm.weight", None, "lack 1 weights"),
        ("model.norm.weight", torch.ones(40), r"shape \[40\], but its config.json implies \[32\]"),
    ],
)
def test_sharded_loading_rejects_damaged_checkpoint(placement, family_model, tmp_path, key, value, message):
    shutil.copytree(family_model("qwen3_moe"), tmp_path, dirs_exist_ok=True)
    tensors = {name: tensor for name, tensor in (load_tensors(tmp_path) | {key: value}).items() if tensor is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(TenfoldError, match=message):
        TrainWorkerGroup(placement, ModelConfig(str(tmp_path)), None).compute_logprobs(SAMPLES)


@pytest.mark.slow
@pytest.mark.parametrize(("lora_rank", "precision"), [(0, Precision.fp32), (0, Precision.bf16), (2, Precision.bf16)])
@pytest.mark.parametrize("key", ["offload_optimizer", "offload_parameters"])
def test_sharded_offload_changes_no_bit(placement, family_model, tmp_path, key, lora_rank, precision):
    model, config = (
        ModelConfig(family_model("qwen3_moe"), precision),
        TrainConfig(lr=1e-2, lora_rank=lora_rank, micro_tokens=60),
    )
    offloaded, resident = (
        TrainWorkerGroup(placement, model, replace(config, **{key: value})) for value in (True, False)
    )
    resident.train_step(SAMPLES, sum_weighted_logprobs)
    resident.save_checkpoint(tmp_path / "checkpoint")
    offloaded.load_checkpoint(tmp_path / "checkpoint")
    for name, group in (("offloaded", offloaded), ("resident", resident)):
        for _ in range(2):
            group.train_step(SAMPLES, sum_weighted_logprobs)
        group.export_model(tmp_path / name)
    torch.testing.assert_close(
        load_tensors(tmp_path / "offloaded"), load_tensors(tmp_path / "resident"), atol=0, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_two_quantized_workers_match_one(placement, family_model, model_type):
    pytest.importorskip("bitsandbytes")
    model = ModelConfig(family_model(model_type), Precision.fp32, quantization=Quantization.nf4)
    config = TrainConfig(lora_rank=2, micro_tokens=60)
    worker, group = TrainWorker(model, config), TrainWorkerGroup(placement, model, config)
    quantized = [name for name, value in worker.model.named_parameters() if value.dtype == torch.uint8]
    assert quantized and all(".language_model." in name for name in quantized)
    torch.testing.assert_close(get_gradients(group), get_gradients(worker), atol=2e-3, rtol=1e-3)


def test_export_keeps_vision_tower(family_model, tmp_path):
    directory = family_model("qwen3_5")
    TrainWorker(ModelConfig(directory, Precision.fp32), TrainConfig(lora_rank=0)).export_model(tmp_path)
    torch.testing.assert_close(load_tensors(tmp_path), load_tensors(directory), atol=0, rtol=0)


@pytest.mark.parametrize("targets", [None, ["q_proj"]], ids=str)
def test_lora_excludes_vision_tower(family_model, targets):
    worker = TrainWorker(ModelConfig(family_model("gemma3"), Precision.fp32), TrainConfig(lora_target_modules=targets))
    assert all(".language_model." in name for name in worker.optimizer.masters)
    assert len(worker.optimizer.masters) == 2 * 2 * (1 if targets else 7)


@pytest.mark.slow
def test_adapter_of_text_only_class_loads(family_model, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(family_model("qwen3_5"))
    stock_model = get_peft_model(base, LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False))
    stock_model.save_pretrained(tmp_path)
    assert_logprobs_match(TrainWorker(ModelConfig(str(tmp_path), Precision.fp32)), stock_model)
