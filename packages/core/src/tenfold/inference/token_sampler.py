"""Token sampling on the device, with no host synchronisation: the inverse CDF at pre-drawn uniforms."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tenfold.inference.sequence import EngineSequence
from tenfold.modeling.device import to_device
from tenfold.modeling.logit_constraints import (
    EXCLUDED_LOGIT,
    NO_TOKEN,
    AllowedTokens,
    ban_tokens,
    deduplicate,
    pad_token_ids,
)
from tenfold.utils.errors import require

VOCABULARY_BLOCK = 128
GREEDY = math.inf  # as a uniform it lies past the end of every CDF, which selects the most likely token


def _select_index(masses: Tensor, cdf: Tensor, points: Tensor, ranking: Tensor) -> Tensor:
    """Return the first index with mass whose `cdf` reaches the row's point, or else the argmax of `ranking`."""
    return torch.where((cdf >= points) & (masses > 0), torch.inf, ranking).argmax(-1, keepdim=True)


def invert_cdf(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's column and its log-prob. It selects a block first, since a scan of all columns is slow."""
    if padding := -logits.shape[1] % VOCABULARY_BLOCK:
        logits = pad(logits, (0, padding), value=EXCLUDED_LOGIT)
    blocks, temperatures = logits.unflatten(1, (-1, VOCABULARY_BLOCK)), temperatures[:, None]
    block_max = blocks.amax(-1).float()
    row_max = block_max.amax(-1, keepdim=True)
    masses = (blocks - block_max[..., None]).div_(temperatures[..., None]).exp_().sum(-1)
    masses = masses * ((block_max - row_max) / temperatures).exp()
    cdf = masses.cumsum(-1)
    points = uniforms[:, None] * cdf[:, -1:]
    block = _select_index(masses, cdf, points, block_max)
    scaled = (blocks.gather(1, block[..., None].expand(-1, -1, VOCABULARY_BLOCK))[:, 0] - row_max) / temperatures
    offset = _select_index(scaled.exp(), scaled.exp().cumsum(-1), points - (cdf - masses).gather(1, block), scaled)
    return (block * VOCABULARY_BLOCK + offset)[:, 0], (scaled.gather(1, offset) - cdf[:, -1:].log())[:, 0]


class SamplingTensors(NamedTuple):
    """The sampling parameters of a batch, for several consecutive steps."""

    temperatures: Tensor  # [rows]
    top_k: Tensor  # [rows]; the vocabulary's size where it is off
    top_p: Tensor  # [rows]; infinite where it is off
    end_ids: Tensor  # [rows, count]
    min_steps: Tensor  # [rows]; `end_ids` are banned in earlier steps
    uniforms: Tensor  # [rows, steps]
    candidate_count: int  # how many of the largest logits top-k and top-p need; 0 if no row uses either

    @classmethod
    def build(
        cls, sequences: Sequence[EngineSequence], step_count: int, vocab_size: int, device: torch.device
    ) -> SamplingTensors:
        params = [sequence.params for sequence in sequences]
        top_k = np.array(
            [min(row.top_k or vocab_size, vocab_size) if row.temperature else vocab_size for row in params]
        )
        top_p = np.array([row.top_p if row.temperature and row.top_p < 1 else np.inf for row in params])
        max_top_k = int(top_k[(top_k < vocab_size) | (top_p < 1)].max(initial=0))
        uniforms = [
            sequence.peek_uniforms(step_count) if sequence.params.temperature else [GREEDY] * step_count
            for sequence in sequences
        ]
        return cls(
            to_device([row.temperature or 1.0 for row in params], device, torch.float32),
            to_device(top_k, device),
            to_device(top_p, device, torch.float32),
            to_device(pad_token_ids([() if row.choices else row.end_ids for row in params]), device),
            to_device([sequence.params.min_tokens - len(sequence.ids) for sequence in sequences], device),
            to_device(np.array(uniforms, dtype=np.float32), device),
            max_top_k and 2 ** (max_top_k - 1).bit_length(),  # few values, as each one has its own CUDA graph
        )


def _truncate_logits(logits: Tensor, sampling: SamplingTensors) -> Tensor:
    """Apply top-k and then top-p, in place."""
    candidates, columns = logits.topk(min(sampling.candidate_count, logits.shape[1]))
    is_excluded = torch.arange(candidates.shape[1], device=logits.device) >= sampling.top_k[:, None]
    probs = (candidates / sampling.temperatures[:, None]).masked_fill_(is_excluded, -torch.inf).softmax(-1)
    is_excluded |= probs.cumsum(-1) - probs >= sampling.top_p[:, None]
    is_truncated = (sampling.top_k <= candidates.shape[1]) | (sampling.top_p < 1)
    logits.masked_fill_(is_truncated[:, None], EXCLUDED_LOGIT)
    return logits.scatter_(1, columns, candidates.masked_fill_(is_excluded, EXCLUDED_LOGIT))


def sample_tokens(
    logits: Tensor, sampling: SamplingTensors, step: Tensor, invert: Callable[..., tuple[Tensor, Tensor]] = invert_cdf
) -> tuple[Tensor, Tensor]:
    """Return each row's column and its log-prob for `step`, a tensor of shape [1]. It modifies `logits`."""
    logits = ban_tokens(logits, sampling.end_ids.where((step < sampling.min_steps)[:, None], NO_TOKEN))
    if sampling.candidate_count:
        logits = _truncate_logits(logits, sampling)
    return invert(logits, sampling.temperatures, sampling.uniforms.index_select(1, step).flatten())


def require_finite(logprobs: np.ndarray) -> None:
    """Raise if the model's outputs are not finite."""
    require(np.isfinite(logprobs).all(), "The model's outputs are not finite. If it was trained, lower train.lr.")


def append_next_tokens(
    sequences: Sequence[EngineSequence],
    compute_logits: Callable[[list[int], AllowedTokens | None], Tensor],
    vocab_size: int,
    device: torch.device,
) -> None:
    """Sample one token for each sequence. `compute_logits` returns new logits for the sequences at given indices."""
    for has_choices in (True, False):
        if indices := [index for index, row in enumerate(sequences) if bool(row.params.choices) == has_choices]:
            batch = [sequences[index] for index in indices]
            allowed = _build_allowed_tokens(batch, device) if has_choices else None
            logits, sampling = compute_logits(indices, allowed), SamplingTensors.build(batch, 1, vocab_size, device)
            outputs = sample_tokens(logits, sampling, torch.zeros(1, dtype=torch.int64, device=device))
            columns, logprobs = (tensor.cpu().numpy() for tensor in outputs)
            require_finite(logprobs)
            if allowed and any(sequence.request.return_choice_probs for sequence in batch):
                _set_choice_probs(batch, (logits / sampling.temperatures[:, None]).softmax(-1), allowed)
            token_ids = allowed.token_ids[columns] if allowed else columns
            for sequence, token, logprob in zip(batch, token_ids.tolist(), logprobs.tolist(), strict=True):
                sequence.append_sampled_tokens([token], [logprob])


def _build_allowed_tokens(sequences: Sequence[EngineSequence], device: torch.device) -> AllowedTokens:
    token_sets, indices = deduplicate([sequence.params.get_allowed_tokens(sequence.ids) for sequence in sequences])
    return AllowedTokens.build(token_sets, indices, device)


def _set_choice_probs(sequences: Sequence[EngineSequence], probs: Tensor, allowed: AllowedTokens) -> None:
    for sequence, row in zip(sequences, probs.cpu().numpy(), strict=True):
        if sequence.request.return_choice_probs:
            tokens = sequence.params.get_allowed_tokens(sequence.ids)
            sequence.choice_probs = dict(
                zip(tokens, row[np.searchsorted(allowed.token_ids, tokens)].tolist(), strict=True)
            )
