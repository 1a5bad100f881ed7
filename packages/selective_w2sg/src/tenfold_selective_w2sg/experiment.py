"""`experiment=selective_w2sg`: the weak floor, the strong ceiling, one student, and its performance gap recovered."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import MISSING

from tenfold.distributed.base import Placement
from tenfold.episode import Episode, Grade, Problem, Turn
from tenfold.exhibits import Table
from tenfold.orchestrator.checkpointer import save_model
from tenfold.run.run import Run
from tenfold.tasks.base import Split
from tenfold.types.model import ModelConfig
from tenfold.types.training import ModelSpecs
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed
from tenfold.utils.statistics import compute_mean_interval, compute_paired_difference, format_with_interval
from tenfold_selective_w2sg.base_experiment import Arrays, ClassifierExperiment, filter_by_context_length
from tenfold_selective_w2sg.classifier import (
    ExampleEncoder,
    FinetuneConfig,
    Predictions,
    compute_correctness,
    compute_ik_targets,
    get_gold_labels,
)
from tenfold_selective_w2sg.loss import ClassifierLoss
from tenfold_selective_w2sg.selective import SelectiveStudent, Selector
from tenfold_selective_w2sg.students import StudentBatch, Targets

SHOWN_EXAMPLES = 200


def compute_pgr(floor: float, student: float, ceiling: float) -> float | None:
    """Compute the performance gap recovered. It is not clipped, and is None unless `ceiling` exceeds `floor`."""
    return (student - floor) / (ceiling - floor) if ceiling > floor else None


@dataclass
class WeakModelConfig:
    """The weak supervisor."""

    model: ModelConfig = MISSING  # the model that labels the student's examples
    lr: float | None = None  # its learning rate; by default train.lr


@dataclass
class WeakToStrongExperiment(ClassifierExperiment):
    """Trains the weak model on half A, and the ceiling and the student on half B."""

    task: Any = MISSING  # a binary classification task
    auxiliary: Any = MISSING  # another task, whose half A trains P(IK)
    student: Any = MISSING  # how weak labels become the student's targets
    weak: WeakModelConfig = field(default_factory=WeakModelConfig)  # the weak supervisor
    validation: bool = False  # evaluates on the validation split instead of the test split, for tuning

    @property
    def selector(self) -> Selector | None:
        return self.student.selector if isinstance(self.student, SelectiveStudent) else None

    def get_model_specs(self) -> ModelSpecs:
        return {"strong": (self.model, self.train), "weak": (self.weak.model, None)}  # one trains at a time

    def prepare(self) -> None:
        self.weak_train_problems, self.student_train_problems = self.split_halves(self.task, "task")
        self.test_problems = self.select_test_problems(self.task, Split.validation if self.validation else Split.test)
        self.auxiliary_problems: list[Problem] = []
        if self.selector in (Selector.head, Selector.probe):
            used_keys = {
                self.task.get_split_key(problem) for problem in [*self.student_train_problems, *self.test_problems]
            }
            candidates = self.split_halves(self.auxiliary, "auxiliary")[0]
            candidates = [problem for problem in candidates if self.auxiliary.get_split_key(problem) not in used_keys]
            self.auxiliary_problems = candidates[: self.sizes.auxiliary]
            require(
                self.auxiliary_problems,
                "Every auxiliary example is also in the student's half or the test. Choose another auxiliary task.",
            )

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        self.current_run, self.placement = run, placement
        self.strong_encoder, weak_encoder = ExampleEncoder(self.model), ExampleEncoder(self.weak.model)
        encoders = [self.strong_encoder, weak_encoder]
        self.weak_train_problems = filter_by_context_length(encoders, self.weak_train_problems, "half A", run)
        self.student_train_problems = filter_by_context_length(encoders, self.student_train_problems, "half B", run)
        self.test_problems = filter_by_context_length(encoders, self.test_problems, "the test", run)
        if self.auxiliary_problems:
            self.auxiliary_problems = filter_by_context_length(
                [self.strong_encoder], self.auxiliary_problems, "the auxiliary set", run
            )
        with run.track_costs():
            weak_train_config = replace(self.train, lr=self.weak.lr or self.train.lr)
            floor = self._train_on_gold_labels(
                "floor",
                "weak.model",
                weak_encoder,
                weak_train_config,
                self.weak_train_problems,
                [*self.test_problems, *self.student_train_problems],
            )
            ceiling = self._train_on_gold_labels(
                "ceiling", "model", self.strong_encoder, self.train, self.student_train_problems, self.test_problems
            )
            untuned = self.predict_untuned(self.strong_encoder, self.test_problems)
            student, hardware = self._train_student(floor[len(self.test_problems) :])
        yes_probs_by_model = {
            "untuned": untuned,
            "floor": floor[: len(self.test_problems)],
            "student": student.yes_probs,
            "ceiling": ceiling,
        }
        self._record_episodes(yes_probs_by_model, student)
        scores = {name: compute_correctness(probs, self.test_problems) for name, probs in yes_probs_by_model.items()}
        return self._build_summary(scores) | {"hardware": hardware}

    def _train_on_gold_labels(
        self,
        name: str,
        model_key: str,
        encoder: ExampleEncoder,
        train_config: FinetuneConfig,
        train_problems: list[Problem],
        eval_problems: list[Problem],
    ) -> np.ndarray:
        """Train a model on gold labels in a shared stage, and return its yes probabilities on `eval_problems`."""

        def compute_arrays(directory: Path) -> Arrays:
            with self.create_classifier(encoder, train_config, len(train_problems)) as model:
                model.fit_targets(train_problems, get_gold_labels(train_problems), self.current_run, directory, name)
                return {"yes": model.predict_examples(eval_problems).yes_probs}

        problems, labels = [*train_problems, *eval_problems], get_gold_labels(train_problems)
        return self.compute_shared_stage(name, model_key, train_config, problems, labels, compute_arrays)["yes"]

    def _fit_ik_probe(self, ik_targets: np.ndarray) -> np.ndarray:
        """Fit a linear probe on the frozen model's hidden states, and return its P(IK) on half B."""
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        def compute_arrays(directory: Path) -> Arrays:
            with self.create_classifier(self.strong_encoder, None) as model:
                probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
                probe.fit(model.predict_examples(self.auxiliary_problems).hidden_states, ik_targets)
                hidden_states = model.predict_examples(self.student_train_problems).hidden_states
                return {"knows": probe.predict_proba(hidden_states)[:, 1]}

        return self.compute_shared_stage(
            "probe", "model", None, [*self.auxiliary_problems, *self.student_train_problems], ik_targets, compute_arrays
        )["knows"]

    def _train_student(self, weak_labels: np.ndarray) -> tuple[Predictions, str]:
        """Train on half B, and return the predictions on the test problems and a description of the hardware."""
        run, selector, steps = self.current_run, self.selector, self.train.count_steps(len(self.student_train_problems))
        if self.auxiliary_problems:
            ik_targets = compute_ik_targets(
                self.predict_untuned(self.strong_encoder, self.auxiliary_problems),
                self.auxiliary_problems,
                "the auxiliary set",
            )
        if selector == Selector.probe:
            probe_ik_probs = self._fit_ik_probe(ik_targets)
        with self.create_classifier(self.strong_encoder, self.train, len(self.student_train_problems)) as model:
            hardware = model.workers.log_description(run.log_message)
            for step, indices in model.iterate_batches(run, run.directory, "student"):
                batch = [self.student_train_problems[index] for index in indices]
                if self.student.needs_predictions:
                    student_probs, ik_probs, hidden_states = model.predict_examples(batch)
                else:  # placeholders, which such a student does not read
                    student_probs = ik_probs = hidden_states = weak_labels[indices]
                if selector == Selector.probe:
                    ik_probs = probe_ik_probs[indices]
                elif selector == Selector.oracle:
                    ik_probs = compute_correctness(student_probs, batch)
                elif selector == Selector.confidence:
                    ik_probs = np.maximum(student_probs, 1 - student_probs)
                progress = (step - 1) / steps
                targets = self.student.compute_targets(
                    StudentBatch(weak_labels[indices], progress, student_probs, ik_probs, hidden_states)
                )
                samples = model.build_samples(batch, targets.labels, targets.loss_mask)
                if selector == Selector.head:
                    auxiliary_indices = self.train.get_batch_indices(
                        len(self.auxiliary_problems), step, derive_seed(self.seed, "auxiliary")
                    )
                    auxiliary_batch = [self.auxiliary_problems[index] for index in auxiliary_indices]
                    samples += model.build_samples(
                        auxiliary_batch, ik_targets[auxiliary_indices], self.student.ik_weight, is_ik_target=True
                    )
                # A fully masked batch still advances the learning rate schedule.
                samples = samples or [replace(model.build_samples(batch, targets.labels)[0], weight=0.0)]
                result = model.workers.train_step(samples, ClassifierLoss(self.student.divergence))
                run.log_metrics(
                    step,
                    {"train/loss": result.loss, "train/grad_norm": result.grad_norm}
                    | _compute_label_metrics(targets, weak_labels[indices], batch),
                )
            save_model(model.workers, self.strong_encoder.renderer, run.directory / "final")
            return model.predict_examples(self.test_problems), hardware

    def _record_episodes(self, yes_probs_by_model: Arrays, student: Predictions) -> None:
        episodes = []
        stride = math.ceil(len(self.test_problems) / SHOWN_EXAMPLES)
        for index in range(0, len(self.test_problems), stride):
            problem, predicts_yes = self.test_problems[index], bool(student.yes_probs[index] > 0.5)
            notes: Any = {f"{name} P(yes)": float(yes_probs[index]) for name, yes_probs in yes_probs_by_model.items()}
            if self.selector == Selector.head:
                notes["P(IK)"] = float(student.ik_probs[index])
            turn = Turn(
                [{"role": "user", "content": problem.data.question}],
                "yes" if predicts_yes else "no",
                "end",
                0,
                notes=notes,
            )
            episodes.append(Episode(problem, [turn], Grade(float(predicts_yes == problem.data.label), None)))
        self.current_run.replace_episodes(
            self.train.count_steps(len(self.student_train_problems)), Split.test, episodes
        )

    def _build_summary(self, scores: Arrays) -> dict[str, Any]:
        run, steps = self.current_run, self.train.count_steps(len(self.student_train_problems))
        means = {name: float(model_scores.mean()) for name, model_scores in scores.items()}
        differences = {
            name: compute_paired_difference(model_scores.tolist(), scores["floor"].tolist())
            for name, model_scores in scores.items()
            if name != "floor"
        }
        pgr = compute_pgr(means["floor"], means["student"], means["ceiling"])
        rows = [
            [
                name,
                format_with_interval(means[name], compute_mean_interval(model_scores.tolist())),
                format_with_interval(*differences[name].values()) if name in differences else "",
            ]
            for name, model_scores in scores.items()
        ]
        note = "PGR is undefined, since the ceiling is not above the floor." if pgr is None else f"PGR is {pgr:.3f}."
        if pgr is not None and (differences["ceiling"]["interval"] or [0])[0] <= 0:
            note += " The ceiling is not clearly above the floor, so it is mostly noise."
        run.show(Table("Weak to strong", note, ["Model", "Accuracy", "Above the floor"], rows))
        run.log_message(note)
        run.log_metrics(steps, {"eval/score": means["student"]})
        by_problem = {
            problem.id: float(score) for problem, score in zip(self.test_problems, scores["student"], strict=True)
        }
        return {
            "score": means["student"],
            "score_before": means["untuned"],
            "score_interval": compute_mean_interval(scores["student"].tolist()),
            "truncated": 0.0,  # it classifies by probabilities, and generates no text
            "unscored": 0.0,
            **({"validation_score": means["student"]} if self.validation else {}),
            "floor": means["floor"],
            "ceiling": means["ceiling"],
            "pgr": pgr,
            "above_floor": differences,
            "n": len(self.test_problems),
            "steps": steps,
            "cost": run.get_costs(),
            "scores": by_problem,
        }


def _compute_label_metrics(targets: Targets, weak_labels: np.ndarray, batch: Sequence[Problem]) -> dict[str, float]:
    """Compare the weak labels and the targets with half B's gold labels, for logging only."""
    metrics = {
        "labels/weak_accuracy": compute_correctness(weak_labels, batch).mean(),
        "labels/target_accuracy": compute_correctness(targets.labels, batch).mean(),
    }
    return metrics | ({} if targets.known is None else {"labels/known": targets.known.mean()})
