"""Tasks whose episodes a judge scores."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tenfold.agents.judge import Criterion, Judge, quote_untrusted
from tenfold.episode import Episode, Grade, Problem
from tenfold.tasks.base import RewardPart, Task

GOOD_REPLY = Criterion("Is this a correct and helpful reply to the request?")


class JudgeInput(NamedTuple):
    """The arguments of `Judge.rate` for an episode. The episodes of one problem differ only in `entry`."""

    context: str
    entry: str
    criterion: Criterion


@dataclass(eq=False, kw_only=True)
class JudgedTask(Task):
    """A task whose grade is a judge's score."""

    judge: Judge = field(default_factory=Judge)  # the model that scores the episodes

    def build_judge_input(self, episode: Episode) -> JudgeInput:
        """Return what the judge sees of `episode`: by default, the prompt and the completions."""
        return _build_default_input(episode)

    def require_gradable(self, problem: Problem) -> None:
        self.judge.require_model()

    def get_reward_parts(self) -> list[RewardPart]:
        return [RewardPart("judge", text="A judge reads the result and scores it.")]

    async def rate_episode(self, episode: Episode) -> float | None:
        """Return the score on the criterion's scale, or None if the judge gives no valid verdict."""
        return await self.judge.rate(*self.build_judge_input(episode))

    async def grade(self, episode: Episode) -> Grade | None:
        score = await self.rate_episode(episode)
        return None if score is None else Grade(score, score)


def get_judge_input(episode: Episode) -> JudgeInput:
    """Return the task's judge input for `episode`, or the default one if it is not a `JudgedTask`."""
    task = episode.problem.task
    return task.build_judge_input(episode) if isinstance(task, JudgedTask) else _build_default_input(episode)


def _build_default_input(episode: Episode) -> JudgeInput:
    contents = [message["content"] for message in episode.turns[0].messages if message["role"] != "assistant"]
    context = quote_untrusted("request", "\n".join(contents))
    return JudgeInput(context, "\n".join(turn.reply for turn in episode.turns), GOOD_REPLY)
