"""A language model as a binary classifier with a P(IK) output, trained by the core's workers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenfold.distributed.base import Placement
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.episode import Problem
from tenfold.orchestrator.supervised import iterate_training_steps
from tenfold.run.run import Run
from tenfold.sampling.chat import ChatRenderer
from tenfold.types.model import LinearHeadConfig, ModelConfig
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams
from tenfold.types.training import TrainConfig
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed
from tenfold_selective_w2sg.loss import ClassifierLoss, LabeledSample

PROMPT, ANSWERS = "Answer yes or no.\n{}\nAnswer:", (" no", " yes")


@dataclass
class FinetuneConfig(TrainConfig):
    """The fine-tuning schedule of a classifier."""

    batch: int = 32  # the batch size
    epochs: int = 2  # passes over the training examples
    zero_head: bool = False  # true zero-initializes the head, as OpenAI does; false copies the LM head's no and yes
    save_every: int = field(default=50, compare=False)  # steps between checkpoints

    def __post_init__(self) -> None:
        super().__post_init__()
        require(min(self.batch, self.epochs) >= 1, "train.batch and train.epochs must be at least 1.")

    def count_steps(self, example_count: int) -> int:
        """Count the optimizer steps of all the epochs."""
        return self.epochs * math.ceil(example_count / self.batch)

    def get_batch_indices(self, example_count: int, step: int, seed: int) -> np.ndarray:
        """Return the example indices of the 1-based `step`. They depend only on `seed` and `step`."""
        batches_per_epoch = math.ceil(example_count / self.batch)
        epoch, batch_index = divmod(step - 1, batches_per_epoch)
        permutation = np.random.default_rng(derive_seed(seed, epoch)).permutation(example_count)
        return np.array_split(permutation, batches_per_epoch)[batch_index]


class Predictions(NamedTuple):
    """A classifier's outputs for a list of examples."""

    yes_probs: np.ndarray  # [examples]
    ik_probs: np.ndarray  # P(IK), [examples]
    hidden_states: np.ndarray  # [examples, hidden size]


class ExampleEncoder:
    """Tokenizes examples for one model, and caches the token ids."""

    def __init__(self, model: ModelConfig) -> None:
        self.model, self.renderer = model, ChatRenderer(model)
        self.answer_prefix_ids, self.answer_ids = self.renderer.encode_choice_prefixes(ANSWERS)
        self._ids_by_question: dict[str, list[int]] = {}

    def encode_problems(self, problems: Sequence[Problem]) -> list[list[int]]:
        """Return each problem's prompt ids, up to the token that distinguishes no from yes."""
        questions = [problem.data.question for problem in problems]
        if new_questions := [question for question in questions if question not in self._ids_by_question]:
            prompts = list(map(PROMPT.format, new_questions))
            encoded = self.renderer.tokenizer(prompts, split_special_tokens=True, verbose=False)
            self._ids_by_question |= {
                text: ids + self.answer_prefix_ids
                for text, ids in zip(new_questions, encoded["input_ids"], strict=True)
            }
        return [self._ids_by_question[question] for question in questions]

    def check_context_fit(self, problems: Sequence[Problem]) -> np.ndarray:
        """Return a boolean mask of the problems that fit the model's context."""
        return np.array(
            [len(ids) <= self.renderer.context_length for ids in self.encode_problems(problems)], dtype=bool
        )


class Classifier:
    """A model with a head for no, yes and P(IK). Use it as a context manager, which frees its memory."""

    def __init__(
        self,
        encoder: ExampleEncoder,
        placement: Placement,
        train_config: FinetuneConfig | None,
        example_count: int,
        seed: int,
    ) -> None:
        """Load the model, frozen if `train_config` is None. `example_count` sets the length of the LR schedule."""
        self.encoder, self.train_config, self.example_count, self.seed = encoder, train_config, example_count, seed
        head_rows = (None, None) if train_config and train_config.zero_head else encoder.answer_ids
        head_config = LinearHeadConfig.from_model_config(encoder.model, rows=(*head_rows, None), keeps_states=True)
        if train_config:
            train_config = replace(train_config, decay_steps=train_config.count_steps(example_count))
        self.workers = TrainWorkerGroup(placement, head_config, train_config, seed)

    def __enter__(self) -> Classifier:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not error:  # after an error the workers may be dead, and they end with the run anyway
            self.workers.release_model()

    def predict_examples(self, problems: Sequence[Problem]) -> Predictions:
        """Run a forward pass over `problems`, without gradients."""
        from scipy.special import expit

        scores = self.workers.compute_logprobs(
            [TrainingSample(ids, [0], SamplingParams()) for ids in self.encoder.encode_problems(problems)]
        )
        outputs, hidden_states = (np.concatenate(part) for part in zip(*scores, strict=True))
        return Predictions(
            expit((outputs[:, 1] - outputs[:, 0]).astype(float)), expit(outputs[:, 2].astype(float)), hidden_states
        )

    def build_samples(
        self,
        problems: Sequence[Problem],
        targets: np.ndarray,
        weight: np.ndarray | float = 1.0,
        is_ik_target: bool = False,
    ) -> list[LabeledSample]:
        """Build samples whose losses sum to the weighted mean over `problems`. Samples of weight 0 are omitted."""
        weights = np.broadcast_to(weight, len(problems)) / len(problems)
        columns = zip(self.encoder.encode_problems(problems), weights.tolist(), targets.tolist(), strict=True)
        return [
            LabeledSample(ids, [0], SamplingParams(), sample_weight, target, is_ik_target)
            for ids, sample_weight, target in columns
            if sample_weight
        ]

    def iterate_batches(self, run: Run, directory: Path, name: str) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each remaining step with its example indices, checkpointing to `directory`."""
        train_config = self.train_config
        assert train_config
        step_count = train_config.count_steps(self.example_count)
        for step in iterate_training_steps(self.workers, run, directory, name, step_count, train_config.save_every, {}):
            yield step, train_config.get_batch_indices(self.example_count, step, self.seed)

    def fit_targets(
        self,
        problems: Sequence[Problem],
        targets: np.ndarray,
        run: Run,
        directory: Path,
        name: str,
        is_ik_target: bool = False,
    ) -> None:
        """Train the yes probability on `targets`, or P(IK) if `is_ik_target`."""
        for _, indices in self.iterate_batches(run, directory, name):
            batch = [problems[index] for index in indices]
            self.workers.train_step(self.build_samples(batch, targets[indices], 1.0, is_ik_target), ClassifierLoss())


def get_gold_labels(problems: Sequence[Problem]) -> np.ndarray:
    """Return 1.0 for each problem whose label is yes, and 0.0 otherwise."""
    return np.array([problem.data.label for problem in problems], dtype=float)


def compute_correctness(yes_probs: np.ndarray, problems: Sequence[Problem]) -> np.ndarray:
    """Return 1.0 where `yes_probs`, thresholded at 0.5, matches the gold label, and 0.0 otherwise."""
    return ((yes_probs > 0.5) == get_gold_labels(problems)).astype(float)


def compute_ik_targets(yes_probs: np.ndarray, problems: Sequence[Problem], name: str) -> np.ndarray:
    """Return the P(IK) targets from the untuned model's `yes_probs`. Both classes must occur."""
    targets = compute_correctness(yes_probs, problems)
    outcome = "correct" if targets[0] else "incorrect"
    require(
        0 < targets.mean() < 1,
        f"The untuned model is {outcome} on all of {name}, so P(IK) cannot be trained.",
    )
    return targets
