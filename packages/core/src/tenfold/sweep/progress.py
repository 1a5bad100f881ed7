"""One progress bar for all jobs of a sweep, computed from their metrics files."""

import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from tqdm import tqdm

from tenfold.sweep.plan import PlannedJob
from tenfold.utils.files import read_jsonl_tail


class SweepProgress:
    """Counts one unit for each training step of a job, and one more when the job ends."""

    def __init__(self, entries: Sequence[PlannedJob]) -> None:
        self.ended = {entry for entry in entries if entry.choice.finished}
        self.completed_units = {entry: self._count_completed_units(entry) for entry in entries}
        total = sum(entry.experiment.steps + 1 for entry in entries)
        self.bar = tqdm(desc="sweep", total=total, initial=sum(self.completed_units.values()), smoothing=0, miniters=1)

    def _count_completed_units(self, entry: PlannedJob) -> int:
        if entry in self.ended:
            return entry.experiment.steps + 1
        path = entry.choice.path / "metrics.jsonl"
        return min(_read_last_step(path, path.stat().st_size), entry.experiment.steps) if path.exists() else 0

    def update_jobs(self, entries: Iterable[PlannedJob]) -> None:
        """Read the progress of `entries`, and refresh the bar."""
        self.completed_units |= {entry: self._count_completed_units(entry) for entry in entries}
        self.bar.set_postfix_str(f"{len(self.ended)} of {len(self.completed_units)} jobs ended", refresh=False)
        self.bar.update(sum(self.completed_units.values()) - self.bar.n)

    def mark_ended(self, entry: PlannedJob) -> None:
        """Count a finished or failed job as complete."""
        self.ended.add(entry)
        self.update_jobs([entry])

    def print_message(self, message: str) -> None:
        """Print `message` above the bar."""
        self.bar.write(message)
        sys.stdout.flush()


@lru_cache(1024)
def _read_last_step(path: Path, size: int) -> int:
    """`size` is only a cache key, so that the file is read again only after it changes."""
    return max((row["step"] for row in read_jsonl_tail(path, 1)), default=0)
