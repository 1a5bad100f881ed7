"""Chooses a run's directory, so that no run is overwritten and no stale result is reported."""

import glob
import json
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from tenfold.run import checkpoints
from tenfold.run.fingerprint import Fingerprint, compute_short_hash
from tenfold.utils.errors import TenfoldError, require

RUN_RECORD_FILE = "run.json"
RESULT_NAMES = ("metrics.jsonl", "samples.jsonl", "summary.json", "checkpoints", "warm_start", "final")


class ResumeMode(StrEnum):
    """The values of `resume`."""

    auto = "auto"  # resume an earlier run if its fingerprint is unchanged
    force = "force"  # resume although the fingerprint has changed
    never = "never"  # start a new run in a new directory


@dataclass
class DirectoryChoice:
    """The directory in which a run starts or resumes."""

    path: Path
    finished: bool = False  # whether the directory already holds the requested result
    ignored_changes: tuple[str, ...] = ()  # the fingerprint changes that `resume=force` ignored


def read_record(directory: Path) -> dict[str, Any] | None:
    """Return the contents of the directory's run.json, or None if it has none."""
    path = directory / RUN_RECORD_FILE
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        checkpoints.require_known_format(record, path)
    except (ValueError, KeyError, TypeError) as error:
        raise TenfoldError(f"{path} is not a valid run record: {error!r}") from error
    return record


@dataclass
class _EarlierRun:
    path: Path
    finished: bool
    steps: int
    fingerprint: Fingerprint

    @classmethod
    def from_directory(cls, path: Path) -> _EarlierRun | None:
        if (record := read_record(path)) is None:
            return None
        try:
            return cls(path, record["status"] == "finished", record["steps"], Fingerprint(**record["fingerprint"]))
        except (KeyError, TypeError) as error:
            raise TenfoldError(f"{path / RUN_RECORD_FILE} is not a valid run record: {error!r}") from error

    @property
    def has_results(self) -> bool:
        paths = [self.path / name for name in RESULT_NAMES]
        return any(path.is_dir() or (path.is_file() and path.stat().st_size) for path in paths)

    def find_resume_blocker(self, steps: int) -> str | None:
        """Return why this run cannot produce the result at `steps`, even with `resume=force`."""
        if steps == self.steps:
            lacks_summary = self.finished and not (self.path / "summary.json").exists()
            return "its summary.json is missing" if lacks_summary else None
        checkpoint = checkpoints.find_latest_checkpoint(self.path)
        checkpoint_step = checkpoint.step if checkpoint else 0
        if steps < checkpoint_step or (self.finished and checkpoint_step < self.steps):
            return f"train.steps: {self.steps} -> {steps}, and its checkpoint is at step {checkpoint_step}"
        return None


def find_default_directory(parent: Path, prefix: str, fingerprint: Fingerprint) -> Path:
    """Return `parent/PREFIX-HASH`, unless an earlier release stored this run under another hash.

    Release 0.1.0 hashed class paths, and its records lack the keys that were added later.
    """
    default = parent / f"{prefix}-{compute_short_hash(fingerprint.settings)}"
    if default.exists():
        return default
    for candidate in sorted(parent.glob(f"{glob.escape(prefix)}-{'?' * 8}")):
        with suppress(TenfoldError):  # another run's damaged record must not block this one
            if run := _EarlierRun.from_directory(candidate):
                stored = run.fingerprint.settings
                has_former_hash = not candidate.name.endswith(compute_short_hash(stored))
                if has_former_hash and stored.items() <= fingerprint.settings.items():
                    return candidate
    return default


def choose_run_directory(base: Path, fingerprint: Fingerprint, steps: int, resume: ResumeMode) -> DirectoryChoice:
    """Choose an earlier run to resume, or else the first unused one of `base`, `base-2`, `base-3` and so on."""
    earlier_runs: list[_EarlierRun] = []
    unused_path = base
    while run := _EarlierRun.from_directory(unused_path):
        earlier_runs.append(run)
        unused_path = base.with_name(f"{base.name}-{len(earlier_runs) + 1}")
    if earlier_runs and resume != ResumeMode.never:
        choice = _choose_unchanged_run(earlier_runs, fingerprint, steps) or _choose_changed_run(
            earlier_runs[-1], fingerprint, steps, resume
        )
        if choice:
            return choice
    require(not unused_path.is_file(), f"run_dir: {unused_path} is a file.")
    conflicting_names = [
        name for name in (*RESULT_NAMES, "config.yaml", "report.html", "sweep.json") if (unused_path / name).exists()
    ]
    require(
        not conflicting_names,
        f"run_dir: {unused_path} is not a run, but contains {', '.join(conflicting_names)}. Choose another directory.",
    )
    return DirectoryChoice(unused_path)


def _choose_unchanged_run(
    earlier_runs: list[_EarlierRun], fingerprint: Fingerprint, steps: int
) -> DirectoryChoice | None:
    """Choose the latest run with the same fingerprint and `steps`, or else the latest that can reach `steps`."""
    newest_first = earlier_runs[::-1]
    for run in sorted(newest_first, key=lambda run: run.steps != steps):
        if not fingerprint.list_changes_since(run.fingerprint) and not run.find_resume_blocker(steps):
            return DirectoryChoice(run.path, finished=run.finished and run.steps == steps)
    return None


def _choose_changed_run(
    run: _EarlierRun, fingerprint: Fingerprint, steps: int, resume: ResumeMode
) -> DirectoryChoice | None:
    """Choose `run` despite its changed inputs, raise if it is unfinished, or return None for a new directory."""
    if not run.finished and not run.has_results:
        return DirectoryChoice(run.path)
    changes, blocker = fingerprint.list_changes_since(run.fingerprint), run.find_resume_blocker(steps)
    if resume == ResumeMode.force and not blocker and (not run.finished or steps > run.steps):
        return DirectoryChoice(run.path, ignored_changes=tuple(changes))
    remedy = "Raise train.steps to resume it" if blocker else "Add resume=force to resume it anyway"
    require(
        run.finished,
        f"The unfinished run in {run.path} was started with different inputs. What changed:\n"
        + "".join(f"  - {change}\n" for change in [*changes, blocker] if change)
        + f"{remedy}, or add resume=never to start again in a new directory.",
    )
    return None
