"""The size of a micro-batch, and the split of a batch into micro-batches."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from tenfold.modeling import fsdp, lm_head
from tenfold.modeling.decoder_layer import find_decoder_layers
from tenfold.modeling.device import get_available_memory
from tenfold.modeling.language_model import ForwardPath, LanguageModel
from tenfold.modeling.quantization import get_unpacked_shape
from tenfold.types.prefix_tree import count_distinct_tokens, split_by_token_budget

CPU_TOKENS = 1024
MIN_GPU_TOKENS, MAX_GPU_TOKENS = 256, 16384  # larger micro-batches are no faster
ACTIVATION_MEMORY_FRACTION = 0.8  # of what gradients and logits leave available


def estimate_activation_bytes(model: LanguageModel, keeps_all_layers: bool) -> int:
    """Estimate one token's activations from the input and output width of each matrix in the decoder layers."""
    active_experts = getattr(model.text_config, "num_experts_per_tok", None) or 1
    widths = [
        sum(
            sum(get_unpacked_shape(parameter)[-2:]) * (active_experts if parameter.ndim == 3 else 1)
            for name, parameter in layer.named_parameters()
            if parameter.ndim >= 2 and "lora_" not in name
        )
        for layer in find_decoder_layers(model.hf_model) or [model.hf_model]
    ]
    saved_width = sum(widths) if keeps_all_layers else len(widths) * model.head.projection.weight.shape[1]
    unfused_factor = 1 if model.path == ForwardPath.compiled else 2
    return (saved_width + 2 * max(widths)) * unfused_factor * model.dtype.itemsize


def choose_token_budget(model: LanguageModel, trained: Iterable[Tensor], keeps_all_layers: bool) -> int:
    """Return the distinct tokens of a micro-batch. Call it while the `trained` tensors have no gradients."""
    if model.device.type == "cpu":  # constant, so that a run's rounding does not depend on free memory
        return CPU_TOKENS
    gradient_bytes = sum(
        fsdp.get_local_tensor(tensor).nbytes for tensor in trained if tensor.device.type == model.device.type
    )
    head_bytes = 2 * (lm_head.CHUNK_LOGITS["cuda"] + model.head.projection.weight.numel()) * model.dtype.itemsize
    available = ACTIVATION_MEMORY_FRACTION * (get_available_memory(model.device) - gradient_bytes - head_bytes)
    token_count = int(available / estimate_activation_bytes(model, keeps_all_layers))
    return min(MAX_GPU_TOKENS, max(MIN_GPU_TOKENS, token_count // MIN_GPU_TOKENS * MIN_GPU_TOKENS))


def split_micro_batches(sequences: Sequence[list[int]], token_budget: int, path: ForwardPath) -> list[list[int]]:
    """Return the sequences' indices for each micro-batch."""
    if path != ForwardPath.padded:
        return split_by_token_budget(sequences, token_budget)
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    batches = []
    while order:
        count = max(1, token_budget // len(sequences[order[0]]))
        batches.append(order[:count])
        del order[:count]
    return batches


def sort_micro_batches(batches: list[list[int]], sequences: Sequence[list[int]], path: ForwardPath) -> list[list[int]]:
    """Return `batches` by descending number of computed tokens.

    Sharded ranks synchronize in every pass, so a pass takes as long as its largest micro-batch on any rank.
    """

    def count_tokens(indices: list[int]) -> int:
        batch = [sequences[index] for index in indices]
        return len(batch) * max(map(len, batch)) if path == ForwardPath.padded else count_distinct_tokens(batch)

    return sorted(batches, key=count_tokens, reverse=True)
