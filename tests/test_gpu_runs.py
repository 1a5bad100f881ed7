"""Whole runs on a GPU, through the command. The processes of `make test-gpu` share the device."""

import random
from pathlib import Path

import pytest

import command

pytestmark = pytest.mark.cuda
PAPERS = sorted(path.parent.name for path in Path(__file__).parents[1].glob("packages/*/pyproject.toml"))
PAPERS.remove("core")
MEMORY_LIMIT_BYTES = 9 * 2**30


def run_on_gpu(run_directory, *overrides):
    """Returns the summary, after checking that the run used the GPU and rejected no fast path."""
    import torch

    properties = torch.cuda.get_device_properties(0)
    fraction = min(1.0, MEMORY_LIMIT_BYTES / properties.total_memory)
    environment = {"PYTORCH_CUDA_ALLOC_CONF": f"per_process_memory_fraction:{fraction:.3f}"}
    arguments = [
        *overrides,
        "runner=local",
        "runner.gpus=1",
        "runner.cpus=2",
        "logger=none",
        f"run_dir={run_directory}",
    ]
    output = command.run(arguments, environment=environment)
    assert properties.name in output and "does not use" not in output, output
    return command.read_summary(run_directory)


@pytest.mark.parametrize("paper", PAPERS)
def test_smoke_run_finishes_on_the_fast_paths(paper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_on_gpu(tmp_path / "run", f"experiment={paper}", "scale=smoke")["n"] > 0
    assert all(row.get("train/sampler_gap", 0) < 0.1 for row in command.read_metrics(tmp_path / "run"))


def test_grpo_learns_from_random_weights(tmp_path):
    """The reward is the fraction of a completion that repeats the prompt's letter, so it requires attention."""
    import tiny

    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
    model = tiny.save_model(tmp_path / "model", **sizes)
    rng = random.Random(0)
    prompts = {"".join(rng.choices("0123456789", k=4)) + rng.choice("ab") for _ in range(400)}
    (tmp_path / "prompts.csv").write_text("\n".join(["prompt", *sorted(prompts)]))
    (tmp_path / "reward.py").write_text(
        "def repeats(prompts, completions, **_):\n"
        "    return [text.count(prompt[-1]) / 8 for prompt, text in zip(prompts, completions)]\n"
    )
    overrides = f"""experiment=grpo model.name={model} task.path={tmp_path}/prompts.csv reward.path={tmp_path}/reward.py
        sampling.min_tokens=8 sampling.max_tokens=8 train.steps=80 train.prompts=16 train.group_size=16 train.lr=1e-3
        train.lora_rank=0 train.save_every=0 loss.entropy=0.05 estimator=grpo eval.every=80"""
    summary = run_on_gpu(tmp_path / "run", *overrides.split())
    assert summary["score_before"] < 0.1 and summary["score"] > 0.8  # ignoring the prompt gives 0.5
