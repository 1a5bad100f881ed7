"""The records that pass between the stages: problems, turns, episodes and batches."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from tenfold.types.messages import Message, get_prefill
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import FinishReason


@dataclass
class Problem:
    """One item of a task's dataset."""

    id: str  # unique within its split, and the same in every run
    data: Any  # whatever its task needs
    task: Any = field(repr=False, compare=False)  # the `tasks.base.Task` that it belongs to
    benchmark: str = ""  # if a split has several benchmarks, each is also scored separately

    def build_prompt(self, messages: list[Message]) -> list[Message]:
        """Return what the model sees, given the environment's `messages`. A subclass may add to them."""
        return [dict(message) for message in messages]  # the environment may edit its messages in place later


class TurnSource(StrEnum):
    """Where a turn's completion came from."""

    policy = "policy"  # sampled from the policy, on the turn's prompt
    guided = "guided"  # sampled from the policy on another prompt, such as one with a hint or a critique
    expert = "expert"  # given: a demonstration, or a response from a file


@dataclass
class Turn:
    """One prompt and its completion."""

    messages: list[Message]  # the whole prompt
    text: str  # the completion
    stop: FinishReason
    tokens: int  # the length of the completion
    sample: TrainingSample | None = None  # the exact token ids, which are never tokenized again; None from an endpoint
    rollout_logprobs: np.ndarray | None = None  # [tokens], from the sampler; None unless `source` is the policy
    old_logprobs: np.ndarray | None = None  # [tokens], from the trainer, before this step's updates
    reward: float = 0.0  # from the environment
    shaping: float = 0.0  # such as a format penalty: it shifts this turn's advantage, and never the baseline
    advantage: float | None = None  # None excludes the turn from the loss
    token_advantages: np.ndarray | None = None  # [tokens], added to `advantage`
    prompt_tokens: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # from the sampler; the episode gets their sums
    state: object = None  # of the environment before the turn; see `Environment.state`
    notes: dict[str, float | str] = field(default_factory=dict)  # shown beside the turn in the report
    template_prefill: str = ""  # the start of the reply that the chat template wrote, such as <think>
    source: TurnSource = TurnSource.policy
    policy_versions: np.ndarray | None = None  # [tokens], the training steps completed when each was sampled

    @property
    def reply(self) -> str:
        """The completion, preceded by any prefill that the prompt ends with."""
        return self.template_prefill + get_prefill(self.messages) + self.text

    def get_sample(self) -> TrainingSample:
        """Return `sample`, for code that needs token ids."""
        assert self.sample, "a turn from an endpoint has no token ids"
        return self.sample


@dataclass(frozen=True)
class Grade:
    """The result of grading an episode."""

    score: float  # the reported metric, such as success
    reward: float | None  # the training signal; None for an unsolved episode that is not known to be wrong


@dataclass
class Episode:
    """One rollout of a problem: its turns and its grade."""

    problem: Problem
    turns: list[Turn] = field(default_factory=list)
    grade: Grade | None = None  # None is unscored: excluded from baselines, losses and means
    metrics: dict[str, float] = field(default_factory=dict)  # their means over a step are logged
    sampled: bool = True  # False if its replies were given

    @property
    def has_reward(self) -> bool:
        return self.grade is not None and self.grade.reward is not None

    @property
    def reward(self) -> float:
        assert self.grade and self.grade.reward is not None, "the episode has no reward"
        return self.grade.reward

    def to_transcript(self) -> dict[str, Any]:
        """Return the episode as a row of samples.jsonl. Each turn lists only the messages that are new in it."""
        turns: list[dict[str, Any]] = []
        history: list[Message] = []
        for turn in self.turns:
            repeated_count = _count_common_messages(history, turn.messages[:-1])
            turns.append(
                {
                    "shown": turn.messages[repeated_count:],
                    "response": turn.text,
                    "stop": turn.stop,
                    "tokens": turn.tokens,
                    "reward": turn.reward + turn.shaping,
                    "advantage": turn.advantage,
                    "notes": turn.notes,
                }
            )
            history = [*turn.messages, {"role": "assistant", "content": turn.text}]
        score, reward = (self.grade.score, self.grade.reward) if self.grade else (None, None)
        row = {"problem": self.problem.id, "score": score, "reward": reward, "metrics": self.metrics, "turns": turns}
        return row if self.sampled else row | {"sampled": False}


Group = list[Episode]  # episodes of one problem, which are compared with each other


@dataclass
class Batch:
    """The groups of one training step."""

    step: int
    groups: list[Group]
    metrics: dict[str, float] = field(default_factory=dict)  # any stage may add to the step's row of metrics.jsonl

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]

    @property
    def graded_groups(self) -> list[Group]:
        """The groups without their episodes that have no reward. Empty groups are omitted."""
        groups = ([episode for episode in group if episode.has_reward] for group in self.groups)
        return [group for group in groups if group]


def turns_of(groups: list[Group]) -> list[Turn]:
    """Return all turns of `groups`, in order."""
    return [turn for group in groups for episode in group for turn in episode.turns]


def get_outcome(transcript: dict[str, Any]) -> dict[str, Any]:
    """Return the part of `Episode.to_transcript()` that evaluation results are computed from."""
    return {
        "score": transcript["score"],
        "metrics": transcript["metrics"],
        "tokens": sum(turn["tokens"] for turn in transcript["turns"]),
        "truncated": any(turn["stop"] == "length" for turn in transcript["turns"]),
    }


def _count_common_messages(first: list[Message], second: list[Message]) -> int:
    """Return the length of the common prefix."""
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))
