"""The student interface, which turns a batch's weak labels into targets, and the baselines."""

from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

import numpy as np

from tenfold.utils.errors import require

WARMUP_FRACTION = 0.1  # of the training steps


@dataclass
class StudentBatch:
    """A whole batch, across micro-batches and workers. Labels and probabilities are of yes, with shape [batch]."""

    weak_labels: np.ndarray
    progress: float  # the completed fraction of training
    student_probs: np.ndarray  # without gradients
    ik_probs: np.ndarray  # P(IK)
    hidden_states: np.ndarray  # [batch, hidden size]


@dataclass
class Targets:
    """The training targets of a batch."""

    labels: np.ndarray  # soft labels, [batch]
    loss_mask: np.ndarray | bool = True  # false excludes an example from the loss
    known: np.ndarray | None = None  # where the label is the student's own


class Divergence(StrEnum):
    """The loss between the student's probabilities and its targets."""

    cross_entropy = "cross_entropy"
    reverse_kl = "reverse_kl"
    jensen_shannon = "jensen_shannon"


@dataclass
class Student:
    """The naive student, which trains on the unmodified weak labels."""

    needs_predictions: ClassVar[bool] = False  # whether the targets need a forward pass of the student

    divergence: Divergence = Divergence.cross_entropy  # the loss on the task's targets

    def compute_targets(self, batch: StudentBatch) -> Targets:
        """Return the training targets of `batch`."""
        return Targets(batch.weak_labels)


@dataclass
class AuxiliaryConfidence(Student):
    """OpenAI's auxiliary confidence loss (Burns et al., 2023): mixes weak labels with the student's hard labels."""

    needs_predictions: ClassVar[bool] = True

    weight: float = 0.5  # of the student's labels, after a linear warmup

    def __post_init__(self) -> None:
        require(0 <= self.weight <= 1, "student.weight must be from 0 to 1.")

    def compute_self_labels(self, batch: StudentBatch) -> np.ndarray:
        """Threshold the student's probabilities so that the class balance matches the weak labels'."""
        return 1 - batch.student_probs < np.quantile(1 - batch.student_probs, batch.weak_labels.mean())

    def compute_targets(self, batch: StudentBatch) -> Targets:
        weight = self.weight * min(1.0, batch.progress / WARMUP_FRACTION)
        return Targets((1 - weight) * batch.weak_labels + weight * self.compute_self_labels(batch))


@dataclass
class Entropy(AuxiliaryConfidence):
    """Mixes weak labels with the student's soft labels."""

    def compute_self_labels(self, batch: StudentBatch) -> np.ndarray:
        return batch.student_probs


@dataclass
class Product(Student):
    """Trains on the normalized product of the weak and the student's probabilities."""

    needs_predictions: ClassVar[bool] = True

    def compute_targets(self, batch: StudentBatch) -> Targets:
        yes_probs = batch.student_probs * batch.weak_labels
        no_probs = (1 - batch.student_probs) * (1 - batch.weak_labels)
        return Targets(
            np.divide(yes_probs, yes_probs + no_probs, out=batch.weak_labels.copy(), where=yes_probs + no_probs > 0)
        )


@dataclass
class Window(Student):
    """EleutherAI's confidence window: trains only on examples where the student is uncertain."""

    needs_predictions: ClassVar[bool] = True

    below: float = 0.65  # an example is used if the student's confidence is below this

    def compute_targets(self, batch: StudentBatch) -> Targets:
        return Targets(batch.weak_labels, np.maximum(batch.student_probs, 1 - batch.student_probs) < self.below)
