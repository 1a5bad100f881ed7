"""One interface to any masked transformers model, for decoding and for the core's trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, AutoModelForMaskedLM

from tenfold.modeling.language_model import LanguageModel
from tenfold.modeling.loading import load_model
from tenfold.types.model import Precision
from tenfold.types.samples import TrainingSample
from tenfold_saber.model_config import LLADA_WEIGHTS, MaskedModelConfig


@dataclass
class Denoiser:
    """Computes a masked model's logits at given positions, with bidirectional attention."""

    model: Any  # a masked LM, or a causal architecture that was trained without its causal mask
    mask_id: int
    shifted: bool = False  # whether a position's logits are at the previous position, as in Dream

    @classmethod
    def load(cls, name: str, precision: str = "auto") -> Denoiser:
        """Load LLaDA, Dream or any masked LM from a hub id or a directory."""
        model: Any = load_model(MaskedModelConfig(name, Precision(precision)), None, 0)
        return model.denoiser

    @property
    def device(self) -> torch.device:
        return self.model.device

    def __call__(self, ids: Tensor, attention_mask: Tensor, positions: Tensor) -> Tensor:
        """Map `ids` [batch, tokens] to the logits at `positions` [batch, length], as [batch, length, vocabulary]."""
        logit_positions = (positions - 1).clamp(min=0) if self.shifted else positions

        def gather_positions(_: Any, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].take_along_dim(logit_positions[..., None], dim=1)

        if type(self.model.config) in MODEL_FOR_MASKED_LM_MAPPING:
            options: dict[str, Any] = {"attention_mask": attention_mask}
        else:  # a 4D additive mask replaces the causal mask
            dtype = self.model.get_input_embeddings().weight.dtype
            bias = torch.zeros_like(attention_mask, dtype=dtype).masked_fill(~attention_mask, -torch.inf)
            options = {"attention_mask": bias[:, None, None].expand(-1, 1, ids.shape[1], -1), "use_cache": False}
        with self.model.get_output_embeddings().register_forward_pre_hook(gather_positions):
            logits = self.model(input_ids=ids, **options).logits
        if logits.shape[1] != logit_positions.shape[1]:  # a few architectures bypass the hooked module
            return gather_positions(None, (logits,))
        return logits


class MaskedLanguageModel(LanguageModel):
    """A masked model for the core's trainer and workers."""

    description = "a masked language model"
    bidirectional = True
    config: MaskedModelConfig

    @classmethod
    def get_loader(cls, files: Any) -> tuple[Any, Any, dict[str, Any]]:
        config = files.load_config()
        loader = AutoModelForMaskedLM if type(config) in MODEL_FOR_MASKED_LM_MAPPING else AutoModelForCausalLM
        return loader, config, {"key_mapping": LLADA_WEIGHTS} if files.model_type == "llada" else {}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        files: Any = self.config.get_files()
        shifted = files.model_type == "dream" if self.config.shifted is None else self.config.shifted
        self.denoiser = Denoiser(self.hf_model, self.config.resolve_mask_id(), shifted)

    def compute_scores(self, rows: Sequence[TrainingSample]) -> tuple[Tensor, Tensor]:
        """Return each response token's log-prob, after masking the tokens with a nonzero weight. Entropies are 0."""

        def pad_batch(values: list[Any]) -> Tensor:
            return pad_sequence(list(map(torch.as_tensor, values)), batch_first=True).to(self.device)

        noised = [np.where(getattr(row, "weight", 1), self.denoiser.mask_id, row.response).tolist() for row in rows]
        ids = pad_batch([row.prompt + response for row, response in zip(rows, noised, strict=True)])
        bounds = torch.tensor([(len(row.prompt), len(row.input_ids) + 1) for row in rows], device=self.device)
        starts, ends = bounds[:, :1], bounds[:, 1:]
        targets = pad_batch([row.response for row in rows])
        positions = starts + torch.arange(targets.shape[1], device=self.device)
        attention_mask = torch.arange(ids.shape[1], device=self.device) < ends
        logits = self(lambda: self.denoiser(ids, attention_mask, positions.minimum(ends - 1)))
        logprobs = logits.float().log_softmax(2).gather(2, targets[..., None])[..., 0][positions < ends]
        return logprobs, torch.zeros_like(logprobs)
