"""Renders report.html: one file without scripts, whose Content-Security-Policy blocks all network requests."""

import base64
import os
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

import jinja2
import yaml

from tenfold.report import formatting, tables
from tenfold.report.arms import ArmResult
from tenfold.report.canvas import get_arm_color
from tenfold.report.curves import MAX_POINTS
from tenfold.report.exhibits import select_exhibits
from tenfold.report.figures import OTHER_METRICS_SECTION, Figure
from tenfold.report.results import StudyResults
from tenfold.report.runs import RunData, is_finite_number
from tenfold.report.study import format_settings, group_by
from tenfold.report.transcripts import select_transcripts

MAX_MESSAGE_CHARACTERS = 8000


def render_page(results: StudyResults, figures: list[Figure], output_directory: Path) -> str:
    """Return the HTML. Links to the runs' reports are relative to `output_directory`."""

    def get_report_url(run: RunData) -> str | None:
        page = run.directory / "report.html"
        if not page.exists():
            return None
        return quote(Path(os.path.relpath(page.resolve(), output_directory.resolve())).as_posix())

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "amount": formatting.format_quantity,
        "brief": _format_value,
        "clip": _truncate_message,
        "data_uri": _encode_data_uri,
        "describe": format_settings,
        "duration": formatting.format_duration,
        "interval": formatting.format_interval,
        "number": formatting.format_number,
        "plural": formatting.format_count,
        "yaml": lambda value: yaml.safe_dump(value, sort_keys=False, allow_unicode=True),
    }
    runs, arms = results.study.runs, results.arms
    sections = group_by(figures, lambda figure: figure.section)
    return environment.get_template("page.html").render(
        results=results,
        study=results.study,
        single_run=runs[0] if len(runs) == 1 else None,
        rows=tables.build_display_rows(results),
        text_columns=tables.TEXT_COLUMNS,
        benchmarks=_compute_benchmark_scores(arms),
        footnote=tables.build_footnote(results),
        colors={arm.name: get_arm_color(index, len(arms)) for index, arm in enumerate(arms)},
        score_figures=sections.pop(None, []),
        other_figures=sections.pop(OTHER_METRICS_SECTION, []),
        sections=sections,
        has_bands=any(len(arm.runs) > 1 for arm in arms),
        averaged_to=MAX_POINTS if any(len(run.metrics) > MAX_POINTS for run in runs) else None,
        selections=select_transcripts(arms),
        exhibits=[item for item in select_exhibits(arms) if item.exhibit["kind"] != "Plot"],  # plots are figures
        get_report_url=get_report_url,
        creation_time=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )


def _compute_benchmark_scores(arms: list[ArmResult]) -> dict[str, dict[str, float]]:
    """Return benchmark -> arm -> the mean score over seeds."""
    scores: dict[str, dict[str, list[float]]] = {}
    for arm in arms:
        for run in arm.runs:
            for name, result in run.summary.get("benchmarks", {}).items():
                scores.setdefault(name, {}).setdefault(arm.name, []).append(result["score"])
    return {name: {arm: fmean(values) for arm, values in by_arm.items()} for name, by_arm in scores.items()}


def _encode_data_uri(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _format_value(value: Any) -> str:
    if is_finite_number(value) and not isinstance(value, int):
        return f"{value:z.4g}"
    return "none" if value is None or isinstance(value, jinja2.Undefined) else _truncate_message(value)


def _truncate_message(content: Any) -> str:
    text, half = str(content), MAX_MESSAGE_CHARACTERS // 2
    if len(text) <= MAX_MESSAGE_CHARACTERS:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters omitted …]\n{text[-half:]}"
