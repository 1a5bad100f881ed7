"""The method: the student's own label where P(IK) is high, and elsewhere the weak label, smoothed over the batch."""

from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

import numpy as np

from tenfold.utils.errors import require
from tenfold_selective_w2sg.students import WARMUP_FRACTION, Student, StudentBatch, Targets


class Selector(StrEnum):
    """The source of the probability that the student knows an answer."""

    head = "head"  # P(IK), trained with the student
    probe = "probe"  # P(IK) from a linear probe on the frozen, untuned backbone
    confidence = "confidence"  # the student's larger class probability
    oracle = "oracle"  # the gold label: an upper bound, and the only use of the student half's labels


def compute_neighbor_weights(hidden_states: np.ndarray, temperature: float) -> np.ndarray:
    """Return [batch, batch] weights: each row is a softmax over the other examples' cosine similarities."""
    normalized = hidden_states / np.maximum(np.linalg.norm(hidden_states, axis=1, keepdims=True), 1e-12)
    logits = normalized @ normalized.T / temperature
    np.fill_diagonal(logits, -np.inf)
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@dataclass
class SelectiveStudent(Student):
    """Selective W2SG, with graph smoothing of the weak labels."""

    needs_predictions: ClassVar[bool] = True

    gamma: float = 0.8  # an example is known if its P(IK) exceeds this threshold
    alpha: float = 0.9  # the weight of an example's weak label against its neighbors' labels
    temperature: float = 0.1  # of the softmax over cosine similarities
    ik_weight: float = 1.0  # lambda: the weight of the P(IK) loss
    exact: bool = False  # solves label propagation exactly, instead of one iteration
    selector: Selector = Selector.head  # the source of P(IK)

    def __post_init__(self) -> None:
        require(
            0 <= self.gamma <= 1 and 0 < self.alpha <= 1,
            "student.gamma must be in [0, 1], and student.alpha in (0, 1].",
        )
        require(
            self.temperature > 0 and self.ik_weight >= 0,
            "student.temperature must be above 0, and student.ik_weight at least 0.",
        )

    def compute_targets(self, batch: StudentBatch) -> Targets:
        known = (batch.ik_probs > self.gamma) & (batch.progress >= WARMUP_FRACTION)
        prior = np.where(known, batch.student_probs > 0.5, batch.weak_labels)
        if len(prior) == 1:
            return Targets(prior, known=known)
        neighbor_weights = compute_neighbor_weights(batch.hidden_states.astype(float), self.temperature)
        propagation = (1 - self.alpha) * ~known[:, None] * neighbor_weights
        self_term = np.where(known, 1, self.alpha) * prior
        if self.exact:
            return Targets(np.linalg.solve(np.eye(len(prior)) - propagation, self_term), known=known)
        return Targets(self_term + propagation @ prior, known=known)
