"""The problems of a training run, without the training rows that cannot be used."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from tenfold.episode import Problem
from tenfold.run.run import Run
from tenfold.tasks.base import Split, Task
from tenfold.tasks.datasets.exclusions import Exclusions, ReportsExclusions, SkipsRows, require_usable_majority
from tenfold.utils.errors import TenfoldError
from tenfold.utils.seeds import derive_seed
from tenfold.utils.terminal import escape_control_characters

MAX_LOGGED_ERRORS = 5


def select_shuffled_batch(problems: Sequence[Problem], seed: int, step: int, batch_size: int) -> list[Problem]:
    """Return the problems of `step`, counted from 1, with every epoch shuffled by `seed`. No state is kept."""
    sample_indices = range((step - 1) * batch_size, step * batch_size)
    epoch_offsets = (divmod(index, len(problems)) for index in sample_indices)
    return [problems[int(_shuffle_epoch(seed, epoch, len(problems))[offset])] for epoch, offset in epoch_offsets]


@lru_cache(maxsize=2)
def _shuffle_epoch(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(size)


class TrainingDataset:
    """A task's problems by split."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.errors: list[str] = []
        self._filtered: dict[Split, list[Problem]] = {}
        if isinstance(task, SkipsRows):
            task.enable_row_skipping()

    def __getitem__(self, split: Split) -> Sequence[Problem]:
        return self._filtered[split] if split in self._filtered else self.task.problems(split)

    def exclude_failing(
        self, splits: Sequence[Split], check: Callable[[Problem, Split], None], error_type: type[TenfoldError]
    ) -> None:
        """Drop the problems for which `check` raises `error_type`. A separate test source is never filtered."""
        has_test_source = not isinstance(self.task, SkipsRows) or self.task.has_test_source
        errors: dict[str, None] = {}
        filtered: dict[Split, list[Problem]] = {
            split: [] for split in splits if split != Split.test or not has_test_source
        }
        for split, kept in filtered.items():
            for problem in self[split]:
                try:
                    check(problem, split)
                except error_type as error:
                    if str(error) in errors:  # it names no row, so its cause is not in the data
                        raise
                    errors[str(error)] = None
                else:
                    kept.append(problem)
            if self[split] and not kept:
                raise TenfoldError(f"{next(reversed(errors))}\nNo other row is in the {split} split.")
        require_usable_majority(list(errors), sum(map(len, filtered.values())))
        self.errors += errors
        self._filtered |= filtered

    def report_exclusions(self, run: Run) -> dict[str, int]:
        """Log the excluded rows, and return their counts for the summary."""
        exclusions = Exclusions(self.errors)
        if isinstance(self.task, ReportsExclusions):
            exclusions = self.task.get_exclusions() + exclusions
        if exclusions.errors:
            causes = "".join(f"\n  {error}" for error in exclusions.errors[:MAX_LOGGED_ERRORS])
            run.log_message(
                escape_control_characters(f"Skipped {len(exclusions.errors)} unusable training row(s):{causes}")
            )
        if exclusions.overlap_count:
            run.log_message(
                f"Left out {exclusions.overlap_count} training row(s) whose question is also in the test split."
            )
        if exclusions.tests_on_training_file:
            run.log_message("task.eval_path is task.path, so the evaluation scores are on the training questions.")
        return {"skipped_rows": len(exclusions.errors), "test_overlap_rows": exclusions.overlap_count}
