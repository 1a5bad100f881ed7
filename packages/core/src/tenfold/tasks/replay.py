"""Builds episodes from recorded replies, such as demonstrations or the responses in a file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tenfold.episode import Episode, Problem, Turn, TurnSource
from tenfold.sampling.base import TokenSampler
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.datasets.table_task import TableTask
from tenfold.tasks.episode_runner import run_episode
from tenfold.types.messages import Message, get_prefill, remove_prefix
from tenfold.utils.errors import require


@dataclass
class ReplaySampler:
    """Returns `replies` in order. With a `sampler`, each turn also gets that model's token ids."""

    problem: Problem
    replies: list[str]
    sampler: TokenSampler | None

    async def generate_turn(
        self,
        messages: list[Message],
        sampling: SamplingConfig,
        seed: int,
        choices: Sequence[str],
        previous: Turn | None,
    ) -> Turn:
        require(self.replies, f"Problem {self.problem.id} takes more turns than there are replies for it.")
        text = self.replies.pop(0)
        if self.sampler is None:
            return Turn(messages, remove_prefix(text, get_prefill(messages)), "end", 0, source=TurnSource.expert)
        return self.sampler.encode_turn(messages, text, replace(sampling, min_tokens=0), choices, previous)


async def replay_episode(
    problem: Problem,
    replies: Sequence[str],
    sampler: TokenSampler | None = None,
    sampling: SamplingConfig | None = None,
) -> Episode:
    """Run an episode with `replies` as its turns. A reply over the length limit is kept, but marked as truncated."""
    episode = await run_episode(
        problem, ReplaySampler(problem, list(replies), sampler), sampling or SamplingConfig(), 0
    )
    episode.sampled = False
    return episode


def replay_conversation(problem: Problem, first_index: int, sampler: TokenSampler, sampling: SamplingConfig) -> Episode:
    """Make a turn of each assistant message of the row's conversation from `first_index` on.

    User messages and tool results appear only in prompts, so they are never training targets.
    """
    assert isinstance(problem.task, TableTask)
    messages, episode = problem.data.conversation.messages, Episode(problem, sampled=False)
    for index, message in enumerate(messages):
        if index >= max(first_index, 1) and message["role"] == "assistant" and message.get("weight") != 0:
            prompt = problem.build_prompt(problem.task.build_prompt(messages[:index]))
            episode.turns.append(sampler.encode_turn(prompt, message, replace(sampling, min_tokens=0), (), None))
    return episode
