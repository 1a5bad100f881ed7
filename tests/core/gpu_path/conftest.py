"""Runs the CUDA code paths on a GPU, and on a CPU with Triton's interpreter and uncompiled FlexAttention."""

import functools
import sys

import pytest
import torch
from torch.nn.attention import flex_attention

import tiny
from tenfold.inference import factory, model_runner
from tenfold.modeling import fsdp, loading
from tenfold.modeling.attention import flex
from tenfold.trainer import path_selection

# FlexAttention needs a head size of at least 16. Qwen2's is no power of two, and Gemma has a sliding window.
ARCHITECTURES = {
    "llama": {"head_dim": 16},
    "qwen2": {"hidden_size": 96},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 16},
}


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return functools.cache(lambda name: tiny.save_model(tmp_path_factory.mktemp(name), name, **ARCHITECTURES[name]))


@pytest.fixture(params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture
def emulated_gpu(monkeypatch):
    if sys.platform != "linux" or torch.cuda.is_available():
        pytest.skip("needs Triton in interpreter mode")
    monkeypatch.setattr(loading, "get_default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it refuses a backward pass on a CPU
    monkeypatch.setattr(flex, "MIN_MASK_CAPACITY", 1024)
    monkeypatch.setattr(path_selection, "TRITON_DEVICES", {"cpu"})
    monkeypatch.setattr(path_selection, "CHECK_SEQUENCE_LENGTH", 12)
    monkeypatch.setitem(path_selection.CANDIDATE_PATHS, "cpu", path_selection.CANDIDATE_PATHS["cuda"])
    monkeypatch.setitem(factory.CANDIDATE_FEATURES, "cpu", ["paged_attention", "compiled_layers"])
    monkeypatch.setattr(factory, "CHECK_PROMPT_LENGTH", 12)
    monkeypatch.setattr(factory, "CHECK_NEW_TOKENS", 2)
    monkeypatch.setattr(factory, "CHECK_BATCH_SIZES", (3,))
    monkeypatch.setitem(model_runner.STEPS_PER_POLL, "cpu", 3)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


@pytest.fixture
def enable_fsdp(monkeypatch):
    """Returns a function after which models are sharded over one rank, with FSDP's hooks, streams and reallocation."""

    def join_process_group():
        group = fsdp.ProcessGroup("127.0.0.1", rank=0, size=1)
        group.join(group.listen())
        monkeypatch.setattr(fsdp, "is_sharded", lambda: True)

    yield join_process_group
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated_gpu")
    return request.param
