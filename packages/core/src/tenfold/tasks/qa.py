"""`task=qa`: questions with gold answers, from a data file or the Hugging Face Hub."""

from dataclasses import dataclass
from enum import StrEnum

from tenfold.episode import Episode, Grade, Problem, Turn
from tenfold.tasks.base import RewardPart
from tenfold.tasks.datasets.columns import Columns, list_column_names
from tenfold.tasks.datasets.table_task import TableTask
from tenfold.tasks.graders.maths import Verdict, verify_answer
from tenfold.tasks.graders.text import match_answer
from tenfold.utils.errors import TenfoldError, require


class Grader(StrEnum):
    """How a reply's final answer is compared with the gold answer."""

    text = "text"  # the same number, word or letter
    maths = "maths"  # mathematically equal, by math-verify


@dataclass(eq=False)
class QuestionTask(Columns, TableTask):
    """Single-turn questions, scored 1 for a correct final answer and 0 otherwise."""

    grader: Grader = Grader.text  # how a reply's final answer is compared with the gold answer
    grader_seconds: float = 5  # the CPU time limit of one comparison by math-verify

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.grader_seconds < 1e6, "task.grader_seconds must be above 0.")

    def require_gradable(self, problem: Problem) -> None:
        if not problem.data.answers:
            raise TenfoldError(
                f"{problem.data.location} has no text or number as its '{list_column_names(self.answer)[0]}'. "
                f"Its columns are {list(problem.data.columns)}. Fill it in, name the right column with "
                "task.answer=NAME, or give your own reward with reward.path=FILE."
            )

    def get_reward_parts(self) -> list[RewardPart]:
        return [RewardPart("answer", {"the final answer is right": 1, "it is wrong or missing": 0})]

    async def _get_verdict(self, turn: Turn, answer: str) -> Verdict:
        truncated = turn.stop == "length"
        if self.grader == Grader.maths:
            return await verify_answer(turn.reply, answer, self.grader_seconds, truncated)
        return Verdict.from_match(match_answer(turn.reply, answer, truncated))

    async def grade(self, episode: Episode) -> Grade | None:
        """Score 1 if the reply gives any gold answer. A grader fault that the reply caused is a wrong answer."""
        verdicts = {await self._get_verdict(episode.turns[-1], answer) for answer in episode.problem.data.answers}
        is_correct = Verdict.right in verdicts
        episode.metrics["no_answer"] = float(verdicts == {Verdict.no_answer})
        if self.grader == Grader.maths:
            faults = (Verdict.timeout, Verdict.error, Verdict.bad_gold)
            episode.metrics |= {f"grader_{fault}": float(fault in verdicts and not is_correct) for fault in faults}
        return Grade(float(is_correct), None if verdicts == {Verdict.bad_gold} else float(is_correct))
