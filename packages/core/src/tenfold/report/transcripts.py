"""Selects the episodes to show, reading only a bounded part of a large samples.jsonl."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenfold.report.arms import ArmResult
from tenfold.report.runs import RunData, is_finite_number
from tenfold.report.study import group_by
from tenfold.utils.files import read_jsonl

Transcript = dict[str, Any]

EPISODES_PER_ARM, EPISODES_PER_PAGE = 60, 180
BYTES_PER_PAGE = 3_000_000
WINDOW_COUNT, WINDOW_BYTES = 16, 250_000
SPLITS = ["test", "validation", "train"]


@dataclass(frozen=True)
class TranscriptSelection:
    """The transcripts that the page shows for an arm, all from one run."""

    arm: ArmResult
    run: RunData
    groups: dict[tuple[str, int], list[Transcript]]  # by split and step
    total_count: int | None  # episodes in the file, if all of it was read

    @property
    def shown_count(self) -> int:
        return sum(map(len, self.groups.values()))


def select_transcripts(arms: list[ArmResult]) -> list[TranscriptSelection]:
    """Select from each arm's first run that has transcripts, within the page's episode and size limits."""
    limit = max(4, min(EPISODES_PER_ARM, EPISODES_PER_PAGE // len(arms)))
    selections = []
    for arm in arms:
        for run in sorted(arm.runs, key=lambda run: run.status != "finished"):
            episodes, total_count = _read_episodes(run.directory / "samples.jsonl")
            if episodes:
                mean_bytes = len(json.dumps(_select_evenly_spaced(episodes, 20))) // min(len(episodes), 20)
                size_limit = max(2, BYTES_PER_PAGE // len(arms) // mean_bytes)
                groups = _select_episodes(episodes, min(limit, size_limit))
                selections.append(TranscriptSelection(arm, run, groups, total_count))
                break
    return selections


def _read_episodes(path: Path) -> tuple[list[Transcript], int | None]:
    if not path.exists():
        return [], 0
    size = path.stat().st_size
    if size <= WINDOW_COUNT * WINDOW_BYTES:
        episodes = list(read_jsonl(path))
        return episodes, len(episodes)
    episodes = []
    with path.open("rb") as file:
        for window in range(WINDOW_COUNT):
            start = (size - WINDOW_BYTES) * window // (WINDOW_COUNT - 1)
            if start > file.tell():
                file.seek(start)
                file.readline()  # the rest of a line that began before the window
            while file.tell() < start + WINDOW_BYTES and (line := file.readline()):
                with suppress(ValueError):  # the run may be writing the last line
                    episodes.append(json.loads(line))
    return episodes, None


def _select_episodes(episodes: list[Transcript], limit: int) -> dict[tuple[str, int], list[Transcript]]:
    """Select each split's last, middle and first step, and in each step episodes from the best score to the worst."""
    groups = group_by(episodes, lambda episode: (str(episode.get("split")), episode.get("step") or 0))
    keys = sorted(groups, key=lambda key: (_get_split_order(key[0]), -key[1]))
    if len(episodes) > limit:
        keys_by_split = group_by(keys, lambda key: key[0]).values()
        step_count = max(1, min(3, limit // (2 * len(keys_by_split))))
        keys = [key for split_keys in keys_by_split for key in _select_evenly_spaced(split_keys, step_count)]
        limit = max(1, limit // len(keys))
    return {key: _select_evenly_spaced(sorted(groups[key], key=_get_sort_score, reverse=True), limit) for key in keys}


def _get_split_order(split: str) -> int:
    return SPLITS.index(split) if split in SPLITS else len(SPLITS)


def _get_sort_score(episode: Transcript) -> float:
    return episode["score"] if is_finite_number(episode.get("score")) else float("-inf")


def _select_evenly_spaced[T](items: Sequence[T], limit: int) -> list[T]:
    """Return at most `limit` items, evenly spaced from the first to the last."""
    if len(items) <= limit:
        return list(items)
    return [items[index * (len(items) - 1) // max(1, limit - 1)] for index in range(limit)]
