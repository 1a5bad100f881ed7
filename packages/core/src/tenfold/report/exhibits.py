"""Selects the exhibits that runs saved with `run.show`, and renders those that are plots."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tenfold.exhibits import EXHIBITS
from tenfold.report import canvas
from tenfold.report.arms import ArmResult
from tenfold.report.runs import read_mapping


@dataclass(frozen=True)
class ArmExhibit:
    """An exhibit as it is stored, and the arm that it belongs to."""

    arm: ArmResult
    exhibit: dict[str, Any]


def select_exhibits(arms: list[ArmResult]) -> list[ArmExhibit]:
    """Return the exhibits of each arm's first run that has any."""
    selected = []
    for arm in arms:
        for run in arm.runs:
            if exhibits := read_mapping(run.directory / EXHIBITS):
                selected += [ArmExhibit(arm, exhibit) for exhibit in exhibits.values()]
                break
    return selected


def plot_exhibit(plot: dict[str, Any]) -> str:
    """Return a `Plot` exhibit as SVG. Each point is (x, y), or (x, y, low, high) with an error bar."""
    axes, legend_entries = canvas.create_axes(), []
    for index, (name, points) in enumerate(plot["series"].items()):
        x, y, *bounds = np.array(sorted(points)).T
        color, marker = canvas.COLORS[index % len(canvas.COLORS)], "osD^"[index // len(canvas.COLORS) % 4]
        legend_entries.append((name, *axes.plot(x, y, color=color, marker=marker, markersize=4, lw=1.2)))
        if bounds:
            axes.vlines(x, *bounds, color=color, alpha=0.3, lw=2)
    axes.set(title=canvas.format_label(plot["title"], 80), xlabel=plot["x"], ylabel=plot["y"])
    bottom = canvas.AXIS_HEIGHT + canvas.add_legend(axes.figure, legend_entries) * canvas.LEGEND_ROW_HEIGHT
    return canvas.render_svg(axes, 2 * canvas.WIDTH, left=0.65, height=1.6 * canvas.PLOT_HEIGHT, bottom=bottom)
