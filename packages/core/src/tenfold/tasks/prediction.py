"""`task=prediction`: predict the return value of a call, or an input that gives a return value."""

import ast
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from tenfold.episode import Episode, Grade, Problem
from tenfold.sandbox.client import Sandbox, run_in_thread
from tenfold.sandbox.programs.tests import Asserts
from tenfold.tasks.base import RewardPart
from tenfold.tasks.datasets.code_layouts import format_code_block, parse_json_lines
from tenfold.tasks.datasets.table import Record
from tenfold.tasks.datasets.table_task import TableTask, read_rows
from tenfold.tasks.graders.answers import find_last_answer_tag, strip_reasoning
from tenfold.tasks.graders.code_extraction import extract_code_blocks

INSTRUCTION = "Reason if you need to. End with {} inside <answer></answer>."
MAX_ANSWER_CHARACTERS = 100_000
PARSE_ERRORS = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


class PredictionTarget(StrEnum):
    """What the model predicts."""

    output = "output"  # from `code` and its `input`, as in CRUXEval and LiveCodeBench's execution set
    input = "input"  # from `code` and its `output`, as in CRUXEval
    test_output = "test_output"  # from a problem's statement and a test's input, with no code


@dataclass
class PredictionProblem:
    """The data of one prediction problem."""

    question: str
    value: Any  # the call's return value
    code: str = ""
    solution: str | None = None
    benchmark: str = ""
    columns: Record = field(default_factory=dict)


def parse_prediction(reply: str, truncated: bool = False) -> ast.expr | None:
    """Parse the expression in the answer tags, or else on the last line of the last code block or of the reply."""
    text = find_last_answer_tag(strip_reasoning(reply))
    if text is None and truncated:  # a block or a last line may be a step of the trace
        return None
    if text is None:
        text = (extract_code_blocks(reply) or [strip_reasoning(reply)])[-1].strip().rpartition("\n")[2]
    text = (extract_code_blocks(text) or [text])[-1].strip().strip("`")[:MAX_ANSWER_CHARACTERS]
    try:
        return ast.parse(re.sub(r"^assert\s", "", text), mode="eval").body
    except PARSE_ERRORS:
        return None


@dataclass(eq=False, kw_only=True)
class PredictionTask(TableTask):
    """Code reasoning benchmarks, such as CRUXEval."""

    asked: PredictionTarget = PredictionTarget.output  # what the model predicts
    sandbox: Sandbox = field(default_factory=Sandbox)  # runs a predicted input

    @property
    def expected_columns(self) -> list[str]:
        return ["code", "input", "output", "question_content"]

    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[PredictionProblem]:
        sys.set_int_max_str_digits(0)  # as in CodeTask
        return read_rows(self._parse_row, records, f"{key}: {source}", f"task.asked={self.asked}")

    def _parse_row(self, row: Record) -> PredictionProblem:
        if self.asked == PredictionTarget.test_output:
            test, *_ = json.loads(row["test"])
            call = f"{row['function_name']}({repr(parse_json_lines(test['input']))[1:-1]})"
            code, value = "", json.loads(test["output"])
            context = f"{row['question_content']}\n\n{format_code_block(row['starter_code'])}"
        else:
            call = row["input"] if "function_name" in row else f"f({row['input']})"
            code, value, context = row["code"], ast.literal_eval(row["output"]), format_code_block(row["code"])
        if self.asked == PredictionTarget.input:
            question = f"Find a call of f that returns {value!r}. {INSTRUCTION.format('the call')}"
            answer = call
        else:
            question = f"What does {call} return? {INSTRUCTION.format('the value as a Python literal')}"
            answer = repr(value)
        return PredictionProblem(f"{context}\n\n{question}", value, code, f"<answer>{answer}</answer>")

    def require_gradable(self, problem: Problem) -> None:
        if self.asked == PredictionTarget.input:
            self.sandbox.verify_isolation()

    def get_reward_parts(self) -> list[RewardPart]:
        return [RewardPart("answer", {"the prediction is right": 1, "it is wrong or missing": 0})]

    async def _is_correct(self, prediction: ast.expr, data: PredictionProblem) -> bool:
        if isinstance(prediction, ast.Compare):  # the reply is a complete assertion
            prediction = prediction.left if self.asked == PredictionTarget.input else prediction.comparators[-1]
        if self.asked != PredictionTarget.input:
            return bool(ast.literal_eval(prediction) == data.value)
        if not (isinstance(prediction, ast.Call) and ast.unparse(prediction.func) == "f"):
            raise ValueError("not a call of f")
        tests = Asserts([f"assert predicted_call() == {data.value!r}"], ["predicted_call"])
        program = f"{data.code}\ndef predicted_call():\n    return {ast.unparse(prediction)}"
        return (await run_in_thread(tests.run, program, self.sandbox)).passed

    async def grade(self, episode: Episode) -> Grade | None:
        turn = episode.turns[-1]
        prediction = parse_prediction(turn.reply, truncated=turn.stop == "length")
        try:
            is_correct = None if prediction is None else await self._is_correct(prediction, episode.problem.data)
        except PARSE_ERRORS:
            is_correct = None
        episode.metrics["no_answer"] = float(is_correct is None)
        return Grade(float(bool(is_correct)), float(bool(is_correct)))
