"""The report's figures, as SVG: a plot per panel, and the arms' final scores."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from tenfold.report.arms import ArmResult
from tenfold.report.canvas import (
    AXIS_HEIGHT,
    COLORS,
    LEGEND_ROW_HEIGHT,
    LINE_STYLES,
    PLOT_HEIGHT,
    STYLE,
    WIDTH,
    add_legend,
    create_axes,
    format_label,
    get_arm_color,
    plot_curve,
    render_svg,
)
from tenfold.report.curves import aggregate_curve
from tenfold.report.exhibits import plot_exhibit, select_exhibits
from tenfold.report.pass_at_k import has_pass_curves, plot_pass_at_k
from tenfold.report.results import StudyResults
from tenfold.run.panels import PanelSections, get_panel_metrics, parse_panel_sections

OTHER_METRICS_SECTION = "Other metrics"


@dataclass(frozen=True)
class Figure:
    """A rendered figure. `file` is its path relative to the report's directory."""

    DIRECTORY: ClassVar[str] = "report/figures"

    section: str | None  # None for the result section at the top of the page
    title: str
    file: str
    svg: str


def render_figures(results: StudyResults) -> list[Figure]:
    """Render the final scores, pass@k, the plot exhibits and every panel that has data."""
    sections = _select_logged_sections(results.arms)
    has_scores = sum(len(arm.values) for arm in results.arms) > 1
    plots = [item for item in select_exhibits(results.arms) if item.exhibit["kind"] == "Plot"]
    if not (sections or has_scores or plots or has_pass_curves(results.arms)):
        return []

    import matplotlib.style  # slow, so a run without figures skips it

    figures: dict[str, Figure] = {}

    def add_figure(section: str | None, title: str, svg: str) -> None:
        stem = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")[:60] or "figure"
        while (file := f"{Figure.DIRECTORY}/{stem}.svg") in figures:
            stem += "-2"
        figures[file] = Figure(section, title, file, svg)

    with matplotlib.style.context(["default", STYLE]):
        if has_scores:
            add_figure(None, "Final scores", _plot_scores(results.arms))
        if has_pass_curves(results.arms):
            add_figure(None, "pass@k", plot_pass_at_k(results.arms))
        for plot in plots:
            title = plot.exhibit["title"]
            if len(results.arms) > 1:
                title += f": {plot.arm.name}"
            add_figure(None, title, plot_exhibit(plot.exhibit | {"title": title}))
        axes = create_axes()  # creating axes takes longer than rendering them, so all panels reuse these
        for section, panels in sections.items():
            for title, metrics in panels.items():
                add_figure(section, title, _plot_panel(axes, title, metrics, results.arms))
    return list(figures.values())


def plot_overview(arms: list[ArmResult]) -> str:
    """Return the learning curves as SVG if every run trains, and otherwise the final scores."""
    import matplotlib.style

    with matplotlib.style.context(["default", STYLE]):
        if all("train/score" in run.curves for arm in arms for run in arm.runs):
            return _plot_panel(create_axes(), "Training and held-out score", ["train/score", "eval/score"], arms)
        return _plot_scores(arms)


def _select_logged_sections(arms: list[ArmResult]) -> PanelSections:
    """Return the configured panels that have data, and one panel for each metric that none of them plots."""
    runs = [run for arm in arms for run in arm.runs]
    logged_metrics = {metric for run in runs for metric in run.curves}
    sections = parse_panel_sections(*(run.config.get("panels") for run in runs))
    is_single_point = len(runs) == 1 and len(runs[0].metrics) == 1 and runs[0].summary
    if not is_single_point:  # the summary already shows a single point
        for metric in sorted(logged_metrics - get_panel_metrics(sections)):
            sections.setdefault(OTHER_METRICS_SECTION, {})[metric] = [metric]
    filtered_sections = {
        section: {title: metrics for title, metrics in panels.items() if logged_metrics.intersection(metrics)}
        for section, panels in sections.items()
    }
    return {section: panels for section, panels in filtered_sections.items() if panels}


def _plot_panel(axes: Any, title: str, metrics: list[str], arms: list[ArmResult]) -> str:
    """Color encodes the arm and line style the metric. With a single arm, color encodes the metric."""
    from matplotlib.lines import Line2D

    for artist in [*axes.lines, *axes.collections, *axes.figure.legends]:
        artist.remove()
    axes.relim()
    axes.set(xlim=(0, 1), ylim=(0, 1), autoscale_on=True)  # else an all-NaN panel keeps the last scale
    arm_handles, metric_handles = {}, {}
    for arm_index, arm in enumerate(arms):
        for metric_index, metric in enumerate(metrics):
            if (curve := aggregate_curve(arm.runs, metric)) is None:
                continue
            if len(arms) == 1:
                color, line_style = COLORS[metric_index % len(COLORS)], "-"
                metric_handles[metric] = Line2D([], [], color=color)
            else:
                color, line_style = get_arm_color(arm_index, len(arms)), LINE_STYLES[metric_index % len(LINE_STYLES)]
                arm_handles[arm.name] = Line2D([], [], color=color)
                metric_handles[metric] = Line2D([], [], color="black", linestyle=line_style, linewidth=1)
            plot_curve(axes, curve, color, line_style)
    axes.autoscale_view()
    axes.set_title(format_label(title, 44))
    x_label = next((str(run.config["axis"]) for run in arms[0].runs if "axis" in run.config), "step")
    axes.set_xlabel(format_label(x_label, 30))
    legend_entries = list(arm_handles.items())
    if len(metrics) > 1:
        legend_entries += metric_handles.items()
    legend_row_count = add_legend(axes.figure, legend_entries)
    return render_svg(
        axes, WIDTH, left=0.55, height=PLOT_HEIGHT, bottom=AXIS_HEIGHT + legend_row_count * LEGEND_ROW_HEIGHT
    )


def _plot_scores(arms: list[ArmResult]) -> str:
    axes = create_axes()
    for row, arm in enumerate(arms):
        if arm.score is None:
            continue
        color, values = get_arm_color(row, len(arms)), list(arm.values.values())
        if arm.score.interval:
            axes.plot(arm.score.interval, [row, row], color=color, lw=7, alpha=0.25, solid_capstyle="butt")
        axes.plot(values, [row] * len(values), "o", color=color, markersize=4, alpha=0.8)
        axes.plot([arm.score.mean], [row], "|", color=color, markersize=15, markeredgewidth=2)
    labels = [format_label(arm.name, 44) for arm in arms]
    axes.set_yticks(range(len(arms)), labels)
    axes.locator_params(axis="x", integer=False, min_n_ticks=2)
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)
    axes.set_title("Final scores", y=1)
    axes.set_xlabel(f"{format_label(arms[0].metric, 30)}: a dot per seed, the mean and its 95% interval")
    left = 0.3 + 0.075 * max(map(len, labels))
    return render_svg(axes, 2 * WIDTH, left=left, height=0.1 + 0.3 * len(arms), bottom=AXIS_HEIGHT + 0.05)
