"""Reads a table of responses, and pairs each response with its problem."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from tenfold.episode import Problem
from tenfold.tasks.datasets.cells import get_cell_text
from tenfold.tasks.datasets.columns import CONVERSATION_COLUMNS, QUESTION_COLUMNS
from tenfold.tasks.datasets.conversations import (
    ConversationParser,
    find_last_reply_index,
    is_conversation,
    split_reference,
)
from tenfold.tasks.datasets.exclusions import normalize_question
from tenfold.tasks.datasets.records import (
    Record,
    TextRecord,
    find_column,
    iterate_locations,
    list_columns,
    normalize_column_name,
)
from tenfold.tasks.datasets.table import read_table
from tenfold.types.messages import format_reply
from tenfold.utils.data_files import get_natural_sort_key
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.literals import parse_literal

SAMPLE_LIST_COLUMNS = ["responses", "completions", "generations", "outputs", "output_list"]
RESPONSE_COLUMNS = ["response", "completion", *SAMPLE_LIST_COLUMNS, "generation", "prediction", "model_output"]
RESPONSE_COLUMNS += ["solution", "output", *CONVERSATION_COLUMNS]  # last, because they may also be references
ID_COLUMNS = ["task_id", "question_id", "problem_id", "unique_id", "id", "uid", "uuid", "custom_id", "idx"]
ADVICE = "Add a column 'index' with each response's row of the task, from 0, or give both files the same id column."

Matches = list[set[int]]  # for each response, the indices of the problems that it can belong to


def read_responses(path: str, problems: Sequence[Problem]) -> dict[int, list[str]]:
    """Return the samples of each problem, by its index in `problems`."""
    expected = [*RESPONSE_COLUMNS, *ID_COLUMNS, *QUESTION_COLUMNS, "index"]
    records = read_table(Path(path).expanduser(), "responses", expected)
    columns, locations = list_columns(records), list(iterate_locations(records, "responses", path))
    column = find_column(columns, RESPONSE_COLUMNS)
    if column is None:
        raise TenfoldError(
            f"responses: {path} has no column 'response', 'completion' or 'solution'. Its columns are {columns}."
        )
    indices = _ResponseMatcher(records, locations, problems, path).find_indices()
    samples_by_index = defaultdict(list)
    for record, location, index in zip(records, locations, indices, strict=True):
        cell = record.get(column)
        cell = parse_literal(cell) if normalize_column_name(column) in SAMPLE_LIST_COLUMNS else cell
        samples = cell if isinstance(cell, list) and cell and not is_conversation(cell) else [cell]
        for sample in samples:
            is_text = isinstance(sample, str) and normalize_column_name(column) not in CONVERSATION_COLUMNS
            if not is_text and is_conversation(sample):
                messages = ConversationParser(location, Path(path).parent).parse_messages(sample)
                reply_index = find_last_reply_index(messages)
                sample = None if reply_index is None else format_reply(messages[reply_index])
            require(isinstance(sample, str | int | float), f"{location} has no text as its response.")
            samples_by_index[index].append(str(sample))
    return dict(samples_by_index)


class _ResponseMatcher:
    """Finds each response's problem: by id or question, else by the `index` column, else by position."""

    def __init__(self, records: list[Record], locations: list[str], problems: Sequence[Problem], path: str) -> None:
        self.records, self.locations, self.problems, self.path = records, locations, problems, path
        self.columns = list_columns(records)
        self.rows: list[Record] = [getattr(problem.data, "columns", {}) for problem in problems]
        self.task_columns = list_columns(self.rows)
        self.id_columns = [column for name in ID_COLUMNS if (column := find_column(self.columns, [name]))]
        self.question_column = find_column(self.columns, [*QUESTION_COLUMNS, *CONVERSATION_COLUMNS])
        self.index_column = find_column(self.columns, ["index"])
        self.id_column = ""  # the one that `_match_ids` used

    def find_indices(self) -> list[int]:
        by_id, by_question = self._match_ids(), self._match_questions()
        if by_id is None and by_question is None:
            if not self.index_column:
                self._require_same_order()
            return [self._read_index(position) for position in range(len(self.records))]
        indices = []
        for position, location in enumerate(self.locations):
            id_matches, question_matches = (matches[position] if matches else set() for matches in (by_id, by_question))
            if by_id and not id_matches and not self._is_blank(position, self.id_column):
                value = str(self.records[position][self.id_column])[:80]
                raise TenfoldError(f"{location} has the {self.id_column} {value!r}, which no problem of the task has.")
            candidates = (
                id_matches & question_matches if id_matches and question_matches else id_matches | question_matches
            )
            require(candidates or not id_matches, f"{location} has the id of one problem and the question of another.")
            if len(candidates) != 1 and (self.index_column or (candidates and len(self.records) == len(self.problems))):
                index = self._read_index(position)
                candidates = {index} if index in candidates or not candidates else candidates
            require(len(candidates) == 1, f"{location} matches {len(candidates)} of the task's problems. {ADVICE}")
            indices.append(candidates.pop())
        return indices

    def _is_blank(self, position: int, column: str) -> bool:
        return get_cell_text(self.records[position].get(column)) is None

    def _match_ids(self) -> Matches | None:
        """Use the first pair of id columns with a common value, preferring columns of the same name."""
        task_columns = [column for name in ID_COLUMNS if (column := find_column(self.task_columns, [name]))]
        pairs = [(column, task_column) for column in self.id_columns for task_column in task_columns]
        same_name = [pair for pair in pairs if normalize_column_name(pair[0]) == normalize_column_name(pair[1])]
        # An id under another name could be a sample counter, so it does not override `index`.
        for column, task_column in same_name if self.index_column else same_name + pairs:
            task_ids = [_normalize_id(row.get(task_column)) for row in self.rows]
            by_id = _index_by_key([task_id] for task_id in task_ids)
            by_suffix = _index_by_key([task_id.rpartition("/")[2]] for task_id in task_ids)
            # `Mbpp/2` matches `2` in either direction, but not `HumanEval/2`.
            matches = [
                by_id.get(key) or by_id.get(key.rpartition("/")[2]) or by_suffix.get(key, set())
                for key in (_normalize_id(record.get(column)) for record in self.records)
            ]
            if any(matches):
                self.id_column = column
                return matches
        return None

    def _match_questions(self) -> Matches | None:
        if not self.question_column:
            return None
        task_column = find_column(self.task_columns, [self.question_column, *QUESTION_COLUMNS]) or ""
        by_text = _index_by_key(
            [_normalize_text(getattr(problem.data, "question", None)), _normalize_text(row.get(task_column))]
            for problem, row in zip(self.problems, self.rows, strict=True)
        )
        texts = [_normalize_text(record.get(self.question_column)) for record in self.records]
        matches = [by_text.get(text, set()) for text in texts]
        if not any(matches):  # the column may hold rendered prompts, each of which contains its question
            questions = sorted(by_text, key=len, reverse=True)
            by_prompt: dict[str, set[int]] = {}
            for text in dict.fromkeys(texts):
                contained = [question for question in questions if question in text]
                if not contained or any(question not in contained[0] for question in contained):
                    return None
                by_prompt[text] = by_text[contained[0]]
            matches = [by_prompt[text] for text in texts]
        return matches

    def _require_same_order(self) -> None:
        """Raise if any column suggests that the responses are not in the order of the problems."""
        prefix = f"responses: {self.path}"
        require(not self.question_column, f"{prefix} has no {self.question_column} that is in the task. {ADVICE}")
        is_complete = len(self.records) == len(self.problems)
        for column in self.id_columns:
            keys = [get_natural_sort_key(record.get(column)) for record in self.records]
            is_ascending = all(earlier < later for earlier, later in pairwise(keys))
            require(
                is_complete and is_ascending and not find_column(self.task_columns, ID_COLUMNS),
                f"{prefix} has no {column} that is in the task, whose columns are {self.task_columns}. {ADVICE}",
            )
        require(
            len(self.records) >= len(self.problems) or not isinstance(self.records[0], TextRecord),
            f"{prefix} has {len(self.records)} responses for {len(self.problems)} problems. An empty response looks "
            f"like a blank row, so it is unclear which belongs where. {ADVICE}",
        )

    def _read_index(self, position: int) -> int:
        index = _normalize_id(self.records[position].get(self.index_column or "", position))
        require(
            index.isdecimal() and len(index) < 19 and int(index) < len(self.problems),
            f"{self.locations[position]} has the index {index[:40]!r}, but the task's rows are numbered 0 to "
            f"{len(self.problems) - 1}.",
        )
        return int(index)


def _index_by_key(keys_of_problems: Iterable[list[str]]) -> dict[str, set[int]]:
    indices_by_key: dict[str, set[int]] = {}
    for index, keys in enumerate(keys_of_problems):
        for key in filter(None, keys):
            indices_by_key.setdefault(key, set()).add(index)
    return indices_by_key


def _normalize_id(cell: Any) -> str:
    """pandas writes the integer 2 as `2.0` in a column that has a missing value."""
    return (get_cell_text(cell) or "").strip().removesuffix(".0")


def _normalize_text(cell: Any) -> str:
    """Normalize a question, or a conversation without its system message and its final reply."""
    if not is_conversation(cell):
        return normalize_question([{"content": get_cell_text(cell) or ""}])
    try:
        prompt, _ = split_reference(ConversationParser("", Path()).parse_messages(cell))
    except TenfoldError:
        return ""
    return normalize_question([{"content": message["content"]} for message in prompt if message["role"] != "system"])
