"""The table of arms, for the terminal, Markdown, CSV and LaTeX. Each format escapes the names."""

import csv
import io
import re
from collections.abc import Callable, Collection
from typing import Any

from tabulate import tabulate

from tenfold.report.arms import ArmResult
from tenfold.report.formatting import (
    MISSING,
    format_duration,
    format_interval,
    format_number,
    format_p_value,
    format_quantity,
    replace_unprintable,
)
from tenfold.report.results import StudyResults

TEXT_COLUMNS = {"Arm", "Grid point", "Verdict"}
TERMINAL_EXCLUDED_COLUMNS = ("Paired interval", "p")  # the verdict sentences repeat these

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # these would join the row break before them
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def build_display_rows(results: StudyResults, excluded_columns: Collection[str] = ()) -> list[dict[str, str]]:
    """Return one row of formatted cells per arm, without the columns that are empty in every row."""
    rows = [_build_display_row(results, arm) for arm in results.arms]
    non_empty_columns = [column for column in rows[0] if any(row[column] != MISSING for row in rows)]
    return [{column: row[column] for column in non_empty_columns if column not in excluded_columns} for row in rows]


def _build_display_row(results: StudyResults, arm: ArmResult) -> dict[str, str]:
    comparison = results.comparisons.get(arm.name)
    difference = comparison.difference if comparison else None
    finished_count, planned_count = len(arm.values), len(arm.runs)
    baseline = "baseline" if results.comparisons else MISSING
    metric = "Score" if arm.metric == "score" else f"Metric {arm.metric}"
    return {
        "Arm": arm.name,
        "Grid point": arm.grid_label or MISSING,
        "Seeds": str(finished_count) if finished_count == planned_count else f"{finished_count} of {planned_count}",
        "Before": format_number(arm.compute_mean(f"{arm.metric}_before")),
        metric: format_number(arm.score.mean if arm.score else None),
        "95% interval": format_interval(arm.score.interval if arm.score else None),
        "Difference": format_number(difference.mean if difference else None, sign=True),
        "Paired interval": format_interval(difference.interval if difference else None, sign=True),
        "p": format_p_value(comparison.p_value if comparison else None),
        "Verdict": comparison.verdict if comparison else baseline,
        "Truncated": _format_fraction(arm.compute_mean("truncated")),
        "Unscored": _format_fraction(arm.compute_mean("unscored")),
        "Time": format_duration(arm.compute_mean("cost.seconds")),
        "Tokens": format_quantity(arm.compute_mean("cost.tokens")),
        "Judge calls": format_quantity(arm.compute_mean("cost.judge_calls")),
    }


def _format_fraction(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{fraction:.1%}"


def build_footnote(results: StudyResults) -> str:
    """State whether the intervals are over seeds or over test problems."""
    scored = [arm for arm in results.arms if arm.score and arm.score.interval]
    over_problems = [arm.name for arm in scored if arm.interval_is_over_problems]
    if not scored:
        return ""
    if len(over_problems) == len(scored):
        return "A score's interval is over test problems; it leaves out the variation between seeds."
    exceptions = f" (over test problems for {', '.join(over_problems)})" if over_problems else ""
    return f"Intervals are over seeds{exceptions}. Costs are means per run."


def render_text(results: StudyResults) -> str:
    """Render the table and its notes for a terminal."""
    lines = map(replace_unprintable, _list_notes(results))
    return "\n".join(
        [_render_table(results, "simple", replace_unprintable, TERMINAL_EXCLUDED_COLUMNS), "", *lines]
    ).rstrip()


def render_markdown(results: StudyResults) -> str:
    """Render the table and its notes as Markdown."""
    notes = [escape_markdown(note) for note in _list_notes(results)]
    return "\n\n".join([_render_table(results, "pipe", escape_markdown), *notes]) + "\n"


def render_latex(results: StudyResults) -> str:
    """Render the table as a LaTeX `tabular`."""
    return _render_table(results, "latex_raw", lambda text: replace_unprintable(text).translate(LATEX_ESCAPES)) + "\n"


def render_csv(results: StudyResults) -> str:
    """Render every column as CSV, at full precision."""
    rows = [_build_csv_row(results, arm) for arm in results.arms]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _escape_formula(value) for column, value in row.items()} for row in rows)
    return text.getvalue()


def _build_csv_row(results: StudyResults, arm: ArmResult) -> dict[str, Any]:
    comparison = results.comparisons.get(arm.name)
    row: dict[str, Any] = {"arm": arm.name, "grid_point": arm.grid_label, "seeds": len(arm.values)}
    row |= {"metric": arm.metric, "score_before": arm.compute_mean(f"{arm.metric}_before")}
    for name, estimate in (("mean", arm.score), ("difference", comparison and comparison.difference)):
        low, high = estimate.interval if estimate and estimate.interval else (None, None)
        row |= {name: estimate.mean if estimate else None, f"{name}_low": low, f"{name}_high": high}
    row["p_holm"] = comparison.p_value if comparison else None
    row["verdict"] = comparison.verdict if comparison else None
    row |= {key: arm.compute_mean(f"cost.{key}") for key in ("seconds", "tokens", "judge_calls")}
    return row | {key: arm.compute_mean(key) for key in ("truncated", "unscored")}


def _escape_formula(value: object) -> object:
    """Prefix a string with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if not isinstance(value, str):
        return value
    text = replace_unprintable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with every character escaped that Markdown would interpret."""
    escaped = re.sub(r"([\\`*_|<>&~$#]|\](?=[(\[:]))", r"\\\1", replace_unprintable(text))
    return re.sub(r"^( *\d*)([-+.)] )", r"\1\\\2", escaped)  # would start a list


def _list_notes(results: StudyResults) -> list[str]:
    notes = [*map(results.describe_comparison, results.comparisons), build_footnote(results)]
    return [note for note in notes if note] + [f"Note: {warning}" for warning in results.warnings]


def _render_table(
    results: StudyResults, style: str, escape: Callable[[str], str], excluded_columns: Collection[str] = ()
) -> str:
    rows = build_display_rows(results, excluded_columns)
    return tabulate(
        [[escape(cell) for cell in row.values()] for row in rows],
        headers=[escape(column) for column in rows[0]],
        tablefmt=style,
        disable_numparse=True,
        colalign=["left" if column in TEXT_COLUMNS else "right" for column in rows[0]],
    )
