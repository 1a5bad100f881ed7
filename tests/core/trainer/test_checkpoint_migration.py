"""LoRA checkpoints of tiny multimodal models, which release 0.1.0 wrote after one step."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tiny
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.training import TrainConfig
from tenfold.utils.errors import TenfoldError

STORED = Path(__file__).parents[2] / "stored/format-1/families"


def load_worker(directory, family, **settings):
    model = ModelConfig(tiny.save_family_model(directory, family), Precision.fp32)
    worker = TrainWorker(model, TrainConfig(lora_rank=2, **settings))
    worker.load_checkpoint(STORED / family)
    return worker


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4"])
def test_released_checkpoint_restores_every_text_decoder_tensor(family, tmp_path):
    state = load_worker(tmp_path, family).optimizer.get_state()
    stored = {
        name: value for path in (STORED / family).glob("*.safetensors") for name, value in load_file(path).items()
    }
    expected = {
        name.replace("language_model.", ""): value
        for name, value in stored.items()
        if "vision" not in name and name != "counts"
    }
    assert state.pop("counts").unique().tolist() == [1]
    actual = {name.replace("language_model.", ""): value.cpu() for name, value in state.items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_checkpoint_with_other_trained_parameters_is_rejected(tmp_path):
    with pytest.raises(TenfoldError, match="trained parameters that this config does not train"):
        load_worker(tmp_path, "gemma3", lora_target_modules=["q_proj"])
