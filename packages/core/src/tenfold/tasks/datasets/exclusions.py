"""Rows that training excludes: those that cannot be used, and those that are also test questions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from tenfold.types.messages import Message, get_images
from tenfold.utils.errors import TenfoldError
from tenfold.utils.seeds import derive_seed


@dataclass
class Exclusions:
    """The rows that a task omits from its training split."""

    errors: list[str] = field(default_factory=list)  # one message for each unusable row
    overlap_count: int = 0  # training rows whose question is a test question
    tests_on_training_file: bool = False  # then the overlap is intended, and is kept

    def __add__(self, other: Exclusions) -> Exclusions:
        is_same_file = self.tests_on_training_file or other.tests_on_training_file
        return Exclusions(self.errors + other.errors, self.overlap_count + other.overlap_count, is_same_file)


@runtime_checkable
class ReportsExclusions(Protocol):
    """A task that can omit rows from training."""

    def get_exclusions(self) -> Exclusions:
        """Return what the task's training split omits."""


@runtime_checkable
class SkipsRows(Protocol):
    """A task whose problems are rows of data files."""

    @property
    def has_test_source(self) -> bool:
        """False if the test split is held out from the training data."""

    def enable_row_skipping(self) -> None:
        """Omit unreadable training rows instead of raising. The caller must report the exclusions."""


def require_usable_majority(errors: Sequence[str], usable_count: int) -> None:
    """Raise if most rows have errors, which indicates a wrong setting or format."""
    if len(errors) > usable_count:
        raise TenfoldError(f"{errors[0]}\n{len(errors)} of {len(errors) + usable_count} rows cannot be used.")


def normalize_question(messages: Sequence[Message]) -> str:
    """Return the messages' text without differences in case and whitespace, and a hash of each image."""
    text = " ".join(" ".join(message["content"] for message in messages).casefold().split())
    return " ".join([text, *(f"{derive_seed(image):x}" for image in get_images(list(messages)))])


def find_overlap(training: Sequence[list[Message]], tests: Sequence[list[Message]]) -> set[int]:
    """Return the indices of the `training` conversations that ask a question of `tests` at any turn.

    System messages distinguish two questions only if both have one, and those of `training` differ between rows.
    """
    systems_by_question: dict[str, set[str]] = {}
    for system, dialogue in map(_split_system, tests):
        systems_by_question.setdefault(normalize_question(dialogue), set()).add(system)
    parts = list(map(_split_system, training))
    has_constant_system = len(parts) > 1 and len({system for system, _ in parts}) == 1
    indices = set()
    for index, (system, dialogue) in enumerate(parts):
        ends = [end for end, message in enumerate(dialogue) if end and message["role"] == "assistant"]
        for end in [*ends, len(dialogue)]:
            systems = systems_by_question.get(normalize_question(dialogue[:end]), set())
            if systems and (has_constant_system or not system or systems & {system, ""}):
                indices.add(index)
    return indices


def _split_system(messages: list[Message]) -> tuple[str, list[Message]]:
    """Return the normalized system message and the other messages, without a final prefill."""
    system_count = int(len(messages) > 1 and messages[0]["role"] == "system")
    end = len(messages) - (messages[-1]["role"] == "assistant")
    return normalize_question(messages[:system_count]), messages[system_count:end]
