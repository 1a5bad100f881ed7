"""Parses the config's `panels`, which define the plots of both the local report and the W&B dashboard."""

from collections.abc import Mapping, Sequence
from typing import Any

from tenfold.utils.errors import require

PanelSections = dict[str, dict[str, list[str]]]
"""Section title -> panel title -> metric names."""


def parse_panel_sections(*panel_configs: Mapping[str, Any] | None) -> PanelSections:
    """Validate and merge `panels` configs. Null omits a section or panel, as a Hydra merge cannot delete a key."""
    sections: PanelSections = {}
    for panel_config in panel_configs:
        for section, panels in _list_entries(panel_config, "panels", "section titles to panels"):
            for title, metrics in _list_entries(panels, f"panels.{section}", "panel titles to lists of metrics"):
                require(
                    _is_list_of_names(metrics),
                    f"panels.{section}.{title} must be a list of metric names, such as [train/loss], not {metrics!r}.",
                )
                merged_metrics = sections.setdefault(section, {}).setdefault(title, [])
                merged_metrics.extend(metric for metric in metrics if metric not in merged_metrics)
    return sections


def get_panel_metrics(sections: PanelSections) -> set[str]:
    """Return the names of the metrics that any panel plots."""
    metric_names: set[str] = set()
    for panels in sections.values():
        metric_names.update(*panels.values())
    return metric_names


def _list_entries(mapping: Any, config_key: str, expected_content: str) -> list[tuple[str, Any]]:
    if mapping is None:
        return []
    require(isinstance(mapping, Mapping), f"{config_key} must map {expected_content}, not {mapping!r}.")
    return [(str(title), value) for title, value in mapping.items() if value is not None]


def _is_list_of_names(value: object) -> bool:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return False
    return bool(value) and all(isinstance(name, str) for name in value)
