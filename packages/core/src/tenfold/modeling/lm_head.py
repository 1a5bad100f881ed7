"""The language-model head: log-probs and entropy of given tokens, in chunks that bound the memory of the logits."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from tenfold.modeling.device import to_device
from tenfold.modeling.fused_logprobs import FusedLogprobs, SlicedSoftmaxKernels, SoftmaxKernels
from tenfold.modeling.logit_constraints import EXCLUDED_LOGIT, AllowedTokens, pad_token_ids
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams, TokenIds

CHUNK_LOGITS = {"cpu": 2**26, "cuda": 2**29}


class _Constraint(NamedTuple):
    """The part of `SamplingParams` that applies at one position."""

    temperature: float
    allowed: TokenIds = ()
    banned: TokenIds = ()


def _index_constraints(samples: Sequence[TrainingSample]) -> tuple[list[_Constraint], np.ndarray]:
    """Return the distinct constraints, and the index of each response token's constraint."""
    table: dict[_Constraint, int] = {}
    indices_by_response: dict[tuple[SamplingParams, TokenIds], list[int]] = {}

    def intern(constraint: _Constraint) -> int:
        return table.setdefault(constraint, len(table))

    parts = []
    for sample in samples:
        params, length, temperature = sample.params, len(sample.response), sample.params.temperature or 1.0
        if params.choices:
            if (key := (params, tuple(sample.response))) not in indices_by_response:
                allowed_sets = (params.get_allowed_tokens(sample.response[:end]) for end in range(length))
                indices_by_response[key] = [intern(_Constraint(temperature, allowed)) for allowed in allowed_sets]
            parts.append(np.array(indices_by_response[key], dtype=np.int64))
        else:
            parts.append(np.full(length, intern(_Constraint(temperature))))
            parts[-1][: params.min_tokens] = intern(_Constraint(temperature, banned=params.end_ids))
    return list(table), np.concatenate(parts)


class LMHead:
    """Computes logits and log-probs from hidden states."""

    def __init__(self, hf_model: Any) -> None:
        config = hf_model.config.get_text_config()
        self.hf_model = hf_model
        self.softcap = getattr(config, "final_logit_softcapping", None)
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    @property
    def projection(self) -> Any:
        return self.hf_model.get_output_embeddings()

    @property
    def vocab_size(self) -> int:
        return self.projection.weight.shape[0]

    def compute_logits(self, hidden: Tensor, allowed: AllowedTokens | None = None) -> Tensor:
        """Return [rows, vocabulary] logits, or with `allowed` masked [rows, allowed.columns] logits."""
        projection = self.projection
        if allowed is None:
            logits = projection(hidden)
        elif isinstance(projection, LoraLayer):  # its `weight` lacks the adapter
            logits = projection(hidden).index_select(1, allowed.columns)
        else:
            # bf16 logits have a resolution of about 0.125, which would tie a judge's scores.
            bias = None if projection.bias is None else projection.bias.index_select(0, allowed.columns).float()
            logits = linear(hidden.float(), projection.weight.index_select(0, allowed.columns).float(), bias)
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits if allowed is None else logits.masked_fill(allowed.is_excluded, EXCLUDED_LOGIT)

    def compute_logprobs(
        self, hidden: Tensor, nodes: np.ndarray, samples: Sequence[TrainingSample], kernels: SoftmaxKernels
    ) -> tuple[Tensor, Tensor]:
        """Return the log-prob and entropy of every response token, given the row of `hidden` that predicts each."""
        constraints, token_constraints = _index_constraints(samples)
        targets = np.concatenate([sample.response for sample in samples]).astype(np.int64)
        # Tokens with the same node and constraint share a row of logits. Rows with choices are sorted first.
        is_free = np.array([not constraint.allowed for constraint in constraints])[token_constraints]
        row_keys = (is_free * len(hidden) + nodes) * len(constraints) + token_constraints
        _, first_tokens, token_rows = np.unique(row_keys, return_index=True, return_inverse=True)
        pair_keys, token_pairs = np.unique(token_rows * self.vocab_size + targets, return_inverse=True)
        pair_rows, pair_targets = np.divmod(pair_keys, self.vocab_size)

        row_count, choice_row_count = len(first_tokens), int((~is_free[first_tokens]).sum())
        chunk_size = max(1, CHUNK_LOGITS[hidden.device.type] // self.vocab_size)
        bounds = [*range(0, choice_row_count, chunk_size), *range(choice_row_count, row_count, chunk_size), row_count]
        states = hidden.index_select(0, to_device(nodes[first_tokens], hidden.device)).split(np.diff(bounds).tolist())
        outputs = []
        for start, end, state in zip(bounds, bounds[1:], states, strict=False):
            pairs = slice(*np.searchsorted(pair_rows, [start, end]))
            row_constraints = token_constraints[first_tokens[start:end]]
            compute_chunk = partial(
                self._compute_chunk,
                constraints,
                row_constraints,
                pair_rows[pairs] - start,
                pair_targets[pairs],
                kernels,
            )
            # The last chunk is the first of the backward pass; the others are recomputed there.
            if end == row_count or not state.requires_grad:
                outputs.append(compute_chunk(state))
            else:
                outputs.append(checkpoint(compute_chunk, state, use_reentrant=False, preserve_rng_state=False))
        logprobs, entropy = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        token_pairs_on_device, token_rows_on_device = to_device(np.stack([token_pairs, token_rows]), hidden.device)
        return logprobs.index_select(0, token_pairs_on_device), entropy.index_select(0, token_rows_on_device)

    def _compute_chunk(
        self,
        constraints: list[_Constraint],
        row_constraints: np.ndarray,
        target_rows: np.ndarray,
        target_columns: np.ndarray,
        kernels: SoftmaxKernels,
        hidden: Tensor,
    ) -> tuple[Tensor, Tensor]:
        device, allowed = hidden.device, None
        temperatures, allowed_sets, banned_sets = zip(*constraints, strict=True)
        if allowed_sets[row_constraints[0]]:
            allowed = AllowedTokens.build(allowed_sets, row_constraints, device)
            target_columns = np.searchsorted(allowed.token_ids, target_columns)
            kernels = SlicedSoftmaxKernels()  # a Triton kernel would be compiled for each number of columns
        return FusedLogprobs.apply(
            self.compute_logits(hidden, allowed),
            to_device(np.array(temperatures, dtype=np.float32)[row_constraints], device),
            to_device(pad_token_ids(banned_sets)[row_constraints], device),
            to_device(target_rows, device),
            to_device(target_columns, device),
            kernels,
        )
