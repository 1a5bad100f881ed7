"""Reads a run directory for the report, whether the run has finished, failed, or not started."""

import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

import yaml

from tenfold.run.checkpoints import FORMAT_VERSION, require_known_format
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.files import read_jsonl

YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class RunData:
    """The contents of a run directory. The fields of missing files are empty."""

    directory: Path
    seed: Any
    status: str = "not started"  # or running, finished, failed
    error: str | None = None
    grid: dict[str, Any] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)  # empty unless the run finished
    metrics: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_trained(self) -> bool:
        return self.summary.get("score_before") is not None or bool(self.summary.get("steps"))

    @property
    def last_step(self) -> int:
        return max((row["step"] for row in self.metrics), default=0)

    @cached_property
    def curves(self) -> dict[str, dict[int, float]]:
        """Metric -> step -> value. If a resumed run repeats a step, the later row counts."""
        curves: dict[str, dict[int, float]] = {}
        for row in self.metrics:
            for metric, value in row.items():
                if metric != "step" and isinstance(value, int | float):
                    curves.setdefault(metric, {})[row["step"]] = value
        return curves

    @cached_property
    def non_finite_metrics(self) -> list[str]:
        return [metric for metric, curve in self.curves.items() if not all(map(math.isfinite, curve.values()))]

    @cached_property
    def problem_scores(self) -> dict[str, float]:
        scores = self.summary.get("scores") or {}
        return {problem: score for problem, score in scores.items() if is_finite_number(score)}

    def get_summary_value(self, key: str) -> float | None:
        """Return the summary's value if it is a finite number. `key` may be dotted, as in `cost.seconds`."""
        value = self.summary.get(key, self._flat_summary.get(key))
        return float(value) if is_finite_number(value) else None

    @cached_property
    def _flat_summary(self) -> dict[str, Any]:
        return flatten_dict({key: value for key, value in self.summary.items() if key != "scores"})


def read_run(directory: Path, job: dict[str, Any] | None = None) -> RunData:
    """Read a run. `job` is its entry in sweep.json, which also covers a run that crashed or has not started."""
    job = job or {}
    run = RunData(directory, job.get("seed"), grid=job.get("grid") or {})
    if (directory / "run.json").exists():
        run.record = read_record(directory / "run.json")
        run.seed = job.get("seed", run.record.get("seed"))
        run.status, run.error = run.record.get("status", "running"), run.record.get("error")
        run.config = read_mapping(directory / "config.yaml")
        if (directory / "metrics.jsonl").exists():
            run.metrics = [row for row in read_jsonl(directory / "metrics.jsonl") if "step" in row]
    if job.get("error"):
        run.status, run.error = "failed", job["error"]
    if run.status == "finished":
        # A resumed run may still have the summary from when it finished before.
        run.summary = read_mapping(directory / "summary.json")
    return run


def read_record(path: Path) -> dict[str, Any]:
    """Read run.json or sweep.json. Raise TenfoldError if its format is newer than this release reads."""
    record = read_mapping(path)
    require_known_format({"format": FORMAT_VERSION} | record, path)
    return record


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a JSON or YAML mapping. A missing file counts as an empty one."""
    try:
        text = path.read_text(encoding="utf-8")
        content = json.loads(text) if path.suffix == ".json" else yaml.load(text, YAML_LOADER)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise TenfoldError(f"Could not read {path}: {error}") from error
    require(isinstance(content, dict), f"{path} must contain a mapping of keys to values.")
    return content


def flatten_dict(mapping: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested dicts to one dict with dotted keys."""
    flat = {}
    for key, value in mapping.items():
        if isinstance(value, dict):
            flat.update(flatten_dict(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_finite_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is an int or a float, and neither NaN nor infinite."""
    return isinstance(value, int | float) and math.isfinite(value)
