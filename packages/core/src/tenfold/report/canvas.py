"""The style, axes, legend and SVG export that all figures of the report use."""

import io
import math
from typing import Any

import numpy as np

from tenfold.report.curves import Curve
from tenfold.report.formatting import replace_unprintable, truncate_middle

# Okabe and Ito's colorblind-safe palette, and three more colors.
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a", "#b2b200"]
BASELINE_COLOR = "#5f6672"
LINE_STYLES: list[Any] = ["-", "--", ":", "-."]

STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text elements are smaller and faster than paths, and use the browser's fonts
    "svg.hashsalt": "tenfold",  # makes the output deterministic
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.06,  # fixed, which saves measuring every label
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa1ab",
    "axes.grid": True,
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaed",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
}

WIDTH, PLOT_HEIGHT, TITLE_HEIGHT, AXIS_HEIGHT, LEGEND_ROW_HEIGHT = 4.2, 1.8, 0.42, 0.42, 0.18  # inches


def get_arm_color(index: int, arm_count: int) -> str:
    """Return the color of the arm at `index`. The first of several arms is the baseline, which is gray."""
    if arm_count == 1:
        return COLORS[0]
    return COLORS[(index - 1) % len(COLORS)] if index else BASELINE_COLOR


def plot_curve(axes: Any, curve: Curve, color: str, line_style: str) -> None:
    """Plot the mean as a line, and the range as a band."""
    marker = "o" if np.isfinite(curve.mean).sum() <= 12 else None
    axes.plot(curve.steps, curve.mean, color=color, ls=line_style, lw=1.4, marker=marker, markersize=3)
    if (curve.high > curve.low).any():
        axes.fill_between(curve.steps, curve.low, curve.high, color=color, alpha=0.15, linewidth=0)


def add_legend(figure: Any, entries: list[tuple[str, Any]]) -> int:
    """Add a legend of (name, handle) entries below the plot, and return its number of rows."""
    if not entries:
        return 0
    labels = [format_label(name, 56) for name, _ in entries]
    column_count = max(1, min(len(entries), 62 // (max(map(len, labels)) + 7)))
    handles = [handle for _, handle in entries]
    figure.legend(handles, labels, loc="lower center", ncols=column_count, columnspacing=1.2, borderpad=0)
    return math.ceil(len(entries) / column_count)


def create_axes() -> Any:
    """Return the axes of a new figure, without pyplot's global state."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    axes = Figure().add_subplot()
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    return axes


def render_svg(axes: Any, width: float, left: float, height: float, bottom: float) -> str:
    """Return the figure as SVG. Sizes and margins are in inches: an automatic layout would render it twice."""
    total_height = TITLE_HEIGHT + height + bottom
    axes.figure.set_size_inches(width, total_height)
    axes.set_position([left / width, bottom / total_height, (width - left - 0.2) / width, height / total_height])
    svg = io.StringIO()
    axes.figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return svg.getvalue()


def format_label(text: str, max_length: int) -> str:
    """Fit `text` on one line of about `max_length` characters."""
    return truncate_middle(replace_unprintable(text), max_length)
