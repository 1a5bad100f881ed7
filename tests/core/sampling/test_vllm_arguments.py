import os
import runpy
import sys
from typing import Literal
from unittest.mock import Mock

import pytest
import transformers

import tiny
from tenfold.sampling.vllm_settings import EngineSettings
from tenfold.types.model import ModelConfig


@pytest.mark.parametrize(("model_type", "is_text_only"), [("gemma3", True), ("idefics3", False)])
def test_multimodal_checkpoint_gets_a_tokenizer_or_no_processor(tmp_path, monkeypatch, model_type, is_text_only):
    """vLLM 0.36 builds a processor for a multimodal model, which raises without a tokenizer."""
    vllm = Mock(MaxLoRARanks=Literal[8])
    for name in ("vllm", "vllm.config", "vllm.config.lora", "vllm.lora.request", "vllm.sampling_params"):
        monkeypatch.setitem(sys.modules, name, vllm)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the module sets variables when it is imported
    tiny.save_vision_model(tmp_path, "idefics3")
    if is_text_only:
        transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    settings = EngineSettings(ModelConfig(str(tmp_path)), 64, 0, 1, 0.5, 4, enable_sleep=False, options={})
    runpy.run_module("tenfold.sampling.vllm_engine")["VllmEngine"](settings)
    arguments = vllm.EngineArgs.call_args.kwargs
    assert arguments["skip_tokenizer_init"] == arguments.get("language_model_only", False) == is_text_only
