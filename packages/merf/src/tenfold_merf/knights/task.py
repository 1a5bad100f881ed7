"""`task=knights_knaves`: generated puzzles, or the public dataset from the hub, a file or a directory."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import Any

from tenfold.episode import Episode, Grade, Problem
from tenfold.tasks.base import Environment, RewardPart
from tenfold.tasks.datasets.columns import Question
from tenfold.tasks.qa import QuestionTask
from tenfold.utils.data_files import is_table
from tenfold.utils.errors import require
from tenfold_merf.demo.generator import Form, build_record, generate_unique_puzzles
from tenfold_merf.knights.reward import Points, Roles, parse_solution

SIZES = range(2, 9)
EMPTY_REASONING_PREFILL = "<think></think><answer>"
SYSTEM_PROMPT = (
    "Everyone in this puzzle is a knight, who always tells the truth, or a knave, who always lies. Find out who is "
    "which. Reason inside <think></think>. Then give each person's role inside <answer></answer>, in the form "
    '"NAME is a knight" or "NAME is a knave".'
)


@dataclass(eq=False, kw_only=True)
class KnightsKnaves(QuestionTask):
    """Determine who is a knight and who is a knave. The score is accuracy, and the reward is given by `points`."""

    question: Any = "quiz"  # not the dataset's `prompt` column, which includes another model's chat template
    answer: Any = field(default_factory=lambda: ["solution_text", "solution_text_format"])
    system: str | None = SYSTEM_PROMPT
    prefill: str | None = "<think>"
    choose: bool = False  # constrain the response to the well-formed answers, without reasoning
    points: Points = field(default_factory=Points)  # the values of the reward terms

    # The sizes and counts filter generated puzzles, a hub dataset and a directory, but not a single file.
    people: list[int] = field(default_factory=lambda: [3, 4, 5, 6, 7])  # the training puzzles' sizes
    test_people: list[int] = field(default_factory=lambda: list(SIZES))  # the test puzzles' sizes
    train_puzzles: int = 900  # the maximum number of training puzzles per size
    test_puzzles: int = 100  # the maximum number of test puzzles per size
    forms: list[Form] = field(default_factory=lambda: list(Form))  # the logical forms of generated statements
    renamed_tests: bool = False  # test on the training puzzles with new names, for a model that cannot generalize
    namings: int = 1  # the number of copies of each generated training puzzle, each with different names

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("people", "test_people"):
            require(
                getattr(self, key) and {*getattr(self, key)} <= {*SIZES}, f"task.{key} must list sizes from 2 to 8."
            )
        for key in ("train_puzzles", "test_puzzles", "namings"):
            require(1 <= getattr(self, key) <= 10**6, f"task.{key} must be from 1 to 1,000,000.")
        require(
            set(self.forms) - {Form.atom, Form.negation},
            "task.forms needs a binary connective: otherwise swapping all roles gives a second solution.",
        )

    @property
    def has_test_source(self) -> bool:
        return bool(self.eval_path) or not self.path or Path(self.path).expanduser().is_dir()

    def read_questions(self, held_out: bool) -> list[Question]:
        key = "eval_path" if held_out and self.eval_path else "path"
        path = Path(getattr(self, key)).expanduser() if getattr(self, key) else None
        if path and not path.is_dir():
            return super().read_questions(held_out)
        if path:
            files = _find_split_files(path, held_out, key)
            questions = [question for file in files for question in self.read_file(file, f"task.{key}")]
        elif self.hub.name:
            questions = super().read_questions(held_out)
        else:
            questions = self._generate_questions(held_out)
        return self._select_by_size(questions, held_out)

    def _generate_questions(self, held_out: bool) -> list[Question]:
        """Generate one split. The first puzzles of each size are the test split, so the splits share no puzzle."""
        start, count = (0, self.test_puzzles) if held_out else (self.test_puzzles, self.train_puzzles)
        naming_seeds = range(1 if held_out else self.namings)
        if self.renamed_tests:
            start, count = 0, self.train_puzzles
            naming_seeds = range(-max(1, self.test_puzzles // count), 0) if held_out else naming_seeds
        records = [
            build_record(statements, naming_seed)
            for naming_seed in naming_seeds
            for size in (self.test_people if held_out else self.people)
            for statements in islice(generate_unique_puzzles(size, self.forms), start, start + count)
        ]
        require(records, "task.forms yields too few puzzles to leave any for training. Lower task.test_puzzles.")
        return self.parse_questions(records, "task", "the generated puzzles")

    def finalize_question(self, question: Question) -> Question:
        require(isinstance(question.question, str), f"{question.location}: the puzzle must be text, as in `quiz`.")
        require(
            _get_solution(question), f"{question.location} has no solution such as 'Ada is a knight' in {self.answer}."
        )
        question.benchmark = f"{len(_get_solution(question))}_people"
        return question

    def _select_by_size(self, questions: list[Question], held_out: bool) -> list[Question]:
        sizes, max_per_size = (self.test_people, self.test_puzzles) if held_out else (self.people, self.train_puzzles)
        size_counts: Counter[int] = Counter()
        selected = []
        for question in questions:
            size = len(_get_solution(question))
            size_counts[size] += 1
            if size in sizes and size_counts[size] <= max_per_size:
                selected.append(question)
        key = "test_people" if held_out else "people"
        require(selected, f"The puzzles have {sorted(size_counts)} people, but task.{key} is {sizes}.")
        return selected

    def get_split_key(self, problem: Problem) -> str:
        return str(problem.data.columns.get("statements") or super().get_split_key(problem))

    def environment(self, problem: Problem) -> Environment:
        messages = super().environment(problem).messages
        if not self.choose:
            return Environment(messages)
        names = list(_get_solution(problem.data))
        answers = [dict(zip(names, roles, strict=True)) for roles in product(["knight", "knave"], repeat=len(names))]
        prompt_messages = [message for message in messages if message["role"] != "assistant"]
        return Environment(
            [*prompt_messages, {"role": "assistant", "content": EMPTY_REASONING_PREFILL}],
            list(map(_format_answer, answers)),
        )

    def get_demonstration(self, problem: Problem) -> Sequence[str]:
        return [EMPTY_REASONING_PREFILL + _format_answer(_get_solution(problem.data))]

    def get_reward_parts(self) -> list[RewardPart]:
        return self.points.get_reward_parts()

    async def grade(self, episode: Episode) -> Grade:
        solution = _get_solution(episode.problem.data)
        result = self.points.grade_reply(episode.turns[-1].reply, solution)
        episode.metrics |= {"well_formed": float(result.well_formed), "no_answer": float(not result.parsed)}
        size_metric = "score_trained_sizes" if len(solution) in self.people else "score_other_sizes"
        episode.metrics[size_metric] = float(result.solved)
        return Grade(float(result.solved), result.reward)


def _format_answer(roles: Roles) -> str:
    return ", ".join(f"{name} is a {role}" for name, role in roles.items()) + "</answer>"


def _get_solution(question: Question) -> Roles:
    return parse_solution(" ".join(question.answers))


def _find_split_files(directory: Path, held_out: bool, key: str) -> list[Path]:
    """Return the tables with the split's name in their path: `3ppl/test.parquet`, `test/people3_num100.jsonl`."""
    split_name = "test" if held_out else "train"
    tables = sorted(path for path in directory.rglob("*") if is_table(path))
    files = [path for path in tables if split_name in re.split(r"[\W_]+", str(path.relative_to(directory)).lower())]
    require(files, f"task.{key}: no table in {directory} has '{split_name}' in its path.")
    return files
