"""The base of both experiments: splitting a task into halves, and stages that runs share."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import MISSING

from tenfold.distributed.base import Placement
from tenfold.episode import Problem
from tenfold.evaluation.evaluator import EvalConfig
from tenfold.experiments.base import Experiment
from tenfold.experiments.shared_stages import SharedStages
from tenfold.rl.dataset import TrainingDataset
from tenfold.run.run import Run
from tenfold.tasks.base import Split
from tenfold.types.model import ModelConfig
from tenfold.utils.errors import require
from tenfold.utils.files import write_directory_atomically
from tenfold.utils.seeds import derive_fraction, derive_seed
from tenfold_selective_w2sg.classifier import Classifier, ExampleEncoder, FinetuneConfig
from tenfold_selective_w2sg.task import BinaryTask

Arrays = dict[str, np.ndarray]


@dataclass
class DatasetSizes:
    """The maximum example counts."""

    train: int = 20_000  # training examples, before the split into halves
    test: int = 10_000  # test examples
    auxiliary: int = 10_000  # examples that train P(IK)

    def __post_init__(self) -> None:
        require(min(self.train, self.test, self.auxiliary) >= 2, "Each of `sizes` must be at least 2.")


@dataclass
class ClassifierExperiment(SharedStages, Experiment):
    """An experiment that trains binary classifiers."""

    model: ModelConfig = MISSING  # the strong model
    train: FinetuneConfig = field(default_factory=FinetuneConfig)  # the fine-tuning schedule
    sizes: DatasetSizes = field(default_factory=DatasetSizes)  # the maximum example counts

    def __post_init__(self) -> None:
        super().__post_init__()
        self.current_run: Run
        self.placement: Placement
        self.unreported_datasets: list[TrainingDataset] = []

    def create_classifier(
        self, encoder: ExampleEncoder, train_config: FinetuneConfig | None, example_count: int = 0
    ) -> Classifier:
        """Load a classifier on this run's workers, frozen if `train_config` is None."""
        return Classifier(encoder, self.placement, train_config, example_count, self.seed)

    def predict_untuned(self, encoder: ExampleEncoder, problems: list[Problem]) -> np.ndarray:
        """Return the strong model's yes probabilities before any training."""

        def compute_arrays(directory: Path) -> Arrays:
            with self.create_classifier(encoder, None) as model:
                return {"yes": model.predict_examples(problems).yes_probs}

        return self.compute_shared_stage("untuned", "model", None, problems, None, compute_arrays)["yes"]

    def split_halves(self, task: Any, key: str) -> tuple[list[Problem], list[Problem]]:
        """Split the training problems into halves A and B, by the seed and the texts but not the labels."""
        require(isinstance(task, BinaryTask), f"{key} must be a yes-or-no task, such as labelled, facts or sciq.")
        dataset = TrainingDataset(task)
        self.unreported_datasets.append(dataset)
        keyed_problems = [
            (derive_fraction(self.seed, "half", task.get_split_key(problem)), problem)
            for problem in dataset[Split.train]
        ]
        keyed_problems = sorted(keyed_problems, key=lambda pair: pair[0])[: self.sizes.train]
        median = keyed_problems[len(keyed_problems) // 2][0]
        halves = (
            [problem for fraction, problem in keyed_problems if fraction < median],
            [problem for fraction, problem in keyed_problems if fraction >= median],
        )
        require(all(halves), f"{key} has too few training examples to halve.")
        return halves

    def select_test_problems(self, task: BinaryTask, split: Split = Split.test) -> list[Problem]:
        """Return at most `sizes.test` problems of `split`."""
        problems = [Problem(problem.id, problem.data, task) for problem in task.problems(split)]
        require(problems, f"The task has no {split} examples. Set task.{split}_share.")
        return EvalConfig(self.sizes.test).select_problems(problems)

    def compute_shared_stage(
        self,
        name: str,
        model_key: str,
        train_config: FinetuneConfig | None,
        problems: Sequence[Problem],
        targets: np.ndarray | None,
        compute_arrays: Callable[[Path], Arrays],
    ) -> Arrays:
        """Return the result of `compute_arrays`, from an earlier run if there is one.

        The stage is keyed by the model at the config key `model_key`, `train_config`, `problems` and `targets`.
        """
        run = self.current_run
        while self.unreported_datasets:
            self.unreported_datasets.pop(0).report_exclusions(run)
        settings = train_config and {
            config_field.name: getattr(train_config, config_field.name)
            for config_field in fields(train_config)
            if config_field.compare
        }
        data = derive_seed(
            [problem.data.question for problem in problems], None if targets is None else targets.tolist()
        )
        stage_inputs = {"tuning": settings, "seed": train_config and self.seed, "data": data}
        with self.lock_shared_stage(run, name, model_key, placement=self.placement, **stage_inputs) as directory:
            if (directory / "result").exists():
                run.log_message(f"The {name} stage is reused from an earlier run.")
            else:
                arrays: Any = compute_arrays(directory)
                with write_directory_atomically(directory / "result") as result:
                    np.savez(result / "arrays.npz", **arrays)
            shutil.rmtree(directory / "checkpoints", ignore_errors=True)
            with np.load(directory / "result" / "arrays.npz", allow_pickle=False) as saved:
                return dict(saved)


def filter_by_context_length(
    encoders: Sequence[ExampleEncoder], problems: list[Problem], name: str, run: Run
) -> list[Problem]:
    """Keep the problems that fit every encoder's context, so that all models see the same examples."""
    fits_context = np.logical_and.reduce([encoder.check_context_fit(problems) for encoder in encoders])
    filtered = list(compress(problems, fits_context))
    require(filtered, f"No example of {name} fits model.context.")
    if dropped_count := len(problems) - len(filtered):
        run.log_message(f"Dropped {dropped_count} of the {len(problems)} examples of {name}, which exceed the context.")
    return filtered
