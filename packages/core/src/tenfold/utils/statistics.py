"""Confidence intervals and significance tests that stay valid with two or three seeds and discrete scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Estimate:
    """A mean, with its 95% confidence interval and two-sided p-value against zero if the data determine them."""

    mean: float
    interval: tuple[float, float] | None = None
    p_value: float | None = None

    def clip_interval(self, low: float, high: float) -> Estimate:
        """Clip the interval to the metric's range. The true mean is inside that range, so coverage is unchanged."""
        if self.interval is None:
            return self
        return replace(self, interval=(max(low, self.interval[0]), min(high, self.interval[1])))


def infer_range(values: Sequence[float]) -> tuple[float, float]:
    """Return the range of the metric that produced `values`: a fraction, a non-negative quantity, or unbounded."""
    if min(values) < 0:
        return -math.inf, math.inf
    return 0.0, 1.0 if max(values) <= 1 else math.inf


def estimate_mean(values: Sequence[float], resolution: float = 0.0) -> Estimate:
    """Estimate the mean with Student's t.

    Discrete values can all be equal by chance, so the standard deviation counts as at least `resolution`. If both
    are zero, there is no interval and no p-value.
    """
    from scipy import special  # scipy.stats takes seconds to import

    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return Estimate(mean)
    standard_deviation = max(float(np.std(values, ddof=1)), resolution)
    if standard_deviation <= 1e-9 * abs(mean):  # equal up to rounding
        return Estimate(mean)
    standard_error = standard_deviation / count**0.5
    margin = float(special.stdtrit(count - 1, 1 - SIGNIFICANCE_LEVEL / 2)) * standard_error
    p_value = 2 * float(special.stdtr(count - 1, -abs(mean) / standard_error))
    return Estimate(mean, (mean - margin, mean + margin), p_value)


def estimate_mean_difference(differences: Sequence[float]) -> Estimate:
    """Estimate the mean of per-problem differences. If few are nonzero, the t-test alone gives too small a p-value."""
    from scipy import special

    estimate = estimate_mean(differences)
    nonzero = np.array([difference for difference in differences if difference])
    if not len(nonzero):
        return replace(estimate, p_value=1.0)
    if np.allclose(np.abs(nonzero), abs(nonzero[0])):  # binary scores: McNemar's exact test
        minority_count = min((nonzero > 0).sum(), (nonzero < 0).sum())
        return replace(estimate, p_value=min(1.0, 2 * float(special.bdtr(minority_count, len(nonzero), 0.5))))
    same_sign_probability = 2.0 ** (1 - len(nonzero))
    return replace(estimate, p_value=max(estimate.p_value or 0.0, same_sign_probability))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return p-values adjusted by Holm's method, which controls the probability of any false positive."""
    adjusted, running_max = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values).tolist()):
        running_max = max(running_max, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, running_max)
    return adjusted


def compute_mean_interval(scores: Sequence[float]) -> list[float] | None:
    """Return the 95% interval of the mean over problems: Wilson's for binary scores, and Student's otherwise."""
    if set(scores) <= {0, 1}:
        return compute_wilson_interval(sum(scores), len(scores))
    if len(scores) < 2:
        return None
    estimate = estimate_mean(scores).clip_interval(*infer_range(scores))
    return list(estimate.interval or (estimate.mean, estimate.mean))


def compute_paired_difference(first: Sequence[float], second: Sequence[float]) -> dict[str, Any]:
    """Return the mean `difference` of scores on the same problems, and its 95% `interval` as a report computes it."""
    differences = [a - b for a, b in zip(first, second, strict=True)]
    low, high = infer_range([*first, *second])
    interval = estimate_mean_difference(differences).clip_interval(low - high, high - low).interval
    return {"difference": fmean(differences), "interval": list(interval) if interval else None}


def compute_wilson_interval(successes: float, trials: int) -> list[float]:
    """Return Wilson's 95% interval of a proportion.

    `successes` may be fractional, as in a win rate where a tie counts 0.5. SciPy's `binomtest` accepts only integers.
    """
    z = NormalDist().inv_cdf(0.975)
    center = successes + z**2 / 2
    margin = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    return [min(1.0, max(0.0, bound / (trials + z**2))) for bound in (center - margin, center + margin)]


def format_with_interval(value: float, interval: Sequence[float] | None) -> str:
    """Format as `0.500 (0.400 to 0.600)`, or as `0.500` without an interval."""
    if not interval:
        return f"{value:z.3f}"
    return f"{value:z.3f} ({interval[0]:z.3f} to {interval[1]:z.3f})"
