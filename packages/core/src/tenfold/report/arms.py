"""An arm's result: its grid point, chosen on validation, and its test score over seeds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from statistics import fmean
from typing import Any

from tenfold.report.runs import RunData
from tenfold.report.study import format_settings, group_by
from tenfold.utils.statistics import Estimate, estimate_mean, infer_range


@dataclass(frozen=True)
class GridPoint:
    """One combination of an arm's grid values."""

    label: str  # such as `train.lr=0.1`
    seed_count: int  # of finished runs
    validation_score: float | None  # the mean over seeds
    is_chosen: bool


@dataclass
class ArmResult:
    """The runs of an arm's chosen grid point, and the statistics of `metric` over them."""

    name: str
    metric: str
    runs: list[RunData]  # of the chosen grid point
    grid: list[GridPoint] = field(default_factory=list)

    @cached_property
    def run_by_seed(self) -> dict[Any, RunData]:
        """The runs that have a result."""
        return {run.seed: run for run in self.runs if run.get_summary_value(self.metric) is not None}

    @cached_property
    def values(self) -> dict[Any, float]:
        return {run.seed: value for run in self.runs if (value := run.get_summary_value(self.metric)) is not None}

    @property
    def grid_label(self) -> str:
        return next((point.label for point in self.grid if point.is_chosen), "")

    @property
    def is_trained(self) -> bool:
        return any(run.is_trained for run in self.run_by_seed.values())

    @cached_property
    def deterministic_scores(self) -> dict[str, float]:
        """Scores by problem if the choice of problems is the only source of variance, and otherwise empty.

        That holds if the arm does not train and all its seeds agree on every problem, as with greedy decoding.
        """
        scores_by_run = [run.problem_scores for run in self.run_by_seed.values()]
        if self.metric != "score" or self.is_trained or not scores_by_run:
            return {}
        return scores_by_run[0] if all(scores == scores_by_run[0] for scores in scores_by_run) else {}

    @property
    def interval_is_over_problems(self) -> bool:
        return self.metric == "score" and (len(self.values) == 1 or bool(self.deterministic_scores))

    @cached_property
    def score(self) -> Estimate | None:
        if not self.values:
            return None
        estimate = estimate_mean(list(self.values.values()), compute_score_resolution(self))
        if not self.interval_is_over_problems:
            return estimate.clip_interval(*infer_metric_range(self))
        interval = next(iter(self.run_by_seed.values())).summary.get("score_interval")
        return Estimate(estimate.mean, (interval[0], interval[1]) if interval else None)

    def compute_mean(self, key: str) -> float | None:
        """Return the mean over seeds of the summary's `key`."""
        return _compute_mean(self.run_by_seed.values(), key)


def choose_grid_point(name: str, metric: str, runs: list[RunData]) -> ArmResult:
    """Choose the grid point with the best mean validation score, or else the first. Test scores are never used."""
    runs_by_point = group_by(runs, lambda run: format_settings(run.grid))
    if len(runs_by_point) == 1:
        return ArmResult(name, metric, runs)
    scores = {label: _compute_mean(point_runs, "validation_score") for label, point_runs in runs_by_point.items()}
    valid_scores = {label: score for label, score in scores.items() if score is not None}
    chosen_label = max(valid_scores, key=valid_scores.__getitem__, default=next(iter(runs_by_point)))
    grid = [
        GridPoint(label, sum(bool(run.summary) for run in point_runs), scores[label], label == chosen_label)
        for label, point_runs in runs_by_point.items()
    ]
    return ArmResult(name, metric, runs_by_point[chosen_label], grid)


def compute_score_resolution(*arms: ArmResult) -> float:
    """Return the change in the mean score if one problem goes from the worst score to the best; 0 for other metrics."""
    runs = [run for arm in arms if arm.metric == "score" for run in arm.run_by_seed.values()]
    counts = [count for run in runs if (count := run.get_summary_value("n") or len(run.problem_scores))]
    if not counts:
        return 0.0
    scores = [score for run in runs for score in run.problem_scores.values()]
    score_range = max(scores, default=0.0) - min(scores, default=0.0)
    return (score_range or 1.0) / min(counts)


def infer_metric_range(*arms: ArmResult) -> tuple[float, float]:
    """Infer the range from the arms' values and, for a score, the per-problem scores. A cost has no upper bound."""
    values = [value for arm in arms for value in arm.values.values()]
    runs = [run for arm in arms if "score" in arm.metric for run in arm.run_by_seed.values()]
    low, high = infer_range([*values, *(score for run in runs for score in run.problem_scores.values())])
    is_cost = any(arm.metric.startswith("cost.") for arm in arms)
    return (low, inf) if is_cost else (low, high)


def _compute_mean(runs: Iterable[RunData], key: str) -> float | None:
    values = [value for run in runs if (value := run.get_summary_value(key)) is not None]
    return fmean(values) if values else None
