"""Start-up comparisons of the fast paths with the unchanged model."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from tenfold.modeling import fsdp
from tenfold.modeling.attention.interface import LayerRecorder, UnsupportedAttentionError
from tenfold.modeling.device import to_device
from tenfold.modeling.language_model import ForwardPath, LanguageModel
from tenfold.utils.errors import require

# Of the error's norm, relative to the reference's. A wrong mask or position gives about 1.
TOLERANCE = {torch.float32: 5e-3, torch.bfloat16: 0.25}
LOGIT_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
MAX_REASON_LENGTH = 2000
SEQUENCES = [[5, 9, 3, 7, 4, 8], [5, 9, 6, 4], [7, 3, 5]]


class MismatchError(Exception):
    """A fast path disagrees with the reference path."""


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the L2 norm of the difference, divided by that of `expected`."""
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-20))


def require_close(name: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """The mean is subtracted, because log-probs that are all near -12 would otherwise always agree."""
    error = compute_relative_error(actual - expected.mean(), expected - expected.mean())
    if not error <= TOLERANCE[dtype]:
        raise MismatchError(f"its {name} have a relative error of {error:.2g} against the padded path")


def find_failure(check: Callable[[], object]) -> str | None:
    """Run `check` and return why it failed on any rank, or None. Every rank must call this."""
    reason = None
    try:
        check()
    except Exception as error:  # compilers and drivers raise many types
        is_explained = isinstance(error, MismatchError | UnsupportedAttentionError)
        reason = str(error) if is_explained else f"{type(error).__name__}: {str(error).strip()[:MAX_REASON_LENGTH]}"
    if fsdp.all_reduce_scalar(reason is not None, ReduceOp.MAX):
        return reason or "it failed on another worker"
    return None


def create_check_tokens(model: LanguageModel, count: int, seed: int) -> list[int]:
    """Return token ids for a self-check."""
    return np.random.default_rng(seed).integers(10, min(1000, model.head.vocab_size), count).tolist()


@torch.no_grad()
def enable_packing(model: LanguageModel) -> None:
    """Leave the padded path only if a small prefix tree gives the logits of the unchanged model."""
    if model.bidirectional:
        model.padded_fallback_reason = "each of its tokens attends to later ones too"
        return

    def compute_stock_logits() -> Tensor:
        inputs = [torch.tensor([sequence], device=model.device) for sequence in SEQUENCES]
        return torch.cat([model.hf_model(token_ids, use_cache=False).logits[0].float() for token_ids in inputs])

    def compute_logits() -> Tensor:
        hidden, paths = model.compute_hidden_states(SEQUENCES)
        return model.head.compute_logits(hidden[np.concatenate(paths)]).float()

    def matches_stock_logits() -> bool:
        return compute_relative_error(model(compute_logits), expected) <= LOGIT_TOLERANCE[model.dtype]

    expected = model(compute_stock_logits)
    require(expected.isfinite().all(), "model.name: the model's outputs are not finite.")
    class_name = type(model.hf_model).__name__
    require(matches_stock_logits(), f"model.name: {class_name} computes its logits in a way that is not supported.")
    if not model.config.share_prefixes:
        model.padded_fallback_reason = "model.share_prefixes is false"
        return
    try:
        _record_layers(model)
        if not matches_stock_logits():
            raise UnsupportedAttentionError("packed tokens give other results than separate sequences")
    except UnsupportedAttentionError as reason:
        model.padded_fallback_reason, model.layer_specs = str(reason), []
        model.set_path(ForwardPath.padded)


def _record_layers(model: LanguageModel) -> None:
    layer_types = getattr(model.text_config, "layer_types", None) or []
    if unsupported := set(layer_types) - {"full_attention", "sliding_attention"}:
        raise UnsupportedAttentionError(f"it has {', '.join(sorted(unsupported))} layers")
    if not model.hf_model.is_backend_compatible() and type(model.hf_model).__name__ != "GPT2LMHeadModel":
        raise UnsupportedAttentionError("it does not use transformers' attention interface")
    model.set_path(ForwardPath.blockwise)
    recorder = LayerRecorder()
    model(lambda: model.run_packed(np.array([5]), to_device([0], model.device), recorder))
    if recorder.has_repeated_layer:
        raise UnsupportedAttentionError("a layer attends more than once")
    if sorted(recorder.specs) != list(range(model.text_config.num_hidden_layers)):
        raise UnsupportedAttentionError("not all of its layers are attention layers")
    model.layer_specs = [spec for _, spec in sorted(recorder.specs.items())]
    window = "sliding_attention" in layer_types if layer_types else getattr(model.text_config, "sliding_window", None)
    if window and not any(spec.window for spec in model.layer_specs):
        raise UnsupportedAttentionError("its sliding window is only in the mask")
    for index, spec in enumerate(model.layer_specs):
        spec.module.layer_index_tensor = torch.tensor(index)  # for `OpaqueAttention`
