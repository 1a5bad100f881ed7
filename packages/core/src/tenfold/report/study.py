"""Groups the runs of one or more directories into named arms."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tenfold.report.runs import RunData, flatten_dict, read_record, read_run
from tenfold.utils.errors import require

# Config keys that do not distinguish arms: the seed, and where and how a run is logged.
IGNORED_KEYS = {"seed", "arm", "run_dir", "resume", "panels", "logger"}


@dataclass
class Study:
    """The runs to report on, by arm, and the summary key that they are compared by."""

    name: str
    metric: str
    arms: dict[str, list[RunData]]  # the baseline comes first
    command: str | None = None

    @property
    def runs(self) -> list[RunData]:
        return [run for runs in self.arms.values() for run in runs]


@dataclass
class _RunGroup:
    """The runs that one directory contributes to an arm: a single run, or one arm of a sweep."""

    name: str | None
    directory: Path
    runs: list[RunData] = field(default_factory=list)

    @cached_property
    def first_run(self) -> RunData:
        return next((run for run in self.runs if run.config), self.runs[0])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The flattened config, without the grid keys and the values that depend only on the run directory."""
        run_dir = self.first_run.config.get("run_dir")
        return {
            key: value
            for key, value in flatten_dict(self.first_run.config).items()
            if key.split(".")[0] not in IGNORED_KEYS
            and key not in self.first_run.grid
            and not (run_dir and isinstance(value, str) and value.startswith(f"{run_dir}/"))
        }


def read_study(directories: Sequence[Path]) -> Study:
    """Read run and sweep directories, and merge them into one study."""
    studies = [_read_directory(directory) for directory in directories]
    if len(studies) == 1:
        return studies[0]
    metrics = sorted({study.metric for study in studies})
    require(len(metrics) == 1, f"These directories are compared by different metrics: {', '.join(metrics)}.")
    run_groups: list[_RunGroup] = []
    seen_directories: set[Path] = set()
    for directory, study in zip(directories, studies, strict=True):
        is_sweep = (directory / "sweep.json").exists()
        for name, runs in study.arms.items():
            # A run may be named both by itself and through its sweep.
            if new_runs := [run for run in runs if run.directory.resolve() not in seen_directories]:
                seen_directories.update(run.directory.resolve() for run in new_runs)
                run_groups.append(_RunGroup(name if is_sweep else new_runs[0].config.get("arm"), directory, new_runs))
    return Study("Comparison", metrics[0], _merge_groups(run_groups))


def _read_directory(directory: Path) -> Study:
    require(directory.is_dir(), f"{directory} is not a directory.")
    if (directory / "sweep.json").exists():
        return _read_sweep(directory)
    require(
        (directory / "run.json").exists(),
        f"{directory} is neither a run (it has no run.json) nor a sweep (it has no sweep.json).",
    )
    run = read_run(directory)
    experiment = str(run.record.get("experiment") or directory.name)
    return Study(experiment, "score", {str(run.config.get("arm") or experiment): [run]})


def _read_sweep(directory: Path) -> Study:
    sweep = read_record(directory / "sweep.json")
    require(sweep.get("jobs"), f"{directory / 'sweep.json'} lists no jobs.")
    name = sweep.get("name") or directory.name
    arms: dict[str, list[RunData]] = {}
    for job in sweep["jobs"]:
        arms.setdefault(str(job.get("arm") or name), []).append(read_run(directory / job["directory"], job))
    baseline = str(sweep.get("baseline") or next(iter(arms)))
    require(baseline in arms, f"The baseline {baseline} is not one of the sweep's arms: {', '.join(arms)}.")
    arms = {baseline: arms[baseline]} | arms
    return Study(name, sweep.get("metric") or "score", arms, sweep.get("command"))


def _merge_groups(run_groups: list[_RunGroup]) -> dict[str, list[RunData]]:
    """Pool the seeds of groups with the same name and config. Add the differing settings to the other names."""
    for same_name_groups in group_by(run_groups, lambda group: group.name).values():
        keys = _find_distinguishing_keys([group for group in same_name_groups if group.settings])
        for group in same_name_groups:
            settings = format_settings({key: group.settings[key] for key in keys if key in group.settings})
            name = " ".join(str(word) for word in (group.name, settings) if word)
            group.name = name or str(group.first_run.record.get("experiment") or group.directory.name)
    # Two runs with the same config and seed are a repeat, which must not count as an additional seed.
    _rename_repeats(run_groups, lambda group: f"code {str(group.first_run.record.get('source'))[:8]}")
    root = os.path.commonpath([group.directory.resolve().parent for group in run_groups])
    _rename_repeats(run_groups, lambda group: str(group.directory.resolve().relative_to(root)))
    arms = group_by(run_groups, lambda group: group.name)
    return {name: [run for group in members for run in group.runs] for name, members in arms.items()}


def _rename_repeats(run_groups: list[_RunGroup], get_suffix: Callable[[_RunGroup], str]) -> None:
    for same_name_groups in group_by(run_groups, lambda group: group.name).values():
        jobs = [(run.seed, format_settings(run.grid)) for group in same_name_groups for run in group.runs]
        if len(set(jobs)) < len(jobs) and len({get_suffix(group) for group in same_name_groups}) > 1:
            for group in same_name_groups:
                group.name = f"{group.name} ({get_suffix(group)})"


def _find_distinguishing_keys(run_groups: list[_RunGroup]) -> list[str]:
    """Greedily choose keys that distinguish all configs. Shallow keys go first: `experiment` implies many others."""

    def count_distinct_configs(keys: list[str]) -> int:
        return len({repr([group.settings.get(key) for key in keys]) for group in run_groups})

    def is_seed_alias(key: str) -> bool:
        return key.endswith("seed") and all(
            group.settings[key] == group.first_run.seed for group in run_groups if key in group.settings
        )

    chosen_keys: list[str] = []
    candidates = dict.fromkeys(key for group in run_groups for key in group.settings if not is_seed_alias(key))
    for key in sorted(candidates, key=lambda key: (key != "experiment", key.count("."))):
        if count_distinct_configs([*chosen_keys, key]) > count_distinct_configs(chosen_keys):
            chosen_keys.append(key)
    return chosen_keys


def format_settings(settings: dict[str, Any]) -> str:
    """Format as space-separated `key=value` overrides."""
    return " ".join(f"{key}={'null' if value is None else value}" for key, value in settings.items())


def group_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    """Group `items` by `key`, in order of first occurrence."""
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
