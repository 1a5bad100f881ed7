"""A stock transformers model, run on packed prefix trees where that is exact and on padded sequences otherwise."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tenfold.modeling.attention.blockwise import BlockwiseTreeAttention
from tenfold.modeling.attention.flex import FlexTreeAttention
from tenfold.modeling.attention.interface import IMPLEMENTATION_NAME, AttentionBackend, LayerSpec
from tenfold.modeling.device import describe_device, to_device
from tenfold.modeling.fused_logprobs import SlicedSoftmaxKernels, SoftmaxKernels
from tenfold.modeling.lm_head import LMHead
from tenfold.modeling.stored_adapter import targets_text_only_class
from tenfold.modeling.vision import VisionEncoder, is_multimodal
from tenfold.types.images import supports_images
from tenfold.types.model import ModelConfig, ModelFiles
from tenfold.types.prefix_tree import PrefixTree
from tenfold.types.samples import TokenScores, TrainingSample
from tenfold.types.sampling import Request

NEW_HEAD = "new_head"
TEXT_ONLY_CLASS_TYPES = {"qwen3_5", "qwen3_5_moe"}  # multimodal model types whose causal LM class has no towers


class ForwardPath(StrEnum):
    """How a batch of training samples is computed. `padded` is the reference for the others."""

    padded = "padded sequences"
    blockwise = "blockwise tree attention"
    flex = "FlexAttention"
    compiled = "FlexAttention in compiled layers"


class LanguageModel(nn.Module):
    """A stock transformers model with an LM head, and a packed and a padded forward path."""

    scores_class: ClassVar[Any] = TokenScores  # holds one sample's part of the two tensors of `compute_scores`
    description: ClassVar[str] = "a causal language model"
    bidirectional: ClassVar[bool] = False

    @classmethod
    def get_loader(cls, files: ModelFiles) -> tuple[Any, Any, dict[str, Any]]:
        """Return the transformers class that loads the model, its config, and arguments of `from_pretrained`."""
        config = files.load_config()
        # AutoModelForCausalLM would drop Qwen3.5's vision tower, and name its weights differently from vLLM.
        has_text_only_class = config.model_type in TEXT_ONLY_CLASS_TYPES
        loads_towers = has_text_only_class and not (files.adapter and targets_text_only_class(files.adapter))
        loader = AutoModelForImageTextToText if loads_towers or supports_images(config) else AutoModelForCausalLM
        return loader, config, {}

    def __init__(self, config: ModelConfig, hf_model: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.device, self.dtype = config, device, dtype
        self.hf_model = hf_model.eval()  # dropout would make two passes over the same tokens disagree
        self.text_config = hf_model.config.get_text_config()
        self.vision = VisionEncoder(hf_model, config.get_files()) if supports_images(hf_model.config) else None
        self.is_multimodal = is_multimodal(hf_model.config)
        self.head = LMHead(hf_model)
        if getattr(self.text_config, "attn_logit_softcapping", None):
            hf_model.set_attn_implementation("eager")  # SDPA would omit the cap
        self._stock_attention = self.text_config._attn_implementation
        self.path = ForwardPath.padded
        self.padded_fallback_reason: str | None = None
        self.layer_specs: list[LayerSpec] = []  # empty if the model cannot run on packed tokens
        self.softmax_kernels: SoftmaxKernels = SlicedSoftmaxKernels()

    def add_head(self, is_trained: bool) -> None:
        """Add any parameters that the model's files do not hold, as the module `NEW_HEAD`."""

    def initialize_head(self) -> None:
        """Initialise those parameters, after the others are loaded."""

    def get_description(self) -> dict[str, Any]:
        return {
            "device": describe_device(self.device),
            "device_type": self.device.type,
            "precision": str(self.dtype).removeprefix("torch."),
            "padded_fallback_reason": self.padded_fallback_reason,
        }

    @property
    def context_length(self) -> int:
        return self.config.context or getattr(self.text_config, "max_position_embeddings", None) or 2**15

    def set_path(self, path: ForwardPath) -> None:
        if (path == ForwardPath.padded) != (self.path == ForwardPath.padded):
            name = self._stock_attention if path == ForwardPath.padded else IMPLEMENTATION_NAME
            self.hf_model.set_attn_implementation({"text_config": name} if self.is_multimodal else name)
        self.path = path

    @contextmanager
    def use_reference_path(self) -> Iterator[None]:
        path = self.path
        self.set_path(ForwardPath.padded)
        try:
            yield
        finally:
            self.set_path(path)

    def set_images(self, items: Iterable[TrainingSample | Request]) -> None:
        if self.vision:
            self.vision.set_images(image for item in items for image in item.images)

    def compute_positions(self, sequence: list[int]) -> np.ndarray:
        """Return [tokens] positions, or [3, tokens] for a model with multimodal RoPE."""
        if self.vision and self.vision.uses_mrope:
            return self.vision.compute_mrope_positions(sequence)
        return np.arange(len(sequence))

    def forward[Result](self, compute: Callable[[], Result]) -> Result:
        """FSDP unshards the embeddings and the head when this module is called, so passes run inside a call."""
        return compute()

    def run_decoder(self, token_ids: np.ndarray | Tensor, **options: Any) -> Any:
        """Run the transformers decoder on [batch, tokens] ids. Only ids on the host may contain image tokens."""
        if isinstance(token_ids, np.ndarray):
            if self.vision:
                embeddings = self.vision.embed_tokens(token_ids, self.device)
                return self.hf_model.get_decoder()(inputs_embeds=embeddings, use_cache=False, **options)
            token_ids = to_device(token_ids, self.device)
        decoder = self.hf_model.get_decoder() if self.is_multimodal else self.hf_model.base_model
        return decoder(input_ids=token_ids, use_cache=False, **options)

    def run_packed(self, token_ids: np.ndarray | Tensor, positions: Tensor, backend: AttentionBackend) -> Tensor:
        """Return the [tokens, hidden] last hidden states of tokens that attend as `backend` defines."""
        output = self.run_decoder(token_ids[None], position_ids=positions.unsqueeze(-2), attention_backend=backend)
        return output[0][0]

    def compute_hidden_states(self, sequences: Sequence[list[int]]) -> tuple[Tensor, list[np.ndarray]]:
        """Return the [rows, hidden] last hidden states, and each sequence's row indices."""
        if self.path == ForwardPath.padded:
            length = max(map(len, sequences))  # padding is on the right, which no token of a causal model attends to
            paths = [row * length + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
            token_ids, positions = self._scatter_inputs(sequences, paths, len(sequences) * length)
            options = {"position_ids": positions.unflatten(-1, (-1, length))} if positions.ndim > 1 else {}
            return self.run_decoder(token_ids.reshape(-1, length), **options)[0].flatten(0, 1), paths
        tree = PrefixTree(sequences)
        backend: AttentionBackend
        if self.path == ForwardPath.blockwise:
            backend, token_count = BlockwiseTreeAttention(tree, self.device), len(tree.tokens)
        else:
            windows = {spec.window for spec in self.layer_specs}
            backend = flex = FlexTreeAttention(tree, windows, self.device, self.path == ForwardPath.compiled)
            token_count = flex.token_count
        return self.run_packed(*self._scatter_inputs(sequences, tree.paths, token_count), backend), tree.paths

    def _scatter_inputs(
        self, sequences: Sequence[list[int]], paths: Sequence[np.ndarray], token_count: int
    ) -> tuple[np.ndarray, Tensor]:
        """Return token ids and positions with each sequence at the indices of its path, and zeros elsewhere."""
        indices = np.concatenate(paths)
        sequence_positions = np.concatenate([self.compute_positions(sequence) for sequence in sequences], axis=-1)
        token_ids = np.zeros(token_count, dtype=np.int64)
        positions = np.zeros((*sequence_positions.shape[:-1], token_count), dtype=np.int64)
        token_ids[indices], positions[..., indices] = np.concatenate(sequences), sequence_positions
        return token_ids, to_device(positions, self.device)

    def compute_scores(self, samples: Sequence[TrainingSample]) -> tuple[Tensor, Tensor]:
        """Return the log-prob and the entropy of every response token, sample after sample."""

        def compute() -> tuple[Tensor, Tensor]:
            hidden, paths = self.compute_hidden_states([sample.input_ids for sample in samples])
            nodes = [path[len(sample.prompt) - 1 :] for sample, path in zip(samples, paths, strict=True)]
            return self.apply_head(hidden, np.concatenate(nodes), samples)

        self.set_images(samples)
        return self(compute)

    def apply_head(self, hidden: Tensor, nodes: np.ndarray, samples: Sequence[TrainingSample]) -> tuple[Tensor, Tensor]:
        """`nodes` has the row of `hidden` that predicts each response token."""
        return self.head.compute_logprobs(hidden, nodes, samples, self.softmax_kernels)
