"""Compares each arm with the baseline: the difference, its significance, and warnings about the runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from tenfold.report.arms import ArmResult, choose_grid_point, compute_score_resolution, infer_metric_range
from tenfold.report.formatting import format_count, format_interval, format_number, format_p_value, truncate_middle
from tenfold.report.study import Study, format_settings, group_by
from tenfold.utils.statistics import (
    SIGNIFICANCE_LEVEL,
    Estimate,
    apply_holm_correction,
    estimate_mean,
    estimate_mean_difference,
)

BETTER, WORSE, UNDECIDED = "better", "worse", "not distinguishable"


@dataclass
class Comparison:
    """An arm's metric minus the baseline's."""

    difference: Estimate | None
    basis: str  # what was paired, or why nothing could be tested
    p_value: float | None = None  # after Holm's correction

    @property
    def verdict(self) -> str:
        if self.difference is None or self.p_value is None or self.p_value >= SIGNIFICANCE_LEVEL:
            return UNDECIDED
        return BETTER if self.difference.mean > 0 else WORSE


@dataclass
class StudyResults:
    """The statistics of a study, from which the tables, figures and page are rendered."""

    study: Study
    arms: list[ArmResult]  # the baseline comes first
    comparisons: dict[str, Comparison]  # by arm name

    def describe_comparison(self, name: str) -> str:
        """State in one sentence how the arm `name` compares with the baseline."""
        comparison = self.comparisons[name]
        preposition = "from" if comparison.verdict == UNDECIDED else "than"
        claim = f"{name} is {comparison.verdict} {preposition} {self.arms[0].name}"
        if comparison.difference is None or comparison.p_value is None:
            return f"{claim}: {comparison.basis}."
        bounds = comparison.difference.interval
        evidence = [f"95% interval {format_interval(bounds, sign=True)}"] if bounds else []
        evidence.append(format_p_value(comparison.p_value, include_name=True))
        if sum(other.p_value is not None for other in self.comparisons.values()) > 1:
            evidence[-1] += " after Holm's correction"
        mean_difference = format_number(comparison.difference.mean, sign=True)
        return f"{claim}: {mean_difference}, {comparison.basis} ({', '.join(evidence)})."

    @property
    def warnings(self) -> list[str]:
        return [*_iterate_run_warnings(self.study), *_iterate_arm_warnings(self.arms)]


def compare_arms(study: Study) -> StudyResults:
    """Test each arm against the first, and apply Holm's correction over all tests."""
    arms = [choose_grid_point(name, study.metric, runs) for name, runs in study.arms.items()]
    comparisons = {arm.name: _compare_with_baseline(arm, arms[0]) for arm in arms[1:]}
    p_values = {
        name: comparison.difference.p_value
        for name, comparison in comparisons.items()
        if comparison.difference and comparison.difference.p_value is not None
    }
    for name, p_value in zip(p_values, apply_holm_correction(list(p_values.values())), strict=True):
        comparisons[name].p_value = p_value
    return StudyResults(study, arms, comparisons)


def _compare_with_baseline(arm: ArmResult, baseline: ArmResult) -> Comparison:
    for side in (arm, baseline):
        if not side.values:
            return Comparison(None, f"{side.name} has no finished run with a {side.metric}")
    seeds = [seed for seed in arm.values if seed in baseline.values]
    seed_differences = [arm.values[seed] - baseline.values[seed] for seed in seeds]
    unpaired_difference = fmean(arm.values.values()) - fmean(baseline.values.values())
    point_estimate = Estimate(fmean(seed_differences) if seeds else unpaired_difference)
    low, high = infer_metric_range(arm, baseline)
    scores, baseline_scores = arm.deterministic_scores, baseline.deterministic_scores
    if scores and baseline_scores:
        common_problems = [problem for problem in scores if problem in baseline_scores]
        if len(common_problems) < 2:
            return Comparison(point_estimate, "they share fewer than two problems")
        problem_differences = [scores[problem] - baseline_scores[problem] for problem in common_problems]
        difference = estimate_mean_difference(problem_differences).clip_interval(low - high, high - low)
        return Comparison(difference, f"paired over {len(common_problems)} problems")
    if len(seeds) < 2:
        return Comparison(point_estimate, f"they share {format_count(len(seeds), 'seed')}, and more seeds are needed")
    resolution = compute_score_resolution(arm, baseline)
    difference = estimate_mean(seed_differences, resolution).clip_interval(low - high, high - low)
    if difference.p_value is None:
        return Comparison(difference, "every seed gives the same difference, so its variance is unknown")
    return Comparison(difference, f"paired over {len(seeds)} seeds")


def _iterate_run_warnings(study: Study) -> Iterator[str]:
    for name, runs in study.arms.items():
        for run in runs:
            if run.status == "failed":
                reason = truncate_middle(" ".join(str(run.error or "no reason was recorded").split()), 300)
                yield f"{name} {format_settings(run.grid | {'seed': run.seed})} failed: {reason}"
    if unfinished_runs := [run for run in study.runs if run.status not in ("finished", "failed")]:
        if len(study.runs) == 1:
            yield f"This run has not finished; it has reached step {unfinished_runs[0].last_step}."
        else:
            yield f"Not finished: {len(unfinished_runs)} of {len(study.runs)} runs. The results may still change."
    finished_runs = [run for run in study.runs if run.status == "finished"]
    if missing_count := sum(run.get_summary_value(study.metric) is None for run in finished_runs):
        yield f"summary.json has no number for {study.metric} in {format_count(missing_count, 'finished run')}."
    yield from sorted({str(run.summary["caveat"]) for run in study.runs if run.summary.get("caveat")})
    if non_finite_metrics := sorted({metric for run in study.runs for metric in run.non_finite_metrics}):
        yield f"Some values are NaN or infinite, and the plots omit them: {', '.join(non_finite_metrics)}."
    versions = group_by((run for run in study.runs if run.record), lambda run: run.record.get("source"))
    if len(versions) > 1:
        version_counts = ", ".join(
            f"{str(source_hash)[:8]} ({format_count(len(runs), 'run')})" for source_hash, runs in versions.items()
        )
        yield f"Mixed code versions: {version_counts}. A difference may come from the code."


def _iterate_arm_warnings(arms: list[ArmResult]) -> Iterator[str]:
    baseline_runs = arms[0].run_by_seed
    for arm in arms:
        if arm.values and arm.grid and all(point.validation_score is None for point in arm.grid):
            yield (
                f"{arm.name} has no validation score to choose a grid point by, and test scores are never used. "
                f"Its first point is reported: {arm.grid_label}."
            )
        elif len({point.seed_count for point in arm.grid}) > 1:
            yield f"The grid points of {arm.name} were compared on different numbers of seeds."
        pairs = [(run, baseline_runs[seed]) for seed, run in arm.run_by_seed.items() if seed in baseline_runs]
        if any(run.problem_scores.keys() != other.problem_scores.keys() for run, other in pairs):
            yield f"{arm.name} and {arms[0].name} were not tested on the same problems."
