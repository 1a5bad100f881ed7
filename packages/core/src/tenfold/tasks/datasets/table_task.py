"""The base class of tasks whose problems are table rows: loading the rows, and splitting them."""

import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from tenfold.episode import Problem
from tenfold.tasks.base import Environment, Split, Task
from tenfold.tasks.datasets.conversations import ConversationParser, is_conversation, split_reference, validate_question
from tenfold.tasks.datasets.exclusions import Exclusions, find_overlap, normalize_question, require_usable_majority
from tenfold.tasks.datasets.fields import Fields
from tenfold.tasks.datasets.hub import HubConfig
from tenfold.tasks.datasets.records import ArrowRecord, Record, Table, normalize_column_name, parse_rows
from tenfold.tasks.datasets.table import find_table_files, read_files
from tenfold.types.messages import Message
from tenfold.utils.data_files import group_by_split
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.seeds import derive_fraction
from tenfold.utils.terminal import escape_control_characters

MALFORMED_ROW_ERRORS = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    IndexError,
    SyntaxError,
    zlib.error,
    UnpicklingError,
)


def read_rows(parse_row: Callable[[Record], Any], records: Sequence[Record], source: str, setting: str) -> list[Any]:
    """Parse the rows of a benchmark with a fixed layout. `setting` is the override that selected that layout."""

    def parse(index: int, record: Record) -> Any:
        location = f"{source}: row {records.row_numbers[index] if isinstance(records, Table) else index + 1}"
        try:
            data = parse_row({normalize_column_name(name): cell for name, cell in record.items()})
            if is_conversation(data.question):
                parser = ConversationParser(location, Path(), isinstance(record, ArrowRecord))
                data.question, _ = split_reference(parser.parse_messages(data.question))
            require(data.question, f"{location} has no question.")
            validate_question(data.question, location)
        except MALFORMED_ROW_ERRORS as error:
            reason = f"has no {error}" if isinstance(error, KeyError) else f"cannot be read ({error!r})"
            raise TenfoldError(
                f"{location} {reason}, as {setting} needs it. Its columns are {list(record)}."
            ) from error
        data.columns = record
        return data

    return parse_rows(records, parse)


def get_question_messages(problem: Problem) -> list[Message]:
    """Return the question as chat messages, without the task's system message and prefill."""
    question = getattr(problem.data, "prompt_messages", None) or problem.data.question
    return [{"role": "user", "content": question}] if isinstance(question, str) else list(question)


def exclude_overlap(training: Sequence[Problem], tests: Sequence[Problem]) -> list[Problem]:
    """Return `training` without the table rows whose question is that of a table row in `tests`."""
    rows = [problem for problem in training if isinstance(problem.task, TableTask)]
    test_questions = [get_question_messages(problem) for problem in tests if isinstance(problem.task, TableTask)]
    excluded = {id(rows[index]) for index in find_overlap(list(map(get_question_messages, rows)), test_questions)}
    kept = [problem for problem in training if id(problem) not in excluded]
    require(
        kept or not training,
        f"All {len(training)} training questions are also test questions, so none is left to train on. "
        "Give other test questions, or omit task.eval_path to hold out task.test_share of the file.",
    )
    return kept


@dataclass(eq=False)
class TableTask(Task):
    """A task with one problem for each row of a data file or a Hub dataset.

    A problem's data has at least `question` (text or messages), `solution`, `benchmark` and `columns`.
    """

    path: str | None = None  # a data file, a directory or a glob pattern
    eval_path: str | None = None  # the test split; by default `test_share` of `path` is held out
    hub: HubConfig = field(default_factory=HubConfig)  # the source if `path` is not set
    system: str | None = None  # the system message for questions that have none
    prefill: str | None = None  # the start of every reply, such as <think>
    test_share: float = 0.1  # the fraction held out for testing, if there is no separate test source
    validation_share: float = 0.0  # the fraction held out for validation

    forced_system = ""  # not a config key: a suite sets it, and it replaces the system message of every row
    _skips_rows = False

    def __post_init__(self) -> None:
        fractions = self.test_share, self.validation_share
        require(
            min(fractions) >= 0 and sum(fractions) < 1,
            "task.test_share and task.validation_share must be 0 or more, and sum to under 1.",
        )

    @property
    @abstractmethod
    def expected_columns(self) -> list[str]:
        """Likely column names, which identify the header row of a CSV file or a spreadsheet."""

    @abstractmethod
    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[Any]:
        """Convert each record to a problem's data. `key` is the config key that named the `source`."""

    def generate_records(self) -> list[Record]:
        """Return the rows to use when neither `path` nor `hub.name` is set."""
        raise TenfoldError("This task needs a file of questions: set task.path=FILE.")

    def read_questions(self, held_out: bool) -> list[Any]:
        """Read the problems' data from the separate test source if `held_out`, or else from the main source."""
        key = "eval_path" if held_out and self.eval_path else "path"
        if value := getattr(self, key):
            path = Path(value).expanduser()
            if not (files_by_split := _find_split_files(path)):
                return self.read_file(path, f"task.{key}")
            split = ("test" if "test" in files_by_split else "validation") if held_out else "train"
            require(split in files_by_split, f"task.{key}: {path} has no {split} files.")
            return self._parse_table(
                read_files(files_by_split[split], f"task.{key}", self.expected_columns), f"task.{key}", str(path)
            )
        if not self.hub.name:
            return self.parse_questions(self.generate_records(), "task", "its questions")
        hub_split = self.hub.test if held_out else self.hub.train
        require(hub_split, f"{self.hub.name} has no training split. Set task.path=FILE, or task.hub.train=SPLIT.")
        records = self.hub.read_split(str(hub_split))
        table = records if isinstance(records, Table) else Table(records)
        return self._parse_table(table, "task.hub", f"{self.hub.name} ({hub_split})")

    def read_file(self, path: Path, key: str) -> list[Any]:
        """Read and parse the table at `path`. `key` is the config key that named it."""
        return self._parse_table(read_files(find_table_files(path, key), key, self.expected_columns), key, str(path))

    def _parse_table(self, table: Table, key: str, source: str) -> list[Any]:
        return self._record_errors(table, self.parse_questions(table, key, source))

    def parse_file[Parsed](self, path: Path, key: str, parse: Callable[[Fields], Parsed]) -> list[Parsed]:
        """Parse one file of a benchmark's directory. As in `read_file`, training skips the rows that fail."""
        table = read_files(find_table_files(path, key), key, [])
        return self._record_errors(table, Fields.parse_all(table, key, path, parse))

    def _record_errors[Parsed](self, table: Table, parsed: list[Parsed]) -> list[Parsed]:
        require_usable_majority(table.errors, len(parsed))
        self._row_errors += table.errors
        return parsed

    @cached_property
    def _row_errors(self) -> list[str]:
        """The errors of the rows that the current `read_questions` has skipped."""
        return []

    @property
    def has_test_source(self) -> bool:
        """Whether the test split has a separate source, as opposed to being held out from the main one."""
        if self.path and not self.eval_path:
            return bool(_find_split_files(Path(self.path).expanduser()))
        return bool(self.eval_path or (self.hub.name and self.hub.test))

    def _load_problems(self, held_out: bool) -> tuple[list[Problem], list[str]]:
        """Return the problems, and the errors of the rows that were skipped."""
        self._row_errors = []
        problems = [
            Problem(str(index), data, self, escape_control_characters(data.benchmark))
            for index, data in enumerate(self.read_questions(held_out))
        ]
        return problems, self._row_errors

    @cached_property
    def _training_source(self) -> tuple[list[Problem], list[str]]:
        return self._load_problems(held_out=False)

    @property
    def _source_problems(self) -> list[Problem]:
        problems, errors = self._training_source
        return problems if self._skips_rows else _require_every_row(problems, errors)

    @cached_property
    def _test_problems(self) -> list[Problem]:
        return _require_every_row(*self._load_problems(held_out=True))

    @cached_property
    def _trainable_problems(self) -> list[Problem]:
        if not self.has_test_source or self._tests_on_training_file:
            return self._source_problems
        return exclude_overlap(self._source_problems, self._test_problems)

    @property
    def _tests_on_training_file(self) -> bool:
        """Giving one file as both `path` and `eval_path` requests a check that the model can fit it."""
        paths = [Path(value).expanduser().resolve() for value in (self.path, self.eval_path) if value]
        return len(paths) == 2 and paths[0] == paths[1] and not _find_split_files(paths[0])

    def enable_row_skipping(self) -> None:
        self._skips_rows = True

    def get_exclusions(self) -> Exclusions:
        overlap_count = len(self._source_problems) - len(self._trainable_problems)
        return Exclusions(list(self._training_source[1]), overlap_count, self._tests_on_training_file)

    @cached_property
    def _splits(self) -> dict[Split, list[Problem]]:
        """Assigned by a hash of the split key, so duplicates get the same split and new rows move no existing row."""
        splits: dict[Split, list[Problem]] = {split: [] for split in Split}
        fractions = {Split.test: self.test_share, Split.validation: self.validation_share}
        if self.has_test_source:
            del fractions[Split.test]
        split_keys = [derive_fraction(self.get_split_key(problem)) for problem in self._trainable_problems]
        unassigned_keys = sorted(set(split_keys))
        split_by_key = dict.fromkeys(unassigned_keys, Split.train)
        upper_bound = 0.0
        for split, split_fraction in fractions.items():
            upper_bound += split_fraction
            # Even in a small file, each requested split gets one question, and one remains for training.
            min_count = 1 if split_fraction else 0
            key_count = sum(split_key < upper_bound for split_key in unassigned_keys)
            key_count = min(max(key_count, min_count), len(unassigned_keys) - 1)
            split_by_key |= dict.fromkeys(unassigned_keys[:key_count], split)
            unassigned_keys = unassigned_keys[key_count:]
        for problem, split_key in zip(self._trainable_problems, split_keys, strict=True):
            splits[split_by_key[split_key]].append(problem)
        return splits

    def problems(self, split: Split) -> Sequence[Problem]:
        if split == Split.all:
            require(
                not (self.path and self.eval_path), "Nothing is trained here: give task.path without task.eval_path."
            )
        if split in (Split.test, Split.all) and self.has_test_source:
            return self._test_problems
        return _require_every_row(*self._training_source) if split == Split.all else self._splits[split]

    def get_split_key(self, problem: Problem) -> str:
        """Return a key for `problem`. Problems with equal keys are assigned to the same split."""
        return normalize_question(get_question_messages(problem))

    def environment(self, problem: Problem) -> Environment:
        return Environment(self.build_prompt(get_question_messages(problem)))

    def build_prompt(self, messages: Sequence[Message]) -> list[Message]:
        """Add the task's system message and prefill."""
        messages = list(messages)
        if self.forced_system and messages[0]["role"] == "system":
            messages[0] = messages[0] | {"content": self.forced_system}
        elif (system := self.forced_system or self.system) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        if self.prefill and messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": self.prefill})
        return messages

    def get_demonstration(self, problem: Problem) -> Sequence[str]:
        return [problem.data.solution] if problem.data.solution else []


def _require_every_row(problems: list[Problem], errors: list[str]) -> list[Problem]:
    """Raise the first row error. Only training skips rows: a score over part of a file is not comparable."""
    if errors:
        raise TenfoldError(errors[0])
    return problems


def _find_split_files(path: Path) -> dict[str | None, list[Path]]:
    """Return the files by split if `path` is a directory with several splits and no other tables."""
    files_by_split = group_by_split(path)
    return files_by_split if len(files_by_split) > 1 and None not in files_by_split else {}
