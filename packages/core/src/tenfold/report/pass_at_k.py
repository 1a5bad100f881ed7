"""The pass@k figure, which compares each arm's final model with its initial model."""

from typing import Any

import numpy as np

from tenfold.report import canvas
from tenfold.report.arms import ArmResult
from tenfold.report.curves import Curve


def has_pass_curves(arms: list[ArmResult]) -> bool:
    """Return whether any run measured pass@k."""
    return any(run.summary.get("pass_curve") for arm in arms for run in arm.runs)


def aggregate_pass_curve(arm: ArmResult, summary_key: str) -> Curve | None:
    """Return the mean pass@k by k. The band is the range over seeds or, with one seed, the interval over problems."""
    points_by_k: dict[int, list[dict[str, Any]]] = {}
    for run in arm.runs:
        for point in run.summary.get(summary_key) or ():
            points_by_k.setdefault(point["k"], []).append(point)
    rows = []
    for k, points in sorted(points_by_k.items()):
        rates = [point["rate"] for point in points]
        low, high = min(rates), max(rates)
        if len(points) == 1 and points[0]["interval"]:
            low, high = points[0]["interval"]
        rows.append((k, np.mean(rates), low, high))
    return Curve(*np.array(rows).T) if rows else None


def plot_pass_at_k(arms: list[ArmResult]) -> str:
    """Return the figure as SVG."""
    from matplotlib.lines import Line2D

    axes = canvas.create_axes()
    legend_entries, plotted_initial_rates, k_values = [], set(), set()
    for index, arm in enumerate(arms):
        color = canvas.get_arm_color(index, len(arms))
        if final_curve := aggregate_pass_curve(arm, "pass_curve"):
            canvas.plot_curve(axes, final_curve, color, "-")
            legend_entries.append((arm.name, Line2D([], [], color=color)))
            k_values |= set(final_curve.steps)
        initial_curve = aggregate_pass_curve(arm, "pass_curve_before")
        if initial_curve and tuple(initial_curve.mean) not in plotted_initial_rates:
            plotted_initial_rates.add(tuple(initial_curve.mean))  # most arms start from the same model
            canvas.plot_curve(axes, initial_curve, color, "--")
            legend_entries.append((f"{arm.name}, at the start", Line2D([], [], color=color, linestyle="--")))
    axes.set_xscale("log", base=2)
    ticks = sorted(k for k in map(int, k_values) if k.bit_count() == 1)
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set(title="pass@k", xlabel="k: samples of a problem, of which one must pass")
    bottom = canvas.AXIS_HEIGHT + canvas.add_legend(axes.figure, legend_entries) * canvas.LEGEND_ROW_HEIGHT
    return canvas.render_svg(axes, 2 * canvas.WIDTH, left=0.55, height=1.3 * canvas.PLOT_HEIGHT, bottom=bottom)
