"""What the driver sends to a vLLM replica when it starts."""

from dataclasses import dataclass
from typing import Any

from tenfold.types.model import ModelConfig


@dataclass(frozen=True)
class EngineSettings:
    """The arguments of a `VllmEngine`, resolved from the model's and the sampler's config."""

    model: ModelConfig
    context_length: int
    lora_rank: int  # of the adapters that the engine will load; 0 for full weights
    tensor_parallel: int
    memory_fraction: float
    max_sequences: int
    enable_sleep: bool  # whether to free GPU memory between generation phases
    options: dict[str, Any]
    streams_tokens: bool = False  # lets an unfinished request keep its tokens over a weight update
    receives_weights: bool = False  # whether a trainer sends it weights
    uses_network: bool = False  # whether that trainer may be on another node
