"""A linear head instead of the vocabulary. Its objective receives the outputs and the hidden states."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tenfold.modeling import fsdp
from tenfold.modeling.device import to_device
from tenfold.modeling.language_model import NEW_HEAD, LanguageModel
from tenfold.types.model import LinearHeadConfig
from tenfold.types.samples import LinearScores, TrainingSample


class LinearHeadModel(LanguageModel):
    """The model of a `LinearHeadConfig`."""

    scores_class = LinearScores
    config: LinearHeadConfig

    def add_head(self, is_trained: bool) -> None:
        weight, output_count = self.head.projection.weight, len(self.config.rows)
        head = nn.Linear(weight.shape[1], output_count, dtype=torch.float32 if is_trained else self.dtype)
        self.bias_mask = torch.eye(output_count, device=self.device)[-1]
        self.hf_model.add_module(NEW_HEAD, head.requires_grad_(is_trained))
        if weight is not self.hf_model.get_input_embeddings().weight:
            self.head.projection.requires_grad_(False).to(self.dtype)  # the optimizer casts only trained parameters

    @torch.no_grad()
    def initialize_head(self) -> None:
        head: Any = getattr(self.hf_model, NEW_HEAD)
        weight = torch.zeros(head.weight.shape)
        if tokens := {index: token for index, token in enumerate(self.config.rows) if token is not None}:
            weight[list(tokens)] = (
                fsdp.get_full_tensor(self.head.projection.weight)[list(tokens.values())].float().cpu()
            )
        fsdp.assign_full_tensor(head.weight, weight)
        fsdp.assign_full_tensor(head.bias, torch.zeros(len(weight)))

    def apply_head(self, hidden: Tensor, nodes: np.ndarray, samples: Sequence[TrainingSample]) -> tuple[Tensor, Tensor]:
        head, states = getattr(self.hf_model, NEW_HEAD), hidden.index_select(0, to_device(nodes, self.device)).float()
        outputs = nn.functional.linear(states, head.weight.float(), head.bias.float() * self.bias_mask)
        return outputs, states if self.config.keeps_states else states[:, :0]
