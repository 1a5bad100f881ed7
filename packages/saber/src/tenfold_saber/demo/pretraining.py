"""Train a small masked diffusion model from scratch on `task=list_programs`, with the core's trainer."""

import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from tenfold.distributed.base import Placement
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.episode import Problem
from tenfold.orchestrator.checkpointer import save_model
from tenfold.orchestrator.supervised import iterate_training_steps
from tenfold.rl.dataset import select_shuffled_batch
from tenfold.run.run import Run
from tenfold.sampling.chat import ChatRenderer
from tenfold.types.samples import WeightedSample
from tenfold.types.sampling import SamplingParams
from tenfold.types.training import TrainConfig, sum_weighted_logprobs
from tenfold.utils.errors import require
from tenfold.utils.files import write_directory_atomically
from tenfold.utils.seeds import derive_seed
from tenfold_saber.demo.list_programs import sample_program
from tenfold_saber.model_config import MaskedModelConfig

TOKEN_PATTERN = r"\n+ *| ?\w+| ?[^\w\s]+"
END, MASK, UNKNOWN = "<end>", "<mask>", "<unknown>"
HEAD_SIZE = 24
NUMBER_WEIGHT = 4  # the loss weight of number tokens, since copying them from the prompt is learned last


@dataclass
class PretrainingConfig(TrainConfig):
    """The size and the training schedule of the laptop model."""

    steps: int = 0  # optimizer steps; with 0, model.name is loaded instead
    examples: int = 16  # the batch size
    layers: int = 3  # transformer layers
    width: int = 96  # the hidden size
    seed: int = 0  # separate from the run's seed, so that runs with different seeds share the model
    save_every: int = field(default=500, compare=False)  # steps between checkpoints
    lr: float = 2e-3  # the peak learning rate
    warmup_steps: int = 30  # of the learning rate schedule
    lora_rank: int = 0  # 0 trains all the weights
    micro_tokens: int | None = field(default=8192, compare=False)  # tokens per micro-batch

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.steps >= 0 and min(self.examples, self.layers) >= 1,
            "pretrain.examples and pretrain.layers must be at least 1.",
        )
        require(self.width > 0 and self.width % HEAD_SIZE == 0, f"pretrain.width must be a multiple of {HEAD_SIZE}.")

    def ensure_model(
        self,
        model_config: MaskedModelConfig,
        problems: Sequence[Problem],
        length: int,
        directory: Path,
        run: Run,
        placement: Placement,
    ) -> MaskedModelConfig:
        """Return the config of the model in `directory`, after training it or resuming its training if needed."""
        if not (directory / "model").exists():
            if not (directory / "start").exists():
                with write_directory_atomically(directory / "start") as staging_directory:
                    self._write_initial_model(problems, staging_directory)
            self._train_model(
                replace(model_config, name=str(directory / "start")), problems, length, directory, run, placement
            )
        shutil.rmtree(directory / "checkpoints", ignore_errors=True)
        return replace(model_config, name=str(directory / "model"))

    def _write_initial_model(self, problems: Sequence[Problem], directory: Path) -> None:
        import torch
        import transformers
        from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

        rng, tokenizer = random.Random(0), Tokenizer(models.WordLevel(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(TOKEN_PATTERN), "isolated")
        tokenizer.decoder = decoders.Fuse()
        texts = [
            text
            for problem in problems
            for text in (problem.data.question + "\n", sample_program(problem.data.columns, rng))
        ]
        tokenizer.train_from_iterator(
            texts, trainers.WordLevelTrainer(special_tokens=[END, MASK, UNKNOWN], show_progress=False)
        )
        special_tokens = {"eos_token": END, "mask_token": MASK, "unk_token": UNKNOWN}
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(directory)
        # Learned position embeddings distinguish the masks at once. Rotary ones need several times more steps.
        config = transformers.GPT2Config(
            vocab_size=tokenizer.get_vocab_size(),
            n_embd=self.width,
            n_inner=2 * self.width,
            n_layer=self.layers,
            n_head=self.width // HEAD_SIZE,
            n_positions=256,
            activation_function="gelu",
            initializer_range=0.05,
            bos_token_id=0,
            eos_token_id=0,
        )
        transformers.utils.logging.disable_progress_bar()
        torch.manual_seed(self.seed)
        transformers.GPT2LMHeadModel(config).save_pretrained(directory)

    def _train_model(
        self,
        initial_model: MaskedModelConfig,
        problems: Sequence[Problem],
        length: int,
        directory: Path,
        run: Run,
        placement: Placement,
    ) -> None:
        workers = TrainWorkerGroup(placement, initial_model, replace(self, decay_steps=self.steps), self.seed)
        renderer = ChatRenderer(initial_model)
        encode_question = cache(lambda question: renderer.encode_prompt([{"role": "user", "content": question}]))
        tokens = renderer.tokenizer.convert_ids_to_tokens(range(len(renderer.tokenizer)))
        weights = np.array([NUMBER_WEIGHT if token.strip().isdigit() else 1 for token in tokens], dtype=np.float32)
        for step in iterate_training_steps(workers, run, directory, "pretraining", self.steps, self.save_every, {}):
            seed = derive_seed(self.seed, step)
            rng, mask_rng, samples = random.Random(seed), np.random.default_rng(seed), []
            for problem in select_shuffled_batch(problems, self.seed, step, self.examples):
                ids = renderer.encode_completion(sample_program(problem.data.columns, rng))
                require(len(ids) <= length, f"The programs need sampling.max_tokens of at least {len(ids)}.")
                response = ids + ids[-1:] * (length - len(ids))
                masked = mask_rng.permutation(length) < rng.randint(1, length)  # a uniformly random mask count
                prompt = encode_question(problem.data.question)
                samples.append(WeightedSample(prompt, response, SamplingParams(), masked * weights[response]))
            total_weight = sum(np.sum(sample.weight) for sample in samples)
            samples = [replace(sample, weight=-sample.weight / total_weight) for sample in samples]
            workers.train_step(samples, sum_weighted_logprobs)
        save_model(workers, renderer, directory / "model")
        workers.release_model()
