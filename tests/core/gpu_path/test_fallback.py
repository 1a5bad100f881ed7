"""A fast path that raises or disagrees is rejected at start-up, with its reason, and the next one is used."""

import numpy as np
import pytest
import torch

import tiny
from tenfold.distributed.worker_group import log_worker_descriptions
from tenfold.inference.factory import create_engine
from tenfold.inference.model_runner import RunnerFeatures
from tenfold.modeling import decoder_layer
from tenfold.modeling.attention import flex
from tenfold.modeling.attention.paged import PagedDecodeAttention
from tenfold.modeling.fused_logprobs import SlicedSoftmaxKernels
from tenfold.modeling.language_model import ForwardPath
from tenfold.modeling.loading import load_frozen_model
from tenfold.trainer import path_selection
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.sampling import Request, SamplingParams
from tenfold.types.training import TrainConfig

pytestmark = pytest.mark.usefixtures("emulated_gpu")


@pytest.fixture
def model(model_directory):
    return ModelConfig(model_directory("llama"), Precision.fp32)


def get_log(component):
    lines = []
    log_worker_descriptions("Model", "tiny", [component.get_description()], lines.append)
    return "\n".join(lines)


def fail_to_compile():
    raise RuntimeError("no C compiler was found")


def test_compiler_error_falls_back_to_uncompiled_layers(model, monkeypatch):
    monkeypatch.setattr(decoder_layer, "_get_compiled_layer", fail_to_compile)
    worker = TrainWorker(model, TrainConfig())
    engine = create_engine(worker.model)
    assert worker.model.path == ForwardPath.flex and engine.runner.features == RunnerFeatures(paged_attention=True)
    for component in (worker, engine):
        assert "compiled layers: RuntimeError: no C compiler was found" in get_log(component)
    assert all(master.grad is None for master in worker.optimizer.masters.values())


def test_wrong_attention_mask_falls_back_to_blockwise_attention(model, monkeypatch):
    attend = flex.FlexTreeAttention.attend

    def attend_to_all_earlier_tokens(backend, *arguments):
        backend.ends = backend.ends + backend.token_count
        return attend(backend, *arguments)

    monkeypatch.setattr(flex.FlexTreeAttention, "attend", attend_to_all_earlier_tokens)
    monkeypatch.setitem(path_selection.CANDIDATE_PATHS, "cpu", [ForwardPath.flex])
    worker, samples = TrainWorker(model), tiny.create_random_samples(0, count=4)
    assert worker.model.path == ForwardPath.blockwise
    assert "does not use FlexAttention: its outputs have a relative error" in get_log(worker)
    expected = [
        tiny.compute_stock_logprobs(tiny.load_stock_model(model.name), sample)[0].detach() for sample in samples
    ]
    np.testing.assert_allclose(np.hstack(worker.compute_logprobs(samples))[0], np.hstack(expected), atol=2e-4)


def test_wrong_head_gradient_falls_back_to_torch_kernels(model, monkeypatch):
    kernels = "tenfold.modeling.triton_kernels.softmax.TritonSoftmaxKernels"
    monkeypatch.setattr(f"{kernels}.write_gradient", staticmethod(lambda logits, *_: logits.zero_()))
    monkeypatch.setitem(path_selection.CANDIDATE_PATHS, "cpu", [])
    worker = TrainWorker(model, TrainConfig())
    assert isinstance(worker.model.softmax_kernels, SlicedSoftmaxKernels)
    assert "does not use the Triton head: its gradients have a relative error" in get_log(worker)


def test_wrong_decode_kernel_falls_back_to_gathered_attention(model, monkeypatch):
    attend = PagedDecodeAttention.attend
    monkeypatch.setattr(PagedDecodeAttention, "attend", lambda *arguments: attend(*arguments).flip(1))
    engine, request = create_engine(load_frozen_model(model)), Request([5, 6], SamplingParams(max_tokens=6), 0)
    assert engine.runner.features == RunnerFeatures()
    assert "does not use paged attention: its log-probs have a relative error" in get_log(engine)
    engine.wake_up()
    assert (
        engine.generate([request])[0].ids == tiny.sample_with_stock_model(tiny.load_stock_model(model.name), request)[0]
    )


def test_sharded_worker_trains_after_a_path_raised_inside_a_layer(model, monkeypatch, enable_fsdp):
    run_compiled_layer = decoder_layer._run_compiled_layer

    def fail_with_gradients(*args, **kwargs):
        return fail_to_compile() if torch.is_grad_enabled() else run_compiled_layer(*args, **kwargs)

    def compute_gradient_norm(worker):
        return worker.train_step(
            tiny.create_random_samples(0, count=4), lambda _, logprobs, __: logprobs.sum()
        ).grad_norm

    monkeypatch.setattr(decoder_layer, "_run_compiled_layer", fail_with_gradients)
    monkeypatch.setitem(path_selection.CANDIDATE_PATHS, "cpu", [ForwardPath.compiled])
    expected = compute_gradient_norm(TrainWorker(model, TrainConfig(lora_rank=0)))
    enable_fsdp()
    worker = TrainWorker(model, TrainConfig(lora_rank=0))
    assert worker.model.path == ForwardPath.blockwise
    assert compute_gradient_norm(worker) == pytest.approx(expected, rel=1e-4)
