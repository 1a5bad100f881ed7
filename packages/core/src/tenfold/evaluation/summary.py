"""Formats a finished run's summary for the terminal."""

from typing import Any

from tenfold.tasks.failures import FailureKind

FAILURE_METRICS = ("no_answer", "grader_timeout", "grader_error", "program_timeout", "out_of_context", *FailureKind)


def format_summary(summary: dict[str, Any]) -> str:
    """Return the contents of `summary.json` as lines of text, ending with the overall score."""
    if summary["score"] is None:
        return summary.get("text") or "Finished, with no evaluation (eval.every=0)."
    lines = [f"{name}: {_format_score(result)}" for name, result in summary.get("benchmarks", {}).items()]
    lines += [f"{name}: no episode was scored" for name in summary.get("unscored_benchmarks", [])]
    if lines:
        lines.append(f"Mean over the benchmarks: {summary['benchmark_mean']:.3f}")
    for point in summary.get("pass_curve", []):
        lines.append(f"pass@{point['k']}: {point['rate']:.3f}{_format_interval(point['interval'])}")
    lines += [f"{name}: {value:.3f}" for name, value in summary.get("figures", {}).items()]
    metrics = summary.get("metrics", {})
    lines += [f"{name}: {metrics[name]:.1%} of the episodes" for name in FAILURE_METRICS if metrics.get(name)]
    fractions = metrics | summary  # a summary of release 0.1.0 has only `unscored`, under `metrics`
    lines += [
        f"{name}: {fractions[name]:.1%} of the episodes" for name in ("truncated", "unscored") if name in fractions
    ]
    if summary.get("caveat"):
        lines.append(summary["caveat"])
    return "\n".join([*lines, f"Score {_format_score(summary)}."])


def _format_score(result: dict[str, Any]) -> str:
    before = "" if result.get("score_before") is None else f"{result['score_before']:.3f} -> "
    return f"{before}{result['score']:.3f} on {result['n']} problems{_format_interval(result['score_interval'])}"


def _format_interval(bounds: list[float] | None) -> str:
    return ", 95% interval {:.3f} to {:.3f}".format(*bounds) if bounds else ""
