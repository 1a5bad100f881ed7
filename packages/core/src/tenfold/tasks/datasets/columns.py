"""Maps the columns of a table to the parts of a question, and converts its rows to questions."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from tenfold.tasks.datasets.cells import AnswerParser, get_cell_text, get_cell_texts, reject_spreadsheet_error
from tenfold.tasks.datasets.conversations import (
    Conversation,
    ConversationParser,
    find_last_reply_index,
    has_reply,
    is_conversation,
    list_roles,
    split_reference,
    validate_question,
)
from tenfold.tasks.datasets.records import (
    ArrowRecord,
    Record,
    find_column,
    get_sources,
    iterate_locations,
    list_columns,
    parse_rows,
)
from tenfold.types.messages import THINK_END, Message, format_reply, inline_tool_calls, serialize_json
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.literals import parse_literal
from tenfold.utils.seeds import derive_seed

QUESTION_COLUMNS = ["question", "problem", "prompt"]
CONVERSATION_COLUMNS = ["messages", "conversations", "conversation"]

CellGetter = Callable[[Record], Any]


@dataclass
class Question:
    """The data of one question-answering problem."""

    question: str | list[Message]
    answers: list[str]  # the gold answers; a reply may match any of them
    solution: str | None  # a worked solution, for supervised training
    benchmark: str
    location: str  # of the row, for error messages
    columns: Record  # the full row, for a custom reward function
    prompt_messages: list[Message] | None = None  # a text `question` with its images and tools
    conversation: Conversation | None = None  # replaces `solution` in supervised training


def list_column_names(setting: Any) -> list[str]:
    """Convert a config value, which is None, a column name or a list of names, to a list."""
    return [str(name) for name in (setting if isinstance(setting, list) else [setting]) if name is not None]


@dataclass(eq=False, kw_only=True)
class Columns:
    """The config keys that name a table's columns.

    Each is a name, or a list of candidate names in order of preference. `a.b` is the field `b` of the column `a`.
    """

    question: Any = field(default_factory=QUESTION_COLUMNS.copy)  # text or chat messages
    # The gold answer, or a list of acceptable answers.
    answer: Any = field(default_factory=lambda: ["answer", "reward_model.ground_truth", "completion"])
    # A worked solution, for supervised training.
    solution: Any = field(default_factory=lambda: ["solution", "completion", "target"])
    benchmark: Any = "data_source"  # each distinct value also gets a separate score
    context: Any = None  # text to prepend to the question
    options: Any = None  # multiple-choice options: one column with a list, or a column for each
    labels: Any = None  # the option labels that the answer uses, if not A, B, ... or 0, 1, ...
    tools: Any = field(default_factory=lambda: ["tools", "functions"])  # JSON schemas for the chat template
    images: Any = field(default_factory=lambda: ["images", "image"])  # paths, bytes or base64

    @property
    def expected_columns(self) -> list[str]:
        return [*list_column_names(self.question), *list_column_names(self.answer), *CONVERSATION_COLUMNS]

    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[Question]:
        """Convert each record to a question. `key` is the config key that named the `source`."""
        parser = _RowParser(self, records, f"{key}: {source}")
        locations, files = list(iterate_locations(records, key, source)), get_sources(records, source)
        return parse_rows(
            records, lambda index, record: self.finalize_question(parser.parse(record, locations[index], files[index]))
        )

    def finalize_question(self, question: Question) -> Question:
        """Validate or complete a parsed question in a subclass. A TenfoldError makes its row unusable."""
        return question


class _RowParser:
    """Locates the columns of one table, and converts its rows to questions."""

    def __init__(self, settings: Columns, records: Sequence[Record], source: str) -> None:
        self.settings, self.records, self.source, self.columns = settings, records, source, list_columns(records)
        self.get_answer, self.get_solution, self.get_benchmark, self.get_tools, self.get_images = (
            self._find_getter(getattr(settings, part))
            for part in ("answer", "solution", "benchmark", "tools", "images")
        )
        # With the default columns, a conversation supplies whatever the other columns lack.
        self.get_transcript = self._find_getter(CONVERSATION_COLUMNS if settings.question == QUESTION_COLUMNS else None)
        if not any(map(is_conversation, map(self.get_transcript, records))):
            self.get_transcript = _get_no_cell
        has_question = self._find_getter(settings.question) is not _get_no_cell
        has_target = self.get_answer is not _get_no_cell or self.get_solution is not _get_no_cell
        if self.get_transcript is not _get_no_cell and not (has_question and has_target):
            self.get_question = self.get_transcript
        else:
            self.get_question = self._require_getter("question", settings.question)
        conversations = [cell for cell in map(self.get_question, records) if is_conversation(cell)]
        self.get_system = self._find_getter(["system", "system_prompt"] if conversations else None)
        self.has_references = self.get_answer is _get_no_cell and any(
            list_roles(cell)[-1:] == ["assistant"] for cell in conversations
        )
        # Chat messages, as in verl's layout, are already a complete prompt.
        is_text = not is_conversation(self.get_question(records[0]))
        self.get_context = (
            self._require_getter("context", settings.context) if settings.context and is_text else _get_no_cell
        )
        self.get_labels = (
            self._require_getter("labels", settings.labels) if settings.labels and is_text else _get_no_cell
        )
        self.option_getters = [
            self._require_getter("options", name) for name in list_column_names(settings.options) if is_text
        ]
        self.answer_parser = AnswerParser((record, self.get_answer(record)) for record in records)

    def _find_getter(self, setting: Any) -> CellGetter:
        """Return the getter of the first column in `setting` that the table has, or else `_get_no_cell`."""
        for name in list_column_names(setting):
            if column := find_column(self.columns, [name]):
                return _create_getter([column])
            outer_name, *inner_names = name.split(".")
            if column := find_column(self.columns, [outer_name]):
                getter = _create_getter([column, *inner_names])
                if any(getter(record) is not None for record in self.records):
                    return getter
        return _get_no_cell

    def _require_getter(self, part: str, setting: Any) -> CellGetter:
        getter = self._find_getter(setting)
        require(
            getter is not _get_no_cell,
            f"{self.source} has no column {' or '.join(map(repr, list_column_names(setting)))}. "
            f"Its columns are {self.columns}; name the right one with task.{part}=NAME.",
        )
        return getter

    def parse(self, record: Record, location: str, file: str) -> Question:
        parser = ConversationParser(location, Path(file).parent, isinstance(record, ArrowRecord))
        row = dict.fromkeys(self.columns) | record | {self.settings.expected_columns[0]: self.get_question(record)}
        question = Question("", [], None, get_cell_text(self.get_benchmark(record)) or "", location, row)
        if has_reply(answer := self.get_answer(record)):
            question.answers = _extract_reference(parser.parse_messages(answer))
        else:
            question.answers = self.answer_parser.parse(record, answer, location)

        cell = self.get_question(record)
        is_text = not (is_conversation(cell) or isinstance(cell, list | dict))
        messages = [self._parse_text(record, question)] if is_text else parser.parse_messages(cell)
        validate_question(messages, location)
        if (system := get_cell_text(self.get_system(record))) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        parser.attach_images(messages, parser.parse_images(self.get_images(record)))
        if tools := parser.parse_tools(self.get_tools(record)):
            first_message = next((message for message in messages if message["role"] != "system"), messages[0])
            first_message["tools"] = tools

        if self.has_references and (reply_index := find_last_reply_index(messages)):
            messages = messages[: reply_index + 1]  # this conversation continues without a final reply
        prompt, reference = split_reference(messages)
        has_content = any(message["content"].strip() or "images" in message for message in prompt)
        require(has_content, f"{location} has no question in its messages.")
        question.question = prompt[-1]["content"] if is_text else prompt
        if is_text and prompt != [{"role": "user", "content": question.question}]:
            question.prompt_messages = prompt
        if reference and not question.answers:
            question.answers = _extract_reference([reference])
        if self.get_answer is not _get_no_cell or reference:
            has_cell = answer is not None or not question.answers
            answer_column = next(iter(list_column_names(self.settings.answer)), "answer")
            row[answer_column] = answer if has_cell else question.answers[0]
        self._add_solution(question, record, parser, messages, len(prompt))
        return question

    def _parse_text(self, record: Record, question: Question) -> Message:
        """Return the user message. For a multiple choice, also convert `question.answers` to letters."""
        location, text = question.location, get_cell_text(self.get_question(record)) or ""
        require(text, f"{location} has no question.")
        reject_spreadsheet_error(text, location, "question")
        if context := get_cell_text(self.get_context(record)):
            text = f"{context.strip()}\n{text}"
        if self.option_getters:
            cells = [get_option(record) for get_option in self.option_getters]
            cells = [parse_literal(cells[0])] if len(cells) == 1 else cells
            options = [option.strip() for cell in cells for option in get_cell_texts(cell, blank="")]
            answers, labels = question.answers, get_cell_texts(parse_literal(self.get_labels(record)))
            if set(list_column_names(self.settings.options)) & set(list_column_names(self.settings.answer)):
                random.Random(derive_seed(text)).shuffle(options)  # otherwise its index would reveal the answer
                answers, labels = get_cell_texts(self.get_answer(record)), options
            elif len(answers) > 1 and answers[-1] == self.get_answer(record):
                answers = answers[:-1]  # the unparsed cell
            question.answers = [_to_option_letter(answer.strip(), labels, len(options), location) for answer in answers]
            option_lines = [f"{letter}) {option}" for letter, option in zip(ascii_uppercase, options, strict=False)]
            text = "\n".join([f"{text}\n", *option_lines])
        return {"role": "user", "content": text}

    def _add_solution(
        self,
        question: Question,
        record: Record,
        parser: ConversationParser,
        messages: list[Message],
        prompt_length: int,
    ) -> None:
        """Use the solution column, or else the assistant messages of `messages` or of the conversation column."""
        cell, first_target_index = self.get_solution(record), 0
        reject_spreadsheet_error(cell, question.location, "solution")
        if not has_reply(cell) and (texts := get_cell_texts(cell)):
            question.solution = texts[0]
            return
        prompt = split_reference(messages)[0]
        prompt = prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt  # without a prefill
        if not has_reply(cell) and self.get_question is not self.get_transcript:
            cell = self.get_transcript(record)
        if has_reply(cell):
            completion = _remove_repeated_prompt(parser.parse_messages(cell), prompt)
            messages, first_target_index = prompt + completion, len(prompt)
        elif prompt_length == len(messages) and (question.answers or len(prompt) < len(messages)):
            return  # earlier assistant messages are the context of this question
        if reply_index := find_last_reply_index(messages):
            question.conversation = Conversation(messages[: reply_index + 1], first_target_index, len(prompt))
            if reply_index >= len(prompt):
                question.solution = format_reply(messages[reply_index])


def _remove_repeated_prompt(messages: list[Message], prompt: list[Message]) -> list[Message]:
    """A solution column may hold the whole conversation. Return it from the reply to `prompt` on."""
    if messages[0]["role"] == "assistant":
        return messages
    reply_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    earlier_reply_count = sum(message["role"] == "assistant" for message in prompt)
    return messages[reply_indices[earlier_reply_count] :] if len(reply_indices) > earlier_reply_count else []


def _extract_reference(messages: list[Message]) -> list[str]:
    """Return the acceptable answers that the last assistant message gives: its text without reasoning, or its calls."""
    if (index := find_last_reply_index(messages)) is None:
        return []
    if calls := messages[index].get("tool_calls"):
        tagged = inline_tool_calls(messages[index] | {"content": ""})["content"]
        return [tagged, "\n".join(serialize_json(call["function"]) for call in calls)]
    return get_cell_texts(messages[index]["content"].rpartition(THINK_END)[2].strip())


def _get_no_cell(record: Record) -> None:
    return None


def _get_nested_value(value: Any, name: str) -> Any:
    value = parse_literal(value)
    return value.get(name) if isinstance(value, dict) else None


def _create_getter(path: list[str]) -> CellGetter:
    return lambda record: reduce(_get_nested_value, path, record)


def _to_option_letter(answer: str, explicit_labels: list[str], option_count: int, location: str) -> str:
    """Return the letter of the option that `answer` names, by its explicit label, its letter or its index."""
    require(
        2 <= option_count <= len(ascii_uppercase), f"{location} has {option_count} options, and must have from 2 to 26."
    )
    default_label_sets = [list(ascii_uppercase), list(map(str, range(option_count)))]
    for labels in [explicit_labels] if explicit_labels else default_label_sets:
        if answer in labels[:option_count]:
            return ascii_uppercase[labels.index(answer)]
    raise TenfoldError(
        f"{location}: the answer {answer!r} names none of its {option_count} options. Check task.labels."
    )
