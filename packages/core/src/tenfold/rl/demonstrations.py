"""`rollout=demonstrations`: a task's expert episodes. With `loss=likelihood` the RL loop is supervised fine-tuning."""

from dataclasses import dataclass, replace
from typing import ClassVar

from tenfold.episode import Episode, Group, Problem
from tenfold.rl.dataset import select_shuffled_batch
from tenfold.rl.rollout import Rollout, RolloutContext
from tenfold.tasks.base import Split
from tenfold.tasks.datasets.columns import Question
from tenfold.tasks.datasets.conversations import Conversation
from tenfold.tasks.failures import has_failed
from tenfold.tasks.replay import replay_conversation, replay_episode
from tenfold.utils.errors import RequestRejectedError, TenfoldError, require
from tenfold.utils.seeds import derive_seed

MAX_SUBSTITUTE_ATTEMPTS = 100


@dataclass
class Demonstrations(Rollout):
    """Each group is the expert's episode alone. One that is missing or too long is omitted."""

    uses_sampler: ClassVar[bool] = False

    def check(self) -> None:
        require_demonstrations(self.context)

    async def __call__(self, problems: list[Problem], step: int) -> list[Group]:
        groups = [group for group in await super().__call__(problems, step) if group]
        omitted_fraction = 1 - len(groups) / len(problems)
        groups = groups or [await self._find_substitute(step)]
        groups[0][0].metrics["solutions_left_out"] = omitted_fraction
        return groups

    async def sample_group(self, problem: Problem, seed: int) -> Group:
        episode = await replay_demonstration(problem, self.context, all_turns=True)
        if not episode or not is_complete(episode):
            return []
        for turn in episode.turns:
            turn.advantage = 0.0  # keeps the turn in the loss even if its episode gets no grade
        return [episode]

    async def _find_substitute(self, step: int) -> Group:
        """Return another problem's demonstration, for a step in which none fits."""
        problems = self.context.dataset[Split.train]
        count = min(len(problems), MAX_SUBSTITUTE_ATTEMPTS)
        seed = derive_seed(self.context.config.seed, "substitute", step)
        for problem in select_shuffled_batch(problems, seed, 1, count):
            if group := await self.sample_group(self.context.present(problem, Split.train), 0):
                return group
        raise TenfoldError(
            f"None of {count} training problems has a solution that fits. Raise sampling.max_tokens or model.context."
        )


def require_demonstrations(context: RolloutContext) -> None:
    """Raise unless at least one training problem has a demonstration."""
    message = (
        "This needs worked solutions to learn from, and the task has none. In a file, name their column with "
        "task.solution=NAME; task.solution=answer takes the bare answers."
    )
    if context.config.warm_start.steps:
        message += " warm_start.steps=0 leaves the warm start out."
    require(any(map(_has_demonstration, context.dataset[Split.train])), message)


async def replay_demonstration(
    problem: Problem, context: RolloutContext, temperature: float = 1.0, all_turns: bool = False
) -> Episode | None:
    """Return the expert's episode, if the problem has one.

    It starts from the problem's prompt. With `all_turns`, it includes the earlier replies of a recorded conversation.
    """
    sampling = replace(context.config.sampling, temperature=temperature)
    if conversation := _get_conversation(problem):
        first_index = conversation.first_target_index if all_turns else conversation.prompt_length
        try:
            episode = replay_conversation(problem, first_index, context.sampler, sampling)
        except RequestRejectedError:  # a later prompt exceeds the context
            return None
        return episode if episode.turns else None
    replies = problem.task.get_demonstration(problem)
    return await replay_episode(problem, replies, context.sampler, sampling) if replies else None


def is_complete(episode: Episode) -> bool:
    """Return False for a failed or truncated demonstration, which would train the model not to finish."""
    return not has_failed(episode) and all(turn.stop == "end" for turn in episode.turns)


def _get_conversation(problem: Problem) -> Conversation | None:
    return problem.data.conversation if isinstance(problem.data, Question) else None


def _has_demonstration(problem: Problem) -> bool:
    return bool(_get_conversation(problem) or problem.task.get_demonstration(problem))
