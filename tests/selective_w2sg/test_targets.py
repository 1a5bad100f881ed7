from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

from tenfold.types.sampling import SamplingParams
from tenfold_selective_w2sg.experiment import compute_pgr
from tenfold_selective_w2sg.loss import ClassifierLoss, LabeledSample
from tenfold_selective_w2sg.selective import SelectiveStudent, compute_neighbor_weights
from tenfold_selective_w2sg.students import AuxiliaryConfidence, Divergence, Entropy, Product, StudentBatch, Window

STATES = np.array([(1, 0), (0.8, 0.6), (0, 1), (0.6, 0.8)])
BATCH = StudentBatch(
    np.array([0.4, 0.3, 0.6, 0.7]), 0.5, np.array([0.9, 0.55, 0.2, 0.4]), np.array([0.9, 0.3, 0.95, 0.8]), 30 * STATES
)


def compute_loss(targets, probs=BATCH.student_probs, divergence=Divergence.cross_entropy, is_ik_target=False):
    samples = [LabeledSample([1], [0], SamplingParams(), 1 / len(targets), target, is_ik_target) for target in targets]
    return ClassifierLoss(divergence)(
        samples, torch.tensor(np.stack([np.log(1 - probs), np.log(probs), 0 * probs], 1)), None
    ).item()


def test_selective_targets_match_worked_example():
    targets = SelectiveStudent().compute_targets(BATCH)
    assert compute_neighbor_weights(STATES, 0.1)[1] == approx([0.164248, 0, 0.022229, 0.813524], abs=1e-6)
    assert (targets.labels, targets.known.tolist()) == (
        approx([1, 0.343371, 0, 0.656629], abs=1e-6),
        [True, False, True, False],
    )
    assert compute_loss(targets.labels) == approx(0.458793, abs=1e-6)
    assert SelectiveStudent(exact=True).compute_targets(BATCH).labels == approx([1, 0.340109, 0, 0.659891], abs=1e-6)


def test_baseline_targets_match_worked_example():
    assert Product().compute_targets(BATCH).labels == approx([0.857143, 0.34375, 0.272727, 0.608696], abs=1e-6)
    assert AuxiliaryConfidence().compute_targets(BATCH).labels == approx([0.7, 0.65, 0.3, 0.35])
    assert AuxiliaryConfidence().compute_targets(replace(BATCH, progress=0.05)).labels == approx(
        [0.55, 0.475, 0.45, 0.525]
    )
    assert Entropy().compute_targets(BATCH).labels == approx((BATCH.weak_labels + BATCH.student_probs) / 2)
    assert Window().compute_targets(BATCH).loss_mask.tolist() == [False, True, False, True]


def test_selective_handles_warmup_extreme_thresholds_and_single_example():
    assert not SelectiveStudent().compute_targets(replace(BATCH, progress=0.09)).known.any()
    assert SelectiveStudent(gamma=1, alpha=1).compute_targets(BATCH).labels == approx(BATCH.weak_labels)
    assert SelectiveStudent(gamma=0).compute_targets(BATCH).labels.tolist() == [1, 1, 0, 0]
    assert SelectiveStudent().compute_targets(
        StudentBatch(BATCH.weak_labels[1:2], 1, BATCH.student_probs[1:2], BATCH.ik_probs[1:2], STATES[1:2])
    ).labels == [0.3]


@pytest.mark.parametrize(
    ("divergence", "expected"),
    [
        (Divergence.reverse_kl, entropy([0.1, 0.9], [0.6, 0.4])),
        (Divergence.jensen_shannon, jensenshannon([0.1, 0.9], [0.6, 0.4]) ** 2),
    ],
)
def test_divergence_applies_to_task_targets_but_not_ik_targets(divergence, expected):
    assert compute_loss([0.4], BATCH.student_probs[:1], divergence) == approx(expected)
    assert np.isfinite(compute_loss([1.0], BATCH.student_probs[:1], divergence))
    assert compute_loss([1.0], BATCH.student_probs[:1], divergence, is_ik_target=True) == approx(np.log(2))


def test_pgr_is_unclipped_and_undefined_without_gap():
    assert [compute_pgr(0.7, 0.78, 0.9), compute_pgr(0.7, 0.5, 0.9), compute_pgr(0.7, 0.8, 0.7)] == [
        approx(0.4),
        approx(-1),
        None,
    ]
