"""Memory and disk estimates against transformers, peft, real runs and reference figures, and the preflight check."""

import json
import os
import shutil
import subprocess
import sys
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import command
import tiny
from cluster import start_cluster
from command import Command, make_tiny_oprl_overrides
from tenfold.cli.commands import plan_capacity
from tenfold.inference import engine
from tenfold.launch import job
from tenfold.launch.capacity import disk, hardware, memory, preflight
from tenfold.launch.capacity.hardware import NodeHardware
from tenfold.launch.capacity.model_size import UnknownSizeError, read_model_size
from tenfold.launch.capacity.models import list_models
from tenfold.launch.compose import build_experiment, compose_config
from tenfold.modeling import lm_head
from tenfold.sweep.definition import JobRequest, SweepSpec
from tenfold.sweep.schedule import run_sweep
from tenfold.trainer import micro_batches
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig
from tenfold.utils.errors import TenfoldError

GIB = 2**30
H100_NODE = NodeHardware("gpu", 64, 1000 * GIB, gpu_count=8, gpu_name="H100", gpu_memory_bytes=81559 * 2**20)
LAPTOP = NodeHardware("laptop", 8, 16 * GIB)
QWEN_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
QWEN_7B_PARAMETERS = 7_615_616_512


@pytest.fixture(scope="module")
def config_only_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("config_only")
    (directory / "config.json").write_text(json.dumps(QWEN_7B))
    return str(directory)


@pytest.fixture(scope="module")
def large_model(config_only_model, tmp_path_factory):
    """Qwen2.5-7B's config.json, and a safetensors file that ends after its header."""
    directory, header, offset = tmp_path_factory.mktemp("large"), {}, 0
    for name, tensor in read_model_size(ModelConfig(config_only_model), allow_torch=True).tensors.items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [offset, offset + tensor.byte_count]}
        offset += tensor.byte_count
    encoded = json.dumps(header).encode()
    (directory / "model.safetensors").write_bytes(len(encoded).to_bytes(8, "little") + encoded)
    shutil.copy(Path(config_only_model) / "config.json", directory)
    return str(directory)


@cache
def create_experiment(*overrides):
    return build_experiment(compose_config(overrides))


def plan_budgets(overrides, nodes, directory=Path("unused")):
    """Return the budgets by the first word of their titles: GPU, vLLM's, Host and Disk."""
    experiment = create_experiment(*overrides)
    budgets = preflight.plan_budgets(experiment, list_models(experiment), nodes, directory)
    return {budget.title.split()[0]: budget for budget in budgets}


def sum_expected_bytes(budget, *words):
    return sum(item.expected_bytes for item in budget.allocations if any(word in item.name for word in words))


def measure_weight_files(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.safetensors"))


def set_free_disk_bytes(monkeypatch, byte_count):
    usage = shutil.disk_usage("/")._replace(free=byte_count)
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda path: usage)


def write_nvidia_smi(directory, gpu_count, mebibytes):
    """Return a PATH with a stand-in for nvidia-smi."""
    directory.mkdir(exist_ok=True)
    (directory / "nvidia-smi").write_text("#!/bin/sh\n" + f"echo '{mebibytes}, NVIDIA Test'\n" * gpu_count)
    (directory / "nvidia-smi").chmod(0o755)
    return f"{directory}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
def test_parameter_counts_match_transformers_and_peft(tiny_model, architecture):
    size = read_model_size(ModelConfig(tiny_model(architecture)))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(architecture))
    assert size.decoder_parameter_count == model.num_parameters()
    layers = model(model.dummy_inputs["input_ids"][:1, :1], use_cache=True).past_key_values.layers
    assert size.kv_values_per_token == sum(layer.keys.numel() + layer.values.numel() for layer in layers)
    config = LoraConfig(r=3, target_modules="all-linear", fan_in_fan_out=architecture == "gpt2")
    assert size.count_lora_parameters(3) == get_peft_model(model, config).get_nb_trainable_parameters()[0]


def test_stored_adapter_has_its_own_target_modules(tiny_model, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    model.save_pretrained(tmp_path)
    size = read_model_size(ModelConfig(str(tmp_path)))
    assert size.count_lora_parameters(2) == model.get_nb_trainable_parameters()[0]


def test_tensors_that_are_not_loaded_are_not_counted(tiny_model, tmp_path):
    shutil.copytree(tiny_model(), tmp_path, dirs_exist_ok=True)
    tensors = load_file(Path(tiny_model()) / "model.safetensors")
    names = ("lm_head.weight", "mtp.fc.weight", "model.layers.2.eh_proj.weight", "model.visual.proj.weight")
    save_file(
        tensors | {name: tensors["model.embed_tokens.weight"].clone() for name in names}, tmp_path / "model.safetensors"
    )
    expected = sum(tensor.numel() for tensor in tensors.values())
    assert read_model_size(ModelConfig(str(tmp_path))).decoder_parameter_count == expected


def test_meta_device_counts_model_without_weights(config_only_model):
    with pytest.raises(UnknownSizeError):
        read_model_size(ModelConfig(config_only_model))
    size = read_model_size(ModelConfig(config_only_model), allow_torch=True)
    assert (size.decoder_parameter_count, size.stored_bytes) == (QWEN_7B_PARAMETERS, 2 * QWEN_7B_PARAMETERS)


def test_copied_defaults_match_their_sources():
    assert memory.CPU_MICRO_TOKENS == micro_batches.CPU_TOKENS
    assert lm_head.CHUNK_LOGITS == {"cpu": memory.CPU_CHUNK_LOGITS, "cuda": memory.GPU_CHUNK_LOGITS}
    assert engine.SCHEDULER_DEFAULTS["cpu"].max_sequences == memory.CPU_MAX_SEQUENCES
    assert memory.CPU_CACHE_FRACTION == engine.CPU_CACHE_FRACTION


@pytest.mark.parametrize(
    ("precision", "rank"),
    [("bf16", 0), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("fp32", 0), ("bf16", 4)])],
)
def test_lower_bound_equals_worker_tensors(tiny_model, precision, rank):
    overrides = (
        "experiment=grpo",
        f"model.name={tiny_model()}",
        f"model.precision={precision}",
        f"train.lora_rank={rank}",
    )
    experiment = create_experiment(*overrides)
    worker = TrainWorker(experiment.model, experiment.train)
    worker.compute_gradients(tiny.create_random_samples(0, count=2), lambda samples, logprobs, entropy: logprobs.sum())
    gradients = [master.grad for master in worker.optimizer.masters.values()]
    state = [tensor for name, tensor in worker.optimizer.get_state().items() if "." in name]
    actual = {tensor.data_ptr(): tensor.nbytes for tensor in (*worker.model.parameters(), *state, *gradients)}
    assert plan_budgets(overrides, [LAPTOP])["Host"].minimum_bytes == sum(actual.values())


def test_oprl_at_paper_scale_matches_reference_figures(large_model):
    overrides = ("experiment=oprl", "scale=paper", f"model.name={large_model}")
    budgets = plan_budgets(overrides, [H100_NODE])
    assert budgets["Disk"].minimum_bytes == pytest.approx(548e9, rel=0.001)
    assert sum_expected_bytes(budgets["GPU"], "master", "optimizer") / GIB == pytest.approx(21.3, abs=0.05)
    assert sum_expected_bytes(budgets["GPU"], "vLLM") / GIB == pytest.approx(39.8, abs=0.05)
    assert not budgets["GPU"].may_be_exceeded
    on_four = plan_budgets((*overrides, "runner.workers=4"), [H100_NODE])["GPU"]
    assert on_four.may_be_exceeded and not on_four.is_exceeded
    on_two = plan_budgets((*overrides, "runner.workers=2"), [H100_NODE])["GPU"]
    with pytest.raises(TenfoldError, match=r"at least 99\.3 GiB is needed, and 79\.6 GiB .* raise runner\.workers"):
        preflight.require_capacity([on_two])


def test_capacity_is_that_of_best_nodes(large_model):
    overrides = ("experiment=oprl", "scale=paper", f"model.name={large_model}")
    small_node = replace(H100_NODE, gpu_memory_bytes=16 * GIB)
    assert plan_budgets(overrides, [LAPTOP, small_node])["GPU"].is_exceeded
    assert not plan_budgets(overrides, [LAPTOP, small_node, H100_NODE])["GPU"].is_exceeded
    assert not plan_budgets(overrides, [replace(H100_NODE, gpu_memory_bytes=None)])["GPU"].is_exceeded


def test_offloading_moves_state_to_host(large_model):
    experiment = create_experiment("experiment=oprl", "scale=paper", f"model.name={large_model}")
    models = list_models(experiment)

    def get_minimum_bytes(**settings):
        changed = [replace(model, train_config=replace(model.train_config, **settings)) for model in models]
        gpu, _, host = memory.MemoryPlanner(experiment, changed, [H100_NODE]).plan_budgets()
        return gpu.minimum_bytes, host.minimum_bytes

    count, vllm_bytes = QWEN_7B_PARAMETERS, 2 * QWEN_7B_PARAMETERS  # there are two models, and 8 workers
    assert get_minimum_bytes() == (2 * 12 * count / 8 + vllm_bytes, 0)
    assert get_minimum_bytes(offload_optimizer=True) == (2 * 4 * count / 8 + vllm_bytes, 2 * 8 * count)
    assert get_minimum_bytes(offload_parameters=True) == (vllm_bytes, (2 * 12 + 4) * count)


@pytest.mark.slow
def test_nf4_bound_matches_quantized_model(tmp_path):
    pytest.importorskip("bitsandbytes")
    model = tiny.save_model(tmp_path, hidden_size=256, intermediate_size=512)
    overrides = ("experiment=eval", f"model.name={model}", "model.precision=fp32", "model.quantization=nf4")
    parameters = list(TrainWorker(create_experiment(*overrides).model).model.parameters())
    scales = [parameter.quant_state.absmax for parameter in parameters if hasattr(parameter, "quant_state")]
    assert plan_budgets(overrides, [LAPTOP])["Host"].minimum_bytes == sum(item.nbytes for item in parameters + scales)


def test_lora_target_modules_match_peft(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    names = ["v_proj", "mlp.up_proj"]
    expected = get_peft_model(model, LoraConfig(r=2, target_modules=names)).get_nb_trainable_parameters()[0]
    assert read_model_size(ModelConfig(tiny_model())).count_lora_parameters(2, names) == expected


@pytest.mark.slow
def test_vllm_weights_must_fit_in_memory_share(large_model):
    overrides = ("experiment=eval", "sampler=vllm", f"model.name={large_model}", "sampler.memory_share=0.15")
    budgets = plan_budgets(overrides, [H100_NODE])
    with pytest.raises(TenfoldError, match=r"raise sampler\.memory_share; raise sampler\.tensor_parallel"):
        preflight.require_capacity(list(budgets.values()))
    for change in (("sampler.tensor_parallel=2", "runner.workers=2"), ("+sampler.options.quantization=fp8",)):
        assert not plan_budgets((*overrides, *change), [H100_NODE])["vLLM's"].is_exceeded


@pytest.mark.slow
def test_torch_judge_is_unsharded_while_sampling(tiny_model, large_model):
    overrides = ("experiment=cpo", f"model.name={tiny_model()}", f"task.judge.model={large_model}", "runner.workers=8")
    others = [f"{key}.model={tiny_model()}" for key in ("task.partner", "arena.judge", "arena.rival")]
    budget = plan_budgets((*overrides, *others), [replace(H100_NODE, gpu_memory_bytes=12 * GIB)])["GPU"]
    assert budget.minimum_bytes == pytest.approx(2 * QWEN_7B_PARAMETERS * (1 + 1 / 8), rel=0.001)
    assert "task.judge.engine=vllm" in budget.describe_shortage()


@pytest.mark.slow
def test_models_that_load_in_turn_are_not_summed(large_model):
    overrides = ("experiment=selective_w2sg", f"model.name={large_model}", f"weak.model.name={large_model}")
    budget = plan_budgets((*overrides, "train.lora_rank=1"), [H100_NODE])["GPU"]
    assert budget.minimum_bytes == pytest.approx(2 * QWEN_7B_PARAMETERS, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "saved_steps", "expected_bytes_per_parameter"),
    [
        ({"steps": 20}, [], 2 * 12 + 4),
        ({"steps": 21}, [], 3 * 12),
        ({"save_every": 0}, [], 12 + 4),
        ({"tokens": 5}, [], 12 + 4),
        ({}, [95], 2 * 12 + 4),
        ({}, [90, 100], 2 * 12 + 4),
    ],
)
def test_disk_bound_counts_remaining_saves(large_model, tmp_path, changes, saved_steps, expected_bytes_per_parameter):
    for step in saved_steps:
        (tmp_path / f"checkpoints/step-{step:08}").mkdir(parents=True)
    experiment = copy(create_experiment("experiment=grpo", f"model.name={large_model}", "train.lora_rank=0"))
    experiment.train = replace(experiment.train, **{"steps": 100, "save_every": 10} | changes)
    (budget,) = preflight.plan_budgets(experiment, list_models(experiment), None, tmp_path)
    assert budget.minimum_bytes == expected_bytes_per_parameter * QWEN_7B_PARAMETERS


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 64])
def test_disk_estimate_matches_real_run_and_credits_it_on_resume(tmp_path, monkeypatch, rank):
    model = tiny.save_model(tmp_path / "model", hidden_size=64, intermediate_size=256)
    directory = tmp_path / "run"
    overrides = make_tiny_oprl_overrides(model, directory, f"train.lora_rank={rank}", "train.save_every=1")
    overrides += ["eval.every=0", "task.turns=1"]
    budget = plan_budgets((*overrides, "train.steps=3"), None, directory)["Disk"]
    command.run_in_process(directory, *overrides, "train.steps=3")
    checkpoint_bytes = measure_weight_files(directory / "checkpoints/step-00000003")
    for expected, actual in [
        (sum_expected_bytes(budget, "kept"), measure_weight_files(directory / "checkpoints")),
        (sum_expected_bytes(budget, "final"), measure_weight_files(directory / "final")),
        (budget.minimum_bytes, 3 * checkpoint_bytes),
    ]:
        assert 0.97 * actual < expected <= actual
    set_free_disk_bytes(monkeypatch, checkpoint_bytes // 4)
    with pytest.raises(TenfoldError, match=r"Disk space at .* set run_dir to a larger disk"):
        command.run_in_process(directory, *overrides, "train.steps=4")
    set_free_disk_bytes(monkeypatch, checkpoint_bytes)
    assert command.run_in_process(directory, *overrides, "train.steps=4")["steps"] == 4


def test_run_is_refused_before_download(large_model, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "probe_nodes", lambda runner: [LAPTOP])
    monkeypatch.setattr(job.Experiment, "download", lambda experiment: sys.exit("downloading"))
    overrides = ["experiment=grpo", "scale=smoke", f"model.name={large_model}"]
    with pytest.raises(TenfoldError, match=r"Host memory: at least .* and 16\.0 GiB .* smaller model\.name"):
        command.run_in_process(tmp_path, *overrides)
    monkeypatch.setenv(preflight.SKIP_VARIABLE, "1")
    with pytest.raises(SystemExit, match="downloading"):
        command.run_in_process(tmp_path, *overrides)


@pytest.mark.slow
def test_unknown_size_is_logged_and_not_refused(config_only_model, tmp_path):
    messages = []
    experiment = create_experiment("experiment=grpo", f"model.name={config_only_model}")
    preflight.check_run(experiment, [LAPTOP], tmp_path, messages.append)
    assert "not checked" in messages[0]


@pytest.mark.slow
def test_sweep_is_refused_if_jobs_fit_only_separately(tiny_model, tmp_path, monkeypatch):
    overrides = ["scale=smoke", f"model.name={tiny_model()}", "runner=local", "logger=none", "train.lora_rank=0"]
    set_free_disk_bytes(monkeypatch, 2 * plan_budgets(("experiment=grpo", *overrides), None)["Disk"].minimum_bytes)
    requests = [
        JobRequest(None, ["experiment=grpo", *overrides, f"run_dir={tmp_path}", f"seed={seed}"]) for seed in range(3)
    ]
    with pytest.raises(TenfoldError, match="3 unfinished jobs"):
        run_sweep(SweepSpec(requests, []))
    assert not list(tmp_path.glob("*/run.json"))


@pytest.mark.slow
def test_plan_prints_budgets_and_writes_nothing(config_only_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", write_nvidia_smi(tmp_path / "bin", 8, 81559))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(tmp_path)
    set_free_disk_bytes(monkeypatch, 500 * 10**9)
    with pytest.raises(TenfoldError, match=r"at least 548\.3 GB is needed, and 500\.0 GB is available"):
        plan_capacity(["experiment=oprl", "scale=paper", f"model.name={config_only_model}"])
    output = capsys.readouterr().out
    assert "8 x NVIDIA Test with 79.6 GiB" in output and "7,615,616,512 trained" in output
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


def test_probe_respects_visible_devices_and_cgroup_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", write_nvidia_smi(tmp_path / "bin", 4, "[N/A]"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3")
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {
        "membership": "0::/job/step\n",
        "job/memory.max": f"{GIB}\n",
        "job/step/memory.max": "max\n",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    node = hardware.probe_local_node()
    assert (node.gpu_count, node.gpu_memory_bytes, node.memory_bytes) == (2, None, GIB)


@pytest.mark.slow
def test_preflight_imports_neither_torch_nor_transformers(tiny_model, tmp_path):
    script = f"""
import pathlib, sys
from tenfold.launch.job import Job, compose, preflight, probe_nodes
experiment = Job(compose.compose_config(["experiment=oprl", "model.name={tiny_model()}"])).build()
preflight.check_run(experiment, probe_nodes(experiment.runner), pathlib.Path("{tmp_path}"), sys.exit)
print(sorted(sys.modules.keys() & {{"torch", "transformers"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.slow
def test_cluster_check_uses_other_nodes_gpus(large_model, tmp_path, monkeypatch):
    with start_cluster() as cluster:
        cluster.add_node(cpus=0)
        with monkeypatch.context() as patch:
            patch.setenv("PATH", write_nvidia_smi(tmp_path / "bin", 8, 16384))
            cluster.add_node(cpus=8, gpus=8)
        arguments = ["experiment=oprl", "scale=paper", f"model.name={large_model}", f"runner.address={cluster.address}"]
        arguments += ["logger=none", "task.rooms=100", f"run_dir={tmp_path / 'run'}"]
        for prefix in ([], ["plan"]):
            with Command([*prefix, *arguments], cluster.environment) as run:
                assert "GPU memory of each worker: at least 35.5 GiB is needed, and 16.0 GiB" in run.finish(1)


@pytest.mark.download
def test_plan_of_hub_model_downloads_no_weights(tmp_path):
    arguments = ["plan", "experiment=grpo", "model=smollm2_135m", f"run_dir={tmp_path / 'run'}"]
    output = command.run(arguments, environment={"HF_HOME": str(tmp_path / "home")})
    assert "134,515,008 parameters" in output
    assert [line for line in output.splitlines() if line.startswith("download of") and "0.3 GB" in line]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 20e6
