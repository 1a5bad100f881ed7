"""A metric over steps, aggregated over an arm's seeds."""

from dataclasses import dataclass

import numpy as np

from tenfold.report.runs import RunData

MAX_POINTS = 300


@dataclass(frozen=True)
class Curve:
    """The mean over seeds, and their range. A step with no finite value is NaN, and is plotted as a gap."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def aggregate_curve(runs: list[RunData], metric: str) -> Curve | None:
    """Aggregate `metric` over `runs` to at most MAX_POINTS points. Return None if no run logged it."""
    series = [run.curves[metric] for run in runs if metric in run.curves]
    if not series:
        return None
    steps = sorted({step for values in series for step in values})
    table = np.array([[values.get(step, np.nan) for step in steps] for values in series], dtype=float)
    # Longer curves become means of adjacent steps, so that the page stays small.
    bin_starts = np.linspace(0, len(steps), min(len(steps), MAX_POINTS), endpoint=False).astype(int)
    table = _compute_finite_means(table, bin_starts)
    return Curve(
        steps=_compute_finite_means(np.array(steps, dtype=float), bin_starts),
        mean=_compute_finite_means(table.T, np.array([0]))[:, 0],
        low=np.fmin.reduce(table),
        high=np.fmax.reduce(table),
    )


def _compute_finite_means(values: np.ndarray, bin_starts: np.ndarray) -> np.ndarray:
    """Along the last axis, average the finite values of each bin. `bin_starts` has the first index of each bin."""
    finite = np.isfinite(values)
    sums = np.add.reduceat(np.where(finite, values, 0.0), bin_starts, axis=-1)
    counts = np.add.reduceat(finite.astype(int), bin_starts, axis=-1)
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
