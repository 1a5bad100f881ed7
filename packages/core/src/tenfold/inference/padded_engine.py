"""The engine for models that cannot run on packed tokens: static batches through transformers' `generate`."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tenfold.inference.base import BaseEngine
from tenfold.inference.engine import explain_sampling_out_of_memory
from tenfold.inference.sequence import EngineSequence
from tenfold.inference.token_sampler import append_next_tokens
from tenfold.modeling.language_model import LanguageModel
from tenfold.modeling.logit_constraints import EXCLUDED_LOGIT, AllowedTokens
from tenfold.types.sampling import Completion, Request
from tenfold.utils.errors import require


class PaddedEngine(BaseEngine):
    """`generate` keeps the model's own kind of cache, and a logits processor imposes the sampled tokens."""

    def __init__(self, model: LanguageModel, max_sequences: int) -> None:
        super().__init__(model)
        self.max_sequences = max_sequences
        self.waiting: list[EngineSequence] = []

    def sleep(self, kept_ids: Collection[int] = ()) -> dict[int, int]:
        self.waiting = [sequence for sequence in self.waiting if sequence.request_id in kept_ids]
        return super().sleep()

    def add_request(self, request_id: int, request: Request) -> None:
        reason = self.model.padded_fallback_reason
        require(not request.images, f"Images cannot be sampled on the plain padded path ({reason}). Use sampler=vllm.")
        self.waiting.append(EngineSequence(request_id, request))

    def has_unfinished_requests(self) -> bool:
        return bool(self.waiting)

    @torch.inference_mode()
    @explain_sampling_out_of_memory
    def step(self) -> dict[int, Completion]:
        batch, self.waiting = self.waiting[: self.max_sequences], self.waiting[self.max_sequences :]
        if unfinished := [sequence for sequence in batch if not sequence.finish_reason]:
            self._generate_batch(unfinished)
        return {sequence.request_id: sequence.to_completion() for sequence in batch}

    def _generate_batch(self, sequences: list[EngineSequence]) -> None:
        model = self.model
        prompts = [torch.tensor(sequence.prompt) for sequence in sequences]
        padded = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left").to(model.device)

        def impose_tokens(token_ids: Tensor, logits: Tensor) -> Tensor:
            step = token_ids.shape[1] - padded.shape[1]  # a sequence is ahead of this by its forced tokens
            rows = [
                row
                for row, sequence in enumerate(sequences)
                if not sequence.finish_reason and len(sequence.ids) == step
            ]

            def select_logits(indices: list[int], allowed: AllowedTokens | None) -> Tensor:
                selected = logits[[rows[index] for index in indices]]
                return (
                    selected[:, allowed.columns].masked_fill(allowed.is_excluded, EXCLUDED_LOGIT)
                    if allowed
                    else selected
                )

            append_next_tokens([sequences[row] for row in rows], select_logits, logits.shape[1], model.device)
            next_ids = torch.tensor([sequence.ids[: step + 1][-1:] for sequence in sequences], device=model.device)
            return torch.full_like(logits, -torch.inf).scatter_(1, next_ids, 0.0)

        def get_finished_rows(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([bool(sequence.finish_reason) for sequence in sequences], device=model.device)

        model.hf_model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=max(sequence.params.max_length for sequence in sequences),
            do_sample=False,
            synced_gpus=False,
            logits_processor=[impose_tokens],
            stopping_criteria=[get_finished_rows],
        )
