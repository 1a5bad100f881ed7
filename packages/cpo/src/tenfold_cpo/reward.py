"""CPO's reward: R_i = clip(r_i + length penalty, 0, 1), where one judge call gives all r_i of a group."""

from dataclasses import dataclass, field
from statistics import fmean, pstdev

from tenfold.agents.judge import Judge
from tenfold.agents.judged import JudgeInput, get_judge_input
from tenfold.episode import Batch, Grade, Group
from tenfold.rl.reward import Reward
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed


def compute_length_penalty(tokens: int, limit: int, buffer: int) -> float:
    """Return 0 up to `limit - buffer` tokens, then a linear decrease to -1 at `limit`."""
    return -1.0 if tokens > limit else min(0.0, (limit - buffer - tokens) / buffer)


@dataclass
class ComparativeReward(Reward):
    """Group-wise scores, for training only: they are relative, so evaluation uses the task's grade."""

    judge: Judge = field(default_factory=Judge)  # default: `task.judge`
    limit: int | None = 128  # the token count at which the length penalty reaches -1; null disables it
    buffer: int = 60  # the penalty starts this many tokens before `limit`

    def __post_init__(self) -> None:
        require(self.limit is None or 0 < self.buffer <= self.limit, "reward.buffer must be from 1 to reward.limit.")

    @property
    def active_judge(self) -> Judge:
        """`reward.judge` if it has a model, and otherwise the task's judge."""
        task_judge = getattr(self.context.task, "judge", None)
        return task_judge if task_judge and task_judge.model and not self.judge.model else self.judge

    def check(self) -> None:
        self.active_judge.require_model()
        require(not self.path, "reward.path has no effect on a judged reward. To use it, set reward=graded.")

    async def __call__(self, batch: Batch) -> None:
        seeds = [
            derive_seed(self.context.config.seed, "judge", batch.step, index) for index in range(len(batch.groups))
        ]
        results = await deterministic_batching.gather(map(self._grade_group, batch.groups, seeds, strict=True))
        score_stds = [std for std in results if std is not None]
        batch.metrics["judge/dropped_groups"] = 1 - len(score_stds) / len(batch.groups)
        if score_stds:
            batch.metrics["judge/spread"] = fmean(score_stds)

    async def compute_scores(self, judge_inputs: list[JudgeInput], seed: int) -> list[float | None]:
        """Return the judge's raw score for each episode of one group, or None where it gave no verdict."""
        context, _, criterion = judge_inputs[0]
        entries = [judge_input.entry for judge_input in judge_inputs]
        scores = await self.active_judge.rate_group(context, entries, criterion, seed)
        return [*scores] if scores else [None] * len(judge_inputs)

    async def _grade_group(self, group: Group, seed: int) -> float | None:
        """Set each episode's grade. Return the standard deviation of the scores, or None if there are none."""
        judge_inputs = [get_judge_input(episode) for episode in group]
        scores = await self.compute_scores(judge_inputs, seed)
        normalized_scores = []
        for episode, judge_input, score in zip(group, judge_inputs, scores, strict=True):
            if score is None:
                episode.grade = None
                continue
            normalized = judge_input.criterion.normalize_score(score)
            normalized_scores.append(normalized)
            penalty = compute_length_penalty(episode.turns[-1].tokens, self.limit, self.buffer) if self.limit else 0.0
            episode.metrics["length_penalty"] = penalty
            episode.grade = Grade(normalized, min(1.0, max(0.0, normalized + penalty)))
        return pstdev(normalized_scores) if normalized_scores else None


@dataclass
class SampleWiseReward(ComparativeReward):
    """The baseline: the same judge, criterion and penalty, on one reply at a time."""

    async def compute_scores(self, judge_inputs: list[JudgeInput], seed: int) -> list[float | None]:
        return await deterministic_batching.gather(self.active_judge.rate(*judge_input) for judge_input in judge_inputs)
