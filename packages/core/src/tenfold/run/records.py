"""A run's metrics and transcripts, stored on disk and indexed in memory."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from tenfold.episode import Episode, get_outcome
from tenfold.utils.files import append_jsonl, format_jsonl, read_jsonl, truncate_partial_line, write_atomically

JsonRow = dict[str, Any]


class Records:
    """Reads and writes a directory's metrics.jsonl and samples.jsonl. Call `load_records` first."""

    def __init__(self, directory: Path) -> None:
        self.metrics_path, self.samples_path = directory / "metrics.jsonl", directory / "samples.jsonl"

    def load_records(self) -> None:
        """Index both files. Create them if they are missing, and remove a partial last line."""
        for path in (self.metrics_path, self.samples_path):
            truncate_partial_line(path)
        rows = list(read_jsonl(self.metrics_path))
        self.metrics_by_step = dict(sorted({row["step"]: row for row in rows}.items()))
        self._needs_compaction = [row["step"] for row in rows] != list(self.metrics_by_step)
        # Both are keyed by (step, split) and then by problem id.
        self._outcomes: dict[tuple[int, str], dict[str, list[JsonRow]]] = defaultdict(lambda: defaultdict(list))
        self._orders: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
        self._index_samples(read_jsonl(self.samples_path))

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Add `metrics` to the step's row, and append that row. It supersedes the step's earlier lines."""
        row = self.metrics_by_step.get(step, {"step": step}) | {name: float(value) for name, value in metrics.items()}
        append_jsonl(self.metrics_path, [row])
        last_step = next(reversed(self.metrics_by_step), -1)
        self._needs_compaction |= step <= last_step
        self.metrics_by_step[step] = row
        if step < last_step:
            self.metrics_by_step = dict(sorted(self.metrics_by_step.items()))

    def compact_metrics(self) -> None:
        """Rewrite metrics.jsonl with one line per step, in order, unless it has that form already."""
        if self._needs_compaction:
            write_atomically(self.metrics_path, format_jsonl(self.metrics_by_step.values()))
            self._needs_compaction = False

    def sum_metric(self, metric: str) -> float:
        """Return the sum of `metric` over all steps."""
        return sum(row.get(metric, 0) for row in self.metrics_by_step.values())

    def add_costs(self, amounts: Mapping[str, float], step: int = 0) -> None:
        """Increase the metric `cost/NAME` of `step` by each of `amounts`."""
        if amounts:
            row = self.metrics_by_step.get(step, {})
            totals = {f"cost/{name}": row.get(f"cost/{name}", 0) + amount for name, amount in amounts.items()}
            self.log_metrics(step, totals)

    @contextmanager
    def track_costs(self, get_usage: Callable[[], Mapping[str, float]] = dict) -> Iterator[None]:
        """Add the block's duration and the result of `get_usage()` to the costs, even if the block raises."""
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.add_costs({"seconds": time.perf_counter() - start_time, **get_usage()})

    def get_costs(self) -> dict[str, float]:
        """Return the summary's `cost` entry, for a run that uses `track_costs`."""
        counts = {name: int(self.sum_metric(f"cost/{name}")) for name in ("tokens", "judge_calls")}
        return {"seconds": self.sum_metric("cost/seconds"), **counts}

    def record_episodes(self, step: int, split: str, episodes: Iterable[Episode], order: int | None = None) -> None:
        """Append transcripts. `order` is the problem's index in an evaluation, whose problems finish in any order."""
        fields = {"step": step, "split": split} | ({} if order is None else {"order": order})
        rows = [fields | episode.to_transcript() for episode in episodes]
        append_jsonl(self.samples_path, rows)
        self._index_samples(rows)

    def sort_samples(self) -> None:
        """Rewrite samples.jsonl with each evaluation's rows by `order`, so that the file does not depend on timing."""
        recorded_orders = [list(order_by_problem.values()) for order_by_problem in self._orders.values()]
        if any(orders != sorted(orders) for orders in recorded_orders):
            evaluations = groupby(read_jsonl(self.samples_path), lambda row: (row["step"], row["split"]))
            sorted_evaluations = (sorted(rows, key=lambda row: row.get("order", 0)) for _, rows in evaluations)
            write_atomically(self.samples_path, map(format_jsonl, sorted_evaluations))

    def replace_episodes(self, step: int, split: str, episodes: Iterable[Episode]) -> None:
        """Delete all transcripts, of every step and split, and record `episodes`."""
        self._filter_samples(lambda row: False)
        self.record_episodes(step, split, episodes)

    def get_outcomes(self, step: int, split: str) -> dict[str, list[JsonRow]]:
        """Return the `score`, `metrics`, `tokens` and `truncated` of each recorded episode, by problem id."""
        outcomes, orders = self._outcomes.get((step, split), {}), self._orders.get((step, split), {})
        return {problem_id: outcomes[problem_id] for problem_id in sorted(outcomes, key=orders.__getitem__)}

    def truncate_after_step(self, last_step: int) -> None:
        """Delete the metrics and transcripts of later steps, for a run that resumes after `last_step`."""
        self._needs_compaction |= next(reversed(self.metrics_by_step), last_step) > last_step
        self.metrics_by_step = {step: row for step, row in self.metrics_by_step.items() if step <= last_step}
        self.compact_metrics()
        if any(step > last_step for step, _ in self._outcomes):
            self._filter_samples(lambda row: row["step"] <= last_step)

    def retain_complete_problems(self, step: int, split: str, sample_counts: dict[str, int]) -> set[str]:
        """Delete the transcripts of problems that lack their count in `sample_counts`. Return the remaining ids."""
        incomplete_keys = {
            (step, split, problem_id)
            for problem_id, outcomes in self.get_outcomes(step, split).items()
            if problem_id in sample_counts and len(outcomes) != sample_counts[problem_id]
        }
        self._drop_problems(incomplete_keys)
        return set(self.get_outcomes(step, split))

    def drop_unscored_problems(self) -> None:
        """Drop the latest evaluation's problems that have an unscored sample, so that a resumed run repeats them."""
        if not self._outcomes:
            return
        step, split = next(reversed(self._outcomes))
        unscored_keys = {
            (step, split, problem_id)
            for problem_id, outcomes in self.get_outcomes(step, split).items()
            if split != "train" and any(outcome["score"] is None for outcome in outcomes)
        }
        self._drop_problems(unscored_keys)

    def _drop_problems(self, keys: set[tuple[int, str, str]]) -> None:
        if keys:
            self._filter_samples(lambda row: (row["step"], row["split"], row["problem"]) not in keys)

    def _filter_samples(self, should_keep: Callable[[JsonRow], bool]) -> None:
        kept_rows = filter(should_keep, read_jsonl(self.samples_path))
        write_atomically(self.samples_path, (format_jsonl([row]) for row in kept_rows))
        self.load_records()

    def _index_samples(self, rows: Iterable[JsonRow]) -> None:
        for row in rows:
            self._outcomes[row["step"], row["split"]][row["problem"]].append(get_outcome(row))
            self._orders[row["step"], row["split"]][row["problem"]] = row.get("order", 0)
