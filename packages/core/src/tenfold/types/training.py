"""The settings of one trainable model, and the objective that fits any function of log-probs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tenfold.types.model import ModelConfig
from tenfold.types.samples import TrainingSample, WeightedSample
from tenfold.utils.errors import require

if TYPE_CHECKING:
    from torch import Tensor

# (samples, the log-prob of every response token, its entropy) -> these samples' part of the loss.
# A model with another head passes its two output tensors. The parts are summed over micro-batches and workers,
# so the normalisation of any mean must be in the samples' weights.
Objective = Callable[[Sequence[Any], "Tensor", "Tensor"], "Tensor"]
# In models of these types, peft applies the projections' names to the experts' stacked weights.
EXPERT_LORA_TYPES, EXPERT_PROJECTIONS = {"qwen2_moe", "qwen3_moe", "qwen3_next"}, ["gate_proj", "up_proj", "down_proj"]


@dataclass
class TrainConfig:
    """The optimizer, LoRA and memory settings of one trainable model."""

    lr: float = 1e-5  # peak learning rate of AdamW
    warmup_steps: int = 0  # optimizer steps of linear warm-up
    decay_steps: int = 0  # optimizer steps of cosine decay to 0; 0 keeps the learning rate constant
    weight_decay: float = 0.0  # AdamW's decoupled weight decay
    adam_beta1: float = 0.9  # decay rate of AdamW's first moment
    adam_beta2: float = 0.999  # decay rate of AdamW's second moment
    adam_epsilon: float = 1e-8  # added to the denominator of AdamW's update
    max_grad_norm: float = 1.0  # the gradient's global norm is clipped to this
    lora_rank: int = 16  # rank of the LoRA adapter; 0 is full fine-tuning
    lora_alpha: float = 32.0  # the adapter's output is scaled by lora_alpha / lora_rank
    # Names of the text decoder's linear layers that get an adapter, such as [q_proj,v_proj]. By default all of them.
    lora_target_modules: list[str] | None = None
    # Distinct tokens in a micro-batch. By default 1024 on a CPU, and on a GPU derived from its free memory.
    micro_tokens: int | None = field(default=None, compare=False)
    # Whether to recompute each layer's activations in the backward pass, to save memory.
    gradient_checkpointing: bool = field(default=False, compare=False)
    # Whether AdamW's two moments stay in host memory. They are copied to the device one parameter at a time.
    offload_optimizer: bool = field(default=False, compare=False)
    # Whether each worker's shard of the weights, gradients and moments stays in host memory. Needs 2 or more workers.
    offload_parameters: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        for key in ("lr", "warmup_steps", "decay_steps", "weight_decay", "lora_rank"):
            require(0 <= getattr(self, key) < np.inf, f"train.{key} must be 0 or more.")
        for key in ("max_grad_norm", "lora_alpha", "micro_tokens"):
            require(getattr(self, key) is None or getattr(self, key) > 0, f"train.{key} must be above 0.")
        for key in ("adam_beta1", "adam_beta2"):
            require(0 <= getattr(self, key) < 1, f"train.{key} must be in [0, 1).")
        require(0 < self.adam_epsilon < np.inf, "train.adam_epsilon must be above 0.")
        if self.lora_target_modules is not None:
            require(self.lora_rank, "train.lora_target_modules has no effect with train.lora_rank=0.")
            require(
                self.lora_target_modules and all(self.lora_target_modules),
                "train.lora_target_modules must list layer names, such as [q_proj,v_proj], or be null for all layers.",
            )

    def adapts_experts(self, model_type: str) -> bool:
        """Return whether LoRA applies to the stacked expert weights of a transformers `model_type`."""
        targets_projection = not set(self.lora_target_modules or EXPERT_PROJECTIONS).isdisjoint(EXPERT_PROJECTIONS)
        return bool(self.lora_rank) and model_type in EXPERT_LORA_TYPES and targets_projection

    def check_model(self, model: ModelConfig) -> None:
        """Raise if these settings cannot train `model`."""
        if model.quantization:
            setting = f"model.quantization={model.quantization}"
            require(self.lora_rank, f"{setting} freezes the base weights, so it needs LoRA: set train.lora_rank=16.")
            require(not self.offload_parameters, f"train.offload_parameters cannot offload the weights of {setting}.")

    def check_worker_count(self, worker_count: int) -> None:
        """Raise if these settings cannot train a model that is sharded over `worker_count` workers."""
        require(
            not self.offload_parameters or worker_count > 1,
            "train.offload_parameters offloads FSDP's shards, so it needs runner.workers=2 or more. On one worker, "
            "use train.offload_optimizer=true, or LoRA with model.quantization=nf4.",
        )


# The models that workers load, by name, each with its training settings, or None if it is frozen.
ModelSpecs = dict[str, tuple[ModelConfig, TrainConfig | None]]


@dataclass
class StepResult:
    """The result of one optimizer step. `grad_norm` is measured before clipping."""

    loss: float
    grad_norm: float
    scores: list[Any]  # of each sample, before the update


def expand_per_token(samples: Sequence[TrainingSample], values: Sequence[Any], like: Tensor) -> Tensor:
    """Concatenate one scalar or array per sample into a [response tokens] tensor on the device of `like`."""
    arrays = [np.broadcast_to(value, len(sample.response)) for sample, value in zip(samples, values, strict=True)]
    # A blocking copy would make the host wait for the forward pass before it can enqueue the backward pass.
    return like.new_tensor(np.concatenate(arrays), device="cpu").to(like.device, non_blocking=True)


def sum_weighted_logprobs(samples: Sequence[WeightedSample], logprobs: Tensor, entropy: Tensor) -> Tensor:
    """With each weight set to d loss / d (the sample's log-prob), this objective has the gradient of that loss."""
    return (expand_per_token(samples, [sample.weight for sample in samples], logprobs) * logprobs).sum()
