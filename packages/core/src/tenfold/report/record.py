"""`tenfold record`: exports a finished study as a Markdown page and one plot, for a repository."""

from pathlib import Path
from statistics import fmean

import numpy as np
from tabulate import tabulate

from tenfold.report import tables
from tenfold.report.arms import ArmResult
from tenfold.report.curves import aggregate_curve
from tenfold.report.figures import plot_overview
from tenfold.report.formatting import MISSING, format_number
from tenfold.report.results import StudyResults, compare_arms
from tenfold.report.study import read_study
from tenfold.run.panels import get_panel_metrics, parse_panel_sections
from tenfold.utils.errors import require
from tenfold.utils.files import write_atomically


def write_record(directory: Path, output_directory: Path) -> Path:
    """Export the sweep in `directory` to NAME.md and NAME.svg in `output_directory`, and return the page's path."""
    study = read_study([directory])
    require(study.command, f"{directory} is a single run. Give the directory of a study or a sweep.")
    unfinished_count = sum(run.status != "finished" for run in study.runs)
    require(
        not unfinished_count,
        f"{unfinished_count} runs in {directory} have not finished. Resume them with: {study.command}",
    )
    # A multirun is named after its experiment, like the main study whose page it must not replace.
    name = study.name if str(study.command).startswith("tenfold study") else directory.resolve().name
    results, page = compare_arms(study), output_directory / f"{name}.md"
    output_directory.mkdir(parents=True, exist_ok=True)
    write_atomically(page.with_suffix(".svg"), plot_overview(results.arms))
    write_atomically(page, _render_markdown(results, name))
    return page


def _render_markdown(results: StudyResults, name: str) -> str:
    study, escape = results.study, tables.escape_markdown

    def format_distinct_values(key: str) -> str:
        return escape("; ".join(sorted({str(run.summary.get(key) or "not recorded") for run in study.runs})))

    seed_rows = [[escape(arm.name), ", ".join(map(format_number, arm.values.values()))] for arm in results.arms]
    parts = [
        f"# {escape(study.name)}",
        "Written by `tenfold record`; do not edit.",
        f"- Command: {escape(str(study.command))}\n"
        f"- Commit: {format_distinct_values('commit')}\n"
        f"- Each run on: {format_distinct_values('hardware')}",
        tables.render_markdown(results).strip(),
        f"![The arms' scores]({name}.svg)",
        tabulate(seed_rows, ["Arm", f"{escape(study.metric)} by seed"], "pipe", disable_numparse=True),
    ]
    if rows := _build_diagnostic_rows(results.arms):
        note = "Means over seeds. A curve is given as its first value, its last, and in brackets its mean."
        headers = ["Metric", *(escape(arm.name) for arm in results.arms)]
        parts += ["## Diagnostics", note, tabulate(rows, headers, "pipe", disable_numparse=True)]
    return "\n\n".join(parts) + "\n"


def _build_diagnostic_rows(arms: list[ArmResult]) -> list[list[str]]:
    """Return a row for each logged metric that a panel plots, or for all logged metrics if there is none."""
    runs = [run for arm in arms for run in arm.runs]
    logged = {metric for run in runs for metric in run.curves}
    sections = parse_panel_sections(*(run.config.get("panels") for run in runs))
    shown = (logged & get_panel_metrics(sections)) or logged
    metrics = sorted(metric for metric in shown if not metric.startswith(("time/", "speed/")))
    return [[tables.escape_markdown(metric), *(_format_trend(arm, metric) for arm in arms)] for metric in metrics]


def _format_trend(arm: ArmResult, metric: str) -> str:
    curve = aggregate_curve(arm.runs, metric)
    values = [] if curve is None else curve.mean[np.isfinite(curve.mean)].tolist()
    if len(values) < 2:
        return format_number(values[0]) if values else MISSING
    return f"{format_number(values[0])} to {format_number(values[-1])} ({format_number(fmean(values))})"
