"""MeRF's only change to RL: the training prompt describes the reward function."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from tenfold.episode import Problem
from tenfold.rl.problems import Problems
from tenfold.tasks.base import RewardPart, Split
from tenfold.types.messages import Message, append_to_system_message
from tenfold.utils.errors import require


class Variant(StrEnum):
    """Which description of the reward the prompt contains."""

    ground_truth = "ground_truth"  # every term with its true points
    suboptimal = "suboptimal"  # the main term alone
    adverse = "adverse"  # every term, with its sign reversed
    none = "none"  # no description: the baseline


def _format_part(part: RewardPart) -> str:
    cases = [f"{part.weight * points:+zg} if {case}" for case, points in part.cases.items()]
    if cases:
        return f"- {part.name}: {'; '.join(cases)}."
    line = f"- {part.name}: {' '.join(part.text.split())}"
    return line if part.weight == 1 else f"{line} This score is multiplied by {part.weight:g}."


def render_motivation(parts: Sequence[RewardPart], variant: Variant) -> str:
    """Return the prompt text that describes the reward's `parts`."""
    if variant == Variant.suboptimal:
        parts = parts[:1]
    elif variant == Variant.adverse:
        parts = [replace(part, weight=-part.weight) for part in parts]
    header = "Your reward is the sum of these scores:" if len(parts) > 1 else "Your reward is this score:"
    return "\n".join([header, *map(_format_part, parts)])


@dataclass
class MotivatedProblem(Problem):
    """A problem whose system message ends with `motivation` at every turn."""

    motivation: str = ""

    def build_prompt(self, messages: list[Message]) -> list[Message]:
        return append_to_system_message(super().build_prompt(messages), self.motivation) if messages else []


@dataclass
class MotivatedProblems(Problems):
    """Appends a description of the reward to each problem's system message."""

    variant: Variant = Variant.ground_truth  # which description to append
    in_training: bool = True  # append it to training prompts
    in_evaluation: bool = False  # append it to validation and test prompts

    @cached_property
    def motivation(self) -> str:
        """The description. It is derived from the reward stage, so it always matches the actual reward."""
        parts = self.context.reward.describe_parts(self.context.task)
        require(parts, "MeRF needs a reward that can describe itself, and this task's cannot. Set reward.path=FILE.")
        undocumented = [part.name for part in parts if not (part.cases or part.text)]
        require(
            not undocumented,
            f"MeRF shows the model each reward function's docstring. Write one for {', '.join(undocumented)}.",
        )
        return render_motivation(parts, self.variant)

    def check(self) -> None:
        if self.variant != Variant.none:
            _ = self.motivation

    def present(self, problem: Problem, split: Split) -> Problem:
        is_enabled = self.in_training if split == Split.train else self.in_evaluation
        if self.variant == Variant.none or not is_enabled:
            return problem
        return MotivatedProblem(**vars(problem), motivation=self.motivation)
