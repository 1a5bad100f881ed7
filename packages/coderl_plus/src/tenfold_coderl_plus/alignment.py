"""The alignment task: predict a program's output and the final values of its variables."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from enum import StrEnum
from typing import Any

from tenfold.episode import Episode, Grade, Problem
from tenfold.tasks.base import Environment, Split, Task
from tenfold.tasks.datasets.code_layouts import format_code_block
from tenfold.tasks.graders.answers import strip_reasoning
from tenfold.types.messages import Message
from tenfold_coderl_plus.records import ExecutionRecord

FORMAT_BONUS = 0.1
JSON_LITERALS = {"none": "null", "true": "true", "false": "false"}  # 1 and 0 do not equal true and false
INSTRUCTION = "Predict what the program prints on the input, and the last value of each variable asked for."
WITH_REASONING = "Trace it step by step. Then give one last line of JSON in the form shown."
WITHOUT_REASONING = "Give one line of JSON in the form shown."


class Scoring(StrEnum):
    """The reward function of the alignment task."""

    code = "code"  # the authors' release: a bonus for the format, and the output counts as one more item
    paper = "paper"  # the fraction of correct variables


def is_equal(actual: Any, expected: Any) -> bool:
    """Compare two JSON values recursively. Scalars are compared as text, as literals, or as decimal numbers."""
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_equal, actual, expected, strict=True))
    if isinstance(actual, dict) and isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(is_equal(actual[key], expected[key]) for key in expected)
    texts = [str(actual).strip(), str(expected).strip()]
    first, second = (JSON_LITERALS.get(text.lower(), text.lower()) for text in texts)
    if texts[0] == texts[1] or (first == second and first in JSON_LITERALS.values()):
        return True
    try:  # floats cannot distinguish 10^17 + 1 from 10^17
        return abs(Decimal(texts[0]) - Decimal(texts[1])) < Decimal("1e-9")
    except InvalidOperation, ArithmeticError:
        return False


def is_equal_set(actual: Any, expected: list[Any]) -> bool:
    """Return whether `actual` is a list with the elements of `expected`, in any order."""
    has_same_length = isinstance(actual, list) and len(actual) == len(expected)
    return has_same_length and all(any(is_equal(element, item) for element in actual) for item in expected)


def parse_prediction(reply: str) -> dict[str, Any] | None:
    """Parse the JSON on the last line of `reply`, ignoring a closing code fence. Return None if it is invalid."""
    text = strip_reasoning(reply).strip().removesuffix("```").strip()
    last_line = text.rpartition("\n")[2].strip("` ")
    try:
        parsed = json.loads(last_line)
    except ValueError, RecursionError:
        return None
    is_valid = isinstance(parsed, dict) and "final_output" in parsed and isinstance(parsed.get("variables"), dict)
    return parsed if is_valid else None


@dataclass
class AlignmentTask(Task):
    """Prompts for and grades a prediction. Each problem's data is an `ExecutionRecord`."""

    scoring: Scoring = Scoring.code
    reasoning: bool = True

    def problems(self, split: Split) -> Sequence[Problem]:
        return []  # `Mixture` creates them during training

    def build_messages(self, record: ExecutionRecord) -> list[Message]:
        """Return the prompt for `record`. Without `reasoning`, it ends with a prefill inside the JSON object."""
        template = json.dumps({"final_output": "...", "variables": dict.fromkeys(record.variables, 0)})
        question = f"{format_code_block(record.program)}\nInput:\n{record.stdin.strip()}\nForm: {template}"
        messages: list[Message] = [
            {"role": "system", "content": f"{INSTRUCTION} {WITH_REASONING if self.reasoning else WITHOUT_REASONING}"},
            {"role": "user", "content": question},
        ]
        if not self.reasoning:
            messages.append({"role": "assistant", "content": '{"final_output": "'})
        return messages

    def environment(self, problem: Problem) -> Environment:
        return Environment(self.build_messages(problem.data))

    def compute_reward(self, prediction: dict[str, Any] | None, record: ExecutionRecord) -> float:
        """Return the reward, from 0 to 1, of a result of `parse_prediction`."""
        if prediction is None:
            return 0.0
        predicted_variables = prediction["variables"]
        is_output_correct = is_equal(prediction["final_output"], record.output)
        matches = [
            name in predicted_variables
            and (is_equal_set if name in record.sets else is_equal)(predicted_variables[name], value)
            for name, value in record.variables.items()
        ]
        if self.scoring == Scoring.paper:
            return sum(matches) / len(matches) if matches else float(is_output_correct)
        return FORMAT_BONUS + (1 - FORMAT_BONUS) * (is_output_correct + sum(matches)) / (1 + len(matches))

    async def grade(self, episode: Episode) -> Grade:
        prediction = parse_prediction(episode.turns[-1].reply)
        reward = self.compute_reward(prediction, episode.problem.data)
        episode.metrics |= {"alignment_reward": reward, "alignment_well_formed": float(prediction is not None)}
        return Grade(float(reward > 1 - 1e-9), reward)
