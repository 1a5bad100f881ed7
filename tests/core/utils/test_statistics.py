from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from core.report.fake_runs import make_eval_summary
from tenfold.report.results import compare_arms
from tenfold.report.runs import RunData
from tenfold.report.study import Study
from tenfold.utils.statistics import (
    apply_holm_correction,
    compute_paired_difference,
    compute_wilson_interval,
    estimate_mean,
    estimate_mean_difference,
)


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_estimate_mean_matches_scipy_paired_t_test(seeds):
    method, baseline = np.random.default_rng(seeds).normal(size=(2, seeds))
    expected = stats.ttest_rel(method, baseline)
    estimate = estimate_mean(list(method - baseline))
    assert estimate.p_value == pytest.approx(expected.pvalue)
    assert estimate.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_equal_values_give_no_p_value_without_resolution():
    assert estimate_mean([0.3 - 0.1, 0.4 - 0.2, 0.7 - 0.5]).p_value is None
    margin = 4.302653 / 64 / 3**0.5  # t for 2 degrees of freedom, from a table
    assert estimate_mean([0.5] * 3, resolution=1 / 64).interval == pytest.approx((0.5 - margin, 0.5 + margin))


@pytest.mark.parametrize(("wins", "losses"), [(4, 0), (6, 0), (3, 12), (5, 5)])
def test_binary_differences_use_exact_test(wins, losses):
    estimate = estimate_mean_difference([1.0] * wins + [-1.0] * losses + [0.0] * 50)
    assert estimate.p_value == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)


def test_continuous_differences_use_t_test():
    differences = np.random.default_rng(0).normal(0.2, size=40)
    assert estimate_mean_difference(list(differences)).p_value == pytest.approx(
        stats.ttest_1samp(differences, 0).pvalue
    )


def test_holm_correction_matches_manual_computation():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert apply_holm_correction([0.9, 0.8]) == [1.0, 1.0]


def compute_verdicts(summaries: list[list[dict]], metric="score") -> list[str]:
    """Return the report's verdicts, given each arm's summaries by seed."""
    arms = {
        str(index): [RunData(Path(), seed, "finished", summary=summary) for seed, summary in enumerate(arm)]
        for index, arm in enumerate(summaries)
    }
    return [comparison.verdict for comparison in compare_arms(Study("", metric, arms)).comparisons.values()]


def make_training_summaries(scores, problems=64, metric="score") -> list[list[dict]]:
    return [[{metric: float(score), "n": problems, "steps": 9} for score in arm] for arm in scores]


def make_eval_summaries(scores) -> list[list[dict]]:
    return [[make_eval_summary(list(map(float, arm))) | {"score": float(np.mean(arm))}] for arm in scores]


NO_TRUE_DIFFERENCE = {
    "smooth": lambda rng, shape: compute_verdicts(make_training_summaries(rng.normal(0.5, 0.1, shape), problems=10**6)),
    "sixty-fourths": lambda rng, shape: compute_verdicts(make_training_summaries(rng.binomial(64, 0.5, shape) / 64)),
    "near the ceiling": lambda rng, shape: compute_verdicts(
        make_training_summaries(rng.binomial(64, 0.99, shape) / 64)
    ),
    "coarse metric": lambda rng, shape: compute_verdicts(
        make_training_summaries(rng.integers(0, 3, shape), metric="wins"), "wins"
    ),
    "problems": lambda rng, shape: compute_verdicts(make_eval_summaries(rng.random((shape[0], 10 * shape[1])) < 0.3)),
}


@pytest.mark.parametrize("shape", [(2, 2), (2, 3), (5, 3)], ids="{0[0]} arms, {0[1]} seeds".format)
@pytest.mark.parametrize("scenario", NO_TRUE_DIFFERENCE)
@pytest.mark.parametrize("trials", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_false_positive_rate_is_at_most_significance_level(scenario, shape, trials):
    rng = np.random.default_rng(0)
    false_positive_count = sum(
        set(NO_TRUE_DIFFERENCE[scenario](rng, shape)) != {"not distinguishable"} for _ in range(trials)
    )
    print(f"{scenario}, {shape[0]} arms, {shape[1]} seeds: {false_positive_count / trials:.1%}")
    assert false_positive_count / trials <= 0.05 + 2.5 * (0.05 * 0.95 / trials) ** 0.5  # the simulation has noise too


def test_pairing_detects_differences_under_shared_seed_noise():
    rng = np.random.default_rng(0)
    scores = rng.normal([[0.5], [0.7], [0.3]], 0.02, (200, 3, 3)) + rng.normal(0, 0.2, (200, 1, 3))
    assert sum(compute_verdicts(make_training_summaries(trial)) == ["better", "worse"] for trial in scores) >= 190


def test_constant_difference_is_significant_only_above_resolution():
    assert compute_verdicts(make_training_summaries([[0.25] * 3, [1.0] * 3])) == ["better"]
    assert compute_verdicts(make_training_summaries([[0.25] * 3, [0.25 + 1 / 64] * 3])) == ["not distinguishable"]


def test_repeated_greedy_evaluation_adds_no_evidence():
    baseline, method = make_eval_summaries([[0] * 64, [1] * 4 + [0] * 60])
    assert compute_verdicts([baseline * 5, method * 5]) == ["not distinguishable"]


def test_paired_difference_of_accuracies_stays_within_one():
    assert compute_paired_difference([1, 0], [0, 1]) == {"difference": 0, "interval": [-1, 1]}


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (0, 20), (7, 20), (20, 20)])
def test_wilson_interval_matches_scipy(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert compute_wilson_interval(successes, trials) == pytest.approx(list(expected))


def test_wilson_interval_accepts_fractional_successes():
    intervals = np.array([compute_wilson_interval(successes, 20) for successes in (7, 7.5, 8)])
    assert (np.diff(intervals, axis=0) > 0).all()
