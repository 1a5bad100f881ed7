"""The device tensors that a decode step reads and updates in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tenfold.inference.sequence import EngineSequence
from tenfold.inference.token_sampler import SamplingTensors
from tenfold.modeling.device import to_device


class DecodeState(NamedTuple):
    """Unless noted otherwise, each tensor has one entry per row. A row with length 0 is inactive."""

    token_ids: Tensor  # the input of the next step
    lengths: Tensor  # of the context, including that token
    position_offsets: Tensor
    max_steps: Tensor
    step_counts: Tensor  # tokens generated so far in this batch
    table_addresses: Tensor  # of the block tables, for paged attention
    step: Tensor  # [1]
    output_ids: Tensor  # [rows, steps]
    output_logprobs: Tensor  # [rows, steps]
    sampling: SamplingTensors

    @classmethod
    def build(
        cls,
        sequences: Sequence[EngineSequence],
        table_addresses: np.ndarray,
        row_count: int,
        step_count: int,
        vocab_size: int,
        device: torch.device,
    ) -> DecodeState:
        """Rows past the end of `sequences` are inactive padding."""
        fields = np.zeros((6, row_count), dtype=np.int64)
        fields[:4, : len(sequences)] = np.transpose(
            [
                (row.ids[-1], row.length, row.position_offset, len(row.block_table) - row.cached_count)
                for row in sequences
            ]
        )
        fields[5, : len(table_addresses)] = table_addresses
        padded = [*sequences, *[sequences[0]] * (row_count - len(sequences))]
        token_ids, lengths, offsets, max_steps, step_counts, addresses = (to_device(row, device) for row in fields)
        return cls(
            token_ids,
            lengths,
            offsets,
            max_steps,
            step_counts,
            addresses,
            step=torch.zeros(1, dtype=torch.int64, device=device),
            output_ids=torch.zeros(row_count, step_count, dtype=torch.int64, device=device),
            output_logprobs=torch.zeros(row_count, step_count, device=device),
            sampling=SamplingTensors.build(padded, step_count, vocab_size, device),
        )

    def clone(self) -> DecodeState:
        """Return a copy that shares no tensor with this state."""
        state = DecodeState._make(map(_clone_if_tensor, self))
        return state._replace(sampling=SamplingTensors._make(map(_clone_if_tensor, self.sampling)))

    def get_tensors(self) -> list[Tensor]:
        """Return every tensor, in an order that is the same for all states."""
        return [value for value in (*self, *self.sampling) if isinstance(value, Tensor)]

    def compute_positions(self) -> Tensor:
        """Inactive rows get position 0, which is inside every position embedding."""
        return (self.lengths + self.position_offsets - 1).clamp_(min=0)

    def record_tokens(self, token_ids: Tensor, logprobs: Tensor) -> None:
        """Store the step's outputs, and deactivate the rows that reached an end token or their step limit."""
        self.output_ids.index_copy_(1, self.step, token_ids[:, None])
        self.output_logprobs.index_copy_(1, self.step, logprobs[:, None])
        self.token_ids.copy_(token_ids.where(logprobs.isfinite(), 0))  # NaN logits can select a padding column
        self.step.add_(1)
        is_active = self.lengths > 0
        self.step_counts.add_(is_active)
        is_active &= (self.step < self.max_steps) & (token_ids[:, None] != self.sampling.end_ids).all(1)
        self.lengths.add_(1).mul_(is_active)


def _clone_if_tensor(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
