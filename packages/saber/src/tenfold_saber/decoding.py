"""The decoding loop. Each row has its own state, and leaves the batch when it finishes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed
from tenfold_saber.decoder import Decoder, DecodingStep


class MaskPredictor(Protocol):
    """The model interface of `decode`. `Denoiser` implements it for transformers models."""

    mask_id: int
    device: torch.device

    def __call__(self, ids: Tensor, attention_mask: Tensor, positions: Tensor) -> Tensor:
        """Return the logits at `positions`, [batch, length, vocabulary]. `attention_mask` is false at padding."""


class StepTrace(NamedTuple):
    """The changes of one decoding step to one sequence."""

    tokens: list[int]  # after the step's commits, and before its remasking
    committed: list[int]  # positions
    remasked: list[int]  # positions


@dataclass
class DecodingResult:
    """The generated tokens of one prompt, and their cost."""

    tokens: list[int] = field(default_factory=list)  # all the positions, also those after an end token
    passes: int = 0  # forward passes
    remasked: int = 0  # remasked tokens, summed over the steps
    trace_steps: list[StepTrace] = field(default_factory=list)  # only with `trace=True`


@torch.no_grad()
def decode(
    model: MaskPredictor,
    prompts: Sequence[Sequence[int]],
    length: int,
    decoder: Decoder,
    temperature: float = 0.0,
    seeds: Sequence[int] | None = None,
    trace: bool = False,
) -> list[DecodingResult]:
    """Generate `length` tokens after each prompt. Results do not depend on the batch, up to rounding.

    `seeds` has one seed per prompt, by default derived from the prompt. `trace` records every step.
    """
    results, device = [DecodingResult() for _ in prompts], model.device
    if not (prompts and length):
        return results
    seeds = [derive_seed(*prompt) for prompt in prompts] if seeds is None else seeds
    require(len(seeds) == len(prompts), "seeds must have one entry per prompt.")
    rngs = [np.random.default_rng(seed) for seed in seeds]
    sequences = [torch.tensor([*prompt, *[model.mask_id] * length]) for prompt in prompts]
    ids, offsets = pad_sequence(sequences, batch_first=True).to(device), torch.arange(length, device=device)
    positions = torch.tensor(list(map(len, prompts)), device=device)[:, None] + offsets
    block_size = decoder.block or length
    rows, block_ends = list(range(len(prompts))), torch.full_like(positions[:, :1], block_size)
    memory: dict[str, Tensor] = {}
    while rows:
        ids = ids[:, : int(positions.max()) + 1]
        logits = model(ids, torch.arange(ids.shape[1], device=device) <= positions[:, -1:], positions).float()
        logits[..., model.mask_id] = -torch.inf
        noise = torch.as_tensor(np.stack([rngs[row].random((2, length)) for row in rows]), device=device)
        probabilities, tokens = logits.softmax(2), ids.gather(1, positions)
        candidates = _sample_tokens(logits / temperature, noise[:, 0]) if temperature else logits.argmax(2)
        confidence = probabilities.gather(2, candidates[..., None])[..., 0]
        require(confidence.isfinite().all(), "The model's outputs are not finite.")
        is_mask, visible = tokens == model.mask_id, offsets < block_ends
        step = DecodingStep(
            probabilities,
            confidence,
            candidates.where(is_mask, tokens),
            visible,
            is_mask & visible,
            noise[:, 1],
            memory,
        )

        drafted = decoder.select_commits(step)
        is_block_done = ~(step.masked & ~drafted).any(1, keepdim=True)  # a block's last step remasks nothing
        remasked = decoder.select_remasks(step, drafted) & ~is_block_done
        require(
            (drafted.sum(1) > remasked.sum(1)).all(),
            "The decoder must commit more tokens than it remasks in each step.",
        )
        tokens = candidates.where(drafted, tokens)
        ids.scatter_(1, positions, tokens.masked_fill(remasked, model.mask_id))

        done = (is_block_done & (block_ends >= length))[:, 0].tolist()
        block_ends = block_ends + block_size * is_block_done
        for batch_index, (row, remask_count) in enumerate(zip(rows, remasked.sum(1).tolist(), strict=True)):
            result = results[row]
            result.passes, result.remasked = result.passes + 1, result.remasked + remask_count
            if trace:
                committed_offsets = offsets[drafted[batch_index]].tolist()
                remasked_offsets = offsets[remasked[batch_index]].tolist()
                result.trace_steps.append(StepTrace(tokens[batch_index].tolist(), committed_offsets, remasked_offsets))
            if done[batch_index]:
                result.tokens = tokens[batch_index].tolist()
        if any(done):
            active = [batch_index for batch_index, is_done in enumerate(done) if not is_done]
            rows = [rows[batch_index] for batch_index in active]
            ids, positions, block_ends = ids[active], positions[active], block_ends[active]
            memory = {name: tensor[active] for name, tensor in memory.items()}
    return results


def _sample_tokens(logits: Tensor, uniform: Tensor) -> Tensor:
    """Sample by inverse CDF, in float64 so that the tail of a large vocabulary is not rounded away."""
    cumulative = logits.double().softmax(2).cumsum(2)
    return torch.searchsorted(cumulative, (1 - uniform[..., None]) * cumulative[..., -1:])[..., 0]
