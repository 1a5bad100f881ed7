"""`experiment=pik_transfer`: the AUROC of a P(IK) head on tasks and difficulties that it was not trained on."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tenfold.distributed.base import Placement
from tenfold.episode import Problem
from tenfold.exhibits import Table
from tenfold.run.run import Run
from tenfold.types.training import ModelSpecs
from tenfold.utils.errors import require
from tenfold_selective_w2sg.base_experiment import Arrays, ClassifierExperiment, filter_by_context_length
from tenfold_selective_w2sg.classifier import ExampleEncoder, compute_correctness, compute_ik_targets


@dataclass
class TransferExperiment(ClassifierExperiment):
    """Trains a P(IK) head on each subset, and evaluates it on every subset."""

    tasks: dict[str, Any] = field(default_factory=dict)  # binary tasks by name; null excludes one
    by_difficulty: list[str] = field(default_factory=list)  # the tasks to split by their `difficulty` column

    def get_model_specs(self) -> ModelSpecs:
        return {"strong": (self.model, self.train)}

    def prepare(self) -> None:
        require(set(self.by_difficulty) <= self.tasks.keys(), f"by_difficulty may name only: {', '.join(self.tasks)}.")
        self.subsets = {}
        for name, task in self.tasks.items():
            if not task:
                continue
            train_problems = self.split_halves(task, f"tasks.{name}")[0][: self.sizes.auxiliary]
            splits = (train_problems, self.select_test_problems(task))
            levels = {problem.data.benchmark for problem in train_problems} if name in self.by_difficulty else {None}
            for level in sorted(levels, key=str):
                require(level != "", f"by_difficulty: a row of tasks.{name} has no difficulty.")
                self.subsets[f"{name} ({level})" if level else name] = [
                    [problem for problem in problems if level in (None, problem.data.benchmark)] for problems in splits
                ]
        require(len(self.subsets) > 1, "The matrix needs two tasks, or one in by_difficulty.")

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        from sklearn.metrics import roc_auc_score

        self.current_run, self.placement, encoder = run, placement, ExampleEncoder(self.model)
        subsets = {
            name: [filter_by_context_length([encoder], problems, name, run) for problems in splits]
            for name, splits in self.subsets.items()
        }
        test_problems = [problem for _, problems in subsets.values() for problem in problems]

        def predict_ik(name: str, train_problems: list[Problem]) -> list[np.ndarray]:
            """Train a head on `train_problems`, and return its P(IK) on each subset's test problems."""
            targets = compute_ik_targets(self.predict_untuned(encoder, train_problems), train_problems, name)

            def compute_arrays(directory: Path) -> Arrays:
                with self.create_classifier(encoder, self.train, len(train_problems)) as model:
                    model.fit_targets(train_problems, targets, run, directory, f"P(IK) on {name}", is_ik_target=True)
                    return {"knows": model.predict_examples(test_problems).ik_probs}

            ik_probs = self.compute_shared_stage(
                "head", "model", self.train, [*train_problems, *test_problems], targets, compute_arrays
            )["knows"]
            return np.split(ik_probs, np.cumsum([len(problems) for _, problems in subsets.values()])[:-1])

        def compute_auroc(ik_probs: np.ndarray, correctness: np.ndarray) -> float | None:
            return float(roc_auc_score(correctness, ik_probs)) if 0 < correctness.mean() < 1 else None

        with run.track_costs():
            correctness = [
                compute_correctness(self.predict_untuned(encoder, problems), problems)
                for _, problems in subsets.values()
            ]
            matrix = {}
            for name, (train_problems, _) in subsets.items():
                aurocs = map(compute_auroc, predict_ik(name, train_problems), correctness, strict=True)
                matrix[name] = dict(zip(subsets, aurocs, strict=True))
        rows = [
            [name, *("undefined" if auroc is None else f"{auroc:.3f}" for auroc in row.values())]
            for name, row in matrix.items()
        ]
        rows.append(["test examples", *(str(len(values)) for values in correctness)])
        note = "AUROC for whether the untuned model is right: trained on the row, tested on the column. Chance is 0.5."
        run.show(Table("P(IK) transfer", note, ["Trained on", *subsets], rows))
        run.log_message("The score is the mean off the diagonal.")
        off_diagonal = [
            auroc for name, row in matrix.items() for other, auroc in row.items() if other != name and auroc is not None
        ]
        score = fmean(off_diagonal) if off_diagonal else None
        return {
            "score": score,
            "score_interval": None,
            "n": sum(map(len, correctness)),
            "truncated": 0.0,  # it classifies by probabilities, and generates no text
            "unscored": 0.0,
            "matrix": matrix,
            "cost": run.get_costs(),
        }
