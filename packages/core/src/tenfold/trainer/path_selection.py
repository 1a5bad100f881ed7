"""Chooses the fastest training path that agrees with the padded path on this device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tenfold.modeling import fsdp
from tenfold.modeling.language_model import ForwardPath, LanguageModel
from tenfold.modeling.self_check import create_check_tokens, find_failure, require_close
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams

# Fastest first. If none passes, the model keeps the path that loading verified.
CANDIDATE_PATHS = {"cpu": [], "cuda": [ForwardPath.compiled, ForwardPath.flex]}
TRITON_DEVICES = {"cuda"}
# The compiler tunes its kernels for the size of the first batch, so the check's is not tiny.
CHECK_SEQUENCE_LENGTH = 600

# Runs the samples on the model's current path, and returns the tensors to compare, by name.
type Probe = Callable[[Sequence[TrainingSample]], dict[str, Tensor]]


def select_training_path(model: LanguageModel, probe: Probe) -> list[str]:
    """Set `model.path` and `model.softmax_kernels`. Return a message for each path that was rejected."""
    candidates = CANDIDATE_PATHS[model.device.type] if model.layer_specs else []
    if model.bidirectional or not (candidates or model.device.type in TRITON_DEVICES):
        return []
    samples, base_path, base_kernels = _create_samples(model), model.path, model.softmax_kernels
    with model.use_reference_path():
        expected = probe(samples)
    messages = []

    def passes_check(name: str, enable: Callable[[], None]) -> bool:
        def compare() -> None:
            enable()
            for quantity, actual in probe(samples).items():
                require_close(quantity, actual, expected[quantity], model.dtype)

        if reason := find_failure(compare):
            fsdp.reset_after_error(model)
            messages.append(f"Training does not use {name}: {reason}")
        return not reason

    def enable_triton_head() -> None:
        from tenfold.modeling.triton_kernels.softmax import TritonSoftmaxKernels

        model.softmax_kernels = TritonSoftmaxKernels()

    if model.device.type in TRITON_DEVICES and not passes_check("the Triton head", enable_triton_head):
        model.softmax_kernels = base_kernels
    for path in candidates:
        if passes_check(path, lambda path=path: model.set_path(path)):  # type: ignore[misc]
            return messages
    model.set_path(base_path)
    return messages


def compute_check_loss(samples: Any, first_output: Tensor, second_output: Tensor) -> Tensor:
    """Return the objective with which candidate paths are compared."""
    return (first_output.sum() + second_output.sum()) / CHECK_SEQUENCE_LENGTH


def sample_gradients(masters: Sequence[Tensor], max_tensors: int = 32, max_values: int = 2**16) -> Tensor:
    """Return this rank's part of the gradients of parameters from all depths, as one vector."""
    gradients = [fsdp.get_local_tensor(master.grad) for master in masters if master.grad is not None]
    stride = len(gradients) // max_tensors | 1  # odd, because LoRA's A and B alternate and A's gradient starts at 0
    return torch.cat([gradient.flatten()[:max_values] for gradient in gradients[::stride]]).cpu()


def _create_samples(model: LanguageModel) -> list[TrainingSample]:
    """Two prompts, one with three responses, so that the tree has branches and unrelated nodes."""
    length = min(CHECK_SEQUENCE_LENGTH, model.context_length)
    params = SamplingParams(temperature=0.8, min_tokens=2, end_ids=(0,))
    prompts = [create_check_tokens(model, max(1, length // 3), seed) for seed in (0, 0, 0, 1)]
    return [
        TrainingSample(prompt, create_check_tokens(model, max(1, length - len(prompt) - index), 2 + index), params)
        for index, prompt in enumerate(prompts)
    ]
