"""Adapters that replace base weights, against peft's own model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel

import tiny
from tenfold.modeling.stored_adapter import StoredAdapter
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams
from tenfold.types.training import TrainConfig

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
ADDED_TOKENS = 2
# architecture (llama has tied embeddings), LoraConfig arguments, added tokens
CASES = {
    "resized embeddings": ("llama", {}, ADDED_TOKENS),
    "resized untied embeddings": ("qwen2", {}, ADDED_TOKENS),
    "saved tied embeddings": ("llama", {"modules_to_save": ["embed_tokens"]}, 0),
    "saved tied head": ("llama", {"modules_to_save": ["lm_head"]}, 0),
    "saved and still tied": ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, 0),
    "saved and resized": ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head"]}, ADDED_TOKENS),
    "saved norms and MLPs": ("qwen2", {"modules_to_save": ["input_layernorm", "mlp"]}, 0),
    "token rows": ("llama", {"trainable_token_indices": [7, 5]}, 0),
    "token rows by module": ("qwen2", {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7, 8]}}, 0),
    "added token rows": ("llama", {"trainable_token_indices": [tiny.VOCAB_SIZE]}, ADDED_TOKENS),
    "LoRA on the embeddings": ("qwen2", {"target_modules": ["embed_tokens", "q_proj"]}, 0),
}


def assert_matches(worker, peft_model, samples):
    for sample, actual in zip(samples, worker.compute_logprobs(samples), strict=True):
        np.testing.assert_allclose(
            np.stack(actual), torch.stack(tiny.compute_stock_logprobs(peft_model, sample)).detach(), atol=3e-4
        )


@pytest.mark.parametrize("case", CASES)
def test_adapter_loads_trains_and_exports_as_in_peft(tiny_model, tmp_path, case):
    architecture, options, added_count = CASES[case]
    last_token = tiny.VOCAB_SIZE + max(0, added_count - 1) - 1
    samples = [
        TrainingSample([5, last_token, 7], [7, last_token, 8], SamplingParams()),
        TrainingSample([5, 7], [8], SamplingParams(choices=((7,), (8,), (last_token,)))),
    ]
    peft_model = tiny.save_adapter(tiny_model(architecture), tmp_path / "adapter", options, added_count)
    worker = TrainWorker(ModelConfig(str(tmp_path / "adapter"), Precision.fp32), TrainConfig(lr=1e-2, lora_rank=2))
    assert_matches(worker, peft_model, samples)
    changes_base = StoredAdapter(tmp_path / "adapter").changes_base_weights(Path(tiny_model(architecture)))
    assert changes_base == (case != "LoRA on the embeddings")
    assert any("lora_" not in name for name in worker.optimizer.masters) == ("modules_to_save" in options)

    worker.train_step(samples, lambda samples, logprobs, entropy: -logprobs.sum())
    worker.export_model(tmp_path / "export")
    exported = PeftModel.from_pretrained(
        tiny.load_resized_model(tiny_model(architecture), added_count), tmp_path / "export"
    )
    assert_matches(worker, exported, samples)
    assert_matches(TrainWorker(ModelConfig(str(tmp_path / "export"), Precision.fp32)), exported, samples)
