"""The README's first command on a machine that has never downloaded a model. `.ci/run` runs it."""

import pytest

import command


@pytest.mark.download
def test_real_model_downloads_into_an_empty_cache_and_trains_a_step(tmp_path):
    # Some machines set a timeout above 2^31 ms, which httpcore2 2.19.0 could not take.
    environment = {
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_CACHE": str(tmp_path / "hub/hub"),
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
    }
    overrides = ["experiment=oprl", "scale=smoke", "train.steps=1", "eval.every=0", "logger=none"]
    command.run([*overrides, f"run_dir={tmp_path / 'run'}"], environment=environment)
    assert list((tmp_path / "hub").glob("hub/models--*/snapshots/*/model.safetensors"))
    assert command.read_metrics(tmp_path / "run")[-1]["train/grad_norm"] > 0
    assert any(
        weight.any() for name, weight in command.load_final_weights(tmp_path / "run").items() if "lora_B" in name
    )
