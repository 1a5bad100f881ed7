"""One worker's part of a model that computes log-probs and takes optimizer steps."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from tenfold.modeling import fsdp, lora
from tenfold.modeling.device import explain_out_of_memory
from tenfold.modeling.export import export_model
from tenfold.modeling.loading import explain_loading_out_of_memory, load_model
from tenfold.modeling.self_check import enable_packing
from tenfold.modeling.shards import write_shards
from tenfold.trainer.checkpoint_migration import read_optimizer_state
from tenfold.trainer.micro_batches import MIN_GPU_TOKENS, choose_token_budget, sort_micro_batches, split_micro_batches
from tenfold.trainer.optimizer import Optimizer
from tenfold.trainer.path_selection import compute_check_loss, sample_gradients, select_training_path
from tenfold.types.model import ModelConfig
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams
from tenfold.types.training import Objective, StepResult, TrainConfig

MEMORY_ADVICE = (
    "Lower train.micro_tokens or sampling.max_tokens, set train.gradient_checkpointing=true, "
    "use LoRA (train.lora_rank=16), or raise runner.workers."
)
# Sharded ranks must make the same number of passes; one that has no samples left computes this instead.
PADDING_SAMPLE = TrainingSample([0], [0], SamplingParams())


class TrainWorker:
    """Without `config` the model is frozen. With several workers, every rank makes every call."""

    @explain_loading_out_of_memory
    def __init__(self, model_config: ModelConfig, config: TrainConfig | None = None, seed: int = 0) -> None:
        self.config, self.model = config, load_model(model_config, config, seed)
        if config:
            trained = {name: value for name, value in self.model.hf_model.named_parameters() if value.requires_grad}
            self.optimizer = Optimizer(trained, config, self.model.dtype)
        enable_packing(self.model)
        self.micro_tokens = config.micro_tokens if config else None  # None derives it from the available memory
        self.fallback_messages = select_training_path(self.model, self._probe)

    def get_description(self) -> dict[str, Any]:
        return self.model.get_description() | {
            "features": [str(self.model.path)],
            "fallback_messages": self.fallback_messages,
        }

    @torch.no_grad()
    @explain_out_of_memory("scoring", MEMORY_ADVICE)
    def compute_logprobs(self, samples: Sequence[TrainingSample], use_adapter: bool = True) -> list[Any]:
        """Return each sample's `TokenScores`, or the scores of another head."""
        with nullcontext() if use_adapter else lora.disable_adapter(self.model.hf_model):
            return self._run_micro_batches(samples, None, self._get_token_budget())[1]

    def compute_gradients(self, samples: Sequence[TrainingSample], objective: Objective) -> tuple[float, list[Any]]:
        """Set the master weights' gradients. Return the loss over all ranks, and each sample's scores."""
        while True:
            self.optimizer.zero_grad()
            token_budget = self._get_token_budget()
            try:
                loss, scores = self._run_micro_batches(samples, objective, token_budget)
                return fsdp.all_reduce_scalar(loss, ReduceOp.SUM), scores
            except torch.OutOfMemoryError:
                # The derived budget is an estimate. A sharded rank cannot retry without the others.
                if (self.config and self.config.micro_tokens) or fsdp.is_sharded() or token_budget <= MIN_GPU_TOKENS:
                    raise
                self.micro_tokens = token_budget // 2

    @explain_out_of_memory("training", MEMORY_ADVICE)
    def train_step(self, samples: Sequence[TrainingSample], objective: Objective) -> StepResult:
        """Take one optimizer step on the sum of `objective` over all ranks' samples."""
        loss, scores = self.compute_gradients(samples, objective)
        return StepResult(loss, self.optimizer.step(loss), scores)

    def _get_token_budget(self) -> int:
        if self.micro_tokens:
            return self.micro_tokens
        if self.config and torch.is_grad_enabled():
            return choose_token_budget(
                self.model, self.optimizer.masters.values(), not self.config.gradient_checkpointing
            )
        return choose_token_budget(self.model, (), keeps_all_layers=False)

    def _run_micro_batches(
        self, samples: Sequence[TrainingSample], objective: Objective | None, token_budget: int
    ) -> tuple[float, list[Any]]:
        """Run the backward pass too if there is an `objective`. Nothing is read from the device until the end."""
        sequences = [sample.input_ids for sample in samples]
        batches = split_micro_batches(sequences, token_budget, self.model.path)
        if fsdp.is_sharded():
            batches = sort_micro_batches(batches, sequences, self.model.path)
        batches += [[]] * (int(fsdp.all_reduce_scalar(len(batches), ReduceOp.MAX)) - len(batches))
        losses, outputs = [], []
        for indices in batches:
            batch = [samples[index] for index in indices]
            first, second = self.model.compute_scores(batch or [PADDING_SAMPLE])
            if objective:
                loss = objective(batch, first, second) if batch else 0 * first.sum()
                loss.backward()
                losses.append(loss.detach())
            outputs.append((first.detach(), second.detach()))
        scores: list[Any] = [None] * len(samples)
        for indices, tensors in zip(batches, outputs, strict=True):
            ends = np.cumsum([len(samples[index].response) for index in indices], dtype=int)
            by_sample = (np.split(tensor.cpu().numpy(), ends) for tensor in tensors)
            for index, *arrays in zip(indices, *by_sample, strict=False):
                scores[index] = self.model.scores_class(*arrays)
        return sum((loss.item() for loss in losses), 0.0), scores

    def _probe(self, samples: Sequence[TrainingSample]) -> dict[str, Tensor]:
        """Passes with and without gradients are compiled separately, so both are run."""

        def concatenate_outputs(scores: list[Any]) -> Tensor:
            return torch.from_numpy(np.concatenate([outputs for outputs, _ in scores]))

        results = {"outputs": concatenate_outputs(self.compute_logprobs(samples))}
        if self.config:
            try:
                _, scores = self._run_micro_batches(samples, compute_check_loss, self._get_token_budget())
                results["training outputs"] = concatenate_outputs(scores)
                results["gradients"] = sample_gradients(list(self.optimizer.masters.values()))
            finally:
                self.optimizer.zero_grad()
        return results

    def save_checkpoint(self, directory: Path) -> None:
        """Write the master weights and the optimizer state."""
        write_shards(self.optimizer.get_state(), directory)

    def load_checkpoint(self, directory: Path) -> None:
        """Restore the output of `save_checkpoint`."""
        state = self.optimizer.get_state()
        read_optimizer_state(state, directory)
        self.optimizer.load_state(state)

    def export_model(self, directory: Path, full_precision: bool = True) -> None:
        """Write the fp32 master weights, or without `full_precision` the weights in the compute dtype."""
        export_model(
            self.model, self.optimizer.masters, directory, torch.float32 if full_precision else self.model.dtype
        )
