"""Composes and validates every job of a sweep, and chooses the sweep's directory."""

import glob
import json
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tenfold.experiments.base import Experiment
from tenfold.launch.job import OUTPUTS, Job
from tenfold.run.checkpoints import FORMAT_VERSION
from tenfold.run.directory import RUN_RECORD_FILE, DirectoryChoice
from tenfold.run.fingerprint import compute_short_hash
from tenfold.sweep.definition import JobRequest, SweepSpec
from tenfold.sweep.overrides import get_override_key
from tenfold.utils.errors import require
from tenfold.utils.files import lock_directory, write_json
from tenfold.utils.redaction import redact, redact_values


@dataclass(eq=False)
class PlannedJob:
    """A composed job, with the state that the launcher keeps for it."""

    request: JobRequest
    job: Job
    experiment: Experiment
    sweep_directory: Path = Path()
    error: str | None = None

    @property
    def label(self) -> str:
        grid = [f"{key}={value}" for key, value in self.request.grid.items()]
        return redact(" ".join([str(self.experiment.arm), *grid, f"seed={self.experiment.seed}"]))

    @cached_property
    def choice(self) -> DirectoryChoice:
        return self.job.choose_directory(self.sweep_directory)


@contextmanager
def annotate_errors(job_label: str) -> Iterator[None]:
    """Add a note that names the job to any exception from the block."""
    try:
        yield
    except Exception as error:
        error.add_note(f"In the job: {job_label}")
        raise


def deduplicate_seeds(entries: Iterable[PlannedJob]) -> list[PlannedJob]:
    """Return one job for each arm and grid point."""
    entry_by_point = {}
    for entry in entries:
        overrides = [override for override in entry.request.overrides if get_override_key(override) != "seed"]
        entry_by_point[entry.experiment.arm, *overrides] = entry
    return list(entry_by_point.values())


class SweepPlan:
    """The composed jobs of a sweep, and its `directory`. `group` is the W&B group and the default directory name."""

    def __init__(self, sweep: SweepSpec) -> None:
        self.sweep = sweep
        self.entries = [_plan_job(request) for request in sweep.requests]
        experiments = "+".join(sorted({entry.experiment.experiment for entry in self.entries}))
        self.name = sweep.name or experiments
        settings_hashes = sorted(map(_hash_job_settings, deduplicate_seeds(self.entries)))
        self.group = f"{self.name}-{compute_short_hash(settings_hashes)}"
        run_dir, *other_run_dirs = {entry.experiment.run_dir for entry in self.entries}
        require(not other_run_dirs, "run_dir is the parent of a sweep's runs, so it must be the same for all of them.")
        self.directory = Path(run_dir).expanduser() if run_dir else self._find_directory(OUTPUTS / experiments)
        for entry in self.entries:
            entry.sweep_directory = self.directory

    def _find_directory(self, parent: Path) -> Path:
        """Return `parent/GROUP`, unless an earlier release stored this sweep under another hash."""
        if not (parent / self.group).exists():
            for path in sorted(parent.glob(f"{glob.escape(self.name)}-{'?' * 8}/sweep.json")):
                with suppress(ValueError, KeyError):  # another sweep's damaged record must not block this one
                    if self._is_stored_in(path.parent, json.loads(path.read_bytes())["jobs"]):
                        self.group = path.parent.name
                        break
        return parent / self.group

    def _is_stored_in(self, directory: Path, jobs: list[dict[str, Any]]) -> bool:
        """Return whether `jobs` have this sweep's arms and grid, and their runs have this sweep's former names."""
        points = {
            compute_short_hash([entry.experiment.arm, redact_values(entry.request.grid)]) for entry in self.entries
        }
        if points != {compute_short_hash([job["arm"], job["grid"]]) for job in jobs}:
            return False
        seeds = {entry.experiment.seed for entry in self.entries}
        started = [
            job for job in jobs if job["seed"] in seeds and (directory / job["directory"] / RUN_RECORD_FILE).exists()
        ]
        names = [entry.job.find_default_directory(directory).name for entry in self.entries]
        current_hashes = tuple(compute_short_hash(entry.job.fingerprint.settings) for entry in self.entries)
        has_old_name = any(not name.endswith(current_hashes) for name in names)
        return has_old_name and all(job["directory"].startswith(tuple(names)) for job in started)

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock the sweep's directory, and check that no two jobs have the same run directory."""
        require(not self.directory.is_file(), f"run_dir: {self.directory} is a file.")
        require(
            not (self.directory / RUN_RECORD_FILE).exists(),
            f"run_dir: {self.directory} is a single run. Choose another.",
        )
        with lock_directory(self.directory, f"Another sweep is running in {self.directory}."):
            entry_by_path: dict[Path, PlannedJob] = {}
            for entry in self.entries:
                first_entry = entry_by_path.setdefault(entry.choice.path, entry)
                require(
                    first_entry is entry,
                    f"'{first_entry.label}' and '{entry.label}' are the same job. Remove one of them.",
                )
            yield

    def save_record(self) -> None:
        """Write sweep.json."""
        jobs = [
            {
                "arm": entry.experiment.arm,
                "seed": entry.experiment.seed,
                "grid": redact_values(entry.request.grid),
                "directory": entry.choice.path.name,
                "error": entry.error,
            }
            for entry in self.entries
        ]
        record = {
            "format": FORMAT_VERSION,
            "name": self.name,
            "metric": self.sweep.metric,
            "baseline": self.sweep.baseline or jobs[0]["arm"],
            "command": shlex.join(map(redact, self.sweep.command)),
            "jobs": jobs,
        }
        write_json(self.directory / "sweep.json", record)


def _plan_job(request: JobRequest) -> PlannedJob:
    with annotate_errors(" ".join(request.overrides)):
        job = request.compose_job()
        return PlannedJob(request, job, job.build())


def _hash_job_settings(entry: PlannedJob) -> str:
    """Hash the job's arm and settings, without the seed and the keys that may change when a run resumes."""
    config = deepcopy(entry.job.config)
    config.seed = 0  # also resets every key that interpolates it
    return compute_short_hash([entry.experiment.arm, Job(config).fingerprint.settings])
