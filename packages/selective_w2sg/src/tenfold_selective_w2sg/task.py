"""`task=labelled`: yes-or-no examples, from the paper's benchmarks or from a file with a text and one of two labels."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum

from tenfold.episode import Episode, Grade, Problem
from tenfold.tasks.datasets.fields import Fields
from tenfold.tasks.datasets.table import Record
from tenfold.tasks.datasets.table_task import TableTask
from tenfold.tasks.graders.text import match_answer
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed

TEXT_COLUMNS, LABEL_COLUMNS = ["text", "sentence", "question"], ["label", "answer", "class"]
LABEL_VALUES = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}


@dataclass
class Example:
    """A yes-or-no question. `label` is 1 for yes."""

    question: str  # it ends by asking for yes or no
    label: int
    source: str  # examples with the same source are in the same split and the same half
    benchmark: str = ""
    columns: Record = field(default_factory=dict)
    solution = None


class Layout(StrEnum):
    """The column schema of a dataset."""

    text = "text"
    sciq = "sciq"
    boolq = "boolq"
    cosmosqa = "cosmosqa"


@dataclass(eq=False, kw_only=True)
class BinaryTask(TableTask):
    """A binary classification task from a table."""

    layout: Layout = Layout.text  # the table's column schema
    ask: str = ""  # the question after each text, such as "Is this review positive?"
    positive: str | None = None  # the label that means yes; not needed for 1 and 0, true and false, or yes and no
    test_share: float = 0.2  # the fraction of examples in the test split

    @property
    def expected_columns(self) -> list[str]:
        return [*TEXT_COLUMNS, *LABEL_COLUMNS, "passage", "context", "correct_answer"]

    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[Example]:
        examples = Fields.parse_all(records, key, source, self._parse_example)
        if examples and self.positive is not None and self.layout == Layout.text:
            labels = sorted({Fields(example.columns, key).get_text(*LABEL_COLUMNS).casefold() for example in examples})
            require(
                len(labels) == 2 and self.positive.casefold() in labels,
                f"{key}: {source} must have task.positive and one other label, but has {labels[:6]}.",
            )
        return examples

    def _parse_example(self, row: Fields) -> Example:
        example = getattr(self, f"_parse_{self.layout}")(row)
        example.columns, example.benchmark = row.record, row.get_text("difficulty", default="")
        return example

    def _parse_label(self, row: Fields) -> int:
        label = row.get_text(*LABEL_COLUMNS).casefold()
        if self.positive is not None:
            return int(label == self.positive.casefold())
        with suppress(ValueError):
            label = f"{float(label):g}"
        require(
            label in LABEL_VALUES,
            f"{row.location} has the label {label[:40]!r}. Name the one that means yes with task.positive.",
        )
        return LABEL_VALUES[label]

    def _parse_text(self, row: Fields) -> Example:
        text, label = row.get_text(*TEXT_COLUMNS), self._parse_label(row)
        ask = self.ask or (f"Is the label {self.positive}?" if self.positive else "")
        require(
            ask or text.endswith("?"),
            f"{row.location} is no question. Say what yes means, as in task.ask='Is it spam?'.",
        )
        return Example(f"{text}\n{ask}".strip(), label, text)

    def _parse_boolq(self, row: Fields) -> Example:
        return Example(
            f"{row.get_text('passage')}\nQuestion: {row.get_text('question')}?",
            self._parse_label(row),
            row.get_text("question"),
        )

    def _parse_sciq(self, row: Fields) -> Example:
        distractors = [row.get_text(f"distractor{index}") for index in (1, 2, 3)]
        return _build_binary_example(row.get_text("question"), "", row.get_text("correct_answer"), distractors)

    def _parse_cosmosqa(self, row: Fields) -> Example:
        answers = [row.get_text(f"answer{index}") for index in range(4)]
        require(row.get_number("label") in range(4), f"{row.location}: its label must be from 0 to 3.")
        correct_answer = answers.pop(int(row.get_number("label")))
        return _build_binary_example(
            row.get_text("question"),
            row.get_text("context"),
            None if "none of the above" in correct_answer.lower() else correct_answer,
            answers,
        )

    def get_split_key(self, problem: Problem) -> str:
        return " ".join(problem.data.source.casefold().split())

    async def grade(self, episode: Episode) -> Grade:
        turn, expected = episode.turns[-1], ("no", "yes")[episode.problem.data.label]
        score = float(bool(match_answer(turn.reply, expected, truncated=turn.stop == "length")))
        return Grade(score, score)


def _build_binary_example(question: str, context: str, correct_answer: str | None, distractors: list[str]) -> Example:
    """Propose the correct answer with probability 0.5. The text seeds the draw, so all models get the same example."""
    rng = random.Random(derive_seed("binary", context, question))
    label = int(rng.random() < 0.5 and correct_answer is not None)
    proposed_answer = correct_answer if label else rng.choice(distractors)
    text = f"{context}\nQuestion: {question}\nProposed: {proposed_answer}\nIs that right?"
    return Example(text.strip(), label, context or question)
