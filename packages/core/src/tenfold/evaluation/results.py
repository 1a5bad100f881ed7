"""Computes scores, pass@k and confidence intervals from an evaluation's recorded outcomes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from tenfold.episode import Problem
from tenfold.tasks.base import Task
from tenfold.tasks.failures import FailureKind, describe_last_failure
from tenfold.utils.errors import PersistentFailureError
from tenfold.utils.statistics import compute_mean_interval

FLAG_METRICS = ["out_of_context", *map(str, FailureKind)]  # metrics that are absent instead of 0


@dataclass
class EvalResult:
    """The outcomes of one evaluation. Every score is a mean over problems of each problem's mean."""

    outcomes: dict[str, list[dict[str, Any]]]  # see `Run.get_outcomes`
    problems: dict[str, Problem]  # by id

    @classmethod
    def from_outcomes(cls, outcomes: dict[str, list[dict[str, Any]]], problems: Sequence[Problem]) -> EvalResult:
        """Return the result for `problems`. Raise `PersistentFailureError` if no episode has a score."""
        problems_by_id = {problem.id: problem for problem in problems}
        result = cls({problem_id: outcomes[problem_id] for problem_id in problems_by_id}, problems_by_id)
        if not result.scores_by_problem:
            raise PersistentFailureError(f"None of the evaluated episodes could be scored. {describe_last_failure()}")
        return result

    @cached_property
    def tasks(self) -> list[Task]:
        tasks = [self.problems[problem_id].task for problem_id in self.outcomes]
        return list({id(task): task for task in tasks}.values())

    @cached_property
    def scores_by_problem(self) -> dict[str, list[float]]:
        """The scores of each problem that has at least one."""
        scores_by_id = {}
        for problem_id, outcomes in self.outcomes.items():
            if scores := [outcome["score"] for outcome in outcomes if outcome["score"] is not None]:
                scores_by_id[problem_id] = scores
        return scores_by_id

    @property
    def score(self) -> float:
        return fmean(map(fmean, self.scores_by_problem.values()))

    @cached_property
    def results_by_benchmark(self) -> dict[str, EvalResult]:
        """The result of each benchmark that has scores. Empty if there is only one benchmark."""
        grouped: dict[str, dict[str, list[dict[str, Any]]]] = {}
        for problem_id, outcomes in self.outcomes.items():
            grouped.setdefault(self.problems[problem_id].benchmark or "other", {})[problem_id] = outcomes
        results = {benchmark: EvalResult(outcomes, self.problems) for benchmark, outcomes in grouped.items()}
        return {
            benchmark: result for benchmark, result in results.items() if result.scores_by_problem and len(results) > 1
        }

    @cached_property
    def _pass_rates(self) -> dict[int, list[float]]:
        return estimate_pass_rates(
            [score >= self.problems[problem_id].task.pass_threshold for score in scores]
            for problem_id, scores in self.scores_by_problem.items()
        )

    def _compute_means(self) -> dict[str, float]:
        means = {"score": self.score} | {f"pass@{k}": fmean(rates) for k, rates in self._pass_rates.items()}
        if self.results_by_benchmark:
            means["benchmark_mean"] = fmean(result.score for result in self.results_by_benchmark.values())
        return means | self.benchmark_metrics

    @cached_property
    def benchmark_metrics(self) -> dict[str, float]:
        """The metrics that the tasks derive from the means of their episode metrics."""
        if len(self.tasks) == 1:
            return self.tasks[0].compute_benchmark_metrics(self._compute_episode_metrics())
        return {
            f"{name}/{benchmark}": value
            for benchmark, result in self.results_by_benchmark.items()
            for name, value in result.benchmark_metrics.items()
        }

    def _compute_episode_metrics(self) -> dict[str, float]:
        metrics = [outcome["metrics"] for outcomes in self.outcomes.values() for outcome in outcomes]
        return compute_mean_metrics(metrics) | self._compute_fractions()

    def _compute_fractions(self) -> dict[str, float]:
        return compute_sample_fractions([outcome for outcomes in self.outcomes.values() for outcome in outcomes])

    def compute_metrics(self, prefix: str) -> dict[str, float]:
        """Return the metrics to log, each named `prefix/...`."""
        benchmark_scores = {
            f"score/{benchmark}": result.score for benchmark, result in self.results_by_benchmark.items()
        }
        return {
            f"{prefix}/{name}": value
            for name, value in (self._compute_episode_metrics() | self._compute_means() | benchmark_scores).items()
        }

    def compute_pass_curve(self) -> list[dict[str, Any]]:
        """Return pass@k and its 95% interval for each k."""
        return [
            {"k": k, "rate": fmean(rates), "interval": compute_mean_interval(rates)}
            for k, rates in self._pass_rates.items()
        ]

    def _summarize_scores(self) -> dict[str, Any]:
        scores = list(map(fmean, self.scores_by_problem.values()))
        summary: dict[str, Any] = self._compute_means() | {
            "score_interval": compute_mean_interval(scores),
            "n": len(scores),
        }
        summary |= self._compute_fractions() | {"metrics": self._compute_episode_metrics()}
        if self._pass_rates:
            summary["pass_curve"] = self.compute_pass_curve()
        return summary

    def build_summary(self) -> dict[str, Any]:
        """Return the evaluation's part of `summary.json`."""
        benchmark_summaries = {
            benchmark: result._summarize_scores() for benchmark, result in self.results_by_benchmark.items()
        }
        scores = {problem_id: fmean(values) for problem_id, values in self.scores_by_problem.items()}
        summary = {"benchmark_mean": self.score} | self._summarize_scores()
        caveats = " ".join(dict.fromkeys(task.caveat for task in self.tasks if task.caveat))
        optional: dict[str, Any] = {
            "benchmarks": benchmark_summaries,
            "figures": self.benchmark_metrics,
            "caveat": caveats,
        }
        benchmarks = {self.problems[problem_id].benchmark or "other" for problem_id in self.outcomes}
        optional["unscored_benchmarks"] = sorted(benchmarks - benchmark_summaries.keys()) if benchmark_summaries else []
        return summary | {key: value for key, value in optional.items() if value} | {"scores": scores}


def compute_sample_fractions(outcomes: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Return the fractions of samples that have a truncated turn, and that have no score."""
    return {
        "truncated": fmean(outcome.get("truncated", False) for outcome in outcomes),
        "unscored": fmean(outcome["score"] is None for outcome in outcomes),
    }


def compute_mean_metrics(metrics: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return each metric's mean over the rows that have it. `FLAG_METRICS` become fractions of all rows."""
    names = sorted({name for row in metrics for name in row})
    means = {name: fmean(row[name] for row in metrics if name in row) for name in names}
    return means | {name: fmean(name in row for row in metrics) for name in FLAG_METRICS if name in means}


def estimate_pass_at_k(sample_count: int, pass_count: int, k: int) -> float:
    """Return the unbiased estimate of pass@k: the probability that k samples without replacement include a pass."""
    return 1 - math.comb(sample_count - pass_count, k) / math.comb(sample_count, k)


def estimate_pass_rates(passes_by_problem: Iterable[list[bool]]) -> dict[int, list[float]]:
    """Return each problem's pass@k, by k. A problem with fewer than k scored samples is omitted for that k."""
    counts = [(len(passes), sum(passes)) for passes in passes_by_problem]
    max_count = max((sample_count for sample_count, _ in counts), default=0)
    k_values = sorted({5, 10, 100, max_count, *(2**power for power in range(max_count.bit_length()))})
    return {
        k: [estimate_pass_at_k(sample_count, pass_count, k) for sample_count, pass_count in counts if sample_count >= k]
        for k in k_values
        if max_count > 1 and k <= max_count
    }
