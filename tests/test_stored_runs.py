"""Runs that earlier releases stored must load completely. tests/stored has one of each format: never edit those."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import command
from tenfold.launch.compose import compose_config
from tenfold.launch.job import Job
from tenfold.run import checkpoints
from tenfold.run.directory import read_record
from tenfold.run.fingerprint import Fingerprint, compute_short_hash
from tenfold.sweep.definition import JobRequest, SweepSpec
from tenfold.sweep.plan import SweepPlan
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.training import TrainConfig

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, checkpoints.FORMAT_VERSION + 1))
def run_directory(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / f"format-{request.param}", tmp_path / "stored"))
    return Path("run")


def test_report_contains_score_curves_and_transcripts(run_directory):
    page = command.render_report(run_directory)
    assert f"{command.read_summary(run_directory)['score']:.3f}" in page and "Process reward model" in page
    assert command.read_transcripts(run_directory)[0]["turns"][0]["response"] in page


def test_checkpoint_restores_weights_and_optimizer_moments(run_directory):
    checkpoint = checkpoints.find_latest_checkpoint(run_directory)
    for name in ("policy", "reward_model"):
        worker = TrainWorker(ModelConfig("model", Precision.fp32), TrainConfig(lora_rank=1))
        worker.load_checkpoint(checkpoint.path / name)
        stored = {key: tensor for file in (checkpoint.path / name).iterdir() for key, tensor in load_file(file).items()}
        torch.testing.assert_close(worker.optimizer.get_state(), stored, atol=0, rtol=0, check_device=False)
        assert worker.optimizer.step_count and any(
            tensor.any() for key, tensor in stored.items() if key.startswith("exp_avg")
        )


def test_training_resumes_from_last_step(run_directory):
    stored_metrics = command.read_metrics(run_directory)
    command.run_in_process(run_directory, *Path("arguments.txt").read_text().split(), "train.steps=3", "resume=force")
    assert command.read_metrics(run_directory)[:3] == stored_metrics and len(command.read_metrics(run_directory)) == 4
    assert "Resuming after step 2" in (run_directory / "log.txt").read_text()


def test_final_model_reproduces_scores(run_directory):
    arguments = Path("arguments.txt").read_text().split()
    summary = command.run_in_process("again", *arguments, "model.name=run/final", "train.steps=0")
    assert summary["scores"] == command.read_summary(run_directory)["scores"]


def move_to_default_directory(run_directory, parent, label):
    """Name the run as its release did: by the hash of the stored settings."""
    parent.mkdir(parents=True)
    settings_hash = compute_short_hash(read_record(run_directory)["fingerprint"]["settings"])
    return run_directory.rename(parent / f"{label}-seed0-{settings_hash}")


def test_stored_class_paths_migrate_to_registered_names(run_directory):
    current = Job(compose_config(Path("arguments.txt").read_text().split())).fingerprint.settings
    stored = Fingerprint(**read_record(run_directory)["fingerprint"]).settings
    assert stored["advantage._target_"] == "advantage/oprl"
    assert stored == {key: current[key] for key in stored}


def test_resume_finds_a_run_under_its_former_default_name(run_directory):
    stored = move_to_default_directory(run_directory, Path("outputs/oprl"), "smoke")
    arguments = [*Path("arguments.txt").read_text().split(), "runner=local", "runner.cpus=1", "logger=none"]
    for steps in (3, 4):  # the first resume rewrites the record
        job = Job(compose_config([*arguments, f"train.steps={steps}", "resume=force"]))
        job.execute(job.choose_directory())
        assert len(command.read_metrics(stored)) == steps + 1
    assert Job(compose_config([*arguments, "train.lr=0.5"])).choose_directory().path != stored


@pytest.mark.parametrize(("override", "is_same_sweep"), [("train.steps=3", True), ("train.lr=0.5", False)])
def test_resume_finds_a_sweep_under_its_former_default_name(run_directory, override, is_same_sweep):
    stored = move_to_default_directory(run_directory, Path("outputs/oprl/study-0123abcd"), "method")
    jobs = [{"arm": "method", "seed": 0, "grid": {}, "directory": stored.name}]
    (stored.parent / "sweep.json").write_text(json.dumps({"jobs": jobs}))
    overrides = [*Path("arguments.txt").read_text().split(), override, "resume=force"]
    plan = SweepPlan(SweepSpec([JobRequest("method", overrides, {})], [], "study"))
    assert (plan.entries[0].choice.path == stored) == is_same_sweep
