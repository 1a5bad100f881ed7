"""Groups in which an expert trace replaces one sampled episode."""

from collections import Counter
from dataclasses import dataclass

from tenfold.episode import Episode, Group, Problem
from tenfold.rl.demonstrations import is_complete, replay_demonstration, require_demonstrations
from tenfold.rl.rollout import Rollout
from tenfold.tasks.failures import has_failed
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import require

TRACE_STATUSES = ("used", "missing", "too_long", "wrong")


@dataclass
class ExpertRollout(Rollout):
    """Adds the task's demonstration to each group.

    A trace that is too long or fails the grader would get a negative advantage, so its group is fully sampled instead.
    """

    def check(self) -> None:
        require_demonstrations(self.context)

    async def __call__(self, problems: list[Problem], step: int) -> list[Group]:
        # All traces are checked first, so that grading them does not delay a generation batch.
        traces = await deterministic_batching.gather(map(self._load_expert_episode, problems))
        status_counts = Counter(status for _, status in traces)
        require(
            step > 1 or status_counts["used"] or status_counts["missing"] == len(traces),
            f"No trace of the first step can be used: {status_counts['too_long']} are longer than "
            f"sampling.max_tokens, and {status_counts['wrong']} fail the grader (after task.prefill=<think>, a trace "
            "needs its </think>).",
        )
        return await deterministic_batching.gather(
            map(self._sample_mixed_group, problems, self.derive_seeds(problems, step), traces, strict=True)
        )

    async def _load_expert_episode(self, problem: Problem) -> tuple[Episode | None, str]:
        """Return the demonstration as an episode, or None if it is unusable, and its entry of `TRACE_STATUSES`."""
        config = self.context.config
        expert = await replay_demonstration(problem, self.context, config.sampling.temperature)
        if expert is None or not is_complete(expert):
            return None, "too_long" if expert else "missing"
        if not self.context.reward.functions:  # a user's reward has no pass threshold
            await self.context.reward.grade([expert], 0)
        is_wrong = has_failed(expert) or (expert.grade and expert.grade.score < problem.task.pass_threshold)
        return (None, "wrong") if is_wrong else (expert, "used")

    async def _sample_mixed_group(self, problem: Problem, seed: int, trace: tuple[Episode | None, str]) -> Group:
        expert, status = trace
        experts = [expert] if expert else []
        samples = await self.sample_episodes(problem, seed, self.context.config.train.group_size - len(experts))
        samples[0].metrics |= {f"traces_{name}": float(name == status) for name in TRACE_STATUSES}
        return experts + samples
