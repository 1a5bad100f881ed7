"""What a run directory holds, for Python callers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tenfold.run.directory import read_record
from tenfold.utils.errors import TenfoldError
from tenfold.utils.files import read_jsonl


@dataclass(frozen=True)
class RunResult:
    """A snapshot of one run."""

    run_dir: Path  # absolute
    status: str  # "finished", "failed" or "running"
    model_dir: Path | None  # the trained model, which transformers or peft loads; None if the run exported none
    summary: dict[str, Any]  # summary.json; empty until the run has finished
    metrics: list[dict[str, float]] = field(repr=False)  # one row for each step, in order
    config: dict[str, Any] = field(repr=False)  # the composed config, with secrets redacted

    @classmethod
    def from_directory(cls, directory: Path) -> RunResult:
        """Read the run in `directory`, without changing it."""
        directory = directory.expanduser().resolve()
        record = read_record(directory)
        if record is None:
            hint = " It is a sweep: give one of its subdirectories." if (directory / "sweep.json").exists() else ""
            raise TenfoldError(f"{directory} is not a run directory: it has no run.json.{hint}")
        summary_path, model_directory = directory / "summary.json", directory / "final"
        rows_by_step = {row["step"]: row for row in read_jsonl(directory / "metrics.jsonl")}  # a later line supersedes
        return cls(
            directory,
            record["status"],
            model_directory if model_directory.is_dir() else None,
            json.loads(summary_path.read_bytes()) if summary_path.exists() else {},
            [rows_by_step[step] for step in sorted(rows_by_step)],
            yaml.safe_load((directory / "config.yaml").read_bytes()),
        )

    def iterate_samples(self) -> Iterator[dict[str, Any]]:
        """Yield the recorded episodes of samples.jsonl, each with its `step`, `split`, `score` and `turns`."""
        return read_jsonl(self.run_dir / "samples.jsonl")


@dataclass(frozen=True)
class StudyResult:
    """A finished study or sweep."""

    study_dir: Path  # absolute; it holds report.html and the tables in report/
    runs: dict[str, list[RunResult]]  # by arm, with one run for each seed and grid point

    @classmethod
    def from_directory(cls, directory: Path) -> StudyResult:
        """Read the runs that `directory`'s sweep.json lists."""
        runs: dict[str, list[RunResult]] = {}
        for job in json.loads((directory / "sweep.json").read_bytes())["jobs"]:
            runs.setdefault(job["arm"], []).append(RunResult.from_directory(directory / job["directory"]))
        return cls(directory.resolve(), runs)
